//! An admin who installs a new release during the storm: host by host, with some hosts rolled back on the
//! way. If the seed's plan says so, the admin then upgrades the cluster's format version.

use std::sync::Arc;

use berth_net::api::cluster::Upgrade;
use berth_net::lock;
use tokio::time::sleep;

use super::{Caller, Host};
use crate::checks::Check;
use crate::dice::{among, any_scale, millis, one_in};
use crate::setup::ReleasePlan;
use crate::trace;
use crate::world::World;

/// Replaces the release of every host, unless the seed starts with the newest one.
pub(crate) async fn roll_out(world: Arc<World>) {
    if world.setup.release_plan == ReleasePlan::Newest {
        return;
    }
    // A new cluster upgrades itself if all its servers have the new release before it has its inventory.
    while world.leader().is_none_or(|leader| leader.read(|ledger| ledger.graph().is_err())) {
        sleep(millis(10..=10)).await;
    }
    let admin = Caller::admin(&world);
    let mut replaced = Vec::new();
    while let Some(host) = any_older_host(&world) {
        sleep(any_scale(4..=150)).await;
        if world.setup.release_plan == ReleasePlan::StayAtFirst && world.is_calm() {
            return;
        }
        if one_in(8)
            && let Some(host) = among(replaced.iter().copied())
        {
            trace::count("rollbacks");
            install(&world, host, true);
        } else {
            install(&world, host, false);
            replaced.push(host);
        }
        if one_in(6) {
            ask_too_early(&world, &admin).await;
        }
    }
    if world.setup.release_plan == ReleasePlan::Upgrade {
        lock(&world.checker).history.is_upgrade_asked = true;
        while let Err(refusal) = admin.call_without_interrupting(&Upgrade::default()).await {
            trace::event(format!("the admin is told: {refusal}"));
            sleep(millis(20..=200)).await;
        }
    }
}

fn any_older_host(world: &World) -> Option<Host> {
    among(lock(&world.older_hosts).iter().copied())
}

/// Gives a host the first release if `is_older`, and otherwise the newest. It restarts the host's daemon if
/// that runs.
fn install(world: &Arc<World>, host: Host, is_older: bool) {
    trace::event(format!("{host:?} gets the {} release", if is_older { "old" } else { "new" }));
    if is_older {
        lock(&world.older_hosts).insert(host);
    } else {
        lock(&world.older_hosts).remove(&host);
    }
    match host {
        Host::Server(id) if world.crash_server(id) => world.start_server(id),
        Host::Node(id) => world.node(id).restart_agent(world),
        Host::Server(_) | Host::Client => {}
    }
}

/// Asks for the upgrade while a founder still has the old release, and requires a refusal.
async fn ask_too_early(world: &World, admin: &Caller) {
    let mut founders = world.setup.config.servers.iter().map(|server| Host::Server(server.id));
    let has_older = founders.any(|host| lock(&world.older_hosts).contains(&host));
    // A late copy of the call could rightly succeed, and so could the call itself if the founder has left the
    // cluster.
    if !has_older || !world.setup.has_prompt_calls_and_fixed_members() {
        return;
    }
    match admin.call_without_interrupting(&Upgrade::default()).await {
        Ok(upgraded) => {
            trace::fail(Check::Versions, format!("{upgraded:?} with a server of the old release"))
        }
        Err(_) => trace::count("upgrades refused"),
    }
}
