//! Faults of a daemon's host: a clock that jumps, and a disk that is full.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use berth_net::api::time_spec::TimeSpec;
use berth_net::api::view::Status;
use berth_sched::job::State;

use crate::Daemon;
use crate::checker::DrillJob;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::DrillCluster;
use crate::drill::{until, within};

/// How far the clocks jump, in seconds. It is longer than any job's time limit.
const JUMP: i64 = 3600;
const DAY: Duration = Duration::from_secs(86_400);

/// Sets the clocks of the leader and the agents ahead, and then behind. The canary must survive, and new jobs
/// must run.
pub(in crate::drill) async fn clock_jump(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let all = cluster.local.daemons();
    for (seconds, way) in [(JUMP, "ahead"), (-JUMP, "behind")] {
        cluster.timeline.fault(format!("set the clocks of the leader and every agent an hour {way}"));
        // If another server takes over meanwhile, the next try changes that server's clock.
        let (ahead, ledger_time) = until("the leader's clock has jumped", async || {
            let leader = Daemon::Server(cluster.leader().await?);
            for daemon in &all {
                if *daemon == leader || matches!(daemon, Daemon::Agent(_)) {
                    cluster.set_clock(daemon, seconds)?;
                }
            }
            let (ahead, ledger_time) = read_clock(cluster).await?;
            let has_jumped = (ahead - seconds).abs() < JUMP / 10;
            Ok(if has_jumped { Some((ahead, ledger_time)) } else { None })
        })
        .await?;
        let offset = (ledger_time - SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64()) as i64;
        ensure!((offset - seconds).abs() < JUMP / 10, "the ledger's time does not follow the leader's clock");
        cluster.timeline.seen(format!("the leader's clock is off by {ahead:+} s"));
        cluster.run_job(Some(&canary.nodes[0])).await?;
        cluster.await_sign_of_life(canary, &canary.nodes[0]).await?;
    }
    cluster.timeline.repair("set every clock right");
    for daemon in &all {
        cluster.set_clock(daemon, 0)?;
    }
    cluster.run_job(None).await
}

/// Reads the leader's clock by submitting a held job that is to begin in a day.
///
/// Returns how many seconds that clock is ahead of this process's, as the job's begin time shows, and the
/// ledger's time of the submission in Unix seconds.
async fn read_clock(cluster: &DrillCluster<'_>) -> Result<(i64, f64)> {
    let mut request = cluster.submitter.new_request(DrillJob { hold: true, ..DrillJob::default() }, 0);
    request.call.job.begin = Some(TimeSpec::In(DAY));
    let id = cluster.submitter.send(&request).await?;
    let job = cluster.submitter.await_job(id, State::Held).await?;
    cluster.submitter.cancel(&request, id).await?;
    let expected_begin = (SystemTime::UNIX_EPOCH.elapsed()? + DAY).as_secs_f64();
    let begin = job.begin.context("a job lost its begin time")?.0;
    Ok(((begin - expected_begin).round() as i64, job.submitted.0))
}

/// Makes the leader's disk writes fail. Another server must take over, and the old leader must stay alive but
/// fall behind.
pub(in crate::drill) async fn full_disk(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = cluster.leader().await?;
    let server = Daemon::Server(leader);
    cluster.timeline.fault(format!("every write to disk by {server}, the leader, fails"));
    cluster.set_disk(&server, false)?;
    cluster.await_successor(leader).await?;
    cluster.run_job(None).await?;
    let applied = |status: &Status, id| status.servers.iter().find(|server| server.id == id)?.applied;
    let leader_index =
        cluster.find_in_status("there is a leader", |status| applied(status, status.leader?)).await?;
    cluster.run_job(None).await?;
    let status = within("the servers answer", cluster.client().status()).await?;
    ensure!(
        applied(&status, leader) < Some(leader_index),
        "{server} keeps up with a log that it cannot store"
    );
    cluster.local.running(&server)?;
    cluster.timeline.seen(format!("{server} is alive, and has fallen behind"));
    cluster.timeline.repair(format!("{server} has room again, and is not restarted"));
    cluster.set_disk(&server, true)
}
