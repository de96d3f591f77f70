//! A server for PMI-1, the protocol by which the ranks of an MPI program find one another (Flux RFC 13).
//!
//! Each task inherits a socket. It puts its addresses in a key-value store, waits at a barrier, and then gets
//! the addresses of the other ranks. At each barrier, the agents exchange the new values between nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net;
use std::time::Duration;

use berth_net::api::steps::Barrier;
use futures_util::future::try_join_all;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;
use uuid::Uuid;

use super::ProcessGroup;
use super::spawn::Spawn;
use super::variables::TaskRank;
use super::wire::Status;

const NO_FINALIZE: &str = "ended without MPI_Finalize";

/// How long ranks wait at a barrier after another node's tasks have ended. That node may have passed the
/// barrier and ended before the barrier's result arrived here.
const BARRIER_TIMEOUT: Duration = Duration::from_secs(5);

/// The most bytes to read as one request.
const MAX_LINE: u64 = 4096;
/// How many values each task may put, on average. This bounds the memory that a job can make its supervisor
/// use.
const VALUES_PER_TASK: usize = 64;

/// The PMI state of one MPI program on this node: either a job's tasks, or the tasks of one step.
pub(super) struct PmiGroup {
    /// The same on every node of the program. Messages between nodes call it `gang`.
    id: Uuid,
    /// The ranks that run on this node.
    ranks: Vec<u32>,
    /// The number of ranks on all nodes.
    pub(super) size: u32,
    store: watch::Sender<KeyValueStore>,
}

/// The values that ranks have put, and the progress of the local ranks through their barriers.
#[derive(Default)]
struct KeyValueStore {
    values: BTreeMap<String, String>,
    /// The values that local ranks have put since the last barrier, which other nodes have yet to receive.
    unshared: Vec<(String, String)>,
    /// The number of local ranks that wait at the current barrier.
    arrived: usize,
    /// The number of barriers that have been passed.
    round: u32,
    /// The local ranks that have sent `init` but not `finalize`.
    active: BTreeSet<u32>,
    /// The first local rank that closed its socket, which normally means that it has ended.
    ended_rank: Option<u32>,
    /// Whether all the tasks of some other node have ended.
    has_ended_node: bool,
}

/// For each [`PmiGroup`] id, the round of a barrier that all nodes have reached, and the values from all
/// nodes. The group removes its entry when it has taken the values.
pub(super) type PassedBarriers = BTreeMap<Uuid, (u32, Vec<(String, String)>)>;

/// Starts a task with a PMI socket, and returns its process group and the supervisor's end of the socket.
pub(super) async fn spawn(mut spawn: Spawn, rank: TaskRank) -> io::Result<(ProcessGroup, UnixStream)> {
    let (supervisor_end, task_end) = net::UnixStream::pair()?;
    for (name, number) in [("FD", task_end.as_raw_fd() as u32), ("RANK", rank.global), ("SIZE", rank.tasks)] {
        spawn.variables.push((format!("PMI_{name}").into(), number.to_string().into()));
    }
    supervisor_end.set_nonblocking(true)?;
    // `start` returns only after exec, and the program may be on a file system that hangs.
    let start = move || spawn.start(task_end.into()).map(ProcessGroup::led_by);
    let process_group = tokio::task::spawn_blocking(start).await??;
    Ok((process_group, UnixStream::from_std(supervisor_end)?))
}

impl PmiGroup {
    pub(super) fn new(id: Uuid, ranks: impl Iterator<Item = u32>, size: u32) -> Self {
        Self { id, ranks: ranks.collect(), size, store: watch::Sender::default() }
    }

    /// Call this after all local tasks have ended. If a rank ended without `MPI_Finalize`, which can leave
    /// the other ranks waiting for ever, it returns a message that names the rank.
    pub(super) fn missing_finalize(&self) -> Option<String> {
        self.store.borrow().active.first().map(|rank| format!("MPI rank {rank} {NO_FINALIZE}"))
    }

    /// Answers the tasks' requests. It returns only if the MPI program cannot go on, as when a rank aborts or
    /// ends early, and gives the reason. `sockets` has one socket for each local rank, in order.
    pub(super) async fn serve(
        &self,
        sockets: Vec<UnixStream>,
        status: &watch::Sender<Status>,
        passed: &watch::Sender<PassedBarriers>,
    ) -> String {
        let tasks = self.ranks.iter().zip(sockets).map(async |(rank, socket)| {
            self.serve_rank(*rank, socket).await.map_err(|reason| format!("MPI rank {rank} {reason}"))
        });
        tokio::select! {
            Err(reason) = try_join_all(tasks) => reason,
            reason = self.wait_until_stuck() => reason,
            never = self.run_barriers(status, passed) => never,
        }
    }

    /// Records that all tasks of another node have ended, and so will reach no more barriers.
    pub(super) fn note_ended_node(&self) {
        self.store.send_modify(|store| store.has_ended_node = true);
    }

    /// Waits until a local rank is at a barrier that an ended rank will never reach, and returns the reason.
    async fn wait_until_stuck(&self) -> String {
        let mut store = self.store.subscribe();
        let may_be_stuck =
            |store: &KeyValueStore| store.arrived > 0 && (store.ended_rank.is_some() || store.has_ended_node);
        loop {
            let _ = store.wait_for(may_be_stuck).await;
            let round = store.borrow().round;
            if let Some(rank) = store.borrow().ended_rank {
                return format!("MPI rank {rank} ended while others wait for it at a barrier");
            }
            let passed = tokio::time::timeout(BARRIER_TIMEOUT, store.wait_for(|store| store.round > round));
            if passed.await.is_err() {
                return "another node's MPI ranks ended while these wait for them at a barrier".into();
            }
        }
    }

    /// Completes one barrier after another, and never returns.
    ///
    /// When all local ranks have arrived and there are ranks on other nodes, the barrier is published in
    /// `status`. The agent then exchanges values with the other nodes, and the result arrives in `passed`.
    async fn run_barriers<T>(
        &self,
        status: &watch::Sender<Status>,
        passed: &watch::Sender<PassedBarriers>,
    ) -> T {
        let store = &self.store;
        let gang = self.id;
        let tasks = self.ranks.len() as u32;
        let size = self.size;
        if tasks == 0 {
            return std::future::pending().await;
        }
        for round in 0.. {
            let _ = store.subscribe().wait_for(|store| store.arrived == self.ranks.len()).await;
            let mut values = store.borrow().unshared.clone();
            if tasks < size {
                let barrier = Barrier {
                    gang,
                    round,
                    first_rank: self.ranks[0],
                    tasks,
                    size,
                    values: std::mem::take(&mut values),
                };
                status.send_modify(|status| status.barriers.push(barrier));
                let is_passed = |passed: &PassedBarriers| {
                    passed.get(&gang).is_some_and(|(passed_round, _)| *passed_round == round)
                };
                let _ = passed.subscribe().wait_for(is_passed).await;
                passed.send_modify(|passed| values = passed.remove(&gang).unwrap_or_default().1);
                status.send_modify(|status| status.barriers.retain(|barrier| barrier.gang != gang));
            }
            store.send_modify(|store| {
                store.values.extend(values);
                store.unshared = Vec::new();
                store.arrived = 0;
                store.round = round + 1;
            });
        }
        std::future::pending().await
    }

    /// Answers one rank until it closes its socket. An error says what the rank did to break the MPI program.
    async fn serve_rank(&self, rank: u32, socket: UnixStream) -> Result<(), String> {
        let mut socket = BufReader::new(socket);
        let store = &self.store;
        loop {
            let mut line = String::new();
            if (&mut socket).take(MAX_LINE).read_line(&mut line).await.unwrap_or(0) == 0 {
                store.send_modify(|store| store.ended_rank = store.ended_rank.or(Some(rank)));
                return if store.borrow().active.contains(&rank) { Err(NO_FINALIZE.into()) } else { Ok(()) };
            }
            // A request is a line of `name=text` fields. The `value` field comes last, and may contain
            // spaces.
            let line = line.trim_end_matches('\n');
            let (head, value) = line.split_once(" value=").unwrap_or((line, ""));
            let field = |wanted| {
                let mut fields = head.split_whitespace().filter_map(|pair| pair.split_once('='));
                fields.find(|(name, _)| *name == wanted).map_or("", |(_, text)| text)
            };
            let command = field("cmd");
            let key = field("key");
            store.send_if_modified(|store| match command {
                "init" => store.active.insert(rank),
                "finalize" => store.active.remove(&rank),
                _ => false,
            });
            let reply = match command {
                "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into(),
                "get_maxes" => "maxes rc=0 kvsname_max=64 keylen_max=64 vallen_max=1024".into(),
                "get_appnum" => "appnum rc=0 appnum=0".into(),
                "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
                "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.id.simple()),
                "get" => match store.borrow().values.get(key) {
                    Some(value) => format!("get_result rc=0 value={value}"),
                    None => "get_result rc=-1 msg=no_such_key".into(),
                },
                "put" => format!("put_result rc={}", if self.put(key, value) { 0 } else { -1 }),
                "barrier_in" => {
                    let round = store.borrow().round;
                    store.send_modify(|store| store.arrived += 1);
                    let _ = store.subscribe().wait_for(|store| store.round > round).await;
                    "barrier_out rc=0".into()
                }
                "finalize" => "finalize_ack rc=0".into(),
                "abort" => return Err("called MPI_Abort".into()),
                _ => return Err(format!("sent a request that berth does not support: {line:.60}")),
            };
            let _ = socket.write_all(format!("cmd={reply}\n").as_bytes()).await;
        }
    }

    /// Stores a value. Returns false if the program has already put as many values as it may.
    fn put(&self, key: &str, value: &str) -> bool {
        self.store.send_if_modified(|store| {
            let has_room = store.unshared.len() < VALUES_PER_TASK * self.ranks.len()
                && store.values.len() < VALUES_PER_TASK * self.size as usize;
            if has_room {
                store.values.insert(key.to_owned(), value.to_owned());
                store.unshared.push((key.to_owned(), value.to_owned()));
            }
            has_room
        })
    }
}
