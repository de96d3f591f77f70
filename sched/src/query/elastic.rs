//! Changes a session's graph: adds and removes resources, and sets properties.
//!
//! Jobs keep whatever is left of their resources. Jobspecs must be compiled again afterwards.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Session;
use crate::graph::{Graph, Inventory, ResourceUnits, VertexId};
use crate::matcher::ResourceState;
use crate::text::idset;

/// For each leaf that has moved out of its bitmap to get a property, the new vertex that it has become.
type Moves = BTreeMap<ResourceUnits, VertexId>;

impl Session {
    /// Adds the resources of an inventory that the graph does not have yet.
    pub fn attach(&mut self, addition: Inventory) -> Result<(), String> {
        self.apply_pending_properties()?;
        self.replace(self.machine.graph().attach(&Graph::new(addition)?)?, &Moves::new());
        Ok(())
    }

    pub fn remove_path(&mut self, path: &str) -> Result<(), String> {
        let resource = self.lookup(path)?;
        if resource.is_empty() {
            return Err(format!("the graph has no {path}"));
        }
        self.replace(self.machine.graph().remove(&resource)?, &Moves::new());
        Ok(())
    }

    /// Removes every resource of some broker ranks, which are given as an idset such as `0-3,7`.
    pub fn remove_ranks(&mut self, ranks: &str) -> Result<(), String> {
        self.apply_pending_properties()?;
        let graph = self.machine.graph();
        let ranges = idset::ranges(ranks)?;
        let named = |rank: u64| ranges.iter().any(|range| range.contains(&rank));
        let resource: Vec<ResourceUnits> = graph
            .present()
            .filter(|&id| graph.rank_of(id).is_some_and(named))
            .map(|id| graph.all_of(id))
            .collect();
        if resource.is_empty() {
            return Err(format!("the graph has none of the ranks {ranks}"));
        }
        self.replace(graph.remove(&resource)?, &Moves::new());
        Ok(())
    }

    /// Sets a property on the resources at a path. Returns whether there is anything at the path.
    pub fn set_property(&mut self, path: &str, name: &str, value: &str) -> bool {
        let found = self.machine.graph().lookup_all(path);
        self.pending_properties
            .extend(found.iter().map(|&resource| (resource, name.to_owned(), value.to_owned())));
        !found.is_empty()
    }

    /// Rebuilds the graph with the properties that have been set since it was last built.
    pub(super) fn apply_pending_properties(&mut self) -> Result<(), String> {
        if self.pending_properties.is_empty() {
            return Ok(());
        }
        let mut inventory = self.machine.graph().inventory().clone();
        let mut moves = Moves::new();
        for (resource, name, value) in std::mem::take(&mut self.pending_properties) {
            let moved = moves.get(&resource).map(|&vertex| ResourceUnits { vertex, units: 1 });
            let vertex = inventory.set_property(moved.unwrap_or(resource), &name, &value);
            if vertex != resource.vertex {
                moves.insert(resource, vertex);
            }
        }
        self.replace(Graph::new(inventory)?, &moves);
        Ok(())
    }

    /// Switches to a new graph, and carries the down marks and the jobs' bookings over to it.
    fn replace(&mut self, graph: Graph, moves: &Moves) {
        let old = std::mem::replace(&mut self.machine, ResourceState::new(Arc::new(graph)));
        let graph = self.machine.graph().clone();
        // Translates units of the old graph to the new one, following moves and dropping what was removed.
        let carry = |units: ResourceUnits| {
            let of_vertex =
                moves.range(ResourceUnits { units: 0, ..units }..=ResourceUnits { units: u64::MAX, ..units });
            let moved = of_vertex
                .filter(move |(offset, _)| offset.units & units.units != 0)
                .map(|(_, &vertex)| ResourceUnits { vertex, units: 1 });
            let stays = ResourceUnits { units: units.units & !graph[units.vertex].gone, ..units };
            moved.chain([stays]).filter(|units| units.units != 0 && graph[units.vertex].everything() != 0)
        };
        for vertex in old.graph().present() {
            let down = old.down(vertex);
            let all = old.graph()[vertex].everything();
            if down != old.graph()[vertex].down {
                for up in carry(ResourceUnits { vertex, units: all & !down }) {
                    self.machine.mark(up, false);
                }
                for down in carry(ResourceUnits { vertex, units: down }) {
                    self.machine.mark(down, true);
                }
            }
        }
        for job in self.jobs.iter_mut() {
            let Some(resources) = &mut job.resources else { continue };
            *resources = resources.iter().flat_map(|&units| carry(units)).collect();
            graph.normalize(resources);
            self.machine.book(resources, job.interval);
        }
    }
}
