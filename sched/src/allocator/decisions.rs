//! What one pass decides.

use crate::ledger::{Command, Grant, Preemption};
use crate::queue::PendingReasons;

/// The output of one pass.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decisions {
    pub(crate) grants: Vec<Grant>,
    /// It ends the pass, because later jobs must plan around it.
    pub(crate) preemption: Option<Preemption>,
    pub pending_reasons: PendingReasons,
}

impl Decisions {
    /// What to commit, in order.
    pub fn take_commands(&mut self) -> impl Iterator<Item = Command> + use<> {
        let grants = Some(std::mem::take(&mut self.grants)).filter(|grants| !grants.is_empty());
        grants.map(Command::Grant).into_iter().chain(self.preemption.take().map(Command::Preempt))
    }
}
