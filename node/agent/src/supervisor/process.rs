//! Process groups: every task and hook gets one, so that its children end with it.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::Duration;

use berth_sched::job;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use rustix::process::{
    Pid, PidfdFlags, Signal, WaitOptions, kill_process, kill_process_group, pidfd_open,
    test_kill_process_group, waitpid,
};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe::Receiver;
use tokio::signal::unix::{SignalKind, signal};

const POLL: Duration = Duration::from_millis(10);

/// Dropping it kills the group, unless it has been let go.
pub(crate) struct ProcessGroup {
    exit: Shared<BoxFuture<'static, i32>>,
    id: Option<Pid>,
}

/// Names a group for a later agent, which must not mistake another process for it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ProcessGroupId {
    group: i32,
    /// In clock ticks since boot.
    started: u64,
    boot: String,
}

impl ProcessGroup {
    /// The command must make its process the leader of a group.
    pub(crate) fn spawn(command: &mut Command) -> io::Result<Self> {
        Ok(Self::led_by(Pid::from_child(&command.spawn()?)))
    }

    /// Of a child of this process.
    pub(super) fn led_by(id: Pid) -> Self {
        Self { id: Some(id), exit: reap(id).boxed().shared() }
    }

    pub(crate) fn mark(&self) -> Option<ProcessGroupId> {
        let group = self.id?.as_raw_pid();
        Some(ProcessGroupId { group, started: Stat::of(group)?.started, boot: BOOT_ID.clone() })
    }

    /// The exit code of the first process. Its children may live on.
    pub(crate) async fn wait(&mut self) -> i32 {
        self.exit.clone().await
    }

    /// Asks the group to end, and waits a while for it to.
    pub(super) async fn terminate(&mut self, timeout: Duration) {
        let Some(id) = self.id else { return };
        // A stopped process acts on nothing until it is continued.
        let _ = (kill_process_group(id, Signal::TERM), kill_process_group(id, Signal::CONT));
        let _ = tokio::time::timeout(timeout, async { (self.wait().await, emptied(id).await) }).await;
    }

    /// Kills what is left of the group, and returns the exit code once all of it is gone.
    pub(crate) async fn finish(mut self) -> i32 {
        let Some(id) = self.id.take() else { return self.wait().await };
        let _ = kill_process_group(id, Signal::KILL);
        let code = self.wait().await;
        emptied(id).await;
        code
    }

    /// Leaves any background children running.
    pub(crate) fn let_go(mut self) {
        self.id = None;
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            let _ = kill_process_group(id, Signal::KILL);
        }
        if let (None, Ok(runtime)) = (self.exit.peek(), tokio::runtime::Handle::try_current()) {
            runtime.spawn(self.exit.clone());
        }
    }
}

/// Waits for a child to end, and returns its exit code.
async fn reap(child: Pid) -> i32 {
    let own = pidfd_open(child, PidfdFlags::empty()).ok();
    // It becomes readable as a pipe does, and is never read.
    let own = own.and_then(|own| Receiver::from_owned_fd_unchecked(own).ok());
    // Before Linux 5.3, or with no descriptor to spare, the end of any child is the cue to look.
    let mut any = own.is_none().then(|| signal(SignalKind::child()).ok()).flatten();
    if let Some(own) = own {
        let _ = own.readable().await;
    }
    loop {
        match (waitpid(Some(child), WaitOptions::NOHANG), &mut any) {
            (Ok(Some((_, status))), _) => return shell_code(ExitStatus::from_raw(status.as_raw())),
            (Ok(None), Some(any)) => _ = any.recv().await,
            (Ok(None), None) => tokio::time::sleep(POLL).await,
            (Err(_), _) => return 1,
        }
    }
}

impl ProcessGroupId {
    /// `None` if its number has gone to another process.
    fn id(&self) -> Option<Pid> {
        // A number is not reused while a group still has it, so a missing leader is no cause for doubt.
        let same =
            self.boot == *BOOT_ID && Stat::of(self.group).is_none_or(|leader| leader.started == self.started);
        Pid::from_raw(self.group.max(0)).filter(|id| same && !id.is_init())
    }

    pub(super) fn signal(&self, signal: job::Signal) {
        let _ = self.id().map(|id| kill_process_group(id, Self::number(signal)));
    }

    /// Spares the first process's children.
    pub(super) fn signal_leader(&self, signal: job::Signal) {
        let _ = self.id().map(|id| kill_process(id, Self::number(signal)));
    }

    fn number(signal: job::Signal) -> Signal {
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

    pub(crate) async fn kill(&self) {
        if let Some(id) = self.id() {
            let _ = kill_process_group(id, Signal::KILL);
            emptied(id).await;
        }
    }
}

/// The processes with this `NAME=value` in their environment. It finds those that have left their groups.
pub(super) async fn tagged(tag: String) -> Vec<Pid> {
    let has_tag = move |pid: &Pid| {
        let environment = std::fs::read(format!("/proc/{}/environ", pid.as_raw_pid())).unwrap_or_default();
        environment.split(|&byte| byte == 0).any(|entry| entry == tag.as_bytes())
    };
    tokio::task::spawn_blocking(move || pids().filter(has_tag).collect()).await.unwrap_or_default()
}

pub(super) async fn kill_tagged(tag: String) {
    let is_killed = |pid: &Pid| kill_process(*pid, Signal::KILL).is_ok();
    while tagged(tag.clone()).await.into_iter().filter(is_killed).count() > 0 {
        tokio::time::sleep(POLL).await;
    }
}

fn pids() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

async fn emptied(group: Pid) {
    // Zombies keep a group in being, and in a container nothing may ever reap them.
    let is_live_member = |stat: Stat| stat.group == group.as_raw_pid() && !stat.zombie;
    let has_live_member = || pids().filter_map(|pid| Stat::of(pid.as_raw_pid())).any(is_live_member);
    while test_kill_process_group(group).is_ok() && has_live_member() {
        tokio::time::sleep(POLL).await;
    }
}

pub(crate) static BOOT_ID: LazyLock<String> =
    LazyLock::new(|| std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default());

struct Stat {
    zombie: bool,
    group: i32,
    started: u64,
}

impl Stat {
    fn of(pid: i32) -> Option<Self> {
        let bytes = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The command's name may hold anything, so the fields are counted from its end.
        let rest = str::from_utf8(bytes.rsplit(|&byte| byte == b')').next()?).ok()?;
        let fields: Vec<&str> = rest.split_whitespace().collect();
        Some(Self {
            zombie: *fields.first()? == "Z",
            group: fields.get(2)?.parse().ok()?,
            started: fields.get(19)?.parse().ok()?,
        })
    }
}

/// An exit status as a shell gives it: 128 + N for signal N.
pub fn shell_code(status: std::process::ExitStatus) -> i32 {
    use std::os::unix::process::ExitStatusExt;
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}
