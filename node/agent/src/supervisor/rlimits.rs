//! The resource limits of `ulimit`, which a job inherits from the command that submitted it.

use berth_sched::job::{Inherited, Rlimit};
use rustix::process;
use rustix::process::{Resource, getegid, getrlimit};

fn resource(limit: Rlimit) -> Resource {
    match limit {
        Rlimit::AddressSpace => Resource::As,
        Rlimit::CoreFileSize => Resource::Core,
        Rlimit::CpuTime => Resource::Cpu,
        Rlimit::DataSize => Resource::Data,
        Rlimit::FileSize => Resource::Fsize,
        Rlimit::OpenFiles => Resource::Nofile,
        Rlimit::Processes => Resource::Nproc,
        Rlimit::ResidentSize => Resource::Rss,
        Rlimit::StackSize => Resource::Stack,
    }
}

/// This process's primary group and soft limits, which a job that it submits inherits.
pub fn inherited_from_this_process() -> Inherited {
    let limits = Rlimit::ALL.map(|limit| (limit, getrlimit(resource(limit)).current));
    Inherited { group: Some(getegid().as_raw()), limits: limits.into() }
}

/// Whether a soft limit exceeds a hard limit. `None` means unlimited.
fn is_above(soft: Option<u64>, hard: Option<u64>) -> bool {
    soft.unwrap_or(u64::MAX) > hard.unwrap_or(u64::MAX)
}

/// The limits that a new task must set, because the submitter's differ from this process's.
///
/// A submitter could claim any limit, so each is capped at this node's hard limit.
pub(super) fn to_set(inherited: &Inherited) -> Vec<(Resource, process::Rlimit)> {
    let mut changes = Vec::new();
    for &(limit, soft) in &inherited.limits {
        let local = getrlimit(resource(limit));
        let current = if is_above(soft, local.maximum) { local.maximum } else { soft };
        if current != local.current {
            changes.push((resource(limit), process::Rlimit { current, ..local }));
        }
    }
    changes
}

/// The `ulimit` options, such as `-n`, whose inherited value exceeds this node's hard limit.
///
/// The limit on processes is left out: the kernel derives it from each host's memory, so it often differs.
pub(super) fn lowered(inherited: &Inherited) -> Vec<&'static str> {
    let mut options = Vec::new();
    for &(limit, soft) in &inherited.limits {
        if limit != Rlimit::Processes && is_above(soft, getrlimit(resource(limit)).maximum) {
            options.push(limit.option());
        }
    }
    options
}
