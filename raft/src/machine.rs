//! Applies committed entries to the ledger, and tells this server's listeners what changed.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use berth_net::codec;
use berth_sched::ledger::{Command, Event, Ledger, Record, Reply, Response};
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use serde::{Deserialize, Serialize};
use tokio::sync::broadcast::{self, error::TryRecvError};
use tokio::sync::watch;
use tokio::task::spawn_blocking;

use crate::snapshot::{self, SnapshotFile};
use crate::{LogEntry, LogId, Members, Proposal, Snapshot, SnapshotMeta, Types};

/// A listener that falls further behind than this starts again from the ledger.
const FEED_CAPACITY: usize = 1 << 14;
const CHECKPOINTS_KEPT: usize = 16;

/// What the state machine shares with the rest of its server.
pub(crate) struct Shared {
    state: RwLock<State>,
    pub(crate) applied: watch::Sender<u64>,
}

pub(crate) struct State {
    pub(crate) ledger: Ledger,
    pub(crate) checkpoints: VecDeque<(u64, Checkpoint)>,
    /// Replaced along with the ledger, which closes every feed.
    updates: broadcast::Sender<Arc<Update>>,
}

/// The events of one log entry.
#[derive(Debug)]
pub struct Update {
    pub index: u64,
    pub events: Vec<Event>,
}

/// A replica's account of itself at one log index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub digest: [u8; 16],
    pub problems: Vec<String>,
}

/// Every update after some state of the ledger, in order.
#[derive(Debug)]
pub struct Feed {
    updates: broadcast::Receiver<Arc<Update>>,
    peeked: Option<Arc<Update>>,
}

impl Feed {
    /// The updates applied so far, up to an index. `None` means that some are lost: start afresh.
    pub fn drain(&mut self, through: u64) -> Option<Vec<Arc<Update>>> {
        let mut updates = Vec::new();
        loop {
            match self.peeked.take().map_or_else(|| self.updates.try_recv(), Ok) {
                Ok(update) if update.index <= through => updates.push(update),
                Ok(update) => {
                    self.peeked = Some(update);
                    return Some(updates);
                }
                Err(TryRecvError::Empty) => return Some(updates),
                Err(TryRecvError::Closed | TryRecvError::Lagged(_)) => return None,
            }
        }
    }
}

impl Shared {
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn new(ledger: Ledger) -> Self {
        Self { ledger, checkpoints: VecDeque::new(), updates: broadcast::Sender::new(FEED_CAPACITY) }
    }

    pub(crate) fn feed(&self) -> Feed {
        Feed { updates: self.updates.subscribe(), peeked: None }
    }

    fn apply(&mut self, entry: &LogEntry) -> io::Result<Response> {
        let index = entry.log_id.index;
        let EntryPayload::Normal(Proposal(entry)) = &entry.payload else {
            self.ledger.advance(index);
            return Ok(Ok(Reply::Done));
        };
        let (response, events) = self.ledger.apply(index, entry);
        if matches!(entry.command, Command::Checkpoint) {
            let digest = codec::digest(&snapshot::encode(&SnapshotMeta::default(), self.ledger.records())?);
            self.checkpoints.truncate(CHECKPOINTS_KEPT - 1);
            self.checkpoints.push_front((index, Checkpoint { digest, problems: self.ledger.audit() }));
        }
        if !events.is_empty() {
            // It fails only when nobody listens.
            let _ = self.updates.send(Arc::new(Update { index, events }));
        }
        Ok(response)
    }
}

/// The ledger lives in memory. After a restart it is the last snapshot plus the log.
pub(crate) struct StateMachine {
    pub(crate) shared: Arc<Shared>,
    meta: SnapshotMeta,
    file: SnapshotFile,
}

impl StateMachine {
    pub(crate) fn open(dir: &Path) -> io::Result<Self> {
        let file = SnapshotFile::new(dir);
        let (meta, ledger) =
            file.read()?.map(|saved| snapshot::decode(&saved.snapshot)).transpose()?.unwrap_or_default();
        let applied = watch::Sender::new(ledger.index());
        Ok(Self { shared: Arc::new(Shared { state: RwLock::new(State::new(ledger)), applied }), meta, file })
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = Vec<u8>;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Members)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            let response = self.shared.write().apply(&entry)?;
            self.meta.last_log_id = Some(entry.log_id);
            if let EntryPayload::Membership(members) = entry.payload {
                self.meta.last_membership = Members::new(Some(entry.log_id), members);
            }
            self.shared.applied.send_replace(entry.log_id.index);
            if let Some(responder) = responder {
                responder.send(response);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder {
            meta: self.meta.clone(),
            records: self.shared.read().ledger.records().collect(),
            file: self.file.clone(),
        }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, bytes: Vec<u8>) -> io::Result<()> {
        let (file, snapshot) = (self.file.clone(), Snapshot { meta: meta.clone(), snapshot: bytes });
        let install = move || {
            let (_, ledger) = snapshot::decode(&snapshot.snapshot)?;
            file.write(&snapshot).map(|()| ledger)
        };
        let ledger = spawn_blocking(install).await??;
        let index = ledger.index();
        *self.shared.write() = State::new(ledger);
        self.meta = meta.clone();
        self.shared.applied.send_replace(index);
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        let file = self.file.clone();
        spawn_blocking(move || file.read()).await?
    }
}

/// Holds a copy of the records, so that entries are applied while they are encoded and written.
pub(crate) struct Builder {
    meta: SnapshotMeta,
    records: Vec<Record>,
    file: SnapshotFile,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Vec<u8>;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let (meta, records, file) = (self.meta.clone(), std::mem::take(&mut self.records), self.file.clone());
        let build = move || {
            let snapshot = Snapshot { snapshot: snapshot::encode(&meta, records)?, meta };
            file.write(&snapshot).map(|()| snapshot)
        };
        spawn_blocking(build).await?
    }
}
