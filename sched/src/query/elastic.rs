//! Changes to a session's graph. Jobs keep what is left of their resources, and wishes must be compiled again.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Session;
use crate::graph::{Graph, Inventory, ResourceUnits, VertexId};
use crate::matcher::ResourceState;
use crate::text::idset;

/// For members that have left their runs: the vertex that each has become.
type Moves = BTreeMap<ResourceUnits, VertexId>;

impl Session {
    pub fn attach(&mut self, addition: Inventory) -> Result<(), String> {
        self.settle()?;
        self.replace(self.machine.graph().attach(&Graph::new(addition)?)?, &Moves::new());
        Ok(())
    }

    pub fn remove_path(&mut self, path: &str) -> Result<(), String> {
        let what = self.lookup(path)?;
        if what.is_empty() {
            return Err(format!("the graph has no {path}"));
        }
        self.replace(self.machine.graph().remove(&what)?, &Moves::new());
        Ok(())
    }

    pub fn remove_ranks(&mut self, ranks: &str) -> Result<(), String> {
        self.settle()?;
        let graph = self.machine.graph();
        let ranges = idset::ranges(ranks)?;
        let named = |rank: u64| ranges.iter().any(|range| range.contains(&rank));
        let what: Vec<ResourceUnits> = graph
            .present()
            .filter(|&id| graph.rank_of(id).is_some_and(named))
            .map(|id| graph.all_of(id))
            .collect();
        if what.is_empty() {
            return Err(format!("the graph has none of the ranks {ranks}"));
        }
        self.replace(graph.remove(&what)?, &Moves::new());
        Ok(())
    }

    /// Tells whether there is anything at the path.
    pub fn set_property(&mut self, path: &str, name: &str, value: &str) -> bool {
        let found = self.machine.graph().lookup_all(path);
        self.unset.extend(found.iter().map(|&what| (what, name.to_owned(), value.to_owned())));
        !found.is_empty()
    }

    /// Puts the properties that were set into the graph.
    pub(super) fn settle(&mut self) -> Result<(), String> {
        if self.unset.is_empty() {
            return Ok(());
        }
        let mut inventory = self.machine.graph().inventory().clone();
        let mut moves = Moves::new();
        for (what, name, value) in std::mem::take(&mut self.unset) {
            let moved = moves.get(&what).map(|&vertex| ResourceUnits { vertex, units: 1 });
            let vertex = inventory.set_property(moved.unwrap_or(what), &name, &value);
            moves.extend((vertex != what.vertex).then_some((what, vertex)));
        }
        self.replace(Graph::new(inventory)?, &moves);
        Ok(())
    }

    fn replace(&mut self, graph: Graph, moves: &Moves) {
        let old = std::mem::replace(&mut self.machine, ResourceState::new(Arc::new(graph)));
        let graph = self.machine.graph().clone();
        let carry = |units: ResourceUnits| {
            let of_vertex =
                moves.range(ResourceUnits { units: 0, ..units }..=ResourceUnits { units: u64::MAX, ..units });
            let moved = of_vertex
                .filter(move |(member, _)| member.units & units.units != 0)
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
        for (resources, interval) in
            self.jobs.iter_mut().filter_map(|job| Some((job.resources.as_mut()?, job.interval)))
        {
            *resources = resources.iter().flat_map(|&units| carry(units)).collect();
            graph.normalize(resources);
            self.machine.book(resources, interval);
        }
    }
}
