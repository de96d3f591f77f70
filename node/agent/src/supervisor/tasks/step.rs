//! A job step: extra tasks in a running attempt, as `srun` starts them inside a batch script. The step's
//! client polls for their output, and sends their input and signals.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::steps::{Chunk, StepReply, StepRequest, StepSpec, Stream, Window};
use berth_sched::job::Signal;
use futures_util::future::join_all;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::pipe::{Receiver, Sender};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::launch::launch_failure;
use super::{KILLED, Tasks};
use crate::supervisor::pipes::{POLL_TIMEOUT, TaskInput, Terminal};
use crate::supervisor::pmi::PmiGroup;
use crate::supervisor::variables::TaskRank;
use crate::supervisor::{Owner, ProcessGroup, ProcessGroupId, pipes, pmi, rlimits};

/// The supervisor stops reading a step's output while this many chunks are unread. The tasks then block, so a
/// slow client cannot use up the supervisor's memory.
const MAX_CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 32 << 10;
/// A step whose client has not called for this long is killed.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(120);
/// How long to wait for more output after the tasks have ended. Only a detached process can still have the
/// pipe open then.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_millis(50);

/// One step's tasks on this node.
#[derive(Default)]
pub(super) struct Step {
    state: watch::Sender<State>,
    input: TaskInput,
    terminal: Mutex<Option<Terminal>>,
    /// Notified at each call from the client, which shows that the step is not abandoned.
    called: Notify,
    /// Notified when the client reports that the step's tasks on another node have ended.
    node_ended: Notify,
}

/// The supervisor's ends of the standard streams of a step's tasks.
#[derive(Default)]
struct StreamEnds {
    input: Option<Sender>,
    terminal: Option<Terminal>,
    /// Each pipe to read from, with the rank and the stream that it belongs to.
    outputs: Vec<(u32, Stream, Receiver)>,
}

/// A step's progress, and the output that waits for its client.
#[derive(Default)]
struct State {
    /// The process groups of the tasks. `None` until the tasks have started, and empty once they have ended.
    process_groups: Option<Vec<ProcessGroupId>>,
    /// The output that the client has not yet acknowledged.
    chunks: VecDeque<Chunk>,
    /// The number of chunks that the client has acknowledged, and that were removed from `chunks`.
    acknowledged: u64,
    exit_code: Option<i32>,
    /// Why the step's MPI program cannot go on, if it cannot.
    mpi_failure: Option<String>,
    /// Whether the client has acknowledged all output and has been sent the exit code.
    is_delivered: bool,
}

impl StreamEnds {
    /// Opens one task's standard input, output and error, and returns the task's ends.
    ///
    /// With a `window`, all three are a terminal of that size. Otherwise only rank 0 gets any input.
    fn open(&mut self, owner: &Owner, rank: u32, window: Option<Window>) -> io::Result<[OwnedFd; 3]> {
        if let Some(window) = window {
            let (terminal, task_end) = Terminal::open(owner, window)?;
            let (keys, screen) = terminal.ends()?;
            self.input = Some(keys);
            self.terminal = Some(terminal);
            self.outputs.push((rank, Stream::Out, screen));
            return Ok([task_end.try_clone()?, task_end.try_clone()?, task_end]);
        }
        let stdin = if rank == 0 {
            let (supervisor_end, task_end) = pipes::input(owner)?;
            self.input = Some(supervisor_end);
            task_end
        } else {
            pipes::dev_null()?
        };
        let (stdout_reader, stdout) = pipes::output(owner)?;
        let (stderr_reader, stderr) = pipes::output(owner)?;
        self.outputs.push((rank, Stream::Out, stdout_reader));
        self.outputs.push((rank, Stream::Err, stderr_reader));
        Ok([stdin, stdout, stderr])
    }
}

impl Step {
    /// Sends a signal to the step's tasks. Returns false if they have not started, or have ended.
    pub(super) fn signal(&self, signal: Signal) -> bool {
        let state = self.state.borrow();
        let process_groups = state.process_groups.as_deref().unwrap_or_default();
        for process_group in process_groups {
            process_group.signal(signal);
        }
        !process_groups.is_empty()
    }

    /// Answers a request from the step's client, once the tasks have started.
    pub(super) async fn answer(&self, request: StepRequest) -> StepReply {
        self.called.notify_one();
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| state.process_groups.is_some()).await;
        match request {
            StepRequest::Begin(_) => StepReply::Done,
            StepRequest::Signal(signal) => {
                self.signal(signal);
                StepReply::Done
            }
            StepRequest::Read { after } => self.read_output(after).await,
            StepRequest::Write { offset, bytes } => self.input.write(offset, &bytes).await,
            StepRequest::NodeEnded(()) => {
                self.node_ended.notify_one();
                StepReply::Done
            }
            StepRequest::Resize(window) => {
                if let Some(terminal) = &*self.terminal.lock().await {
                    terminal.resize(window);
                }
                StepReply::Done
            }
        }
    }

    /// Discards the first `after` chunks of the whole output, which the client has received, and replies with
    /// the chunks that follow. It waits up to [`POLL_TIMEOUT`] if there is nothing to report.
    async fn read_output(&self, after: u64) -> StepReply {
        self.state.send_modify(|state| {
            let received = (after.saturating_sub(state.acknowledged) as usize).min(state.chunks.len());
            state.chunks.drain(..received);
            state.acknowledged += received as u64;
        });
        let has_news = |state: &State| {
            !state.chunks.is_empty() || state.exit_code.is_some() || state.mpi_failure.is_some()
        };
        let _ = timeout(POLL_TIMEOUT, self.state.subscribe().wait_for(has_news)).await;
        self.state
            .send_modify(|state| state.is_delivered = state.exit_code.is_some() && state.chunks.is_empty());
        let state = self.state.borrow();
        if state.chunks.is_empty()
            && let Some(reason) = &state.mpi_failure
        {
            return StepReply::Broken(reason.clone());
        }
        StepReply::Output { chunks: state.chunks.iter().cloned().collect(), exit_code: state.exit_code }
    }

    /// Starts the step's tasks, and looks after them until they end or the client abandons them.
    pub(super) async fn run(self: Arc<Self>, id: Uuid, spec: StepSpec, tasks: &Tasks) {
        let mut ends = StreamEnds::default();
        let (started, mut exit_code) = self.start(&spec, tasks, &mut ends).await;
        let (process_groups, sockets): (Vec<ProcessGroup>, _) = started.into_iter().unzip();
        self.input.attach(ends.input).await;
        *self.terminal.lock().await = ends.terminal;
        let pumps = ends.outputs.into_iter().map(|(rank, stream, pipe)| self.pump(rank, stream, pipe));
        let ids = process_groups.iter().filter_map(ProcessGroup::id).collect();
        self.state.send_modify(|state| state.process_groups = Some(ids));
        let running = async {
            let codes = join_all(process_groups.into_iter().map(|task| tasks.wait_for_task(task))).await;
            exit_code = exit_code.or(codes.into_iter().max());
            self.state.send_modify(|state| state.process_groups = Some(Vec::new()));
        };
        let abandoned = async { while timeout(CLIENT_TIMEOUT, self.called.notified()).await.is_ok() {} };
        let ranks = (0..spec.count).map(|local_rank| spec.first_rank.saturating_add(local_rank));
        let pmi_group = PmiGroup::new(id, ranks, spec.tasks);
        let report_mpi_failure = |reason: Option<String>| {
            if let Some(reason) = reason
                && tasks.is_mpi_failure_the_cause(&pmi_group)
            {
                self.state.send_modify(|state| _ = state.mpi_failure.get_or_insert(reason));
            }
        };
        let serve_pmi = async {
            report_mpi_failure(Some(pmi_group.serve(sockets, &tasks.status, &tasks.passed_barriers).await));
            std::future::pending().await
        };
        let watch_other_nodes = async {
            self.node_ended.notified().await;
            pmi_group.note_ended_node();
            std::future::pending().await
        };
        // If the step is abandoned, `running` is dropped with its process groups, which kills the tasks.
        tokio::select! {
            never = watch_other_nodes => never,
            never = serve_pmi => never,
            _ = async { tokio::join!(running, join_all(pumps)) } => {}
            () = abandoned => {}
        }
        report_mpi_failure(pmi_group.missing_finalize());
        self.input.attach(None).await;
        *self.terminal.lock().await = None;
        tasks.status.send_modify(|status| status.barriers.retain(|barrier| barrier.gang != id));
        self.state.send_modify(|state| {
            state.process_groups = Some(Vec::new());
            state.exit_code = Some(exit_code.unwrap_or(KILLED));
        });
    }

    /// Waits until the step's tasks have ended, and then up to two polls longer for the client to collect the
    /// result.
    pub(super) async fn wait_until_delivered(&self) {
        self.wait_until_ended().await;
        let _ = timeout(2 * POLL_TIMEOUT, self.state.subscribe().wait_for(|state| state.is_delivered)).await;
    }

    /// Waits until the step's tasks have ended.
    async fn wait_until_ended(&self) {
        let _ = self
            .state
            .subscribe()
            .wait_for(|state| state.process_groups.as_ref().is_some_and(Vec::is_empty))
            .await;
    }

    /// Starts the step's tasks, and returns each task's process group and PMI socket.
    ///
    /// If a task cannot be started, the others are killed, the reason is added to the output, and the second
    /// value is the exit code to report.
    async fn start(
        &self,
        spec: &StepSpec,
        tasks: &Tasks,
        ends: &mut StreamEnds,
    ) -> (Vec<(ProcessGroup, UnixStream)>, Option<i32>) {
        let spawn_all = async {
            let mut process_groups = Vec::new();
            for local_rank in 0..spec.count {
                let global = spec.first_rank.saturating_add(local_rank);
                let rank = TaskRank { global, local: local_rank, tasks: spec.tasks };
                let window = if global == 0 { spec.terminal } else { None };
                tasks.wait_for_lease().await?;
                let streams = ends.open(tasks.owner(), global, window)?;
                let mut spawn =
                    tasks.prepare_spawn(&spec.command, &spec.environment, &spec.cwd, rank, streams)?;
                spawn.has_terminal = window.is_some();
                spawn.limits = rlimits::to_set(&spec.inherited);
                process_groups.push(pmi::spawn(spawn, rank).await?);
            }
            io::Result::Ok(process_groups)
        };
        match spawn_all.await {
            Ok(process_groups) => (process_groups, None),
            Err(error) => {
                let (code, why) = launch_failure(tasks.owner(), &spec.command, &spec.cwd, &error).await;
                let chunk = Chunk {
                    rank: spec.first_rank,
                    stream: Stream::Err,
                    bytes: format!("berth: {why}\n").into(),
                };
                self.state.send_modify(|state| state.chunks.push_back(chunk));
                (Vec::new(), Some(code))
            }
        }
    }

    /// Reads one of a task's output pipes into chunks for the client, until the pipe closes or stays silent
    /// after the tasks have ended.
    async fn pump(&self, rank: u32, stream: Stream, mut pipe: Receiver) {
        let mut state = self.state.subscribe();
        while state.wait_for(|state| state.chunks.len() < MAX_CHUNKS).await.is_ok() {
            let silence = async {
                self.wait_until_ended().await;
                tokio::time::sleep(FINAL_OUTPUT_TIMEOUT).await;
            };
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            tokio::select! {
                biased;
                _ = pipe.read_buf(&mut bytes) => {}
                () = silence => {}
            }
            if bytes.is_empty() {
                return;
            }
            self.state.send_modify(|state| state.chunks.push_back(Chunk { rank, stream, bytes }));
        }
    }
}
