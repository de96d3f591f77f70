//! Choosing victims among jobs of pods, as kube-scheduler does, but a whole job at a time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::search::{Among, Found, Search};
use super::{PodState, PodVictim};
use crate::graph::Amounts;
use crate::ledger::{AllocationPhase, Preemption};
use crate::time::Timestamp;

/// Evicts nobody unless the whole job then fits.
pub(super) fn choose(mut search: Search<'_>) -> Option<Preemption> {
    let Search { state, pod_state, gang, queued, .. } = search;
    let leaving = pod_state.rivals.iter().filter(|rival| rival.holder.is_leaving(&state.settings, state.now));
    leaving.for_each(|rival| search.set_present(rival, false));
    for spot in search.nodes.iter_mut().filter(|spot| pod_state.overcommitted.binary_search(&spot.id).is_ok())
    {
        spot.bar = Some("overcommitted");
    }
    let may_go =
        |rival: &&PodVictim| rival.holder.phase == AllocationPhase::Running && rival.priority < gang.priority;
    let mut candidates: Vec<&PodVictim> = pod_state.rivals.iter().filter(may_go).collect();
    candidates
        .sort_by_key(|rival| (Reverse(rival.priority), rival.holder.started, rival.holder.queued.attempt));

    let without_victims = search.run(Among::Any, 0, None).map(|found| (Vec::new(), found));
    let (victims, found) = without_victims
        .or_else(|| (gang.pods.len() == 1).then(|| best_node(&mut search, &candidates))?)
        .or_else(|| trial(&mut search, &candidates, Among::Any))?;
    let grant = search.grant(&found);
    let victims = victims.iter().map(|victim| victim.holder.queued.attempt).collect();
    let is_allowed = state.limit(queued, &Amounts::of(state.graph(), &grant.resources)).is_none();
    is_allowed.then_some(Preemption { grant, victims })
}

type Outcome<'a> = (Vec<&'a PodVictim>, Found);

/// A lone pod can compare nodes.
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
    let outcomes = by_node.iter().filter_map(|(node, there)| {
        let position = search.nodes.binary_search_by_key(node, |spot| spot.id).ok()?;
        trial(search, there, Among::Exactly(&[position]))
    });
    outcomes.min_by_key(|(victims, _)| harm(pod_state, victims))
}

/// Takes every candidate away, and puts back each that still lets the job fit. They come most important first.
fn trial<'a>(search: &mut Search<'a>, candidates: &[&'a PodVictim], among: Among<'_>) -> Option<Outcome<'a>> {
    for victim in candidates.iter() {
        search.set_present(victim, false);
    }
    let first = if let Among::Any = among { search.place().ok() } else { search.run(among, 0, None) };
    let Some(mut found) = first else {
        for victim in candidates.iter() {
            search.set_present(victim, true);
        }
        return None;
    };
    let mut ranked = Vec::from_iter(violations(search.pod_state, candidates).zip(candidates.iter().copied()));
    ranked.sort_by_key(|(violations, _)| *violations == 0);
    let mut victims = Vec::new();
    for (_, victim) in ranked {
        search.set_present(victim, true);
        if is_beside_the_point(search, &found, victim) {
            continue;
        }
        match stay(search, &found).or_else(|| search.run(among, 0, None)) {
            Some(still) => found = still,
            None => {
                search.set_present(victim, false);
                victims.push(victim);
            }
        }
    }
    // A site's own plugin may mind a job that seemed beside the point.
    let found = stay(search, &found);
    for victim in victims.iter() {
        search.set_present(victim, true);
    }
    Some((victims, found?))
}

fn stay(search: &mut Search<'_>, found: &Found) -> Option<Found> {
    search.run(Among::Exactly(&Vec::from_iter(found.iter().map(|(position, _)| *position))), 0, None)
}

/// Whether a job's return plainly leaves a placement alone.
fn is_beside_the_point(search: &Search<'_>, found: &Found, victim: &PodVictim) -> bool {
    let mut theirs = search.pod_state.pods[victim.pods.clone()].iter().filter_map(|pod| pod.pod.as_ref());
    let is_shared = |vertex| victim.holder.resources.iter().any(|units| units.vertex == vertex);
    !search.gang.minds_others()
        && theirs.all(|traits| traits.avoid.is_empty())
        && !found.iter().flat_map(|(_, resources)| resources).any(|units| is_shared(units.vertex))
}

/// For each job in turn, how many of its pods would go beyond a disruption budget.
fn violations(pod_state: &PodState, jobs: &[&PodVictim]) -> impl Iterator<Item = usize> {
    let mut left =
        Vec::from_iter(pod_state.budgets.values().map(|budget| (budget, i64::from(budget.allowed))));
    jobs.iter().map(move |victim| {
        let pods = pod_state.pods[victim.pods.clone()].iter().filter_map(|pod| pod.pod.as_ref());
        let overdraws = pods.filter(|pod| !pod.is_terminating).map(|pod| {
            let covering = left
                .iter_mut()
                .filter(|(own, _)| own.namespace == pod.namespace && own.pods.matches(&pod.labels));
            covering.fold(false, |is_over, (_, left)| {
                *left -= 1;
                is_over || *left < 0
            })
        });
        overdraws.filter(|is_over| *is_over).count()
    })
}

/// Less is better: budget violations, the top priority, the sum of priorities, the pods, and the latest start.
fn harm(
    pod_state: &PodState,
    victims: &[&PodVictim],
) -> (usize, Option<i32>, u64, usize, Reverse<Option<Timestamp>>) {
    let top = victims.iter().map(|victim| victim.priority).max();
    // Counted from the lowest priority there is, so that one more victim is never better.
    let weight =
        |victim: &&PodVictim| u64::from(victim.priority.abs_diff(i32::MIN)) * victim.pods.len() as u64;
    let starts = victims
        .iter()
        .filter(|victim| Some(victim.priority) == top)
        .filter_map(|victim| victim.holder.started);
    (
        violations(pod_state, victims).sum(),
        top,
        victims.iter().map(weight).sum(),
        victims.iter().map(|victim| victim.pods.len()).sum(),
        Reverse(starts.min()),
    )
}
