//! Advance reservations, as a pass sees them: nodes that some jobs must keep off for a period.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;

use super::pass_state::PassJob;
use crate::graph::{Graph, ResourceUnits};
use crate::ledger::Reservation;
use crate::time::{StartTime, Timestamp};

/// Every advance reservation in the ledger when the pass began.
#[derive(Clone, Debug)]
pub(super) struct AdvanceReservations {
    pub(super) graph: Arc<Graph>,
    pub(super) all: Arc<[Arc<Reservation>]>,
}

/// The reservations that block a job, as positions in [`AdvanceReservations::all`].
pub(super) type Blocking = SmallVec<[usize; 2]>;

impl AdvanceReservations {
    /// The reservations that overlap the period `when` and do not list the job's user.
    pub(super) fn blocking(&self, job: &PassJob, when: StartTime) -> Blocking {
        (0..self.all.len()).filter(|&position| self.all[position].bars(job.queued.user, when)).collect()
    }

    /// All the resources that a job must keep off during `when`, normalized: reserved nodes, the nodes that
    /// plugins reject, and `more`, which must be normalized itself.
    pub(super) fn excluded<'a>(
        &'a self,
        job: &'a PassJob,
        when: StartTime,
        more: &'a [ResourceUnits],
    ) -> Cow<'a, [ResourceUnits]> {
        let reserved = self.blocking(job, when).into_iter().map(|position| &*self.all[position].nodes);
        let mut lists = reserved.chain([&*job.rejected_nodes, more]).filter(|list| !list.is_empty());
        let mut excluded = Cow::Borrowed(lists.next().unwrap_or_default());
        for list in lists {
            excluded.to_mut().extend(list);
        }
        if let Cow::Owned(resources) = &mut excluded {
            self.graph.normalize(resources);
        }
        excluded
    }

    pub(super) fn ends(&self) -> impl Iterator<Item = Timestamp> {
        self.all.iter().map(|reservation| reservation.until)
    }
}
