//! Running tasks in a job's allocation, attached. Once they are placed, only their agents are needed.

mod options;

use std::convert::Infallible;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use berth_agent::supervisor::own_inheritance;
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
use crate::cli::common::sink::Sink;
use crate::daemon::StopSignals;

const AGENT_TIMEOUT: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

pub(crate) struct Step {
    pub(crate) command: Vec<String>,
    pub(crate) environment: Environment,
    pub(crate) cwd: String,
    /// By default, all of the job's.
    pub(crate) nodes: Option<u32>,
    pub(crate) tasks: Option<u32>,
    /// Only checked: the steps of a job share all that it holds.
    pub(crate) cores: u32,
    pub(crate) gpus: u32,
    pub(crate) sink: Sink,
    /// Whether its first task gets a terminal.
    pub(crate) has_terminal: bool,
}

/// The job that this process is part of.
pub(crate) fn enclosing_job() -> Option<JobId> {
    std::env::var("BERTH_JOB_ID").ok()?.parse().ok()
}

#[derive(Debug, thiserror::Error)]
#[error("job {0} has ended{1}")]
struct JobEnded(JobId, String);

/// One node's part of a step.
struct Part<'a> {
    client: &'a Client,
    attempt: Attempt,
    step: Uuid,
    node: usize,
    ranks: Range<u32>,
    agent: Mutex<Option<Peer>>,
}

impl Step {
    /// Returns the highest exit code.
    pub(crate) async fn run(self, client: &Client, job: JobId, signals: &mut StopSignals) -> Result<i32> {
        let ask = ShowJob { id: job.into(), awaiting: None };
        let detail = signals.unless_stopped(client.call_patiently(&ask)).await??;
        // A script on a node that was cut off may outlive its attempt.
        let own = std::env::var("BERTH_ATTEMPT").ok().filter(|_| enclosing_job() == Some(job));
        ensure!(
            own.is_none_or(|own| own == detail.job.attempt.to_string()),
            "job {job} has been requeued, and this is part of an earlier attempt"
        );
        ensure!(
            detail.job.state == State::Running,
            "job {job} is {}, so no step can run in it",
            detail.job.state
        );
        let attempt = Attempt { job, number: detail.job.attempt };
        let step = Uuid::new_v4();
        let mut tasks = 0;
        let parts = self.lay_out(&detail)?.into_iter().enumerate().filter(|(_, count)| *count > 0).map(
            |(node, count)| {
                tasks += count;
                let agent = detail.agents[node].as_deref().map(|address| client.dialer().agent(address));
                Part { client, attempt, step, node, ranks: tasks - count..tasks, agent: Mutex::new(agent) }
            },
        );
        let parts: Vec<Part> = parts.collect();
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
                inherited: own_inheritance(),
            })
        };
        let has_part_ended = watch::Sender::new(false);
        let pass_output = async |part: &Part<'_>| {
            let code = part.pass_output(&sink).await?;
            has_part_ended.send_replace(true);
            anyhow::Ok(code)
        };
        // Ranks that wait at a barrier would otherwise wait for ever. An agent of the first release refuses this.
        let tell_of_first_end = async {
            let _ = has_part_ended.subscribe().wait_for(|&has_ended| has_ended).await;
            if parts.len() > 1 {
                join_all(parts.iter().map(|part| part.ask(StepRequest::NodeEnded(())))).await;
            }
        };
        let running = async {
            try_join_all(parts.iter().map(|part| part.ask(begin(part.ranks.clone())))).await?;
            let input = async {
                let first = &parts[0];
                let mut input = Input::default();
                let resizes = async { if has_terminal { first.pass_resizes().await } else { Ok(()) } };
                let _ = tokio::join!(first.pass_input(&mut input), resizes, tell_of_first_end);
                std::future::pending().await
            };
            tokio::select! {
                codes = try_join_all(parts.iter().map(&pass_output)) => codes,
                never = input => never,
            }
        };
        let signal_all =
            async |signal| _ = join_all(parts.iter().map(|part| part.ask(StepRequest::Signal(signal)))).await;
        let interrupted = async {
            let first = signals.next().await;
            let gently = async {
                signal_all(if first == rustix::process::Signal::INT { Signal::Int } else { Signal::Term })
                    .await;
                std::future::pending().await
            };
            tokio::select! {
                never = gently => never,
                second = signals.next() => 128 + second.as_raw(),
            }
        };
        let result = tokio::select! {
            codes = running => match codes {
                Ok(codes) => return sink.lock().await.finish().await.map(|()| codes.into_iter().max().unwrap_or(0)),
                // Its other tasks are being stopped already, and are owed their grace period.
                Err(error) if error.is::<JobEnded>() => return Err(error),
                Err(error) => Err(error),
            },
            code = interrupted => Ok(code),
        };
        let _ = tokio::time::timeout(AGENT_TIMEOUT, signal_all(Signal::Kill)).await;
        result
    }

    /// How many tasks each node gets. They are dealt in turn, first into the room that the job asked for.
    fn lay_out(&self, JobDetail { job, slots, .. }: &JobDetail) -> Result<Vec<u32>> {
        ensure!(!slots.is_empty(), "job {} has no nodes, so no step can run in it", job.id);
        let nodes = self.nodes.map_or(slots.len(), |nodes| nodes as usize);
        let Some(slots) = slots.get(..nodes) else {
            bail!("the step needs {nodes} nodes, but job {} has {}", job.id, slots.len())
        };
        let tasks = self.tasks.unwrap_or_else(|| slots.iter().sum::<u32>().max(1));
        ensure!(self.nodes.is_none_or(|nodes| nodes <= tasks), "{tasks} tasks cannot cover {nodes} nodes");
        for (kind, need) in [("core", f64::from(tasks) * f64::from(self.cores)), ("gpu", self.gpus.into())] {
            let held = job.size.get(kind).map_or(0.0, |held| held.0);
            ensure!(
                need <= held.max(f64::from(kind == "core") * f64::from(slots.iter().sum::<u32>())),
                "the step needs {need} {kind}s, but job {} has {held}",
                job.id
            );
        }
        let most = slots.iter().copied().max().unwrap_or(0);
        let asked = (0..most).flat_map(|turn| (0..nodes).filter(move |&node| slots[node] > turn));
        let mut counts = vec![0; nodes];
        for node in asked.chain((0..nodes).cycle()).take(tasks as usize) {
            counts[node] += 1;
        }
        Ok(counts)
    }
}

impl Part<'_> {
    /// Retries for as long as the attempt runs: its agent may be restarting, or not have started it yet.
    async fn ask(&self, ask: StepRequest) -> Result<StepReply> {
        let call = StepCall { attempt: self.attempt, step: self.step, request: ask };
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
            pause = (2 * pause).min(LONGEST_PAUSE);
            // Without a leader, the agent that it knows is worth another try.
            let ask = ShowJob { id: job.into(), awaiting: None };
            let Ok(Ok(now)) = tokio::time::timeout(AGENT_TIMEOUT, self.client.call(&ask)).await else {
                continue;
            };
            if now.job.state != State::Running || now.job.attempt != self.attempt.number {
                bail!(JobEnded(job, now.job.reason.map(|why| format!(": {why}")).unwrap_or_default()));
            }
            let address = now.agents.get(self.node).cloned().flatten();
            let mut agent = self.agent.lock().await;
            if agent.as_ref().map(Peer::address) != address.as_deref() {
                *agent = address.map(|address| self.client.dialer().agent(&address));
            }
        }
    }

    async fn pass_output(&self, sink: &Mutex<crate::cli::common::sink::Open>) -> Result<i32> {
        let mut after = 0;
        loop {
            let (chunks, exit_code) = match self.ask(StepRequest::Read { after }).await? {
                StepReply::Output { chunks, exit_code } => (chunks, exit_code),
                StepReply::Broken(how) => bail!("{how}"),
                _ => bail!("an agent's answer does not fit the question"),
            };
            // The call that finds nothing more also lets the supervisor forget the last chunks.
            if let Some(code) = exit_code.filter(|_| chunks.is_empty()) {
                return Ok(code);
            }
            after += chunks.len() as u64;
            let written = async {
                for chunk in chunks {
                    sink.lock().await.write(chunk).await?;
                }
                anyhow::Ok(())
            };
            // A reader such as a pager may take any time, and the step must not be taken for abandoned.
            let keep_alive = async {
                loop {
                    tokio::time::sleep(10 * AGENT_TIMEOUT).await;
                    let _ = self.ask(StepRequest::Read { after }).await;
                }
            };
            tokio::select! {
                result = written => result?,
                () = keep_alive => {}
            }
        }
    }

    async fn pass_input(&self, input: &mut Input) -> Result<()> {
        let mut offset = 0;
        while input.fill().await {
            let StepReply::Taken(Some(taken)) =
                self.ask(StepRequest::Write { offset, bytes: input.held.clone() }).await?
            else {
                return Ok(());
            };
            input.held.drain(..(taken.saturating_sub(offset) as usize).min(input.held.len()));
            offset = taken;
        }
        self.ask(StepRequest::Write { offset, bytes: Vec::new() }).await.map(drop)
    }

    async fn pass_resizes(&self) -> Result<()> {
        let mut resizes = signal(SignalKind::window_change())?;
        while resizes.recv().await.is_some() {
            self.ask(StepRequest::Resize(input::window())).await?;
        }
        Ok(())
    }
}

/// Gives this process's standard input to the first task of a job. A later attempt gets what is left of it.
pub(crate) async fn feed(client: &Client, job: JobId) -> Result<Infallible> {
    let mut input = Input::default();
    let mut fed = 0;
    loop {
        let detail =
            client.call_patiently(&ShowJob { id: job.into(), awaiting: Some(State::Running) }).await?;
        match detail.slots.iter().position(|&tasks| tasks > 0) {
            Some(node) if detail.job.state == State::Running && detail.job.attempt > fed => {
                fed = detail.job.attempt;
                let agent =
                    detail.agents.get(node).and_then(Option::as_ref).map(|at| client.dialer().agent(at));
                let attempt = Attempt { job, number: fed };
                let part =
                    Part { client, attempt, step: Uuid::nil(), node, ranks: 0..1, agent: Mutex::new(agent) };
                let _ = part.pass_input(&mut input).await;
            }
            _ if detail.job.state >= State::Running => tokio::time::sleep(LONGEST_PAUSE).await,
            _ => {}
        }
    }
}
