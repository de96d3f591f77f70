//! What a server answers. The binary's own handlers for users are out of reach, so these pass ledger commands on.

use std::sync::Arc;

use berth_actors::Actors;
use berth_net::Role::Admin;
use berth_net::api::servers::{Probe, Standing};
use berth_net::config::Member;
use berth_net::{Call, Fault, Incoming, Responded, ServerId, call};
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
    pub(super) servers: Vec<Member>,
}

impl Front {
    pub(super) async fn answer(self: Arc<Self>, incoming: Incoming) -> Responded {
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

    async fn probe(&self, probe: Probe) -> Result<Standing, Fault> {
        if let Some(term) = probe.await_term_after {
            let leads = self.replica.wait_for(|own| own.leads && own.term > term);
            let _ = tokio::time::timeout(Probe::HOLD, leads).await;
        }
        let berth_raft::Standing { term, leads, votes, .. } = self.replica.standing();
        let newest_format_version = self.replica.newest_version();
        let servers = self.servers.clone();
        Ok(Standing { term, leads, votes, servers, newest_format_version, ..Standing::default() })
    }

    async fn read(&self) -> Result<u64, Fault> {
        self.replica.catch_up().await.map(|()| self.replica.read(Ledger::index))
    }

    async fn regroup(&self, change: Regroup) -> Result<(), Fault> {
        match change {
            Regroup::Add(id) => self.replica.add_server(id, &address(id)).await,
            Regroup::Remove(id) => self.replica.remove_server(id).await,
        }
    }
}
