//! The agent's directory: a record of each attempt that it has taken on, and jobs' output.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_net::api::{ReadOutput, Stream};
use berth_net::codec::{CodecError, Format};
use berth_net::{Fault, Turns};
use berth_sched::agent::Progress;
use berth_sched::job::{Attempt, Uid};
use futures_util::future::{OptionFuture, join_all};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::hooks::Variables;
use crate::rights::check_owner;
use crate::supervisor::wire::{self, Status};
use crate::supervisor::{Mark, Pen};

const RECORD: Format = Format { name: "attempt record", version: 1 };
const OUTPUT_CHUNK: u64 = 256 << 10;

pub(super) struct Spool {
    attempts: PathBuf,
    teardowns: PathBuf,
    results: PathBuf,
    output: PathBuf,
    syncs: Turns<Result<(), String>>,
}

/// Its existence alone keeps an attempt from starting twice, so only that is synced.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub(super) variables: Variables,
    pub(super) progress: Progress,
    pub(super) groups: Vec<Mark>,
    pub(super) pen: Option<Pen>,
    /// Whether its tasks may have been handed to the supervisor.
    pub(super) is_supervised: bool,
    /// Whether some of its processes have outlasted SIGKILL.
    pub(super) is_stuck: bool,
}

impl Record {
    /// Kills every process that it names.
    pub(super) async fn kill(&mut self, patience: Duration) {
        let (groups, pen) = (std::mem::take(&mut self.groups), self.pen.take());
        let kill = async {
            join_all(groups.iter().map(Mark::kill)).await;
            OptionFuture::from(pen.as_ref().map(Pen::empty)).await;
        };
        self.is_stuck |= tokio::time::timeout(patience, kill).await.is_err();
        OptionFuture::from(pen.as_ref().map(Pen::remove)).await;
    }

    fn may_be_running(&self) -> bool {
        self.is_supervised && !self.progress.has_ended()
    }

    /// A file has every state that was saved, and the last whole one counts. Anything after that is cut off.
    fn load(path: &Path) -> io::Result<Self> {
        let bytes = fs::read(path)?;
        let (mut rest, mut last) = (&bytes[..], None);
        loop {
            match RECORD.open(rest).and_then(|mut body| Ok((RECORD.next(&mut body)?, body))) {
                Ok((record, after)) => (last, rest) = (Some(record), after),
                Err(error @ CodecError::Version { found: 1.., .. }) if last.is_none() => {
                    return Err(error.into());
                }
                // A power cut may leave anything in it, and has ended its processes.
                Err(_) => break,
            }
        }
        if !rest.is_empty() {
            File::options().write(true).open(path)?.set_len((bytes.len() - rest.len()) as u64)?;
        }
        Ok(last.unwrap_or_default())
    }
}

/// The entries of a directory that are named for an attempt.
pub(super) fn attempts_in(dir: &Path) -> io::Result<Vec<Attempt>> {
    Ok(fs::read_dir(dir)?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

impl Spool {
    pub(super) fn open(dir: &Path) -> io::Result<Self> {
        let spool = Self {
            attempts: dir.join("attempts"),
            teardowns: dir.join("teardowns"),
            results: dir.join("results"),
            output: dir.join("output"),
            syncs: Turns::default(),
        };
        [&spool.attempts, &spool.teardowns, &spool.results, &spool.output]
            .into_iter()
            .try_for_each(fs::create_dir_all)?;
        File::open(dir)?.sync_all()?;
        Ok(spool)
    }

    /// The records of an earlier agent, once the hooks that it left running are dead.
    pub(super) async fn recover(&self, patience: Duration) -> io::Result<Vec<(Attempt, Record)>> {
        let mut records = Vec::new();
        for attempt in attempts_in(&self.attempts)? {
            let mut record = Record::load(&self.record_path(attempt))?;
            if !record.may_be_running() {
                record.kill(patience).await;
            }
            records.push((attempt, record));
        }
        for attempt in attempts_in(&self.teardowns)? {
            Record::load(&self.teardowns.join(attempt.to_string()))?.kill(patience).await;
            self.note_teardown(attempt, None)?;
        }
        Ok(records)
    }

    /// Records the hook that is tearing a share down, or that there is none any more.
    pub(super) fn note_teardown(&self, attempt: Attempt, hook: Option<Mark>) -> io::Result<()> {
        let path = self.teardowns.join(attempt.to_string());
        match hook {
            Some(mark) => {
                fs::write(path, RECORD.encode(&Record { groups: vec![mark], ..Record::default() })?)
            }
            None => fs::remove_file(path),
        }
    }

    fn record_path(&self, attempt: Attempt) -> PathBuf {
        self.attempts.join(attempt.to_string())
    }

    /// It appends, because making a file costs a short job more than all else that the agent does.
    pub(super) fn save(&self, attempt: Attempt, record: &Record) -> io::Result<()> {
        let (bytes, mut options) = (RECORD.encode(record)?, File::options());
        let mut file = options.append(true).create(true).open(self.record_path(attempt))?;
        let whole = file.metadata()?.len();
        // Nothing that came after a torn end could be read.
        file.write_all(&bytes).inspect_err(|_| _ = file.set_len(whole))
    }

    /// Makes the records saved so far outlast a power cut.
    pub(super) async fn sync(&self) -> io::Result<()> {
        let dir = self.attempts.clone();
        let sync = async { tokio::task::spawn_blocking(|| File::open(dir)?.sync_all()).await? };
        self.syncs
            .share(async { sync.await.map_err(|error| error.to_string()) })
            .await
            .map_err(io::Error::other)
    }

    pub(super) fn forget(&self, attempt: Attempt) -> io::Result<()> {
        let _ = fs::remove_file(self.result_path(attempt));
        fs::remove_file(self.record_path(attempt))
    }

    pub(super) fn result_path(&self, attempt: Attempt) -> PathBuf {
        self.results.join(attempt.to_string())
    }

    /// How an attempt's tasks ended, if the supervisor has left word.
    pub(super) fn result(&self, attempt: Attempt) -> Option<Status> {
        wire::FORMAT.decode(&fs::read(self.result_path(attempt)).ok()?).ok()
    }

    pub(super) fn output_path(&self, attempt: Attempt, stream: Stream) -> PathBuf {
        self.output.join(format!("{attempt}.{}", if stream == Stream::Out { "out" } else { "err" }))
    }

    /// A file without a name, for a hook's output.
    pub(super) fn scratch(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.output)
    }

    /// A file of output belongs to its job's user, so that is known for as long as the file is there.
    pub(super) fn read_output(&self, call: &ReadOutput, asker: Option<Uid>) -> Result<ByteBuf, Fault> {
        let mut file = match File::open(self.output_path(call.attempt, call.stream)) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(ByteBuf::new()),
            opened => opened.map_err(Fault::unavailable)?,
        };
        let found = file.metadata().map_err(Fault::unavailable)?;
        // It is handed over while it is empty.
        if found.len() == 0 {
            return Ok(ByteBuf::new());
        }
        check_owner(call.attempt.job, Uid(found.uid()), asker)?;
        let mut bytes = Vec::new();
        let read = file
            .seek(io::SeekFrom::Start(call.offset))
            .and_then(|_| file.take(OUTPUT_CHUNK).read_to_end(&mut bytes));
        read.map(|_| bytes.into()).map_err(Fault::unavailable)
    }

    /// Removes the output of jobs that the cluster has forgotten.
    pub(super) fn sweep_output(&self, keep_for: Duration) {
        for entry in fs::read_dir(&self.output).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
            let active = entry.path().file_stem().is_some_and(|attempt| self.attempts.join(attempt).exists());
            if age > Some(keep_for) && !active {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
