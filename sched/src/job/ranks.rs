//! A job's tasks, and which ranks run on which node.

use serde::{Deserialize, Serialize};

use super::Spec;
use crate::graph::VertexId;
use crate::request::{MAX_TASKS_PER_NODE, TaskSlots};

const MAX_TASKS: u64 = 1 << 24;

/// Consecutive ranks of one task on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranks {
    /// An index into [`Spec::tasks`].
    pub task: u32,
    pub first: u32,
    pub count: u32,
}

impl Spec {
    /// Numbers the tasks and deals them out over the seats that a match found.
    pub(crate) fn lay_out(&self, task_slots: &[TaskSlots]) -> Result<Vec<(VertexId, Ranks)>, String> {
        let mut layout = Vec::new();
        if self.is_external() {
            return Ok(layout);
        }
        let mut next = 0;
        for (index, task) in (0..).zip(&self.tasks) {
            let label = |seat: &TaskSlots| self.request.parts.get(usize::from(seat.part))?.slot.as_ref();
            let own: Vec<&TaskSlots> =
                task_slots.iter().filter(|seat| seat.count > 0 && label(seat) == Some(&task.slot)).collect();
            if own.is_empty() {
                return Err(format!(
                    "tasks have nowhere to run: the job needs a slot `{}` on a node",
                    task.slot
                ));
            }
            for (seat, count) in own.iter().zip(task.count.spread(&own)).filter(|(_, count)| *count > 0) {
                if count > MAX_TASKS_PER_NODE || next + count > MAX_TASKS {
                    return Err(format!(
                        "a job may have {MAX_TASKS} tasks, and {MAX_TASKS_PER_NODE} on one node"
                    ));
                }
                layout.push((seat.node, Ranks { task: index, first: next as u32, count: count as u32 }));
                next += count;
            }
        }
        if layout.is_empty() {
            Err("the job has no tasks; give each a count of at least 1".into())
        } else {
            Ok(layout)
        }
    }
}
