//! Job steps: tasks that run in a job's allocation, with their input and output piped to this process.
//!
//! The leader is asked only where the job's agents are. The step itself runs through calls to those agents,
//! so it carries on while there is no leader. `options.rs` makes a step from the command line.

mod options;

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berth_agent::supervisor::inherited_from_this_process;
use berth_net::api::jobs::ShowJob;
use berth_net::api::steps::{StepCall, StepReply, StepRequest, StepSpec};
use berth_net::api::view::JobDetail;
use berth_net::{Client, Peer};
use berth_sched::job::{Attempt, Environment, JobId, Signal, State};
use futures_util::future::{join_all, try_join_all};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, watch};
use uuid::Uuid;

use crate::cli::common::input;
use crate::cli::common::input::{Input, RawMode};
use crate::cli::common::sink::{OpenSink, Sink};
use crate::daemon::StopSignals;

const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
/// The pause before a failed call to an agent is retried. It doubles each time, up to `MAX_PAUSE`.
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const MAX_PAUSE: Duration = Duration::from_secs(1);

/// A step that is ready to run.
pub(crate) struct Step {
    pub(crate) command: Vec<String>,
    pub(crate) environment: Environment,
    pub(crate) cwd: String,
    /// How many of the job's nodes to use. `None` means all of them.
    pub(crate) nodes: Option<u32>,
    /// `None` means as many tasks as the job asked for on those nodes.
    pub(crate) tasks: Option<u32>,
    /// Cores for each task. This and `gpus` are only checked against the job's size, because the steps of a
    /// job share all of its resources.
    pub(crate) cores: u32,
    pub(crate) gpus: u32,
    pub(crate) sink: Sink,
    /// Whether the first task gets a terminal.
    pub(crate) has_terminal: bool,
}

/// The job that this process runs in, if there is one.
pub(crate) fn enclosing_job() -> Option<JobId> {
    std::env::var("BERTH_JOB_ID").ok()?.parse().ok()
}

/// The error of a step whose job has stopped running. The string is empty, or is `: ` and the job's reason.
#[derive(Debug, thiserror::Error)]
#[error("job {0} has ended{1}")]
struct JobEnded(JobId, String);

/// The tasks of a step that run on one node, and the connection to that node's agent.
struct NodeTasks<'a> {
    client: &'a Client,
    attempt: Attempt,
    step: Uuid,
    /// The node's index among the job's nodes.
    node: usize,
    ranks: Range<u32>,
    /// `None` while the node is down.
    agent: Mutex<Option<Peer>>,
}

impl Step {
    /// Runs the step's tasks, and returns the highest of their exit codes. The first stop signal is passed on
    /// to the tasks, and a second kills them.
    pub(crate) async fn run(self, client: &Client, job: JobId, signals: &mut StopSignals) -> Result<i32> {
        let show = ShowJob { id: job.into(), awaiting: None };
        let detail = signals.unless_stopped(client.call_without_timeout(&show)).await??;
        // A script on a node that was cut off may outlive its attempt, and must not start steps in the next
        // one.
        if enclosing_job() == Some(job)
            && let Ok(enclosing_attempt) = std::env::var("BERTH_ATTEMPT")
        {
            ensure!(
                enclosing_attempt == detail.job.attempt.to_string(),
                "job {job} has been requeued, and this is part of an earlier attempt"
            );
        }
        ensure!(
            detail.job.state == State::Running,
            "job {job} is {}, so no step can run in it",
            detail.job.state
        );
        let attempt = Attempt { job, number: detail.job.attempt };
        let step = Uuid::new_v4();
        let mut tasks = 0;
        let mut parts = Vec::new();
        for (node, count) in self.lay_out(&detail)?.into_iter().enumerate() {
            if count == 0 {
                continue;
            }
            let ranks = tasks..tasks + count;
            tasks += count;
            let agent = detail.agents[node].as_deref().map(|address| client.dialer().agent(address));
            parts.push(NodeTasks { client, attempt, step, node, ranks, agent: Mutex::new(agent) });
        }
        let Self { command, environment, cwd, sink, has_terminal, .. } = self;
        let _raw = has_terminal.then(RawMode::enter);
        let sink = Mutex::new(sink.open(&detail.job, tasks, has_terminal)?);
        let begin = |Range { start, end }: Range<u32>| {
            let command = command.clone();
            let environment = environment.clone();
            let cwd = cwd.clone();
            StepRequest::Begin(StepSpec {
                command,
                environment,
                cwd,
                first_rank: start,
                count: end - start,
                tasks,
                terminal: has_terminal.then(input::window),
                inherited: inherited_from_this_process(),
            })
        };
        let has_part_ended = watch::Sender::new(false);
        let pass_output = async |part: &NodeTasks<'_>| {
            let code = part.pass_output(&sink).await?;
            has_part_ended.send_replace(true);
            anyhow::Ok(code)
        };
        // When one node's tasks have all ended, every agent is told, or ranks that wait at a barrier would
        // wait for ever. An agent of the first release refuses this request, so failures are ignored.
        let report_first_end = async {
            let _ = has_part_ended.subscribe().wait_for(|&has_ended| has_ended).await;
            if parts.len() > 1 {
                join_all(parts.iter().map(|part| part.send(StepRequest::NodeEnded(())))).await;
            }
        };
        let running = async {
            try_join_all(parts.iter().map(|part| part.send(begin(part.ranks.clone())))).await?;
            let input = async {
                let first = &parts[0];
                let mut input = Input::default();
                let resizes = async { if has_terminal { first.pass_resizes().await } else { Ok(()) } };
                let _ = tokio::join!(first.pass_input(&mut input), resizes, report_first_end);
                std::future::pending().await
            };
            tokio::select! {
                codes = try_join_all(parts.iter().map(&pass_output)) => codes,
                never = input => never,
            }
        };
        let signal_all = async |signal| {
            _ = join_all(parts.iter().map(|part| part.send(StepRequest::Signal(signal)))).await
        };
        let interrupted = async {
            let first = signals.next().await;
            let forward_signal = async {
                signal_all(if first == rustix::process::Signal::INT { Signal::Int } else { Signal::Term })
                    .await;
                std::future::pending().await
            };
            tokio::select! {
                never = forward_signal => never,
                second = signals.next() => 128 + second.as_raw(),
            }
        };
        let result = tokio::select! {
            codes = running => match codes {
                Ok(codes) => return sink.lock().await.finish().await.map(|()| codes.into_iter().max().unwrap_or(0)),
                // The job's tasks are being stopped already. Killing them here would cut their grace period
                // short.
                Err(error) if error.is::<JobEnded>() => return Err(error),
                Err(error) => Err(error),
            },
            code = interrupted => Ok(code),
        };
        let _ = tokio::time::timeout(AGENT_TIMEOUT, signal_all(Signal::Kill)).await;
        result
    }

    /// How many tasks each node gets. Tasks are dealt round robin, first into the slots that the job asked
    /// for, and then over all of the step's nodes.
    fn lay_out(&self, JobDetail { job, slots, .. }: &JobDetail) -> Result<Vec<u32>> {
        ensure!(!slots.is_empty(), "job {} has no nodes, so no step can run in it", job.id);
        let nodes = self.nodes.map_or(slots.len(), |nodes| nodes as usize);
        let Some(slots) = slots.get(..nodes) else {
            bail!("the step needs {nodes} nodes, but job {} has {}", job.id, slots.len())
        };
        let tasks = self.tasks.unwrap_or_else(|| slots.iter().sum::<u32>().max(1));
        ensure!(self.nodes.is_none_or(|nodes| nodes <= tasks), "{tasks} tasks cannot cover {nodes} nodes");
        for (kind, need) in [("core", f64::from(tasks) * f64::from(self.cores)), ("gpu", self.gpus.into())] {
            let granted = job.size.get(kind).map_or(0.0, |granted| granted.0);
            // A job may always run one single-core task in each of its slots, even if it was granted no
            // cores.
            let limit = if kind == "core" { granted.max(slots.iter().sum::<u32>().into()) } else { granted };
            ensure!(need <= limit, "the step needs {need} {kind}s, but job {} has {granted}", job.id);
        }
        let max_slots = slots.iter().copied().max().unwrap_or(0);
        let asked = (0..max_slots).flat_map(|turn| (0..nodes).filter(move |&node| slots[node] > turn));
        let mut counts = vec![0; nodes];
        for node in asked.chain((0..nodes).cycle()).take(tasks as usize) {
            counts[node] += 1;
        }
        Ok(counts)
    }
}

impl NodeTasks<'_> {
    /// Sends a request to the node's agent. It retries for as long as the attempt runs, because the agent may
    /// be restarting, or may not have started the attempt yet.
    async fn send(&self, request: StepRequest) -> Result<StepReply> {
        let call = StepCall { attempt: self.attempt, step: self.step, request };
        let job = self.attempt.job;
        let mut pause = FIRST_PAUSE;
        loop {
            let agent = self.agent.lock().await.clone();
            if let Some(agent) = agent {
                match agent.call(&call, AGENT_TIMEOUT).await {
                    Err(error) if !error.is_final() => {}
                    reply => return Ok(reply?),
                }
            }
            tokio::time::sleep(pause).await;
            pause = (2 * pause).min(MAX_PAUSE);
            // If no leader answers, the agent is tried again at its last known address.
            let show = ShowJob { id: job.into(), awaiting: None };
            let Ok(Ok(detail)) = tokio::time::timeout(AGENT_TIMEOUT, self.client.call(&show)).await else {
                continue;
            };
            if detail.job.state != State::Running || detail.job.attempt != self.attempt.number {
                bail!(JobEnded(job, detail.job.reason.map(|why| format!(": {why}")).unwrap_or_default()));
            }
            let address = detail.agents.get(self.node).cloned().flatten();
            let mut agent = self.agent.lock().await;
            if agent.as_ref().map(Peer::address) != address.as_deref() {
                *agent = address.map(|address| self.client.dialer().agent(&address));
            }
        }
    }

    /// Writes the output of the node's tasks to `sink` until they have ended, and returns their exit code.
    async fn pass_output(&self, sink: &Mutex<OpenSink>) -> Result<i32> {
        let mut after = 0;
        loop {
            let (chunks, exit_code) = match self.send(StepRequest::Read { after }).await? {
                StepReply::Output { chunks, exit_code } => (chunks, exit_code),
                StepReply::Broken(how) => bail!("{how}"),
                _ => bail!("an agent's answer does not fit the question"),
            };
            // The exit code counts only once a read finds no more output. That last read also lets the
            // supervisor drop the final chunks.
            if let Some(code) = exit_code
                && chunks.is_empty()
            {
                return Ok(code);
            }
            after += chunks.len() as u64;
            let written = async {
                for chunk in chunks {
                    sink.lock().await.write(chunk).await?;
                }
                anyhow::Ok(())
            };
            // A reader such as a pager may block the write for any length of time. Reading again meanwhile
            // keeps the supervisor from taking the step for abandoned.
            let keep_alive = async {
                loop {
                    tokio::time::sleep(10 * AGENT_TIMEOUT).await;
                    let _ = self.send(StepRequest::Read { after }).await;
                }
            };
            tokio::select! {
                result = written => result?,
                () = keep_alive => {}
            }
        }
    }

    /// Sends this process's standard input to the task of rank 0, until the input ends or the task takes no
    /// more.
    async fn pass_input(&self, input: &mut Input) -> Result<()> {
        let mut offset = 0;
        while input.fill().await {
            let StepReply::Taken(Some(taken)) =
                self.send(StepRequest::Write { offset, bytes: input.buffer.clone() }).await?
            else {
                return Ok(());
            };
            let newly_taken = taken.saturating_sub(offset) as usize;
            input.buffer.drain(..newly_taken.min(input.buffer.len()));
            offset = taken;
        }
        self.send(StepRequest::Write { offset, bytes: Vec::new() }).await.map(drop)
    }

    /// Sends the terminal's new size whenever it changes.
    async fn pass_resizes(&self) -> Result<()> {
        let mut resizes = signal(SignalKind::window_change())?;
        while resizes.recv().await.is_some() {
            self.send(StepRequest::Resize(input::window())).await?;
        }
        Ok(())
    }
}

/// Sends this process's standard input to the first task of a job. If the job is requeued, its next attempt
/// gets the input that is left.
pub(crate) async fn feed(client: &Client, job: JobId) -> Result<Infallible> {
    let mut input = Input::default();
    let mut fed_attempt = 0;
    loop {
        let detail =
            client.call_without_timeout(&ShowJob { id: job.into(), awaiting: Some(State::Running) }).await?;
        match detail.slots.iter().position(|&tasks| tasks > 0) {
            Some(node) if detail.job.state == State::Running && detail.job.attempt > fed_attempt => {
                fed_attempt = detail.job.attempt;
                let agent =
                    detail.agents.get(node).and_then(Option::as_ref).map(|at| client.dialer().agent(at));
                let attempt = Attempt { job, number: fed_attempt };
                let part = NodeTasks {
                    client,
                    attempt,
                    step: Uuid::nil(),
                    node,
                    ranks: 0..1,
                    agent: Mutex::new(agent),
                };
                let _ = part.pass_input(&mut input).await;
            }
            _ if detail.job.state >= State::Running => tokio::time::sleep(MAX_PAUSE).await,
            _ => {}
        }
    }
}
