//! A server: one replica of the ledger, its actors, and the calls that it answers.

mod allocations;
mod audit;
mod authority;
pub(crate) mod bridge;
mod clients;
mod control;
mod events;
mod formatted;
mod members;
pub(crate) mod overview;
mod queue_views;
mod routes;
pub(crate) mod stats;
mod submit;
mod tokens;
mod views;

use std::sync::{Arc, Mutex};

use anyhow::Result;
use berth_actors::Actors;
use berth_net::api::joining::AddServer;
use berth_net::config::{Certificates, Jobs, ServerAddress};
use berth_net::{Client, Endpoint, KnownServers, RpcError, Throttle};
use berth_raft::Replica;
use berth_sched::allocator::Admission;
use tokio::runtime::Handle;

pub use self::audit::ShowCheckpoint;
pub(crate) use self::authority::Issuer;
pub(crate) use self::clients::PAGE;

pub(crate) struct Server {
    pub(crate) replica: Replica,
    pub(crate) actors: Actors,
    pub(crate) endpoint: Endpoint,
    pub(crate) issuer: Option<Issuer>,
    pub(crate) jobs: Jobs,
    pub(crate) certificates: Certificates,
    /// For the ledger's current graph.
    pub(crate) admission: Mutex<Option<Arc<Admission>>>,
    pub(crate) throttle: Throttle,
    pub(crate) lease: bridge::Lease,
    pub(crate) calls: Handle,
    pub(crate) url: Option<String>,
}

impl Server {
    pub(crate) async fn follow_membership(self: Arc<Self>, known: KnownServers) {
        loop {
            let regrouped = self.replica.regrouped();
            known.replace(self.servers());
            regrouped.await;
        }
    }

    /// A server that has joined asks for its vote itself. A founder has it within moments.
    pub(crate) async fn become_voter(&self, own: ServerAddress, known: KnownServers) -> Result<(), RpcError> {
        let client = Client::among(self.endpoint.clone(), known);
        let seat = AddServer(own);
        tokio::select! {
            seated = client.call_patiently(&seat) => seated,
            _ = self.replica.wait_for(|own| own.votes) => Ok(()),
        }
    }
}
