//! Proposes commands, with group commit: one log entry is under way at a time, and the commands that arrive
//! meanwhile share the next entry.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_net::codec::MAX_FRAME;
use berth_sched::job::dedup;
use berth_sched::ledger::{Command, Entry, Reply, RequestKey};
use berth_sched::version::Version;
use openraft::impls::ProgressResponder;
use openraft::type_config::alias::CommittedLeaderIdOf;
use serde::{Deserialize, Deserializer, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::disk::encoding;
use crate::replica::{QUORUM_TIMEOUT, no_quorum};
use crate::{Replica, Types};

/// The most bytes in one command. Half a frame leaves room for the other entries of the same AppendEntries
/// call.
const MAX_COMMAND_BYTES: usize = MAX_FRAME / 2;
/// The most commands in one log entry. This bounds how long applying an entry keeps readers from the ledger.
const MAX_COMMANDS: usize = 1024;
/// The most bytes of commands in one log entry, except that a larger command gets an entry to itself.
const MAX_BYTES: usize = 4 << 20;
/// If some commands are queued after a commit, but fewer than this many, the proposer waits a little for
/// more.
const WORTH_A_SYNC: usize = 64;
/// The proposer waits for more commands this many times as long as the last commit took, up to [`MAX_LINGER`].
const LINGER_FACTOR: u32 = 3;
const MAX_LINGER: Duration = Duration::from_millis(16);

tokio::task_local! {
    /// The name of the admin whose call the current task is answering.
    static ADMIN: String;
}

/// Runs `work` for an admin, so that each command which it proposes enters the log of admins' actions under this
/// name. The name goes in the command's own entry, so no failover can part the two.
pub async fn as_admin<T>(name: String, work: impl Future<Output = T>) -> T {
    ADMIN.scope(name, work).await
}

/// The commands of one log entry. The log, the state machine and each follower's call share one copy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal(
    #[serde(serialize_with = "dedup::serialize", deserialize_with = "read_commands")]
    pub(crate)  Arc<Vec<Entry>>,
);

impl Proposal {
    pub(crate) fn new(commands: Vec<Entry>) -> Self {
        Self(Arc::new(commands))
    }
}

fn read_commands<'de, D: Deserializer<'de>>(from: D) -> Result<Arc<Vec<Entry>>, D::Error> {
    dedup::deserialize(from).map(Arc::new)
}

impl fmt::Display for Proposal {
    /// Shows only the number of commands, because they may contain a user's environment.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} commands", self.0.len())
    }
}

/// A command that waits for its log entry. The queue of these has no bound of its own, but each has a caller
/// who waits, and the number of callers is bounded.
pub(crate) struct QueuedCommand {
    entry: Entry,
    /// The command's encoded size.
    bytes: usize,
    /// The leader and term in which the command was decided. It is never proposed in another term.
    leader: CommittedLeaderIdOf<Types>,
    /// Takes the index of the command's log entry, and the ledger's reply.
    reply_tx: oneshot::Sender<Result<(u64, Reply), RpcError>>,
}

impl Replica {
    /// Commits a command if this server leads, and returns the ledger's reply. After
    /// [`RpcError::Unavailable`], the command may still take effect. With a `request` key, the ledger answers
    /// a repeat with the first reply.
    pub async fn propose(&self, request: Option<RequestKey>, command: Command) -> Result<Reply, RpcError> {
        self.propose_at(request, command).await.map(|(_, reply)| reply)
    }

    /// Commits a command like [`Self::propose`], and also returns the index of its log entry.
    pub async fn propose_at(
        &self,
        request: Option<RequestKey>,
        command: Command,
    ) -> Result<(u64, Reply), RpcError> {
        let leader = match self.raft().as_leader() {
            Ok(leader) if self.status().leads => leader.to_committed_leader_id(),
            _ => return Err(RpcError::NotLeader),
        };
        let is_logged =
            |_: &String| self.version() >= Version(2) && command.describe_admin_action().is_some();
        let admin = ADMIN.try_with(Clone::clone).ok().filter(is_logged);
        let entry = Entry { at: berth_net::now(), request, command, admin };
        let (version, bytes) = encoding::measure(&entry)?;
        // A command that needs a later format version stays out of the log until every server can apply it.
        if !matches!(entry.command, Command::Upgrade(_)) {
            self.require(version).await?;
        }
        if bytes > MAX_COMMAND_BYTES {
            let limit = MAX_COMMAND_BYTES >> 20;
            return Err(RpcError::Refused(format!("the request is larger than the limit of {limit} MiB")));
        }
        let (reply_tx, reply_rx) = oneshot::channel();
        let queued = QueuedCommand { entry, bytes, leader, reply_tx };
        self.proposals.send(queued).map_err(|_| RpcError::NotLeader)?;
        let reply = timeout(QUORUM_TIMEOUT, reply_rx).await.map_err(|_| no_quorum())?;
        reply.map_err(|_| RpcError::NotLeader)?
    }

    /// Commits the queued commands in batches, one log entry at a time, until the queue is closed. Each entry
    /// costs every server a sync, so there should be few of them.
    pub(crate) async fn run_proposer(&self, mut queue: mpsc::UnboundedReceiver<QueuedCommand>) {
        let mut left_over = None;
        loop {
            if left_over.is_none() {
                left_over = queue.recv().await;
            }
            let Some(first) = left_over else { return };
            let (batch, next) = fill_batch(first, &mut queue);
            left_over = next;
            let began = Instant::now();
            self.commit_batch(batch).await;
            // When commands come in a steady trickle, fuller entries save more than this wait costs. A lone
            // command finds the queue empty here, and so never waits.
            if (1..WORTH_A_SYNC).contains(&queue.len()) {
                sleep((LINGER_FACTOR * began.elapsed()).min(MAX_LINGER)).await;
            }
        }
    }

    /// Commits one log entry, and sends each caller its own reply. Commands whose callers have given up are
    /// left out.
    async fn commit_batch(&self, mut batch: Vec<QueuedCommand>) {
        batch.retain(|queued| !queued.reply_tx.is_closed());
        let Some(leader) = batch.first().map(|first| first.leader) else { return };
        let (entries, callers): (_, Vec<_>) =
            batch.into_iter().map(|queued| (queued.entry, queued.reply_tx)).unzip();
        let began = Instant::now();
        let raft = self.raft();
        let (responder, outcome) = ProgressResponder::complete_only();
        let write = async {
            let write = raft.write(Proposal::new(entries)).with_leader(leader);
            write.responder(responder).await.map_err(RpcError::unavailable)?;
            outcome.await.map_err(RpcError::unavailable)?.map_err(|_| RpcError::NotLeader)
        };
        match timeout(QUORUM_TIMEOUT, write).await.unwrap_or_else(|_| Err(no_quorum())) {
            Ok(written) => {
                self.measurements().commit.observe(began.elapsed(), 1);
                let index = written.log_id.index;
                for (caller, response) in callers.into_iter().zip(written.data) {
                    let _ = caller.send(response.map(|reply| (index, reply)).map_err(RpcError::from));
                }
            }
            Err(error) => {
                for caller in callers {
                    let _ = caller.send(Err(error.clone()));
                }
            }
        }
    }
}

/// Takes the queued commands that can share a log entry with `first`. Returns that batch, and the command
/// that was taken from the queue but did not fit, if any.
fn fill_batch(
    first: QueuedCommand,
    queue: &mut mpsc::UnboundedReceiver<QueuedCommand>,
) -> (Vec<QueuedCommand>, Option<QueuedCommand>) {
    let mut bytes = first.bytes;
    let mut batch = vec![first];
    while let Ok(next) = queue.try_recv() {
        bytes += next.bytes;
        if batch.len() == MAX_COMMANDS || bytes > MAX_BYTES || next.leader != batch[0].leader {
            return (batch, Some(next));
        }
        batch.push(next);
    }
    (batch, None)
}
