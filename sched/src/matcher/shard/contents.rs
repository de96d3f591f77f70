//! Compares copies of a shard, for an audit.

use serde::{Deserialize, Serialize};

use crate::graph::{Graph, Hold};
use crate::matcher::Shard;
use crate::time::Term;

/// Everything a shard knows, in a form that can be compared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Contents {
    bookings: Vec<(Hold, Term)>,
    down: Vec<Hold>,
    free: Vec<u64>,
}

impl Shard {
    pub fn contents(&self) -> Contents {
        let mut contents = Contents { free: self.free.clone(), ..Contents::default() };
        for (&vertex, cell) in self.graph.region(self.id).vertices.iter().zip(&self.cells) {
            contents
                .bookings
                .extend(cell.timeline.spans().iter().map(|&(term, share)| (Hold { vertex, share }, term)));
            contents.down.extend((cell.down != 0).then_some(Hold { vertex, share: cell.down }));
        }
        contents.bookings.sort_unstable();
        contents
    }
}

impl Contents {
    /// How `actual` differs from this, which is taken to be right.
    pub fn differences(&self, actual: &Self, graph: &Graph) -> Vec<String> {
        let path =
            |vertex| if graph.contains(vertex) { graph.path(vertex) } else { "an unknown resource".into() };
        let only_in = |one: &Self, other: &Self| -> Vec<String> {
            let extra = one.bookings.iter().filter(|booking| other.bookings.binary_search(booking).is_err());
            extra.map(|(hold, _)| path(hold.vertex)).collect()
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
            .filter(|hold| self.down.contains(hold) != actual.down.contains(hold));
        found.extend(marks.map(|hold| format!("{} is marked up or down wrongly", path(hold.vertex))));
        if found.is_empty() && self != actual {
            found.push("the free counts do not add up".into());
        }
        found
    }
}
