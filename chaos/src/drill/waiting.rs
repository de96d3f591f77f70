//! Waits for a drill's servers and nodes to reach the state that the drill expects.

use anyhow::{Result, bail};
use berth_net::ServerId;
use berth_net::api::resources::ListNodes;
use berth_net::api::servers::Probe;
use berth_net::api::view::{NodeState, ServerRole, Status};
use berth_sched::text::hostlist;
use futures_util::future::select_ok;

use super::cluster::{DrillCluster, SERVERS};
use super::{until, until_true};
use crate::Daemon;

impl DrillCluster<'_> {
    /// Polls the cluster's status until `find` returns `Some`, and returns that value.
    pub(super) async fn find_in_status<T>(
        &self,
        what: &str,
        find: impl Fn(&Status) -> Option<T>,
    ) -> Result<T> {
        until(what, async || Ok(find(&self.client().status().await?))).await
    }

    /// Polls the cluster's status until it meets a condition.
    pub(super) async fn await_status(&self, what: &str, condition: impl Fn(&Status) -> bool) -> Result<()> {
        until_true(what, async || Ok(condition(&self.client().status().await?))).await
    }

    /// The first of these servers to say that it leads, and its Raft term. It asks each server directly,
    /// because the cluster's status would wait for the servers that are dead.
    async fn leader_among(&self, ids: impl Iterator<Item = ServerId>) -> Result<(ServerId, u64)> {
        let claim = |id| {
            Box::pin(until("there is a leader", async move || {
                let reply =
                    self.peers[&id].call(&Probe { await_term_after: Some(0) }, 2 * Probe::POLL_TIMEOUT).await;
                Ok(reply.ok().filter(|reply| reply.leads).map(|reply| (id, reply.term)))
            }))
        };
        Ok(select_ok(ids.map(claim)).await?.0)
    }

    pub(super) async fn leader(&self) -> Result<ServerId> {
        Ok(self.leader_among(SERVERS.into_iter()).await?.0)
    }

    /// Waits until a server other than `old` leads.
    pub(super) async fn await_successor(&self, old: ServerId) -> Result<()> {
        let (new, term) = self.leader_among(SERVERS.into_iter().filter(|&id| id != old)).await?;
        self.timeline.seen(format!("server {new} leads, in term {term}"));
        Ok(())
    }

    /// Waits until a server has finished starting, whether or not it knows a leader.
    pub(super) async fn await_answer(&self, server: &Daemon) -> Result<()> {
        let Daemon::Server(id) = server else { bail!("{server} is no server") };
        let answers = async || {
            Ok(self.peers[id].call(&Probe { await_term_after: None }, Probe::POLL_TIMEOUT).await.is_ok())
        };
        until_true(&format!("{server} answers"), answers).await
    }

    pub(super) async fn await_nodes(&self, names: &[&String], state: NodeState) -> Result<()> {
        until_true(&format!("{} is {state:?}", hostlist::compress(names)).to_lowercase(), async || {
            let nodes = self.client().call_without_timeout(&ListNodes).await?;
            Ok(nodes.iter().all(|node| node.state == state || !names.contains(&&node.name)))
        })
        .await
    }

    /// Waits until every server has applied all that the leader has applied so far, and is not a learner. A
    /// server with the leader's release must also host a shard.
    pub(super) async fn await_servers(&self) -> Result<()> {
        let latest = |status: &Status| {
            status.leader.and(status.servers.iter().filter_map(|server| server.applied).max())
        };
        let index = self.find_in_status("there is a leader", latest).await?;
        self.await_status("every server has caught up", |status| {
            let Some(leader) = status.servers.iter().find(|server| server.role == ServerRole::Leader) else {
                return false;
            };
            status.servers.iter().all(|server| {
                let is_caught_up = server.role != ServerRole::Learner && server.applied >= Some(index);
                let needs_shard = server.newest_format_version == leader.newest_format_version;
                is_caught_up && !(needs_shard && server.shards.is_empty())
            })
        })
        .await
    }

    /// Waits until every server has caught up and every node is up.
    pub(super) async fn await_healthy(&self) -> Result<()> {
        self.await_servers().await?;
        let names = Vec::from_iter(self.nodes.iter().map(|node| &node.name));
        self.await_nodes(&names, NodeState::Up).await?;
        self.timeline.seen("every server has caught up, and every node is up");
        Ok(())
    }
}
