//! Asks the kernel about processes, so that a drill need not trust what berth reports.

use std::ffi::OsStr;
use std::path::Path;

use procfs::ProcResult;
use procfs::process::{Process, all_processes};
use rustix::process::Pid;

fn open(pid: Pid) -> ProcResult<Process> {
    Process::new(pid.as_raw_pid())
}

/// The processes on this host that meet a condition.
fn find(condition: impl Fn(&Process) -> bool) -> impl Iterator<Item = Pid> {
    let processes = all_processes().into_iter().flatten().flatten();
    processes.filter(condition).filter_map(|process| Pid::from_raw(process.pid))
}

fn environment_has(process: &Process, name: &str, value: &OsStr) -> bool {
    let environment = process.environ().unwrap_or_default();
    environment.get(OsStr::new(name)).is_some_and(|found| found == value)
}

/// The processes whose working directory is `dir`. A zombie has no working directory, so it is not listed.
pub(crate) fn working_in(dir: &Path) -> impl Iterator<Item = Pid> {
    find(move |process| process.cwd().is_ok_and(|cwd| cwd == dir))
}

/// The processes whose environment gives the variable `name` this value.
pub(crate) fn with_variable(name: &str, value: &OsStr) -> impl Iterator<Item = Pid> {
    find(move |process| environment_has(process, name, value))
}

pub(crate) fn has_variable(pid: Pid, name: &str, value: &OsStr) -> bool {
    open(pid).is_ok_and(|process| environment_has(&process, name, value))
}

/// Whether a process is running the executable at `program`, a path without symbolic links.
pub(crate) fn runs_program(pid: Pid, program: &Path) -> bool {
    open(pid).and_then(|process| process.exe()).is_ok_and(|exe| exe == program)
}

/// Whether a process has been stopped by a signal such as SIGSTOP.
pub(crate) fn is_stopped(pid: Pid) -> bool {
    open(pid).and_then(|process| process.stat()).is_ok_and(|stat| stat.state == 'T')
}

/// A process's pid and command name, for a message.
pub(crate) fn describe(pid: Pid) -> String {
    let name = open(pid).and_then(|process| process.stat()).map(|stat| stat.comm).unwrap_or_default();
    format!("process {} ({name})", pid.as_raw_pid())
}
