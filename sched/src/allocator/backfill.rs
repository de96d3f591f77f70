//! The `fcfs`, `easy` and `adaptive` policies: which jobs may start behind the first job that has to wait.
//!
//! That job is called the head. Under `fcfs` no job passes it. Otherwise a later job may start if the head
//! can still start as early.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::advance_reservations::Blocking;
use super::head::{HeadReservation, Leftovers, place_later};
use super::pass_state::{PassJob, PassState};
use super::placer::{Placer, Unplaced};
use crate::graph::ResourceUnits;
use crate::matcher::{MatchPolicy, Placement, PlannedReleases};
use crate::policy::QueuePolicy;
use crate::queue::PendingReason;
use crate::time::Timestamp;

/// The state of these policies during one pass.
#[derive(Debug, Default)]
pub(super) struct Backfill {
    /// The first job in this pass that had to wait for resources.
    head: Option<PassJob>,
    /// A time before which the head cannot start, by counts alone. It is computed once a later job could
    /// start.
    not_before: Option<Timestamp>,
    /// The head's earliest start. It is computed once a later job could start and would run past
    /// `not_before`.
    reservation: Option<HeadReservation>,
    /// What the head leaves, with the number of grants that the pass had made when that was counted.
    leftovers: Option<(usize, Leftovers)>,
    /// The requests that could not start in this pass, by the address of their shape. A pass only uses
    /// resources up, so the same request would fail again.
    failed: FxHashMap<usize, Vec<Failure>>,
    pub(super) cache: BackfillCache,
}

/// What one pass hands on to the next. It saves time, and changes no decision.
#[derive(Debug, Default)]
pub(super) struct BackfillCache {
    pub(super) releases: PlannedReleases,
    last_search: Option<HeadSearch>,
}

/// One search for a head's earliest start, with all that its result depends on.
#[derive(Debug)]
struct HeadSearch {
    head: PassJob,
    policy: MatchPolicy,
    /// The value of [`PlannedReleases::recounts`], or `None` if the search had to keep off some nodes.
    recounts: Option<u64>,
    reservation: HeadReservation,
}

/// A request that could not start, with the advance reservations that were in its way.
#[derive(Debug)]
struct Failure {
    blocking: Blocking,
    /// When the job would have ended.
    end: Timestamp,
    reason: PendingReason,
}

impl BackfillCache {
    pub(super) fn reserve(&mut self, state: &PassState, head: &PassJob) -> HeadReservation {
        self.releases.update(&state.resource_state);
        let policy = state.settings.matching;
        let is_unhindered = state.advance_reservations.all.is_empty() && head.rejected_nodes.is_empty();
        let recounts = is_unhindered.then_some(self.releases.recounts);
        let last = self.last_search.as_ref().filter(|last| last.head.id() == head.id());
        // A pass that only a submission has caused would repeat the last pass's search.
        if let Some(last) = last
            && is_unhindered
            && (last.recounts, last.policy, last.head.limit()) == (recounts, policy, head.limit())
            && Arc::ptr_eq(&last.head.shape, &head.shape)
            && last.reservation.start > state.soon()
        {
            return last.reservation.clone();
        }
        let expected = last.map_or(state.now, |last| last.reservation.start);
        let reservation = HeadReservation::new(state, &self.releases, head, expected);
        self.last_search =
            Some(HeadSearch { head: head.clone(), policy, recounts, reservation: reservation.clone() });
        reservation
    }
}

impl Backfill {
    pub(super) fn new(cache: BackfillCache) -> Self {
        Self { cache, ..Self::default() }
    }

    pub(super) fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// The resources that the search for a job will probably have to keep off. `None` if the job is unlikely to start:
    /// it is known to lack room, or it would outlast the head and leave it too little.
    pub(super) fn likely_avoided(&self, state: &PassState, job: &PassJob) -> Option<&[ResourceUnits]> {
        if !self.has_head() {
            return Some(&[]);
        }
        if !state.may_fit_now(job) {
            return None;
        }
        let start = self.reservation.as_ref().map(|reservation| reservation.start).or(self.not_before);
        let end = state.now.after(job.limit());
        let mut avoided = &[][..];
        if Some(end) > start || end >= Timestamp::SOME_DAY {
            let (_, leftovers) = self.leftovers.as_ref().filter(|(_, leftovers)| leftovers.may_hold(job))?;
            avoided = &leftovers.fixed_nodes;
        }
        self.known_failure(state, job).is_none().then_some(avoided)
    }

    /// Whether counts alone show that a job behind the head must wait for resources. That is so for most jobs of a
    /// full machine.
    pub(super) fn lacks_room(&self, state: &PassState, job: &PassJob) -> bool {
        self.has_head()
            && state.settings.policy != QueuePolicy::Fcfs
            && !job.shape.may_fit(state.resource_state.free())
            && !job.concerns_plugins
    }

    /// Returns a placement on which a job may start now, or the reason why it must wait. The first job that
    /// must wait becomes the head.
    pub(super) fn decide(
        &mut self,
        state: &mut PassState,
        placer: &mut Placer<'_, '_>,
        job: &PassJob,
    ) -> Result<Placement, Unplaced> {
        if let Some(head) = &self.head {
            if state.settings.policy == QueuePolicy::Fcfs {
                return Err(PendingReason::Behind(head.id()).into());
            }
            state.catch_up();
            if !state.may_fit_now(job) {
                return Err(PendingReason::Resources.into());
            }
        }
        if let Some(reason) = self.known_failure(state, job) {
            return Err(reason.into());
        }
        let end = state.now.after(job.limit());
        let placed = self.place(state, placer, job);
        if let Err(Unplaced::Waits(reason)) = &placed {
            self.head.get_or_insert_with(|| job.clone());
            // If plugins rejected nodes for this job, another job of the same shape might still fit.
            if job.rejected_nodes.is_empty() {
                let blocking = state.advance_reservations.blocking(job, job.starting(state.now));
                let failure = Failure { blocking, end, reason: reason.clone() };
                self.failed.entry(Arc::as_ptr(&job.shape).addr()).or_default().push(failure);
            }
        }
        let placement = placed?;
        // A job that outlasts the reservation must also leave the head room under the limits that bind both.
        match (&self.head, &self.reservation) {
            (Some(head), Some(reservation))
                if reservation.is_outlasted_by(end)
                    && state.running_totals.is_short_for_both(&state.queues, &head.queued, &job.queued) =>
            {
                Err(PendingReason::WouldDelay(head.id()).into())
            }
            _ => Ok(placement),
        }
    }

    /// The reason for which an earlier job of this pass failed, if this job must fail in the same way.
    fn known_failure(&self, state: &PassState, job: &PassJob) -> Option<PendingReason> {
        let failures = self.failed.get(&Arc::as_ptr(&job.shape).addr())?;
        let blocking = state.advance_reservations.blocking(job, job.starting(state.now));
        let end = state.now.after(job.limit());
        let outlasts = self.reservation.as_ref().is_some_and(|reservation| reservation.is_outlasted_by(end));
        let applies = |known: &&Failure| {
            known.blocking == blocking
                && (end >= known.end || !state.reserves_replacements)
                && (outlasts || known.reason == PendingReason::Resources)
        };
        failures.iter().find(applies).map(|known| known.reason.clone())
    }

    /// Whether a job that ends at `end` may still be running when the head is due to start. If so, the head
    /// has a reservation afterwards.
    fn outlasts_head(&mut self, state: &PassState, end: Timestamp) -> bool {
        let Self { head: Some(head), cache, .. } = self else { return false };
        let not_before = *self.not_before.get_or_insert_with(|| {
            cache.releases.update(&state.resource_state);
            cache.releases.enough_from(&state.resource_state, &head.shape)
        });
        if end <= not_before && end < Timestamp::SOME_DAY {
            return false;
        }
        self.reservation.get_or_insert_with(|| cache.reserve(state, head)).is_outlasted_by(end)
    }

    /// Finds resources that are free now, and whose use would not delay the head.
    fn place(
        &mut self,
        state: &PassState,
        placer: &mut Placer<'_, '_>,
        job: &PassJob,
    ) -> Result<Placement, Unplaced> {
        let outlasts = self.outlasts_head(state, state.now.after(job.limit()));
        let (true, Some(head), Some(reservation)) = (outlasts, &self.head, &mut self.reservation) else {
            return Ok(placer.place(state, job, &[])?.ok_or(PendingReason::Resources)?);
        };
        let would_delay = PendingReason::WouldDelay(head.id());
        let releases = &mut self.cache.releases;
        // If the head's start is unknown, its placement must stay put, or jobs without time limits could keep
        // every placement busy for ever.
        let may_move = reservation.start < Timestamp::SOME_DAY;

        // While the cluster drains for a wide head, most jobs fit now and would delay it. Counts show that,
        // which spares the shards those questions. A search on the pass's own copy is cheap, and tells the
        // reasons apart.
        let mut fixed_nodes = &[][..];
        if may_move && matches!(placer, Placer::Shards(_)) {
            let grants = state.granted.len();
            self.leftovers.take_if(|(counted_at, _)| *counted_at != grants);
            let (_, leftovers) =
                self.leftovers.get_or_insert_with(|| (grants, reservation.leftovers(state, releases, head)));
            if !leftovers.may_hold(job) {
                return Err(would_delay.into());
            }
            fixed_nodes = &leftovers.fixed_nodes;
        }
        let Some(placement) = placer.place(state, job, fixed_nodes)? else {
            return Err(if fixed_nodes.is_empty() { PendingReason::Resources } else { would_delay }.into());
        };
        if may_move && state.graph().are_on_different_hosts(&placement.resources, &reservation.resources) {
            return Ok(placement);
        }
        if may_move
            && let Some(elsewhere) =
                place_later(state, releases, head, reservation.start, &placement.resources)
        {
            reservation.resources = elsewhere.resources;
            return Ok(placement);
        }
        Ok(placer.place(state, job, &reservation.resources)?.ok_or(would_delay)?)
    }

    /// The resources that a job which would run until `end` must leave free for the head. Empty if there is
    /// no head, if the job is the head, or if it ends in time.
    pub(super) fn reserved_for_head(
        &mut self,
        state: &PassState,
        job: &PassJob,
        end: Timestamp,
    ) -> &[ResourceUnits] {
        let is_head = self.head.as_ref().is_some_and(|head| head.id() == job.id());
        if is_head || !self.outlasts_head(state, end) {
            return &[];
        }
        self.reservation.as_ref().map_or(&[], |reservation| &reservation.resources)
    }
}
