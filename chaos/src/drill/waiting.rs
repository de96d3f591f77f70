//! Waiting for servers and nodes to stand where a drill expects them.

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
    pub(super) async fn status<T>(&self, what: &str, find: impl Fn(&Status) -> Option<T>) -> Result<T> {
        until(what, async || Ok(find(&self.client().status().await?))).await
    }

    /// The first of these servers to say that it leads, with its term. A status would wait for those that are dead.
    async fn leader_among(&self, ids: impl Iterator<Item = ServerId>) -> Result<(ServerId, u64)> {
        let claim = |id| {
            Box::pin(until("there is a leader", async move || {
                let standing =
                    self.peers[&id].call(&Probe { await_term_after: Some(0) }, 2 * Probe::POLL_TIMEOUT).await;
                Ok(standing.ok().filter(|standing| standing.leads).map(|standing| (id, standing.term)))
            }))
        };
        Ok(select_ok(ids.map(claim)).await?.0)
    }

    pub(super) async fn leader(&self) -> Result<ServerId> {
        Ok(self.leader_among(SERVERS.into_iter()).await?.0)
    }

    pub(super) async fn await_successor(&self, old: ServerId) -> Result<()> {
        let (new, term) = self.leader_among(SERVERS.into_iter().filter(|&id| id != old)).await?;
        self.timeline.seen(format!("server {new} leads, in term {term}"));
        Ok(())
    }

    /// Waits until a server is done starting, whether or not it has a leader.
    pub(super) async fn await_answer(&self, server: &Daemon) -> Result<()> {
        let Daemon::Server(id) = server else { bail!("{server} is no server") };
        let answers = async || {
            Ok(self.peers[id].call(&Probe { await_term_after: None }, Probe::POLL_TIMEOUT).await.is_ok())
        };
        until_true(&format!("{server} answers"), answers).await
    }

    pub(super) async fn await_nodes(&self, names: &[&String], state: NodeState) -> Result<()> {
        until_true(&format!("{} is {state:?}", hostlist::compress(names)).to_lowercase(), async || {
            let nodes = self.client().call_patiently(&ListNodes).await?;
            Ok(nodes.iter().all(|node| node.state == state || !names.contains(&&node.name)))
        })
        .await
    }

    /// Waits until every server has all that the leader has now, and hosts a shard if it runs the leader's release.
    pub(super) async fn await_servers(&self) -> Result<()> {
        let latest = |status: &Status| {
            status.leader.and(status.servers.iter().filter_map(|server| server.applied).max())
        };
        let index = self.status("there is a leader", latest).await?;
        self.status("every server has caught up", |status| {
            let mut servers = status.servers.iter();
            let leader = status.servers.iter().find(|server| server.role == ServerRole::Leader)?;
            let caught_up = servers.all(|server| {
                server.role != ServerRole::Learner
                    && server.applied >= Some(index)
                    && (!server.shards.is_empty()
                        || server.newest_format_version != leader.newest_format_version)
            });
            caught_up.then_some(())
        })
        .await
    }

    pub(super) async fn await_whole(&self) -> Result<()> {
        self.await_servers().await?;
        self.await_nodes(&self.nodes.iter().map(|node| &node.name).collect::<Vec<_>>(), NodeState::Up)
            .await?;
        self.timeline.seen("every server has caught up, and every node is up");
        Ok(())
    }
}
