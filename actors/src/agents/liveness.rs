//! The liveness actor, on the leader: notes which nodes are silent. A node becomes suspect after about ten
//! seconds without a heartbeat, and lost after the whole of `nodes.grace`, or of its jobs' `--node-grace`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_sched::graph::VertexId;
use berth_sched::ledger::{Command, Ledger, NodeChange};
use berth_sched::text::hostlist;
use berth_sched::version::Version;
use ractor::ActorRef;
use tokio::time::Instant;

use super::leases::Leases;
use super::wake::AgentWaker;
use crate::Context;
use crate::runtime::envelope::{Confirmed, Envelope, Heartbeats, LiveServerIds, Reply, misdelivered};
use crate::runtime::{Message, Worker};

/// A gap between two ticks that is longer than this means that this server was stalled. The nodes are not
/// blamed for it.
const STALL: Duration = Duration::from_secs(1);

/// The actor checks every node at least this many times in each grace period.
const CHECKS_PER_GRACE: u32 = 30;
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// A node is suspect after this much silence, or after two and a half heartbeat intervals if that is longer,
/// but always by half of the grace period.
const SUSPICION: Duration = Duration::from_secs(10);

pub(crate) struct Liveness {
    context: Arc<Context>,
    /// For each node that is up: when it last sent a heartbeat, or when this leader first saw it up.
    heard: BTreeMap<VertexId, Instant>,
    /// The nodes that the ledger has as suspect, but that have sent a heartbeat since.
    returned: BTreeSet<VertexId>,
    /// The nodes whose jobs have a short grace: that grace, and when this leader first saw it. The node's agent may
    /// have sent heartbeats far less often until then.
    short_graces: BTreeMap<VertexId, (Duration, Instant)>,
    /// Whether this leader has applied the whole committed log. Until it has, it may not know that a node was
    /// lost, so it renews no lease.
    has_caught_up: bool,
    last_tick: Instant,
    next_check: Instant,
    waker: AgentWaker,
    leases: Leases,
}

impl Liveness {
    fn silent_for(&self, span: Duration) -> Vec<VertexId> {
        let now = Instant::now();
        self.heard.iter().filter(|(_, at)| now - **at > span).map(|(&node, _)| node).collect()
    }

    /// The nodes that have been silent for the whole of their short grace.
    fn past_short_grace(&self) -> impl Iterator<Item = VertexId> {
        let now = Instant::now();
        let is_silent = move |node, grace, since: Instant| {
            self.heard.get(node).is_some_and(|&at| now - since.max(at) > grace)
        };
        let silent =
            self.short_graces.iter().filter(move |&(node, &(grace, since))| is_silent(node, grace, since));
        silent.map(|(&node, _)| node)
    }

    fn suspects(&self) -> Vec<VertexId> {
        let heartbeats = self.context.poll_timeout(self.heard.len()) * 5 / 2;
        self.silent_for(SUSPICION.max(heartbeats).min(self.context.config.nodes.grace / 2))
    }

    /// Starts to track the nodes that the ledger has as up, and stops tracking the others.
    fn follow(&mut self, ledger: &Ledger, now: Instant) {
        let up = || ledger.nodes().iter().filter(|(_, node)| node.is_up()).map(|(id, _)| id);
        if !up().eq(self.heard.keys()) {
            self.heard = up().map(|id| (*id, self.heard.get(id).copied().unwrap_or(now))).collect();
        }
        let since = |node| self.short_graces.get(&node).map_or(now, |&(_, since)| since);
        self.short_graces =
            ledger.short_graces().into_iter().map(|(node, grace)| (node, (grace, since(node)))).collect();
    }

    /// The commands that mark nodes as suspect or as no longer so, and that change the leases' grace period
    /// or witnesses.
    fn changes(&mut self, ledger: &Ledger) -> Vec<Command> {
        let is_news = |id: &VertexId| ledger.nodes().get(id).is_some_and(|node| !node.is_suspect);
        let suspects = names(ledger, self.suspects().into_iter().filter(is_news));
        let returned = names(ledger, std::mem::take(&mut self.returned));
        let mut commands = Vec::new();
        for (nodes, is_suspect) in [(returned, false), (suspects, true)] {
            if !nodes.is_empty() {
                commands.push(Command::Nodes(NodeChange::SetSuspect(nodes, is_suspect)));
            }
        }
        if let Some(change) = self.leases.next_change(ledger, self.context.config.nodes.grace) {
            commands.push(Command::Leases(change));
        }
        commands
    }

    async fn lose_silent_nodes(&mut self) {
        let replica = &self.context.replica;
        let mut lost = BTreeSet::from_iter(self.silent_for(self.context.config.nodes.grace));
        lost.extend(self.past_short_grace());
        let names = replica.read(|ledger| names(ledger, lost.iter().copied()));
        if !names.is_empty() && replica.propose(None, Command::NodesLost(names.clone())).await.is_ok() {
            tracing::warn!(nodes = hostlist::compress(&names), "lost: silent for the whole grace period");
            for node in lost {
                self.heard.remove(&node);
            }
        }
    }

    /// Notes the heartbeats that a server has gathered, and answers which of them renew their node's leases.
    fn receive(&mut self, Heartbeats { nodes, versions, agents }: Heartbeats) -> Confirmed {
        let context = self.context.clone();
        context.note_agent_versions(&nodes, &versions);
        let now = Instant::now();
        for &node in &nodes {
            self.heard.entry(node).and_modify(|at| *at = now);
            self.waker.heard(node);
        }
        context.replica.read(|ledger| {
            let is_suspect = |id: &&VertexId| ledger.nodes().get(id).is_some_and(|node| node.is_suspect);
            self.returned.extend(nodes.iter().filter(is_suspect));
            let renew = |(&node, (process, index))| {
                self.has_caught_up && self.leases.renew(ledger, node, process, index)
            };
            Confirmed(nodes.iter().zip(agents).map(renew).collect())
        })
    }
}

fn names(ledger: &Ledger, nodes: impl IntoIterator<Item = VertexId>) -> Vec<String> {
    let Ok(graph) = ledger.graph() else { return Vec::new() };
    nodes.into_iter().map(|node| graph[node].name()).collect()
}

/// Moves every node's last heartbeat forward by the length of this leader's own stall. Resetting them to now
/// instead would let a leader that stalls often never lose a node.
fn discount_stall(heard: &mut BTreeMap<VertexId, Instant>, stall: Duration, now: Instant) {
    for at in heard.values_mut() {
        *at = now.min(*at + stall);
    }
}

impl Worker for Liveness {
    const PERIOD: Duration = Duration::from_millis(200);
    const EAGER: bool = true;

    fn new(context: Arc<Context>, _: ActorRef<Message>) -> Self {
        let now = Instant::now();
        context.forget_clients();
        Self {
            context,
            heard: BTreeMap::new(),
            returned: BTreeSet::new(),
            short_graces: BTreeMap::new(),
            has_caught_up: false,
            last_tick: now,
            next_check: now,
            waker: AgentWaker::default(),
            leases: Leases::new(),
        }
    }

    async fn tick(&mut self) {
        let context = self.context.clone();
        let replica = &context.replica;
        let now = Instant::now();
        let since = now - std::mem::replace(&mut self.last_tick, now);
        if since > STALL || !replica.status().leads {
            discount_stall(&mut self.heard, since, now);
            context.forget_clients();
        }
        self.waker.send(&context);
        if !self.has_caught_up && replica.status().leads {
            self.has_caught_up = replica.catch_up().await.is_ok();
        }
        let is_lease_awaited = || replica.read(Ledger::is_any_job_restarting);
        if now < self.next_check
            && self.returned.is_empty()
            && self.past_short_grace().next().is_none()
            && !is_lease_awaited()
        {
            return;
        }
        self.next_check = now + MAX_CHECK_INTERVAL.min(context.config.nodes.grace / CHECKS_PER_GRACE);
        replica.read(|ledger| self.follow(ledger, now));
        self.lose_silent_nodes().await;
        if replica.version() < Version(2) || !self.has_caught_up {
            return;
        }
        self.leases.inquire(&context);
        let changes = replica.read(|ledger| self.changes(ledger));
        for command in changes.into_iter().chain(context.lost_clients()) {
            // The next check of the nodes finds the same changes, and proposes them again.
            if replica.propose(None, command).await.is_err() {
                return;
            }
        }
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, RpcError> {
        match envelope {
            // A leader without a quorum may already be deposed. It refuses heartbeats so that agents look for
            // the new leader, which would otherwise take them for lost.
            Envelope::Heartbeats(_) | Envelope::LiveServers(_) if !self.context.replica.status().leads => {
                Err(RpcError::NotLeader)
            }
            Envelope::Heartbeats(heard) => Ok(Reply::Heartbeats(self.receive(heard))),
            Envelope::LiveServers(_) => {
                Ok(Reply::LiveServers(LiveServerIds(self.context.replica.live_members())))
            }
            // From format version 2, the ledger records which nodes are suspect, and listings read them
            // there. A node is then shown as suspect only once it gets no new work.
            Envelope::Suspects(_) if self.context.replica.version() >= Version(2) => {
                Ok(Reply::Suspects(Vec::new()))
            }
            Envelope::Suspects(_) => Ok(Reply::Suspects(self.suspects())),
            _ => Err(misdelivered()),
        }
    }
}

#[test]
fn a_stall_pauses_a_nodes_silence_and_does_not_end_it() {
    let start = Instant::now();
    let seconds = Duration::from_secs;
    let mut heard = BTreeMap::from([(VertexId::ROOT, start)]);
    let now = start + seconds(10);
    discount_stall(&mut heard, seconds(3), now);
    assert_eq!(now - heard[&VertexId::ROOT], seconds(7));
    discount_stall(&mut heard, seconds(60), now);
    assert_eq!(heard[&VertexId::ROOT], now);
}
