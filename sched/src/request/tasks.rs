//! The tasks that a job asks for, and the slots that they run in.

use serde::{Deserialize, Serialize};

use super::PartId;
use crate::graph::VertexId;

pub(crate) const MAX_TASKS_PER_NODE: u64 = 1 << 14;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Task {
    pub command: Vec<String>,
    /// The part of the request that it runs on.
    pub(crate) slot: String,
    pub(crate) count: TaskCount,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum TaskCount {
    PerSlot(u32),
    Total(u32),
}

impl TaskCount {
    /// How many tasks each node gets. A total is dealt in turn, so that no node is left without.
    pub(crate) fn spread(self, seats: &[&TaskSlots]) -> Vec<u64> {
        let capacity: u64 = seats.iter().map(|seat| u64::from(seat.count)).sum();
        let (each, mut rest) = match self {
            Self::PerSlot(each) => (u64::from(each), 0),
            Self::Total(total) => (u64::from(total) / capacity, u64::from(total) % capacity),
        };
        let mut counts: Vec<u64> = seats.iter().map(|seat| u64::from(seat.count) * each).collect();
        for turn in 0..MAX_TASKS_PER_NODE as u32 + 1 {
            for (count, _) in
                counts.iter_mut().zip(seats).filter(|(_, seat)| seat.count > turn).take(rest as usize)
            {
                *count += 1;
                rest -= 1;
            }
            if rest == 0 {
                break;
            }
        }
        counts
    }
}

/// How many instances of a part that runs tasks lie on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct TaskSlots {
    pub(crate) node: VertexId,
    pub(crate) part: PartId,
    pub(crate) count: u32,
}
