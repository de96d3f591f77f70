//! `hybrid` and `conservative`: waiting jobs are promised a time and resources.
//!
//! Promises last from pass to pass and only move forward. Planning afresh would break them: a job that
//! moves into a new gap can take the place of one that was promised an earlier start than its own.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::pass_state::{Scene, Wanted};
use super::plugins::Judges;
use crate::graph::{Graph, Hold};
use crate::job::JobId;
use crate::ledger::Reservation;
use crate::matcher::{Placement, Shape};
use crate::policy::Policy;
use crate::queue::Wait;
use crate::time::{Term, Timestamp, When};

/// A job whose start is unknown is booked from here, where only jobs without a limit meet it.
const HORIZON: Timestamp = Timestamp(Timestamp::SOME_DAY.0 - 1);

#[derive(Clone, Debug, Default)]
pub(super) struct Promises {
    /// In a pass, each is booked on the scene's machine.
    made: BTreeMap<JobId, Promise>,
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
pub(super) struct Promise {
    pub(super) placement: Placement,
    start: Timestamp,
    shape: Arc<Shape>,
    limit: Option<Duration>,
}

impl Promise {
    /// The earliest that a job fits in a range of times, or else the resources that it must wait for.
    pub(super) fn find(scene: &Scene, job: &Wanted, from: Timestamp, before: Timestamp) -> Option<Self> {
        let (limit, shape) = (job.limit(), job.shape.clone());
        let mut starts = scene.ends();
        starts.retain(|&start| from < start && start < before);
        starts.splice(..0, (scene.now < from && from < before).then_some(from));
        let at = |start| Some((scene.place(job, When::later(start, limit), &[])?, start));
        let some_day = || Some((at(Timestamp::SOME_DAY)?.0, HORIZON));
        let found = scene.machine.possible_starts(&shape, starts, limit).into_iter().find_map(at);
        let (placement, start) = found.or_else(|| (before > HORIZON).then(some_day)?)?;
        Some(Self { placement, start, shape, limit })
    }

    pub(super) fn start(&self) -> Option<Timestamp> {
        (self.start < HORIZON).then_some(self.start)
    }

    pub(super) fn term(&self) -> Term {
        Term { start: Some(self.start), end: self.start.after(self.limit) }
    }

    /// The first time at which its resources are free. A late job pushes those behind it back, in their order.
    fn slide(&self, scene: &Scene) -> Option<Timestamp> {
        let from = self.start.max(scene.now);
        let later = scene.machine.ends.range(from..).map(|(&end, _)| end).take_while(|&end| end < HORIZON);
        std::iter::once(from).chain(later).find(|&start| self.is_free_at(scene, start))
    }

    fn is_free_at(&self, scene: &Scene, start: Timestamp) -> bool {
        scene.machine.obstacle(&self.placement.holds, When::later(start, self.limit)).is_none()
    }
}

impl Promises {
    pub(super) fn is_empty(&self) -> bool {
        self.made.is_empty()
    }

    pub(super) fn get(&self, job: JobId) -> Option<&Promise> {
        self.made.get(&job)
    }

    /// When the next one falls due, or now if one has left a gap that an earlier job may fit.
    pub(super) fn wake(&self, now: Timestamp) -> Option<Timestamp> {
        let due = self.made.values().filter_map(Promise::start).filter(|&start| start > now);
        due.chain(self.moved.then_some(now)).min()
    }

    /// Books those that still stand. A job that has become more urgent than others voids theirs.
    pub(super) fn resume(&mut self, scene: &mut Scene, jobs: &[Wanted]) {
        self.left = match scene.settings.policy {
            Policy::Fcfs | Policy::Easy => return *self = Self::default(),
            Policy::Hybrid => scene.settings.reservation_depth,
            Policy::Conservative => usize::MAX,
        };
        let (mut old, mut kept, mut newest) = (std::mem::take(&mut self.made), Vec::new(), 0);
        let count = old.len();
        for job in jobs {
            let urgency = job.ticket.spec.urgency;
            let is_known = self.seen.get(&job.id()) == Some(&urgency);
            newest = if is_known { newest } else { newest.max(urgency) };
            let stands = |promise: &Promise| {
                let is_same = promise.limit == job.limit() && promise.shape.request == job.shape.request;
                is_same && is_known && urgency >= newest && promise.start < HORIZON
            };
            kept.extend(old.remove(&job.id()).filter(stands).map(|promise| (job.id(), promise)));
        }
        self.seen = jobs.iter().map(|job| (job.id(), job.ticket.spec.urgency)).collect();
        let room = (scene.gains, scene.windows.all.clone());
        self.loosened =
            std::mem::take(&mut self.moved) || std::mem::replace(&mut self.room, room) != self.room;
        kept.sort_by_key(|(_, promise)| promise.start);
        for (job, promise) in kept {
            if let Some(start) = promise.slide(scene) {
                self.loosened |= start != promise.start;
                self.make(scene, job, Promise { start, ..promise });
            }
        }
        self.loosened |= self.made.len() < count;
    }

    pub(super) fn make(&mut self, scene: &mut Scene, job: JobId, promise: Promise) {
        scene.machine.book(&promise.placement.holds, promise.term());
        self.made.insert(job, promise);
    }

    pub(super) fn withdraw(&mut self, scene: &mut Scene, job: JobId) -> Option<Promise> {
        self.made
            .remove(&job)
            .inspect(|promise| scene.machine.release(&promise.placement.holds, promise.term()))
    }

    /// Starts a job if that breaks no promise, and otherwise promises it the earliest time that does not.
    pub(super) fn decide(
        &mut self,
        scene: &mut Scene,
        judges: &mut Judges<'_>,
        job: &Wanted,
    ) -> Result<Placement, Wait> {
        let is_clear = |promise: &&Promise| {
            let fence = scene.windows.fence(job, When::later(promise.start, promise.limit), &[]);
            !touches(scene.graph(), &promise.placement.holds, &fence)
        };
        let standing = self.made.get(&job.id()).filter(is_clear).map(|promise| promise.start);
        if let Some(start) = standing.filter(|&start| start > scene.now && !self.loosened && self.left > 0) {
            self.left -= 1;
            return Err(Wait::Promised(start));
        }
        let old = self.withdraw(scene, job.id());
        let (was, when) = (old.as_ref().map(|promise| promise.start), job.starting(scene.now));
        // It gives way to a job ahead of it whose start is unknown, or each would wait for the other.
        let old = old.filter(|old| standing.is_some() && old.is_free_at(scene, old.start));
        let before = old.as_ref().map_or(Timestamp::NEVER, |old| old.start);
        let as_promised = || {
            let due = old.as_ref().filter(|promise| promise.start <= scene.now)?;
            scene.machine.obstacle(&due.placement.holds, when).is_none().then(|| due.placement.clone())
        };
        let placement = judges.place(scene, job, &[]).or_else(as_promised);
        let promise = (placement.is_none() && self.left > 0)
            .then(|| Promise::find(scene, job, scene.now, before).or(old))
            .flatten();
        if was.is_some() && was != promise.as_ref().map(|promise| promise.start) {
            (self.loosened, self.moved) = (true, true);
        }
        let Some(promise) = promise else { return placement.ok_or(Wait::Resources) };
        let wait = promise.start().map_or(Wait::Resources, Wait::Promised);
        self.left -= 1;
        self.loosened |= promise.start().is_none();
        self.make(scene, job.id(), promise);
        Err(wait)
    }
}

/// Whether any hold lies on one of some nodes, which are tidy.
fn touches(graph: &Graph, holds: &[Hold], nodes: &[Hold]) -> bool {
    let is_among = |node| graph.in_shard(nodes, graph.shard_of(node)).iter().any(|hold| hold.vertex == node);
    !nodes.is_empty() && holds.iter().filter_map(|hold| graph.node_of(hold.vertex)).any(is_among)
}
