//! An admin who adds and removes servers during the storm, one at a time.

use std::sync::Arc;

use berth_net::api::joining::{AddServer, MemberRef, RemoveMember};
use berth_net::config::ServerAddress;
use berth_net::{RpcError, ServerId, lock};
use berth_sched::ledger::{Command, MemberChange};
use tokio::time::sleep;

use super::Caller;
use crate::dice::{among, millis, number};
use crate::faults::Fault;
use crate::setup::server_address;
use crate::world::World;
use crate::{dice, trace};

/// Changes the servers until the storm is over, if the seed has that fault. It never goes below two voters.
pub(crate) async fn change_membership(world: Arc<World>) {
    if !world.setup.faults.contains(&Fault::Membership) {
        return;
    }
    let founders = Vec::from_iter(world.setup.config.servers.iter().map(|founder| founder.id));
    let mut voters = founders.clone();
    let mut spares = world.setup.client_config.servers[founders.len()..].iter().map(|spare| spare.id);
    let admin = Caller::admin(&world);
    loop {
        sleep(millis(200..=1200)).await;
        if world.is_calm() {
            return;
        }
        let choice = number(0..=3);
        if choice < 2 && voters.len() > 2 {
            let id = among(voters.iter().copied()).expect("there are voters");
            let is_last_founder = voters.iter().all(|voter| *voter == id || !founders.contains(voter));
            if is_last_founder {
                // An agent that has been cut off may know only the founders. A restart makes it read its
                // config, which lists the new servers too, but counts as a fault of its node.
                if !world.setup.harms_nodes {
                    continue;
                }
                for node in &world.nodes {
                    node.restart_agent(&world);
                }
            }
            voters.retain(|voter| *voter != id);
            let has_lost_its_disk = choice == 0;
            remove(&world, &admin, id, has_lost_its_disk).await;
        } else if let Some(id) = spares.next() {
            add(&world, &admin, id).await;
            voters.push(id);
        }
    }
}

async fn add(world: &Arc<World>, admin: &Caller, id: ServerId) {
    // A real server gets its id from the `Join` call, which also signs a certificate. No seed could repeat
    // that.
    while !world.propose_directly(Command::Members(MemberChange::Reserve(id))).await {
        sleep(millis(20..=100)).await;
    }
    world.add_server(id);
    let call = AddServer(ServerAddress { id, address: server_address(id) });
    insist(&format!("server {id} to be added"), || admin.call(&call)).await;
    trace::count("servers added");
}

async fn remove(world: &World, admin: &Caller, id: ServerId, has_lost_its_disk: bool) {
    lock(&world.servers).expect_to_leave(id);
    // A cluster that has never had a leader cannot be changed, and may need this founder to elect one.
    if has_lost_its_disk && world.leader().is_some() {
        trace::event(format!("server {id} is gone for good"));
        lock(&world.servers).retire(id);
        world.crash_server(id);
    }
    let call = RemoveMember { id: dice::uuid(), member: MemberRef::Server(id) };
    insist(&format!("server {id} to be removed"), || admin.write(&call)).await;
    trace::count("servers removed");
    lock(&world.servers).retire(id);
}

/// Repeats a call until it succeeds. A removal is refused while too many of the other servers are down.
async fn insist<F: Future<Output = Result<(), RpcError>>>(change: &str, call: impl Fn() -> F) {
    trace::event(format!("the admin asks for {change}"));
    while let Err(refusal) = call().await {
        trace::event(format!("the admin is told: {refusal}"));
        sleep(millis(100..=500)).await;
    }
    trace::event("the change of servers is done".into());
}
