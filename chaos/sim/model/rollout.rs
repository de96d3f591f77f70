//! An admin who installs a new release in the middle of the storm: host by host, with second thoughts, and then for good.

use std::sync::Arc;

use berth_net::api::cluster::Upgrade;
use berth_net::{Client, lock};
use tokio::time::sleep;

use super::Host;
use super::user::client;
use crate::checks::Check;
use crate::dice::{among, any_scale, millis, one_in};
use crate::setup::Plan;
use crate::trace;
use crate::world::World;

pub(crate) async fn rollout(world: Arc<World>) {
    if world.setup.plan == Plan::Found {
        return;
    }
    // A new cluster would upgrade itself if its servers were replaced before it is set up.
    while world.leader().is_none_or(|leader| leader.read(|ledger| ledger.graph().is_err())) {
        sleep(millis(10..=10)).await;
    }
    let client = client(&world);
    let mut replaced = Vec::new();
    while let Some(host) = next_older(&world) {
        sleep(any_scale(4..=150)).await;
        if world.setup.plan == Plan::Stay && world.is_calm() {
            return;
        }
        if let Some(host) = among(replaced.iter().copied()).filter(|_| one_in(8)) {
            trace::count("rollbacks");
            install(&world, host, true);
        } else {
            install(&world, host, false);
            replaced.push(host);
        }
        if one_in(6) {
            ask_too_early(&world, &client).await;
        }
    }
    if world.setup.plan == Plan::Upgrade {
        lock(&world.checker).history.is_upgrade_asked = true;
        while let Err(refusal) = client.call_patiently(&Upgrade::default()).await {
            trace::event(format!("the admin is told: {refusal}"));
            sleep(millis(20..=200)).await;
        }
    }
}

fn next_older(world: &World) -> Option<Host> {
    among(lock(&world.older_hosts).iter().copied())
}

/// Replaces a host's release, and restarts its daemon if that runs.
fn install(world: &Arc<World>, host: Host, is_older: bool) {
    trace::event(format!("{host:?} gets the {} release", if is_older { "old" } else { "new" }));
    if is_older {
        lock(&world.older_hosts).insert(host);
    } else {
        lock(&world.older_hosts).remove(&host);
    }
    match host {
        Host::Server(id) if world.crash_server(id) => world.start_server(id),
        Host::Node(id) => {
            let node = world.node(id);
            if node.kill_agent() {
                node.start_agent(world);
            }
        }
        Host::Server(_) | Host::Client => {}
    }
}

/// While a founder has the old release, an upgrade must be refused.
async fn ask_too_early(world: &World, client: &Client) {
    let mut founders = world.setup.config.servers.iter().map(|server| Host::Server(server.id));
    let has_older = founders.any(|host| lock(&world.older_hosts).contains(&host));
    // A late copy of the call could be granted after all, and a founder could have left the group.
    if !has_older || !world.setup.has_prompt_calls_and_fixed_members() {
        return;
    }
    match client.call_patiently(&Upgrade::default()).await {
        Ok(upgraded) => {
            trace::fail(Check::Versions, format!("{upgraded:?} with a server of the old release"))
        }
        Err(_) => trace::count("upgrades refused"),
    }
}
