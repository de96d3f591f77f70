//! Repairs by a server whose Raft is not running, from a copy of a peer's ledger.

use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::cluster::{Backup, BackupChunk};
use berth_net::{Peer, RpcError, ServerId};
use openraft::RaftLogReader;
use openraft::storage::RaftLogStorage;
use uuid::Uuid;

use super::{BeginCopy, FetchCopy};
use crate::disk::{Blob, Disk, Edit, is_damage};
use crate::log::Log;
use crate::network::Peers;
use crate::snapshot::SnapshotStore;
use crate::{LogId, SnapshotMeta, Vote, snapshot};

/// The timeout of a call to a peer. It is longer than a leader needs to collect the other servers' votes and
/// commit an entry.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// What a damaged server needs in order to repair itself from its peers.
pub(crate) struct Repair {
    pub(crate) id: ServerId,
    pub(crate) snapshots: SnapshotStore,
    pub(crate) peers: Peers,
    /// The address of each server that this one knows of, which may include itself.
    pub(crate) servers: BTreeMap<ServerId, String>,
}

/// A copy of a peer's ledger that has been fetched and verified, with that peer's vote.
struct Fetched {
    draft: Arc<dyn Blob>,
    meta: SnapshotMeta,
    vote: Vote,
}

impl Repair {
    pub(crate) fn has_peers(&self) -> bool {
        self.others().next().is_some()
    }

    fn others(&self) -> impl Iterator<Item = (ServerId, &str)> {
        self.servers.iter().filter(|(id, _)| **id != self.id).map(|(&id, address)| (id, address.as_str()))
    }

    fn disk(&self) -> &Arc<dyn Disk> {
        &self.snapshots.disk
    }

    /// Tries each peer once, until one repair succeeds. If the log is undamaged, only the snapshot is
    /// replaced; otherwise both are.
    pub(crate) async fn try_peers(&self) -> io::Result<()> {
        let disk = self.disk().clone();
        let log = match self.disk().offload(move || Log::open(disk, u64::MAX)).await {
            Ok(log) => Some(log),
            Err(error) if is_damage(&error) => None,
            Err(error) => return Err(error),
        };
        let mut failures = Vec::new();
        for (id, address) in self.others() {
            let peer = self.peers.get(address);
            let repaired = match log.clone() {
                Some(log) => self.replace_snapshot(&peer, log).await,
                None => self.replace_log(&peer).await,
            };
            match repaired {
                Ok(()) => {
                    let what = if log.is_some() { "snapshot" } else { "log" };
                    tracing::warn!(server = id, "repaired the {what} from a peer");
                    return Ok(());
                }
                Err(error) => failures.push(format!("server {id}: {error}")),
            }
        }
        Err(io::Error::other(failures.join("; ")))
    }

    /// Replaces the snapshot, and keeps the log. Any peer's copy will do if it covers all the entries that
    /// this log has purged. The steps are ordered so that a crash after any of them leaves a correct log.
    async fn replace_snapshot(&self, peer: &Peer, mut log: Log) -> io::Result<()> {
        let fetched = self.fetch(peer, false).await?;
        let purged = log.get_log_state().await?.last_purged_log_id;
        let reaches = |last: &LogId| purged.is_none_or(|purged| last.index >= purged.index);
        let last =
            fetched.meta.last_log_id.filter(reaches).ok_or_else(|| io::Error::other("it is behind"))?;
        let logged = log.try_get_log_entries(last.index..=last.index).await?;
        // The copy's last entry is committed. If this log has another entry at that index, then neither that
        // entry nor any after it was ever committed.
        if logged.first().is_some_and(|entry| entry.log_id != last) {
            self.disk().write(Edit::Truncate(last.index))?;
        }
        log.purge(last).await?;
        let snapshots = self.snapshots.clone();
        let keep = move || {
            snapshots.disk.set_snapshot_aside();
            snapshots.keep(&fetched.meta, &*fetched.draft)
        };
        self.disk().offload(keep).await
    }

    /// Replaces the snapshot by the leader's copy, and the log by an empty one with the leader's vote.
    async fn replace_log(&self, peer: &Peer) -> io::Result<()> {
        let Fetched { draft, meta, vote } = self.fetch(peer, true).await?;
        let snapshots = self.snapshots.clone();
        let replace = move || {
            snapshots.keep(&meta, &*draft)?;
            Log::replace(&*snapshots.disk, Some(vote), meta.last_log_id)
        };
        self.disk().offload(replace).await
    }

    /// Fetches a copy of a peer's ledger into a draft, and checks that it can be read.
    async fn fetch(&self, peer: &Peer, has_lost_its_log: bool) -> io::Result<Fetched> {
        let id = self.copy_id();
        let begin = BeginCopy { id, caller: self.id, has_lost_its_log };
        let vote = peer.call(&begin, CALL_TIMEOUT).await.map_err(explain)?;
        let draft = self.disk().draft()?;
        let mut offset = 0;
        loop {
            match peer.call(&FetchCopy(Backup { id, offset }), CALL_TIMEOUT).await.map_err(explain)? {
                BackupChunk::NotYet => {}
                BackupChunk::Gone => return Err(io::Error::other("it has dropped its copy")),
                BackupChunk::Bytes(bytes) if bytes.is_empty() => break,
                BackupChunk::Bytes(bytes) => {
                    draft.at(offset).write_all(&bytes)?;
                    offset += bytes.len() as u64;
                }
            }
        }
        let file = draft.clone();
        let (meta, _) = self.disk().offload(move || snapshot::read(file.at(0))).await?;
        Ok(Fetched { draft, meta, vote })
    }

    /// An id for a copy that no earlier repair has used. It is not random, so that a simulation can repeat
    /// it.
    fn copy_id(&self) -> Uuid {
        Uuid::from_u64_pair(self.id, berth_net::now().0)
    }
}

/// Converts a peer's error. `NeedsUpgrade` here means that the peer's release does not have the repair calls.
fn explain(error: RpcError) -> io::Error {
    match error {
        RpcError::NeedsUpgrade(_) => {
            io::Error::other("it runs 0.1.0, and must be upgraded before it can help")
        }
        _ => io::Error::other(error),
    }
}
