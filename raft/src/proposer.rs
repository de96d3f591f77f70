//! Group commit: the commands that arrive while the last are being committed go into one log entry.

use std::fmt;
use std::time::Duration;

use berth_net::RpcError;
use berth_net::codec::MAX_FRAME;
use berth_sched::job::dedup;
use berth_sched::ledger::{Command, Entry, Reply, RequestKey};
use openraft::impls::ProgressResponder;
use openraft::type_config::alias::CommittedLeaderIdOf;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use crate::replica::{QUORUM_TIMEOUT, no_quorum};
use crate::{Replica, Types, stored};

/// Leaves room in a frame for the entries that travel with it.
const MAX_COMMAND_BYTES: usize = MAX_FRAME / 2;
/// These bound how long one log entry keeps readers from the ledger. A larger command travels alone.
const MAX_COMMANDS: usize = 1024;
const MAX_BYTES: usize = 4 << 20;
const WORTH_A_SYNC: usize = 64;
const LONGEST_LINGER: Duration = Duration::from_millis(8);

/// The commands of one log entry.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal(#[serde(with = "dedup")] pub(crate) Vec<Entry>);

impl fmt::Display for Proposal {
    /// Leaves out the commands, which may hold a user's environment.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} commands", self.0.len())
    }
}

/// The queue of these is unbounded, but each has a caller that waits, and callers are bounded.
pub(crate) struct Waiting {
    entry: Entry,
    bytes: usize,
    /// It was decided under this leadership, and is not proposed under another.
    leader: CommittedLeaderIdOf<Types>,
    caller: oneshot::Sender<Result<(u64, Reply), RpcError>>,
}

impl Replica {
    /// Commits a command if this server leads. After an `Unavailable`, it may yet take effect.
    pub async fn propose(&self, request: Option<RequestKey>, command: Command) -> Result<Reply, RpcError> {
        self.propose_at(request, command).await.map(|(_, reply)| reply)
    }

    /// The same, with the entry's log index.
    pub async fn propose_at(
        &self,
        request: Option<RequestKey>,
        command: Command,
    ) -> Result<(u64, Reply), RpcError> {
        let leader =
            self.raft().as_leader().ok().filter(|_| self.status().leads).ok_or(RpcError::NotLeader)?;
        let entry = Entry { at: berth_net::now(), request, command };
        let (version, bytes) = stored::measure(&entry)?;
        // This keeps all that is new out of the log until every server can apply it.
        if !matches!(entry.command, Command::Upgrade(_)) {
            self.require(version).await?;
        }
        let (caller, outcome) = oneshot::channel();
        if bytes > MAX_COMMAND_BYTES {
            let most = MAX_COMMAND_BYTES >> 20;
            return Err(RpcError::Refused(format!("the request is larger than the limit of {most} MiB")));
        }
        let waiting = Waiting { entry, bytes, leader: leader.to_committed_leader_id(), caller };
        self.proposals.send(waiting).map_err(|_| RpcError::NotLeader)?;
        timeout(QUORUM_TIMEOUT, outcome).await.map_err(|_| no_quorum())?.map_err(|_| RpcError::NotLeader)?
    }

    /// One entry at a time. Each costs every server a sync, so they should be few.
    pub(crate) async fn gather(&self, mut queue: mpsc::UnboundedReceiver<Waiting>) {
        let mut next = None;
        while let Some(first) = if next.is_some() { next } else { queue.recv().await } {
            let batch;
            (batch, next) = fill(first, &mut queue);
            let began = Instant::now();
            self.write(batch).await;
            // Under a steady trickle, fuller entries save more than the wait costs. A lone command never waits.
            if (1..WORTH_A_SYNC).contains(&queue.len()) {
                sleep(began.elapsed().min(LONGEST_LINGER)).await;
            }
        }
    }

    async fn write(&self, mut batch: Vec<Waiting>) {
        batch.retain(|waiting| !waiting.caller.is_closed());
        let Some(leader) = batch.first().map(|first| first.leader) else { return };
        let (entries, callers): (_, Vec<_>) = batch.into_iter().map(|own| (own.entry, own.caller)).unzip();
        let raft = self.raft();
        let (responder, outcome) = ProgressResponder::complete_only();
        let write = async {
            let write = raft.write(Proposal(entries)).with_leader(leader);
            write.responder(responder).await.map_err(RpcError::unavailable)?;
            outcome.await.map_err(RpcError::unavailable)?.map_err(|_| RpcError::NotLeader)
        };
        match timeout(QUORUM_TIMEOUT, write).await.unwrap_or_else(|_| Err(no_quorum())) {
            Ok(written) => {
                for (caller, response) in callers.into_iter().zip(written.data) {
                    let _ =
                        caller.send(response.map(|reply| (written.log_id.index, reply)).map_err(Into::into));
                }
            }
            Err(error) => callers.into_iter().for_each(|caller| _ = caller.send(Err(error.clone()))),
        }
    }
}

/// What can go in one entry with the first, and the one that could not.
fn fill(first: Waiting, queue: &mut mpsc::UnboundedReceiver<Waiting>) -> (Vec<Waiting>, Option<Waiting>) {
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
