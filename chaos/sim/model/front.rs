//! What a server answers. The binary's own handlers for users are out of reach, so these pass ledger commands on.

use std::sync::Arc;

use berth_actors::Actors;
use berth_net::Role::Admin;
use berth_net::api::servers::{Probe, ProbeReply};
use berth_net::config::ServerAddress;
use berth_net::{Call, EncodedReply, Incoming, RpcError, ServerId, call};
use berth_raft::Replica;
use berth_sched::ledger::{Command, Ledger, Reply, RequestKey};
use serde::{Deserialize, Serialize};

use crate::setup::address;

/// The reply has its log index.
#[derive(Serialize, Deserialize)]
pub(super) struct Write(pub(super) RequestKey, pub(super) Command);

/// The reply is the log index that a listing would show.
#[derive(Serialize, Deserialize)]
pub(super) struct Read;

#[derive(Serialize, Deserialize)]
pub(super) struct AuditShards;

#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Regroup {
    Add(ServerId),
    Remove(ServerId),
}

call!(Write, "sim.write" -> (u64, Reply), by Admin);
call!(Read, "sim.read" -> u64, by Admin);
call!(AuditShards, "sim.audit" -> Vec<String>, by Admin);
call!(Regroup, "sim.regroup" -> (), by Admin);

pub(super) struct Front {
    pub(super) replica: Replica,
    pub(super) actors: Actors,
    /// All that may ever be members, as a client's config would list them.
    pub(super) servers: Vec<ServerAddress>,
}

impl Front {
    pub(super) async fn answer(self: Arc<Self>, incoming: Incoming) -> EncodedReply {
        let Self { replica, actors, .. } = &*self;
        if let Err(fault) = replica.check_caller(&incoming) {
            return incoming.refuse(fault);
        }
        match incoming.method() {
            Probe::METHOD => Box::pin(incoming.answer(|call| self.probe(call))).await,
            Write::METHOD => {
                Box::pin(incoming.answer(|Write(key, command)| replica.propose_at(Some(key), command))).await
            }
            Read::METHOD => Box::pin(incoming.answer(|Read| self.read())).await,
            AuditShards::METHOD => Box::pin(incoming.answer(|AuditShards| actors.audit_shards())).await,
            Regroup::METHOD => Box::pin(incoming.answer(|call| self.regroup(call))).await,
            _ => Box::pin(actors.answer(incoming)).await,
        }
    }

    async fn probe(&self, probe: Probe) -> Result<ProbeReply, RpcError> {
        if let Some(term) = probe.await_term_after {
            let leads = self.replica.wait_for(|own| own.leads && own.term > term);
            let _ = tokio::time::timeout(Probe::POLL_TIMEOUT, leads).await;
        }
        let berth_raft::RaftStatus { term, leads, votes, .. } = self.replica.status();
        let newest_format_version = self.replica.newest_version();
        let servers = self.servers.clone();
        Ok(ProbeReply { term, leads, votes, servers, newest_format_version, ..ProbeReply::default() })
    }

    async fn read(&self) -> Result<u64, RpcError> {
        self.replica.catch_up().await.map(|()| self.replica.read(Ledger::index))
    }

    async fn regroup(&self, change: Regroup) -> Result<(), RpcError> {
        match change {
            Regroup::Add(id) => self.replica.add_server(id, &address(id)).await,
            Regroup::Remove(id) => self.replica.remove_server(id).await,
        }
    }
}
