//! The tasks that a job asks for, and the slots that they run in.

use serde::{Deserialize, Serialize};

use super::PartId;
use crate::graph::VertexId;

pub(crate) const MAX_TASKS_PER_NODE: u64 = 1 << 14;

/// One entry in a job's list of tasks: a command, where it runs, and how many copies of it run.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Task {
    pub command: Vec<String>,
    /// The name of the slot that the tasks run in. It matches `Part::slot` of one or more parts of the
    /// request.
    pub(crate) slot: String,
    pub(crate) count: TaskCount,
}

/// How many copies of a task's command run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum TaskCount {
    /// This many in each slot.
    PerSlot(u32),
    /// This many in the whole job, spread over the slots.
    Total(u32),
}

impl TaskCount {
    /// How many tasks run on each entry of `slots`. A total is first divided evenly among all slots. The
    /// remainder is dealt to the entries in turn, so that every node gets a task before any gets a second.
    pub(crate) fn spread(self, slots: &[&TaskSlots]) -> Vec<u64> {
        let total_slots: u64 = slots.iter().map(|entry| u64::from(entry.count)).sum();
        let (per_slot, mut remainder) = match self {
            Self::PerSlot(per_slot) => (u64::from(per_slot), 0),
            Self::Total(total) => (u64::from(total) / total_slots, u64::from(total) % total_slots),
        };
        let mut counts: Vec<u64> = slots.iter().map(|entry| u64::from(entry.count) * per_slot).collect();
        for turn in 0..=MAX_TASKS_PER_NODE as u32 {
            for (count, entry) in counts.iter_mut().zip(slots) {
                if remainder == 0 {
                    return counts;
                }
                if entry.count > turn {
                    *count += 1;
                    remainder -= 1;
                }
            }
        }
        counts
    }
}

/// The number of slots that a job has on one node, for one part of its request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TaskSlots {
    pub(crate) node: VertexId,
    pub(crate) part: PartId,
    pub(crate) count: u32,
}
