//! An admin who restricts where and when jobs may start, during the storm: with queue limits, reservations
//! and foreign use. `checks/restrictions.rs` checks that every grant respects them.

use std::sync::Arc;

use berth_net::api::control::{Action, Reserve};
use berth_net::api::time_spec::TimeSpec;
use berth_sched::policy::QueueEdit;
use tokio::time::sleep;

use super::{Admin, USERS};
use crate::dice::{among, any_scale, millis, number, one_in, pick};
use crate::setup::Restriction;
use crate::world::{World, true_time};

/// The queues that have limits. The second lies inside the first, so its jobs count in both.
pub(super) const LIMITED_QUEUES: [&str; 2] = ["lab", "lab.small"];
pub(super) const RESERVATION_NAMES: [&str; 2] = ["course", "demo"];
const FOREIGN_KEYS: [&str; 3] = ["backup", "monitor", "database"];

/// Makes random changes of the kinds that the seed has chosen, until the storm is over.
pub(crate) async fn restrict_jobs(world: Arc<World>) {
    let admin = Admin::new(&world);
    let restrictions = &world.setup.restrictions;
    if restrictions.contains(&Restriction::QueueLimits) {
        for name in LIMITED_QUEUES {
            admin.control(create_queue(name)).await;
        }
    }
    while !world.is_calm() {
        let action = match among(restrictions) {
            None => return,
            Some(Restriction::QueueLimits) => change_job_limit(),
            Some(Restriction::Reservations) => change_reservation(&world),
            Some(Restriction::ForeignUse) => change_foreign_use(&world),
        };
        admin.control(action).await;
        sleep(any_scale(32..=500)).await;
    }
}

/// Creates a queue with one limit. A limit on resources is never lowered afterwards, since a waiting job that
/// was then too large for it would never start.
fn create_queue(name: &str) -> Action {
    let (rule, limit) = pick([
        ("max", "core=3"),
        ("max", "core=4,gpu=1"),
        ("max-per-user", "core=2"),
        ("max-per-user", "core=3"),
        ("max-jobs-per-user", "1"),
    ]);
    Action::EditQueue(name.into(), QueueEdit::Create(vec![(rule.into(), limit.into())]))
}

/// Sets or clears a limit on the number of running jobs. The new limit may be below the number that run
/// already.
fn change_job_limit() -> Action {
    let rule = pick(["max-jobs", "max-jobs-per-user"]);
    let limit = pick(["1", "2", "none"]);
    Action::EditQueue(pick(LIMITED_QUEUES).into(), QueueEdit::Set(vec![(rule.into(), limit.into())]))
}

/// Removes a reservation, or reserves one or two nodes: for one user or for nobody, and with or without an
/// end.
fn change_reservation(world: &World) -> Action {
    let name = pick(RESERVATION_NAMES).to_owned();
    if one_in(4) {
        return Action::Unreserve(name);
    }
    let mut nodes = world.node_names();
    let first = number(0..=nodes.len() as u64 - 1);
    nodes.rotate_left(first as usize);
    nodes.truncate(pick([1, 2]));
    Action::Reserve(Reserve {
        name,
        nodes,
        start: TimeSpec::At(true_time().after(Some(millis(0..=1000)))),
        duration: if one_in(3) { None } else { Some(millis(200..=1500)) },
        end: None,
        users: if one_in(4) { Vec::new() } else { vec![pick(USERS)] },
        reason: "teaching".into(),
    })
}

/// Removes, adds or replaces a record of foreign use. It may be more than the node's jobs leave room for.
fn change_foreign_use(world: &World) -> Action {
    let key = pick(FOREIGN_KEYS).to_owned();
    if one_in(4) {
        return Action::RemoveForeign(key);
    }
    Action::AddForeign {
        key,
        node: among(world.node_names()).expect("there are nodes"),
        is_static: one_in(2),
        amounts: pick(["core=1", "core=1", "core=2", "gpu=1", "memory=2G", "core=1,memory=1G"]).into(),
    }
}
