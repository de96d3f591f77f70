mod backfill;
mod neighbours;
mod preemption;
mod sharding;
mod shares;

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

fn under(policy: QueuePolicy, inventory: Inventory) -> World {
    let mut world = World::new(inventory);
    world.configure(&format!("policy={policy}"));
    world
}

fn cores(cores: u32) -> Flags {
    Flags { cores, ..nodes(1) }
}

/// Ends those of some jobs that have reached their limits.
fn end_overdue(world: &mut World, jobs: &[JobId]) {
    for &id in jobs {
        let job = world.job(id);
        if job.state == State::Running && job.started.is_some_and(|at| at.after(job.spec.limit) <= world.now)
        {
            world.end(id);
        }
    }
}
