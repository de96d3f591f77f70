//! Rations preemption trials: a pass makes only a few, and the next goes on where it stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::pass_state::{Scene, Wanted};
use crate::job::{JobId, Spec};

const PER_PASS: usize = 16;

#[derive(Default)]
pub(super) struct Trials {
    /// Those made in this pass, and in the earlier ones of this sweep through the queue.
    made: Vec<Wanted>,
    earlier: BTreeMap<JobId, Arc<Spec>>,
    /// The machine's gains when the sweep began.
    gains: u64,
    is_cut_short: bool,
    /// Whether some job found no victims among a sample of the running jobs.
    pub(super) need_all_holders: bool,
}

impl Trials {
    pub(super) fn begin_pass(&mut self, scene: &Scene) {
        self.earlier.extend(self.made.drain(..).map(|job| (job.id(), job.ticket.spec)));
        if !std::mem::take(&mut self.is_cut_short) {
            (self.earlier, self.gains) = (BTreeMap::new(), scene.gains);
        }
    }

    /// Whether a job gets a trial now. One that is like an earlier job would fail as that did.
    pub(super) fn admit(&mut self, job: &Wanted) -> bool {
        let is_alike = |other: &Wanted| {
            let [ours, theirs] = [job, other].map(|Wanted { ticket, shape, .. }| {
                let spec = &ticket.spec;
                (Arc::as_ptr(shape), ticket.user, spec.urgency, &spec.queue, spec.limit, &spec.wishes)
            });
            ours == theirs
        };
        if self.earlier.get(&job.id()) == Some(&job.ticket.spec) || self.made.iter().any(is_alike) {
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
    pub(super) fn are_unfinished(&self, scene: &Scene) -> bool {
        self.is_cut_short || self.gains != scene.gains
    }
}
