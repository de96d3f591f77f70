//! Tests of the scheduler as a whole, mostly on a [`World`].
//!
//! Examples of scheduling rules belong in `sched/tests/scenarios/`. The tests here are property tests, and
//! examples that need loops, a stale decision, a fake clock or the scheduler's internal state.

mod backfill;
mod isolation;
mod preemption;
mod queues;
mod sharding;

use std::sync::Arc;

use super::*;
use crate::agent::Effect;
use crate::graph::Inventory;
use crate::job::{Conditions, JobId, Spec, State, Uid};
use crate::ledger::{JobAction, Reply};
use crate::policy::*;
use crate::queue::*;
use crate::request::Flags;
use crate::testing::*;
use crate::text::units::GIB;

/// An idle cluster with this backfill policy.
fn under(policy: QueuePolicy, inventory: Inventory) -> World {
    let mut world = World::new(inventory);
    world.configure(&format!("policy={policy}"));
    world
}

/// A request for this many cores on one node.
fn cores(cores: u32) -> Flags {
    Flags { cores, ..nodes(1) }
}

/// Ends each of `jobs` that is running and has reached its time limit.
fn end_overdue(world: &mut World, jobs: &[JobId]) {
    for &id in jobs {
        let job = world.job(id);
        if job.state == State::Running && job.started.is_some_and(|at| at.after(job.spec.limit) <= world.now)
        {
            world.end(id);
        }
    }
}
