//! A step: more tasks in a running attempt, with their input and output piped to a client.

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

use super::pipes::{Feed, HOLD, Terminal};
use super::pmi::PmiGroup;
use super::spawn::Spawn;
use super::tasks::{KILLED, Place, Tasks, launch_failure};
use super::{Owner, ProcessGroup, ProcessGroupId, pipes, pmi, rlimits};

/// Tasks block on their output once this much is unread, so a slow client costs no memory.
const MAX_CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 32 << 10;
/// A step whose client has not called for this long is killed.
const ABANDONED: Duration = Duration::from_secs(120);
/// How long to wait on a pipe that only a detached process can still have open.
const LAST_WORDS: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Step {
    state: watch::Sender<State>,
    feed: Feed,
    terminal: Mutex<Option<Terminal>>,
    called: Notify,
    node_ended: Notify,
}

/// The supervisor's ends of its tasks' streams.
#[derive(Default)]
struct Ends {
    input: Option<Sender>,
    terminal: Option<Terminal>,
    outputs: Vec<(u32, Stream, Receiver)>,
}

#[derive(Default)]
struct State {
    /// `None` until they have started, and empty once they have ended.
    groups: Option<Vec<ProcessGroupId>>,
    /// Unread output, after this many chunks that have been read.
    chunks: VecDeque<Chunk>,
    read: u64,
    exit_code: Option<i32>,
    broken: Option<String>,
    /// Whether the client has been told all there is.
    is_delivered: bool,
}

impl Ends {
    /// Returns a task's own ends.
    fn open(&mut self, owner: &Owner, rank: u32, window: Option<Window>) -> io::Result<[OwnedFd; 3]> {
        if let Some(window) = window {
            let (ours, theirs) = Terminal::open(owner, window)?;
            let (keys, screen) = ours.ends()?;
            (self.input, self.terminal) = (Some(keys), Some(ours));
            self.outputs.push((rank, Stream::Out, screen));
            return Ok([theirs.try_clone()?, theirs.try_clone()?, theirs]);
        }
        let mut input = pipes::nowhere()?;
        if rank == 0 {
            let (ours, theirs) = pipes::input(owner)?;
            (self.input, input) = (Some(ours), theirs);
        }
        let ((out, output), (err, errors)) = (pipes::output(owner)?, pipes::output(owner)?);
        self.outputs.extend([(rank, Stream::Out, out), (rank, Stream::Err, err)]);
        Ok([input, output, errors])
    }
}

impl Step {
    /// Tells whether it had tasks to signal.
    pub(super) fn signal(&self, signal: Signal) -> bool {
        self.state.borrow().groups.iter().flatten().inspect(|group| group.signal(signal)).count() > 0
    }

    pub(super) async fn answer(&self, ask: StepRequest) -> StepReply {
        self.called.notify_one();
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| state.groups.is_some()).await;
        match ask {
            StepRequest::Begin(_) => StepReply::Done,
            StepRequest::Signal(signal) => {
                self.signal(signal);
                StepReply::Done
            }
            StepRequest::Read { after } => {
                self.state.send_modify(|state| {
                    let seen = (after.saturating_sub(state.read) as usize).min(state.chunks.len());
                    state.read += state.chunks.drain(..seen).count() as u64;
                });
                let _ = timeout(
                    HOLD,
                    state.wait_for(|state| {
                        !state.chunks.is_empty() || state.exit_code.is_some() || state.broken.is_some()
                    }),
                )
                .await;
                self.state.send_modify(|state| {
                    state.is_delivered = state.exit_code.is_some() && state.chunks.is_empty()
                });
                let state = state.borrow();
                if let Some(how) = state.broken.clone().filter(|_| state.chunks.is_empty()) {
                    return StepReply::Broken(how);
                }
                StepReply::Output {
                    chunks: state.chunks.iter().cloned().collect(),
                    exit_code: state.exit_code,
                }
            }
            StepRequest::Write { offset, bytes } => self.feed.write(offset, &bytes).await,
            StepRequest::NodeEnded(()) => {
                self.node_ended.notify_one();
                StepReply::Done
            }
            StepRequest::Resize(window) => {
                for terminal in self.terminal.lock().await.iter() {
                    terminal.resize(window);
                }
                StepReply::Done
            }
        }
    }

    pub(super) async fn run(self: Arc<Self>, id: Uuid, plan: StepSpec, tasks: &Tasks) {
        let mut ends = Ends::default();
        let (started, mut unstarted) = self.start(&plan, tasks, &mut ends).await;
        let (groups, sockets): (Vec<ProcessGroup>, _) = started.into_iter().unzip();
        self.feed.attach(ends.input).await;
        *self.terminal.lock().await = ends.terminal;
        let pumps = ends.outputs.into_iter().map(|(rank, stream, end)| self.pump(rank, stream, end));
        let marks = groups.iter().filter_map(ProcessGroup::mark).collect();
        self.state.send_modify(|state| state.groups = Some(marks));
        let running = async {
            let codes = join_all(groups.into_iter().map(|group| tasks.see_out(group))).await;
            unstarted = unstarted.or(codes.into_iter().max());
            self.state.send_modify(|state| state.groups = Some(Vec::new()));
        };
        let abandoned = async { while timeout(ABANDONED, self.called.notified()).await.is_ok() {} };
        let ranks = (0..plan.count).map(|local_rank| plan.first_rank.saturating_add(local_rank));
        let gang = PmiGroup::new(id, ranks, plan.tasks);
        let blame = |how: Option<String>| {
            let how = how.filter(|_| tasks.minds(&gang));
            self.state.send_modify(|state| state.broken = state.broken.take().or(how));
        };
        let mpi = async {
            blame(Some(gang.serve(sockets, &tasks.status, &tasks.passed).await));
            std::future::pending().await
        };
        let news = async {
            self.node_ended.notified().await;
            gang.note_ended_node();
            std::future::pending().await
        };
        // Dropping the tasks kills them.
        tokio::select! {
            never = news => never,
            never = mpi => never,
            _ = async { tokio::join!(running, join_all(pumps)) } => {}
            () = abandoned => {}
        }
        blame(gang.desertion());
        self.feed.attach(None).await;
        *self.terminal.lock().await = None;
        tasks.status.send_modify(|status| status.fences.retain(|barrier| barrier.gang != id));
        self.state.send_modify(|state| {
            (state.groups, state.exit_code) = (Some(Vec::new()), unstarted.or(Some(KILLED)))
        });
    }

    /// Waits until its tasks have ended, and a little longer for its client to hear how.
    pub(super) async fn delivered(&self) {
        self.stopped().await;
        let _ = timeout(2 * HOLD, self.state.subscribe().wait_for(|state| state.is_delivered)).await;
    }

    /// Waits until its tasks have ended.
    async fn stopped(&self) {
        let _ =
            self.state.subscribe().wait_for(|state| state.groups.as_ref().is_some_and(Vec::is_empty)).await;
    }

    /// With the exit code of a task that could not be started. If one cannot, none runs.
    async fn start(
        &self,
        plan: &StepSpec,
        tasks: &Tasks,
        ends: &mut Ends,
    ) -> (Vec<(ProcessGroup, UnixStream)>, Option<i32>) {
        let spawn_all = async {
            let mut groups = Vec::new();
            for local_rank in 0..plan.count {
                let place =
                    Place { rank: plan.first_rank.saturating_add(local_rank), local_rank, tasks: plan.tasks };
                let window = plan.terminal.filter(|_| place.rank == 0);
                tasks.may_start().await?;
                let streams = ends.open(tasks.owner(), place.rank, window)?;
                let birth = tasks.birth(&plan.command, &plan.environment, &plan.cwd, place, streams)?;
                let birth = Spawn {
                    has_terminal: window.is_some(),
                    limits: rlimits::to_set(&plan.inherited),
                    ..birth
                };
                groups.push(pmi::spawn(birth, place).await?);
            }
            io::Result::Ok(groups)
        };
        match spawn_all.await {
            Ok(groups) => (groups, None),
            Err(error) => {
                let (code, why) = launch_failure(tasks.owner(), &plan.command, &plan.cwd, &error).await;
                let chunk = Chunk {
                    rank: plan.first_rank,
                    stream: Stream::Err,
                    bytes: format!("berth: {why}\n").into(),
                };
                self.state.send_modify(|state| state.chunks.push_back(chunk));
                (Vec::new(), Some(code))
            }
        }
    }

    async fn pump(&self, rank: u32, stream: Stream, mut pipe: Receiver) {
        let mut state = self.state.subscribe();
        while state.wait_for(|state| state.chunks.len() < MAX_CHUNKS).await.is_ok() {
            let silence = async {
                self.stopped().await;
                tokio::time::sleep(LAST_WORDS).await;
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
