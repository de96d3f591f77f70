//! Waits for, signals and kills processes. Every task and hook leads a Unix process group, so that its
//! children can be killed with it.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::Duration;

use berth_sched::job;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use procfs::FromRead;
use procfs::process::{Process, Stat};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, kill_process, kill_process_group, pidfd_open,
    test_kill_process_group, waitpid,
};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{SignalKind, signal};

/// The pause between checks on processes whose end cannot be waited for directly.
const POLL: Duration = Duration::from_millis(10);

/// A child process, and the process group that it leads. Dropping this kills the whole process group, unless
/// [`Self::detach`] was called.
pub(crate) struct ProcessGroup {
    /// Reaps the leader, and gives its exit code.
    exit: Shared<BoxFuture<'static, i32>>,
    /// The process group to kill on drop. `None` once it has been killed or detached.
    id: Option<Pid>,
}

/// Identifies a process group on disk or in a message. Pids are reused, so it also has the leader's start
/// time and the boot id: a later agent must not kill an unrelated process.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessGroupId {
    pgid: i32,
    /// When the leader started, in clock ticks since boot.
    started: u64,
    /// The value of [`BOOT_ID`] when the leader started.
    boot: String,
}

impl ProcessGroup {
    /// Starts `command`, which must be set up to make its process the leader of a new process group.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        Ok(Self::led_by(Pid::from_child(&command.spawn()?)))
    }

    /// Takes charge of a child of this process that leads a process group.
    pub(super) fn led_by(id: Pid) -> Self {
        Self { id: Some(id), exit: reap(id).boxed().shared() }
    }

    /// An id that can be stored or sent. `None` if the leader is no longer in `/proc`.
    pub(crate) fn id(&self) -> Option<ProcessGroupId> {
        let pgid = self.id?.as_raw_pid();
        Some(ProcessGroupId { pgid, started: start_time(pgid)?, boot: BOOT_ID.clone() })
    }

    /// Waits for the leader to end, and returns its exit code. The leader's children may live on.
    pub(crate) async fn wait(&mut self) -> i32 {
        self.exit.clone().await
    }

    /// Sends SIGTERM to the process group, and waits up to `timeout` for all its processes to end.
    pub(super) async fn terminate(&mut self, timeout: Duration) {
        let Some(id) = self.id else { return };
        let _ = kill_process_group(id, Signal::TERM);
        // A stopped process does not act on SIGTERM until it is continued.
        let _ = kill_process_group(id, Signal::CONT);
        let ended = async {
            self.wait().await;
            wait_until_empty(id).await;
        };
        let _ = tokio::time::timeout(timeout, ended).await;
    }

    /// Kills what is left of the process group, and returns the leader's exit code once every process is
    /// gone.
    pub(crate) async fn finish(mut self) -> i32 {
        let Some(id) = self.id.take() else { return self.wait().await };
        let _ = kill_process_group(id, Signal::KILL);
        let code = self.wait().await;
        wait_until_empty(id).await;
        code
    }

    /// Drops this handle without killing the process group, so that background children keep running.
    pub(crate) fn detach(mut self) {
        self.id = None;
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let _ = kill_process_group(id, Signal::KILL);
        }
        // Reap the leader in the background, so that it does not stay a zombie.
        if self.exit.peek().is_none()
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            runtime.spawn(self.exit.clone());
        }
    }
}

/// Waits for a child to end, and returns its exit code.
async fn reap(child: Pid) -> i32 {
    let pidfd = pidfd_open(child, PidfdFlags::empty()).ok();
    // A pidfd becomes readable when its process ends, so tokio's pipe type can wait for it. Nothing reads it.
    let pidfd = pidfd.and_then(|pidfd| Receiver::from_owned_fd_unchecked(pidfd).ok());
    let mut sigchld = None;
    match pidfd {
        Some(pidfd) => _ = pidfd.readable().await,
        // Before Linux 5.3, or when out of descriptors, check again whenever any child ends.
        None => sigchld = signal(SignalKind::child()).ok(),
    }
    loop {
        match (waitpid(Some(child), WaitOptions::NOHANG), &mut sigchld) {
            (Ok(Some((_, status))), _) => return shell_code(ExitStatus::from_raw(status.as_raw())),
            (Ok(None), Some(sigchld)) => _ = sigchld.recv().await,
            (Ok(None), None) => tokio::time::sleep(POLL).await,
            (Err(_), _) => return 1,
        }
    }
}

impl ProcessGroupId {
    /// The id to send signals to, or `None` if that number now belongs to another process.
    fn verified_pgid(&self) -> Option<Pid> {
        // The kernel does not reuse a number while a process group has it, so a leader that has gone is no
        // sign of reuse.
        let is_same =
            self.boot == *BOOT_ID && start_time(self.pgid).is_none_or(|started| started == self.started);
        let pgid = Pid::from_raw(self.pgid.max(0))?;
        if is_same && !pgid.is_init() { Some(pgid) } else { None }
    }

    /// Sends a signal to every process in the process group.
    pub(super) fn signal(&self, signal: job::Signal) {
        if let Some(pgid) = self.verified_pgid() {
            let _ = kill_process_group(pgid, Self::os_signal(signal));
        }
    }

    /// Sends a signal to the leader alone, and not to its children.
    pub(super) fn signal_leader(&self, signal: job::Signal) {
        if let Some(leader) = self.verified_pgid() {
            let _ = kill_process(leader, Self::os_signal(signal));
        }
    }

    fn os_signal(signal: job::Signal) -> Signal {
        use job::Signal::*;
        match signal {
            Hup => Signal::HUP,
            Int => Signal::INT,
            Quit => Signal::QUIT,
            Abrt => Signal::ABORT,
            Kill => Signal::KILL,
            Usr1 => Signal::USR1,
            Usr2 => Signal::USR2,
            Alrm => Signal::ALARM,
            Term => Signal::TERM,
            Cont => Signal::CONT,
            Stop => Signal::STOP,
            Tstp => Signal::TSTP,
            Urg => Signal::URG,
            Xcpu => Signal::XCPU,
            Winch => Signal::WINCH,
        }
    }

    /// Kills the process group, and waits until all its processes are gone.
    pub(crate) async fn kill(&self) {
        if let Some(pgid) = self.verified_pgid() {
            let _ = kill_process_group(pgid, Signal::KILL);
            wait_until_empty(pgid).await;
        }
    }
}

/// Finds the processes whose environment gives the variable `name` this value, in any process group.
pub(super) async fn find_by_variable(name: &'static str, value: String) -> Vec<Pid> {
    let has_value = move |process: &Process| {
        let environment = process.environ().unwrap_or_default();
        environment.get(OsStr::new(name)).is_some_and(|found| *found == *value)
    };
    let find =
        move || processes().filter(has_value).filter_map(|process| Pid::from_raw(process.pid)).collect();
    tokio::task::spawn_blocking(find).await.unwrap_or_default()
}

/// Kills the processes that [`find_by_variable`] finds, again and again until none is left to kill.
pub(super) async fn kill_by_variable(name: &'static str, value: String) {
    loop {
        let mut has_killed = false;
        for pid in find_by_variable(name, value.clone()).await {
            has_killed |= kill_process(pid, Signal::KILL).is_ok();
        }
        if !has_killed {
            return;
        }
        tokio::time::sleep(POLL).await;
    }
}

/// Every process on this host, except any that ends while the list is being read.
fn processes() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten()
}

/// Waits until a process group has no processes other than zombies.
async fn wait_until_empty(pgid: Pid) {
    // A process group exists for as long as it has zombies, and in a container nothing may ever reap them.
    let is_alive_in_it = |stat: Stat| stat.pgrp == pgid.as_raw_pid() && stat.state != 'Z';
    let has_live_process = || processes().filter_map(|process| process.stat().ok()).any(is_alive_in_it);
    while test_kill_process_group(pgid).is_ok() && has_live_process() {
        tokio::time::sleep(POLL).await;
    }
}

/// The kernel's random id for the current boot, with its final newline.
///
/// Attempt records store it with the newline, so it is not read through `procfs`, which trims it.
pub(crate) static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

/// When a process started, in clock ticks since boot. `None` if there is no such process.
fn start_time(pid: i32) -> Option<u64> {
    // This runs at every task's launch. `Process::new` would open the directory as well as the file.
    Stat::from_file(format!("/proc/{pid}/stat")).ok().map(|stat| stat.starttime)
}

/// Converts an exit status to the code that a shell gives: 128 + N for a process killed by signal N.
pub fn shell_code(status: ExitStatus) -> i32 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}
