//! The checker, which decides whether a drill passed. It does not trust the scheduler: it compares the ledger
//! with what clients were told, what tasks wrote, and what is left on the host. The drill gathers those
//! facts, so the checker does no I/O.
//!
//! `journal.rs` parses what the tasks wrote. `history.rs` checks each job's outcome, `capacity.rs` checks
//! that no resource was given out twice, and `leftovers.rs` checks that nothing leaked.

mod capacity;
mod history;
mod journal;
mod leftovers;
#[cfg(test)]
mod tests;

use berth_sched::job::JobId;
use berth_sched::request::Flags;
use serde::Serialize;

pub(crate) use self::history::{History, LedgerJob};
pub(crate) use self::journal::Journal;
pub(crate) use self::leftovers::{Leftovers, audit, audited};

/// The result of checking one promise. The promise was kept if there are no violations.
#[derive(Debug, Serialize)]
pub(crate) struct Check {
    pub(crate) promise: &'static str,
    pub(crate) violations: Vec<String>,
}

/// What a drill asks for in one job, and so what the checker expects of that job.
#[derive(Clone, Debug, Default)]
pub(crate) struct DrillJob {
    pub(crate) flags: Flags,
    /// The code that the job's tasks exit with.
    pub(crate) exit_code: i32,
    pub(crate) requeue: bool,
    /// Whether the job is submitted as held. A drill never releases a job, so a held job must never run.
    pub(crate) hold: bool,
}

impl DrillJob {
    /// The number of tasks that the job should run.
    pub(crate) fn tasks(&self) -> usize {
        self.flags.tasks.or(self.flags.nodes).unwrap_or(1) as usize
    }
}

/// The history of one submission, which may have been sent many times with the same request id.
#[derive(Clone, Debug)]
pub(crate) struct RequestHistory {
    /// The job's name, which is unique to this request.
    pub(crate) name: String,
    pub(crate) drill_job: DrillJob,
    /// The job id in each successful reply. They must all be the same.
    pub(crate) answers: Vec<JobId>,
    /// The error, if the cluster refused the request.
    pub(crate) refusal: Option<String>,
    /// Whether the drill asked for the job to be canceled.
    pub(crate) canceled: bool,
}
