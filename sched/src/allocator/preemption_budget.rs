//! Rations preemption trials: a pass makes only a few, and the next goes on where it stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pass_state::{PassJob, PassState};
use crate::job::{JobId, Spec};

const PER_PASS: usize = 16;

#[derive(Default)]
pub(super) struct PreemptionBudget {
    /// Those made in this pass, and in the earlier ones of this sweep through the queue.
    made: Vec<PassJob>,
    earlier: BTreeMap<JobId, Arc<Spec>>,
    /// The machine's gains when the sweep began.
    gains: u64,
    is_cut_short: bool,
    /// Whether some job found no victims among a sample of the running jobs.
    pub(super) need_all_holders: bool,
}

impl PreemptionBudget {
    pub(super) fn begin_pass(&mut self, state: &PassState) {
        self.earlier.extend(self.made.drain(..).map(|job| (job.id(), job.queued.spec)));
        if !std::mem::take(&mut self.is_cut_short) {
            (self.earlier, self.gains) = (BTreeMap::new(), state.gains);
        }
    }

    /// Whether a job gets a trial now. One that is like an earlier job would fail as that did.
    pub(super) fn admit(&mut self, job: &PassJob) -> bool {
        let is_alike = |other: &PassJob| {
            let [ours, theirs] = [job, other].map(|PassJob { queued, shape, .. }| {
                let spec = &queued.spec;
                (
                    Arc::as_ptr(shape),
                    queued.user,
                    spec.urgency,
                    &spec.queue,
                    spec.limit,
                    &spec.placement_rules,
                )
            });
            ours == theirs
        };
        if self.earlier.get(&job.id()) == Some(&job.queued.spec) || self.made.iter().any(is_alike) {
            return false;
        }
        self.is_cut_short |= self.made.len() == PER_PASS;
        self.made.extend((!self.is_cut_short).then(|| job.clone()));
        !self.is_cut_short
    }

    /// The last trial failed on a sample. This pass makes no more, and the next repeats it on all the running jobs.
    pub(super) fn repeat_with_all_holders(&mut self) {
        self.made.pop();
        self.is_cut_short = true;
        self.need_all_holders = true;
    }

    /// Whether some job has had no trial on the machine as it is now.
    pub(super) fn are_unfinished(&self, state: &PassState) -> bool {
        self.is_cut_short || self.gains != state.gains
    }
}
