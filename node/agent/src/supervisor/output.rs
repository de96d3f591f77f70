//! Carries the output of an attempt's tasks to its files.
//!
//! Tasks write to pipes. With the file itself, `> /dev/stdout` would empty it, several tasks would tear one another's
//! lines, and one job could fill the agent's disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use berth_net::lock;
use berth_sched::job::{JobKind, Output};
use berth_sched::text::units::{GIB, MIB, format_size};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_blocking};

use super::wire::{Destination, LaunchSpec};
use super::{Owner, pipes};

const READ_BYTES: usize = 64 << 10;

/// A longer line is passed on in parts.
const LONGEST_LINE: usize = 1 << 20;

/// Only a process that has escaped its job can write more than this once the job's are dead.
const LAST_BYTES: usize = 2 << 20;

/// A kept file may have this much, and no more than half of what it leaves free.
const MOST_KEPT: u64 = 10 * GIB;

/// It grows beyond its first bytes only while the disk has this much free. Its last bytes are kept too.
const LEAST_FREE: u64 = 32 * MIB;
const ALWAYS_KEPT: usize = 64 << 10;

/// One file of output.
struct Sink {
    file: File,
    path: PathBuf,
    /// For a file that the user has named. Writing as that user makes quotas count.
    owner: Option<Owner>,
    /// Whether a client takes it for the job's whole output, so that leaving some out would be a wrong result.
    is_attached: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    written: u64,
    is_mid_line: bool,
    /// Once a kept file has no more room: how much has come since, and the last of that.
    cut: Option<(u64, VecDeque<u8>)>,
}

pub(super) struct Outputs {
    /// For standard output and standard error, which may be the same.
    sinks: [Option<Arc<Sink>>; 2],
    /// Whether other tasks write there too, so that only whole lines may be passed on.
    is_shared: bool,
    pumps: Mutex<JoinSet<()>>,
    is_over: watch::Sender<bool>,
    failure: watch::Sender<Option<String>>,
}

impl Sink {
    /// It may block.
    fn open(plan: &LaunchSpec, destination: &Destination) -> io::Result<Option<Arc<Self>>> {
        let (path, opened, owner) = match destination {
            Destination::Nowhere => return Ok(None),
            Destination::Kept(path) => (path, File::options().append(true).open(path), None),
            Destination::Named(path) => {
                let opened = plan.owner.append_to(path, plan.launch.environment.umask);
                (path, opened, Some(plan.owner.clone()))
            }
        };
        let file = opened.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))?;
        let is_attached = plan.launch.spec.output == Output::Split;
        Ok(Some(Arc::new(Self { file, path: path.clone(), owner, is_attached, state: Mutex::default() })))
    }

    fn is_regular(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.is_file())
    }

    fn has_room(&self, size: u64) -> bool {
        if size <= ALWAYS_KEPT as u64 {
            return true;
        }
        let free = rustix::fs::fstatvfs(&self.file).map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        size <= MOST_KEPT && free.is_ok_and(|free| free >= LEAST_FREE && size <= free / 2)
    }

    fn write(&self, state: &mut State, bytes: &[u8]) -> io::Result<()> {
        let write = || (&self.file).write_all(bytes);
        self.owner.as_ref().map_or_else(write, |owner| owner.act(write))?;
        state.written += bytes.len() as u64;
        state.is_mid_line = bytes.last().map_or(state.is_mid_line, |&last| last != b'\n');
        Ok(())
    }

    fn write_note(&self, state: &mut State, text: &str) -> io::Result<()> {
        let start = if state.is_mid_line { "\n" } else { "" };
        self.write(state, format!("{start}berth: {text}\n").as_bytes())
    }

    /// It may block.
    fn append(&self, bytes: &[u8]) -> Result<(), String> {
        let state = &mut *lock(&self.state);
        let is_kept = self.owner.is_none();
        if is_kept && state.cut.is_none() && !self.has_room(state.written + bytes.len() as u64) {
            let size = format_size(state.written / MIB * MIB);
            let why = format!("this node can keep no more than {size} of its output");
            if self.is_attached {
                return Err(format!("{why}; use --pipe or --output"));
            }
            let _ = self.write_note(state, &format!("{why}, so only its end will follow; use --output"));
            state.cut = Some((0, VecDeque::new()));
        }
        if let Some((count, tail)) = &mut state.cut {
            *count += bytes.len() as u64;
            tail.extend(bytes);
            tail.drain(..tail.len().saturating_sub(ALWAYS_KEPT));
            return Ok(());
        }
        self.write(state, bytes).map_err(|error| format!("cannot write {}: {error}", self.path.display()))
    }

    /// Adds the end of what was cut, and then a line of berth's own. It may block.
    fn note(&self, text: Option<&str>) {
        let state = &mut *lock(&self.state);
        if let Some((count, mut tail)) = state.cut.take() {
            let _ = self.write_note(state, &format!("{} bytes are left out here", count - tail.len() as u64));
            let _ = self.write(state, tail.make_contiguous());
        }
        if let Some(text) = text {
            let _ = self.write_note(state, text);
        }
    }
}

impl Outputs {
    pub(super) async fn open(plan: Arc<LaunchSpec>) -> io::Result<Self> {
        let is_shared = plan.launch.tasks > 1 && plan.launch.spec.kind == JobKind::Tasks;
        let is_named = plan.output.iter().any(|own| matches!(own, Destination::Named(_)));
        let open = move || {
            let [stdout, stderr] = &plan.output;
            let first = Sink::open(&plan, stdout)?;
            let second = if stderr == stdout { first.clone() } else { Sink::open(&plan, stderr)? };
            io::Result::Ok([first, second])
        };
        let sinks = if is_named { spawn_blocking(open).await?? } else { open()? };
        let is_over = watch::Sender::new(false);
        Ok(Self { sinks, is_shared, pumps: Mutex::default(), is_over, failure: watch::Sender::new(None) })
    }

    /// One task's standard output and standard error.
    pub(super) fn streams(&self, owner: &Owner) -> io::Result<[OwnedFd; 2]> {
        let [stdout, stderr] = &self.sinks;
        let first = self.stream(stdout.as_ref(), owner)?;
        let is_same = stdout.as_ref().map(Arc::as_ptr) == stderr.as_ref().map(Arc::as_ptr);
        let second = if is_same { first.try_clone()? } else { self.stream(stderr.as_ref(), owner)? };
        Ok([first, second])
    }

    fn stream(&self, sink: Option<&Arc<Sink>>, owner: &Owner) -> io::Result<OwnedFd> {
        let Some(sink) = sink else { return pipes::nowhere() };
        // A FIFO or a terminal has a reader of its own.
        if !sink.is_regular() {
            return sink.file.try_clone().map(OwnedFd::from);
        }
        let (ours, theirs) = pipes::output(owner)?;
        let pump = Pump { sink: sink.clone(), is_shared: self.is_shared, failure: self.failure.clone() };
        lock(&self.pumps).spawn(pump.run(ours, self.is_over.subscribe()));
        Ok(theirs)
    }

    /// Waits until some output could not be written, and says why.
    pub(super) async fn failed(&self) -> String {
        let mut failure = self.failure.subscribe();
        let found = failure.wait_for(Option::is_some).await.ok().and_then(|why| why.clone());
        found.unwrap_or_default()
    }

    /// Writes a line of berth's own where standard error goes.
    pub(super) async fn note(&self, text: String) {
        if let Some(sink) = self.sinks[1].clone().filter(|sink| sink.is_regular()) {
            let _ = spawn_blocking(move || sink.note(Some(&text))).await;
        }
    }

    /// Once the tasks are dead: writes what is left, and says why if some output was lost.
    pub(super) async fn finish(&self) -> Option<String> {
        self.is_over.send_replace(true);
        let pumps = std::mem::take(&mut *lock(&self.pumps));
        pumps.join_all().await;
        for sink in self.sinks.iter().flatten().filter(|sink| lock(&sink.state).cut.is_some()) {
            let sink = Arc::clone(sink);
            let _ = spawn_blocking(move || sink.note(None)).await;
        }
        self.failure.borrow().clone()
    }
}

/// Copies one pipe to a file.
struct Pump {
    sink: Arc<Sink>,
    is_shared: bool,
    failure: watch::Sender<Option<String>>,
}

impl Pump {
    async fn run(self, pipe: Receiver, mut is_over: watch::Receiver<bool>) {
        let mut pending = Vec::new();
        loop {
            // Most tasks are silent for most of the time, and need no buffer then.
            tokio::select! {
                biased;
                _ = is_over.wait_for(|&is_over| is_over) => break,
                _ = pipe.readable() => {}
            }
            pending.reserve(READ_BYTES);
            match pipe.try_read_buf(&mut pending) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Ok(0) | Err(_) => break,
                Ok(_) => {}
            }
            let mut whole = pending.len();
            if self.is_shared && whole < LONGEST_LINE {
                whole = pending.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1);
            }
            let rest = pending.split_off(whole);
            self.append(std::mem::replace(&mut pending, rest)).await;
        }
        // This does not wait for the runtime to learn that the pipe is readable.
        let most = pending.len() + LAST_BYTES;
        let mut chunk = vec![0; 4096];
        while pending.len() < most
            && let Ok(count @ 1..) = rustix::io::read(&pipe, &mut chunk[..])
        {
            pending.extend_from_slice(&chunk[..count]);
        }
        self.append(pending).await;
    }

    async fn append(&self, bytes: Vec<u8>) {
        if bytes.is_empty() || self.failure.borrow().is_some() {
            return;
        }
        let sink = self.sink.clone();
        if let Ok(Err(why)) = spawn_blocking(move || sink.append(&bytes)).await {
            self.failure.send_replace(Some(why));
        }
    }
}
