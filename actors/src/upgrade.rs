//! Raising the cluster's format version, once every server and every agent that is up knows the new one.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::api::cluster::Upgraded;
use berth_net::api::servers::Probe;
use berth_net::{RpcError, ServerId, lock};
use berth_sched::graph::VertexId;
use berth_sched::ledger::Command;
use berth_sched::text::hostlist;
use berth_sched::version::Version;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use crate::agents::heartbeats;
use crate::{Actors, Context};

const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How much longer than the heartbeat interval the leader waits for each agent's heartbeat.
const HEARTBEAT_SLACK: Duration = Duration::from_secs(2);

/// Kept on the leader while an upgrade is pending: for each node, the format version of its last heartbeat,
/// and when that arrived.
pub(crate) type AgentVersions = BTreeMap<VertexId, (Version, Instant)>;

/// The servers or nodes that block an upgrade, because they run an older release or do not answer.
struct Unready<T> {
    older: Vec<T>,
    silent: Vec<T>,
}

impl<T> Unready<T> {
    fn among(known: impl IntoIterator<Item = (T, Option<Version>)>, wanted: Version) -> Self {
        let mut unready = Self { older: Vec::new(), silent: Vec::new() };
        for (member, version) in known {
            match version {
                None => unready.silent.push(member),
                Some(version) if version < wanted => unready.older.push(member),
                Some(_) => {}
            }
        }
        unready
    }
}

impl Actors {
    /// On the leader: a hostlist of the nodes that are up and whose agents run an older release, or `None` if
    /// there are none.
    pub fn outdated_nodes(&self) -> Option<String> {
        if !self.0.is_upgrade_pending() {
            return None;
        }
        let older = self.0.unready_nodes(None).older;
        (!older.is_empty()).then(|| self.0.hostlist(&older))
    }
}

impl Context {
    fn is_upgrade_pending(&self) -> bool {
        self.replica.version() < self.replica.newest_version()
    }

    /// Records the format version of each node's heartbeat. A server of the first release sends no versions,
    /// so its agents' become unknown.
    pub(crate) fn note_agent_versions(&self, nodes: &[VertexId], versions: &[Version]) {
        if !self.is_upgrade_pending() {
            return;
        }
        let mut known = lock(&self.agent_versions);
        for (position, &node) in nodes.iter().enumerate() {
            match versions.get(position) {
                Some(&version) => known.insert(node, (version, Instant::now())),
                None => known.remove(&node),
            };
        }
    }

    pub(crate) async fn upgrade(&self) -> Result<Upgraded, RpcError> {
        self.replica.catch_up().await?;
        let from = self.replica.version();
        if !self.is_upgrade_pending() {
            return Ok(Upgraded { from, to: from });
        }
        let to = self.replica.newest_version();
        let obstacles = self.obstacles().await;
        if !obstacles.is_empty() {
            // If this server has lost the lead, everyone looks silent. Then fail with `NotLeader`, so that
            // the client asks the new leader.
            self.replica.catch_up().await?;
            let obstacles = obstacles.join("; ");
            return Err(RpcError::Refused(format!(
                "the cluster stays at format version {from}: {obstacles}"
            )));
        }
        self.replica.propose(None, Command::Upgrade(to)).await?;
        Ok(Upgraded { from, to })
    }

    async fn obstacles(&self) -> Vec<String> {
        let servers = self.unready_servers().await;
        let mut obstacles = Vec::new();
        for id in &servers.older {
            obstacles.push(format!("server {id} runs an older release"));
        }
        for id in &servers.silent {
            obstacles.push(format!("server {id} does not answer, so start or remove it"));
        }
        let nodes =
            if obstacles.is_empty() { self.await_heartbeats().await } else { self.unready_nodes(None) };
        if !nodes.older.is_empty() {
            obstacles.push(format!("an older release runs on {}", self.hostlist(&nodes.older)));
        }
        // An older server does not say which release its agents run, so they would wrongly be reported as
        // silent.
        if !nodes.silent.is_empty() && servers.older.is_empty() {
            let silent = self.hostlist(&nodes.silent);
            obstacles
                .push(format!("no agent answers on {silent}, so start it or wait until its node is down"));
        }
        obstacles
    }

    /// The command that gives a new cluster the newest format version, unless a founding server is older. A
    /// new cluster has no older release to roll back to.
    pub(crate) async fn first_upgrade(&self) -> Option<Command> {
        let is_due = self.is_upgrade_pending() && self.unready_servers().await.older.is_empty();
        is_due.then(|| Command::Upgrade(self.replica.newest_version()))
    }

    async fn unready_servers(&self) -> Unready<ServerId> {
        let ask = async |id| {
            let status =
                self.replica.peer(id).ok()?.call(&Probe { await_term_after: None }, PROBE_TIMEOUT).await;
            status.ok().map(|status| status.newest_format_version)
        };
        let mut others = self.replica.members();
        others.retain(|&id| id != self.replica.id());
        let versions = join_all(others.iter().copied().map(ask)).await;
        Unready::among(others.into_iter().zip(versions), self.replica.newest_version())
    }

    /// Waits for a new heartbeat from each node that is up, since an agent may have been replaced a moment ago.
    async fn await_heartbeats(&self) -> Unready<VertexId> {
        // Heartbeats that arrive before `since` may have been sent before the upgrade was asked for.
        let since = Instant::now() + 2 * heartbeats::PERIOD;
        let deadline =
            since + self.poll_timeout(self.replica.read(|ledger| ledger.nodes().len())) + HEARTBEAT_SLACK;
        loop {
            let nodes = self.unready_nodes(Some(since));
            if nodes.silent.is_empty() || Instant::now() > deadline {
                return nodes;
            }
            sleep(heartbeats::PERIOD).await;
        }
    }

    /// The nodes that are up and block an upgrade. A node counts as silent if its version is unknown, or was
    /// last seen before `since`.
    fn unready_nodes(&self, since: Option<Instant>) -> Unready<VertexId> {
        let up = self.replica.read(|ledger| {
            Vec::from_iter(ledger.nodes().iter().filter(|(_, node)| node.is_up()).map(|(&id, _)| id))
        });
        let known = lock(&self.agent_versions);
        let version =
            |node| known.get(&node).filter(|(_, at)| Some(*at) >= since).map(|(version, _)| *version);
        Unready::among(up.into_iter().map(|node| (node, version(node))), self.replica.newest_version())
    }

    fn hostlist(&self, nodes: &[VertexId]) -> String {
        let Ok(graph) = self.replica.read(|ledger| ledger.graph().cloned()) else { return String::new() };
        hostlist::compress(&Vec::from_iter(nodes.iter().map(|&node| graph[node].name())))
    }
}
