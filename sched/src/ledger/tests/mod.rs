//! The ledger's tests, in a file for each subject, and the helpers that they have in common.
//!
//! Most tests use `testing::World`, which runs a ledger, an allocator and agents in memory, and audits the
//! ledger after every entry. `World::fail_over` replaces the ledger with one loaded from a snapshot.

mod admin_overrides;
mod agents;
mod attempts;
mod audit;
mod commands;
mod control;
mod event_log;
mod failures;
mod foreign;
mod growth;
mod histories;
mod leases;
mod restore;
mod scale;
mod ssd_shares;
mod tokens;
mod upgrade;

use std::sync::Arc;

use uuid::Uuid;

use super::*;
use crate::agent::{Agent, Effect, Input, Inspection, Orders};
use crate::formats::write::{Format, Writer};
use crate::graph::Usage;
use crate::job::{Attempt, Conditions, Environment, Outcome, Spec, State};
use crate::request::Flags;
use crate::testing::*;
use crate::text::units::GIB;
use crate::time::Interval;

/// A request for four nodes and 50 GiB of SSD for each, which is all the SSD of `uniform(2, 4)`.
fn all_ssd() -> Flags {
    Flags { ssd: 50 * GIB, ..nodes(4) }
}

fn cancel(job: JobId) -> Command {
    Command::Control { user: Uid(1), jobs: Selection::These(vec![job.into()]), action: JobAction::Cancel }
}

/// Cuts a node's agent off from the ledger, and declares the node lost.
fn lose(world: &mut World, node: &str) {
    world.cut_off.insert(node.into());
    world.commit(Command::NodesLost(vec![node.into()])).unwrap();
}

fn ending(world: &World, job: JobId) -> (State, Option<Outcome>) {
    (world.job(job).state, world.job(job).outcome)
}

/// A job's grant as a Flux R document.
fn grant_as_rv1(world: &World, job: JobId) -> String {
    let job = world.ledger.job(job).unwrap();
    let interval = Interval { start: job.started, end: Timestamp::SOME_DAY };
    let mut text = Vec::new();
    Writer::for_job(Format::Rv1Nosched, job.slots).write(
        world.ledger.graph().unwrap(),
        &job.granted,
        Some(interval),
        &mut text,
    );
    String::from_utf8(text).unwrap()
}

/// The spec of a one-node job, completed by admission as the leader would before proposing it.
fn admitted(world: &World) -> Arc<Spec> {
    let spec = spec(&world.graph, &nodes(1), None);
    Arc::new(
        crate::allocator::Admission::new(world.ledger.graph().unwrap().clone())
            .admit(spec, world.ledger.queues())
            .unwrap(),
    )
}

/// Submits `jobs` jobs with equal environments. Each has its own copy, as it would after crossing the
/// network.
fn submit_sharing(world: &mut World, jobs: usize, environment: &Environment) {
    for _ in 0..jobs {
        let spec = admitted(world);
        let conditions = Conditions::default();
        let environment = Arc::new(environment.clone());
        world.commit(Command::Submit { user: Uid(1), spec, conditions, environment }).unwrap();
    }
}

/// The command that adds the resources of a TOML inventory.
fn attach(toml: &str) -> Command {
    Command::Attach(crate::graph::Inventory::parse(toml.as_bytes()).unwrap())
}
