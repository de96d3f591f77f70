//! What the records say is booked, and for whom. The machine is rebuilt from this, and audited against it.

use super::{Job, Ledger};
use crate::graph::Hold;
use crate::job::JobId;
use crate::time::{Term, Timestamp};

/// Nobody knows when it ends, so no plan may count on that.
pub(super) const FOR_GOOD: Term = Term { start: None, end: Timestamp::NEVER };

/// Whom something is booked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Job(JobId),
    /// A preemptor, which does not hold it yet.
    Claim(JobId),
    Quarantine,
    Foreign,
}

impl Ledger {
    /// Everything that is booked, by the records alone.
    pub(super) fn bookings(&self) -> impl Iterator<Item = (Owner, &[Hold], Term)> {
        let jobs = self.active.values().flat_map(|job| {
            let claim = job.claim.iter().map(|claim| (Owner::Claim(job.id), &*claim.grant.holds, claim.term));
            job.own_holds().map(|(holds, term)| (Owner::Job(job.id), holds, term)).chain(claim)
        });
        let shares = self.shares.iter().map(|(id, share)| {
            let is_held = share.is_the_jobs() && self.active.get(&id.attempt.job).is_some();
            (if is_held { Owner::Job(id.attempt.job) } else { Owner::Quarantine }, &*share.holds, share.term)
        });
        let taken = self.nodes.values().filter(|node| !node.taken.is_empty());
        jobs.chain(shares).chain(taken.map(|node| (Owner::Foreign, &*node.taken, FOR_GOOD)))
    }

    /// All that a job holds now, in no order.
    pub(super) fn holds_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = Hold> {
        let shares = self.shares_of(job.attempt()).filter(|(_, share)| share.is_the_jobs());
        job.own_holds()
            .flat_map(|(holds, _)| holds)
            .chain(shares.flat_map(|(_, share)| &share.holds))
            .copied()
    }
}

impl Job {
    /// What it holds, less its SSD shares.
    pub(super) fn own_holds(&self) -> impl Iterator<Item = (&[Hold], Term)> {
        self.run.iter().flat_map(|run| {
            run.members
                .values()
                .map(|member| &*member.holds)
                .chain([&*run.brokerless])
                .map(|holds| (holds, run.term))
        })
    }
}
