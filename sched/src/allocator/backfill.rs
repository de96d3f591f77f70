//! `fcfs` and `easy`: what may start behind the first job that has to wait.

use std::sync::Arc;

use super::advance_reservations::Blocking;
use super::pass_state::{PassJob, PassState};
use super::plugins::PassPlugins;
use crate::graph::ResourceUnits;
use crate::matcher::{Placement, Shape};
use crate::policy::QueuePolicy;
use crate::queue::PendingReason;
use crate::time::{StartTime, Timestamp};

#[derive(Debug, Default)]
pub(super) struct Backfill {
    /// The first job that is waiting for room.
    head: Option<PassJob>,
    /// Worked out only once some later job could start.
    reservation: Option<Reservation>,
    /// Requests that have failed. A pass only fills the machine, so they would fail again.
    failed: Vec<Failure>,
}

/// EASY reserves a time. The resources are only a witness that the head job fits then.
#[derive(Debug)]
struct Reservation {
    at: Timestamp,
    witness: Vec<ResourceUnits>,
}

#[derive(Debug)]
struct Failure {
    shape: Arc<Shape>,
    barring: Blocking,
    wait: PendingReason,
}

impl Reservation {
    fn new(state: &PassState, head: &PassJob) -> Self {
        let from = |start| StartTime::later(start, head.limit());
        let place = |start| Some((start, state.place(head, from(start), &[])?));
        // While the same advance reservations are in the way, what fits at one time fits at every later one.
        let alike =
            |a: &_, b: &_| state.windows.barring(head, from(*a)) == state.windows.barring(head, from(*b));
        let first = |starts: &[Timestamp]| {
            let (&likeliest, rest) = starts.split_first()?;
            place(likeliest)
                .or_else(|| place(*rest.get(rest.partition_point(|&start| place(start).is_none()))?))
        };
        let starts = state.machine.possible_starts(&head.shape, state.ends(), head.limit());
        let found = starts.chunk_by(alike).find_map(first).or_else(|| place(Timestamp::SOME_DAY));
        let (at, witness) = found.unwrap_or((Timestamp::SOME_DAY, Placement::default()));
        Self { at, witness: witness.resources }
    }

    fn is_outlasted_by(&self, end: Timestamp) -> bool {
        end > self.at || end == Timestamp::SOME_DAY
    }
}

impl Backfill {
    pub(super) fn has_head(&self) -> bool {
        self.head.is_some()
    }

    pub(super) fn decide(
        &mut self,
        state: &PassState,
        plugins: &mut PassPlugins<'_>,
        job: &PassJob,
    ) -> Result<Placement, PendingReason> {
        if let (QueuePolicy::Fcfs, Some(head)) = (state.settings.policy, &self.head) {
            return Err(PendingReason::Behind(head.id()));
        }
        let barring = state.windows.barring(job, job.starting(state.now));
        let end = state.now.after(job.limit());
        let outlasts = self.reservation.as_ref().is_some_and(|own| own.is_outlasted_by(end));
        let applies = |known: &&Failure| {
            Arc::ptr_eq(&known.shape, &job.shape)
                && known.barring == barring
                && (outlasts || known.wait == PendingReason::Resources)
        };
        if let Some(known) = self.failed.iter().find(applies) {
            return Err(known.wait.clone());
        }
        let placement = self.place(state, plugins, job).inspect_err(|reason| {
            self.head.get_or_insert_with(|| job.clone());
            let failure = Failure { shape: job.shape.clone(), barring, wait: reason.clone() };
            self.failed.extend(job.barred.is_empty().then_some(failure));
        })?;
        // It must leave the first job room under their limits too.
        match (&self.head, &self.reservation) {
            (Some(head), Some(reservation))
                if reservation.is_outlasted_by(end)
                    && state.running_totals.is_short_for_both(&state.queues, &head.queued, &job.queued) =>
            {
                Err(PendingReason::WouldDelay(head.id()))
            }
            _ => Ok(placement),
        }
    }

    fn place(
        &mut self,
        state: &PassState,
        plugins: &mut PassPlugins<'_>,
        job: &PassJob,
    ) -> Result<Placement, PendingReason> {
        let placement = plugins.place(state, job, &[]).ok_or(PendingReason::Resources)?;
        let Some(head) = &self.head else { return Ok(placement) };
        let reservation = self.reservation.get_or_insert_with(|| Reservation::new(state, head));
        if !reservation.is_outlasted_by(state.now.after(job.limit())) {
            return Ok(placement);
        }
        // With no known start the witness must stay put, or endless jobs could keep it from draining.
        if reservation.at < Timestamp::SOME_DAY
            && let Some(elsewhere) =
                state.place(head, StartTime::later(reservation.at, head.limit()), &placement.resources)
        {
            reservation.witness = elsewhere.resources;
            return Ok(placement);
        }
        plugins.place(state, job, &reservation.witness).ok_or(PendingReason::WouldDelay(head.id()))
    }

    /// What a job that would run until `end` must leave to the first waiting job.
    pub(super) fn spoken_for(
        &mut self,
        state: &PassState,
        job: &PassJob,
        end: Timestamp,
    ) -> &[ResourceUnits] {
        let Some(head) = self.head.as_ref().filter(|head| head.id() != job.id()) else { return &[] };
        let reservation = self.reservation.get_or_insert_with(|| Reservation::new(state, head));
        if reservation.is_outlasted_by(end) { &reservation.witness } else { &[] }
    }
}
