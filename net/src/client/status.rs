//! What `berth status` shows, put together from every server's own answer.

use std::collections::BTreeMap;

use super::is_local;
use crate::api::servers::Probe;
use crate::api::view::{ServerRole, ServerStatus, Status};
use crate::{Client, Peer, RpcError, ServerId};

impl Client {
    /// Asks every server where it stands. This needs no quorum.
    pub async fn status(&self) -> Result<Status, RpcError> {
        let probe = Probe { await_term_after: None };
        let mut asked = BTreeMap::new();
        // An answer may name more servers, or fewer.
        while let new @ [_, ..] =
            &Vec::from_iter(self.peers().into_iter().filter(|(id, _)| !asked.contains_key(id)))[..]
        {
            let ask = async |(id, peer): (ServerId, Peer)| (id, self.probe(&peer, &probe).await);
            asked.extend(futures_util::future::join_all(new.iter().cloned().map(ask)).await);
        }
        asked
            .values()
            .flatten()
            .filter(|status| status.leads)
            .max_by_key(|status| status.term)
            .inspect(|leader| self.servers.replace(leader.servers.clone()));
        let mut peers = self.peers();
        peers.retain(|id, _| asked.contains_key(id));
        let standings = Vec::from_iter(peers.keys().filter_map(|id| asked.remove(id)));
        if let Some(Err(refusal)) =
            standings.first().filter(|_| standings.iter().all(|s| s.as_ref().is_err_and(is_final)))
        {
            return Err(refusal.clone());
        }
        let answers =
            || peers.keys().zip(&standings).filter_map(|(&id, status)| Some((id, status.as_ref().ok()?)));
        let leader = answers().filter(|(_, status)| status.leads).max_by_key(|(_, status)| status.term);
        let servers = peers.iter().zip(&standings).map(|((&id, peer), status)| ServerStatus {
            id,
            role: match status {
                Err(_) => ServerRole::Unreachable,
                Ok(_) if leader.is_some_and(|(leader, _)| leader == id) => ServerRole::Leader,
                Ok(status) if status.votes => ServerRole::Follower,
                Ok(_) => ServerRole::Learner,
            },
            shards: leader.and_then(|(_, status)| status.shards.get(&id).cloned()).unwrap_or_default(),
            address: peer.address().to_owned(),
            applied: status.as_ref().ok().map(|status| status.applied),
            version: status.as_ref().ok().map(|status| status.version.clone()),
            newest_format_version: status.as_ref().ok().map(|status| status.newest_format_version),
            url: status.as_ref().ok().and_then(|status| status.url.clone()),
            trouble: status.as_ref().map_or_else(|error| Some(error.to_string()), |own| own.trouble.clone()),
        });
        let servers = servers.collect();
        // A server that lags may not have heard of an upgrade.
        let format_version = answers().map(|(_, status)| status.format_version).max();
        let newest = answers().map(|(_, status)| status.newest_format_version).max();
        Ok(Status {
            leader: leader.map(|(id, _)| id),
            term: answers().map(|(_, status)| status.term).max(),
            servers,
            format_version,
            upgrade_pending: newest > format_version,
            outdated_nodes: leader.and_then(|(_, status)| status.outdated_nodes.clone()),
        })
    }
}

/// Whether it says nothing of the server's health.
fn is_final(error: &RpcError) -> bool {
    error.is_final() || is_local(error)
}
