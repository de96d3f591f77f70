//! Use of a node that berth did not place. It is a fact, so it is recorded even where there is no room for it.

use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::bookings::FOR_GOOD;
use super::{Ledger, Refusal, StateChange, Subject};
use crate::graph::{Amounts, ResourceUnits, Sharing, VertexId};
use crate::matcher::{Change, ResourceState};

const MAX_KEY: usize = 255;
const MAX_FOREIGN: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Foreign {
    pub node: VertexId,
    /// Whether it belongs to the node itself, as a static pod does.
    pub is_static: bool,
    pub amounts: Amounts,
}

impl Ledger {
    /// In order of key, from the one after `after`.
    pub fn foreign(&self, after: Option<&str>) -> impl Iterator<Item = (&String, &Foreign)> + use<'_> {
        self.foreign.range::<str, _>((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    /// The nodes with more foreign use than their jobs leave room for.
    pub(crate) fn overcommitted(&self) -> impl Iterator<Item = VertexId> {
        self.overcommitted.iter().copied()
    }

    /// The foreign use of a node that there is no room for.
    pub fn overcommit(&self, id: VertexId) -> Amounts {
        let (Ok(graph), Some(node)) = (self.graph(), self.nodes.get(&id)) else { return Amounts::default() };
        let mut excess = node.foreign.clone();
        excess.subtract(&Amounts::of(graph, &node.taken));
        excess
    }

    /// A known key is replaced.
    pub(super) fn add_foreign(
        &mut self,
        key: &str,
        node: &str,
        is_static: bool,
        amounts: &str,
    ) -> Result<(), Refusal> {
        let graph = self.graph()?;
        let node = self.node_id(node)?;
        let amounts = Amounts::parse(graph, amounts)?;
        self.check_foreign_key(key)?;
        let outside =
            |&(kind, _): &(_, u64)| graph.facts(kind).only_branches || !graph.facts(kind).any_in_hosts;
        if let Some((kind, _)) = amounts.iter().find(outside) {
            return Err(format!(
                "foreign use is of what nodes have in them, and `{}` is not",
                graph.kind_name(kind)
            )
            .into());
        }
        self.set_foreign(key, Foreign { node, is_static, amounts });
        Ok(())
    }

    pub(super) fn check_foreign_key(&self, key: &str) -> Result<(), String> {
        if (1..=MAX_KEY).contains(&key.len())
            && (self.foreign.len() < MAX_FOREIGN || self.foreign.contains_key(key))
        {
            Ok(())
        } else {
            Err(format!("there may be {MAX_FOREIGN} foreign allocations, with keys of 1 to {MAX_KEY} bytes"))
        }
    }

    pub(super) fn set_foreign(&mut self, key: &str, foreign: Foreign) {
        let node = foreign.node;
        self.remove_foreign(key);
        self.nodes.entry(node).and_modify(|node| node.foreign.add(&foreign.amounts));
        self.foreign.insert(key.to_owned(), foreign);
        self.fit_foreign(node);
    }

    pub(super) fn remove_foreign(&mut self, key: &str) {
        if let Some(Foreign { node, amounts, .. }) = self.foreign.remove(key) {
            self.event_log.record(Subject::Foreign(key.into()), "removed");
            self.nodes.entry(node).and_modify(|node| node.foreign.subtract(&amounts));
            self.fit_foreign(node);
        }
    }

    /// Books as much of a node's foreign use as its jobs leave room for, so that the matcher keeps off it.
    pub(super) fn fit_foreign(&mut self, id: VertexId) {
        let (Some(machine), Some(node)) = (&self.resource_state, self.nodes.get_mut(&id)) else { return };
        let taken = unheld(machine, id, node.foreign.clone());
        if taken != node.taken {
            let old = std::mem::replace(&mut node.taken, taken.clone());
            self.release(old, FOR_GOOD);
            if !taken.is_empty() {
                self.change(Change::Booked(taken, FOR_GOOD));
            }
        }
        if !self.overcommit(id).is_empty() {
            self.overcommitted.insert(id);
        } else if self.overcommitted.remove(&id) {
            // Trials may use the node again, even if nothing on it has come free.
            self.events.push(StateChange::Rules);
        }
    }
}

/// Up to some amounts of what no job holds in a node.
fn unheld(machine: &ResourceState, node: VertexId, mut wanted: Amounts) -> Vec<ResourceUnits> {
    let graph = machine.graph();
    let by_jobs = |id: VertexId| {
        let spans = machine
            .shard_of(id)
            .spans(id)
            .iter()
            .filter(|(interval, _)| interval.start.is_none() && *interval != FOR_GOOD);
        spans.fold(0, |held, (_, share)| graph[id].with(held, *share))
    };
    let mut resources = Vec::new();
    let most = if wanted.is_empty() { 0 } else { usize::MAX };
    for id in graph.subtree(node).take(most).filter(|&id| graph[id].sharing != Sharing::Branch) {
        let vertex = &graph[id];
        let want = wanted.get(graph[id].kind);
        if want == 0 || graph.ancestors(id).skip(1).any(|above| by_jobs(above) != 0) {
            continue;
        }
        let free = vertex.without(vertex.everything(), by_jobs(id));
        let share =
            vertex.portion(if vertex.sharing == Sharing::Pool { free } else { free & !vertex.down }, want);
        resources.extend((share != 0).then_some(ResourceUnits { vertex: id, units: share }));
        wanted.subtract(&Amounts::one(vertex.kind, vertex.amount(share)));
    }
    graph.normalize(&mut resources);
    resources
}
