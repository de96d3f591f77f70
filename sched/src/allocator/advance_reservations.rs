//! Advance reservations, as a pass sees them: nodes that some jobs must keep off for a period.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::pass_state::PassJob;
use crate::graph::{Graph, ResourceUnits};
use crate::ledger::Reservation;
use crate::time::{StartTime, Timestamp};

#[derive(Clone, Debug)]
pub(super) struct AdvanceReservations {
    pub(super) graph: Arc<Graph>,
    pub(super) all: Arc<[Arc<Reservation>]>,
}

/// Some of the reservations, by position.
pub(super) type Blocking = SmallVec<[usize; 2]>;

impl AdvanceReservations {
    pub(super) fn barring(&self, job: &PassJob, when: StartTime) -> Blocking {
        (0..self.all.len()).filter(|&position| self.all[position].bars(job.queued.user, when)).collect()
    }

    /// Tidy holds on all that a job must keep off in a period: reserved nodes, what plugins bar, and `more`.
    pub(super) fn fence<'a>(
        &'a self,
        job: &'a PassJob,
        when: StartTime,
        more: &'a [ResourceUnits],
    ) -> Cow<'a, [ResourceUnits]> {
        let reserved = self.barring(job, when).into_iter().map(|position| &*self.all[position].nodes);
        let mut lists = reserved.chain([&*job.barred, more]).filter(|list| !list.is_empty());
        let mut fence = Cow::Borrowed(lists.next().unwrap_or_default());
        lists.for_each(|list| fence.to_mut().extend(list));
        if let Cow::Owned(resources) = &mut fence {
            self.graph.normalize(resources);
        }
        fence
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = Timestamp> {
        self.all.iter().map(|window| window.until)
    }
}
