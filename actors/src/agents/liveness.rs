//! Notes which nodes are silent. One is suspect after a few seconds of that, and lost after the whole grace.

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
use crate::runtime::envelope::{Confirmed, Envelope, Heartbeats, Reply, misdelivered};
use crate::runtime::{Message, Worker};

/// Ticks further apart than this mean that this process, not the nodes, was out of action.
const STALL: Duration = Duration::from_secs(1);

/// How often in each grace period it goes through all the nodes, at least.
const SURVEYS: u32 = 30;
const LONGEST_BETWEEN_SURVEYS: Duration = Duration::from_secs(1);

/// A node is suspect after this much silence, or after two and a half heartbeats if those are further apart.
const SUSPICION: Duration = Duration::from_secs(10);

pub(crate) struct Liveness {
    context: Arc<Context>,
    /// When each node that is up was last heard, or first seen up by this leader.
    heard: BTreeMap<VertexId, Instant>,
    /// The nodes that the ledger has as suspect, and that have been heard since.
    returned: BTreeSet<VertexId>,
    /// Until then, its ledger may lack the loss of a node, so it renews no lease.
    has_caught_up: bool,
    last_tick: Instant,
    next_survey: Instant,
    nudges: AgentWaker,
    leases: Leases,
}

impl Liveness {
    fn silent_for(&self, span: Duration) -> Vec<VertexId> {
        let now = Instant::now();
        self.heard.iter().filter(|(_, at)| now - **at > span).map(|(&node, _)| node).collect()
    }

    fn suspects(&self) -> Vec<VertexId> {
        let heartbeats = self.context.poll_timeout(self.heard.len()) * 5 / 2;
        self.silent_for(SUSPICION.max(heartbeats).min(self.context.config.nodes.grace / 2))
    }

    fn follow(&mut self, ledger: &Ledger, now: Instant) {
        self.heard.retain(|id, _| ledger.nodes().contains_key(id));
        for (&id, node) in ledger.nodes() {
            if node.is_up() {
                self.heard.entry(id).or_insert(now);
            } else {
                self.heard.remove(&id);
            }
        }
    }

    /// What the ledger has yet to be told, beyond the loss of nodes.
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
        commands
            .extend(self.leases.next_change(ledger, self.context.config.nodes.grace).map(Command::Leases));
        commands
    }

    async fn lose_silent_nodes(&mut self) {
        let replica = &self.context.replica;
        let lost = self.silent_for(self.context.config.nodes.grace);
        let names = replica.read(|ledger| names(ledger, lost.iter().copied()));
        if !names.is_empty() && replica.propose(None, Command::NodesLost(names.clone())).await.is_ok() {
            tracing::warn!(nodes = hostlist::compress(&names), "lost: silent for the whole grace period");
            for node in lost {
                self.heard.remove(&node);
            }
        }
    }

    fn receive(&mut self, Heartbeats { nodes, versions, agents }: Heartbeats) -> Confirmed {
        let context = self.context.clone();
        context.note_agent_versions(&nodes, &versions);
        let now = Instant::now();
        for &node in &nodes {
            self.heard.entry(node).and_modify(|at| *at = now);
            self.nudges.heard(node);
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

/// A leader's own stall counts against no node. Starting afresh would let one that often stalls lose none.
fn excuse(heard: &mut BTreeMap<VertexId, Instant>, stall: Duration, now: Instant) {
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
            has_caught_up: false,
            last_tick: now,
            next_survey: now,
            nudges: AgentWaker::default(),
            leases: Leases::new(),
        }
    }

    async fn tick(&mut self) {
        let context = self.context.clone();
        let replica = &context.replica;
        let now = Instant::now();
        let since = now - std::mem::replace(&mut self.last_tick, now);
        if since > STALL || !replica.status().leads {
            excuse(&mut self.heard, since, now);
            context.forget_clients();
        }
        self.nudges.send(&context);
        if !self.has_caught_up && replica.status().leads {
            self.has_caught_up = replica.catch_up().await.is_ok();
        }
        if now < self.next_survey && self.returned.is_empty() {
            return;
        }
        self.next_survey = now + LONGEST_BETWEEN_SURVEYS.min(context.config.nodes.grace / SURVEYS);
        replica.read(|ledger| self.follow(ledger, now));
        self.lose_silent_nodes().await;
        if replica.version() < Version(2) || !self.has_caught_up {
            return;
        }
        self.leases.inquire(&context);
        let changes = replica.read(|ledger| self.changes(ledger));
        for command in changes.into_iter().chain(context.lost_clients()) {
            // The next survey finds the same.
            if replica.propose(None, command).await.is_err() {
                return;
            }
        }
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, RpcError> {
        match envelope {
            // Without a quorum it may be deposed. Agents must look for its successor, or that one will lose them.
            Envelope::Heartbeats(_) if !self.context.replica.status().leads => Err(RpcError::NotLeader),
            Envelope::Heartbeats(heard) => Ok(Reply::Heartbeats(self.receive(heard))),
            // From format version 2 the ledger has them, and a node is shown as suspect only once it gets no work.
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
    excuse(&mut heard, seconds(3), now);
    assert_eq!(now - heard[&VertexId::ROOT], seconds(7));
    excuse(&mut heard, seconds(60), now);
    assert_eq!(heard[&VertexId::ROOT], now);
}
