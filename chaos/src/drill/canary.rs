//! The jobs that a drill runs itself, to see what a fault does to them.

use std::fs;

use anyhow::{Result, anyhow};
use berth_net::api::view::{Job, Node};
use berth_sched::job::{JobId, State};
use berth_sched::request::Flags;
use berth_sched::text::hostlist;
use berth_sched::text::units::GIB;

use super::cluster::DrillCluster;
use super::submitter::{SubmittedJob, UNTIL_TOLD};
use super::{until, until_true, within};
use crate::checker::Order;

/// Unusual, so that it cannot arrive by accident.
const EXIT_CODE: i32 = 42;

/// A job with SSD on two racks, which runs until it is dismissed.
pub(super) struct CanaryJob {
    pub(super) ticket: SubmittedJob,
    pub(super) id: JobId,
    pub(super) nodes: [Node; 2],
}

impl DrillCluster<'_> {
    /// A job that goes ahead of the workload's.
    pub(super) fn urgent(&self, order: Order, beats: u32) -> SubmittedJob {
        let mut ticket = self.submitter.ticket(order, beats);
        ticket.call.job.urgency = Some(31);
        ticket
    }

    /// Shows that the cluster schedules: it runs a new job, with SSD, from start to finish.
    pub(super) async fn run_job(&self, on: Option<&Node>) -> Result<()> {
        let flags = with_ssd(on.as_slice())?;
        let ticket = self.urgent(Order { flags, requeue: true, ..Order::default() }, 0);
        let job = within("a new job has run", self.submitter.see_through(&ticket)).await?;
        self.timeline.seen(format!("a new job, {}, has run on {}", job.id, hostlist::compress(&job.nodes)));
        Ok(())
    }

    pub(super) async fn start_witness(&self) -> Result<CanaryJob> {
        let first = self.rng().usize(..self.nodes.len());
        let nodes =
            [first, first + self.nodes.len() / 2].map(|index| self.nodes[index % self.nodes.len()].clone());
        let order = Order { flags: with_ssd(&nodes.each_ref())?, exit_code: EXIT_CODE, ..Order::default() };
        let start = async || {
            let ticket = self.urgent(order.clone(), UNTIL_TOLD);
            let id = self.submitter.send(&ticket).await?;
            let has_begun = async || {
                let is_running = self.submitter.job(id, State::Running).await?.state == State::Running;
                Ok((!is_running || self.journal()?.of(id).count() == nodes.len()).then_some(is_running))
            };
            Ok(until("its tasks start", has_begun).await?.then_some((ticket, id)))
        };
        // Under a short grace, a starved node may be lost before the fault.
        let (ticket, id) = until("a long job runs", start).await?;
        let [one, other] = nodes.each_ref().map(|node| &node.name);
        self.timeline.note(format!("job {id} runs on {one} and {other}, with SSD in two racks"));
        Ok(CanaryJob { ticket, id, nodes })
    }

    pub(super) async fn job(&self, canary: &CanaryJob, state: State) -> Result<Job> {
        within(&format!("job {} is {state}", canary.id), self.submitter.job(canary.id, state)).await
    }

    /// Waits for a new sign of life from its task on a node.
    pub(super) async fn hear_from(&self, canary: &CanaryJob, node: &Node) -> Result<()> {
        let before = self.journal()?.len();
        until_true(&format!("job {} shows life on {}", canary.id, node.name), async || {
            Ok(self.journal()?.of(canary.id).any(|run| run.node == node.name && run.last > before))
        })
        .await
    }

    /// Tells its tasks to end. This needs no server or agent.
    pub(super) fn dismiss(&self, canary: &CanaryJob) -> Result<()> {
        Ok(fs::write(self.work.join(format!("go-{}", canary.id)), "")?)
    }
}

/// A core and a little SSD on each of these nodes, or on any one.
fn with_ssd(nodes: &[&Node]) -> Result<Flags> {
    let mut flags = Flags { nodes: Some(nodes.len().max(1) as u32), ssd: 5 * GIB, ..Flags::default() };
    if !nodes.is_empty() {
        let names: Vec<_> = nodes.iter().map(|node| &node.name).collect();
        flags.requires =
            format!("host:{}", hostlist::compress(&names)).parse().map_err(|why| anyhow!("{why}"))?;
    }
    Ok(flags)
}
