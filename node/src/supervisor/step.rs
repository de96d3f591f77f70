//! A step: more tasks in a running attempt, with their input and output piped to a client.

use std::collections::VecDeque;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::{Chunk, StepAsk, StepNews, StepPlan, Stream};
use berth_sched::job::Signal;
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::ChildStdin;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::timeout;
use uuid::Uuid;

use super::pmi::{self, Gang};
use super::process::Pipe;
use super::tasks::{Place, Tasks, launch_failure};
use super::{Group, Mark};

/// Tasks block on their output once this much is unread, so a slow client costs no memory.
const MAX_CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 32 << 10;
const HOLD: Duration = Duration::from_secs(1);
/// A step whose client has not called for this long is killed.
const ABANDONED: Duration = Duration::from_secs(120);
/// How long to wait on a pipe that only a detached process can still have open.
const LAST_WORDS: Duration = Duration::from_millis(50);

#[derive(Default)]
pub(super) struct Step {
    state: watch::Sender<State>,
    /// How much the first task has been given, and its pipe.
    input: Mutex<(u64, Option<ChildStdin>)>,
    called: Notify,
}

#[derive(Default)]
struct State {
    /// `None` until they have started, and empty once they have ended.
    groups: Option<Vec<Mark>>,
    /// Unread output, after this many chunks that have been read.
    chunks: VecDeque<Chunk>,
    read: u64,
    exit_code: Option<i32>,
    broken: Option<String>,
    /// Whether the client has been told all there is.
    is_delivered: bool,
}

impl Step {
    /// Tells whether it had tasks to signal.
    pub(super) fn signal(&self, signal: Signal) -> bool {
        self.state.borrow().groups.iter().flatten().inspect(|group| group.signal(signal)).count() > 0
    }

    pub(super) async fn answer(&self, ask: StepAsk) -> StepNews {
        self.called.notify_one();
        let mut state = self.state.subscribe();
        let _ = state.wait_for(|state| state.groups.is_some()).await;
        match ask {
            StepAsk::Begin(_) => StepNews::Done,
            StepAsk::Signal(signal) => {
                self.signal(signal);
                StepNews::Done
            }
            StepAsk::Read { after } => {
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
                    return StepNews::Broken(how);
                }
                StepNews::Output {
                    chunks: state.chunks.iter().cloned().collect(),
                    exit_code: state.exit_code,
                }
            }
            StepAsk::Write { offset, bytes } => {
                let (taken, pipe) = &mut *self.input.lock().await;
                pipe.take_if(|_| bytes.is_empty());
                if let Some(open) = pipe.as_mut().filter(|_| offset == *taken) {
                    match timeout(HOLD, open.write(&bytes)).await {
                        Ok(Ok(count)) => *taken += count as u64,
                        Ok(Err(_)) => *pipe = None,
                        Err(_) => {}
                    }
                }
                StepNews::Taken(pipe.is_some().then_some(*taken))
            }
        }
    }

    pub(super) async fn run(self: Arc<Self>, id: Uuid, plan: StepPlan, tasks: &Tasks) {
        let (started, mut unstarted) = self.start(&plan, tasks);
        let (mut groups, sockets): (Vec<Group>, _) = started.into_iter().unzip();
        let pipes: Vec<_> = groups.iter_mut().map(Group::take_pipes).collect();
        let (mut pumps, marks) = (Vec::new(), groups.iter().filter_map(Group::mark).collect());
        for (rank, (input, outputs)) in (plan.first_rank..).zip(pipes) {
            if input.is_some() {
                self.input.lock().await.1 = input;
            }
            let streams = [Stream::Out, Stream::Err].into_iter().zip(outputs);
            pumps.extend(streams.filter_map(|(stream, pipe)| Some(self.pump(rank, stream, pipe?))));
        }
        self.state.send_modify(|state| state.groups = Some(marks));
        let running = async {
            let codes = join_all(groups.into_iter().map(|group| tasks.see_out(group))).await;
            unstarted = unstarted.or(codes.into_iter().max());
            self.state.send_modify(|state| state.groups = Some(Vec::new()));
        };
        let abandoned = async { while timeout(ABANDONED, self.called.notified()).await.is_ok() {} };
        let gang = Gang::new(id, (plan.first_rank..).take(plan.count as usize), plan.tasks);
        let blame = |how: Option<String>| {
            let how = how.filter(|_| tasks.minds(&gang));
            self.state.send_modify(|state| state.broken = state.broken.take().or(how));
        };
        let mpi = async {
            blame(Some(gang.serve(sockets, &tasks.status, &tasks.passed).await));
            std::future::pending().await
        };
        // Dropping the tasks kills them.
        tokio::select! {
            never = mpi => never,
            _ = async { tokio::join!(running, join_all(pumps)) } => {}
            () = abandoned => {}
        }
        blame(gang.desertion());
        self.input.lock().await.1 = None;
        tasks.status.send_modify(|status| status.fences.retain(|fence| fence.gang != id));
        self.state.send_modify(|state| {
            (state.groups, state.exit_code) = (Some(Vec::new()), unstarted.or(Some(137)))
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
    fn start(&self, plan: &StepPlan, tasks: &Tasks) -> (Vec<(Group, UnixStream)>, Option<i32>) {
        let spawn = |local_rank| {
            let place =
                Place { rank: plan.first_rank.saturating_add(local_rank), local_rank, tasks: plan.tasks };
            let mut command = tasks.command(&plan.command, &plan.environment, &plan.cwd, place)?;
            let input = if place.rank == 0 { Stdio::piped() } else { Stdio::null() };
            pmi::spawn(command.stdin(input).stdout(Stdio::piped()).stderr(Stdio::piped()), place)
        };
        match (0..plan.count).map(spawn).collect() {
            Ok(groups) => (groups, None),
            Err(error) => {
                let (code, why) = launch_failure(&plan.command, &plan.cwd, &error);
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

    async fn pump(&self, rank: u32, stream: Stream, mut pipe: Pipe) {
        let mut state = self.state.subscribe();
        while state.wait_for(|state| state.chunks.len() < MAX_CHUNKS).await.is_ok() {
            let mut bytes = Vec::with_capacity(CHUNK_BYTES);
            let silence = async {
                self.stopped().await;
                tokio::time::sleep(LAST_WORDS).await;
            };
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
