//! Preemption. The victims stop, and what they free is kept for the preemptor, which starts as soon as it is all there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Grant, Job, Ledger, Preemption, StateChange};
use crate::graph::{Amounts, ResourceUnits, VertexId};
use crate::job::{Attempt, JobId, Outcome, QueuedJob, Spec, State};
use crate::matcher::{Change, ResourceState};
use crate::plugin::Site;
use crate::pods::Gang;
use crate::policy::Settings;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// A grant that must wait. It is booked as a reservation, which no other grant may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PendingGrant {
    pub(super) grant: Grant,
    pub(super) interval: Interval,
    pub(super) size: Amounts,
    pub(super) victims: Vec<Attempt>,
    /// Those that must have left even though they hold nothing of its grant.
    pub(super) neighbours: Vec<Attempt>,
    /// When to give up, and plan again without the jobs that have not left.
    pub(super) deadline: Timestamp,
}

/// Why a claim had to wait when it was last looked at. While that stands, nothing else needs a look.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocked {
    /// One of its holds that another job has.
    hold: ResourceUnits,
    /// The machine's at the time.
    losses: u64,
}

/// Only what is held is in the way of this period, and no reservation is.
const THIS_INSTANT: StartTime = StartTime::Now { until: Timestamp(0) };

/// A job that holds resources, as a trial or a plugin sees it.
#[derive(Clone, Debug)]
pub(crate) struct AllocatedJob {
    pub(crate) queued: QueuedJob,
    pub(crate) phase: AllocationPhase,
    pub(crate) started: Option<Timestamp>,
    pub(crate) interval: Interval,
    /// Tidy.
    pub(crate) resources: Vec<ResourceUnits>,
    pub(crate) size: Amounts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AllocationPhase {
    Claiming,
    Running,
    /// Since this time.
    Stopping(Timestamp),
}

impl AllocatedJob {
    /// A job that has been stopping for too long is not counted on any more.
    pub(crate) fn is_leaving(&self, settings: &Settings, now: Timestamp) -> bool {
        matches!(self.phase, AllocationPhase::Stopping(since) if now < since.after(Some(settings.patience_with(&self.queued.spec))))
    }
}

impl Ledger {
    pub(crate) fn holders(&self) -> impl Iterator<Item = AllocatedJob> {
        let ids = self.holding.iter().map(|(_, id)| id).chain(&self.pending_grants);
        ids.filter_map(|id| self.holder(self.active.get(id)?))
    }

    /// Some holders: all that stop or preempt, and all on the first nodes that have the least important jobs.
    pub(crate) fn sample_holders(&self, nodes: usize, suits: impl Fn(VertexId) -> bool) -> Vec<AllocatedJob> {
        let of_urgency = |urgency| self.holding.range((urgency, JobId(0))..=(urgency, JobId(u64::MAX)));
        let youngest_first = (0..=Spec::MAX_URGENCY).flat_map(|urgency| of_urgency(urgency).rev());
        let jobs = youngest_first.filter_map(|(_, id)| self.active.get(id));
        let mut chosen = BTreeSet::new();
        for job in jobs.filter(|job| job.state == State::Running) {
            chosen.extend(job.held_nodes().filter(|&node| suits(node)));
            if chosen.len() >= nodes {
                break;
            }
        }
        let attempts = chosen.iter().filter_map(|id| self.nodes.get(id)).flat_map(|node| &node.attempts);
        let others = self.stopping.iter().chain(&self.pending_grants).copied();
        let ids = BTreeSet::from_iter(attempts.map(|attempt| attempt.job).chain(others));
        ids.iter().filter_map(|id| self.holder(self.active.get(id)?)).collect()
    }

    pub(crate) fn holder(&self, job: &Job) -> Option<AllocatedJob> {
        let (standing, interval, size, mut resources) = match (&job.active, &job.pending_grant) {
            (Some(run), _) => {
                let standing = run.stopped.map_or(AllocationPhase::Running, AllocationPhase::Stopping);
                (standing, run.interval, &run.size, self.holds_of(job).collect())
            }
            (None, Some(pending_grant)) => (
                AllocationPhase::Claiming,
                pending_grant.interval,
                &pending_grant.size,
                pending_grant.grant.resources.clone(),
            ),
            (None, None) => return None,
        };
        self.graph().ok()?.normalize(&mut resources);
        Some(AllocatedJob {
            queued: job.queued_job(),
            phase: standing,
            started: job.started,
            interval,
            resources,
            size: size.clone(),
        })
    }

    pub(crate) fn lowest_urgency(&self) -> Option<u8> {
        self.holding.first().map(|(urgency, _)| *urgency)
    }

    /// Evicts nobody unless the whole grant fits once the victims, and the jobs that are stopping, are gone.
    pub(super) fn preempt(&mut self, Preemption { grant, victims }: &Preemption) -> Result<(), String> {
        let mut machine = self.resource_state().map_err(|refusal| refusal.to_string())?.clone();
        let doomed = BTreeSet::from_iter(victims);
        let mut found = 0;
        let mut load = self.running_totals.clone();
        let mut leaving = Vec::new();
        let ids = victims.iter().map(|victim| &victim.job).chain(&self.stopping);
        let jobs = ids.filter_map(|id| self.active.get(id));
        for job in BTreeMap::from_iter(jobs.map(|job| ((job.spec.urgency, job.id), job))).into_values() {
            let is_victim = doomed.contains(&job.attempt());
            found += usize::from(is_victim && job.state == State::Running);
            let Some(holder) =
                (is_victim || job.state == State::Completing).then(|| self.holder(job)).flatten()
            else {
                continue;
            };
            machine.release(&holder.resources, holder.interval);
            load.remove(&job.spec.queue, job.user, &holder.size);
            leaving.extend((is_victim || holder.is_leaving(&self.settings, self.now)).then_some(holder));
        }
        let is_pods = self.active.get(&grant.attempt.job).is_some_and(|job| job.spec.gang().is_some());
        if !(self.settings.preempt || is_pods) || found != victims.len() {
            return Err("preemption is off, or a victim is not running".into());
        }
        let id = grant.attempt.job;
        let size = self.validate_grant(grant, &machine, &load)?.size;
        let neighbours = self.neighbours(grant, &leaving);

        self.bear(id);
        let name = self.name_of(id);
        let now = self.now;
        let grace = self.settings.preempt_grace;
        for &victim in victims {
            if let Some(run) = self.run(victim) {
                run.grace = Some(grace);
            }
            self.set_outcome(victim, Outcome::Preempted, Some(format!("preempted by job {name}")));
            // No signal reaches an allocation without processes, so it has the grace to be released in.
            let has_grace =
                self.version >= Version(2) && self.job(victim.job).is_ok_and(|job| job.spec.key().is_some());
            self.move_end(victim, if has_grace { now.after(Some(grace)) } else { now });
        }
        let specs = victims.iter().filter_map(|victim| Some(&self.active.get(&victim.job)?.spec));
        let patience = specs.map(|spec| self.settings.patience_with(spec)).max();
        let deadline = now.after(patience.or(Some(self.settings.patience())));
        let Some(job) = self.active.get_mut(&id) else { return Ok(()) };
        let interval = Interval { start: Some(now), end: deadline.after(job.spec.limit) };
        let grant = grant.clone();
        let victims = victims.clone();
        let booking = Change::Booked(grant.resources.clone(), interval);
        job.pending_grant = Some(Box::new(PendingGrant {
            grant,
            interval,
            size: size.clone(),
            victims,
            neighbours,
            deadline,
        }));
        self.pending_grants.insert(id);
        self.count(id, &size, true);
        self.change(booking);
        self.events.push(StateChange::Dequeued(id));
        // The job's events store this wording.
        if let Some(text) = self.job(id).ok().and_then(|job| Some(self.obstacle(job)?.text)) {
            self.note(id, text);
        }
        Ok(())
    }

    /// Those of some jobs that a grant's `--avoid`, or their own, may keep it from sharing a rack with.
    fn neighbours(&self, grant: &Grant, leaving: &[AllocatedJob]) -> Vec<Attempt> {
        let (Ok(graph), Ok(job)) = (self.graph(), self.find(grant.attempt.job)) else { return Vec::new() };
        if let Some(ours) = job.spec.gang() {
            let matters = |theirs: &Gang| ours.minds_others() || theirs.minds_others();
            let clashing = leaving.iter().filter(|other| other.queued.spec.gang().is_some_and(matters));
            return clashing.map(|other| other.queued.attempt).collect();
        }
        let racks = |resources: &[ResourceUnits]| {
            BTreeSet::from_iter(
                graph.nodes_of(resources.iter().copied()).into_iter().map(|node| Site::of(graph, node).rack),
            )
        };
        let ours = racks(&grant.resources);
        let shares_labels =
            |other: &&AllocatedJob| self.version < Version(2) || other.queued.user == job.user;
        let clashing = leaving
            .iter()
            .filter(shares_labels)
            .filter(|other| job.spec.placement_rules.clash(&other.queued.spec.placement_rules));
        clashing
            .filter(|other| !ours.is_disjoint(&racks(&other.resources)))
            .map(|other| other.queued.attempt)
            .collect()
    }

    /// The caller tells the queue.
    pub(super) fn drop_claim(&mut self, id: JobId) -> Option<Grant> {
        let pending_grant = self.active.get_mut(&id)?.pending_grant.take()?;
        self.pending_grants.remove(&id);
        self.blocked.remove(&id);
        self.count(id, &pending_grant.size, false);
        self.release(pending_grant.grant.resources.clone(), pending_grant.interval);
        Some(pending_grant.grant)
    }

    /// Starts each preemptor whose way is clear, and gives up on those whose way will not be.
    pub(super) fn review_claims(&mut self) {
        for id in self.pending_grants.clone() {
            let verdict = match self.prospect(id) {
                Some(Prospect::Clear) => self.drop_claim(id).map_or(Ok(()), |grant| self.grant(&grant)),
                Some(Prospect::Hopeless(why)) => Err(why.to_owned()),
                None => continue,
            };
            if let Err(why) = verdict {
                self.note(id, format!("gave up on the resources that were kept for it: {why}"));
                self.update_pending(id);
            }
        }
    }

    /// `None` while it is worth waiting.
    fn prospect(&mut self, id: JobId) -> Option<Prospect> {
        let job = self.active.get(&id)?;
        let machine = self.resource_state.as_mut()?;
        let PendingGrant { grant, interval, size, neighbours, deadline, .. } =
            job.pending_grant.as_deref()?;
        let is_held = |machine: &ResourceState, units: ResourceUnits| {
            machine.obstacle(&[units], THIS_INSTANT).is_some()
        };
        let stands = |known: &Blocked| known.losses == machine.losses && is_held(machine, known.hold);
        if self.now < *deadline && self.blocked.get(&id).is_some_and(stands) {
            return None;
        }
        // Victims tend to leave in order, so by the time that the middle one has, half of them have.
        let held = Vec::from_iter(grant.resources.iter().copied().filter(|&units| is_held(machine, units)));
        if let Some(&units) = held.get(held.len() / 2) {
            self.blocked.insert(id, Blocked { hold: units, losses: machine.losses });
        }
        machine.release(&grant.resources, *interval);
        let [now, ever] = [
            StartTime::Now { until: self.now.after(job.spec.limit) },
            StartTime::later(Timestamp::SOME_DAY, None),
        ]
        .map(|when| machine.obstacle(&grant.resources, when).is_none());
        machine.book(&grant.resources, *interval);
        let is_within_limits = || {
            let mut load = self.running_totals.clone();
            load.remove(&job.spec.queue, job.user, size);
            load.reached(&self.queues, (&job.spec.queue, job.user), size).is_none()
        };
        let has_left =
            |other: &Attempt| self.active.get(&other.job).is_none_or(|job| job.attempt() != *other);
        if now && neighbours.iter().all(has_left) && is_within_limits() {
            return Some(Prospect::Clear);
        }
        let ends =
            [(!ever, "some are unavailable"), (*deadline <= self.now, "the jobs in its way have not left")];
        ends.into_iter().find(|(resources, _)| *resources).map(|(_, why)| Prospect::Hopeless(why))
    }
}

enum Prospect {
    Clear,
    Hopeless(&'static str),
}
