//! Declares a node lost once it has been silent for the whole grace period.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use berth_net::Fault;
use berth_sched::graph::VertexId;
use berth_sched::ledger::Command;
use ractor::ActorRef;
use tokio::time::Instant;

use crate::Context;
use crate::envelope::{Envelope, Heard, Reply, misdelivered};
use crate::nudges::Nudges;
use crate::shell::{Mail, Worker};

/// Ticks further apart than this mean that this process, not the nodes, was out of action.
const STALL: Duration = Duration::from_secs(1);
/// How often in each grace period it goes through all the nodes.
const SURVEYS: u32 = 30;

pub(crate) struct Liveness {
    context: Arc<Context>,
    /// When each node that is up was last heard, or first seen up by this leader.
    heard: BTreeMap<VertexId, Instant>,
    last_tick: Instant,
    next_survey: Instant,
    nudges: Nudges,
}

impl Liveness {
    fn silent_for(&self, span: Duration) -> Vec<VertexId> {
        let now = Instant::now();
        self.heard.iter().filter(|(_, at)| now - **at > span).map(|(&node, _)| node).collect()
    }
}

/// A leader's own stall counts against no node. Starting afresh would let one that often stalls lose none.
fn excuse(heard: &mut BTreeMap<VertexId, Instant>, stall: Duration, now: Instant) {
    heard.values_mut().for_each(|at| *at = now.min(*at + stall));
}

impl Worker for Liveness {
    const PERIOD: Duration = Duration::from_millis(200);
    const EAGER: bool = true;

    fn new(context: Arc<Context>, _: ActorRef<Mail>) -> Self {
        let now = Instant::now();
        Self { context, heard: BTreeMap::new(), last_tick: now, next_survey: now, nudges: Nudges::default() }
    }

    async fn tick(&mut self) {
        let (replica, now) = (&self.context.replica, Instant::now());
        let since = now - std::mem::replace(&mut self.last_tick, now);
        if since > STALL || !replica.standing().leads {
            excuse(&mut self.heard, since, now);
        }
        self.nudges.send(&self.context);
        if now < self.next_survey {
            return;
        }
        self.next_survey = now + self.context.config.nodes.grace / SURVEYS;
        let Ok(graph) = replica.read(|ledger| {
            self.heard.retain(|id, _| ledger.nodes().contains_key(id));
            for (&id, node) in ledger.nodes() {
                match node.is_up() {
                    true => _ = self.heard.entry(id).or_insert(now),
                    false => _ = self.heard.remove(&id),
                }
            }
            ledger.graph().cloned()
        }) else {
            return;
        };
        let lost = self.silent_for(self.context.config.nodes.grace);
        let names: Vec<String> = lost.iter().map(|&node| graph[node].name()).collect();
        if !lost.is_empty() && replica.propose(None, Command::NodesLost(names.clone())).await.is_ok() {
            tracing::warn!(
                nodes = berth_sched::text::hostlist::compress(&names),
                "lost: silent for the whole grace period"
            );
            lost.iter().for_each(|node| _ = self.heard.remove(node));
        }
    }

    async fn answer(&mut self, envelope: Envelope) -> Result<Reply, Fault> {
        match envelope {
            // Without a quorum it may be deposed. Agents must look for its successor, or that one will lose them.
            Envelope::Heard(_) if !self.context.replica.standing().leads => Err(Fault::NotLeader),
            Envelope::Heard(Heard { nodes, versions }) => {
                self.context.note_agent_versions(&nodes, &versions);
                let now = Instant::now();
                for node in nodes {
                    self.heard.entry(node).and_modify(|at| *at = now);
                    self.nudges.heard(node);
                }
                Ok(Reply::Heard(()))
            }
            Envelope::Suspects(_) => {
                Ok(Reply::Suspects(self.silent_for(self.context.config.nodes.grace / 2)))
            }
            _ => Err(misdelivered()),
        }
    }
}

#[test]
fn a_stall_pauses_a_nodes_silence_and_does_not_end_it() {
    let (start, seconds) = (Instant::now(), Duration::from_secs);
    let (mut heard, now) = (BTreeMap::from([(VertexId::ROOT, start)]), start + seconds(10));
    excuse(&mut heard, seconds(3), now);
    assert_eq!(now - heard[&VertexId::ROOT], seconds(7));
    excuse(&mut heard, seconds(60), now);
    assert_eq!(heard[&VertexId::ROOT], now);
}
