//! The crate's tests. This file has the commands and logs that they share, and the tests of the stored
//! formats. `cluster` runs several replicas in one process for the other files.

mod cluster;
mod damage;
mod faults;
mod formats;
mod founding;
mod growth;
mod repair;
mod version;

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::formats::graph::Uniform;
use berth_sched::graph::Inventory;
use berth_sched::job::{Environment, Spec, Uid};
use berth_sched::ledger::{Command, Entry, Ledger};
use berth_sched::request::Flags;
use berth_sched::time::Timestamp;
use openraft::storage::{RaftLogStorage, RaftLogStorageExt};
use openraft::testing::log::{StoreBuilder, Suite};
use openraft::vote::RaftLeaderId;
use openraft::{EntryPayload, RaftLogReader, StorageError};
use tempfile::TempDir;

use super::*;
use crate::disk::Directory;
use crate::log::Log;
use crate::state_machine::{Shared, StateMachine};

/// How long a test waits for something that must happen.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Makes an empty log and state machine for each case of openraft's storage suite.
struct Fresh;

impl StoreBuilder<Types, Log, StateMachine, TempDir> for Fresh {
    async fn build(&self) -> Result<(TempDir, Log, StateMachine), StorageError<Types>> {
        let dir = TempDir::new().unwrap();
        let disk = Arc::new(Directory::open(dir.path()).unwrap());
        let machine = StateMachine::open(Arc::new(Shared::load(disk.clone(), None).unwrap())).unwrap();
        let log = Log::open(disk, 0).unwrap();
        Ok((dir, log, machine))
    }
}

#[tokio::test]
async fn the_store_passes_openrafts_suite() {
    Runtime::scope(0, Suite::test_all(Fresh)).await.unwrap();
}

/// The command that installs a machine of one small node.
fn install() -> Command {
    let machine = Uniform { racks: 1, nodes: 1, cores: 2, gpus: 0, memory: 0, ssd: 1 << 30 };
    Command::Install(Inventory::parse(machine.to_toml().as_bytes()).unwrap())
}

/// A command that submits a job with an environment of about this many bytes.
fn submit(environment_bytes: usize) -> Command {
    let Command::Install(inventory) = install() else { unreachable!() };
    let flags = Flags::default();
    let graph = berth_sched::graph::Graph::new(inventory).unwrap();
    let spec = Spec {
        name: "a".into(),
        request: Arc::new(flags.request(&graph).unwrap()),
        limit: Some(Duration::from_secs(60)),
        urgency: 16,
        queue: "default".into(),
        tasks: vec![flags.task(vec!["true".into()])],
        cwd: "/".into(),
        ..Spec::default()
    };
    let mut environment = Environment::default();
    environment.push(b"A", &vec![b'x'; environment_bytes]);
    Command::Submit {
        user: Uid(1),
        spec: Arc::new(spec),
        conditions: Default::default(),
        environment: Arc::new(environment),
    }
}

/// A log entry with one command, in term 1.
fn entry(index: u64, command: Command) -> LogEntry {
    let proposal = Proposal::new(vec![Entry { admin: None, at: Timestamp(index), request: None, command }]);
    LogEntry { log_id: LogId::new(RaftLeaderId::new(1, 1), index), payload: EntryPayload::Normal(proposal) }
}

/// A log entry at index 3 with a batch of commands.
fn several(commands: impl IntoIterator<Item = Command>) -> LogEntry {
    let entries =
        commands.into_iter().map(|command| Entry { admin: None, at: Timestamp(3), request: None, command });
    LogEntry { payload: EntryPayload::Normal(Proposal::new(entries.collect())), ..entry(3, Command::Tick) }
}

#[test]
fn an_entry_stores_a_shared_environment_once() {
    let commands = || [submit(10_000), Command::Tick, submit(20_000), submit(10_000)];
    let bytes = stored::encode_entry(&several(commands())).unwrap();
    assert!((30_000..31_000).contains(&bytes.len()), "{}", bytes.len());
    let EntryPayload::Normal(Proposal(entries)) = stored::decode_entry(&bytes).unwrap().payload else {
        unreachable!()
    };
    assert!(entries.iter().map(|entry| entry.command.clone()).eq(commands()));
}

/// Whether sled's lock on a data directory is free. The last owner's threads release it a moment after the
/// log is dropped.
fn is_free(dir: &Path) -> bool {
    std::fs::File::open(dir.join("log/db")).map_or(true, |file| file.try_lock().is_ok())
}

/// Opens the log in a data directory, once its last owner has released it.
fn try_reopen(dir: &Path) -> std::io::Result<Log> {
    let deadline = std::time::Instant::now() + TIMEOUT;
    while !is_free(dir) && std::time::Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(1));
    }
    Log::open(Arc::new(Directory::open(dir)?), u64::MAX)
}

fn reopen(dir: &Path) -> Log {
    try_reopen(dir).unwrap()
}

#[tokio::test]
async fn large_entries_come_back_whole_and_leave_no_unsynced_blobs() {
    let dir = TempDir::new().unwrap();
    let mut log = reopen(dir.path());
    let entries: Vec<_> =
        (0..300).map(|index| entry(index, submit([10, 4000, 20_000, 300_000][index as usize % 4]))).collect();
    for batch in entries.chunks(7) {
        log.blocking_append(batch.to_vec()).await.unwrap();
    }
    log.purge(entries[99].log_id).await.unwrap();
    assert_eq!(std::fs::read_dir(dir.path().join("log/blobs")).unwrap().count(), 0);
    drop(log);

    let mut log = reopen(dir.path());
    let bytes = |entries: &[LogEntry]| {
        entries.iter().map(|entry| stored::encode_entry(entry).unwrap()).collect::<Vec<_>>()
    };
    assert!(bytes(&log.try_get_log_entries(..).await.unwrap()) == bytes(&entries[100..]));
    assert_eq!(log.get_log_state().await.unwrap().last_purged_log_id, Some(entries[99].log_id));
    assert!(log.limited_get_log_entries(100, 300).await.unwrap().len() < 20, "a message is capped by bytes");
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// `golden.hex` has log entries and a snapshot as format version 1 writes them, with their checksums and
/// framing.
#[test]
fn stored_bytes_do_not_change() {
    let mut ledger = Ledger::default();
    let mut records = Vec::new();
    for entry in [entry(1, install()), entry(2, submit(1))] {
        records.push(hex(&stored::encode_entry(&entry).unwrap()));
        let EntryPayload::Normal(Proposal(proposal)) = entry.payload else { unreachable!() };
        ledger.apply(entry.log_id.index, &proposal[0]).0.unwrap();
    }
    records.push(hex(&snapshot_of(&ledger)));
    records.push(hex(&stored::encode_entry(&several([1, 2, 1].map(submit))).unwrap()));
    assert_eq!(records.join("\n"), include_str!("golden.hex").trim_end());
}

fn snapshot_of(ledger: &Ledger) -> Vec<u8> {
    let mut bytes = Vec::new();
    snapshot::write(&mut bytes, &SnapshotMeta::default(), snapshot::Contents::of(ledger)).unwrap();
    bytes
}

#[test]
fn a_damaged_short_or_newer_snapshot_is_refused_by_name() {
    let whole = snapshot_of(&Ledger::default());
    let refusal = |bytes: &[u8]| snapshot::read(bytes).unwrap_err().to_string();
    for offset in 1..whole.len() {
        let mut bytes = whole.clone();
        bytes[offset] ^= 0x80;
        assert!(refusal(&bytes).starts_with("the block at offset"), "{offset}");
        assert!(refusal(&whole[..offset]).ends_with("is damaged or cut short"), "{offset}");
    }
    assert!(refusal(&[0; 4096]).starts_with("the block at offset 0"));
    assert!(snapshot::read(&[&[2], &whole[1..]].concat()[..]).is_err());
    assert!(refusal(&[7]).starts_with("the snapshot has format version 7"));
}
