//! The drill for a cluster in production: it asks the leader to step down while two canary jobs run. It
//! touches no job other than its own.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_net::api::cluster::{StepDown, WhoLeads};
use berth_net::api::jobs::{DryRun, ShowJob, Submission};
use berth_net::api::servers::Audit;
use berth_net::api::steps::{ReadOutput, Stream};
use berth_net::api::view::ServerRole;
use berth_net::{Client, ServerId};
use berth_sched::job::{Attempt, JobId, Signal, SignalTarget, State};
use berth_sched::ledger::JobAction;
use berth_sched::text::hostlist;

use super::submitter::{SubmitRequest, Submitter, UNTIL_DISMISSED};
use super::timeline::Timeline;
use super::workload::Workload;
use super::{Listener, Report, until_true, within};
use crate::checker;
use crate::checker::{DrillJob, History, Journal, LedgerJob};

/// The exit codes of the canary jobs. There is one canary for each code.
const EXIT_CODES: [i32; 2] = [0, 42];
/// The canaries' time limit, which ends them even if the drill is killed.
const TIME_LIMIT: Duration = Duration::from_secs(300);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

/// A drill that is ready to run on an existing cluster.
pub struct LiveDrill {
    submitter: Submitter,
    /// The server that was the leader when the drill was planned.
    pub leader: ServerId,
}

impl LiveDrill {
    const NAME: &str = "live";
    const SUMMARY: &str = "hand over the lead of an existing cluster, under canary jobs";

    /// Checks that the cluster is fit for a drill, and changes nothing. It fails unless there is a leader and
    /// a follower, and every server is reachable.
    pub async fn plan(client: Client, queue: Option<String>) -> Result<Self> {
        let status = client.status().await?;
        let leader = status.leader.context("the cluster has no leader; see `berth status`")?;
        if let Some(server) = status.servers.iter().find(|server| server.role == ServerRole::Unreachable) {
            bail!("server {} is unreachable; bring it back before a drill", server.id);
        }
        let has_follower = status.servers.iter().any(|server| server.role == ServerRole::Follower);
        ensure!(has_follower, "the cluster has no follower to hand over to");
        let name = "drill-canary".into();
        let cwd = "/".into();
        let urgency = Some(0);
        let template =
            Submission { name, cwd, queue, urgency, limit: Some(TIME_LIMIT), ..Submission::default() };
        Ok(Self { submitter: Submitter::new(client, template, None), leader })
    }

    /// Runs the drill, until its end or until `stop` completes. However the drill ends, it cancels any of its
    /// jobs that are left.
    ///
    /// If the canaries cannot start, it returns an error without having moved the leadership.
    pub async fn run(self, listener: Listener, stop: impl Future<Output = ()>) -> Result<Report> {
        let timeline = Timeline::new(Report::new(Self::NAME, Self::SUMMARY, "the hand-over", None), listener);
        let result = tokio::select! {
            result = self.drill(&timeline) => result,
            () = stop => Err(anyhow!("interrupted")),
        };
        if !matches!(result, Ok(Ok(()))) {
            let _ = tokio::time::timeout(CALL_TIMEOUT, self.submitter.cancel_all()).await;
        }
        Ok(timeline.close(result?))
    }

    /// An outer error means that the drill could not begin. An inner error means that it began, and failed.
    async fn drill(&self, timeline: &Timeline) -> Result<Result<()>> {
        let mut canaries = Vec::new();
        for exit_code in EXIT_CODES {
            let request =
                self.submitter.new_request(DrillJob { exit_code, ..DrillJob::default() }, UNTIL_DISMISSED);
            let id = self
                .start(&request, timeline)
                .await
                .context("a canary cannot start, so nothing was drilled")?;
            canaries.push((request, id));
        }
        let drill = async {
            let mut workload = Workload::start(&self.submitter);
            timeline.measure(&workload, self.step_down(timeline)).await?;
            workload.finish().await?;
            self.run_checker(&canaries, timeline).await
        };
        Ok(drill.await)
    }

    /// Submits a canary, if a dry run shows that it would start at once without preempting a job, and waits
    /// for its first line of output.
    async fn start(&self, request: &SubmitRequest, timeline: &Timeline) -> Result<JobId> {
        let dry_run = DryRun { user: request.call.user, job: request.call.job.clone() };
        let trial = self.submitter.client.call(&dry_run).await?;
        ensure!(trial.victims.is_empty(), "it would preempt another job; name another --queue, or try later");
        ensure!(
            trial.reason.is_none(),
            "{}; name another --queue, or try later",
            trial.reason.unwrap_or_default()
        );
        let id = within("it is accepted", self.submitter.send(request)).await?;
        let job = within("it starts", self.submitter.await_job(id, State::Running)).await?;
        until_true("it writes its first line", async || {
            let job = self.submitter.await_job(id, State::Running).await?;
            ensure!(job.state == State::Running, "job {id} ended early; see `berth show {id}`");
            Ok(self.output(id).await?.contains('\n'))
        })
        .await?;
        timeline.note(format!("canary job {id} runs on {}", hostlist::compress(&job.nodes)));
        Ok(id)
    }

    async fn step_down(&self, timeline: &Timeline) -> Result<()> {
        let client = &self.submitter.client;
        let old = client.call(&WhoLeads).await?;
        timeline.fault(format!("asked server {old}, the leader, to step down"));
        let new = client.call(&StepDown::From(old)).await?;
        ensure!(new != old, "server {old} still leads");
        timeline.seen(format!("server {new} leads"));
        Ok(())
    }

    /// A job's output so far. It is fetched from the job's agent, because this host may have no file system
    /// in common with the cluster.
    async fn output(&self, id: JobId) -> Result<String> {
        let detail = self.submitter.client.call(&ShowJob { id: id.into(), awaiting: None }).await?;
        let address =
            detail.agents.into_iter().flatten().next().with_context(|| format!("job {id}'s node is down"))?;
        let agent = self.submitter.client.dialer().agent(&address);
        let mut bytes = Vec::new();
        let attempt = Attempt { job: id, number: detail.job.attempt };
        loop {
            let read = ReadOutput { attempt, stream: Stream::Out, offset: bytes.len() as u64 };
            let reply = agent.call(&read, CALL_TIMEOUT).await;
            let piece = reply.with_context(|| format!("cannot read job {id}'s output"))?;
            if piece.is_empty() {
                return Ok(String::from_utf8_lossy(&bytes).into_owned());
            }
            bytes.extend(piece);
        }
    }

    /// Ends the canaries with SIGUSR1, gathers their output and the ledger's view, and runs the checker.
    async fn run_checker(&self, canaries: &[(SubmitRequest, JobId)], timeline: &Timeline) -> Result<()> {
        let submitter = &self.submitter;
        let mut journal = Journal::default();
        for &(ref request, id) in canaries {
            within(&format!("job {id} has finished"), async {
                submitter.send(request).await?;
                submitter.control(id, JobAction::Signal(Signal::Usr1, SignalTarget::Busy)).await?;
                submitter.await_job(id, State::Finished).await
            })
            .await?;
            for line in self.output(id).await?.lines() {
                journal.add(line);
            }
            timeline.seen(format!("canary job {id} ran through it, and ended when told to"));
        }
        let mut history = History { requests: submitter.requests(), journal, ..History::default() };
        for &id in history.requests.iter().flat_map(|request| &request.answers) {
            // A job that cannot be shown is left out of `ledger`, so the checker reports it as lost.
            if let Ok(detail) = submitter.client.call(&ShowJob { id: id.into(), awaiting: None }).await {
                let (id, record) = LedgerJob::of(detail.job);
                history.ledger.insert(id, record);
            }
        }
        let audit = within("the cluster is audited", submitter.client.call_without_timeout(&Audit)).await?;
        timeline.note(format!("checked {}; {}", history.summary(), checker::audited(&audit)));
        timeline.add_checks(history.checks());
        timeline.add_checks([checker::audit(&audit, false)]);
        Ok(())
    }
}
