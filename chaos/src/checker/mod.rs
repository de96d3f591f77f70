//! A checker that does not trust the scheduler. It holds the ledger to what clients were told, what tasks
//! wrote, and what is left on the machine. It only compares: the drills gather.

mod capacity;
mod history;
mod journal;
mod leftovers;
#[cfg(test)]
mod tests;

use berth_sched::job::JobId;
use berth_sched::request::Flags;
use serde::Serialize;

pub(crate) use self::history::{History, Record};
pub(crate) use self::journal::Journal;
pub(crate) use self::leftovers::{Leftovers, audit, audited};

/// A promise, and every way in which it was broken.
#[derive(Debug, Serialize)]
pub(crate) struct Check {
    pub(crate) promise: &'static str,
    pub(crate) violations: Vec<String>,
}

/// What a job is to be.
#[derive(Clone, Debug, Default)]
pub(crate) struct Order {
    pub(crate) flags: Flags,
    pub(crate) exit_code: i32,
    pub(crate) requeue: bool,
    /// It is never released, so it must never run.
    pub(crate) hold: bool,
}

impl Order {
    pub(crate) fn tasks(&self) -> usize {
        self.flags.tasks.or(self.flags.nodes).unwrap_or(1) as usize
    }
}

/// One request id: what its client asked for, and what it was told each time.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    /// Its job's name, which no other request has.
    pub(crate) name: String,
    pub(crate) order: Order,
    pub(crate) answers: Vec<JobId>,
    pub(crate) refusal: Option<String>,
    pub(crate) canceled: bool,
}
