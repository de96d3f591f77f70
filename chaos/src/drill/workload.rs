//! The clients that keep a cluster busy during a drill: a probe that measures outages, and users who run
//! random jobs. Each client waits for its answers, so a slow host gets less work.

use std::time::{Duration, Instant};

use anyhow::Result;
use berth_net::RpcError;
use berth_sched::job::State;
use berth_sched::request::Flags;
use berth_sched::text::units::GIB;
use fastrand::Rng;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::submitter::{SubmitRequest, Submitter};
use super::within;
use crate::checker::DrillJob;

/// The number of simulated users. It is high enough that some jobs are always waiting for resources.
const USERS: usize = 5;
/// The probe's pause after each write.
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

/// The running clients. Dropping it stops them.
pub(super) struct Workload {
    clients: JoinSet<Result<(), RpcError>>,
    /// Becomes true when the clients should start no more jobs.
    closing: watch::Sender<bool>,
    /// When each of the probe's writes was acknowledged.
    writes: watch::Receiver<Vec<Instant>>,
}

impl Workload {
    /// Starts the probe, which measures service by submitting a held job, canceling it, and so on.
    pub(super) fn start(submitter: &Submitter) -> Self {
        let closing = watch::Sender::new(false);
        let (written, writes) = watch::channel(Vec::new());
        Self {
            clients: JoinSet::from_iter([probe(submitter.clone(), written, closing.subscribe())]),
            closing,
            writes,
        }
    }

    pub(super) fn add_users(&mut self, submitter: &Submitter, rng: &mut Rng) {
        for _ in 0..USERS {
            self.clients.spawn(user(submitter.clone(), rng.fork(), self.closing.subscribe()));
        }
    }

    /// Waits until another write of the probe is acknowledged, and returns the time of that.
    pub(super) async fn next_write(&self) -> Result<Instant> {
        let mut writes = self.writes.clone();
        let now = Instant::now();
        let written = writes.wait_for(|writes| writes.last().is_some_and(|&last| last > now));
        within("the cluster takes a write", written).await.map(|writes| writes[writes.len() - 1])
    }

    pub(super) fn writes(&self) -> watch::Ref<'_, Vec<Instant>> {
        self.writes.borrow()
    }

    /// Tells the clients to stop, and waits until each has finished with its current job.
    pub(super) async fn finish(&mut self) -> Result<()> {
        self.closing.send_replace(true);
        let finished = async {
            while let Some(client) = self.clients.join_next().await {
                client??;
            }
            anyhow::Ok(())
        };
        within("the last jobs have finished", finished).await
    }
}

/// Submits and cancels held jobs until `closing`, and adds the time of each acknowledgement to `written`.
async fn probe(
    submitter: Submitter,
    written: watch::Sender<Vec<Instant>>,
    closing: watch::Receiver<bool>,
) -> Result<(), RpcError> {
    let note = async || {
        written.send_modify(|writes| writes.push(Instant::now()));
        sleep(BETWEEN_WRITES).await;
    };
    while !*closing.borrow() {
        let request = submitter.new_request(DrillJob { hold: true, ..DrillJob::default() }, 0);
        let id = submitter.send(&request).await?;
        note().await;
        // A refusal means that the job is gone, which the checker will report.
        let _ = submitter.cancel(&request, id).await;
        note().await;
    }
    Ok(())
}

/// Runs one random job after another. Now and then it abandons a submission and retries, cancels a job, or
/// sends an old request again.
async fn user(submitter: Submitter, mut rng: Rng, closing: watch::Receiver<bool>) -> Result<(), RpcError> {
    let mut past = Vec::<SubmitRequest>::new();
    while !*closing.borrow() {
        let request = submitter.new_request(random_job(&mut rng), rng.u32(0..6));
        if rng.u8(..4) == 0 {
            submitter.send_and_abandon(&request, Duration::from_millis(rng.u64(..4))).await;
        }
        let id = submitter.send(&request).await?;
        if rng.u8(..6) == 0 {
            sleep(Duration::from_millis(rng.u64(..300))).await;
            submitter.cancel(&request, id).await?;
        }
        submitter.await_job(id, State::Finished).await?;
        past.push(request);
        // An old request must get its old job id, although the cluster may have a new leader or have
        // restarted since.
        if rng.u8(..3) == 0 {
            submitter.send(&past[rng.usize(..past.len())]).await?;
        }
    }
    Ok(())
}

/// A random job. Any such job fits in the cluster beside the canary.
fn random_job(rng: &mut Rng) -> DrillJob {
    let nodes = rng.u32(1..=4);
    let tasks_per_node = if rng.u8(..4) == 0 { 2 } else { 1 };
    let flags = Flags {
        nodes: Some(nodes),
        tasks: Some(nodes * tasks_per_node),
        cores: rng.u32(1..=3 / tasks_per_node),
        gpus: u32::from(rng.u8(..3) == 0),
        ssd: [0, 10, 25, 45][rng.usize(..4)] * GIB,
        exclusive: rng.u8(..6) == 0,
        same_rack: rng.u8(..4) == 0 && nodes <= 2,
        ..Flags::default()
    };
    DrillJob { flags, exit_code: [0, 0, 0, 3][rng.usize(..4)], requeue: rng.u8(..3) == 0, hold: false }
}
