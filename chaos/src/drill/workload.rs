//! The clients that keep a cluster busy through a drill. Each waits for its answers, so a slow machine gets less work.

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

use super::submitter::{SubmittedJob, Submitter};
use super::within;
use crate::checker::Order;

/// Enough that some always wait for others' resources.
const USERS: usize = 5;
const BETWEEN_WRITES: Duration = Duration::from_millis(20);

pub(super) struct Workload {
    clients: JoinSet<Result<(), RpcError>>,
    closing: watch::Sender<bool>,
    /// When each of the probe's writes was acknowledged.
    writes: watch::Receiver<Vec<Instant>>,
}

impl Workload {
    /// Starts the probe, which measures service: it submits a held job, cancels it, and so on.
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

    /// Returns when the probe's next write was acknowledged.
    pub(super) async fn next_write(&self) -> Result<Instant> {
        let mut writes = self.writes.clone();
        let now = Instant::now();
        let written = writes.wait_for(|writes| writes.last().is_some_and(|&last| last > now));
        within("the cluster takes a write", written).await.map(|writes| writes[writes.len() - 1])
    }

    pub(super) fn writes(&self) -> watch::Ref<'_, Vec<Instant>> {
        self.writes.borrow()
    }

    /// Lets each client finish with the job that it has.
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
        let ticket = submitter.ticket(Order { hold: true, ..Order::default() }, 0);
        let id = submitter.send(&ticket).await?;
        note().await;
        // A refusal means that the job is gone, which the checker will report.
        let _ = submitter.cancel(&ticket, id).await;
        note().await;
    }
    Ok(())
}

async fn user(submitter: Submitter, mut rng: Rng, closing: watch::Receiver<bool>) -> Result<(), RpcError> {
    let mut past = Vec::<SubmittedJob>::new();
    while !*closing.borrow() {
        let ticket = submitter.ticket(order(&mut rng), rng.u32(0..6));
        if rng.u8(..4) == 0 {
            submitter.send_and_leave(&ticket, Duration::from_millis(rng.u64(..4))).await;
        }
        let id = submitter.send(&ticket).await?;
        if rng.u8(..6) == 0 {
            sleep(Duration::from_millis(rng.u64(..300))).await;
            submitter.cancel(&ticket, id).await?;
        }
        submitter.job(id, State::Finished).await?;
        past.push(ticket);
        // By now the cluster may have another leader, or have restarted.
        if rng.u8(..3) == 0 {
            submitter.send(&past[rng.usize(..past.len())]).await?;
        }
    }
    Ok(())
}

/// Any of these fits beside a drill's own long job.
fn order(rng: &mut Rng) -> Order {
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
    Order { flags, exit_code: [0, 0, 0, 3][rng.usize(..4)], requeue: rng.u8(..3) == 0, hold: false }
}
