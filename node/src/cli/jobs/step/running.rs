//! Follows a step's tasks on its nodes: passes on their input, output and signals, and works out how they ended.

use std::cell::RefCell;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use berth_net::Client;
use berth_net::api::jobs::ShowJob;
use berth_net::api::steps::{InputTo, StepFailure, StepReply, StepRequest};
use berth_net::api::view::JobDetail;
use berth_sched::job::step::StepEnd;
use berth_sched::job::{Element, JobId, Outcome, PathFields, ResourceUse, Signal};
use berth_sched::text::units::{format_duration, parse_duration};
use futures_util::future::{join_all, try_join_all};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Notify, watch};
use uuid::Uuid;

use super::Step;
use super::agents::{AGENT_TIMEOUT, JobEnded, NodeAgent, pass_input};
use super::placement::Placement;
use crate::cli::common::input::{self, Input, RawMode};
use crate::cli::common::print::say;
use crate::cli::common::sink::{OpenSink, Sink};
use crate::daemon::StopSignals;

/// The time from SIGTERM to SIGKILL for a step that has reached its own time limit.
const KILL_WAIT: Duration = Duration::from_secs(30);

/// How often a step that has been told to stop asks whether any of its nodes is lost.
const LOSS_POLL: Duration = Duration::from_secs(1);

/// A step whose tasks have been told to start.
struct Running<'a> {
    client: &'a Client,
    job: JobId,
    /// The job as it was last seen since a stop signal.
    stopping: watch::Sender<Option<JobDetail>>,
    nodes: Vec<NodeAgent<'a>>,
    sink: Mutex<OpenSink>,
    progress: RefCell<Progress>,
    /// Notified when all the tasks of some node have ended, and when the whole step must end.
    node_ended: Notify,
    failed: Notify,
}

/// How the step's nodes have ended so far.
#[derive(Default)]
struct Progress {
    highest_code: i32,
    /// The first reason for which the whole step had to end.
    failure: Option<StepFailure>,
    has_timed_out: bool,
    used: Option<ResourceUse>,
}

impl Step {
    /// Runs the step's tasks until they end. The first stop signal is passed on to them, and a second kills them.
    pub(super) async fn run_tasks(
        &self,
        client: &Client,
        id: Uuid,
        detail: &JobDetail,
        placement: &Placement,
        signals: &mut StopSignals,
    ) -> Result<StepEnd> {
        let has_terminal = self.options.client.pty;
        let limit = self
            .options
            .time
            .as_deref()
            .and_then(|text| parse_duration(text).ok())
            .filter(|limit| !limit.is_zero());
        let mut input = match &placement.input_file {
            Some(path) => Input::from_file(
                std::fs::File::open(path).with_context(|| format!("cannot open {}", path.display()))?,
            ),
            None => Input::default(),
        };
        let running = Running {
            client,
            job: detail.job.id,
            stopping: watch::Sender::new(None),
            nodes: placement
                .nodes
                .iter()
                .map(|(node, ..)| NodeAgent::new(client, detail, id, *node))
                .collect(),
            sink: Mutex::new(self.open_sink(detail, placement)?),
            progress: RefCell::default(),
            node_ended: Notify::new(),
            failed: Notify::new(),
        };
        let _raw = has_terminal.then(RawMode::enter);

        let tasks = async {
            let parts = || running.nodes.iter().zip(&placement.nodes);
            let begin = |node, request| running.unless_lost(node, NodeAgent::send(node, request));
            try_join_all(parts().map(|(node, (.., spec))| begin(node, StepRequest::Begin(spec.clone()))))
                .await?;
            let reads_input = |ranks: &[u32]| {
                placement.input != InputTo::None && ranks.iter().any(|&rank| placement.input.includes(rank))
            };
            let readers =
                parts().filter(|(_, (_, ranks, _))| reads_input(ranks)).map(|(node, _)| node).collect();
            let alongside = async {
                let _ = tokio::join!(
                    pass_input(readers, &mut input),
                    running.pass_resizes(has_terminal),
                    running.report_first_end(),
                    running.kill_on_failure(),
                    running.enforce(limit),
                );
                std::future::pending().await
            };
            tokio::select! {
                ended = try_join_all(running.nodes.iter().map(|node| running.follow(node))) => ended,
                never = alongside => never,
            }
        };
        let result = tokio::select! {
            ended = tasks => match ended {
                Ok(_) => return running.finish().await,
                // The job's tasks are being stopped already. Killing them here would cut their grace period
                // short.
                Err(error) if error.is::<JobEnded>() => return Err(error),
                Err(error) => Err(error),
            },
            code = running.pass_signals(signals) => code.map(|code| StepEnd { exit_code: Some(code), ..StepEnd::CANCELED }),
        };
        let _ = tokio::time::timeout(AGENT_TIMEOUT, running.signal(Signal::Kill)).await;
        result
    }

    /// Opens the files that the tasks' output goes to.
    fn open_sink(&self, detail: &JobDetail, placement: &Placement) -> Result<OpenSink> {
        let job = &detail.job;
        let element = job.array_id.zip(job.array_index).map(|(array, index)| Element { array, index });
        let of_step = PathFields { step: placement.number, ..PathFields::of_job(job.id, element) };
        let mut tasks = Vec::new();
        for (position, (node, ranks, _)) in (0..).zip(&placement.nodes) {
            let node = Some((job.nodes[*node].as_str(), position));
            tasks.extend(ranks.iter().map(|&rank| PathFields { node, rank: Some(rank), ..of_step }));
        }
        let options = &self.options;
        let sink = Sink {
            dir: self.cwd.clone().into(),
            output: options.output.clone(),
            error: options.error.clone(),
            append: options.append,
            labelled: options.client.rank_lines,
            is_srun: options.step.is_srun,
        };
        sink.open(&tasks, options.client.pty)
    }
}

impl Running<'_> {
    async fn signal(&self, signal: Signal) {
        join_all(self.nodes.iter().map(|node| node.send(StepRequest::Signal(signal)))).await;
    }

    /// Passes this process's signals on to the tasks. It returns an exit code at the second stop signal.
    async fn pass_signals(&self, stop_signals: &mut StopSignals) -> Result<i32> {
        let pass_on = async |(kind, passed): (SignalKind, Signal)| {
            let mut received = signal(kind)?;
            while received.recv().await.is_some() {
                self.signal(passed).await;
            }
            std::io::Result::Ok(())
        };
        let others = [
            (SignalKind::user_defined1(), Signal::Usr1),
            (SignalKind::user_defined2(), Signal::Usr2),
            (SignalKind::quit(), Signal::Quit),
            (SignalKind::alarm(), Signal::Alrm),
        ];
        let stopped = async {
            let first = stop_signals.next().await;
            let passed = if first == rustix::process::Signal::INT { Signal::Int } else { Signal::Term };
            let pass_first = async { tokio::join!(self.signal(passed), self.watch_job()).1 };
            tokio::select! {
                never = pass_first => match never {},
                second = stop_signals.next() => 128 + second.as_raw(),
            }
        };
        tokio::select! {
            Err(error) = try_join_all(others.map(pass_on)) => Err(error.into()),
            code = stopped => Ok(code),
        }
    }

    /// Keeps looking up the job of a step that has been told to stop.
    async fn watch_job(&self) -> Infallible {
        loop {
            if let Ok(detail) = self.client.call(&ShowJob { id: self.job.into(), awaiting: None }).await {
                self.stopping.send_replace(Some(detail));
            }
            tokio::time::sleep(LOSS_POLL).await;
        }
    }

    /// Sends the terminal's new size whenever it changes.
    async fn pass_resizes(&self, has_terminal: bool) -> Result<()> {
        let Some(first) = self.nodes.first().filter(|_| has_terminal) else { return Ok(()) };
        let mut resizes = signal(SignalKind::window_change())?;
        while resizes.recv().await.is_some() {
            first.send(StepRequest::Resize(input::window())).await?;
        }
        Ok(())
    }

    /// Tells every node when one node's tasks have all ended, or ranks that wait at a barrier would wait for
    /// ever. An agent of the first release refuses this request, so failures are ignored.
    async fn report_first_end(&self) {
        self.node_ended.notified().await;
        if self.nodes.len() > 1 {
            join_all(self.nodes.iter().map(|node| node.send(StepRequest::NodeEnded(())))).await;
        }
    }

    async fn kill_on_failure(&self) {
        self.failed.notified().await;
        self.signal(Signal::Kill).await;
    }

    /// Stops the tasks at the step's own time limit, if it has one.
    async fn enforce(&self, limit: Option<Duration>) {
        let Some(limit) = limit else { return };
        tokio::time::sleep(limit).await;
        say(format_args!("the step's time limit of {} has passed", format_duration(limit)));
        self.progress.borrow_mut().has_timed_out = true;
        self.signal(Signal::Term).await;
        tokio::time::sleep(KILL_WAIT).await;
        self.signal(Signal::Kill).await;
    }

    /// Notes why the whole step must end. A failure without an exit code takes that of the nodes which have
    /// ended before it, since one of their tasks is the cause.
    fn fail(&self, mut failure: StepFailure) {
        let mut progress = self.progress.borrow_mut();
        failure.exit_code = failure.exit_code.or(Some(progress.highest_code).filter(|&code| code != 0));
        progress.failure.get_or_insert(failure);
        self.failed.notify_one();
    }

    /// Follows one node until its tasks have ended or it is lost.
    async fn follow(&self, node: &NodeAgent<'_>) -> Result<()> {
        self.unless_lost(node, self.pass_output(node)).await
    }

    /// Waits until some work with a node is done, or the node is lost. Waiting for a lost node would hold up
    /// the job's next attempt until this process was killed.
    async fn unless_lost<T>(
        &self,
        node: &NodeAgent<'_>,
        work: impl Future<Output = Result<T>>,
    ) -> Result<()> {
        let mut stopping = self.stopping.subscribe();
        let is_lost = |detail: &Option<JobDetail>| detail.as_ref().is_some_and(|detail| node.is_lost(detail));
        tokio::select! {
            done = work => return done.map(drop),
            _ = stopping.wait_for(is_lost) => {}
        }
        let mut progress = self.progress.borrow_mut();
        progress.highest_code = progress.highest_code.max(128 + rustix::process::Signal::KILL.as_raw());
        Ok(())
    }

    /// Writes the output of one node's tasks until they have ended.
    async fn pass_output(&self, node: &NodeAgent<'_>) -> Result<()> {
        let mut after = 0;
        loop {
            let (chunks, exit_code, failure, used) = match node.send(StepRequest::Read { after }).await? {
                StepReply::Output { chunks, exit_code, failure, used } => (chunks, exit_code, failure, used),
                StepReply::Broken(how) => bail!("{how}"),
                _ => bail!("an agent's answer does not fit the question"),
            };
            if let Some(failure) = failure {
                self.fail(failure);
            }
            // The exit code counts only once a read finds no more output. That last read also lets the
            // supervisor drop the final chunks.
            if let Some(code) = exit_code.filter(|_| chunks.is_empty()) {
                let mut progress = self.progress.borrow_mut();
                progress.highest_code = progress.highest_code.max(code);
                progress.used = progress.used.into_iter().chain(used).reduce(ResourceUse::and);
                self.node_ended.notify_one();
                return Ok(());
            }
            after += chunks.len() as u64;
            let written = async {
                for chunk in chunks {
                    self.sink.lock().await.write(chunk).await?;
                }
                anyhow::Ok(())
            };
            // A reader such as a pager may block the write for any length of time. Reading again meanwhile
            // keeps the supervisor from taking the step for abandoned.
            let keep_alive = async {
                loop {
                    tokio::time::sleep(10 * AGENT_TIMEOUT).await;
                    let _ = node.send(StepRequest::Read { after }).await;
                }
            };
            tokio::select! {
                result = written => result?,
                () = keep_alive => {}
            }
        }
    }

    /// Writes the last output, once every node has ended, and says how the step ended.
    async fn finish(&self) -> Result<StepEnd> {
        self.sink.lock().await.finish().await?;
        let Progress { highest_code, failure, has_timed_out, used } = self.progress.take();
        let mut end =
            StepEnd { outcome: Outcome::Failed, exit_code: Some(highest_code.max(1)), cause: None, used };
        if has_timed_out {
            end.outcome = Outcome::Timeout;
        } else if let Some(failure) = failure {
            say(&failure.reason);
            end.exit_code = failure.exit_code.or(end.exit_code);
            end.cause = failure.cause;
        } else if highest_code == 0 {
            end.outcome = Outcome::Completed;
            end.exit_code = Some(0);
        } else if highest_code > 128 {
            // As in Slurm, a step whose task was killed by a signal counts as canceled.
            end.outcome = Outcome::Canceled;
        }
        Ok(end)
    }
}
