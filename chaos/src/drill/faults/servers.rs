//! Faults of servers: they are killed, frozen and restarted.

use anyhow::{Result, bail, ensure};
use berth_net::api::view::{ServerRole, Status};
use berth_net::{RpcError, ServerId};
use rustix::process::Signal;

use crate::Daemon;
use crate::checker::DrillJob;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, SNAPSHOT_EVERY, servers};
use crate::drill::{until_true, within};

/// Kills the leader. Another server must take over, and run a new job.
pub(in crate::drill) async fn leader_kill(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = cluster.leader().await?;
    cluster.kill(&Daemon::Server(leader), "the leader").await?;
    cluster.await_successor(leader).await?;
    cluster.run_job(None).await?;
    cluster.restart(&Daemon::Server(leader))
}

/// Freezes the leader until another server has taken over. Jobs must still run after the old leader wakes.
pub(in crate::drill) async fn leader_pause(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = cluster.leader().await?;
    cluster.freeze(&Daemon::Server(leader), "the leader").await?;
    cluster.await_successor(leader).await?;
    cluster.run_job(None).await?;
    cluster.thaw(&Daemon::Server(leader))?;
    cluster.run_job(None).await
}

/// A server that is not the leader, chosen at random.
async fn follower(cluster: &DrillCluster<'_>) -> Result<ServerId> {
    let leader = cluster.leader().await?;
    let followers: Vec<_> = SERVERS.into_iter().filter(|&id| id != leader).collect();
    Ok(followers[cluster.rng().usize(..followers.len())])
}

/// Kills a follower, and restarts it once it is two snapshots behind.
pub(in crate::drill) async fn follower_kill(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let follower = follower(cluster).await?;
    cluster.kill(&Daemon::Server(follower), "a follower").await?;
    let is_missed = |status: &Status| {
        status.servers.iter().any(|server| server.id == follower && server.role == ServerRole::Unreachable)
    };
    let applied = |status: &Status| status.servers.iter().filter_map(|server| server.applied).max();
    let applied_once_missed = |status: &Status| if is_missed(status) { applied(status) } else { None };
    let from = cluster.find_in_status("it is missed", applied_once_missed).await?;
    cluster.run_job(None).await?;
    let is_far = |&index: &u64| index > from + 2 * SNAPSHOT_EVERY;
    let to = cluster.find_in_status("the log has moved on", |status| applied(status).filter(is_far)).await?;
    cluster.timeline.seen(format!("it is unreachable, and {} entries and two snapshots behind", to - from));
    cluster.restart(&Daemon::Server(follower))
}

/// Kills a follower that hosts a rack's shard. The shard must move, and a job must be placed on that rack.
pub(in crate::drill) async fn shard_host_kill(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let host = follower(cluster).await?;
    let first_shard =
        |status: &Status| status.servers.iter().find(|server| server.id == host)?.shards.first().cloned();
    let rack = cluster.find_in_status(&format!("server {host} hosts a shard"), first_shard).await?;
    cluster.kill(&Daemon::Server(host), &format!("the host of {rack}'s shard")).await?;
    cluster.run_job(cluster.nodes.iter().find(|node| node.rack.as_ref() == Some(&rack))).await?;
    let new_host = |status: &Status| {
        status
            .servers
            .iter()
            .find(|server| server.id != host && server.shards.contains(&rack))
            .map(|server| server.id)
    };
    let new_host = cluster.find_in_status(&format!("{rack}'s shard has moved"), new_host).await?;
    cluster.timeline.seen(format!("{rack}'s shard is now on server {new_host}"));
    cluster.restart(&Daemon::Server(host))
}

/// Kills two of the three servers. Writes must fail while jobs keep running, and service must return with a
/// second server.
pub(in crate::drill) async fn majority_loss(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let survivor = if cluster.rng().bool() { cluster.leader().await? } else { follower(cluster).await? };
    let victims: Vec<_> =
        servers().into_iter().filter(|server| *server != Daemon::Server(survivor)).collect();
    cluster.timeline.fault(format!("SIGKILL to every server but {survivor}"));
    cluster.stop(&victims, Signal::KILL).await?;
    let request = cluster.urgent_request(DrillJob::default(), 0);
    match within("a write fails", async { anyhow::Ok(cluster.client().call(&request.call).await) }).await? {
        Err(RpcError::Unavailable(why)) => cluster.timeline.seen(format!("a write failed: {why}")),
        Err(error) => bail!("a write failed for the wrong reason: {error}"),
        Ok(id) => bail!("job {id} was acknowledged without a quorum"),
    }
    ensure!(cluster.client().status().await?.leader.is_none(), "a server leads without a quorum");
    end_unwatched(cluster, canary).await?;
    cluster.restart(&victims[0])?;
    // The write that failed may still have reached the log. Its retry must make exactly one job either way.
    let job = within("the write is retried", cluster.submitter.run_to_end(&request)).await?;
    cluster.timeline.seen(format!("with two servers, the same write became job {}, which has run", job.id));
    cluster.restart(&victims[1])
}

/// Kills every server and agent, lets the canary end meanwhile, and restarts them in a random order.
pub(in crate::drill) async fn full_restart(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let mut all = cluster.local.daemons();
    cluster.timeline.fault("SIGKILL to every server and agent");
    cluster.stop(&all, Signal::KILL).await?;
    end_unwatched(cluster, canary).await?;
    cluster.rng().shuffle(&mut all);
    for daemon in &all {
        cluster.start(daemon)?;
    }
    cluster.timeline.repair("started them all again, in no order");
    cluster.run_job(None).await
}

/// Lets the canary's tasks end while the cluster is unable to record that.
async fn end_unwatched(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    cluster.dismiss(canary)?;
    until_true("its tasks end", async || Ok(cluster.journal()?.of(canary.id).all(|task| task.ended))).await?;
    cluster.timeline.seen(format!("job {} ran on, and its tasks have ended", canary.id));
    Ok(())
}

/// Stops and restarts each server in turn, and runs a job while each is away.
pub(in crate::drill) async fn rolling_restart(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    for id in SERVERS {
        let server = Daemon::Server(id);
        let role = if cluster.leader().await? == id { "the leader" } else { "a follower" };
        cluster.timeline.fault(format!("SIGTERM to {server}, {role}"));
        cluster.stop(std::slice::from_ref(&server), Signal::TERM).await?;
        cluster.await_successor(id).await?;
        cluster.run_job(None).await?;
        cluster.restart(&server)?;
        cluster.await_servers().await?;
    }
    Ok(())
}
