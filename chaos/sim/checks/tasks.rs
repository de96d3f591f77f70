//! What an agent is about to do to a node, held to the committed log and to what else runs there.

use berth_net::lock;
use berth_sched::agent::{Launch, Started, Units};
use berth_sched::graph::VertexId;
use berth_sched::job::Attempt;
use berth_sched::ledger::SsdShareId;

use super::require;
use crate::model::Mishap;
use crate::trace;
use crate::world::World;

pub(crate) fn on_prepare(world: &World, node: VertexId, attempt: Attempt) {
    let book = &lock(&world.checker).book;
    let ground_truth = lock(&world.ground_truth);
    let name = world.setup.graph[node].name();
    let is_granted = book.granted.get(&attempt).is_some_and(|nodes| nodes.contains(&node));
    require!(StartsOnce, is_granted, "{name} prepares {attempt}, which no committed entry puts there");
    let record = ground_truth.records.get(&(node, attempt));
    let may_have_started = ground_truth.tasks.contains_key(&(node, attempt))
        || record.is_some_and(|record| record.started != Started::No);
    require!(StartsOnce, !may_have_started, "{name} prepares {attempt}, which may have started there");
    trace::add("attempts prepared again by a new agent", u64::from(record.is_some()));
}

pub(crate) fn on_start(world: &World, node: VertexId, attempt: Attempt, launch: &Launch) {
    let book = &lock(&world.checker).book;
    let ground_truth = lock(&world.ground_truth);
    let graph = &world.setup.graph;
    let slice = &launch.resources;
    let name = graph[node].name();
    trace::count("tasks started");
    require!(
        StartsOnce,
        !ground_truth.tasks.contains_key(&(node, attempt)),
        "{attempt} starts again on {name}"
    );
    let overlap = |a: &Units, b: &Units| a.held.iter().any(|unit| b.held.contains(unit));
    let mut memory = slice.memory;
    for (_, other, task) in ground_truth.running().filter(|(at, ..)| *at == node) {
        memory += task.slice.memory;
        let clashes = overlap(&slice.cores, &task.slice.cores) || overlap(&slice.gpus, &task.slice.gpus);
        let fits = memory <= world.setup.machine.memory;
        require!(HeldOnce, fits && !clashes, "{attempt} starts on what {other} is using on {name}");
    }
    // A node that is cut off may start an attempt that is over.
    if !book.outcomes.concluded.contains(&attempt) {
        let mut shares = book.shares.keys().filter(|share| share.attempt == attempt);
        let is_ready = shares.all(|share| ground_truth.directories.contains(share));
        let nodes = book.granted.get(&attempt).into_iter().flatten();
        let is_whole = nodes.copied().all(|node| ground_truth.records.contains_key(&(node, attempt)));
        require!(OneRecord, is_ready && is_whole, "{attempt} starts on {name} before all of it is set up");
    }
}

/// An attempt's tasks begin to run on a node, or are thawed there.
pub(crate) fn on_run(world: &World, node: VertexId, attempt: Attempt) {
    let outcomes = &lock(&world.checker).book.outcomes;
    let mut ground_truth = lock(&world.ground_truth);
    let graph = &world.setup.graph;
    for (&(at, other), task) in &ground_truth.tasks {
        if other.job != attempt.job || other == attempt {
            continue;
        }
        let (earlier, clashes) = if other < attempt {
            ((at, other), task.end().is_none() && !task.is_frozen())
        } else {
            ((node, attempt), task.has_run)
        };
        require!(
            NoOverlap,
            !clashes || outcomes.unguarded.contains(&earlier),
            "{attempt} runs on {} beside {other} on {}",
            graph[node].name(),
            graph[at].name()
        );
        trace::add(
            "attempts that ran beside a frozen one",
            u64::from(task.end().is_none() && task.is_frozen()),
        );
    }
    if let Some(task) = ground_truth.tasks.get_mut(&(node, attempt)) {
        trace::add("tasks thawed", u64::from(task.has_run));
        task.has_run = true;
    }
}

pub(crate) fn on_freeze(world: &World, node: VertexId, attempt: Attempt) {
    trace::count("tasks frozen");
    let name = world.setup.graph[node].name();
    require!(
        Outlives,
        world.setup.harms_nodes,
        "{attempt} is frozen on {name}, and only servers have had faults"
    );
}

/// Tells whether it is for a preemption.
pub(crate) fn on_stop(world: &World, node: VertexId, attempt: Attempt) -> bool {
    let outcomes = &lock(&world.checker).book.outcomes;
    let ground_truth = lock(&world.ground_truth);
    let has_cause =
        outcomes.concluded.contains(&attempt) || ground_truth.mishaps.contains(&(attempt, Mishap::TimedOut));
    let name = world.setup.graph[node].name();
    require!(Deposed, has_cause, "{name} kills {attempt}, which the committed log has running");
    outcomes.preempted.contains(&attempt)
}

pub(crate) fn on_share_removal(world: &World, share: SsdShareId) {
    let book = &lock(&world.checker).book;
    let ground_truth = lock(&world.ground_truth);
    let graph = &world.setup.graph;
    let attempt = share.attempt;
    let is_held = book.held.get(&attempt).is_some_and(|nodes| !nodes.is_empty());
    require!(NoLeak, !is_held, "the SSD of {attempt} is torn down before its last node is released");
    let is_used =
        ground_truth.running().any(|(node, of, _)| of == attempt && graph.rack_of(node) == Some(share.rack));
    let is_fenced = world.setup.config.hooks.ssd_teardown_revokes || book.freed.contains(&share);
    require!(HeldOnce, !is_used || is_fenced, "the SSD of {attempt} is torn down under its tasks");
}
