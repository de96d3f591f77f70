//! `hybrid` and `conservative`: waiting jobs are promised a time and resources.
//!
//! Promises last from pass to pass and only move forward. Planning afresh would break them: a job that
//! moves into a new gap can take the place of one that was promised an earlier start than its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pass_state::{PassJob, PassState};
use super::plugins::PassPlugins;
use crate::graph::{Graph, ResourceUnits};
use crate::job::JobId;
use crate::ledger::Reservation;
use crate::matcher::{Placement, Shape};
use crate::policy::QueuePolicy;
use crate::queue::PendingReason;
use crate::time::{Interval, StartTime, Timestamp};

/// A job whose start is unknown is booked from here, where only jobs without a limit meet it.
const HORIZON: Timestamp = Timestamp(Timestamp::SOME_DAY.0 - 1);

#[derive(Clone, Debug, Default)]
pub(super) struct BackfillReservations {
    /// In a pass, each is booked on the scene's machine.
    made: BTreeMap<JobId, BackfillReservation>,
    /// The urgency of each job in the last pass.
    seen: BTreeMap<JobId, u8>,
    /// The machine's gains and the advance reservations in that pass.
    room: (u64, Arc<[Arc<Reservation>]>),
    /// Whether a gap may have opened before this job's turn, and whether one has in this pass.
    loosened: bool,
    moved: bool,
    /// How many more this pass may make.
    left: usize,
}

#[derive(Clone, Debug)]
pub(super) struct BackfillReservation {
    pub(super) placement: Placement,
    start: Timestamp,
    shape: Arc<Shape>,
    limit: Option<Duration>,
}

impl BackfillReservation {
    /// The earliest that a job fits in a range of times, or else the resources that it must wait for.
    pub(super) fn find(state: &PassState, job: &PassJob, from: Timestamp, before: Timestamp) -> Option<Self> {
        let limit = job.limit();
        let shape = job.shape.clone();
        let mut starts = state.ends();
        starts.retain(|&start| from < start && start < before);
        starts.splice(..0, (state.now < from && from < before).then_some(from));
        let at = |start| Some((state.place(job, StartTime::later(start, limit), &[])?, start));
        let some_day = || Some((at(Timestamp::SOME_DAY)?.0, HORIZON));
        let found = state.machine.possible_starts(&shape, starts, limit).into_iter().find_map(at);
        let (placement, start) = found.or_else(|| (before > HORIZON).then(some_day)?)?;
        Some(Self { placement, start, shape, limit })
    }

    pub(super) fn start(&self) -> Option<Timestamp> {
        (self.start < HORIZON).then_some(self.start)
    }

    pub(super) fn interval(&self) -> Interval {
        Interval { start: Some(self.start), end: self.start.after(self.limit) }
    }

    /// The first time at which its resources are free. A late job pushes those behind it back, in their order.
    fn slide(&self, state: &PassState) -> Option<Timestamp> {
        let from = self.start.max(state.now);
        let later = state.machine.ends.range(from..).map(|(&end, _)| end).take_while(|&end| end < HORIZON);
        std::iter::once(from).chain(later).find(|&start| self.is_free_at(state, start))
    }

    fn is_free_at(&self, state: &PassState, start: Timestamp) -> bool {
        state.machine.obstacle(&self.placement.resources, StartTime::later(start, self.limit)).is_none()
    }
}

impl BackfillReservations {
    pub(super) fn is_empty(&self) -> bool {
        self.made.is_empty()
    }

    pub(super) fn get(&self, job: JobId) -> Option<&BackfillReservation> {
        self.made.get(&job)
    }

    /// When the next one falls due, or now if one has left a gap that an earlier job may fit.
    pub(super) fn wake(&self, now: Timestamp) -> Option<Timestamp> {
        let due = self.made.values().filter_map(BackfillReservation::start).filter(|&start| start > now);
        due.chain(self.moved.then_some(now)).min()
    }

    /// Books those that still stand. A job that has become more urgent than others voids theirs.
    pub(super) fn resume(&mut self, state: &mut PassState, jobs: &[PassJob]) {
        self.left = match state.settings.policy {
            QueuePolicy::Fcfs | QueuePolicy::Easy => return *self = Self::default(),
            QueuePolicy::Hybrid => state.settings.reservation_depth,
            QueuePolicy::Conservative => usize::MAX,
        };
        let mut old = std::mem::take(&mut self.made);
        let mut kept = Vec::new();
        let mut newest = 0;
        let count = old.len();
        for job in jobs {
            let urgency = job.queued.spec.urgency;
            let is_known = self.seen.get(&job.id()) == Some(&urgency);
            newest = if is_known { newest } else { newest.max(urgency) };
            let stands = |reservation: &BackfillReservation| {
                let is_same =
                    reservation.limit == job.limit() && reservation.shape.request == job.shape.request;
                is_same && is_known && urgency >= newest && reservation.start < HORIZON
            };
            kept.extend(old.remove(&job.id()).filter(stands).map(|reservation| (job.id(), reservation)));
        }
        self.seen = jobs.iter().map(|job| (job.id(), job.queued.spec.urgency)).collect();
        let room = (state.gains, state.windows.all.clone());
        self.loosened =
            std::mem::take(&mut self.moved) || std::mem::replace(&mut self.room, room) != self.room;
        kept.sort_by_key(|(_, reservation)| reservation.start);
        for (job, reservation) in kept {
            if let Some(start) = reservation.slide(state) {
                self.loosened |= start != reservation.start;
                self.make(state, job, BackfillReservation { start, ..reservation });
            }
        }
        self.loosened |= self.made.len() < count;
    }

    pub(super) fn make(&mut self, state: &mut PassState, job: JobId, reservation: BackfillReservation) {
        state.machine.book(&reservation.placement.resources, reservation.interval());
        self.made.insert(job, reservation);
    }

    pub(super) fn withdraw(&mut self, state: &mut PassState, job: JobId) -> Option<BackfillReservation> {
        self.made.remove(&job).inspect(|reservation| {
            state.machine.release(&reservation.placement.resources, reservation.interval())
        })
    }

    /// Starts a job if that breaks no promise, and otherwise promises it the earliest time that does not.
    pub(super) fn decide(
        &mut self,
        state: &mut PassState,
        plugins: &mut PassPlugins<'_>,
        job: &PassJob,
    ) -> Result<Placement, PendingReason> {
        let is_clear = |reservation: &&BackfillReservation| {
            let fence = state.windows.fence(job, StartTime::later(reservation.start, reservation.limit), &[]);
            !touches(state.graph(), &reservation.placement.resources, &fence)
        };
        let standing = self.made.get(&job.id()).filter(is_clear).map(|reservation| reservation.start);
        if let Some(start) = standing.filter(|&start| start > state.now && !self.loosened && self.left > 0) {
            self.left -= 1;
            return Err(PendingReason::Promised(start));
        }
        let old = self.withdraw(state, job.id());
        let was = old.as_ref().map(|reservation| reservation.start);
        let when = job.starting(state.now);
        // It gives way to a job ahead of it whose start is unknown, or each would wait for the other.
        let old = old.filter(|old| standing.is_some() && old.is_free_at(state, old.start));
        let before = old.as_ref().map_or(Timestamp::NEVER, |old| old.start);
        let as_promised = || {
            let due = old.as_ref().filter(|reservation| reservation.start <= state.now)?;
            state.machine.obstacle(&due.placement.resources, when).is_none().then(|| due.placement.clone())
        };
        let placement = plugins.place(state, job, &[]).or_else(as_promised);
        let reservation = (placement.is_none() && self.left > 0)
            .then(|| BackfillReservation::find(state, job, state.now, before).or(old))
            .flatten();
        if was.is_some() && was != reservation.as_ref().map(|reservation| reservation.start) {
            (self.loosened, self.moved) = (true, true);
        }
        let Some(reservation) = reservation else { return placement.ok_or(PendingReason::Resources) };
        let reason = reservation.start().map_or(PendingReason::Resources, PendingReason::Promised);
        self.left -= 1;
        self.loosened |= reservation.start().is_none();
        self.make(state, job.id(), reservation);
        Err(reason)
    }
}

/// Whether any hold lies on one of some nodes, which are tidy.
fn touches(graph: &Graph, resources: &[ResourceUnits], nodes: &[ResourceUnits]) -> bool {
    let is_among =
        |node| graph.in_shard(nodes, graph.shard_of(node)).iter().any(|units| units.vertex == node);
    !nodes.is_empty() && resources.iter().filter_map(|units| graph.node_of(units.vertex)).any(is_among)
}
