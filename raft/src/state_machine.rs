//! Raft's state machine: applies committed entries to the ledger, and builds and installs snapshots.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use berth_net::codec::Digest;
use berth_net::{ServerId, lock};
use berth_sched::ledger;
use berth_sched::ledger::{Command, Entry, Ledger, Reply, Response, StateChange};
use berth_sched::version::Version;
use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::{EntryPayload, RaftSnapshotBuilder};
use serde::{Deserialize, Serialize};
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::{Notify, watch};

use crate::compaction::SnapshotTrigger;
use crate::disk::Disk;
use crate::incarnation::Incarnation;
use crate::proposer::Proposal;
use crate::snapshot::{Contents, SnapshotData, SnapshotStore};
use crate::subscription::Subscriptions;
use crate::{LogEntry, LogId, Members, Snapshot, SnapshotMeta, Subscription, Types, Update, snapshot};

/// How many of the latest checkpoints are kept for audits.
const CHECKPOINTS_KEPT: usize = 16;
/// A log entry with no more than this [`weight`] is applied on Raft's own thread, because handing that
/// thread's tasks to another would take longer than the work.
const MAX_INLINE_WEIGHT: usize = 256;

/// What the state machine shares with the rest of its server. It outlives a Raft instance whose disk fails.
pub(crate) struct Shared {
    state: RwLock<State>,
    /// The last log index that has been applied.
    pub(crate) applied: watch::Sender<u64>,
    /// A copy of the ledger's revocations, for Raft's threads, which must never wait for the ledger's lock.
    pub(crate) revocations: Mutex<ledger::Revocations>,
    /// A copy of the ledger's format version, for the same threads.
    pub(crate) version: Mutex<Version>,
    pub(crate) snapshot_trigger: watch::Sender<SnapshotTrigger>,
    pub(crate) snapshots: SnapshotStore,
    pub(crate) incarnation: Incarnation,
    /// Notified if applying an entry panics, which openraft would not notice.
    pub(crate) panicked: Notify,
    observer: Option<ApplyObserver>,
}

/// A callback with which the simulation checks each command as it is applied.
pub(crate) type ApplyObserver = Arc<dyn Fn(Applied<'_>) + Send + Sync>;

/// Does work that may take long or wait for the ledger, while another thread takes over this thread's tasks.
/// On a runtime with one thread, as in the simulation, it just does the work.
pub fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// A rough measure of how long a command takes to apply. Any command whose cost is not known counts as too
/// heavy to apply inline.
fn weight(entry: &Entry) -> usize {
    match &entry.command {
        Command::Submit { .. } | Command::Report { .. } => 1,
        Command::Grant(grants) => grants.iter().map(|grant| grant.resources.len()).sum(),
        _ => MAX_INLINE_WEIGHT + 1,
    }
}

/// A command that has just been applied, as an observer sees it before the caller or any subscriber does.
pub struct Applied<'a> {
    /// The index of the command's log entry.
    pub index: u64,
    /// The command's position among those of its log entry.
    pub part: usize,
    /// The term of the command's log entry.
    pub term: u64,
    /// The command, or `None` for a log entry of Raft's own, such as a change of membership.
    pub entry: Option<&'a Entry>,
    /// The voters as of this log entry. There are two sets during joint consensus.
    pub voters: &'a [BTreeSet<ServerId>],
    pub response: &'a Response,
    pub events: &'a [StateChange],
    /// The ledger just after the command.
    pub ledger: &'a Ledger,
}

/// The ledger, and what must change under the same lock.
pub(crate) struct State {
    pub(crate) ledger: Ledger,
    /// The last log entry that the ledger has applied, and the membership as of that entry.
    meta: SnapshotMeta,
    /// The latest checkpoints with their log indexes, newest first.
    pub(crate) checkpoints: VecDeque<(u64, Checkpoint)>,
    /// When a snapshot replaces the ledger, this is replaced too, which ends every subscription.
    subscriptions: Subscriptions,
}

/// What a server found when it applied a `Checkpoint` command. An audit compares these between servers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    /// A digest of the whole ledger.
    pub digest: [u8; 16],
    /// The inconsistencies that the ledger's own audit found.
    pub problems: Vec<String>,
}

impl Shared {
    /// Starts from the snapshot on `disk`, or from an empty ledger if there is none.
    pub(crate) fn load(disk: Arc<dyn Disk>, observer: Option<ApplyObserver>) -> io::Result<Self> {
        let snapshots = SnapshotStore::new(disk);
        let (meta, ledger) = snapshots.load()?;
        let applied = watch::Sender::new(ledger.index());
        let incarnation = Incarnation::of(&ledger);
        Ok(Self {
            revocations: Mutex::new(ledger.revocations().clone()),
            version: Mutex::new(ledger.version()),
            snapshot_trigger: watch::Sender::default(),
            state: RwLock::new(State::new(meta, ledger)),
            applied,
            snapshots,
            incarnation,
            panicked: Notify::new(),
            observer,
        })
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Copies all that is needed to write a snapshot of the ledger as it is at this moment.
    pub(crate) fn copy(&self) -> (SnapshotMeta, Contents) {
        let state = self.read();
        (state.meta.clone(), Contents::of(&state.ledger))
    }

    /// Refreshes the copies of the revocations and the format version that Raft's threads read.
    fn update_copies(&self, ledger: &Ledger) {
        lock(&self.revocations).clone_from(ledger.revocations());
        *lock(&self.version) = ledger.version();
    }
}

impl State {
    fn new(meta: SnapshotMeta, ledger: Ledger) -> Self {
        Self { ledger, meta, checkpoints: VecDeque::new(), subscriptions: Subscriptions::new() }
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        self.subscriptions.open()
    }

    /// Applies one command. With `None`, for a log entry of Raft's own, it only advances the ledger's index.
    fn apply(&mut self, index: u64, entry: Option<&Entry>) -> io::Result<(Response, Vec<StateChange>)> {
        let Some(entry) = entry else {
            self.ledger.advance(index);
            return Ok((Ok(Reply::Done), Vec::new()));
        };
        let outcome = self.ledger.apply(index, entry);
        if matches!(entry.command, Command::Checkpoint) {
            let mut digest = Digest::default();
            snapshot::write(&mut digest, &SnapshotMeta::default(), Contents::of(&self.ledger))?;
            let checkpoint = Checkpoint { digest: digest.finish(), problems: self.ledger.audit() };
            self.checkpoints.truncate(CHECKPOINTS_KEPT - 1);
            self.checkpoints.push_front((index, checkpoint));
        }
        Ok(outcome)
    }
}

/// One Raft instance's view of the ledger. The ledger lives in memory; after a restart it is rebuilt from the
/// last snapshot and the log.
pub(crate) struct StateMachine {
    shared: Arc<Shared>,
    /// The last log entry that this Raft instance has applied, and the membership as of that entry.
    meta: SnapshotMeta,
}

impl StateMachine {
    /// Starts at the snapshot on the disk. If Raft is restarting after a disk failure, the ledger in memory
    /// may be further on, and then skips the entries that it has already. If a repair has brought a later
    /// snapshot, the ledger is loaded from that.
    pub(crate) fn open(shared: Arc<Shared>) -> io::Result<Self> {
        let meta = shared.snapshots.current()?.map(|snapshot| snapshot.meta).unwrap_or_default();
        let machine = Self { shared, meta };
        if machine.next_index() > machine.shared.read().ledger.index() + 1 {
            machine.adopt(machine.shared.snapshots.load()?.1);
        }
        Ok(machine)
    }

    /// The first log index that this Raft instance has not applied.
    pub(crate) fn next_index(&self) -> u64 {
        snapshot::next_index(&self.meta)
    }

    /// Replaces the ledger by one from a snapshot, unless the current ledger is further on.
    fn adopt(&self, ledger: Ledger) {
        let mut state = self.shared.write();
        let index = ledger.index();
        if index >= state.ledger.index() {
            self.shared.update_copies(&ledger);
            // The old ledger is freed only at the end of this block, after the lock has been released.
            let _old = std::mem::replace(&mut *state, State::new(self.meta.clone(), ledger));
            drop(state);
            self.shared.applied.send_replace(index);
        }
    }

    /// Applies one log entry, and returns a response for each of its commands.
    fn apply_one(&mut self, LogEntry { log_id, payload }: LogEntry) -> io::Result<Vec<Response>> {
        self.meta.last_log_id = Some(log_id);
        let entries = match payload {
            EntryPayload::Normal(Proposal(entries)) => entries,
            EntryPayload::Blank => Arc::default(),
            EntryPayload::Membership(members) => {
                self.meta.last_membership = Members::new(Some(log_id), members);
                Arc::default()
            }
        };
        let weight: usize = entries.iter().map(weight).sum();
        if let Ok(state) = self.shared.state.try_write()
            && weight + state.ledger.open_wait_count() <= MAX_INLINE_WEIGHT
        {
            return self.apply_all(state, log_id, &entries);
        }
        blocking(|| self.apply_all(self.shared.write(), log_id, &entries))
    }

    /// Applies the commands of one log entry under one lock, and then tells the subscribers.
    fn apply_all(
        &self,
        mut state: RwLockWriteGuard<'_, State>,
        log_id: LogId,
        entries: &[Entry],
    ) -> io::Result<Vec<Response>> {
        let index = log_id.index;
        let mut responses = Vec::new();
        let mut update = Update { index, applied: tokio::time::Instant::now(), events: Vec::new() };
        // After Raft has restarted, it replays entries that the ledger has applied already.
        if index <= state.ledger.index() && state.ledger.index() > 0 {
            return Ok(responses);
        }
        // An entry of Raft's own has no commands, but still takes one round to advance the ledger's index.
        for part in 0..entries.len().max(1) {
            let entry = entries.get(part);
            let (response, mut events) = state.apply(index, entry)?;
            if let Some(observer) = &self.shared.observer {
                observer(Applied {
                    index,
                    part,
                    term: log_id.leader_id.term,
                    entry,
                    voters: self.meta.last_membership.get_joint_config(),
                    response: &response,
                    events: &events,
                    ledger: &state.ledger,
                });
            }
            if entry.is_some_and(|entry| matches!(entry.command, Command::Members(_) | Command::Upgrade(_))) {
                self.shared.update_copies(&state.ledger);
            }
            update.events.append(&mut events);
            responses.push(response);
        }
        state.meta.last_log_id = Some(log_id);
        if state.meta.last_membership.log_id() != self.meta.last_membership.log_id() {
            state.meta.last_membership = self.meta.last_membership.clone();
        }
        state.subscriptions.send(update);
        let jobs = state.ledger.job_record_count();
        let backlog_bytes = state.ledger.backlog_bytes();
        drop(state);
        self.shared.applied.send_replace(index);
        self.shared.snapshot_trigger.send_modify(|trigger| trigger.count(entries, jobs, backlog_bytes));
        Ok(responses)
    }
}

impl RaftStateMachine<Types> for StateMachine {
    type SnapshotData = SnapshotData;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogId>, Members)> {
        Ok((self.meta.last_log_id, self.meta.last_membership.clone()))
    }

    async fn apply<S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin>(
        &mut self,
        mut entries: S,
    ) -> io::Result<()> {
        while let Some((entry, responder)) = entries.try_next().await? {
            let response =
                catch_unwind(AssertUnwindSafe(|| self.apply_one(entry))).unwrap_or_else(|panic| {
                    self.shared.panicked.notify_one();
                    std::panic::resume_unwind(panic)
                })?;
            if let Some(responder) = responder {
                responder.send(response);
            }
        }
        Ok(())
    }

    async fn try_create_snapshot_builder(&mut self, force: bool) -> Option<Builder> {
        // While a restarted Raft replays the log, the ledger is ahead of `meta`, and a snapshot would be
        // mislabelled.
        let has_replayed = *self.shared.applied.borrow() < self.next_index();
        if has_replayed || force { Some(self.get_snapshot_builder().await) } else { None }
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        let contents = Some(blocking(|| Contents::of(&self.shared.read().ledger)));
        self.shared.snapshot_trigger.send_modify(SnapshotTrigger::note_snapshot);
        Builder { meta: self.meta.clone(), contents, snapshots: self.shared.snapshots.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        self.meta = meta.clone();
        let snapshots = self.shared.snapshots.clone();
        let meta = meta.clone();
        let ledger = self.shared.snapshots.disk.offload(move || snapshots.install(&meta, data)).await?;
        blocking(|| self.adopt(ledger));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        if !matches!(self.shared.snapshots.current(), Ok(Some(_))) {
            self.shared.verify_snapshot().await;
        }
        self.shared.snapshots.current()
    }
}

/// Writes one snapshot, from a copy of the ledger that was taken when the builder was made.
pub(crate) struct Builder {
    meta: SnapshotMeta,
    /// The copy of the ledger, or `None` once it has been written.
    contents: Option<Contents>,
    snapshots: SnapshotStore,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let contents =
            self.contents.take().ok_or_else(|| io::Error::other("the snapshot is built already"))?;
        let meta = self.meta.clone();
        let snapshots = self.snapshots.clone();
        self.snapshots.disk.offload(move || snapshots.save(meta, contents)).await
    }
}
