//! The jobs that a drill submits to see the effects of a fault: a long canary job that runs through the
//! fault, and short jobs that show that scheduling still works.

use std::fs;

use anyhow::{Result, anyhow};
use berth_net::api::view::{Job, Node};
use berth_sched::job::{JobId, State};
use berth_sched::request::Flags;
use berth_sched::text::hostlist;
use berth_sched::text::units::GIB;

use super::cluster::DrillCluster;
use super::submitter::{SubmitRequest, UNTIL_DISMISSED};
use super::{until, until_true, within};
use crate::checker::DrillJob;

/// The canary's exit code. It is an unusual one, so that it cannot be reported by accident.
const EXIT_CODE: i32 = 42;

/// A job on two nodes in different racks, with an SSD share in each rack. It runs until it is dismissed.
pub(super) struct CanaryJob {
    pub(super) request: SubmitRequest,
    pub(super) id: JobId,
    pub(super) nodes: [Node; 2],
}

impl DrillCluster<'_> {
    /// Creates a request with the highest urgency, so that its job goes ahead of the workload's jobs.
    pub(super) fn urgent_request(&self, drill_job: DrillJob, ticks: u32) -> SubmitRequest {
        let mut request = self.submitter.new_request(drill_job, ticks);
        request.call.job.urgency = Some(31);
        request
    }

    /// Shows that the cluster can schedule, by running a new job with an SSD share from start to finish. With
    /// `None`, the job may run on any node.
    pub(super) async fn run_job(&self, on: Option<&Node>) -> Result<()> {
        let flags = with_ssd(on.as_slice())?;
        let request = self.urgent_request(DrillJob { flags, requeue: true, ..DrillJob::default() }, 0);
        let job = within("a new job has run", self.submitter.run_to_end(&request)).await?;
        self.timeline.seen(format!("a new job, {}, has run on {}", job.id, hostlist::compress(&job.nodes)));
        Ok(())
    }

    /// Submits a canary job, and waits until its tasks are running on both nodes.
    pub(super) async fn start_canary(&self) -> Result<CanaryJob> {
        let first = self.rng().usize(..self.nodes.len());
        let nodes =
            [first, first + self.nodes.len() / 2].map(|index| self.nodes[index % self.nodes.len()].clone());
        let drill_job =
            DrillJob { flags: with_ssd(&nodes.each_ref())?, exit_code: EXIT_CODE, ..DrillJob::default() };
        let start = async || {
            let request = self.urgent_request(drill_job.clone(), UNTIL_DISMISSED);
            let id = self.submitter.send(&request).await?;
            // Gives true once both tasks have written to the journal, and false if the job has already ended.
            let has_begun = async || {
                if self.submitter.await_job(id, State::Running).await?.state != State::Running {
                    return Ok(Some(false));
                }
                let have_all_written = self.journal()?.of(id).count() == nodes.len();
                Ok(if have_all_written { Some(true) } else { None })
            };
            let is_running = until("its tasks start", has_begun).await?;
            Ok(if is_running { Some((request, id)) } else { None })
        };
        // Try again if the job ends early. With a short `nodes.grace` on a busy host, a node can be lost
        // before any fault.
        let (request, id) = until("a long job runs", start).await?;
        let [one, other] = nodes.each_ref().map(|node| &node.name);
        self.timeline.note(format!("job {id} runs on {one} and {other}, with SSD in two racks"));
        Ok(CanaryJob { request, id, nodes })
    }

    /// Waits until the canary is in `state` or a later state, and returns the job.
    pub(super) async fn await_canary(&self, canary: &CanaryJob, state: State) -> Result<Job> {
        within(&format!("job {} is {state}", canary.id), self.submitter.await_job(canary.id, state)).await
    }

    /// Waits until the canary's task on `node` writes another line to the journal, which shows that it is
    /// alive.
    pub(super) async fn await_sign_of_life(&self, canary: &CanaryJob, node: &Node) -> Result<()> {
        let before = self.journal()?.len();
        until_true(&format!("job {} shows life on {}", canary.id, node.name), async || {
            Ok(self.journal()?.of(canary.id).any(|task| task.node == node.name && task.last_line > before))
        })
        .await
    }

    /// Tells the canary's tasks to end, by creating a file that they watch for. This works without any server
    /// or agent.
    pub(super) fn dismiss(&self, canary: &CanaryJob) -> Result<()> {
        Ok(fs::write(self.work.join(format!("go-{}", canary.id)), "")?)
    }
}

/// Asks for one core and a small SSD share on each of these nodes, or on any one node if the list is empty.
fn with_ssd(nodes: &[&Node]) -> Result<Flags> {
    let mut flags = Flags { nodes: Some(nodes.len().max(1) as u32), ssd: 5 * GIB, ..Flags::default() };
    if !nodes.is_empty() {
        let names: Vec<_> = nodes.iter().map(|node| &node.name).collect();
        flags.requires =
            format!("host:{}", hostlist::compress(&names)).parse().map_err(|why| anyhow!("{why}"))?;
    }
    Ok(flags)
}
