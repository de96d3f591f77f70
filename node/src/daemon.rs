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
use rustix::process::{Resource, Rlimit, Signal, geteuid, getrlimit, setrlimit};
use tokio::signal::unix;
use tokio::signal::unix::SignalKind;
use tokio::sync::watch;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

/// A process that was just killed, or one that is only looking, lets go of a lock within this time.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);

/// How long an agent that is told to stop waits for the attempts that it has prepared to start.
const AGENT_STOP_TIMEOUT: Duration = Duration::from_secs(8);

/// The exit status for a [`Lasting`] error. It is `EX_CONFIG`, and systemd is told not to restart after it.
pub(crate) const LASTING_STATUS: u8 = 78;

pub(crate) struct Daemon {
    pub(crate) context: DaemonContext,
    _locks: Vec<File>,
}

impl Daemon {
    /// Takes the data directory for this process alone, and writes the pid file.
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
        let runtimes = berth_server::Runtimes::new()?;
        let result = runtimes.block_on(async {
            let mut signals = StopSignals::listen()?;
            // By default, a limit on file sizes kills the process. With a handler, the write fails as on a full disk.
            let _too_large = unix::signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
            let stop = async {
                signals.next().await;
            };
            berth_server::serve(&self.context, &runtimes, stop).await
        });
        runtimes.shut_down();
        result
    }

    /// Runs an agent until it fails or a signal stops it. Its jobs go on, unless the cluster has given them up.
    pub(crate) fn run_agent(&self) -> Result<()> {
        allow_many_files();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let result = runtime.block_on(async {
            let mut signals = StopSignals::listen()?;
            handle_ignored_signals();
            let stop = watch::Sender::new(());
            let stop_on_signal = async {
                signals.next().await;
                // The channel has a receiver once the agent takes on attempts. A second signal ends the wait.
                if stop.send(()).is_ok() {
                    let _ = tokio::time::timeout(AGENT_STOP_TIMEOUT, signals.next()).await;
                }
            };
            tokio::select! {
                result = berth_agent::daemon::serve(&self.context, &stop) => result,
                () = stop_on_signal => Ok(()),
            }
        });
        // Dropping the workers kills their hooks, but not their jobs. A stuck disk must not hold up the exit.
        runtime.shutdown_timeout(Duration::from_secs(1));
        if result.as_ref().is_err_and(berth_agent::daemon::is_dismissal) {
            self.reap_jobs()?;
            return result.map_err(permanent);
        }
        result
    }

    /// Kills the jobs of an agent that has gone for good.
    pub(crate) fn reap_jobs(&self) -> Result<()> {
        block_on(berth_agent::daemon::reap(&self.context))
    }
}

/// Its parents stay open to all, since they may also hold what users need.
fn make_private_dir(dir: &Path) -> Result<()> {
    let made = dir.parent().map_or(Ok(()), std::fs::create_dir_all);
    made.and_then(|()| DirBuilder::new().recursive(true).mode(0o700).create(dir))
        .with_context(|| format!("cannot create {}", dir.display()))?;
    let found = dir.metadata()?;
    let name = dir.display();
    ensure!(
        found.uid() == geteuid().as_raw(),
        "{name} belongs to user {}; run as that user, or choose another `data_dir`",
        found.uid()
    );
    if found.mode() & 0o077 != 0 {
        let is_ours = ["log", "snapshot", "attempts"].iter().any(|own| dir.join(own).exists())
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

/// Each task and each user's command takes a few, and the usual 1,024 would not do for a large node.
fn allow_many_files() {
    const WANTED: u64 = 1 << 16;
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(WANTED).min(WANTED);
    let _ =
        setrlimit(Resource::Nofile, Rlimit { current: files.current.map(|own| own.max(wanted)), ..files });
}

fn lock(file: io::Result<File>, path: &Path) -> Result<File> {
    let file = file.with_context(|| format!("cannot open {}", path.display()))?;
    let deadline = Instant::now() + LOCK_PATIENCE;
    while file.try_lock().is_err() {
        if Instant::now() > deadline {
            bail!("another berth process is using {}; stop it first", path.display());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(file)
}

/// What is asked goes on top of the usual. A level alone is for berth's own lines.
fn log_levels(asked: &str) -> Result<Targets> {
    // openraft reports each missed heartbeat as an error; berth says what matters once.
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
    let lines = tracing_subscriber::fmt::layer().with_writer(io::stderr).log_internal_errors(false);
    let lines = match std::env::var("BERTH_LOG_FORMAT").unwrap_or_default().to_lowercase().as_str() {
        "" | "plain" => lines.with_target(!io::stderr().is_terminal()).boxed(),
        "json" => lines.json().flatten_event(true).with_span_list(false).boxed(),
        other => bail!("BERTH_LOG_FORMAT is `{other}`, and should be `plain` or `json`"),
    };
    Ok(tracing_subscriber::registry().with(lines).with(targets).try_init()?)
}

/// Tells systemd, if that is listening. It does not wait for the cluster, which may be waiting for this daemon.
fn announce_readiness() {
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!(%error, "cannot tell systemd that this daemon is ready");
    }
}

/// The signals that ask a process to stop.
pub(crate) struct StopSignals([unix::Signal; 2], Option<unix::Signal>);

impl StopSignals {
    pub(crate) fn listen() -> io::Result<Self> {
        let listen = unix::signal;
        let hangup = (!is_ignored(libc::SIGHUP)).then(|| listen(SignalKind::hangup())).transpose()?;
        Ok(Self([listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?], hangup))
    }

    /// Fails if a signal comes before the work is done.
    pub(crate) async fn unless_stopped<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            result = work => Ok(result),
            _ = self.next() => bail!("interrupted"),
        }
    }

    pub(crate) async fn next(&mut self) -> Signal {
        let Self([interrupt, terminate], hangup) = self;
        tokio::select! {
            _ = interrupt.recv() => Signal::INT,
            _ = terminate.recv() => Signal::TERM,
            Some(()) = async { hangup.as_mut()?.recv().await } => Signal::HUP,
        }
    }
}

fn is_ignored(signal: i32) -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask =
        status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// Gives each signal that this process ignores a handler that does nothing. Its hooks then start with none ignored.
fn handle_ignored_signals() {
    // A terminal would send a process in the background these again for ever.
    let is_safe = |signal: &i32| ![libc::SIGTTIN, libc::SIGTTOU].contains(signal);
    for signal in (1..=libc::SIGSYS).filter(is_safe).filter(|&signal| is_ignored(signal)) {
        let _ = unix::signal(SignalKind::from_raw(signal));
    }
}

pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}
