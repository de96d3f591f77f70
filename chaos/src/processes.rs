//! What the kernel says of processes, whatever berth believes.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::process::Pid;

fn file(pid: Pid, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", pid.as_raw_pid()).into()
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?))
}

/// A zombie has no directory, so it does not count.
pub(crate) fn working_in(dir: &Path) -> impl Iterator<Item = Pid> {
    all().filter(move |&pid| fs::read_link(file(pid, "cwd")).is_ok_and(|cwd| cwd == dir))
}

pub(crate) fn with_variable(name: &str, value: &Path) -> impl Iterator<Item = Pid> {
    all().filter(move |&pid| has_variable(pid, name, value.as_os_str().as_encoded_bytes()))
}

pub(crate) fn has_variable(pid: Pid, name: &str, value: &[u8]) -> bool {
    let wanted = [name.as_bytes(), b"=", value].concat();
    fs::read(file(pid, "environ")).is_ok_and(|all| all.split(|&byte| byte == 0).any(|entry| entry == wanted))
}

pub(crate) fn runs(pid: Pid, program: &Path) -> bool {
    fs::read_link(file(pid, "exe")).is_ok_and(|own| own == program)
}

pub(crate) fn is_stopped(pid: Pid) -> bool {
    fs::read_to_string(file(pid, "status")).is_ok_and(|status| status.contains("State:\tT"))
}

pub(crate) fn describe(pid: Pid) -> String {
    let name = fs::read_to_string(file(pid, "comm")).unwrap_or_default();
    format!("process {} ({})", pid.as_raw_pid(), name.trim())
}
