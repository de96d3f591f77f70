//! Runs the server or the agent as a process: its locks, logging and signals.

use std::fs::{DirBuilder, File};
use std::io;
use std::io::{IsTerminal, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_net::Credentials;
use berth_net::config::{Config, Setting};
use berth_net::daemon::{DaemonContext, permanent};
use procfs::process::Process;
use rustix::process::{Resource, Rlimit, Signal, geteuid, getrlimit, setrlimit};
use tokio::signal::unix;
use tokio::signal::unix::SignalKind;
use tokio::sync::watch;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// How long to wait for a file lock. A process that was just killed, or that is only testing the lock,
/// releases it within this time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// How long an agent that is told to stop waits for the attempts that it has prepared to start.
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(8);

/// The exit status after a [`berth_net::daemon::PermanentError`]. It is `EX_CONFIG`, after which berth's
/// systemd units do not restart the daemon.
pub(crate) const PERMANENT_ERROR_STATUS: u8 = 78;

/// This process as a server or an agent, with its config and credentials loaded.
pub(crate) struct Daemon {
    pub(crate) context: DaemonContext,
    /// The locks on the data directory and the pid file, which last until the process exits.
    _locks: Vec<File>,
}

impl Daemon {
    /// Loads the config and credentials, locks the data directory, writes the pid file, and starts logging.
    pub(crate) fn start(path: &Path, flags: &[Setting]) -> Result<Self> {
        let config = Config::load_with(path, flags).map_err(permanent)?;
        let credentials = Credentials::load(&config.credentials).map_err(permanent)?;
        let dir = config
            .data_dir
            .clone()
            .with_context(|| format!("{}: a daemon needs a `data_dir`", path.display()))
            .map_err(permanent)?;
        make_private_dir(&dir)?;
        let mut locks = vec![lock(File::open(&dir), &dir)?];
        if let Some(path) = &config.pid_file {
            let mut file = lock(File::options().create(true).append(true).open(path), path)?;
            file.set_len(0)?;
            file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
            locks.push(file);
        }
        start_logging().map_err(permanent)?;
        let context = DaemonContext { config, credentials, dir, on_ready: announce_readiness };
        Ok(Self { context, _locks: locks })
    }

    /// Runs a server until it fails or a signal stops it.
    pub(crate) fn run_server(&self) -> Result<()> {
        allow_many_files();
        // With huge pages, memory that is partly free cannot be given back, which costs a server about 80 MiB.
        let _ = rustix::thread::disable_transparent_huge_pages(true);
        let runtimes = berth_server::Runtimes::new()?;
        let result = runtimes.block_on(async {
            let mut signals = StopSignals::listen()?;
            // By default, exceeding the limit on file size kills the process. With a handler, the write fails
            // as it would on a full disk.
            let _too_large = unix::signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
            let stop = async {
                signals.next().await;
            };
            berth_server::serve(&self.context, &runtimes, stop).await
        });
        runtimes.shut_down();
        result
    }

    /// Runs an agent until it fails or a signal stops it. Its jobs keep running, unless the cluster has
    /// removed the node or given it another agent.
    pub(crate) fn run_agent(&self) -> Result<()> {
        allow_many_files();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async {
            let mut signals = StopSignals::listen()?;
            handle_ignored_signals();
            let stop = watch::Sender::new(());
            let stop_on_signal = async {
                signals.next().await;
                // `stop` has a receiver only once the agent is running attempts. Before that, it can exit at
                // once. A second signal also ends the wait.
                if stop.send(()).is_ok() {
                    let _ = tokio::time::timeout(AGENT_STOP_TIMEOUT, signals.next()).await;
                }
            };
            tokio::select! {
                result = berth_agent::daemon::serve(&self.context, &stop) => result,
                () = stop_on_signal => Ok(()),
            }
        });
        // Shutting down drops the attempts' workers, which kills their hooks but not their jobs. The timeout
        // keeps a hung disk from delaying the exit.
        runtime.shutdown_timeout(Duration::from_secs(1));
        if result.as_ref().is_err_and(berth_agent::daemon::is_dismissal) {
            self.reap_jobs()?;
            return result.map_err(permanent);
        }
        result
    }

    /// Kills the jobs of an agent that will not be started again.
    pub(crate) fn reap_jobs(&self) -> Result<()> {
        block_on(berth_agent::daemon::reap(&self.context))
    }
}

/// Creates a data directory that only this user can enter, or restricts an existing one to this user if it is
/// empty or already berth's.
///
/// Its parent directories stay open to all, since they may contain files that users need.
fn make_private_dir(dir: &Path) -> Result<()> {
    let create = || {
        if let Some(parent) = dir.parent() {
            std::fs::create_dir_all(parent)?;
        }
        DirBuilder::new().recursive(true).mode(0o700).create(dir)
    };
    create().with_context(|| format!("cannot create {}", dir.display()))?;
    let found = dir.metadata()?;
    let name = dir.display();
    ensure!(
        found.uid() == geteuid().as_raw(),
        "{name} belongs to user {}; run as that user, or choose another `data_dir`",
        found.uid()
    );
    if found.mode() & 0o077 != 0 {
        let is_ours = ["log", "snapshot", "attempts"].iter().any(|entry| dir.join(entry).exists())
            || dir.read_dir()?.flatten().all(|entry| entry.file_name() == "lost+found");
        ensure!(
            is_ours && found.mode() & 0o1000 == 0,
            "{name} is shared with others; give the daemon a `data_dir` of its own, such as one in it"
        );
        std::fs::set_permissions(dir, PermissionsExt::from_mode(0o700))
            .with_context(|| format!("cannot close {name} to others"))?;
    }
    Ok(())
}

/// Raises the soft limit on open files. Each task and each user's command needs a few, so the usual 1,024 is
/// too low for a large node.
fn allow_many_files() {
    const WANTED: u64 = 1 << 16;
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(WANTED).min(WANTED);
    let current = files.current.map(|current| current.max(wanted));
    let _ = setrlimit(Resource::Nofile, Rlimit { current, ..files });
}

/// Takes an exclusive lock on a file that was just opened from `path`. The lock lasts until the file is
/// closed.
fn lock(file: io::Result<File>, path: &Path) -> Result<File> {
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while file.try_lock().is_err() {
        if Instant::now() > deadline {
            bail!("another berth process is using {}; stop it first", path.display());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(file)
}

/// Parses `BERTH_LOG`, whose entries override the default levels. A level without a target applies to berth's
/// own messages.
fn log_levels(asked: &str) -> Result<Targets> {
    // openraft logs every missed heartbeat as an error. berth logs the events that matter itself, once each.
    let mut targets: Targets = "warn,berth=info,openraft=off,kube=off".parse()?;
    for part in asked.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let (target, level) = part.split_once('=').unwrap_or(("berth", part));
        let level = level.parse::<LevelFilter>().ok();
        let level = level
            .with_context(|| format!("BERTH_LOG has `{part}`, and should look like `debug,openraft=info`"))?;
        targets = targets.with_target(target, level);
    }
    Ok(targets)
}

pub(crate) fn start_logging() -> Result<()> {
    let targets = log_levels(&std::env::var("BERTH_LOG").unwrap_or_default())?;
    let layer = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let layer = match std::env::var("BERTH_LOG_FORMAT").unwrap_or_default().to_lowercase().as_str() {
        "" | "plain" => layer.with_target(!io::stderr().is_terminal()).boxed(),
        "json" => layer.json().flatten_event(true).with_span_list(false).boxed(),
        other => bail!("BERTH_LOG_FORMAT is `{other}`, and should be `plain` or `json`"),
    };
    Ok(tracing_subscriber::registry().with(layer).with(targets).try_init()?)
}

/// Tells systemd that the daemon is ready, if systemd started it. This happens before the daemon has reached
/// the cluster, which may need this daemon in order to form.
fn announce_readiness() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell systemd that this daemon is ready");
    }
}

/// Handlers for the signals that ask a process to stop.
pub(crate) struct StopSignals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    /// `None` if the process ignores SIGHUP, as under `nohup`.
    hangup: Option<unix::Signal>,
}

impl StopSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        let hangup = if is_ignored(libc::SIGHUP) { None } else { Some(unix::signal(SignalKind::hangup())?) };
        let interrupt = unix::signal(SignalKind::interrupt())?;
        let terminate = unix::signal(SignalKind::terminate())?;
        Ok(Self { interrupt, terminate, hangup })
    }

    /// Fails if a signal comes before the work is done.
    pub(crate) async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            result = work => Ok(result),
            _ = self.next() => bail!("interrupted"),
        }
    }

    /// Waits for the next of these signals.
    pub(crate) async fn next(&mut self) -> Signal {
        let Self { interrupt, terminate, hangup } = self;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            Some(()) = async { hangup.as_mut()?.recv().await } => Signal::HUP,
        }
    }
}

/// Whether this process ignores a signal.
fn is_ignored(signal: i32) -> bool {
    let status = Process::myself().and_then(|process| process.status());
    // Bit N - 1 of the mask stands for signal N.
    status.is_ok_and(|status| status.sigign & (1 << (signal - 1)) != 0)
}

/// Gives each signal that this process ignores a handler that does nothing. A child inherits the ignoring of
/// a signal but not a handler, so the agent's hooks then start with the default actions.
fn handle_ignored_signals() {
    for signal in 1..=libc::SIGSYS {
        // With a handler for these two, a background process that uses its terminal would get them for ever.
        let must_stay_ignored = [libc::SIGTTIN, libc::SIGTTOU].contains(&signal);
        if !must_stay_ignored && is_ignored(signal) {
            let _ = unix::signal(SignalKind::from_raw(signal));
        }
    }
}

/// Runs `work` on a new single-threaded runtime, and returns without waiting for background tasks.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
