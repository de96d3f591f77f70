//! Checks that nothing is left once every job has finished, and that the cluster's own audit finds no
//! mismatch.

use std::path::PathBuf;

use berth_net::api::view::{Audit, Resources};

use super::Check;

/// The state of a drill's cluster after its last job.
pub(crate) struct Leftovers {
    /// The cluster's resource counts before the first job. `after` must equal them.
    pub(crate) before: Resources,
    pub(crate) after: Resources,
    /// The SSD shares' directories that are still on the racks' storage.
    pub(crate) ssd_dirs: Vec<PathBuf>,
    /// A description of each task or hook process that is still running.
    pub(crate) processes: Vec<String>,
}

impl Leftovers {
    pub(crate) fn checks(&self) -> [Check; 3] {
        [
            ("every count is back at its start", self.counts()),
            (
                "no SSD share is left",
                self.ssd_dirs.iter().map(|ssd_dir| ssd_dir.display().to_string()).collect(),
            ),
            ("no process of a job is left", self.processes.clone()),
        ]
        .map(|(promise, violations)| Check { promise, violations })
    }

    /// The resource pools whose counts differ from those at the start.
    fn counts(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (kind, pool) in &self.after.totals {
            if self.before.totals.get(kind) != Some(pool) {
                let total = pool.total.0;
                let allocated = pool.allocated.0;
                let unavailable = pool.unavailable.0;
                problems
                    .push(format!("{kind}: of {total}, {allocated} allocated and {unavailable} unavailable"));
            }
        }
        if problems.is_empty() && self.before != self.after {
            problems.push("a pool has gone, or a rack's counts differ".into());
        }
        problems
    }
}

/// Turns the cluster's audit into a check. If all daemons should be up, skipping one is a violation too.
pub(crate) fn audit(audit: &Audit, all_are_up: bool) -> Check {
    let mut violations = audit.mismatches.clone();
    if all_are_up {
        violations.extend(audit.skipped.iter().map(|why| format!("it skipped {why}")));
    }
    Check { promise: "the audit is clean", violations }
}

/// A phrase for the timeline that says what an audit covered.
pub(crate) fn audited(Audit { servers, shards, agents, .. }: &Audit) -> String {
    format!("audited {servers} servers, {shards} shards and {agents} agents")
}
