//! What one pass decides.

use crate::ledger::{Amendment, Command, Grant, Preemption};
use crate::queue::PendingReasons;

/// The jobs that one pass starts or evicts, and why the other jobs wait.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Decisions {
    /// The nodes for running jobs that lack some.
    pub(crate) amendments: Vec<Amendment>,
    pub(crate) grants: Vec<Grant>,
    /// How many of the grants have resources that the rack shards found. The pass itself found the others.
    pub placed_by_shards: usize,
    /// A pass ends at its first preemption, because later jobs must be planned around the result.
    pub(crate) preemption: Option<Preemption>,
    pub pending_reasons: PendingReasons,
}

impl Decisions {
    /// How many jobs the pass starts.
    pub fn starts(&self) -> usize {
        self.grants.len()
    }

    /// Removes the amendments, the grants and the preemption, and returns them as ledger commands in the order to
    /// commit them.
    pub fn take_commands(&mut self) -> impl Iterator<Item = Command> + use<> {
        let mut commands = Vec::new();
        if !self.amendments.is_empty() {
            commands.push(Command::Amend(std::mem::take(&mut self.amendments)));
        }
        if !self.grants.is_empty() {
            commands.push(Command::Grant(std::mem::take(&mut self.grants)));
        }
        if let Some(preemption) = self.preemption.take() {
            commands.push(Command::Preempt(preemption));
        }
        commands.into_iter()
    }
}
