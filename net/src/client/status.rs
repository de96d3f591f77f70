//! What `berth status` shows, put together from every server's own answer.

use std::collections::BTreeMap;

use super::is_local;
use crate::api::servers::Probe;
use crate::api::view::{ServerRole, ServerStatus, Status};
use crate::{Client, Fault, Peer, ServerId};

impl Client {
    /// Asks every server where it stands. This needs no quorum.
    pub async fn status(&self) -> Result<Status, Fault> {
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
            .filter(|standing| standing.leads)
            .max_by_key(|standing| standing.term)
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
            || peers.keys().zip(&standings).filter_map(|(&id, standing)| Some((id, standing.as_ref().ok()?)));
        let leader =
            answers().filter(|(_, standing)| standing.leads).max_by_key(|(_, standing)| standing.term);
        let servers = peers.iter().zip(&standings).map(|((&id, peer), standing)| ServerStatus {
            id,
            role: match standing {
                Err(_) => ServerRole::Unreachable,
                Ok(_) if leader.is_some_and(|(leader, _)| leader == id) => ServerRole::Leader,
                Ok(standing) if standing.votes => ServerRole::Follower,
                Ok(_) => ServerRole::Learner,
            },
            shards: leader.and_then(|(_, standing)| standing.shards.get(&id).cloned()).unwrap_or_default(),
            address: peer.address().to_owned(),
            applied: standing.as_ref().ok().map(|standing| standing.applied),
            version: standing.as_ref().ok().map(|standing| standing.version.clone()),
            newest_format_version: standing.as_ref().ok().map(|standing| standing.newest_format_version),
            url: standing.as_ref().ok().and_then(|standing| standing.url.clone()),
            trouble: standing
                .as_ref()
                .map_or_else(|fault| Some(fault.to_string()), |own| own.trouble.clone()),
        });
        let servers = servers.collect();
        // A server that lags may not have heard of an upgrade.
        let format_version = answers().map(|(_, standing)| standing.format_version).max();
        let newest = answers().map(|(_, standing)| standing.newest_format_version).max();
        Ok(Status {
            leader: leader.map(|(id, _)| id),
            term: answers().map(|(_, standing)| standing.term).max(),
            servers,
            format_version,
            upgrade_pending: newest > format_version,
            outdated_nodes: leader.and_then(|(_, standing)| standing.outdated_nodes.clone()),
        })
    }
}

/// Whether it says nothing of the server's health.
fn is_final(fault: &Fault) -> bool {
    fault.is_final() || is_local(fault)
}
