//! Lists what the records say is booked, and for whom. The resource state is rebuilt from this list after a
//! snapshot or a change of the graph, and the audit compares the two.

use super::{Job, Ledger, SsdShareState};
use crate::graph::ResourceUnits;
use crate::job::JobId;
use crate::time::{Interval, Timestamp};

/// The period of a booking whose end nobody knows, so that no backfill plan counts on those resources.
pub(super) const INDEFINITELY: Interval = Interval { start: None, end: Timestamp::NEVER };

/// Whom or what resources are booked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Job(JobId),
    /// A preemptor's pending grant, which reserves resources that the job does not have yet.
    PendingGrant(JobId),
    Quarantine,
    Foreign,
    Volume,
}

impl Ledger {
    /// Every booking, taken from the records alone and not from the resource state. Its cost does not grow with
    /// the number of pending jobs.
    pub(super) fn bookings(&self) -> impl Iterator<Item = (Owner, &[ResourceUnits], Interval)> {
        let mut ids = Vec::from_iter(self.allocated.keys().map(|(_, id)| id).chain(&self.pending_grants));
        ids.sort_unstable();
        let jobs = ids.into_iter().filter_map(|id| self.active.get(id)).flat_map(|job| {
            let pending_grant = job.pending_grant.iter().map(|pending_grant| {
                (Owner::PendingGrant(job.id), &*pending_grant.grant.resources, pending_grant.interval)
            });
            job.resources_without_ssd()
                .map(|(resources, interval)| (Owner::Job(job.id), resources, interval))
                .chain(pending_grant)
        });
        let shares = self.ssd_shares.iter().map(|(id, share)| {
            let is_in_use = share.belongs_to_job() && self.active.get(&id.attempt.job).is_some();
            let owner = match share.state {
                SsdShareState::Volume(()) => Owner::Volume,
                _ if is_in_use => Owner::Job(id.attempt.job),
                _ => Owner::Quarantine,
            };
            (owner, &*share.resources, share.interval)
        });
        let nodes = self.nodes.values().filter(|node| !node.foreign_booked.is_empty());
        let foreign = nodes.map(|node| (Owner::Foreign, &*node.foreign_booked, INDEFINITELY));
        jobs.chain(shares).chain(foreign)
    }

    /// All resources that a job has now, including its SSD shares, in no particular order.
    pub(super) fn resources_of<'a>(&'a self, job: &'a Job) -> impl Iterator<Item = ResourceUnits> {
        let shares = self.ssd_shares_of(job.id);
        job.resources_without_ssd()
            .flat_map(|(resources, _)| resources)
            .chain(shares.flat_map(|(_, share)| &share.resources))
            .copied()
    }
}

impl Job {
    /// The resources that the job has now, apart from its SSD shares, with the period for which they are
    /// booked.
    pub(super) fn resources_without_ssd(&self) -> impl Iterator<Item = (&[ResourceUnits], Interval)> {
        self.active.iter().flat_map(|active| {
            active
                .nodes
                .values()
                .map(|allocation| &*allocation.resources)
                .chain(active.spares.values().map(Vec::as_slice))
                .chain([&*active.outside_nodes])
                .map(|resources| (resources, active.interval))
        })
    }
}
