//! Chooses victims among jobs of pods. It ranks them as kube-scheduler does, but evicts a whole job at a
//! time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::search::{Among, Found, Search};
use super::{PodState, PodVictim};
use crate::allocator::preempt::subtract;
use crate::graph::Amounts;
use crate::ledger::{AllocatedJob, AllocationPhase, Preemption};
use crate::policy::{Queues, RunningTotals, Scope, is_within};
use crate::time::Timestamp;

/// Chooses the victims that make room for the job of `search`. Returns `None` unless the whole job then fits.
/// There are no victims if the jobs that are already ending will free enough.
pub(super) fn choose(search: &mut Search<'_>) -> Option<Preemption> {
    let Search { state, pod_state, .. } = *search;
    let is_leaving = |victim: &&PodVictim| victim.allocated.is_leaving(&state.settings, state.now);
    let leaving = Vec::from_iter(pod_state.possible_victims.iter().filter(is_leaving));
    let mut totals = state.running_totals.clone();
    for victim in &leaving {
        search.set_present(victim, false);
        subtract(&mut totals, &victim.allocated);
    }
    let preemption = choose_among_running(search, totals);
    for victim in leaving {
        search.set_present(victim, true);
    }
    preemption
}

/// Does as [`choose`], once the jobs that are already ending have been removed from the search and from
/// `totals`.
fn choose_among_running(search: &mut Search<'_>, mut totals: RunningTotals) -> Option<Preemption> {
    let Search { state, pod_state, gang, queued, .. } = *search;
    for node in &mut search.nodes {
        if pod_state.overcommitted.binary_search(&node.id).is_ok() {
            node.exclusion = Some("overcommitted");
        }
    }
    let may_evict = |victim: &&PodVictim| {
        victim.allocated.phase == AllocationPhase::Running
            && victim.priority < gang.priority
            && state.queues.is_preemptible(&victim.allocated.queued.spec, true)
    };
    let mut candidates: Vec<&PodVictim> = pod_state.possible_victims.iter().filter(may_evict).collect();
    candidates.sort_by_key(|victim| {
        (Reverse(victim.priority), victim.allocated.started, victim.allocated.queued.attempt)
    });

    // The least important jobs are the ones that a queue can spare beyond its guarantee.
    candidates.reverse();
    candidates.retain(|victim| can_spare(&state.queues, &mut totals, &victim.allocated, &queued.spec.queue));
    candidates.reverse();
    let mut outcome = search.run(Among::Any, 0, None).map(|found| (Vec::new(), found));
    if outcome.is_none() && gang.pods.len() == 1 {
        outcome = best_node(search, &candidates);
    }
    let (victims, found) = outcome.or_else(|| trial(search, &candidates, Among::Any))?;
    let grant = search.grant(&found);
    if state.limit(queued, &Amounts::of(state.graph(), &grant.resources)).is_some() {
        return None;
    }
    let victims = victims.iter().map(|victim| victim.allocated.queued.attempt).collect();
    Some(Preemption { grant, victims })
}

/// Whether each queue that a job is in would still have its guarantee without the job. If so, the job is
/// subtracted from `totals`. The guarantee of a queue that also contains the preemptor's queue protects no
/// job.
fn can_spare(
    queues: &Queues,
    totals: &mut RunningTotals,
    job: &AllocatedJob,
    preemptors_queue: &str,
) -> bool {
    let keeps_guarantee = |name: &str, guaranteed: &Amounts| {
        let used = &totals.totals(Scope::Queue.named(name), None).amounts;
        let mut at_stake = guaranteed.iter().filter(|(kind, _)| job.size.get(*kind) > 0).peekable();
        at_stake.peek().is_none()
            || at_stake.any(|(kind, amount)| used.get(kind).saturating_sub(job.size.get(kind)) >= amount)
    };
    let mut others =
        queues.over(&job.queued.spec.queue).filter(|(name, _)| !is_within(preemptors_queue, name));
    let can_spare = others.all(|(name, config)| keeps_guarantee(name, &config.guaranteed));
    if can_spare {
        subtract(totals, job);
    }
    can_spare
}

/// The victims of a successful trial, and where the preemptor's pods then go.
type Outcome<'a> = (Vec<&'a PodVictim>, Found);

/// For a job of one pod: runs a trial on each node, and returns the outcome that does the least harm.
fn best_node<'a>(search: &mut Search<'a>, candidates: &[&'a PodVictim]) -> Option<Outcome<'a>> {
    let pod_state = search.pod_state;
    let mut by_node = BTreeMap::<_, Vec<_>>::new();
    for &victim in candidates {
        let nodes =
            pod_state.pods[victim.pods.clone()].iter().flat_map(|pod| &pod.sites).map(|site| site.node);
        for node in BTreeSet::from_iter(nodes) {
            by_node.entry(node).or_default().push(victim);
        }
    }
    let outcomes = by_node.iter().filter_map(|(node, on_node)| {
        let position = search.nodes.binary_search_by_key(node, |node| node.id).ok()?;
        trial(search, on_node, Among::Exactly(&[position]))
    });
    outcomes.min_by_key(|(victims, _)| harm(pod_state, victims))
}

/// Removes every candidate, then puts back each that still lets the job fit. The others are the victims.
/// `candidates` has the most important job first. Every candidate is back in place afterwards.
fn trial<'a>(search: &mut Search<'a>, candidates: &[&'a PodVictim], among: Among<'_>) -> Option<Outcome<'a>> {
    for victim in candidates {
        search.set_present(victim, false);
    }
    let first = if let Among::Any = among {
        search.find(&Vec::from_iter(0..search.nodes.len())).ok()
    } else {
        search.run(among, 0, None)
    };
    let Some(mut found) = first else {
        for victim in candidates {
            search.set_present(victim, true);
        }
        return None;
    };
    let mut ranked = Vec::from_iter(violations(search.pod_state, candidates).zip(candidates.iter().copied()));
    // Jobs whose eviction would violate a disruption budget get the first chance to stay.
    ranked.sort_by_key(|(violations, _)| *violations == 0);
    let mut victims = Vec::new();
    for (_, victim) in ranked {
        search.set_present(victim, true);
        if cannot_interfere(search, &found, victim) {
            continue;
        }
        match retry_same_nodes(search, &found).or_else(|| search.run(among, 0, None)) {
            Some(still) => found = still,
            None => {
                search.set_present(victim, false);
                victims.push(victim);
            }
        }
    }
    // Check the placement once more: a site's own plugin may object to a job that `cannot_interfere` let
    // back.
    let found = retry_same_nodes(search, &found);
    for victim in &victims {
        search.set_present(victim, true);
    }
    Some((victims, found?))
}

/// Tries to place each pod on the same node as in `found`.
fn retry_same_nodes(search: &mut Search<'_>, found: &Found) -> Option<Found> {
    search.run(Among::Exactly(&Vec::from_iter(found.iter().map(|pick| pick.position))), 0, None)
}

/// Whether putting `victim` back plainly leaves a placement valid: they use no vertex in common, and neither
/// has a rule about other pods. The victim must have no volumes either.
fn cannot_interfere(search: &Search<'_>, found: &Found, victim: &PodVictim) -> bool {
    let mut theirs = search.pod_state.occupants[victim.pods.clone()].iter();
    let is_shared = |vertex| victim.allocated.resources.iter().any(|units| units.vertex == vertex);
    !search.gang.depends_on_other_pods()
        && theirs.all(|pod| pod.info.avoid.is_empty() && pod.volumes.is_empty())
        && !found.iter().flat_map(|pick| &pick.resources).any(|units| is_shared(units.vertex))
}

/// For each of `jobs`, how many of its pods would violate a disruption budget if the jobs were evicted in
/// order.
fn violations(pod_state: &PodState, jobs: &[&PodVictim]) -> impl Iterator<Item = usize> {
    let mut left =
        Vec::from_iter(pod_state.budgets.values().map(|budget| (budget, i64::from(budget.allowed))));
    jobs.iter().map(move |victim| {
        let pods = pod_state.pods[victim.pods.clone()].iter().filter_map(|pod| pod.pod.as_ref());
        let mut violating_pods = 0;
        for pod in pods.filter(|pod| !pod.is_terminating) {
            let mut is_violation = false;
            for (budget, allowed) in &mut left {
                if budget.namespace == pod.namespace && budget.pods.matches(&pod.labels) {
                    *allowed -= 1;
                    is_violation |= *allowed < 0;
                }
            }
            violating_pods += usize::from(is_violation);
        }
        violating_pods
    })
}

/// Ranks a set of victims, where less is better: by disruption budget violations, then the highest priority,
/// the sum of the pods' priorities, the number of pods, and how long the oldest victim of the highest
/// priority has run.
fn harm(
    pod_state: &PodState,
    victims: &[&PodVictim],
) -> (usize, Option<i32>, u64, usize, Reverse<Option<Timestamp>>) {
    let top = victims.iter().map(|victim| victim.priority).max();
    // Priorities can be negative. Counting from the lowest possible priority makes one more victim never
    // better.
    let weight =
        |victim: &&PodVictim| u64::from(victim.priority.abs_diff(i32::MIN)) * victim.pods.len() as u64;
    let starts = victims
        .iter()
        .filter(|victim| Some(victim.priority) == top)
        .filter_map(|victim| victim.allocated.started);
    (
        violations(pod_state, victims).sum(),
        top,
        victims.iter().map(weight).sum(),
        victims.iter().map(|victim| victim.pods.len()).sum(),
        Reverse(starts.min()),
    )
}
