//! Tests of servers that repair their own damaged snapshots and logs.

use std::fs;

use berth_net::{ServerId, lock};
use tokio::time::sleep;

use super::cluster::{TestCluster, until};
use super::faults::modelled;
use super::*;

/// Submits jobs until the leader has purged its log past an index.
async fn compact_past(cluster: &TestCluster, index: u64) {
    let purged =
        async || cluster.replica(cluster.leader().await).metrics(|metrics| metrics.purged.map(|id| id.index));
    while purged().await <= Some(index) {
        cluster.commit(uuid::Uuid::new_v4().as_u128(), submit(1)).await;
        // tokio's paused clock advances only while every task waits, so let it.
        sleep(Duration::from_millis(1)).await;
    }
}

/// The id of a follower in a cluster of three.
async fn follower(cluster: &TestCluster) -> ServerId {
    cluster.leader().await % 3 + 1
}

#[tokio::test(start_paused = true)]
async fn a_leader_writes_its_damaged_snapshot_again_for_a_follower_that_needs_it() {
    for in_header in [true, false] {
        let (cluster, disks) = modelled(3).await;
        let leader = cluster.leader().await;
        let lagging = follower(&cluster).await;
        lock(&cluster.wires).cut_off.insert(lagging);
        compact_past(&cluster, 10).await;
        assert!(disks[leader as usize - 1].damage_snapshot(in_header));
        lock(&cluster.wires).cut_off.clear();
        assert!(cluster.agreed_jobs().await > 10);
        assert!(disks[leader as usize - 1].is_intact());
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_server_repairs_its_snapshot_as_it_stops() {
    let (cluster, disks) = modelled(1).await;
    compact_past(&cluster, 10).await;
    let jobs = cluster.agreed_jobs().await;
    assert!(disks[0].damage_snapshot(false));
    cluster.stop(1).await;
    cluster.start_on(1, &disks[0]).await;
    assert_eq!(cluster.agreed_jobs().await, jobs);
}

#[tokio::test(start_paused = true)]
async fn a_running_server_replaces_its_damaged_log() {
    for servers in [1, 3] {
        let (cluster, disks) = modelled(servers).await;
        cluster.commit(1, submit(1)).await;
        cluster.agreed_jobs().await;
        let id = cluster.leader().await;
        let disk = &disks[id as usize - 1];
        assert!(disk.damage_log());
        // A failed write makes the server reopen its log, and so find the damage.
        disk.set_failing(true);
        while cluster.replica(id).trouble().is_none() {
            let _ = cluster.replica(id).propose(None, Command::Tick).await;
            sleep(Duration::from_millis(10)).await;
        }
        disk.set_failing(false);
        until(|| cluster.replica(id).trouble().is_none()).await;
        assert_eq!(cluster.agreed_jobs().await, 1);
        assert!(disk.is_intact());
    }
}

#[tokio::test(start_paused = true)]
async fn a_snapshot_that_is_damaged_just_after_a_repair_from_a_peer_is_copied_again() {
    let (cluster, disks) = modelled(3).await;
    cluster.agreed_jobs().await;
    let id = cluster.leader().await;
    let server = cluster.replica(id);
    let disk = &disks[id as usize - 1];
    // The server logs an entry that it never applies, so its memory cannot replace its log.
    lock(&cluster.wires).cut_off.insert(id);
    assert!(server.propose(None, Command::Tick).await.is_err());
    until(|| !server.status().leads).await;
    cluster.commit(1, submit(1)).await;
    assert!(disk.damage_log());
    disk.set_failing(true);
    lock(&cluster.wires).cut_off.clear();
    until(|| server.trouble().is_some()).await;
    disk.set_failing(false);

    until(|| disk.is_intact()).await;
    assert!(server.trouble().is_some() && disk.damage_snapshot(false));
    until(|| server.trouble().is_none()).await;
    assert_eq!(cluster.agreed_jobs().await, 1);
    assert!(disk.is_intact());
}

#[tokio::test(start_paused = true)]
async fn a_damaged_snapshot_is_copied_from_a_peer_without_a_quorum() {
    let (cluster, disks) = modelled(2).await;
    compact_past(&cluster, 10).await;
    let jobs = cluster.agreed_jobs().await;
    let disk = cluster.crash(1, &disks[0]).await;
    assert!(disk.damage_snapshot(false));
    cluster.start_on(1, &disk).await;
    assert_eq!(cluster.agreed_jobs().await, jobs);
    assert!(disk.is_intact());
}

#[tokio::test(start_paused = true)]
async fn a_damaged_log_is_not_replaced_while_the_only_other_copy_of_an_entry_is_away() {
    let (cluster, disks) = modelled(3).await;
    let leader = cluster.leader().await;
    let damaged = follower(&cluster).await;
    let lagging = damaged % 3 + 1;
    cluster.agreed_jobs().await;
    lock(&cluster.wires).cut_off.insert(lagging);
    cluster.commit(1, submit(1)).await;
    let leaders_disk = cluster.crash(leader, &disks[leader as usize - 1]).await;
    let disk = cluster.crash(damaged, &disks[damaged as usize - 1]).await;
    lock(&cluster.wires).cut_off.clear();
    assert!(disk.damage_log());
    let refusal = cluster.try_start_on(damaged, &disk, |_| {}).await.err().unwrap().to_string();
    assert!(refusal.contains("no peer could repair it") && !disk.is_intact(), "{refusal}");

    cluster.start_on(leader, &leaders_disk).await;
    let repaired = cluster.start_on(damaged, &disk).await;
    assert_eq!(cluster.agreed_jobs().await, 1);
    assert!(disk.is_intact() && !repaired.has_lost_its_log().await);
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_files_are_replaced_and_kept_and_a_repair_that_was_cut_short_is_made_again() {
    let cluster = TestCluster::new(3);
    futures_util::future::join_all((1..=3).map(|id| cluster.start(id))).await;
    cluster.commit(0, install()).await;
    compact_past(&cluster, 10).await;
    let jobs = cluster.agreed_jobs().await;
    let dir = cluster.dir(3);
    until(|| dir.join("snapshot").exists()).await;
    for (name, kept) in [("snapshot", "snapshot"), ("log/db", "log/db"), ("repairing", "synced")] {
        cluster.stop(3).await;
        fs::write(dir.join(name), [0; 5000]).unwrap();
        cluster.start(3).await;
        assert_eq!(cluster.agreed_jobs().await, jobs, "{name}");
        assert!(dir.join("damaged").join(kept).exists() && !dir.join("repairing").exists(), "{name}");
    }
    assert_eq!(fs::read(dir.join("damaged/snapshot")).unwrap(), [0; 5000]);
}
