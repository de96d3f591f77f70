//! PMI-1, by which an MPI program's tasks find one another (Flux RFC 13).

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
use super::tasks::Place;
use super::wire::Status;

const DESERTED: &str = "ended without MPI_Finalize";

/// A node may end just after a barrier whose end has yet to arrive here.
const BARRIER_PATIENCE: Duration = Duration::from_secs(5);

const MAX_LINE: u64 = 4096;
/// How many values each task may put, on average. It bounds what a job can make its supervisor store.
const VALUES_PER_TASK: usize = 64;

/// The tasks of a job, or of one step, on this node.
pub(super) struct PmiGroup {
    id: Uuid,
    /// The ranks that are here, and how many there are in all.
    ranks: Vec<u32>,
    pub(super) size: u32,
    board: watch::Sender<KeyValueStore>,
}

#[derive(Default)]
struct KeyValueStore {
    values: BTreeMap<String, String>,
    /// What has been put here since the last barrier, and how many tasks have reached the next.
    fresh: Vec<(String, String)>,
    arrived: usize,
    round: u32,
    /// The ranks that have begun to use PMI and not finished.
    active: BTreeSet<u32>,
    /// The first rank here to have ended, and whether all of another node's have.
    ended: Option<u32>,
    has_ended_node: bool,
}

/// The last barrier that each gang has passed on all its nodes, with everyone's values.
pub(super) type Passed = BTreeMap<Uuid, (u32, Vec<(String, String)>)>;

/// Starts a task, and returns the socket that it may speak PMI on.
pub(super) async fn spawn(mut birth: Spawn, place: Place) -> io::Result<(ProcessGroup, UnixStream)> {
    let (ours, theirs) = net::UnixStream::pair()?;
    let numbers = [("FD", theirs.as_raw_fd() as u32), ("RANK", place.rank), ("SIZE", place.tasks)];
    birth
        .variables
        .extend(numbers.map(|(name, number)| (format!("PMI_{name}").into(), number.to_string().into())));
    ours.set_nonblocking(true)?;
    // It returns only after exec, and the program may be on a file system that hangs.
    let group =
        tokio::task::spawn_blocking(move || birth.give(theirs.into()).map(ProcessGroup::led_by)).await??;
    Ok((group, UnixStream::from_std(ours)?))
}

impl PmiGroup {
    pub(super) fn new(id: Uuid, ranks: impl Iterator<Item = u32>, size: u32) -> Self {
        Self { id, ranks: ranks.collect(), size, board: watch::Sender::default() }
    }

    /// Once every task here has ended: how one left the others to wait for ever, if one did.
    pub(super) fn desertion(&self) -> Option<String> {
        self.board.borrow().active.first().map(|rank| format!("MPI rank {rank} {DESERTED}"))
    }

    /// Answers the tasks. It returns only if one has left the others to wait for ever, and says how.
    pub(super) async fn serve(
        &self,
        sockets: Vec<UnixStream>,
        status: &watch::Sender<Status>,
        passed: &watch::Sender<Passed>,
    ) -> String {
        let tasks = self.ranks.iter().zip(sockets).map(async |(rank, socket)| {
            self.converse(*rank, socket).await.map_err(|how| format!("MPI rank {rank} {how}"))
        });
        tokio::select! {
            Err(how) = try_join_all(tasks) => how,
            how = self.stuck_at_barrier() => how,
            never = self.hold_barriers(status, passed) => never,
        }
    }

    /// Another node's tasks have all ended.
    pub(super) fn note_ended_node(&self) {
        self.board.send_modify(|board| board.has_ended_node = true);
    }

    /// Waits until some task is at a barrier that a rank which has ended will never reach.
    async fn stuck_at_barrier(&self) -> String {
        let mut boards = self.board.subscribe();
        loop {
            let _ =
                boards.wait_for(|own| own.arrived > 0 && (own.ended.is_some() || own.has_ended_node)).await;
            let round = boards.borrow().round;
            if let Some(rank) = boards.borrow().ended {
                return format!("MPI rank {rank} ended while others wait for it at a barrier");
            }
            let passed = tokio::time::timeout(BARRIER_PATIENCE, boards.wait_for(|own| own.round > round));
            if passed.await.is_err() {
                return "another node's MPI ranks ended while these wait for them at a barrier".into();
            }
        }
    }

    /// Once all the tasks here are at a barrier, the agent takes their values to the other nodes and brings theirs back.
    async fn hold_barriers<T>(&self, status: &watch::Sender<Status>, passed: &watch::Sender<Passed>) -> T {
        let board = &self.board;
        let gang = self.id;
        let tasks = self.ranks.len() as u32;
        let size = self.size;
        for round in (0..).take_while(|_| tasks > 0) {
            let _ = board.subscribe().wait_for(|board| board.arrived == self.ranks.len()).await;
            let mut values = board.borrow().fresh.clone();
            if tasks < size {
                let barrier = Barrier {
                    gang,
                    round,
                    first_rank: self.ranks[0],
                    tasks,
                    size,
                    values: std::mem::take(&mut values),
                };
                status.send_modify(|status| status.fences.push(barrier));
                let _ = passed
                    .subscribe()
                    .wait_for(|passed| passed.get(&gang).is_some_and(|(own, _)| *own == round))
                    .await;
                passed.send_modify(|passed| values = passed.remove(&gang).unwrap_or_default().1);
                status.send_modify(|status| status.fences.retain(|barrier| barrier.gang != gang));
            }
            board.send_modify(|board| {
                board.values.extend(values);
                (board.fresh, board.arrived, board.round) = (Vec::new(), 0, round + 1);
            });
        }
        std::future::pending().await
    }

    async fn converse(&self, rank: u32, socket: UnixStream) -> Result<(), String> {
        let mut socket = BufReader::new(socket);
        let board = &self.board;
        loop {
            let mut line = String::new();
            if (&mut socket).take(MAX_LINE).read_line(&mut line).await.unwrap_or(0) == 0 {
                board.send_modify(|board| board.ended = board.ended.or(Some(rank)));
                return if board.borrow().active.contains(&rank) { Err(DESERTED.into()) } else { Ok(()) };
            }
            // A value is the rest of its line, spaces and all.
            let line = line.trim_end_matches('\n');
            let (head, value) = line.split_once(" value=").unwrap_or((line, ""));
            let field = |name| {
                head.split_whitespace().find_map(|pair| pair.split_once('=').filter(|(key, _)| *key == name))
            };
            let [command, key] = ["cmd", "key"].map(|name| field(name).map_or("", |(_, value)| value));
            board.send_if_modified(|board| match command {
                "init" => board.active.insert(rank),
                "finalize" => board.active.remove(&rank),
                _ => false,
            });
            let reply = match command {
                "init" => "response_to_init rc=0 pmi_version=1 pmi_subversion=1".into(),
                "get_maxes" => "maxes rc=0 kvsname_max=64 keylen_max=64 vallen_max=1024".into(),
                "get_appnum" => "appnum rc=0 appnum=0".into(),
                "get_universe_size" => format!("universe_size rc=0 size={}", self.size),
                "get_my_kvsname" => format!("my_kvsname rc=0 kvsname={}", self.id.simple()),
                "get" => match board.borrow().values.get(key) {
                    Some(value) => format!("get_result rc=0 value={value}"),
                    None => "get_result rc=-1 msg=no_such_key".into(),
                },
                "put" => format!("put_result rc={}", if self.put(key, value) { 0 } else { -1 }),
                "barrier_in" => {
                    let round = board.borrow().round;
                    board.send_modify(|board| board.arrived += 1);
                    let _ = board.subscribe().wait_for(|board| board.round > round).await;
                    "barrier_out rc=0".into()
                }
                "finalize" => "finalize_ack rc=0".into(),
                "abort" => return Err("called MPI_Abort".into()),
                _ => return Err(format!("sent a request that berth does not support: {line:.60}")),
            };
            let _ = socket.write_all(format!("cmd={reply}\n").as_bytes()).await;
        }
    }

    fn put(&self, key: &str, value: &str) -> bool {
        self.board.send_if_modified(|board| {
            let has_room = board.fresh.len() < VALUES_PER_TASK * self.ranks.len()
                && board.values.len() < VALUES_PER_TASK * self.size as usize;
            if has_room {
                board.values.insert(key.to_owned(), value.to_owned());
                board.fresh.push((key.to_owned(), value.to_owned()));
            }
            has_room
        })
    }
}
