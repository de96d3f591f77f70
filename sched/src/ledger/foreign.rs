//! Foreign use: resources of a node that something other than berth's jobs is using. It is a fact and not a
//! request, so it is recorded even if the node has no room for it.

use std::ops::Bound;

use serde::{Deserialize, Serialize};

use super::bookings::INDEFINITELY;
use super::{Ledger, Refusal, StateChange, Subject};
use crate::graph::{Amounts, ResourceUnits, Sharing, VertexId};
use crate::matcher::{Change, ResourceState};

const MAX_KEY: usize = 255;
const MAX_FOREIGN: usize = 1 << 20;

/// One record of foreign use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Foreign {
    pub node: VertexId,
    /// Whether the use belongs to the node itself, as a Kubernetes static pod does.
    pub is_static: bool,
    pub amounts: Amounts,
}

impl Ledger {
    /// The records of foreign use in order of key, starting after the key `after` if it is given.
    pub fn foreign(&self, after: Option<&str>) -> impl Iterator<Item = (&String, &Foreign)> + use<'_> {
        self.foreign.range::<str, _>((after.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    /// The nodes with more foreign use than their jobs leave room for.
    pub(crate) fn overcommitted(&self) -> impl Iterator<Item = VertexId> {
        self.overcommitted.iter().copied()
    }

    /// The part of a node's foreign use that its jobs leave no room for. It is empty if all of it is booked.
    pub fn overcommit(&self, id: VertexId) -> Amounts {
        let Ok(graph) = self.graph() else { return Amounts::default() };
        let Some(node) = self.nodes.get(&id) else { return Amounts::default() };
        let mut excess = node.foreign.clone();
        excess.subtract(&Amounts::of(graph, &node.foreign_booked));
        excess
    }

    /// Records foreign use of a node, replacing any record with the same key. `amounts` is text such as
    /// `core=2`.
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
        let is_outside_nodes =
            |&(kind, _): &(_, u64)| graph.facts(kind).only_branches || !graph.facts(kind).any_in_hosts;
        if let Some((kind, _)) = amounts.iter().find(is_outside_nodes) {
            return Err(format!(
                "foreign use is of what nodes have in them, and `{}` is not",
                graph.type_name(kind)
            )
            .into());
        }
        self.set_foreign(key, Foreign { node, is_static, amounts });
        Ok(())
    }

    /// Checks the length of a key, and that there is room for another record if the key is new.
    pub(super) fn check_foreign_key(&self, key: &str) -> Result<(), String> {
        if (1..=MAX_KEY).contains(&key.len())
            && (self.foreign.len() < MAX_FOREIGN || self.foreign.contains_key(key))
        {
            Ok(())
        } else {
            Err(format!("there may be {MAX_FOREIGN} foreign allocations, with keys of 1 to {MAX_KEY} bytes"))
        }
    }

    /// Stores a record of foreign use that has been checked, and books it as far as there is room.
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

    /// Books as much of a node's foreign use as its jobs leave room for, so that the matcher does not grant
    /// it.
    pub(super) fn fit_foreign(&mut self, id: VertexId) {
        let Some(resource_state) = &self.resource_state else { return };
        let Some(node) = self.nodes.get_mut(&id) else { return };
        let foreign_booked = free_resources(resource_state, id, node.foreign.clone());
        if foreign_booked != node.foreign_booked {
            let old = std::mem::replace(&mut node.foreign_booked, foreign_booked.clone());
            self.release(old, INDEFINITELY);
            if !foreign_booked.is_empty() {
                self.change_resources(Change::Booked(foreign_booked, INDEFINITELY));
            }
        }
        if !self.overcommit(id).is_empty() {
            self.overcommitted.insert(id);
        } else if self.overcommitted.remove(&id) {
            // Preemption trials skip overcommitted nodes, so announce the change even if nothing has come
            // free.
            self.changes.push(StateChange::RulesChanged);
        }
    }
}

/// Chooses resources of a node that no job has, up to the amounts in `wanted`.
fn free_resources(resource_state: &ResourceState, node: VertexId, mut wanted: Amounts) -> Vec<ResourceUnits> {
    if wanted.is_empty() {
        return Vec::new();
    }
    let graph = resource_state.graph();
    // Reservations for the future have a start, and foreign use has no end. What remains is the jobs' use.
    let used_by_jobs = |id: VertexId| {
        let spans = resource_state.shard_of(id).spans(id).iter();
        let of_jobs = spans.filter(|(interval, _)| interval.start.is_none() && *interval != INDEFINITELY);
        of_jobs.fold(0, |used, (_, units)| graph[id].with(used, *units))
    };
    let mut resources = Vec::new();
    for id in graph.subtree(node).filter(|&id| graph[id].sharing != Sharing::Branch) {
        let vertex = &graph[id];
        let amount = wanted.get(vertex.kind);
        if amount == 0 || graph.ancestors(id).skip(1).any(|above| used_by_jobs(above) != 0) {
            continue;
        }
        let free = vertex.without(vertex.everything(), used_by_jobs(id));
        let usable = if vertex.sharing == Sharing::Pool { free } else { free & !vertex.down };
        let units = vertex.portion(usable, amount);
        if units != 0 {
            resources.push(ResourceUnits { vertex: id, units });
        }
        wanted.subtract(&Amounts::one(vertex.kind, vertex.amount(units)));
    }
    graph.normalize(&mut resources);
    resources
}
