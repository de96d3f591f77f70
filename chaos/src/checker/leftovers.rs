//! What is left when every job has finished, which should be nothing.

use std::path::PathBuf;

use berth_net::api::view::{Audit, Resources};

use super::Check;

pub(crate) struct Leftovers {
    /// The counts before the first job, and now.
    pub(crate) before: Resources,
    pub(crate) after: Resources,
    /// Directories on the racks' storage.
    pub(crate) shares: Vec<PathBuf>,
    /// Those of tasks and hooks.
    pub(crate) processes: Vec<String>,
}

impl Leftovers {
    pub(crate) fn checks(&self) -> [Check; 3] {
        [
            ("every count is back at its start", self.counts()),
            ("no SSD share is left", self.shares.iter().map(|share| share.display().to_string()).collect()),
            ("no process of a job is left", self.processes.clone()),
        ]
        .map(|(promise, violations)| Check { promise, violations })
    }

    fn counts(&self) -> Vec<String> {
        let changed =
            self.after.totals.iter().filter(|&(kind, pool)| self.before.totals.get(kind) != Some(pool));
        let mut problems: Vec<String> = changed
            .map(|(kind, pool)| {
                let total = pool.total.0;
                let allocated = pool.allocated.0;
                let unavailable = pool.unavailable.0;
                format!("{kind}: of {total}, {allocated} allocated and {unavailable} unavailable")
            })
            .collect();
        if problems.is_empty() && self.before != self.after {
            problems.push("a pool has gone, or a rack's counts differ".into());
        }
        problems
    }
}

/// Where every daemon should be up, an audit that skipped one proves too little.
pub(crate) fn audit(audit: &Audit, all_are_up: bool) -> Check {
    let skipped = audit.skipped.iter().filter(|_| all_are_up).map(|why| format!("it skipped {why}"));
    Check {
        promise: "the audit is clean",
        violations: audit.mismatches.iter().cloned().chain(skipped).collect(),
    }
}

/// What an audit covered, in words.
pub(crate) fn audited(Audit { servers, shards, agents, .. }: &Audit) -> String {
    format!("audited {servers} servers, {shards} shards and {agents} agents")
}
