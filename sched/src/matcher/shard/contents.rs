//! Compares two copies of a shard, so that an audit can find a copy that has gone wrong.

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, ResourceUnits};
use crate::matcher::Shard;
use crate::time::Interval;

/// A shard's bookings, down marks and free counts, in a form that can be sent and compared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    bookings: Vec<(ResourceUnits, Interval)>,
    down: Vec<ResourceUnits>,
    free: Vec<u64>,
}

impl Shard {
    pub fn contents(&self) -> Contents {
        let mut contents = Contents { free: self.free.clone(), ..Contents::default() };
        for (&vertex, cell) in self.graph.region(self.id).vertices.iter().zip(&self.cells) {
            for &(interval, units) in cell.timeline.spans() {
                contents.bookings.push((ResourceUnits { vertex, units }, interval));
            }
            if cell.down != 0 {
                contents.down.push(ResourceUnits { vertex, units: cell.down });
            }
        }
        contents.bookings.sort_unstable();
        contents
    }
}

impl Contents {
    /// Describes each way in which `actual` differs from `self`, which is taken to be right. The list is
    /// empty if they are equal.
    pub fn differences(&self, actual: &Self, graph: &Graph) -> Vec<String> {
        let path =
            |vertex| if graph.contains(vertex) { graph.path(vertex) } else { "an unknown resource".into() };
        let only_in = |one: &Self, other: &Self| -> Vec<String> {
            let extra = one.bookings.iter().filter(|booking| other.bookings.binary_search(booking).is_err());
            extra.map(|(units, _)| path(units.vertex)).collect()
        };
        let leaked =
            only_in(actual, self).into_iter().map(|path| format!("{path} is booked, but no job holds it"));
        let lost =
            only_in(self, actual).into_iter().map(|path| format!("{path} is held by a job, but not booked"));
        let mut found: Vec<String> = leaked.chain(lost).collect();
        let marks = self
            .down
            .iter()
            .chain(&actual.down)
            .filter(|units| self.down.contains(units) != actual.down.contains(units));
        found.extend(marks.map(|units| format!("{} is marked up or down wrongly", path(units.vertex))));
        if found.is_empty() && self != actual {
            found.push("the free counts do not add up".into());
        }
        found
    }
}
