//! An admin who changes the group of servers in the middle of the storm, one change at a time.

use std::sync::Arc;

use berth_net::{Client, ServerId, lock};
use tokio::time::sleep;

use super::front::Regroup;
use super::user::client;
use crate::dice::{among, millis, number};
use crate::faults::Fault;
use crate::trace;
use crate::world::World;

pub(crate) async fn operator(world: Arc<World>) {
    let mut voters = Vec::from_iter(world.setup.config.servers.iter().map(|founder| founder.id));
    let mut spares = world.setup.outside.servers[voters.len()..].iter().map(|spare| spare.id);
    let client = client(&world);
    while world.setup.faults.contains(&Fault::Membership) {
        sleep(millis(200..=1200)).await;
        if world.is_calm() {
            return;
        }
        let choice = number(0..=3);
        if choice < 2 && voters.len() > 2 {
            let id = among(voters.iter().copied()).expect("there are voters");
            voters.retain(|voter| *voter != id);
            remove(&world, &client, id, choice == 0).await;
        } else if let Some(id) = spares.next() {
            world.add_server(id);
            insist(&client, Regroup::Add(id)).await;
            trace::count("servers added");
            voters.push(id);
        }
    }
}

async fn remove(world: &World, client: &Client, id: ServerId, has_lost_its_disk: bool) {
    lock(&world.servers).expect_to_leave(id);
    // A group that has never had a leader cannot be changed, and may need this founder.
    if has_lost_its_disk && world.leader().is_some() {
        trace::event(format!("server {id} is gone for good"));
        lock(&world.servers).retire(id);
        world.crash_server(id);
    }
    insist(client, Regroup::Remove(id)).await;
    trace::count("servers removed");
    lock(&world.servers).retire(id);
}

/// A removal is refused while too many others are down.
async fn insist(client: &Client, change: Regroup) {
    trace::event(format!("the admin asks for {change:?}"));
    while let Err(refusal) = client.call_patiently(&change).await {
        trace::event(format!("the admin is told: {refusal}"));
        sleep(millis(100..=500)).await;
    }
    trace::event(format!("{change:?} is done"));
}
