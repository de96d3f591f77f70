//! Replays logs that a release has applied, and compares the ledger after each entry with the digest that the
//! release recorded. Every later release must reach the same ledgers.
//!
//! To record a release, the simulation and the ledger's own tests write their logs to the folder that
//! `BERTH_LOGS` names. Only the logs that show a new kind of answer or event are kept.

use std::collections::BTreeSet;
use std::fs;
use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use berth_formats::{FORMAT, recording_folder, recordings, released_versions};
use berth_net::codec;
use berth_sched::ledger::{Entry, Ledger, Position, Response};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use serde_bytes::ByteBuf;

/// The longest log that is recorded. The replay takes a snapshot after each entry, so longer logs would make
/// it slow.
const MAX_ENTRIES: usize = 400;
const MAX_BYTES: u64 = 400_000;

/// One recorded entry: its log index, its encoded bytes, and the digest of the ledger after it.
type Step = (u64, ByteBuf, [u8; 4]);

#[derive(Default)]
struct Replay {
    ledger: Ledger,
    last_event: Position,
    /// The kinds of answer and event that the replay has produced so far.
    seen: BTreeSet<String>,
}

impl Replay {
    /// Applies an entry, and returns a digest of the whole ledger, of whether the command was refused, and of
    /// the ids of its events.
    fn apply(&mut self, index: u64, entry: &Entry) -> [u8; 4] {
        let (response, _) = self.ledger.apply(index, entry);
        let events = Vec::from_iter(self.ledger.event_log().after(self.last_event).unwrap());
        let ids = Vec::from_iter(events.iter().map(|event| event.position));
        self.last_event = ids.last().copied().unwrap_or(self.last_event);
        self.seen.extend(events.iter().map(|event| without_values(&event.text)));
        self.seen.insert(kind_of_answer(entry, &response));
        let records = Vec::from_iter(self.ledger.records());
        let digest = codec::digest(
            &FORMAT.at(self.ledger.version()).encode(&(records, response.is_ok(), ids)).unwrap(),
        );
        *digest.first_chunk().unwrap()
    }
}

fn without_values(text: &str) -> String {
    let words = text.split(' ').filter(|word| !word.contains(|c: char| c.is_numeric() || c == '`'));
    Vec::from_iter(words.take(10)).join(" ")
}

fn command_name(entry: &Entry) -> String {
    format!("{:?}", entry.command).chars().take_while(char::is_ascii_alphabetic).collect()
}

fn kind_of_answer(entry: &Entry, response: &Response) -> String {
    let refusal = response.as_ref().err().map(|refusal| without_values(&refusal.to_string()));
    format!("{} {refusal:?}", command_name(entry))
}

fn record(folder: &Path, to: &Path) {
    let mut files = Vec::from_iter(fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()));
    files.retain(|path| path.metadata().unwrap().len() <= MAX_BYTES);
    files.sort_by_key(|path| (path.metadata().unwrap().len(), path.clone()));
    let mut seen = BTreeSet::new();
    let mut logs = Vec::new();
    for path in files {
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let entries: Vec<(u64, Entry)> = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        let mut replay = Replay::default();
        let mut steps = Vec::<Step>::new();
        for (index, entry) in entries.iter().take(MAX_ENTRIES) {
            steps.push((*index, FORMAT.encode_lowest(entry).unwrap().into(), replay.apply(*index, entry)));
        }
        if name.starts_with("seed") || !replay.seen.is_subset(&seen) {
            seen.append(&mut replay.seen);
            logs.push((name, steps));
        }
    }
    let mut file = GzEncoder::new(File::create(to.join("logs.gz")).unwrap(), Compression::best());
    file.write_all(&FORMAT.encode(&logs).unwrap()).unwrap();
    file.finish().unwrap();
}

/// Replays one release's logs, and returns the names of all the commands in them.
fn replay(folder: &Path) -> BTreeSet<String> {
    let mut bytes = Vec::new();
    GzDecoder::new(File::open(folder.join("logs.gz")).unwrap()).read_to_end(&mut bytes).unwrap();
    let logs: Vec<(String, Vec<Step>)> = FORMAT.decode(&bytes).unwrap();
    let mut commands = BTreeSet::new();
    for (name, steps) in &logs {
        let mut replay = Replay::default();
        for (index, bytes, digest) in steps {
            let entry: Entry = FORMAT.decode(bytes).unwrap();
            assert_eq!(FORMAT.encode_lowest(&entry).unwrap(), **bytes, "entry {index} of {name}");
            assert!(
                replay.apply(*index, &entry) == *digest,
                "entry {index} of {name} has another effect than when it was recorded, and no version guards that: {:?}",
                entry.command
            );
            commands.insert(command_name(&entry));
        }
    }
    println!("{} logs with {} entries", logs.len(), logs.iter().map(|(_, steps)| steps.len()).sum::<usize>());
    commands
}

#[test]
fn recorded_logs_give_the_same_ledgers_and_event_ids() {
    if let (Some(logs), Some(folder)) = (std::env::var_os("BERTH_LOGS"), recording_folder()) {
        record(Path::new(&logs), &folder);
    }
    for version in released_versions() {
        let commands = replay(&recordings(version));
        // Format version 1 has 27 commands, and the logs must cover each.
        assert!(commands.len() >= 27, "{commands:?}");
    }
}
