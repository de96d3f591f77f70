//! What the records say is booked, and for whom. The machine is rebuilt from this, and audited against it.

use super::{Job, Ledger};
use crate::graph::ResourceUnits;
use crate::job::JobId;
use crate::time::{Interval, Timestamp};

/// Nobody knows when it ends, so no plan may count on that.
pub(super) const FOR_GOOD: Interval = Interval { start: None, end: Timestamp::NEVER };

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
    pub(super) fn bookings(&self) -> impl Iterator<Item = (Owner, &[ResourceUnits], Interval)> {
        let jobs = self.active.values().flat_map(|job| {
            let pending_grant = job.pending_grant.iter().map(|pending_grant| {
                (Owner::Claim(job.id), &*pending_grant.grant.resources, pending_grant.interval)
            });
            job.own_holds()
                .map(|(resources, interval)| (Owner::Job(job.id), resources, interval))
                .chain(pending_grant)
        });
        let shares = self.ssd_shares.iter().map(|(id, share)| {
            let is_held = share.is_the_jobs() && self.active.get(&id.attempt.job).is_some();
            (
                if is_held { Owner::Job(id.attempt.job) } else { Owner::Quarantine },
                &*share.resources,
                share.interval,
            )
        });
        let taken = self.nodes.values().filter(|node| !node.taken.is_empty());
        jobs.chain(shares).chain(taken.map(|node| (Owner::Foreign, &*node.taken, FOR_GOOD)))
    }

    /// All that a job holds now, in no order.
    pub(super) fn holds_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = ResourceUnits> {
        let shares = self.shares_of(job.attempt()).filter(|(_, share)| share.is_the_jobs());
        job.own_holds()
            .flat_map(|(resources, _)| resources)
            .chain(shares.flat_map(|(_, share)| &share.resources))
            .copied()
    }
}

impl Job {
    /// What it holds, less its SSD shares.
    pub(super) fn own_holds(&self) -> impl Iterator<Item = (&[ResourceUnits], Interval)> {
        self.active.iter().flat_map(|run| {
            run.nodes
                .values()
                .map(|member| &*member.resources)
                .chain([&*run.brokerless])
                .map(|resources| (resources, run.interval))
        })
    }
}
