//! Clocks that jump and disks that fill.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use berth_net::api::time_spec::TimeSpec;
use berth_net::api::view::Status;
use berth_sched::job::State;

use crate::Daemon;
use crate::checker::Order;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::DrillCluster;
use crate::drill::{until, within};

/// In seconds, and longer than any job's time limit.
const JUMP: i64 = 3600;
const DAY: Duration = Duration::from_secs(86_400);

pub(in crate::drill) async fn clock_jump(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let all = stage.cluster.daemons();
    for (seconds, way) in [(JUMP, "ahead"), (-JUMP, "behind")] {
        stage.timeline.fault(format!("set the clocks of the leader and every agent an hour {way}"));
        // If the lead moves meanwhile, the fault follows it.
        let (ahead, stamp) = until("the leader's clock has jumped", async || {
            let leader = Daemon::Server(stage.leader().await?);
            let mut affected =
                all.iter().filter(|&daemon| *daemon == leader || matches!(daemon, Daemon::Agent(_)));
            affected.try_for_each(|daemon| stage.set_clock(daemon, seconds))?;
            Ok(Some(read_clock(stage).await?).filter(|(ahead, _)| (ahead - seconds).abs() < JUMP / 10))
        })
        .await?;
        let offset = (stamp - SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64()) as i64;
        ensure!((offset - seconds).abs() < JUMP / 10, "the ledger's time does not follow the leader's clock");
        stage.timeline.seen(format!("the leader's clock is off by {ahead:+} s"));
        stage.run_job(Some(&canary.nodes[0])).await?;
        stage.hear_from(canary, &canary.nodes[0]).await?;
    }
    stage.timeline.repair("set every clock right");
    for daemon in all.iter() {
        stage.set_clock(daemon, 0)?;
    }
    stage.run_job(None).await
}

/// How many seconds the leader's clock is ahead, which a begin time gives away, and the ledger's time.
async fn read_clock(stage: &DrillCluster<'_>) -> Result<(i64, f64)> {
    let mut ticket = stage.submitter.ticket(Order { hold: true, ..Order::default() }, 0);
    ticket.call.job.begin = Some(TimeSpec::In(DAY));
    let id = stage.submitter.send(&ticket).await?;
    let job = stage.submitter.job(id, State::Held).await?;
    stage.submitter.cancel(&ticket, id).await?;
    let due = (SystemTime::UNIX_EPOCH.elapsed()? + DAY).as_secs_f64();
    Ok(((job.begin.context("a job lost its begin time")?.0 - due).round() as i64, job.submitted.0))
}

pub(in crate::drill) async fn full_disk(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = stage.leader().await?;
    let server = Daemon::Server(leader);
    stage.timeline.fault(format!("every write to disk by {server}, the leader, fails"));
    stage.set_disk(&server, false)?;
    stage.await_successor(leader).await?;
    stage.run_job(None).await?;
    let applied = |status: &Status, id| status.servers.iter().find(|server| server.id == id)?.applied;
    let lead = stage.status("there is a leader", |status| applied(status, status.leader?)).await?;
    stage.run_job(None).await?;
    let status = within("the servers answer", stage.client().status()).await?;
    ensure!(applied(&status, leader) < Some(lead), "{server} keeps up with a log that it cannot store");
    stage.cluster.running(&server)?;
    stage.timeline.seen(format!("{server} is alive, and has fallen behind"));
    stage.timeline.repair(format!("{server} has room again, and is not restarted"));
    stage.set_disk(&server, true)
}
