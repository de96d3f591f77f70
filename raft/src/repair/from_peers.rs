//! Repairs by a server whose Raft is not running, from a copy of another's ledger.

use std::collections::BTreeMap;
use std::io;
use std::io::Write;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::cluster::{Backup, Piece};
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

/// Longer than a leader takes to hear from the others and to commit an entry.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Repair {
    pub(crate) id: ServerId,
    pub(crate) shelf: SnapshotStore,
    pub(crate) peers: Peers,
    /// The addresses of the servers that it knows of.
    pub(crate) servers: BTreeMap<ServerId, String>,
}

/// A peer's ledger, which has been read through, and that peer's vote.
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
        &self.shelf.disk
    }

    /// Tries each peer once. A log that is whole stays, and any other is replaced.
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

    /// Any copy will do that reaches to where the log begins. A crash after any step leaves a log that is right.
    async fn replace_snapshot(&self, peer: &Peer, mut log: Log) -> io::Result<()> {
        let fetched = self.fetch(peer, false).await?;
        let purged = log.get_log_state().await?.last_purged_log_id;
        let reaches = |last: &LogId| purged.is_none_or(|purged| last.index >= purged.index);
        let last =
            fetched.meta.last_log_id.filter(reaches).ok_or_else(|| io::Error::other("it is behind"))?;
        let own = log.try_get_log_entries(last.index..=last.index).await?;
        // The copy's entry is committed, so one that differs from it never was, and nor is any after that.
        if own.first().is_some_and(|entry| entry.log_id != last) {
            self.disk().write(Edit::Truncate(last.index))?;
        }
        log.purge(last).await?;
        let snapshots = self.shelf.clone();
        let keep = move || {
            snapshots.disk.set_snapshot_aside();
            snapshots.keep(&fetched.meta, &*fetched.draft)
        };
        self.disk().offload(keep).await
    }

    async fn replace_log(&self, peer: &Peer) -> io::Result<()> {
        let Fetched { draft, meta, vote } = self.fetch(peer, true).await?;
        let snapshots = self.shelf.clone();
        let replace = move || {
            snapshots.keep(&meta, &*draft)?;
            Log::replace(&*snapshots.disk, Some(vote), meta.last_log_id)
        };
        self.disk().offload(replace).await
    }

    async fn fetch(&self, peer: &Peer, has_lost_its_log: bool) -> io::Result<Fetched> {
        let id = self.copy_id();
        let begin = BeginCopy { id, caller: self.id, has_lost_its_log };
        let vote = peer.call(&begin, CALL_TIMEOUT).await.map_err(explain)?;
        let draft = self.disk().draft()?;
        let mut offset = 0;
        loop {
            match peer.call(&FetchCopy(Backup { id, offset }), CALL_TIMEOUT).await.map_err(explain)? {
                Piece::NotYet => {}
                Piece::Gone => return Err(io::Error::other("it has dropped its copy")),
                Piece::Bytes(bytes) if bytes.is_empty() => break,
                Piece::Bytes(bytes) => {
                    draft.at(offset).write_all(&bytes)?;
                    offset += bytes.len() as u64;
                }
            }
        }
        let file = draft.clone();
        let (meta, _) = self.disk().offload(move || snapshot::read(file.at(0))).await?;
        Ok(Fetched { draft, meta, vote })
    }

    /// No earlier repair has used it. It takes no chance, so that a simulation can repeat it.
    fn copy_id(&self) -> Uuid {
        Uuid::from_u64_pair(self.id, berth_net::now().0)
    }
}

fn explain(error: RpcError) -> io::Error {
    match error {
        RpcError::NeedsUpgrade(_) => {
            io::Error::other("it runs 0.1.0, and must be upgraded before it can help")
        }
        _ => io::Error::other(error),
    }
}
