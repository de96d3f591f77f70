//! The limits of `ulimit`, as a job inherits them from the command that submitted it.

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

/// What a job that this process submits inherits from it.
pub fn own_inheritance() -> Inherited {
    let limits = Rlimit::ALL.map(|limit| (limit, getrlimit(resource(limit)).current));
    Inherited { group: Some(getegid().as_raw()), limits: limits.into() }
}

fn is_above(soft: Option<u64>, hard: Option<u64>) -> bool {
    soft.unwrap_or(u64::MAX) > hard.unwrap_or(u64::MAX)
}

/// What a task must set. A user could claim any limit, so this node's hard ones stay.
pub(super) fn to_set(inherited: &Inherited) -> Vec<(Resource, process::Rlimit)> {
    let change = |&(limit, soft): &(Rlimit, Option<u64>)| {
        let own = getrlimit(resource(limit));
        let current = if is_above(soft, own.maximum) { own.maximum } else { soft };
        (current != own.current).then_some((resource(limit), process::Rlimit { current, ..own }))
    };
    inherited.limits.iter().filter_map(change).collect()
}

/// The options of `ulimit` whose limits a task cannot have here.
///
/// The one on processes is left out, since the kernel sets it from each host's memory.
pub(super) fn lowered(inherited: &Inherited) -> Vec<&'static str> {
    let is_lowered = |&&(limit, soft): &&(Rlimit, Option<u64>)| {
        limit != Rlimit::Processes && is_above(soft, getrlimit(resource(limit)).maximum)
    };
    inherited.limits.iter().filter(is_lowered).map(|(limit, _)| limit.option()).collect()
}
