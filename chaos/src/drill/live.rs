//! The drill for a cluster in service: a planned step-down under canary jobs. It touches no other job.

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

use super::submitter::{SubmittedJob, Submitter, UNTIL_TOLD};
use super::timeline::Timeline;
use super::workload::Workload;
use super::{Listener, Report, until_true, within};
use crate::checker;
use crate::checker::{History, Journal, Order, Record};

/// One canary for each.
const EXIT_CODES: [i32; 2] = [0, 42];
/// A canary ends by then, even if the drill is killed.
const LIMIT: Duration = Duration::from_secs(300);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Live {
    submitter: Submitter,
    pub leader: ServerId,
}

impl Live {
    const NAME: &str = "live";
    const SUMMARY: &str = "hand over the lead of an existing cluster, under canary jobs";

    /// Looks at the cluster and changes nothing. One that is short of a server is refused.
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
        let template = Submission { name, cwd, queue, urgency, limit: Some(LIMIT), ..Submission::default() };
        Ok(Self { submitter: Submitter::new(client, template, None), leader })
    }

    /// Fails, with the lead where it was, if the canaries cannot start. However it ends, it cancels what is left of them.
    pub async fn run(self, listener: Listener, stop: impl Future<Output = ()>) -> Result<Report> {
        let timeline = Timeline::new(Report::new(Self::NAME, Self::SUMMARY, "the hand-over", None), listener);
        let played = tokio::select! {
            played = self.play(&timeline) => played,
            () = stop => Err(anyhow!("interrupted")),
        };
        if !matches!(played, Ok(Ok(()))) {
            let _ = tokio::time::timeout(CALL_TIMEOUT, self.submitter.cancel_all()).await;
        }
        Ok(timeline.close(played?))
    }

    async fn play(&self, timeline: &Timeline) -> Result<Result<()>> {
        let mut canaries = Vec::new();
        for exit_code in EXIT_CODES {
            let ticket = self.submitter.ticket(Order { exit_code, ..Order::default() }, UNTIL_TOLD);
            let id = self
                .start(&ticket, timeline)
                .await
                .context("a canary cannot start, so nothing was drilled")?;
            canaries.push((ticket, id));
        }
        Ok(async {
            let mut workload = Workload::start(&self.submitter);
            timeline.measure(&workload, self.step_down(timeline)).await?;
            workload.finish().await?;
            self.judge(&canaries, timeline).await
        }
        .await)
    }

    async fn start(&self, ticket: &SubmittedJob, timeline: &Timeline) -> Result<JobId> {
        let trial = self
            .submitter
            .client
            .call(&DryRun { user: ticket.call.user, job: ticket.call.job.clone() })
            .await?;
        ensure!(trial.victims.is_empty(), "it would preempt another job; name another --queue, or try later");
        ensure!(
            trial.reason.is_none(),
            "{}; name another --queue, or try later",
            trial.reason.unwrap_or_default()
        );
        let id = within("it is accepted", self.submitter.send(ticket)).await?;
        let job = within("it starts", self.submitter.job(id, State::Running)).await?;
        until_true("it writes its first line", async || {
            let job = self.submitter.job(id, State::Running).await?;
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

    /// What a job has written, fetched from its node, because the cluster may share no files with this machine.
    async fn output(&self, id: JobId) -> Result<String> {
        let detail = self.submitter.client.call(&ShowJob { id: id.into(), awaiting: None }).await?;
        let address =
            detail.agents.into_iter().flatten().next().with_context(|| format!("job {id}'s node is down"))?;
        let agent = self.submitter.client.dialer().agent(&address);
        let mut bytes = Vec::new();
        let attempt = Attempt { job: id, number: detail.job.attempt };
        loop {
            let read = ReadOutput { attempt, stream: Stream::Out, offset: bytes.len() as u64 };
            match agent
                .call(&read, CALL_TIMEOUT)
                .await
                .with_context(|| format!("cannot read job {id}'s output"))?
            {
                piece if piece.is_empty() => return Ok(String::from_utf8_lossy(&bytes).into_owned()),
                piece => bytes.extend(piece),
            }
        }
    }

    async fn judge(&self, canaries: &[(SubmittedJob, JobId)], timeline: &Timeline) -> Result<()> {
        let submitter = &self.submitter;
        let mut journal = Journal::default();
        for &(ref ticket, id) in canaries {
            within(&format!("job {id} has finished"), async {
                submitter.send(ticket).await?;
                submitter.control(id, JobAction::Signal(Signal::Usr1, SignalTarget::Busy)).await?;
                submitter.job(id, State::Finished).await
            })
            .await?;
            for line in self.output(id).await?.lines() {
                journal.add(line);
            }
            timeline.seen(format!("canary job {id} ran through it, and ended when told to"));
        }
        let mut history = History { requests: submitter.requests(), journal, ..History::default() };
        for &id in history.requests.iter().flat_map(|request| &request.answers) {
            // A job that cannot be shown counts as lost.
            let job = submitter.client.call(&ShowJob { id: id.into(), awaiting: None }).await;
            history.ledger.extend(job.map(|detail| Record::of(detail.job)));
        }
        let audit = within("the cluster is audited", submitter.client.call_patiently(&Audit)).await?;
        timeline.note(format!("checked {}; {}", history.size(), checker::audited(&audit)));
        timeline.judge(history.checks());
        timeline.judge([checker::audit(&audit, false)]);
        Ok(())
    }
}
