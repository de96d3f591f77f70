//! The measures of how promptly a cluster answers while it has something large to do. They need a cluster to
//! themselves.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use berth_net::api::control::Action;
use berth_net::api::jobs::Submit;
use berth_net::api::resources::{ListNodes, ListResources};
use berth_sched::ledger::{JobAction, Selection};
use berth_sched::request::Flags;
use tokio::time::sleep;

use super::figures::{Figures, Percentiles};
use super::measures::{Benchmark, POLL, STALL, per_second};
use super::{Measure, workload};
use crate::cli::common::client::control;

impl Benchmark<'_> {
    /// Pins a job to each node, cancels them all, and meanwhile runs one short job after another.
    pub(super) async fn pinned(&self) -> Result<Figures> {
        let mut calls = Vec::new();
        for node in self.client.call(&ListNodes).await? {
            let requires = format!("host:{}", node.name).parse().map_err(anyhow::Error::msg)?;
            calls.push(workload::job(Flags { requires, ..Flags::default() }, &["sleep", "86400"], None));
        }
        let before = self.read().await?;
        let count = calls.len() as u64;
        let submit_rate = Some(self.fill(&calls, count).await?);
        self.await_allocated(count).await?;
        self.start_progress("canceling", count);
        let began = Instant::now();
        let mut times = Vec::new();
        control(&self.client, Action::Jobs(Selection::All, JobAction::Cancel)).await?;
        loop {
            let submitted = Instant::now();
            self.complete(self.submit(&self.trivial_job()).await?).await?;
            times.push(submitted.elapsed());
            match self.count_jobs().await?.active {
                0 => break,
                left => ensure!(began.elapsed() < STALL, "{left} canceled jobs have not finished"),
            }
        }
        let rate = Some(per_second(count, began));
        let latency_ms = Percentiles::of(times);
        Ok(Figures { rate, submit_rate, latency_ms, ..self.figures(Measure::Pinned, count, before).await? })
    }

    /// Queues many wide jobs under the policy `conservative`, which plans a start for each. Meanwhile it
    /// times a submission and a listing of resources, over and over.
    pub(super) async fn planning(&self) -> Result<Figures> {
        let nodes = self.client.call(&ListNodes).await?.len() as u32;
        let wide = |(weight, minutes): (u32, u64)| {
            let mut call =
                workload::job(workload::whole_nodes(nodes.div_ceil(weight)), &["sleep", "86400"], None);
            call.job.limit = Some(Duration::from_secs(60 * minutes));
            call
        };
        let calls: Vec<Submit> =
            (2..9).cycle().zip((0..100).map(|turn| 10 + turn * 37 % 200)).map(wide).collect();
        let before = self.read().await?;
        let mut times = Vec::new();
        control(&self.client, Action::Configure(vec![("queue.policy".into(), "conservative".into())]))
            .await?;
        self.fill(&calls, self.sizes.pending).await?;
        self.start_progress("seconds", self.sizes.duration.as_secs());
        let began = Instant::now();
        while times.is_empty() || began.elapsed() < self.sizes.duration {
            let asked = Instant::now();
            tokio::try_join!(self.submit(&calls[0]), async { Ok(self.client.call(&ListResources).await?) })?;
            times.push(asked.elapsed());
            self.bar.set_position(began.elapsed().as_secs());
            sleep(10 * POLL).await;
        }
        let figures = self.figures(Measure::Planning, self.sizes.pending, before).await?;
        Ok(Figures { latency_ms: Percentiles::of(times), ..figures })
    }
}
