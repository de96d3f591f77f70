//! Preemption. The victims are told to stop, and the preemptor gets a pending grant, which reserves their
//! resources. The ledger starts the preemptor in the entry that frees the last of those resources.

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

/// A grant that waits for other jobs to leave. Its resources are booked as a reservation, which no other
/// grant may overlap.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct PendingGrant {
    pub(super) grant: Grant,
    /// The period of the reservation: from the preemption until the job's time limit after the deadline.
    pub(super) interval: Interval,
    pub(super) size: Amounts,
    pub(super) victims: Vec<Attempt>,
    /// Attempts that must finish first although they use none of the granted resources, because placement
    /// rules keep them apart from the preemptor.
    pub(super) neighbours: Vec<Attempt>,
    /// When to give up waiting, so that the allocator can plan again without counting on the jobs that have
    /// not left.
    pub(super) deadline: Timestamp,
}

/// Why a pending grant had to wait at its last check. While this reason still applies, the full check is
/// skipped.
#[derive(Clone, Copy, Debug)]
pub(super) struct Blocked {
    /// One of the granted resources that another job was still using.
    resource: ResourceUnits,
    /// The value of `ResourceState::losses` at that check. If it changes, some resources have become
    /// unavailable.
    losses: u64,
}

/// A period that overlaps no reservation, so only resources that are in use or unavailable right now block
/// it.
const THIS_INSTANT: StartTime = StartTime::Now { until: Timestamp(0) };

/// A job that has resources or a pending grant, as preemption trials and plugins see it.
#[derive(Clone, Debug)]
pub(crate) struct AllocatedJob {
    pub(crate) queued: QueuedJob,
    pub(crate) phase: AllocationPhase,
    pub(crate) started: Option<Timestamp>,
    /// The period for which the resources are booked.
    pub(crate) interval: Interval,
    /// The job's resources, normalized by `Graph::normalize`.
    pub(crate) resources: Vec<ResourceUnits>,
    pub(crate) size: Amounts,
}

/// Whether an [`AllocatedJob`] is about to start, running or stopping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AllocationPhase {
    /// The job has a pending grant, and waits for its victims to leave.
    Preempting,
    Running,
    /// The job has been completing since this time.
    Stopping(Timestamp),
}

impl AllocatedJob {
    /// Whether the job is stopping and its resources can be expected soon. That is no longer so once the job
    /// has been stopping for longer than its grace period plus `preempt_wait`.
    pub(crate) fn is_leaving(&self, settings: &Settings, now: Timestamp) -> bool {
        let AllocationPhase::Stopping(since) = self.phase else { return false };
        let timeout = settings.preempt_timeout_for(&self.queued.spec);
        now < since.after(Some(timeout))
    }
}

impl Ledger {
    /// Every job that has resources or a pending grant.
    pub(crate) fn allocated_jobs(&self) -> impl Iterator<Item = AllocatedJob> {
        let ids = self.allocated.keys().map(|(_, id)| id).chain(&self.pending_grants);
        ids.filter_map(|id| self.allocated_job(self.active.get(id)?))
    }

    /// Returns a sample of the allocated jobs, for a preemption trial that need not look at the whole
    /// machine.
    ///
    /// It takes running jobs, least urgent and then newest first, until they cover `nodes` nodes for which
    /// `suits` is true. The sample is every job on those nodes, and every job that is stopping or preempting.
    pub(crate) fn sample_allocated_jobs(
        &self,
        nodes: usize,
        suits: impl Fn(VertexId) -> bool,
    ) -> Vec<AllocatedJob> {
        let of_urgency = |urgency| self.allocated.range((urgency, JobId(0))..=(urgency, JobId(u64::MAX)));
        let youngest_first = (0..=Spec::MAX_URGENCY).flat_map(|urgency| of_urgency(urgency).rev());
        let jobs = youngest_first.filter_map(|((_, id), _)| self.active.get(id));
        let mut chosen = BTreeSet::new();
        for job in jobs.filter(|job| job.state == State::Running) {
            chosen.extend(job.allocated_nodes().filter(|&node| suits(node)));
            if chosen.len() >= nodes {
                break;
            }
        }
        let attempts = chosen.iter().filter_map(|id| self.nodes.get(id)).flat_map(|node| &node.attempts);
        let others = self.stopping.iter().chain(&self.pending_grants).copied();
        let ids = BTreeSet::from_iter(attempts.map(|attempt| attempt.job).chain(others));
        ids.iter().filter_map(|id| self.allocated_job(self.active.get(id)?)).collect()
    }

    /// Describes a job's resources or pending grant. Returns `None` if the job has neither.
    pub(crate) fn allocated_job(&self, job: &Job) -> Option<AllocatedJob> {
        let (phase, interval, size, mut resources) = match (&job.active, &job.pending_grant) {
            (Some(active), _) => {
                let phase = active.stopped.map_or(AllocationPhase::Running, AllocationPhase::Stopping);
                (phase, active.interval, &active.size, self.resources_of(job).collect())
            }
            (None, Some(pending_grant)) => {
                let PendingGrant { grant, interval, size, .. } = &**pending_grant;
                (AllocationPhase::Preempting, *interval, size, grant.resources.clone())
            }
            (None, None) => return None,
        };
        self.graph().ok()?.normalize(&mut resources);
        Some(AllocatedJob {
            queued: job.queued_job(),
            phase,
            started: job.started,
            interval,
            resources,
            size: size.clone(),
        })
    }

    /// The lowest urgency among the jobs that have resources, or `None` if there are no such jobs.
    pub(crate) fn lowest_urgency(&self) -> Option<u8> {
        self.allocated.keys().next().map(|(urgency, _)| *urgency)
    }

    /// Stops the victims, and gives the preemptor a pending grant. No job is stopped unless the whole grant
    /// fits once the victims, and the jobs that are already stopping, are gone.
    pub(super) fn preempt(&mut self, Preemption { grant, victims }: &Preemption) -> Result<(), String> {
        // Check the grant on a copy of the state from which those jobs have been removed.
        let mut resource_state = self.resource_state().map_err(|refusal| refusal.to_string())?.clone();
        let mut totals = self.running_totals.clone();
        let victim_set = BTreeSet::from_iter(victims);
        let mut running_victims = 0;
        let mut leaving = Vec::new();
        let ids = victims.iter().map(|victim| &victim.job).chain(&self.stopping);
        let jobs = ids.filter_map(|id| self.active.get(id));
        let by_urgency = BTreeMap::from_iter(jobs.map(|job| ((job.spec.urgency, job.id), job)));
        for job in by_urgency.into_values() {
            let is_victim = victim_set.contains(&job.attempt());
            if is_victim && job.state == State::Running {
                running_victims += 1;
            }
            if !is_victim && job.state != State::Completing {
                continue;
            }
            let Some(allocated) = self.allocated_job(job) else { continue };
            resource_state.release(&allocated.resources, allocated.interval);
            totals.remove((&job.spec, job.user), &allocated.size);
            if is_victim || allocated.is_leaving(&self.settings, self.now) {
                leaving.push(allocated);
            }
        }
        let is_pods = self.active.get(&grant.attempt.job).is_some_and(|job| job.spec.gang().is_some());
        let may_preempt = self.queues.allow_preemption(&self.settings) || is_pods;
        let is_preemptible = |victim: &Attempt| {
            self.active
                .get(&victim.job)
                .is_none_or(|job| self.queues.is_preemptible(&job.spec, self.settings.preempt || is_pods))
        };
        if !may_preempt || !victims.iter().all(is_preemptible) || running_victims != victims.len() {
            return Err("preemption is off, or a victim is not running".into());
        }
        let id = grant.attempt.job;
        let size = self.validate_grant(grant, &resource_state, &totals)?.size;
        let neighbours = self.neighbours(grant, &leaving);

        self.split_element(id);
        let name = self.name_of(id);
        let now = self.now;
        let grace = self.settings.preempt_grace;
        for &victim in victims {
            if let Some(active) = self.active_attempt_mut(victim) {
                active.grace = Some(grace);
            }
            self.set_outcome(victim, Outcome::Preempted, Some(format!("preempted by job {name}")));
            // An allocation without processes gets no signal, so its orchestrator has the grace period to
            // release it.
            let has_grace =
                self.version >= Version(2) && self.job(victim.job).is_ok_and(|job| job.spec.key().is_some());
            self.move_end(victim, if has_grace { now.after(Some(grace)) } else { now });
        }
        let specs = victims.iter().filter_map(|victim| Some(&self.active.get(&victim.job)?.spec));
        let timeout = specs.map(|spec| self.settings.preempt_timeout_for(spec)).max();
        let deadline = now.after(timeout.or(Some(self.settings.preempt_timeout())));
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
        self.count_toward_limits(id, &size, true);
        self.change_resources(booking);
        self.changes.push(StateChange::Dequeued(id));
        // The pending reason is stored in the job's events, so its wording must be the same in every release.
        if let Some(text) = self.job(id).ok().and_then(|job| Some(self.pending_reason(job)?.text)) {
            self.add_job_event(id, text);
        }
        Ok(())
    }

    /// Returns the attempts among `leaving` that must finish before `grant` starts, because of placement
    /// rules. These are jobs in the same racks where either side has an `--avoid` for the other, or gangs
    /// where either side has rules about other pods, or both have volumes.
    fn neighbours(&self, grant: &Grant, leaving: &[AllocatedJob]) -> Vec<Attempt> {
        let Ok(graph) = self.graph() else { return Vec::new() };
        let Ok(job) = self.find(grant.attempt.job) else { return Vec::new() };
        if let Some(ours) = job.spec.gang() {
            let may_clash = |theirs: &Gang| {
                ours.depends_on_other_pods()
                    || theirs.depends_on_other_pods()
                    || (ours.has_volumes() && theirs.has_volumes())
            };
            let clashing = leaving.iter().filter(|other| other.queued.spec.gang().is_some_and(may_clash));
            return clashing.map(|other| other.queued.attempt).collect();
        }
        let racks = |resources: &[ResourceUnits]| {
            let nodes = graph.nodes_of(resources.iter().copied());
            BTreeSet::from_iter(nodes.into_iter().map(|node| Site::of(graph, node).rack))
        };
        let granted_racks = racks(&grant.resources);
        let mut neighbours = Vec::new();
        for other in leaving {
            // From format version 2, labels apply only among the jobs of one user.
            let sees_labels = self.version < Version(2) || other.queued.user == job.user;
            if sees_labels
                && job.spec.placement_rules.clash(&other.queued.spec.placement_rules)
                && !granted_racks.is_disjoint(&racks(&other.resources))
            {
                neighbours.push(other.queued.attempt);
            }
        }
        neighbours
    }

    /// Removes a job's pending grant and its reservation, and returns the grant, or `None` if the job has
    /// none. The caller must tell the queue manager if the job returns to the queue.
    pub(super) fn drop_pending_grant(&mut self, id: JobId) -> Option<Grant> {
        self.pending_grants.take(&id)?;
        let pending_grant = self.active.get_mut(&id)?.pending_grant.take()?;
        self.blocked.remove(&id);
        self.count_toward_limits(id, &pending_grant.size, false);
        self.release(pending_grant.grant.resources.clone(), pending_grant.interval);
        Some(pending_grant.grant)
    }

    /// Starts each preemptor whose resources are free. A preemptor that can no longer expect them loses its
    /// pending grant, and returns to the queue.
    pub(super) fn review_pending_grants(&mut self) {
        for id in self.pending_grants.clone() {
            let result = match self.check_pending_grant(id) {
                GrantCheck::Waiting => continue,
                GrantCheck::Ready => self.drop_pending_grant(id).map_or(Ok(()), |grant| self.grant(&grant)),
                GrantCheck::Failed(why) => Err(why.to_owned()),
            };
            if let Err(why) = result {
                self.add_job_event(id, format!("gave up on the resources that were kept for it: {why}"));
                self.update_pending(id);
            }
        }
    }

    /// Decides whether a job's pending grant can start, must go on waiting, or should be given up.
    fn check_pending_grant(&mut self, id: JobId) -> GrantCheck {
        let Some(job) = self.active.get(&id) else { return GrantCheck::Waiting };
        let Some(resource_state) = &mut self.resource_state else { return GrantCheck::Waiting };
        let Some(pending_grant) = job.pending_grant.as_deref() else { return GrantCheck::Waiting };
        let PendingGrant { grant, interval, size, neighbours, deadline, .. } = pending_grant;
        let is_busy = |resource_state: &ResourceState, resource: ResourceUnits| {
            resource_state.obstacle(&[resource], THIS_INSTANT).is_some()
        };
        let still_applies = |blocked: &Blocked| {
            blocked.losses == resource_state.losses && is_busy(resource_state, blocked.resource)
        };
        if self.now < *deadline && self.blocked.get(&id).is_some_and(still_applies) {
            return GrantCheck::Waiting;
        }
        // Watch the middle one of the busy resources. Victims tend to leave in order, so about half of them
        // have left by the next full check.
        let busy = Vec::from_iter(
            grant.resources.iter().copied().filter(|&resource| is_busy(resource_state, resource)),
        );
        if let Some(&resource) = busy.get(busy.len() / 2) {
            self.blocked.insert(id, Blocked { resource, losses: resource_state.losses });
        }
        // Lift the grant's own reservation during the check, or it would block itself.
        resource_state.release(&grant.resources, *interval);
        let fits = |when| resource_state.obstacle(&grant.resources, when).is_none();
        let fits_now = fits(StartTime::Now { until: self.now.after(job.spec.limit) });
        let fits_some_day = fits(StartTime::later(Timestamp::SOME_DAY, None));
        resource_state.book(&grant.resources, *interval);
        let is_within_limits = || {
            let mut totals = self.running_totals.clone();
            totals.remove((&job.spec, job.user), size);
            totals.reached(&self.queues, (&job.spec, job.user), size).is_none()
                && totals.shortfall(&self.queues, &job.spec, size).is_none()
        };
        let has_left =
            |other: &Attempt| self.active.get(&other.job).is_none_or(|job| job.attempt() != *other);
        if fits_now && neighbours.iter().all(has_left) && is_within_limits() {
            GrantCheck::Ready
        } else if !fits_some_day {
            GrantCheck::Failed("some are unavailable")
        } else if *deadline <= self.now {
            GrantCheck::Failed("the jobs in its way have not left")
        } else {
            GrantCheck::Waiting
        }
    }
}

/// The result of checking a pending grant.
enum GrantCheck {
    /// Something is still in the way, and is worth waiting for.
    Waiting,
    /// The job can start.
    Ready,
    /// The grant should be given up. The job's events store this reason.
    Failed(&'static str),
}
