//! Tests of a cluster whose servers restart, are starved of CPU, are cut off, lose their disks and are
//! restored.

use berth_net::api::cluster::{Backup, BackupChunk};
use berth_net::{Call, Incoming, Role, RpcError, lock};
use berth_sched::job::JobId;
use berth_sched::ledger::{Reply, Restore};
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::cluster::{TestCluster, until};
use super::*;
use crate::incarnation::Stamped;
use crate::messages::{Append, Chunk, GetMemberStatus, RequestVote, Transfer};

/// The last purged index, as it is stored on a replica's disk.
async fn purge_point(replica: &Replica) -> Option<u64> {
    let state = Log::open(replica.disk(), u64::MAX).unwrap().get_log_state().await.unwrap();
    state.last_purged_log_id.map(|id| id.index)
}

#[tokio::test(flavor = "multi_thread")]
async fn each_member_restarts_with_the_same_state_after_compacting_or_receiving_a_snapshot() {
    let cluster = TestCluster::new(3);
    cluster.start(1).await;
    cluster.start(2).await;
    cluster.commit(0, install()).await;
    for request in 1..=100 {
        // Distinct environments make the snapshot several chunks long.
        cluster.commit(request, submit(30_000 + request as usize)).await;
    }
    cluster.start(3).await;
    assert_eq!(cluster.agreed_jobs().await, 100);
    for id in [3, 2, 1] {
        until(|| cluster.replica(id).metrics(|metrics| metrics.purged.is_some())).await;
        let purged = cluster.replica(id).metrics(|metrics| metrics.purged.map(|last| last.index));
        cluster.stop(id).await;
        let replica = cluster.start(id).await;
        assert!(purge_point(&replica).await >= purged && replica.read(Ledger::index) >= purged.unwrap());
        assert_eq!(cluster.agreed_jobs().await, 100);
    }
    assert_eq!(cluster.commit(1, submit(1)).await.1, Reply::Submitted(JobId(1)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_without_a_quorum_neither_writes_nor_reads() {
    let cluster = TestCluster::new(2);
    cluster.start(1).await;
    cluster.start(2).await;
    cluster.commit(0, install()).await;
    let leader = cluster.replica(cluster.leader().await);
    cluster.stop(3 - leader.id()).await;
    assert!(leader.catch_up().await.is_err());
    assert!(leader.propose(None, submit(1)).await.is_err());
    assert_eq!(leader.read(|ledger| ledger.active_jobs(None).count()), 0);
}

/// Starts a cluster on modelled disks and installs a machine. Server `n` has the disk at position `n - 1`.
pub(super) async fn modelled(servers: u64) -> (TestCluster, Vec<ModelDisk>) {
    let cluster = TestCluster::new(servers);
    let disks = Vec::from_iter((0..servers).map(|_| ModelDisk::default()));
    for (id, disk) in (1..).zip(&disks) {
        cluster.start_on(id, disk).await;
    }
    cluster.commit(0, install()).await;
    (cluster, disks)
}

#[tokio::test]
async fn a_starved_leader_that_is_deposed_with_writes_pending_answers_them_and_catches_up_by_snapshot() {
    let (cluster, disks) = modelled(3).await;
    for disk in disks.iter() {
        disk.set_delay(Duration::from_millis(3));
    }
    // All the servers share one thread. This task blocks it now and then, for up to an election timeout.
    tokio::spawn(async {
        for millis in [10, 60, 25, 180].into_iter().cycle() {
            std::thread::sleep(Duration::from_millis(millis));
            sleep(Duration::from_millis(100)).await;
        }
    });
    for round in 0..3 {
        let old = cluster.replica(cluster.leader().await);
        lock(&cluster.wires).cut_off.insert(old.id());
        let pending = join_all((0..20).map(|_| old.propose(None, submit(1))));
        let write_on = async {
            old.wait_for(|status| !status.leads).await;
            let behind = old.metrics(|metrics| metrics.last_log_index);
            join_all((1..=30).map(|request| cluster.commit(1000 * round + request, submit(1)))).await;
            let purged = async || {
                cluster.replica(cluster.leader().await).metrics(|metrics| metrics.purged.map(|id| id.index))
            };
            while purged().await <= behind {
                cluster.commit(uuid::Uuid::new_v4().as_u128(), Command::Tick).await;
            }
            lock(&cluster.wires).cut_off.clear();
        };
        let (answers, ()) = timeout(TIMEOUT, async { tokio::join!(pending, write_on) }).await.unwrap();
        assert!(
            answers
                .iter()
                .all(|answer| matches!(answer, Err(RpcError::NotLeader | RpcError::Unavailable(_))))
        );
        assert_eq!(cluster.agreed_jobs().await as u128, 30 * (round + 1));
    }
    assert!((1..=3).all(|id| cluster.replica(id).trouble().is_none()));
}

#[tokio::test(start_paused = true)]
async fn a_leader_outlasts_a_follower_that_returns_empty_or_with_an_old_copy_and_that_one_learns_of_it() {
    for is_empty in [true, false] {
        let (cluster, disks) = modelled(3).await;
        cluster.agreed_jobs().await;
        let leader = cluster.replica(cluster.leader().await);
        let id = leader.id() % 3 + 1;
        let term = leader.status().term;
        let old = if is_empty { ModelDisk::default() } else { disks[id as usize - 1].after_power_cut(0) };
        let (index, _) = cluster.commit(1, submit(1)).await;
        until(|| leader.confirmed(id) >= Some(index)).await;
        assert!(!cluster.replica(id).has_lost_its_log().await);
        cluster.stop(id).await;

        // Let the leader reach the returned server, and write on, before that server checks its own log.
        let returned = cluster.start_on(id, &old).await;
        returned.wait_for(|status| status.leader == Some(leader.id())).await;
        cluster.commit(2, submit(1)).await;
        assert!(returned.has_lost_its_log().await);
        assert_eq!((leader.trouble(), leader.status().term), (None, term));
    }
}

#[tokio::test(start_paused = true)]
async fn an_idle_cluster_keeps_its_leader_and_replaces_it_within_a_lease_and_an_election_timeout() {
    let (cluster, _disks) = modelled(3).await;
    // Let the cluster settle first, because the last founder's own campaign may still depose the first
    // leader.
    cluster.agreed_jobs().await;
    let leader = cluster.replica(cluster.leader().await);
    let heartbeat = cluster.config.raft.heartbeat;
    let before = leader.status();
    sleep(200 * heartbeat).await;
    assert_eq!(leader.status(), before);

    lock(&cluster.wires).cut_off.insert(leader.id());
    let follower = cluster.replica(leader.id() % 3 + 1);
    timeout(11 * heartbeat, follower.wait_for(|status| status.term > before.term)).await.unwrap();
}

#[tokio::test]
async fn a_server_whose_raft_task_dies_says_so() {
    let cluster = TestCluster::new(1);
    let observer = |applied: Applied<'_>| assert!(applied.entry.is_none(), "a bug, for the test");
    let replica = cluster.start_watched(1, &ModelDisk::default(), observer).await;
    assert!(cluster.replica(cluster.leader().await).propose(None, install()).await.is_err());
    let why = timeout(TIMEOUT, replica.stopped()).await.unwrap();
    assert!(why.contains("panicked"), "{why}");
}

#[tokio::test]
async fn a_server_whose_sync_fails_acknowledges_nothing_until_its_disk_works() {
    for leader_fails in [false, true] {
        let (cluster, disks) = modelled(2).await;
        assert_eq!(cluster.agreed_jobs().await, 0);
        let leader = cluster.replica(cluster.leader().await);
        let victim = if leader_fails { leader.id() } else { 3 - leader.id() };
        let disk = &disks[victim as usize - 1];
        disk.set_failing(true);
        // Repeat the write until the disk has failed on it, because an election may come first.
        while cluster.replica(victim).trouble().is_none() {
            let key = berth_sched::ledger::RequestKey {
                user: Uid(1),
                id: uuid::Uuid::from_u128(1),
                digest: [0; 16],
            };
            for id in [1, 2] {
                assert!(cluster.replica(id).propose(Some(key), submit(1)).await.is_err());
            }
            sleep(Duration::from_millis(10)).await;
        }
        assert!(cluster.replica(victim).trouble().unwrap().contains("it cannot write to its disk"));

        disk.set_failing(false);
        assert_eq!(cluster.commit(1, submit(1)).await.1, Reply::Submitted(JobId(1)));
        assert_eq!((cluster.agreed_jobs().await, cluster.replica(victim).trouble()), (1, None));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_directory_serves_one_server_of_one_cluster() {
    let cluster = TestCluster::new(1);
    cluster.start(1).await;
    let refusal =
        async |from: &TestCluster, id| from.try_start(id, &cluster.dir(1)).await.err().unwrap().to_string();
    assert!(refusal(&cluster, 1).await.contains("could not acquire lock"));
    cluster.stop(1).await;
    assert!(refusal(&cluster, 2).await.contains("belongs to server 1 of cluster"));
    assert!(refusal(&TestCluster::new(1), 1).await.contains("belongs to server 1 of cluster"));
    cluster.start(1).await;
    cluster.commit(0, install()).await;
}

/// Fetches a whole backup, chunk by chunk.
pub(super) async fn backup_of(leader: &Replica) -> Vec<u8> {
    let id = uuid::Uuid::new_v4();
    let mut backup = Vec::new();
    loop {
        match leader.back_up(Backup { id, offset: backup.len() as u64 }).await {
            Ok(BackupChunk::Bytes(bytes)) if bytes.is_empty() => return backup,
            Ok(BackupChunk::Bytes(bytes)) => backup.extend(bytes),
            other => assert!(matches!(other, Ok(BackupChunk::NotYet)), "{other:?}"),
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backup_comes_in_chunks_and_leaves_nothing_on_the_server() {
    let cluster = TestCluster::new(1);
    let leader = cluster.start(1).await;
    cluster.commit(0, install()).await;
    for request in 1..=10 {
        cluster.commit(request, submit(300_000 + request as usize)).await;
    }
    let copy = read_backup(&backup_of(&leader).await[..]).unwrap();
    assert!(leader.read(|ledger| ledger.records().eq(copy.records())));
    let is_draft = |entry: std::fs::DirEntry| entry.file_name().to_string_lossy().starts_with("draft");
    until(|| !cluster.dir(1).read_dir().unwrap().flatten().any(is_draft)).await;

    let ask = async |id, offset| leader.back_up(Backup { id: uuid::Uuid::from_u128(id), offset }).await;
    assert!(matches!(ask(1, 7).await, Ok(BackupChunk::Gone)));
    assert!(ask(1, 0).await.is_ok() && ask(2, 0).await.is_ok());
    assert!(matches!(ask(3, 0).await, Err(RpcError::Refused(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_old_majority_stops_when_it_meets_a_recovered_server_and_a_new_one_joins() {
    let cluster = TestCluster::new(3);
    for id in 1..=3 {
        cluster.start(id).await;
    }
    cluster.commit(0, install()).await;
    for request in 1..=30 {
        cluster.commit(request, submit(1)).await;
    }
    assert_eq!(cluster.agreed_jobs().await, 30);
    cluster.stop(1).await;
    // The old incarnation goes on, to a longer log and a later term.
    cluster.commit(31, submit(1)).await;
    let _ = cluster.replica(cluster.leader().await).step_down(berth_net::api::cluster::StepDown::To(2)).await;

    let plan = RestorePlan::from_survivor(1, &cluster.dir(1), &cluster.config_of(1)).await.unwrap();
    let restored = plan.install(Restore::default()).await.unwrap();
    assert_eq!(restored.held.len(), 30);
    until(|| is_free(&cluster.dir(1))).await;
    cluster.start(1).await;
    for id in [2, 3] {
        let why = timeout(TIMEOUT, cluster.replica(id).stopped()).await.unwrap();
        assert!(why.starts_with("the cluster has been restored or recovered without"), "{why}");
        cluster.stop(id).await;
    }
    assert_eq!(cluster.commit(32, submit(1)).await.1, Reply::Submitted(restored.next_job));

    cluster.start(4).await;
    while cluster.replica(cluster.leader().await).add_server(4, "server:4").await.is_err() {}
    for id in [4, 1] {
        cluster.stop(id).await;
        cluster.start(id).await;
        assert_eq!((cluster.agreed_jobs().await, cluster.replica(id).members()), (31, vec![1, 4]));
    }
}

/// Whether a frame decodes as a call of type `C`. The call is not carried out.
async fn decodes<C: Call>(frame: &[u8]) -> bool {
    let Ok(incoming) = Incoming::parse(Role::Server(1), frame.into()) else { return false };
    let mut decoded = false;
    let note = |_: Stamped<C>| {
        decoded = true;
        async { Err(RpcError::NotLeader) }
    };
    incoming.answer(note).await;
    decoded
}

#[tokio::test]
async fn no_damage_to_one_of_rafts_frames_upsets_the_decoder() {
    let (cluster, _) = modelled(3).await;
    let late = cluster.leader().await % 3 + 1;
    lock(&cluster.wires).cut_off.insert(late);
    for request in 1..=60 {
        cluster.commit(request, submit(request as usize)).await;
    }
    lock(&cluster.wires).cut_off.clear();
    cluster.agreed_jobs().await;
    let leader = cluster.replica(cluster.leader().await);
    let _ = leader.step_down(berth_net::api::cluster::StepDown::From(leader.id())).await;
    let frames = std::mem::take(&mut lock(&cluster.wires).frames);
    drop(cluster);

    let mut rng = fastrand::Rng::with_seed(1);
    let any = async |frame: &[u8]| {
        decodes::<Append>(frame).await
            | decodes::<RequestVote>(frame).await
            | decodes::<Chunk>(frame).await
            | decodes::<Transfer>(frame).await
            | decodes::<GetMemberStatus>(frame).await
    };
    let mut refused = 0;
    for frame in frames.values() {
        assert!(any(frame).await);
        for _ in 0..200 {
            let mut frame = frame.clone();
            let at = rng.usize(..frame.len());
            match rng.u8(..3) {
                0 => frame.truncate(at),
                1 => frame[at] = rng.u8(..),
                // bincode's encoding of the largest possible length.
                _ => _ = frame.splice(at..=at, [253].into_iter().chain([255; 8])),
            }
            refused += usize::from(!any(&frame).await);
        }
    }
    assert!(refused > 50 * frames.len(), "{refused}");
}

#[tokio::test(flavor = "multi_thread")]
async fn commands_that_come_together_share_entries_and_each_gets_its_own_answer() {
    let cluster = TestCluster::new(1);
    let replica = cluster.start(1).await;
    cluster.commit(1, install()).await;
    let command = |turn| if turn % 10 == 9 { Command::Undrain(Vec::new()) } else { submit(100_000) };
    let answers =
        futures_util::future::join_all((0..200).map(|turn| replica.propose_at(None, command(turn)))).await;
    assert!(answers.iter().skip(9).step_by(10).all(|answer| matches!(answer, Err(RpcError::Refused(_)))));
    let (mut indexes, replies): (Vec<_>, Vec<_>) = answers.into_iter().flatten().unzip();
    assert!(replies.into_iter().eq((1..=180).map(|id| Reply::Submitted(berth_sched::job::JobId(id)))));
    indexes.dedup();
    assert!(indexes.len() < 180, "{indexes:?}");
}

/// Keeps a server from applying any entry, by locking its ledger until the returned sender is dropped.
///
/// The tests that use this have one worker thread, so a replica that blocked that thread while waiting for
/// its ledger would stop the whole cluster.
fn lock_ledger(replica: &Replica) -> std::sync::mpsc::Sender<()> {
    let reader = replica.clone();
    let (locked_tx, locked_rx) = std::sync::mpsc::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || reader.read(|_| (locked_tx.send(()), released.recv_timeout(TIMEOUT))));
    locked_rx.recv().unwrap();
    release
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_follower_stays_live_while_its_ledger_is_busy() {
    let cluster = TestCluster::new(3);
    futures_util::future::join_all((1..=3).map(|id| cluster.start(id))).await;
    let (index, _) = cluster.commit(1, install()).await;
    let follower = cluster.replica(cluster.leader().await % 3 + 1);
    follower.wait_until_applied(index, TIMEOUT).await.unwrap();
    let release = lock_ledger(&follower);
    cluster.commit(2, Command::Checkpoint).await;
    let (index, _) = cluster.commit(3, Command::Tick).await;
    let leader = cluster.replica(cluster.leader().await);
    until(|| leader.confirmed(follower.id()) >= Some(index) && leader.live_members().len() == 3).await;
    assert!(follower.last_applied() < index);
    drop(release);
    follower.wait_until_applied(index, TIMEOUT).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_successor_is_not_caught_up_until_it_has_applied_what_its_predecessor_committed() {
    let cluster = TestCluster::new(3);
    join_all((1..=3).map(|id| cluster.start(id))).await;
    cluster.commit(1, install()).await;
    cluster.agreed_jobs().await;
    let old = cluster.leader().await;
    let others = [old % 3 + 1, (old + 1) % 3 + 1].map(|id| cluster.replica(id));
    let release = others.each_ref().map(lock_ledger);
    let (index, _) = cluster.commit(2, submit(1)).await;
    lock(&cluster.wires).cut_off.insert(old);
    let successor = || others.iter().find(|replica| replica.status().leads);
    until(|| successor().is_some()).await;
    assert!(others.iter().all(|replica| replica.last_applied() < index));
    assert!(join_all(others.iter().map(Replica::catch_up)).await.iter().all(Result::is_err));

    drop(release);
    let caught_up = async {
        loop {
            match successor() {
                Some(leader) if leader.catch_up().await.is_ok() => return leader.last_applied(),
                _ => sleep(Duration::from_millis(10)).await,
            }
        }
    };
    assert!(timeout(TIMEOUT, caught_up).await.unwrap() >= index);
}
