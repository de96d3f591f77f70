//! What the shards chose is what one search of the whole machine would choose.
//!
//! Only under `fcfs`, and without labels, does a placement follow from the machine alone. The log does not say at which index a pass
//! was planned, so any will do at which all its jobs were pending.

use std::collections::BTreeMap;

use berth_raft::Applied;
use berth_sched::job::PlacementRules;
use berth_sched::ledger::{Command, Grant, Job};
use berth_sched::matcher;
use berth_sched::matcher::{ResourceState, Shapes};
use berth_sched::policy::QueuePolicy;
use berth_sched::time::{Interval, StartTime, Timestamp};

use super::allocations::{ExpectedAllocations, grants};
use super::require;
use crate::setup::Setup;
use crate::trace;

pub(super) struct Placements {
    is_on: bool,
    matching: matcher::MatchPolicy,
    shapes: Shapes,
    /// After each entry, with the ledger's time. A pass goes by that if it is later than the clock's.
    machines: BTreeMap<u64, (ResourceState, Timestamp)>,
}

impl Placements {
    pub(super) fn new(setup: &Setup) -> Self {
        let is_on = setup.policy == QueuePolicy::Fcfs;
        let shapes = Shapes::new(setup.graph.clone());
        Self { is_on, matching: setup.matching, shapes, machines: BTreeMap::new() }
    }

    /// Before the book has taken the entry in.
    pub(super) fn check(&mut self, applied: &Applied<'_>, book: &ExpectedAllocations) {
        let (true, Ok(machine)) = (self.is_on, applied.ledger.resource_state()) else { return };
        if let Some(Command::Grant(proposed)) = applied.entry.map(|entry| &entry.command)
            && grants(applied).len() == proposed.len()
            && applied
                .ledger
                .active_jobs(None)
                .all(|job| job.spec.placement_rules == PlacementRules::default())
        {
            let jobs = proposed
                .iter()
                .filter_map(|grant| Some((grant, applied.ledger.job(grant.attempt.job).ok()?)));
            let jobs = Vec::from_iter(jobs);
            let index = applied.index;
            let since = jobs.iter().filter_map(|(_, job)| book.pending_since(job)).max().unwrap_or(0);
            let mut machines = self.machines.range(since..).rev().map(|(_, machine)| machine);
            let shapes = &mut self.shapes;
            let now = applied.ledger.now();
            let is_explained = machines.any(|(machine, then)| {
                let now = now.max(*then);
                let mut machine = machine.clone();
                jobs.iter().all(|(grant, job): &(&Grant, &Job)| {
                    let shape = shapes.get(&job.spec.request).unwrap();
                    let until = now.after(job.spec.limit);
                    let found = machine.place(&shape, self.matching, StartTime::Now { until });
                    let same = found.filter(|found| found.resources == grant.resources);
                    same.map(|found| machine.book(&found.resources, Interval::held_until(until))).is_some()
                })
            });
            require!(
                Sharding,
                is_explained,
                "no machine since entry {since} gives the placements of entry {index}"
            );
            trace::add("placements made again without shards", jobs.len() as u64);
        }
        self.machines.insert(applied.index, (machine.clone(), applied.ledger.now()));
    }
}
