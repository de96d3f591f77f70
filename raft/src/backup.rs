//! Backups. A backup is a snapshot of the ledger that is written when an admin asks for it, and fetched in
//! chunks. A server that repairs itself fetches a copy of a peer's ledger in the same way.

use std::collections::BTreeMap;
use std::io;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::cluster::{Backup, BackupChunk};
use berth_net::{RpcError, lock};
use berth_sched::ledger::Ledger;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use crate::disk::Blob;
use crate::network::read_chunk;
use crate::{Replica, snapshot};

/// The most copies that may exist at once. Each takes as much disk space as a snapshot.
const MAX_COPIES: usize = 2;
/// How long a call waits for its copy to be written before it is told to ask again.
const POLL_TIMEOUT: Duration = Duration::from_secs(1);
/// A copy that nobody has asked for in this time is deleted.
const ABANDONED_AFTER: Duration = Duration::from_secs(20);

/// The copies of the ledger that are being written or fetched, by the ids that their callers chose.
pub(crate) type Copies = BTreeMap<Uuid, LedgerCopy>;

/// One copy of the ledger that a caller is fetching.
pub(crate) struct LedgerCopy {
    /// Resolves to the copy's temporary file once that has been written.
    file: Shared<BoxFuture<'static, Result<Arc<dyn Blob>, RpcError>>>,
    last_asked: Instant,
}

/// Reads the ledger in a backup, and verifies its checksums.
pub fn read_backup(file: impl Read) -> io::Result<Ledger> {
    snapshot::read(file).map(|(_, ledger)| ledger)
}

impl Replica {
    /// Answers an admin's [`Backup`] call. Only a leader that has caught up starts a copy, so the backup has
    /// every acknowledged write.
    pub(crate) async fn back_up(&self, call: Backup) -> Result<BackupChunk, RpcError> {
        if call.offset == 0 {
            self.catch_up().await?;
            self.begin_copy(call.id)?;
        }
        self.chunk_of_copy(call).await
    }

    /// Reads one chunk of a copy. The copy is deleted when its end is reached, or if it cannot be written or
    /// read.
    pub(crate) async fn chunk_of_copy(&self, Backup { id, offset }: Backup) -> Result<BackupChunk, RpcError> {
        let pending = match lock(&self.copies).get_mut(&id) {
            Some(copy) => {
                copy.last_asked = Instant::now();
                copy.file.clone()
            }
            None => return Ok(BackupChunk::Gone),
        };
        let Ok(file) = timeout(POLL_TIMEOUT, pending).await else { return Ok(BackupChunk::NotYet) };
        let read = async {
            read_chunk(&self.disk(), file?, offset).await.map_err(|error| self.backup_failed(&error))
        };
        let bytes = read.await.map(|(bytes, _)| bytes);
        let may_have_more = bytes.as_ref().is_ok_and(|bytes| !bytes.is_empty());
        if !may_have_more {
            lock(&self.copies).remove(&id);
        }
        bytes.map(BackupChunk::Bytes)
    }

    fn backup_failed(&self, error: &io::Error) -> RpcError {
        RpcError::Refused(format!("server {} cannot make a backup: {error}", self.id))
    }

    /// Starts to write a copy of this server's ledger in the background, unless one with this id exists.
    pub(crate) fn begin_copy(&self, id: Uuid) -> Result<(), RpcError> {
        let mut copies = lock(&self.copies);
        if copies.contains_key(&id) {
            return Ok(());
        }
        if copies.len() >= MAX_COPIES {
            return Err(RpcError::Refused(format!(
                "{MAX_COPIES} backups are under way; try again after them"
            )));
        }
        let file =
            tokio::spawn(self.clone().write_copy()).map(|joined| joined.map_err(RpcError::unavailable)?);
        copies.insert(id, LedgerCopy { file: file.boxed().shared(), last_asked: Instant::now() });
        let copies = self.copies.clone();
        tokio::spawn(async move {
            while lock(&copies).get(&id).is_some_and(|copy| copy.last_asked.elapsed() < ABANDONED_AFTER) {
                sleep(POLL_TIMEOUT).await;
            }
            lock(&copies).remove(&id);
        });
        Ok(())
    }

    /// Writes the ledger to a temporary file, in the format of a snapshot.
    async fn write_copy(self) -> Result<Arc<dyn Blob>, RpcError> {
        let shared = self.shared.clone();
        let write = move || {
            let (meta, contents) = shared.copy();
            let draft = shared.snapshots.disk.draft()?;
            snapshot::write(draft.at(0), &meta, contents)?;
            Ok(draft)
        };
        self.disk().offload(write).await.map_err(|error| self.backup_failed(&error))
    }
}
