//! Servers that die, freeze and restart.

use anyhow::{Result, bail, ensure};
use berth_net::api::view::{ServerRole, Status};
use berth_net::{RpcError, ServerId};
use rustix::process::Signal;

use crate::Daemon;
use crate::checker::Order;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, SNAPSHOT_EVERY, servers};
use crate::drill::{until_true, within};

pub(in crate::drill) async fn leader_kill(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = stage.leader().await?;
    stage.kill(&Daemon::Server(leader), "the leader").await?;
    stage.await_successor(leader).await?;
    stage.run_job(None).await?;
    stage.restart(&Daemon::Server(leader))
}

pub(in crate::drill) async fn leader_pause(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = stage.leader().await?;
    stage.freeze(&Daemon::Server(leader), "the leader").await?;
    stage.await_successor(leader).await?;
    stage.run_job(None).await?;
    stage.thaw(&Daemon::Server(leader))?;
    stage.run_job(None).await
}

async fn follower(stage: &DrillCluster<'_>) -> Result<ServerId> {
    let leader = stage.leader().await?;
    let followers: Vec<_> = SERVERS.into_iter().filter(|&id| id != leader).collect();
    Ok(followers[stage.rng().usize(..followers.len())])
}

pub(in crate::drill) async fn follower_kill(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let follower = follower(stage).await?;
    stage.kill(&Daemon::Server(follower), "a follower").await?;
    let is_missed = |status: &Status| {
        status.servers.iter().any(|server| server.id == follower && server.role == ServerRole::Unreachable)
    };
    let applied = |status: &Status| status.servers.iter().filter_map(|server| server.applied).max();
    let from = stage.status("it is missed", |status| applied(status).filter(|_| is_missed(status))).await?;
    stage.run_job(None).await?;
    let is_far = |&index: &u64| index > from + 2 * SNAPSHOT_EVERY;
    let to = stage.status("the log has moved on", |status| applied(status).filter(is_far)).await?;
    stage.timeline.seen(format!("it is unreachable, and {} entries and two snapshots behind", to - from));
    stage.restart(&Daemon::Server(follower))
}

pub(in crate::drill) async fn shard_host_kill(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let host = follower(stage).await?;
    let first_shard =
        |status: &Status| status.servers.iter().find(|server| server.id == host)?.shards.first().cloned();
    let rack = stage.status(&format!("server {host} hosts a shard"), first_shard).await?;
    stage.kill(&Daemon::Server(host), &format!("the host of {rack}'s shard")).await?;
    stage.run_job(stage.nodes.iter().find(|node| node.rack.as_ref() == Some(&rack))).await?;
    let new_host = |status: &Status| {
        status
            .servers
            .iter()
            .find(|server| server.id != host && server.shards.contains(&rack))
            .map(|server| server.id)
    };
    let new_host = stage.status(&format!("{rack}'s shard has moved"), new_host).await?;
    stage.timeline.seen(format!("{rack}'s shard is now on server {new_host}"));
    stage.restart(&Daemon::Server(host))
}

pub(in crate::drill) async fn majority_loss(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let survivor = if stage.rng().bool() { stage.leader().await? } else { follower(stage).await? };
    let victims: Vec<_> =
        servers().into_iter().filter(|server| *server != Daemon::Server(survivor)).collect();
    stage.timeline.fault(format!("SIGKILL to every server but {survivor}"));
    stage.stop(&victims, Signal::KILL).await?;
    let ticket = stage.urgent(Order::default(), 0);
    match within("a write fails", async { anyhow::Ok(stage.client().call(&ticket.call).await) }).await? {
        Err(RpcError::Unavailable(why)) => stage.timeline.seen(format!("a write failed: {why}")),
        Err(fault) => bail!("a write failed for the wrong reason: {fault}"),
        Ok(id) => bail!("job {id} was acknowledged without a quorum"),
    }
    ensure!(stage.client().status().await?.leader.is_none(), "a server leads without a quorum");
    end_unwatched(stage, canary).await?;
    stage.restart(&victims[0])?;
    // The write that failed may have been logged, and its retry must make one job either way.
    let job = within("the write is retried", stage.submitter.see_through(&ticket)).await?;
    stage.timeline.seen(format!("with two servers, the same write became job {}, which has run", job.id));
    stage.restart(&victims[1])
}

pub(in crate::drill) async fn full_restart(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let mut all = stage.cluster.daemons();
    stage.timeline.fault("SIGKILL to every server and agent");
    stage.stop(&all, Signal::KILL).await?;
    end_unwatched(stage, canary).await?;
    stage.rng().shuffle(&mut all);
    for daemon in all.iter() {
        stage.start(daemon)?;
    }
    stage.timeline.repair("started them all again, in no order");
    stage.run_job(None).await
}

/// Lets a job end while there is nobody to tell.
async fn end_unwatched(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    stage.dismiss(canary)?;
    until_true("its tasks end", async || Ok(stage.journal()?.of(canary.id).all(|run| run.ended))).await?;
    stage.timeline.seen(format!("job {} ran on, and its tasks have ended", canary.id));
    Ok(())
}

pub(in crate::drill) async fn rolling_restart(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    for id in SERVERS {
        let server = Daemon::Server(id);
        let leads = stage.leader().await? == id;
        stage
            .timeline
            .fault(format!("SIGTERM to {server}, {}", if leads { "the leader" } else { "a follower" }));
        stage.stop(std::slice::from_ref(&server), Signal::TERM).await?;
        stage.await_successor(id).await?;
        stage.run_job(None).await?;
        stage.restart(&server)?;
        stage.await_servers().await?;
    }
    Ok(())
}
