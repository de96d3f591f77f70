//! The `hybrid` and `conservative` policies: a waiting job gets a backfill reservation, which is a start time
//! and resources that later jobs must keep off.
//!
//! Reservations last from pass to pass, and a pass tries only to make each one earlier. Planning afresh could
//! break them: a job that moves into a new gap can take the place of a job that had an earlier reservation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pass_state::{PassJob, PassState};
use super::placer::{Placer, Unplaced};
use crate::graph::{Graph, ResourceUnits};
use crate::job::JobId;
use crate::ledger::Reservation;
use crate::matcher::{LaterSearch, Placement, Shape};
use crate::policy::QueuePolicy;
use crate::queue::PendingReason;
use crate::time::{Interval, StartTime, Timestamp};

/// A job whose start is unknown is booked from this time. Only jobs without a time limit overlap such a
/// booking.
const HORIZON: Timestamp = Timestamp(Timestamp::SOME_DAY.0 - 1);

/// The backfill reservations of all waiting jobs.
#[derive(Clone, Debug, Default)]
pub(super) struct BackfillReservations {
    /// During a pass, each of these reservations is also booked in [`PassState::resource_state`].
    by_job: BTreeMap<JobId, BackfillReservation>,
    /// The urgency that each job had in the last pass, for noticing new jobs and changed urgencies.
    last_urgencies: BTreeMap<JobId, u8>,
    /// [`PassState::gains`] and the advance reservations in the last pass. A change may have opened a gap.
    last_room: (u64, Arc<[Arc<Reservation>]>),
    /// Whether a gap may have opened before the current job's turn. If not, its reservation needs no new
    /// search.
    may_have_gap: bool,
    /// Whether this pass has moved or ended a reservation, leaving a gap that an earlier job may fit.
    has_moved: bool,
    /// How many more jobs may have a reservation in this pass.
    depth_left: usize,
}

/// The start time and the resources that are kept for one waiting job.
#[derive(Clone, Debug)]
pub(super) struct BackfillReservation {
    pub(super) placement: Placement,
    /// [`HORIZON`] if the start is unknown.
    start: Timestamp,
    /// The job's shape and time limit when the reservation was made. A change to either voids the
    /// reservation.
    shape: Arc<Shape>,
    limit: Option<Duration>,
}

impl BackfillReservation {
    /// Finds the earliest future time, from `from` and before `before`, at which a job fits.
    ///
    /// If there is none and `before` is unbounded, the reservation has an unknown start, and names the
    /// resources that the job must wait for. Returns `None` if the job does not fit then either.
    pub(super) fn find(state: &PassState, job: &PassJob, from: Timestamp, before: Timestamp) -> Option<Self> {
        let limit = job.limit();
        let mut search = LaterSearch::new(&state.resource_state, &job.shape, state.settings.matching, limit);
        let mut place = |start| {
            let excluded = state.advance_reservations.excluded(job, StartTime::later(start, limit), &[]);
            search.place(start, &excluded)
        };
        let reserve = |placement, start| Self { placement, start, shape: job.shape.clone(), limit };
        let mut starts = state.ends();
        starts.retain(|&start| from < start && start < before);
        if state.now < from && from < before {
            starts.insert(0, from);
        }
        for start in state.resource_state.possible_starts(&job.shape, starts, limit) {
            if let Some(placement) = place(start) {
                return Some(reserve(placement, start));
            }
        }
        if before <= HORIZON {
            return None;
        }
        Some(reserve(place(Timestamp::SOME_DAY)?, HORIZON))
    }

    /// The reserved start time, or `None` if it is unknown.
    pub(super) fn start(&self) -> Option<Timestamp> {
        if self.start < HORIZON { Some(self.start) } else { None }
    }

    pub(super) fn interval(&self) -> Interval {
        Interval { start: Some(self.start), end: self.start.after(self.limit) }
    }

    /// The first time, no earlier than the reserved start or now, at which the reserved resources are free.
    /// This is how a job that overruns pushes back the reservations behind it. `None` if no such time is
    /// known.
    fn slide(&self, state: &PassState) -> Option<Timestamp> {
        let from = self.start.max(state.now);
        let later =
            state.resource_state.ends.range(from..).map(|(&end, _)| end).take_while(|&end| end < HORIZON);
        std::iter::once(from).chain(later).find(|&start| self.is_free_at(state, start))
    }

    /// Whether no advance reservation or plugin keeps the job off the reserved nodes.
    fn is_allowed(&self, state: &PassState, job: &PassJob) -> bool {
        let excluded =
            state.advance_reservations.excluded(job, StartTime::later(self.start, self.limit), &[]);
        !touches(state.graph(), &self.placement.resources, &excluded)
    }

    fn is_free_at(&self, state: &PassState, start: Timestamp) -> bool {
        state
            .resource_state
            .obstacle(&self.placement.resources, StartTime::later(start, self.limit))
            .is_none()
    }
}

impl BackfillReservations {
    pub(super) fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }

    pub(super) fn get(&self, job: JobId) -> Option<&BackfillReservation> {
        self.by_job.get(&job)
    }

    /// When the next pass is needed: now if this pass has left a gap, and otherwise at the next reserved
    /// start. `None` if no reservation has a known start in the future.
    pub(super) fn next_pass_at(&self, now: Timestamp) -> Option<Timestamp> {
        if self.has_moved {
            return Some(now);
        }
        self.by_job.values().filter_map(BackfillReservation::start).filter(|&start| start > now).min()
    }

    /// At the start of a pass, books the reservations from the last pass that are still valid.
    ///
    /// A job loses its reservation if the job has changed, if its start was unknown, or if a more urgent job
    /// has appeared ahead of it.
    pub(super) fn resume(&mut self, state: &mut PassState, jobs: &[PassJob]) {
        self.depth_left = match state.settings.policy {
            QueuePolicy::Fcfs | QueuePolicy::Easy | QueuePolicy::Adaptive => {
                *self = Self::default();
                return;
            }
            QueuePolicy::Hybrid => state.settings.reservation_depth,
            QueuePolicy::Conservative => usize::MAX,
        };
        let mut old = std::mem::take(&mut self.by_job);
        let old_count = old.len();
        let mut kept = Vec::new();
        let mut highest_new_urgency = 0;
        for job in jobs {
            let urgency = job.queued.spec.urgency;
            if self.last_urgencies.get(&job.id()) != Some(&urgency) {
                highest_new_urgency = highest_new_urgency.max(urgency);
                continue;
            }
            let Some(reservation) = old.remove(&job.id()) else { continue };
            let is_same = reservation.limit == job.limit() && reservation.shape.request == job.shape.request;
            if is_same && urgency >= highest_new_urgency && reservation.start < HORIZON {
                kept.push((job.id(), reservation));
            }
        }
        self.last_urgencies = jobs.iter().map(|job| (job.id(), job.queued.spec.urgency)).collect();
        let room = (state.gains, state.advance_reservations.all.clone());
        if std::mem::take(&mut self.has_moved) {
            self.may_have_gap = true;
        } else {
            self.may_have_gap = room != self.last_room;
            self.last_room = room;
        }
        kept.sort_by_key(|(_, reservation)| reservation.start);
        for (job, reservation) in kept {
            if let Some(start) = reservation.slide(state) {
                self.may_have_gap |= start != reservation.start;
                self.book(state, job, BackfillReservation { start, ..reservation });
            }
        }
        self.may_have_gap |= self.by_job.len() < old_count;
    }

    pub(super) fn book(&mut self, state: &mut PassState, job: JobId, reservation: BackfillReservation) {
        state.resource_state.book(&reservation.placement.resources, reservation.interval());
        self.by_job.insert(job, reservation);
    }

    /// Removes a job's reservation, if it has one, and releases its booking.
    pub(super) fn withdraw(&mut self, state: &mut PassState, job: JobId) -> Option<BackfillReservation> {
        let reservation = self.by_job.remove(&job)?;
        state.resource_state.release(&reservation.placement.resources, reservation.interval());
        Some(reservation)
    }

    /// Returns a placement on which a job can start now without overlapping another job's reservation.
    /// Otherwise returns why the job waits, and reserves its earliest start if the reservation depth allows.
    pub(super) fn decide(
        &mut self,
        state: &mut PassState,
        placer: &mut Placer<'_, '_>,
        job: &PassJob,
    ) -> Result<Placement, Unplaced> {
        if !self.is_empty() {
            state.catch_up();
        }
        let valid = self.by_job.get(&job.id()).filter(|reservation| reservation.is_allowed(state, job));
        let valid_start = valid.map(|reservation| reservation.start);
        if let Some(start) = valid_start
            && start > state.now
            && !self.may_have_gap
            && self.depth_left > 0
        {
            self.depth_left -= 1;
            return Err(PendingReason::Promised(start).into());
        }
        let old = self.withdraw(state, job.id());
        let mut placement = match placer.place(state, job, &[]) {
            Ok(placement) => placement,
            Err(needs_answers) => {
                if let Some(old) = old {
                    self.book(state, job.id(), old);
                }
                return Err(needs_answers);
            }
        };
        if placement.is_none() {
            state.catch_up();
        }
        let old_start = old.as_ref().map(|old| old.start);
        // The old reservation is dropped if an earlier job with an unknown start has since been booked on its
        // resources. Otherwise each of the two jobs would wait for the other.
        let old = old.filter(|old| valid_start.is_some() && old.is_free_at(state, old.start));

        if placement.is_none()
            && let Some(old) = &old
            && old.start <= state.now
            && state.resource_state.obstacle(&old.placement.resources, job.starting(state.now)).is_none()
        {
            placement = Some(old.placement.clone());
        }
        let mut reservation = None;
        if placement.is_none() && self.depth_left > 0 {
            let before = old.as_ref().map_or(Timestamp::NEVER, |old| old.start);
            reservation = BackfillReservation::find(state, job, state.now, before).or(old);
        }
        if old_start.is_some() && old_start != reservation.as_ref().map(|reservation| reservation.start) {
            self.may_have_gap = true;
            self.has_moved = true;
        }
        let Some(reservation) = reservation else { return Ok(placement.ok_or(PendingReason::Resources)?) };
        let reason = reservation.start().map_or(PendingReason::Resources, PendingReason::Promised);
        self.depth_left -= 1;
        self.may_have_gap |= reservation.start().is_none();
        self.book(state, job.id(), reservation);
        Err(reason.into())
    }
}

/// Whether any of `resources` lies on one of `nodes`, which must be normalized.
fn touches(graph: &Graph, resources: &[ResourceUnits], nodes: &[ResourceUnits]) -> bool {
    let is_among =
        |node| graph.in_shard(nodes, graph.shard_of(node)).iter().any(|units| units.vertex == node);
    !nodes.is_empty() && resources.iter().filter_map(|units| graph.node_of(units.vertex)).any(is_among)
}
