//! What `berth status` shows, put together from every server's answer to a probe.

use std::collections::BTreeMap;

use futures_util::future::join_all;

use super::{Client, is_local};
use crate::api::servers::{Probe, ProbeReply};
use crate::api::view::{ServerRole, ServerStatus, Status};
use crate::{Peer, RpcError, ServerId};

type ProbeResult = Result<ProbeReply, RpcError>;

impl Client {
    /// Asks every server about itself. This needs no quorum. It fails only if every probe fails for a reason
    /// that says nothing of the server's health, such as a revoked certificate.
    pub async fn status(&self) -> Result<Status, RpcError> {
        let mut results = self.probe_all().await;
        // A deposed leader may have answered last, so take the list of servers from the latest leader.
        if let Some((_, leader)) = latest_leader(&results) {
            self.servers.replace(leader.servers.clone());
        }
        let peers = self.peers();
        results.retain(|id, _| peers.contains_key(id));
        if results.values().all(|result| result.as_ref().is_err_and(is_callers_problem))
            && let Some(Err(refusal)) = results.values().next()
        {
            return Err(refusal.clone());
        }

        let leader = latest_leader(&results);
        let servers = results.iter().map(|(&id, result)| server_status(id, &peers[&id], result, leader));
        let replies = || results.values().flatten();
        // A server that lags may not have applied an upgrade yet, so the highest version is the cluster's.
        let format_version = replies().map(|reply| reply.format_version).max();
        let newest_known = replies().map(|reply| reply.newest_format_version).max();
        Ok(Status {
            leader: leader.map(|(id, _)| id),
            term: replies().map(|reply| reply.term).max(),
            servers: servers.collect(),
            format_version,
            upgrade_pending: newest_known > format_version,
            outdated_nodes: leader.and_then(|(_, reply)| reply.outdated_nodes.clone()),
        })
    }

    /// Probes each known server once, and then any further servers that the replies name.
    async fn probe_all(&self) -> BTreeMap<ServerId, ProbeResult> {
        let probe = Probe { await_term_after: None };
        let mut results = BTreeMap::new();
        loop {
            let mut unasked = self.peers();
            unasked.retain(|id, _| !results.contains_key(id));
            if unasked.is_empty() {
                return results;
            }
            let ask = async |(id, peer): (ServerId, Peer)| (id, self.probe(&peer, &probe).await);
            results.extend(join_all(unasked.into_iter().map(ask)).await);
        }
    }
}

/// Among the servers that say that they lead, the one with the highest term.
fn latest_leader(results: &BTreeMap<ServerId, ProbeResult>) -> Option<(ServerId, &ProbeReply)> {
    let replies = results.iter().filter_map(|(&id, result)| Some((id, result.as_ref().ok()?)));
    replies.filter(|(_, reply)| reply.leads).max_by_key(|(_, reply)| reply.term)
}

fn server_status(
    id: ServerId,
    peer: &Peer,
    result: &ProbeResult,
    leader: Option<(ServerId, &ProbeReply)>,
) -> ServerStatus {
    let role = match result {
        Err(_) => ServerRole::Unreachable,
        Ok(_) if leader.is_some_and(|(leader_id, _)| leader_id == id) => ServerRole::Leader,
        Ok(reply) if reply.votes => ServerRole::Follower,
        Ok(_) => ServerRole::Learner,
    };
    let trouble = match result {
        Ok(reply) => reply.trouble.clone(),
        Err(error) => Some(error.to_string()),
    };
    let reply = result.as_ref().ok();
    ServerStatus {
        id,
        role,
        shards: leader.and_then(|(_, reply)| reply.shards.get(&id).cloned()).unwrap_or_default(),
        address: peer.address().to_owned(),
        applied: reply.map(|reply| reply.applied),
        version: reply.map(|reply| reply.version.clone()),
        trouble,
        url: reply.and_then(|reply| reply.url.clone()),
        newest_format_version: reply.map(|reply| reply.newest_format_version),
    }
}

/// Whether an error is about the caller, and so says nothing of the server's health.
fn is_callers_problem(error: &RpcError) -> bool {
    error.is_final() || is_local(error)
}
