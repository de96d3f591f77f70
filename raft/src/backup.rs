//! A backup is a snapshot, made when an admin asks and fetched in pieces. A server that repairs itself fetches one too.

use std::collections::BTreeMap;
use std::io;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::cluster::{Backup, Piece};
use berth_net::{RpcError, lock};
use berth_sched::ledger::Ledger;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::time::{Instant, sleep, timeout};
use uuid::Uuid;

use crate::disk::Blob;
use crate::network::piece;
use crate::{Replica, snapshot};

/// Each takes as much of the disk as a snapshot.
const AT_ONCE: usize = 2;
const HOLD: Duration = Duration::from_secs(1);
/// A copy that nobody has asked for in this time is dropped.
const ABANDONED: Duration = Duration::from_secs(20);

type Making = Shared<BoxFuture<'static, Result<Arc<dyn Blob>, RpcError>>>;
/// The copies that are being fetched, and when each was last asked for.
pub(crate) type Copies = BTreeMap<Uuid, (Making, Instant)>;

/// Reads a backup, and checks every byte.
pub fn read_backup(file: impl Read) -> io::Result<Ledger> {
    snapshot::read(file).map(|(_, ledger)| ledger)
}

impl Replica {
    pub(crate) async fn back_up(&self, call: Backup) -> Result<Piece, RpcError> {
        if call.offset == 0 {
            self.catch_up().await?;
            self.begin_copy(call.id)?;
        }
        self.piece_of_copy(call).await
    }

    pub(crate) async fn piece_of_copy(&self, Backup { id, offset }: Backup) -> Result<Piece, RpcError> {
        let renew = |(making, asked): &mut (Making, Instant)| {
            *asked = Instant::now();
            making.clone()
        };
        let Some(making) = lock(&self.copies).get_mut(&id).map(renew) else { return Ok(Piece::Gone) };
        let Ok(made) = timeout(HOLD, making).await else { return Ok(Piece::NotYet) };
        let read = async { piece(&self.disk(), made?, offset).await.map_err(|error| self.failed(&error)) };
        let bytes = read.await.map(|(bytes, _)| bytes);
        if !bytes.as_ref().is_ok_and(|bytes| !bytes.is_empty()) {
            lock(&self.copies).remove(&id);
        }
        bytes.map(Piece::Bytes)
    }

    fn failed(&self, error: &io::Error) -> RpcError {
        RpcError::Refused(format!("server {} cannot make a backup: {error}", self.id))
    }

    pub(crate) fn begin_copy(&self, id: Uuid) -> Result<(), RpcError> {
        let mut copies = lock(&self.copies);
        if copies.contains_key(&id) {
            return Ok(());
        }
        if copies.len() >= AT_ONCE {
            return Err(RpcError::Refused(format!("{AT_ONCE} backups are under way; try again after them")));
        }
        let making = tokio::spawn(self.clone().copy()).map(|made| made.map_err(RpcError::unavailable)?);
        copies.insert(id, (making.boxed().shared(), Instant::now()));
        let copies = self.copies.clone();
        tokio::spawn(async move {
            while lock(&copies).get(&id).is_some_and(|(_, asked)| asked.elapsed() < ABANDONED) {
                sleep(HOLD).await;
            }
            lock(&copies).remove(&id);
        });
        Ok(())
    }

    async fn copy(self) -> Result<Arc<dyn Blob>, RpcError> {
        let shared = self.shared.clone();
        let write = move || {
            let (meta, contents) = shared.copy();
            let draft = shared.shelf.disk.draft()?;
            snapshot::write(draft.at(0), &meta, contents).map(|()| draft)
        };
        self.disk().offload(write).await.map_err(|error| self.failed(&error))
    }
}
