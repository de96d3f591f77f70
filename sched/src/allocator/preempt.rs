//! Choosing victims by trial: take every candidate away, then put back each that still lets the job fit.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::pass_state::{PassJob, PassState};
use crate::graph::{Amounts, ResourceUnits, ShardId, VertexId};
use crate::job::QueuedJob;
use crate::ledger::{AllocatedJob, AllocationPhase, Grant, Preemption};
use crate::matcher;
use crate::matcher::{Candidate, Level, Placement, RackQuery, Racks, ResourceState, Shape};
use crate::plugin::PluginRunner;
use crate::policy::{RunningTotals, ancestors};
use crate::request::PartId;
use crate::time::{StartTime, Timestamp};
use crate::version::Version;

const HOPEFUL_MATCHES: usize = 3;

/// With more candidates than this, bisection finds the first ones that can all stay.
const FEW_CANDIDATES: usize = 64;

/// A trial's matches may find this many holds in all, and there are at least this many matches. After those, a job
/// that is in the way of the last placement is a victim, so that the work grows no faster than the victims.
const MATCHED_HOLDS: usize = 1 << 14;
const LEAST_MATCHES: usize = 16;

/// The latest that a preemptor would end, if its victims take as long as they may.
pub(super) fn latest_end(state: &PassState, job: &PassJob) -> Timestamp {
    state.now.after(Some(state.settings.patience())).after(job.limit())
}

/// The fewest and least important victims that make room for a job, clear of `spoken_for`.
pub(super) fn choose(state: &PassState, job: &PassJob, spoken_for: &[ResourceUnits]) -> Option<Preemption> {
    let rights = VictimFilter::new(state, job);
    let mut candidates: Vec<usize> = (0..state.holders.len()).filter(|&one| rights.may_evict(one)).collect();
    if candidates.is_empty() {
        return None;
    }
    candidates.sort_by_key(|&one| {
        let AllocatedJob { queued, started, .. } = &state.holders[one];
        (Reverse(queued.spec.urgency), *started, queued.attempt)
    });
    let mut trial = Trial::new(state, job, spoken_for);
    let mut options = vec![trial.run(&candidates, None)?.victims];
    if !rights.keeps_guarantees(&options[0]) {
        options = Vec::from_iter(trial.run(&rights.spare(&candidates), None).map(|pass| pass.victims));
    }
    // A job of one node can do better than the order of reprieve: it can compare nodes.
    if state.graph().kind("node").is_some_and(|kind| job.queued.spec.size.get(kind) == 1) {
        let mut by_node = BTreeMap::<VertexId, Vec<usize>>::new();
        for &one in &candidates {
            for site in state.allocations[one].sites.iter() {
                by_node.entry(site.node).or_default().push(one);
            }
        }
        let plans = by_node.into_iter().filter_map(|(node, there)| trial.run(&there, Some(node)));
        options.extend(plans.map(|pass| pass.victims).filter(|victims| rights.keeps_guarantees(victims)));
    }
    let best =
        options.into_iter().min_by_key(|victims| harm(victims.iter().map(|&one| &state.holders[one])))?;
    // Victims chosen for one node may also clear others, and so make one another needless.
    let Outcome { victims, placement } = trial.run(&best, None)?;
    // It may have come out larger than the size that the limits were tested with.
    if trial.running_totals.is_none()
        && state.limit(&job.queued, &Amounts::of(state.graph(), &placement.resources)).is_some()
    {
        return None;
    }
    Some(Preemption {
        grant: Grant {
            attempt: job.queued.attempt,
            resources: placement.resources,
            task_slots: placement.task_slots,
        },
        victims: victims.into_iter().map(|one| state.holders[one].queued.attempt).collect(),
    })
}

/// Less is better: the top urgency, the sum of urgencies, the count, and how long the oldest has run.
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

/// Whom one job may evict.
struct VictimFilter<'a> {
    state: &'a PassState,
    job: &'a PassJob,
    /// Without the jobs that are leaving anyway.
    running_totals: RunningTotals,
    /// The job's queues that are short of their guarantees.
    owed: Vec<&'a str>,
}

impl<'a> VictimFilter<'a> {
    fn new(state: &'a PassState, job: &'a PassJob) -> Self {
        let mut load = state.running_totals.clone();
        let spec = &job.queued.spec;
        for holder in state.holders.iter().filter(|holder| holder.is_leaving(&state.settings, state.now)) {
            unload(&mut load, holder);
        }
        let owed = load.owed(&state.queues, &spec.queue, &spec.size).collect();
        Self { state, job, running_totals: load, owed }
    }

    fn may_evict(&self, one: usize) -> bool {
        let AllocatedJob { queued, phase: standing, .. } = &self.state.holders[one];
        let ours = &self.job.queued.spec;
        let theirs = &queued.spec;
        let borrows = || self.owed.iter().any(|owed| !ancestors(&theirs.queue).any(|name| name == *owed));
        *standing == AllocationPhase::Running
            // Pods give way only to pods.
            && theirs.gang().is_none()
            && (theirs.key().is_none() || self.state.version >= Version(2))
            && (theirs.urgency < ours.urgency || (theirs.urgency == ours.urgency && borrows()))
            // A trial takes them all away at first, and the job could not be near one that is gone.
            && (queued.user != self.job.queued.user || !ours.placement_rules.near.iter().any(|company| theirs.placement_rules.labels.contains(&company.label)))
            && self.keeps_guarantees(&[one])
    }

    /// Takes a victim off a load, and tells whether each other queue is left with its guarantee.
    /// A queue has that once it has the guaranteed amount of any one kind, since it could then start no more within it.
    fn evict(&self, load: &mut RunningTotals, one: usize) -> bool {
        let victim = &self.state.holders[one];
        unload(load, victim);
        self.guarded(victim).all(|(name, due)| {
            let left = load.tally(name, None).amounts;
            due.iter().any(|(kind, due)| victim.size.get(kind) > 0 && left.get(kind) >= due)
        })
    }

    /// The guarantees that cover a job. A queue that it shares with the preemptor loses nothing.
    fn guarded(&self, victim: &'a AllocatedJob) -> impl Iterator<Item = (&'a str, &'a Amounts)> {
        let over =
            self.state.queues.over(&victim.queued.spec.queue).map(|(name, rules)| (name, &rules.guaranteed));
        over.filter(|(name, _)| !ancestors(&self.job.queued.spec.queue).any(|ours| ours == *name))
            .filter(|(_, due)| due.iter().any(|(kind, _)| victim.size.get(kind) > 0))
    }

    fn keeps_guarantees(&self, victims: &[usize]) -> bool {
        let mut guarded =
            victims.iter().filter(|&&one| self.guarded(&self.state.holders[one]).next().is_some()).peekable();
        let mut load = guarded.peek().map(|_| self.running_totals.clone()).unwrap_or_default();
        guarded.all(|&one| self.evict(&mut load, one))
    }

    /// The least important candidates that could all go with every guarantee kept.
    fn spare(&self, candidates: &[usize]) -> Vec<usize> {
        let mut load = self.running_totals.clone();
        let mut spare = Vec::new();
        for &one in candidates.iter().rev() {
            let AllocatedJob { queued, size, .. } = &self.state.holders[one];
            if self.evict(&mut load, one) {
                spare.push(one)
            } else {
                load.add(&queued.spec.queue, queued.user, size)
            }
        }
        spare.reverse();
        spare
    }
}

fn unload(load: &mut RunningTotals, AllocatedJob { queued, size, .. }: &AllocatedJob) {
    load.remove(&queued.spec.queue, queued.user, size);
}

struct Outcome {
    victims: Vec<usize>,
    placement: Placement,
}

/// Copies of the machine and of the plugins' state, with some jobs taken away.
struct Trial<'a> {
    state: &'a PassState,
    job: &'a PassJob,
    when: StartTime,
    machine: ResourceState,
    runner: PluginRunner<'a>,
    /// Only if a limit is in the job's way too.
    running_totals: Option<RunningTotals>,
    /// Tidy.
    avoid: Vec<ResourceUnits>,
    /// The same, with nodes that are unlikely to do: plugins barred them, or a job came back there.
    shunned: Vec<ResourceUnits>,
}

impl<'a> Trial<'a> {
    fn new(state: &'a PassState, job: &'a PassJob, spoken_for: &[ResourceUnits]) -> Self {
        let when = StartTime::Now { until: latest_end(state, job) };
        // What plugins bar depends on who is left.
        let unbarred = PassJob { barred: Arc::default(), ..job.clone() };
        let mut avoid = [&state.windows.fence(&unbarred, when, spoken_for), &*state.overcommitted].concat();
        state.graph().normalize(&mut avoid);
        let machine = state.machine.clone();
        let runner = state.runner(job);
        let load = state.limit(&job.queued, &job.queued.spec.size).map(|_| state.running_totals.clone());
        let mut trial =
            Self { state, job, when, machine, runner, running_totals: load, shunned: avoid.clone(), avoid };
        let leaving =
            (0..state.holders.len()).filter(|&one| state.holders[one].is_leaving(&state.settings, state.now));
        leaving.for_each(|one| trial.set_present(one, false));
        trial
    }

    fn set_present(&mut self, one: usize, present: bool) {
        let holder @ AllocatedJob { queued, resources, interval, size, .. } = &self.state.holders[one];
        match &mut self.running_totals {
            Some(load) if present => load.add(&queued.spec.queue, queued.user, size),
            Some(load) => unload(load, holder),
            None => {}
        }
        if present {
            self.machine.book(resources, *interval)
        } else {
            self.machine.release(resources, *interval)
        }
        self.runner.set_present(one, present);
    }

    /// Candidates come most important first. The trial is as before afterwards.
    fn run(&mut self, candidates: &[usize], only: Option<VertexId>) -> Option<Outcome> {
        if only.is_none() {
            self.shunned.clone_from(&self.avoid);
        }
        for &one in candidates.iter() {
            self.set_present(one, false);
        }
        let Some(mut placement) = self.fit(only) else {
            for &one in candidates.iter() {
                self.set_present(one, true);
            }
            return None;
        };
        let mut staying = 0;
        if only.is_none() && candidates.len() > FEW_CANDIDATES {
            staying = self.bisect(candidates, &mut placement);
        }
        let mut victims = Vec::new();
        let mut nodes = self.nodes(&placement);
        let mut matches = LEAST_MATCHES.max(MATCHED_HOLDS / placement.resources.len().max(1));
        for &one in &candidates[staying..] {
            self.set_present(one, true);
            if self.is_undisturbed(&placement, one)
                && self.is_within_limits(&placement)
                && (!self.runner.has_plugins() || nodes.iter().all(|&node| self.runner.allows(node)))
            {
                continue;
            }
            let mut elsewhere = None;
            if matches > 0 {
                matches -= 1;
                if only.is_none() {
                    self.shun(one);
                }
                elsewhere = self.fit(only);
            }
            match elsewhere {
                Some(elsewhere) => (nodes, placement) = (self.nodes(&elsewhere), elsewhere),
                None => {
                    self.set_present(one, false);
                    victims.push(one);
                }
            }
        }
        for &one in victims.iter() {
            self.set_present(one, true);
        }
        Some(Outcome { victims, placement })
    }

    /// Puts back as many of the first candidates as leave the job a placement, and returns their number.
    fn bisect(&mut self, candidates: &[usize], placement: &mut Placement) -> usize {
        let mut staying = 0;
        let mut too_many = candidates.len() + 1;
        while too_many - staying > 1 {
            let middle = staying.midpoint(too_many);
            for &one in candidates[staying..middle].iter() {
                self.set_present(one, true);
            }
            if let Some(found) = self.fit(None) {
                *placement = found;
                staying = middle;
            } else {
                for &one in candidates[staying..middle].iter() {
                    self.set_present(one, false);
                }
                too_many = middle;
            }
        }
        staying
    }

    /// Jobs come back in the order in which they were placed, so the room beside one is the next to go.
    fn shun(&mut self, one: usize) {
        let graph = self.state.graph();
        self.shunned.extend(self.state.allocations[one].sites.iter().map(|site| graph.all_of(site.node)));
        graph.normalize(&mut self.shunned);
    }

    fn nodes(&self, placement: &Placement) -> Vec<VertexId> {
        self.state.graph().nodes_of(placement.resources.iter().copied())
    }

    /// Whether a placement still has room after a job came back. Only the racks that they share can have changed.
    fn is_undisturbed(&self, Placement { resources, .. }: &Placement, one: usize) -> bool {
        let graph = self.state.graph();
        let theirs = &self.state.holders[one].resources;
        let has_room = |resources| self.machine.obstacle(resources, self.when).is_none();
        has_room(graph.in_shard(resources, ShardId::TRUNK))
            && graph.by_shard(theirs).all(|(shard, _)| {
                has_room(if shard == ShardId::TRUNK { resources } else { graph.in_shard(resources, shard) })
            })
    }

    fn is_within_limits(&self, placement: &Placement) -> bool {
        let Trial { state, running_totals: load, .. } = self;
        let QueuedJob { user, spec, .. } = &self.job.queued;
        let size = || Amounts::of(state.graph(), &placement.resources);
        load.as_ref().is_none_or(|load| {
            load.obstacle(state.graph(), &state.queues, (&spec.queue, *user), &size()).is_none()
        })
    }

    fn fit(&mut self, only: Option<VertexId>) -> Option<Placement> {
        self.place(only).filter(|placement| self.is_within_limits(placement))
    }

    /// Filtering every node costs more than a match, so it goes by earlier answers until those let it down.
    fn place_anywhere(&mut self) -> Option<Placement> {
        let graph = self.state.graph();
        let matching = self.state.settings.matching;
        let place = |avoid: &[ResourceUnits]| {
            self.machine.place_avoiding(&self.job.shape, matching, self.when, avoid)
        };
        for _ in 0..HOPEFUL_MATCHES {
            let Some(hopeful) = place(&self.shunned) else { break };
            let known = self.shunned.len();
            let nodes = graph.nodes_of(hopeful.resources.iter().copied());
            self.shunned.extend(
                nodes.into_iter().filter(|&node| !self.runner.allows(node)).map(|node| graph.all_of(node)),
            );
            if self.shunned.len() == known {
                return Some(hopeful);
            }
            graph.normalize(&mut self.shunned);
        }
        if self.shunned.len() == self.avoid.len() {
            return None;
        }
        self.shunned = [&*self.avoid, &self.runner.barred()].concat();
        graph.normalize(&mut self.shunned);
        place(&self.shunned)
    }

    fn place(&mut self, only: Option<VertexId>) -> Option<Placement> {
        let graph = self.state.graph();
        let matching = self.state.settings.matching;
        let Some(node) = only else { return self.place_anywhere() };
        let shard = Some(graph.shard_of(node)).filter(|_| self.runner.allows(node))?;
        let others =
            graph.region(shard).vertices.iter().filter(|&&other| other != node && graph.is_node(other));
        let mut avoid: Vec<ResourceUnits> =
            others.map(|&other| graph.all_of(other)).filter(|units| units.units != 0).collect();
        for shard in [ShardId::TRUNK, shard] {
            avoid.extend(graph.in_shard(&self.avoid, shard));
        }
        graph.normalize(&mut avoid);
        let trunk = self.machine.shard(ShardId::TRUNK);
        matcher::place(
            trunk,
            &mut OneRack(&self.machine, shard),
            &self.job.shape,
            matching,
            self.when,
            &avoid,
        )
    }
}

/// A machine in which only one rack has anything to offer.
struct OneRack<'a>(&'a ResourceState, ShardId);

impl Racks for OneRack<'_> {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        shard == self.1 && self.0.may_offer(shard, shape, part, when)
    }

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: RackQuery) -> Vec<Candidate> {
        self.0.offers(shard, shape, question)
    }

    fn next_stocked(&self, shards: Range<u32>, _: bool, _: &Level, _: StartTime) -> Option<ShardId> {
        shards.contains(&self.1.0).then_some(self.1)
    }
}
