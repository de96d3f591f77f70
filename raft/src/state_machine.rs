//! Applies committed entries to the ledger.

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

use crate::disk::Disk;
use crate::incarnation::Incarnation;
use crate::proposer::Proposal;
use crate::snapshot::{Contents, SnapshotData, SnapshotStore};
use crate::subscription::Subscriptions;
use crate::{LogEntry, LogId, Members, Snapshot, SnapshotMeta, Subscription, Types, Update, snapshot};

const CHECKPOINTS_KEPT: usize = 16;
/// An entry that weighs no more is applied on the thread of Raft, since handing it over would take longer.
const BRIEF: usize = 256;

/// What the state machine shares with the rest of its server. It outlives a Raft whose disk fails.
pub(crate) struct Shared {
    state: RwLock<State>,
    pub(crate) applied: watch::Sender<u64>,
    /// These two are copies, for Raft's threads, which never wait for the ledger.
    pub(crate) members: Mutex<ledger::Revocations>,
    pub(crate) version: Mutex<Version>,
    pub(crate) tally: watch::Sender<SnapshotTrigger>,
    pub(crate) shelf: SnapshotStore,
    pub(crate) incarnation: Incarnation,
    /// Rung if applying an entry panics, which openraft would not notice.
    pub(crate) panicked: Notify,
    witness: Option<ApplyObserver>,
}

pub(crate) type ApplyObserver = Arc<dyn Fn(Applied<'_>) + Send + Sync>;

/// How much that users have submitted the log may hold beyond the snapshot, and again behind it.
pub(crate) const LOG_BYTES: u64 = 64 << 20;

/// The commands applied since this process began, how many of those a snapshot covers, and the jobs that one would hold.
#[derive(Default)]
pub(crate) struct SnapshotTrigger {
    pub(crate) commands: u64,
    saved: u64,
    jobs: u64,
    /// The same three in bytes of what users have submitted.
    pub(crate) bytes: u64,
    saved_bytes: u64,
    held_bytes: u64,
}

impl SnapshotTrigger {
    /// A larger ledger waits longer, so that snapshots cost each command the same.
    pub(crate) fn is_snapshot_due(&self, least: u64) -> bool {
        self.commands - self.saved >= least.max(2 * self.jobs)
            || self.bytes - self.saved_bytes >= LOG_BYTES.max(2 * self.held_bytes)
    }
}

/// Does work that may take long, or wait for the ledger, while another thread takes over this one's tasks.
pub(crate) fn blocking<T>(work: impl FnOnce() -> T) -> T {
    match Handle::current().runtime_flavor() {
        RuntimeFlavor::MultiThread => tokio::task::block_in_place(work),
        _ => work(),
    }
}

/// Roughly, how long a command takes to apply.
fn weight(entry: &Entry) -> usize {
    match &entry.command {
        Command::Submit { .. } | Command::Report { .. } => 1,
        Command::Grant(grants) => grants.iter().map(|grant| grant.resources.len()).sum(),
        _ => BRIEF + 1,
    }
}

/// A command that has just been applied, before anyone is told.
pub struct Applied<'a> {
    pub index: u64,
    /// Its position among the commands of its log entry.
    pub part: usize,
    pub term: u64,
    /// `None` for Raft's own entries.
    pub entry: Option<&'a Entry>,
    /// As of this entry. There are two sets during a change.
    pub voters: &'a [BTreeSet<ServerId>],
    pub response: &'a Response,
    pub events: &'a [StateChange],
    pub ledger: &'a Ledger,
}

pub(crate) struct State {
    pub(crate) ledger: Ledger,
    /// The last entry that the ledger has, and the group as of that one.
    meta: SnapshotMeta,
    pub(crate) checkpoints: VecDeque<(u64, Checkpoint)>,
    /// Replaced along with the ledger, which closes every feed.
    feeds: Subscriptions,
}

/// A replica's account of itself at one log index.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Checkpoint {
    pub digest: [u8; 16],
    pub problems: Vec<String>,
}

impl Shared {
    pub(crate) fn load(disk: Arc<dyn Disk>, observer: Option<ApplyObserver>) -> io::Result<Self> {
        let snapshots = SnapshotStore::new(disk);
        let (meta, ledger) = snapshots.load()?;
        let applied = watch::Sender::new(ledger.index());
        let incarnation = Incarnation::of(&ledger);
        Ok(Self {
            members: Mutex::new(ledger.revocations().clone()),
            version: Mutex::new(ledger.version()),
            tally: watch::Sender::default(),
            state: RwLock::new(State::new(meta, ledger)),
            applied,
            shelf: snapshots,
            incarnation,
            panicked: Notify::new(),
            witness: observer,
        })
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.state.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.state.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// All that it takes to write a snapshot of the ledger as it is now.
    pub(crate) fn copy(&self) -> (SnapshotMeta, Contents) {
        let state = self.read();
        (state.meta.clone(), Contents::of(&state.ledger))
    }

    fn update_copies(&self, ledger: &Ledger) {
        lock(&self.members).clone_from(ledger.revocations());
        *lock(&self.version) = ledger.version();
    }
}

impl State {
    fn new(meta: SnapshotMeta, ledger: Ledger) -> Self {
        Self { ledger, meta, checkpoints: VecDeque::new(), feeds: Subscriptions::new() }
    }

    pub(crate) fn feed(&self) -> Subscription {
        self.feeds.open()
    }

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

/// The ledger lives in memory. After a restart it is the last snapshot plus the log.
pub(crate) struct StateMachine {
    shared: Arc<Shared>,
    meta: SnapshotMeta,
}

impl StateMachine {
    /// Starts from the snapshot. The ledger may be further on, and then it waits there for the log.
    pub(crate) fn open(shared: Arc<Shared>) -> io::Result<Self> {
        let meta = shared.shelf.current()?.map(|snapshot| snapshot.meta).unwrap_or_default();
        let machine = Self { shared, meta };
        if machine.next_index() > machine.shared.read().ledger.index() + 1 {
            machine.adopt(machine.shared.shelf.load()?.1);
        }
        Ok(machine)
    }

    pub(crate) fn next_index(&self) -> u64 {
        snapshot::next_index(&self.meta)
    }

    fn adopt(&self, ledger: Ledger) {
        let mut state = self.shared.write();
        let index = ledger.index();
        if index >= state.ledger.index() {
            self.shared.update_copies(&ledger);
            let _old = std::mem::replace(&mut *state, State::new(self.meta.clone(), ledger));
            drop(state);
            self.shared.applied.send_replace(index);
        }
    }

    fn apply_one(&mut self, LogEntry { log_id, payload }: LogEntry) -> io::Result<Vec<Response>> {
        self.meta.last_log_id = Some(log_id);
        let entries = match payload {
            EntryPayload::Normal(Proposal(entries)) => entries,
            EntryPayload::Blank => Vec::new(),
            EntryPayload::Membership(members) => {
                self.meta.last_membership = Members::new(Some(log_id), members);
                Vec::new()
            }
        };
        let weight: usize = entries.iter().map(weight).sum();
        match self.shared.state.try_write().ok().filter(|state| weight + state.ledger.waits() <= BRIEF) {
            Some(state) => self.apply_all(state, log_id, &entries),
            None => blocking(|| self.apply_all(self.shared.write(), log_id, &entries)),
        }
    }

    fn apply_all(
        &self,
        mut state: RwLockWriteGuard<'_, State>,
        log_id: LogId,
        entries: &[Entry],
    ) -> io::Result<Vec<Response>> {
        let index = log_id.index;
        let mut responses = Vec::new();
        let mut update = Update { index, events: Vec::new() };
        if index <= state.ledger.index() && state.ledger.index() > 0 {
            return Ok(responses);
        }
        for (part, entry) in (0..entries.len().max(1)).map(|part| (part, entries.get(part))) {
            let (response, mut events) = state.apply(index, entry)?;
            if let Some(observer) = &self.shared.witness {
                let term = log_id.leader_id.term;
                let voters = self.meta.last_membership.get_joint_config();
                let response = &response;
                let events = &events;
                let ledger = &state.ledger;
                observer(Applied { index, part, term, entry, voters, response, events, ledger });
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
        state.feeds.send(update);
        let jobs = state.ledger.records_of_jobs();
        let held_bytes = state.ledger.backlog_bytes();
        drop(state);
        self.shared.applied.send_replace(index);
        self.shared.tally.send_modify(|tally| {
            tally.commands += entries.len() as u64;
            tally.jobs = jobs;
            tally.bytes += entries.iter().map(Entry::submitted_bytes).sum::<u64>();
            tally.held_bytes = held_bytes;
        });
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
        let in_step = *self.shared.applied.borrow() < self.next_index();
        if in_step || force { Some(self.get_snapshot_builder().await) } else { None }
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        let contents = Some(blocking(|| Contents::of(&self.shared.read().ledger)));
        self.shared.tally.send_modify(|tally| {
            tally.saved = tally.commands;
            tally.saved_bytes = tally.bytes;
        });
        Builder { meta: self.meta.clone(), contents, shelf: self.shared.shelf.clone() }
    }

    async fn install_snapshot(&mut self, meta: &SnapshotMeta, data: SnapshotData) -> io::Result<()> {
        self.meta = meta.clone();
        let snapshots = self.shared.shelf.clone();
        let meta = meta.clone();
        let ledger = self.shared.shelf.disk.offload(move || snapshots.install(&meta, data)).await?;
        blocking(|| self.adopt(ledger));
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<Snapshot>> {
        if !matches!(self.shared.shelf.current(), Ok(Some(_))) {
            self.shared.verify_snapshot().await;
        }
        self.shared.shelf.current()
    }
}

pub(crate) struct Builder {
    meta: SnapshotMeta,
    /// `None` once it has been written.
    contents: Option<Contents>,
    shelf: SnapshotStore,
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = SnapshotData;

    async fn build_snapshot(&mut self) -> io::Result<Snapshot> {
        let contents =
            self.contents.take().ok_or_else(|| io::Error::other("the snapshot is built already"))?;
        let meta = self.meta.clone();
        let snapshots = self.shelf.clone();
        self.shelf.disk.offload(move || snapshots.save(meta, contents)).await
    }
}
