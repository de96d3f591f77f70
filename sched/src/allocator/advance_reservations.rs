//! Advance reservations, as a pass sees them: nodes that some jobs must keep off for a period.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::pass_state::Wanted;
use crate::graph::{Graph, Hold};
use crate::ledger::Reservation;
use crate::time::{Timestamp, When};

#[derive(Clone, Debug)]
pub(super) struct Windows {
    pub(super) graph: Arc<Graph>,
    pub(super) all: Arc<[Arc<Reservation>]>,
}

/// Some of the reservations, by position.
pub(super) type Barring = SmallVec<[usize; 2]>;

impl Windows {
    pub(super) fn barring(&self, job: &Wanted, when: When) -> Barring {
        (0..self.all.len()).filter(|&position| self.all[position].bars(job.ticket.user, when)).collect()
    }

    /// Tidy holds on all that a job must keep off in a period: reserved nodes, what plugins bar, and `more`.
    pub(super) fn fence<'a>(&'a self, job: &'a Wanted, when: When, more: &'a [Hold]) -> Cow<'a, [Hold]> {
        let reserved = self.barring(job, when).into_iter().map(|position| &*self.all[position].nodes);
        let mut lists = reserved.chain([&*job.barred, more]).filter(|list| !list.is_empty());
        let mut fence = Cow::Borrowed(lists.next().unwrap_or_default());
        lists.for_each(|list| fence.to_mut().extend(list));
        if let Cow::Owned(holds) = &mut fence {
            self.graph.tidy(holds);
        }
        fence
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = Timestamp> {
        self.all.iter().map(|window| window.until)
    }
}
