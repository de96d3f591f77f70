//! Preemption for batch jobs: chooses the running jobs to evict so that a waiting job fits.
//!
//! `victim_filter` says which jobs may be evicted, `trial` finds a minimal set of them, and `budget` limits
//! the trials in one pass. This file compares the sets that trials find. Pods have their own rules, in
//! `allocator/pods/preempt.rs`.

mod budget;
mod trial;
mod victim_filter;

use std::cmp::Reverse;
use std::collections::BTreeMap;

pub(super) use self::budget::{MAX_TRIALS_PER_PASS, PreemptionBudget};
use self::trial::{Outcome, Trial};
use self::victim_filter::VictimFilter;
pub(super) use self::victim_filter::subtract;
use super::pass_state::{PassJob, PassState};
use crate::graph::{Amounts, ResourceUnits, VertexId};
use crate::ledger::{AllocatedJob, Grant, Preemption};
use crate::time::Timestamp;

/// The latest time at which a preemptor would end, if its victims take as long to leave as they may.
pub(super) fn latest_end(state: &PassState, job: &PassJob) -> Timestamp {
    state.now.after(Some(state.settings.preempt_timeout())).after(job.limit())
}

/// Chooses the least important victims whose eviction makes room for `job`, outside the resources in `avoid`.
/// Returns `None` if no allowed eviction lets the whole job start.
pub(super) fn choose(state: &PassState, job: &PassJob, avoid: &[ResourceUnits]) -> Option<Preemption> {
    let filter = VictimFilter::new(state, job);
    let mut candidates: Vec<usize> =
        (0..state.allocated_jobs.len()).filter(|&position| filter.may_evict(position)).collect();
    if candidates.is_empty() {
        return None;
    }
    // Trials put the candidates back in this order, so the most urgent and longest running are spared first.
    candidates.sort_by_key(|&position| {
        let AllocatedJob { queued, started, .. } = &state.allocated_jobs[position];
        (Reverse(queued.spec.urgency), *started, queued.attempt)
    });
    let mut trial = Trial::new(state, job, avoid);
    let mut options = vec![trial.run(&candidates, None)?.victims];
    if !filter.keeps_guarantees(&options[0]) {
        options.clear();
        if let Some(outcome) = trial.run(&filter.evictable_together(&candidates), None) {
            options.push(outcome.victims);
        }
    }
    // For a job of one node, also try each node alone. That can find less harmful victims than one trial over
    // the whole cluster.
    if state.graph().type_named("node").is_some_and(|kind| job.queued.spec.size.get(kind) == 1) {
        let mut by_node = BTreeMap::<VertexId, Vec<usize>>::new();
        for &position in &candidates {
            for site in state.allocations[position].sites.iter() {
                by_node.entry(site.node).or_default().push(position);
            }
        }
        for (node, candidates) in by_node {
            if let Some(outcome) = trial.run(&candidates, Some(node))
                && filter.keeps_guarantees(&outcome.victims)
            {
                options.push(outcome.victims);
            }
        }
    }
    let best = options
        .into_iter()
        .min_by_key(|victims| harm(victims.iter().map(|&position| &state.allocated_jobs[position])))?;
    // Victims that were chosen for one node may also free other nodes, so that some need not go. A last trial
    // over the whole cluster spares those.
    let Outcome { victims, placement } = trial.run(&best, None)?;
    // The placement may be larger than the job's size at admission, with which the limits were checked.
    if !trial.checks_limits()
        && state.limit(&job.queued, &Amounts::of(state.graph(), &placement.resources)).is_some()
    {
        return None;
    }
    Some(Preemption {
        grant: Grant {
            claims: Vec::new(),
            attempt: job.queued.attempt,
            resources: placement.resources,
            task_slots: placement.task_slots,
        },
        victims: victims.into_iter().map(|position| state.allocated_jobs[position].queued.attempt).collect(),
    })
}

/// Ranks a set of victims, where less is better: by the highest urgency, then the sum of urgencies, then the
/// number of victims, then how long the oldest has run.
fn harm<'a>(
    victims: impl ExactSizeIterator<Item = &'a AllocatedJob> + Clone,
) -> (Option<u64>, u64, usize, Reverse<Option<Timestamp>>) {
    let urgencies = victims.clone().map(|victim| u64::from(victim.queued.spec.urgency));
    (
        urgencies.clone().max(),
        urgencies.sum::<u64>(),
        victims.len(),
        Reverse(victims.filter_map(|victim| victim.started).min()),
    )
}
