//! Decides which running jobs one preemptor may evict, by urgency and by the queues' guarantees.

use crate::allocator::pass_state::{PassJob, PassState};
use crate::graph::Amounts;
use crate::ledger::{AllocatedJob, AllocationPhase};
use crate::policy::{RunningTotals, Scope, is_within};
use crate::version::Version;

/// The rules of eviction for one preemptor. Its methods name running jobs by their positions in
/// [`PassState::allocated_jobs`].
pub(super) struct VictimFilter<'a> {
    state: &'a PassState,
    job: &'a PassJob,
    /// The running totals without the jobs that are already stopping.
    running_totals: RunningTotals,
    /// The preemptor's queue and its ancestors, where their guarantees have room for the preemptor.
    under_guarantee: Vec<&'a str>,
}

impl<'a> VictimFilter<'a> {
    pub(super) fn new(state: &'a PassState, job: &'a PassJob) -> Self {
        let mut running_totals = state.running_totals.clone();
        for allocated in &state.allocated_jobs {
            if allocated.is_leaving(&state.settings, state.now) {
                subtract(&mut running_totals, allocated);
            }
        }
        let spec = &job.queued.spec;
        let under_guarantee =
            running_totals.guarantees_with_room(&state.queues, &spec.queue, &spec.size).collect();
        Self { state, job, running_totals, under_guarantee }
    }

    /// Whether the preemptor may evict this job, if it evicts no other.
    pub(super) fn may_evict(&self, position: usize) -> bool {
        let AllocatedJob { queued, phase, .. } = &self.state.allocated_jobs[position];
        let ours = &self.job.queued.spec;
        let theirs = &queued.spec;
        // An equally urgent job may be evicted to restore the guarantee of a queue that it is not in.
        let is_borrowing = || self.under_guarantee.iter().any(|queue| !is_within(&theirs.queue, queue));
        // A trial first removes every candidate, and the preemptor cannot be `--near` a job that is gone.
        let is_needed_nearby = || {
            let labels = &theirs.placement_rules.labels;
            queued.user == self.job.queued.user
                && ours.placement_rules.near.iter().any(|target| labels.contains(&target.label))
        };
        *phase == AllocationPhase::Running
            && self.state.queues.is_preemptible(theirs, self.state.settings.preempt)
// Only pods may preempt pods.
            && theirs.gang().is_none()
            // An allocation without processes can be preempted from format version 2.
            && (theirs.key().is_none() || self.state.version >= Version(2))
            && (theirs.urgency < ours.urgency || (theirs.urgency == ours.urgency && is_borrowing()))
            && !is_needed_nearby()
            && self.keeps_guarantees(&[position])
    }

    /// Subtracts a victim from `totals`, and returns whether each queue that protects the victim still has
    /// its guarantee. A queue has its guarantee once it has the guaranteed amount of any one resource type,
    /// since it could then start no more jobs within the guarantee.
    fn evict(&self, totals: &mut RunningTotals, position: usize) -> bool {
        let victim = &self.state.allocated_jobs[position];
        subtract(totals, victim);
        self.guarantees(victim).all(|(name, guaranteed)| {
            let left = &totals.totals(Scope::Queue.named(name), None).amounts;
            guaranteed.iter().any(|(kind, amount)| victim.size.get(kind) > 0 && left.get(kind) >= amount)
        })
    }

    /// The queues whose guarantees protect a victim, with their guaranteed amounts. A queue that also
    /// contains the preemptor is left out, since the resources stay within it.
    fn guarantees(&self, victim: &'a AllocatedJob) -> impl Iterator<Item = (&'a str, &'a Amounts)> {
        let queues = self.state.queues.over(&victim.queued.spec.queue);
        queues
            .map(|(name, config)| (name, &config.guaranteed))
            .filter(|(name, _)| !is_within(&self.job.queued.spec.queue, name))
            .filter(|(_, guaranteed)| guaranteed.iter().any(|(kind, _)| victim.size.get(kind) > 0))
    }

    /// Whether every queue keeps its guarantee if all of `victims` are evicted.
    pub(super) fn keeps_guarantees(&self, victims: &[usize]) -> bool {
        // Most victims have no guarantee, so the totals are copied only when needed.
        let mut totals = None;
        victims.iter().all(|&position| {
            let is_protected = self.guarantees(&self.state.allocated_jobs[position]).next().is_some();
            !is_protected || self.evict(totals.get_or_insert_with(|| self.running_totals.clone()), position)
        })
    }

    /// A subset of the candidates that could all be evicted with every guarantee kept. It prefers the least
    /// important. Both lists have the most important job first.
    pub(super) fn evictable_together(&self, candidates: &[usize]) -> Vec<usize> {
        let mut totals = self.running_totals.clone();
        let mut evictable = Vec::new();
        for &position in candidates.iter().rev() {
            let AllocatedJob { queued, size, .. } = &self.state.allocated_jobs[position];
            if self.evict(&mut totals, position) {
                evictable.push(position)
            } else {
                totals.add((&queued.spec, queued.user), size)
            }
        }
        evictable.reverse();
        evictable
    }
}

/// Removes a job's resources from the totals of its queues.
pub(in crate::allocator) fn subtract(
    totals: &mut RunningTotals,
    AllocatedJob { queued, size, .. }: &AllocatedJob,
) {
    totals.remove((&queued.spec, queued.user), size);
}
