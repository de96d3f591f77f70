//! Servers that repair their own damaged snapshots and logs.

use std::fs;

use berth_net::{ServerId, lock};
use tokio::time::sleep;

use super::faults::modelled;
use super::group::{Group, until};
use super::*;

/// Submits jobs until the leader has purged its log past an index.
async fn compact_past(group: &Group, index: u64) {
    let purged = async || group.replica(group.leader().await).metrics(|own| own.purged.map(|id| id.index));
    while purged().await <= Some(index) {
        group.commit(uuid::Uuid::new_v4().as_u128(), submit(1)).await;
        // A paused clock moves only while every task waits.
        sleep(Duration::from_millis(1)).await;
    }
}

async fn follower(group: &Group) -> ServerId {
    group.leader().await % 3 + 1
}

#[tokio::test(start_paused = true)]
async fn a_leader_writes_its_damaged_snapshot_again_for_a_follower_that_needs_it() {
    for in_header in [true, false] {
        let (group, disks) = modelled(3).await;
        let leader = group.leader().await;
        let lagging = follower(&group).await;
        lock(&group.wires).cut_off.insert(lagging);
        compact_past(&group, 10).await;
        assert!(disks[leader as usize - 1].damage_snapshot(in_header));
        lock(&group.wires).cut_off.clear();
        assert!(group.agreed_jobs().await > 10);
        assert!(disks[leader as usize - 1].is_whole());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_server_repairs_its_snapshot_as_it_stops() {
    let (group, disks) = modelled(1).await;
    compact_past(&group, 10).await;
    let jobs = group.agreed_jobs().await;
    assert!(disks[0].damage_snapshot(false));
    group.stop(1).await;
    group.start_on(1, &disks[0]).await;
    assert_eq!(group.agreed_jobs().await, jobs);
}

#[tokio::test(start_paused = true)]
async fn a_running_server_replaces_its_damaged_log() {
    for servers in [1, 3] {
        let (group, disks) = modelled(servers).await;
        group.commit(1, submit(1)).await;
        group.agreed_jobs().await;
        let id = group.leader().await;
        let disk = &disks[id as usize - 1];
        assert!(disk.damage_log());
        // A failed write makes it read its log again.
        disk.set_failing(true);
        while group.replica(id).trouble().is_none() {
            let _ = group.replica(id).propose(None, Command::Tick).await;
            sleep(Duration::from_millis(10)).await;
        }
        disk.set_failing(false);
        until(|| group.replica(id).trouble().is_none()).await;
        assert_eq!(group.agreed_jobs().await, 1);
        assert!(disk.is_whole());
    }
}

#[tokio::test(start_paused = true)]
async fn a_damaged_snapshot_is_copied_from_a_peer_without_a_quorum() {
    let (group, disks) = modelled(2).await;
    compact_past(&group, 10).await;
    let jobs = group.agreed_jobs().await;
    let disk = group.crash(1, &disks[0]).await;
    assert!(disk.damage_snapshot(false));
    group.start_on(1, &disk).await;
    assert_eq!(group.agreed_jobs().await, jobs);
    assert!(disk.is_whole());
}

#[tokio::test(start_paused = true)]
async fn a_damaged_log_is_not_replaced_while_the_only_other_copy_of_an_entry_is_away() {
    let (group, disks) = modelled(3).await;
    let leader = group.leader().await;
    let damaged = follower(&group).await;
    let lagging = damaged % 3 + 1;
    group.agreed_jobs().await;
    lock(&group.wires).cut_off.insert(lagging);
    group.commit(1, submit(1)).await;
    let leaders_disk = group.crash(leader, &disks[leader as usize - 1]).await;
    let disk = group.crash(damaged, &disks[damaged as usize - 1]).await;
    lock(&group.wires).cut_off.clear();
    assert!(disk.damage_log());
    let refusal = group.try_start_on(damaged, &disk, |_| {}).await.err().unwrap().to_string();
    assert!(refusal.contains("no peer could repair it") && !disk.is_whole(), "{refusal}");

    group.start_on(leader, &leaders_disk).await;
    let repaired = group.start_on(damaged, &disk).await;
    assert_eq!(group.agreed_jobs().await, 1);
    assert!(disk.is_whole() && !repaired.has_lost_its_log().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_files_are_replaced_and_kept_and_a_repair_that_was_cut_short_is_made_again() {
    let group = Group::new(3);
    futures_util::future::join_all((1..=3).map(|id| group.start(id))).await;
    group.commit(0, install()).await;
    compact_past(&group, 10).await;
    let jobs = group.agreed_jobs().await;
    let dir = group.dir(3);
    until(|| dir.join("snapshot").exists()).await;
    for (name, kept) in [("snapshot", "snapshot"), ("log/db", "log/db"), ("repairing", "synced")] {
        group.stop(3).await;
        fs::write(dir.join(name), [0; 5000]).unwrap();
        group.start(3).await;
        assert_eq!(group.agreed_jobs().await, jobs, "{name}");
        assert!(dir.join("damaged").join(kept).exists() && !dir.join("repairing").exists(), "{name}");
    }
    assert_eq!(fs::read(dir.join("damaged/snapshot")).unwrap(), [0; 5000]);
}
