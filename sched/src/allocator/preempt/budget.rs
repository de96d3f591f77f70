//! Limits the preemption trials in one pass. The next pass goes on where the last stopped, and a sweep is the
//! series of passes in which every waiting job gets its trial.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::allocator::pass_state::{PassJob, PassState};
use crate::job::{JobId, Spec};

/// The most preemption trials in one pass, both for batch jobs and, separately, for pods.
pub(in crate::allocator) const MAX_TRIALS_PER_PASS: usize = 16;

/// Records which jobs have had a preemption trial in the current sweep.
#[derive(Default)]
pub(in crate::allocator) struct PreemptionBudget {
    /// The jobs that have had a trial in this pass.
    tried: Vec<PassJob>,
    /// The jobs that had a trial in earlier passes of this sweep, each with the spec that it had then.
    tried_earlier: BTreeMap<JobId, Arc<Spec>>,
    /// [`PassState::gains`] when the sweep began.
    gains: u64,
    /// Whether this pass has stopped making trials, so that the next pass continues the sweep.
    is_cut_short: bool,
    /// Whether the next pass must load every running job, because a trial on a sample found no victims.
    pub(in crate::allocator) needs_all_jobs: bool,
}

impl PreemptionBudget {
    /// Continues the sweep if the last pass was cut short, and otherwise starts a new sweep.
    pub(in crate::allocator) fn begin_pass(&mut self, state: &PassState) {
        self.tried_earlier.extend(self.tried.drain(..).map(|job| (job.id(), job.queued.spec)));
        if !std::mem::take(&mut self.is_cut_short) {
            self.tried_earlier.clear();
            self.gains = state.gains;
        }
    }

    /// Returns whether a job gets a trial in this pass, and counts the trial. A job that is identical to an
    /// earlier job of this pass gets none, since its trial would fail in the same way.
    pub(in crate::allocator) fn admit(&mut self, job: &PassJob) -> bool {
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
        if self.tried_earlier.get(&job.id()) == Some(&job.queued.spec) || self.tried.iter().any(is_alike) {
            return false;
        }
        self.is_cut_short |= self.tried.len() == MAX_TRIALS_PER_PASS;
        if self.is_cut_short {
            return false;
        }
        self.tried.push(job.clone());
        true
    }

    /// Records that the last trial found no victims in a sample of the running jobs. This pass makes no more
    /// trials, and the next pass repeats that trial with all the running jobs.
    pub(in crate::allocator) fn repeat_with_all_jobs(&mut self) {
        self.tried.pop();
        self.is_cut_short = true;
        self.needs_all_jobs = true;
    }

    /// Whether another pass is needed, because some job has had no trial since resources last came free.
    pub(in crate::allocator) fn is_unfinished(&self, state: &PassState) -> bool {
        self.is_cut_short || self.gains != state.gains
    }
}
