//! `fcfs` and `easy`: what may start behind the first job that has to wait.

use std::sync::Arc;

use super::advance_reservations::Barring;
use super::pass_state::{Scene, Wanted};
use super::plugins::Judges;
use crate::graph::Hold;
use crate::matcher::{Placement, Shape};
use crate::policy::Policy;
use crate::queue::Wait;
use crate::time::{Timestamp, When};

#[derive(Debug, Default)]
pub(super) struct Backfill {
    /// The first job that is waiting for room.
    head: Option<Wanted>,
    /// Worked out only once some later job could start.
    reservation: Option<Reservation>,
    /// Requests that have failed. A pass only fills the machine, so they would fail again.
    failed: Vec<Failure>,
}

/// EASY reserves a time. The resources are only a witness that the head job fits then.
#[derive(Debug)]
struct Reservation {
    at: Timestamp,
    witness: Vec<Hold>,
}

#[derive(Debug)]
struct Failure {
    shape: Arc<Shape>,
    barring: Barring,
    wait: Wait,
}

impl Reservation {
    fn new(scene: &Scene, head: &Wanted) -> Self {
        let from = |start| When::later(start, head.limit());
        let place = |start| Some((start, scene.place(head, from(start), &[])?));
        // While the same advance reservations are in the way, what fits at one time fits at every later one.
        let alike =
            |a: &_, b: &_| scene.windows.barring(head, from(*a)) == scene.windows.barring(head, from(*b));
        let first = |starts: &[Timestamp]| {
            let (&likeliest, rest) = starts.split_first()?;
            place(likeliest)
                .or_else(|| place(*rest.get(rest.partition_point(|&start| place(start).is_none()))?))
        };
        let starts = scene.machine.possible_starts(&head.shape, scene.ends(), head.limit());
        let found = starts.chunk_by(alike).find_map(first).or_else(|| place(Timestamp::SOME_DAY));
        let (at, witness) = found.unwrap_or((Timestamp::SOME_DAY, Placement::default()));
        Self { at, witness: witness.holds }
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
        scene: &Scene,
        judges: &mut Judges<'_>,
        job: &Wanted,
    ) -> Result<Placement, Wait> {
        if let (Policy::Fcfs, Some(head)) = (scene.settings.policy, &self.head) {
            return Err(Wait::Behind(head.id()));
        }
        let (barring, end) =
            (scene.windows.barring(job, job.starting(scene.now)), scene.now.after(job.limit()));
        let outlasts = self.reservation.as_ref().is_some_and(|own| own.is_outlasted_by(end));
        let applies = |known: &&Failure| {
            Arc::ptr_eq(&known.shape, &job.shape)
                && known.barring == barring
                && (outlasts || known.wait == Wait::Resources)
        };
        if let Some(known) = self.failed.iter().find(applies) {
            return Err(known.wait.clone());
        }
        let placement = self.place(scene, judges, job).inspect_err(|wait| {
            self.head.get_or_insert_with(|| job.clone());
            let failure = Failure { shape: job.shape.clone(), barring, wait: wait.clone() };
            self.failed.extend(job.barred.is_empty().then_some(failure));
        })?;
        // It must leave the first job room under their limits too.
        match (&self.head, &self.reservation) {
            (Some(head), Some(reservation))
                if reservation.is_outlasted_by(end)
                    && scene.load.is_short_for_both(&scene.queues, &head.ticket, &job.ticket) =>
            {
                Err(Wait::WouldDelay(head.id()))
            }
            _ => Ok(placement),
        }
    }

    fn place(&mut self, scene: &Scene, judges: &mut Judges<'_>, job: &Wanted) -> Result<Placement, Wait> {
        let placement = judges.place(scene, job, &[]).ok_or(Wait::Resources)?;
        let Some(head) = &self.head else { return Ok(placement) };
        let reservation = self.reservation.get_or_insert_with(|| Reservation::new(scene, head));
        if !reservation.is_outlasted_by(scene.now.after(job.limit())) {
            return Ok(placement);
        }
        // With no known start the witness must stay put, or endless jobs could keep it from draining.
        if reservation.at < Timestamp::SOME_DAY
            && let Some(elsewhere) =
                scene.place(head, When::later(reservation.at, head.limit()), &placement.holds)
        {
            reservation.witness = elsewhere.holds;
            return Ok(placement);
        }
        judges.place(scene, job, &reservation.witness).ok_or(Wait::WouldDelay(head.id()))
    }

    /// What a job that would run until `end` must leave to the first waiting job.
    pub(super) fn spoken_for(&mut self, scene: &Scene, job: &Wanted, end: Timestamp) -> &[Hold] {
        let Some(head) = self.head.as_ref().filter(|head| head.id() != job.id()) else { return &[] };
        let reservation = self.reservation.get_or_insert_with(|| Reservation::new(scene, head));
        if reservation.is_outlasted_by(end) { &reservation.witness } else { &[] }
    }
}
