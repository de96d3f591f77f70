//! Finds the jobs that could not start even if every running job ended, such as a job that needs a drained node.
//!
//! A pass leaves these jobs out, so that they block no other job and get no backfill reservation.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::advance_reservations::Blocking;
use super::pass_state::{PassJob, PassState};
use crate::ledger::Reservation;
use crate::matcher::{MatchPolicy, Shape};
use crate::queue::PendingReason;
use crate::time::{StartTime, Timestamp};

/// Remembers the shapes that fit once the running jobs have ended. It lasts from pass to pass.
#[derive(Default)]
pub(super) struct FeasibilityCache {
    /// The count of lasting losses of resources, and the advance reservations, for which `feasible` is true.
    valid_for: (u64, Arc<[Arc<Reservation>]>),
    /// Keyed by a shape's address and the reservations that it must avoid. The value keeps the shape alive,
    /// so that no other shape can get its address.
    feasible: FxHashMap<(usize, Blocking), Arc<Shape>>,
}

impl FeasibilityCache {
    const CAPACITY: usize = 4096;

    /// Clears the cache if it is too large, resources have been lost, or advance reservations have changed.
    pub(super) fn refresh(&mut self, state: &PassState) {
        let current = (state.resource_state.losses, state.advance_reservations.all.clone());
        if current != self.valid_for || self.feasible.len() > Self::CAPACITY {
            self.feasible.clear();
        }
        self.valid_for = current;
    }

    /// Why a job would not fit even on an idle cluster: a plugin, an advance reservation or unavailable
    /// resources. `None` if it would fit.
    pub(super) fn reason(&mut self, state: &PassState, job: &PassJob) -> Option<PendingReason> {
        let reservations = &state.advance_reservations;
        let when = job.starting(state.now);
        let key = (Arc::as_ptr(&job.shape).addr(), reservations.blocking(job, when));
        if job.rejected_nodes.is_empty() && self.feasible.contains_key(&key) {
            return None;
        }
        let some_day = StartTime::later(Timestamp::SOME_DAY, None);
        let fits = |avoid: &[_]| {
            state.resource_state.place_avoiding(&job.shape, MatchPolicy::FIRST, some_day, avoid).is_some()
        };
        if fits(&reservations.excluded(job, when, &[])) {
            self.feasible.insert(key, job.shape.clone());
            return None;
        }
        if !job.rejected_nodes.is_empty() {
            return Some(PendingReason::Plugin(state.runner(job).blocking_rules(&job.rejected_nodes)));
        }
        // Name a reservation that alone keeps the job out, or else the first that overlaps its time.
        let blocking = || key.1.iter().map(|&position| &reservations.all[position]);
        match blocking().find(|reservation| !fits(&reservation.nodes)).or(blocking().next()) {
            Some(reservation) if fits(&[]) => Some(PendingReason::Reserved(reservation.name.clone())),
            _ => Some(PendingReason::Unavailable),
        }
    }
}
