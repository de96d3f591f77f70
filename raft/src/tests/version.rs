//! Tests that the cluster's format version decides what may enter the log, and in which version data is
//! stored.

use berth_net::RpcError;
use berth_sched::ledger::Reply;
use berth_sched::version::Version;

use super::cluster::{TestCluster, until};
use super::faults::{backup_of, modelled};
use super::*;

/// A submission with a comment, which needs format version 2.
fn commented() -> Command {
    let mut command = submit(1);
    let Command::Submit { spec, .. } = &mut command else { unreachable!() };
    Arc::make_mut(spec).comment = Some("new".into());
    command
}

#[tokio::test(start_paused = true)]
async fn nothing_new_is_stored_before_the_upgrade_and_all_of_it_is_kept_after() {
    let (cluster, disks) = modelled(3).await;
    for request in 1..=30 {
        cluster.commit(request, submit(1)).await;
    }
    let leader = cluster.replica(cluster.leader().await);
    assert_eq!(leader.propose(None, commented()).await, Err(RpcError::NeedsUpgrade(Version(2))));
    assert!(disks.iter().all(|disk| disk.newest_version() == Version::FIRST));
    assert_eq!(backup_of(&leader).await[0], 1);

    cluster.commit(31, Command::Upgrade(Version(2))).await;
    let Reply::Submitted(job) = cluster.commit(32, commented()).await.1 else { panic!("not submitted") };
    until(|| (1..=3).all(|id| cluster.replica(id).version() == Version(2))).await;
    let backup = backup_of(&leader).await;
    let copy = read_backup(&backup[..]).unwrap();
    assert_eq!((backup[0], copy.version()), (2, Version(2)));
    assert_eq!(copy.job(job).unwrap().spec.comment.as_deref(), Some("new"));
}

#[test]
fn an_entry_has_the_lowest_version_that_holds_it() {
    let commands = [submit(1), commented(), Command::Upgrade(Version(2))];
    assert_eq!(commands.map(|command| stored::encode_entry(&entry(1, command)).unwrap()[0]), [1, 2, 2]);
}

#[tokio::test(start_paused = true)]
async fn a_new_cluster_asks_for_a_retry_until_it_has_settled_its_version() {
    let cluster = TestCluster::new(1);
    let founder = cluster.start_on(1, &ModelDisk::default()).await;
    cluster.leader().await;
    assert!(matches!(founder.require(Version(2)).await, Err(RpcError::Unavailable(_))));

    cluster.commit(1, install()).await;
    assert_eq!(founder.require(Version(2)).await, Err(RpcError::NeedsUpgrade(Version(2))));
}
