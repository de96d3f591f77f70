//! The measure `orders`: how soon agents get new orders after the leader has died.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_chaos::Daemon;
use berth_net::api::control::Action;
use berth_net::api::measurements::ShowMeasurements;
use berth_net::api::resources::ListNodes;
use berth_sched::ledger::{JobAction, Selection};
use tokio::time::sleep;

use super::figures::{Figures, Percentiles};
use super::measures::{Benchmark, COST_TIMEOUT, POLL, STALL};
use super::{Measure, workload};
use crate::cli::common::client::control;

/// In a cluster of up to this many nodes, heartbeats are so frequent that agents have no standby.
const NODES_WITHOUT_STANDBY: u64 = 500;

impl Benchmark<'_> {
    /// Runs one job on each of `--running` nodes, kills the leader, and cancels the jobs. The takeover lasts
    /// until the cancel is committed. A job has finished only when its agent has had the order to stop, and
    /// has reported.
    pub(super) async fn orders(&self) -> Result<Figures> {
        let cluster = self.local.context("no local cluster")?;
        let nodes = self.client.call(&ListNodes).await?.len() as u64;
        let jobs = u64::from(self.sizes.running);
        let call = workload::job(workload::whole_nodes(1), &["sleep", "86400"], None);
        let mut takeovers = Vec::new();
        let mut times = Vec::new();
        let before = self.read().await?;
        for _ in 0..self.sizes.rounds {
            self.fill(std::slice::from_ref(&call), jobs).await?;
            self.await_allocated(jobs).await?;
            self.await_standbys(nodes).await?;
            let leader = Daemon::Server(self.await_settled_servers().await?);
            let began = Instant::now();
            cluster.kill(&leader)?;
            control(&self.client, Action::Jobs(Selection::All, JobAction::Cancel)).await?;
            takeovers.push(began.elapsed());
            self.await_active(jobs / 100).await?;
            times.push(began.elapsed());
            self.await_active(0).await?;
            cluster.spawn(&leader)?;
        }
        self.await_settled_servers().await?;
        Ok(Figures {
            latency_ms: Percentiles::of(times),
            takeover_ms: Percentiles::of(takeovers),
            server_cpu_us_per_job: None,
            ..self.figures(Measure::Orders, jobs, before).await?
        })
    }

    /// Waits until at most this many jobs have not finished.
    async fn await_active(&self, most: u64) -> Result<()> {
        let began = Instant::now();
        while let left = self.count_jobs().await?.active
            && left > most
        {
            ensure!(began.elapsed() < STALL, "{left} canceled jobs have not finished");
            sleep(POLL).await;
        }
        Ok(())
    }

    /// Waits until every agent has a standby, as it has within a few minutes of a server's restart.
    pub(super) async fn await_standbys(&self, nodes: u64) -> Result<()> {
        if nodes <= NODES_WITHOUT_STANDBY || self.client.status().await?.servers.len() < 2 {
            return Ok(());
        }
        self.start_progress("connecting to standbys", nodes);
        let mut most = 0;
        let mut since = Instant::now();
        loop {
            let mut standbys = 0;
            for server in self.client.status().await?.servers {
                let peer = self.client.dialer().server(&server.address);
                let measured = peer.call(&ShowMeasurements(()), COST_TIMEOUT).await;
                standbys += measured.map_or(0, |measured| measured.standbys);
            }
            if standbys >= nodes - nodes / 1000 {
                return Ok(());
            }
            if standbys > most {
                most = standbys;
                since = Instant::now();
            }
            ensure!(since.elapsed() < 3 * STALL, "only {standbys} of {nodes} agents have a standby");
            self.bar.set_position(standbys);
            sleep(Duration::from_millis(500)).await;
        }
    }
}
