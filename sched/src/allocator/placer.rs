//! The search for resources on which a job can start now. The rack shards do it wherever they can, and
//! otherwise the pass does it on its own copy of the cluster.

use std::ops::Range;
use std::sync::Arc;

use super::pass_state::{PassJob, PassState};
use super::plugins::PassPlugins;
use super::remote::RemoteRacks;
use crate::graph::{ResourceUnits, ShardId};
use crate::matcher;
use crate::matcher::{Candidate, Goal, Placement, RackQuery, Racks, ResourceState, Shape, Shard, Target};
use crate::queue::PendingReason;
use crate::request::PartId;
use crate::time::StartTime;

/// Why there is no placement for a job.
pub(super) enum Unplaced {
    Waits(PendingReason),
    /// The shards must answer first. This has the placement that guesses gave, if they gave one.
    NeedsAnswers(Option<Box<Placement>>),
}

impl From<PendingReason> for Unplaced {
    fn from(reason: PendingReason) -> Self {
        Self::Waits(reason)
    }
}

/// What one job's searches go through.
pub(super) enum Placer<'a, 'b> {
    Shards(&'a mut RemoteRacks),
    Local(&'a mut PassPlugins<'b>),
}

impl Placer<'_, '_> {
    /// Finds resources for a job that are free now and not among `avoid`. The only error is
    /// [`Unplaced::NeedsAnswers`].
    pub(super) fn place(
        &mut self,
        state: &PassState,
        job: &PassJob,
        avoid: &[ResourceUnits],
    ) -> Result<Option<Placement>, Unplaced> {
        if !state.may_fit_now(job) {
            return Ok(None);
        }
        match self {
            Self::Local(plugins) => Ok(plugins.place(state, job, avoid)),
            Self::Shards(racks) => {
                let trunk = state.resource_state.shard(ShardId::TRUNK);
                let placement = ask(state, trunk, racks, job, avoid);
                if racks.has_guessed() {
                    return Err(Unplaced::NeedsAnswers(placement.map(Box::new)));
                }
                Ok(placement)
            }
        }
    }
}

/// Places a job to start now, from the shards' answers, or from guesses where an answer is missing.
pub(super) fn ask(
    state: &PassState,
    trunk: &Shard,
    racks: &mut RemoteRacks,
    job: &PassJob,
    avoid: &[ResourceUnits],
) -> Option<Placement> {
    let when = job.starting(state.now);
    let avoid = state.advance_reservations.excluded(job, when, avoid);
    let copy = &state.resource_state;
    let has_own_reservations = copy.has_reservations() && !state.has_pending_grants;
    let racks = &mut RacksInPass { racks, copy, has_own_reservations };
    matcher::place(trunk, racks, &job.shape, state.settings.matching, when, &avoid)
}

/// The rack shards, together with what only the pass knows of them. It tells each rack which of its resources
/// are reserved, and does not ask a rack whose counts show that too little is left.
struct RacksInPass<'a> {
    racks: &'a mut RemoteRacks,
    copy: &'a ResourceState,
    /// Whether `copy` has reservations, which the shards lack.
    has_own_reservations: bool,
}

impl Racks for RacksInPass<'_> {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: StartTime) -> bool {
        if !self.racks.may_offer(shard, shape, part, when) {
            return false;
        }
        let rack = self.copy.shard(shard);
        let level = shape.level(part);
        // On a full machine, most racks with enough cores for a job have them on several nodes.
        if let Target::Type(kind) = level.target
            && !rack.has_branch_with(kind, &level.needs)
        {
            return false;
        }
        let (true, StartTime::Now { until }) = (self.has_own_reservations, when) else { return true };
        level.needs.iter().all(|&(kind, need)| rack.unreserved(kind, until) >= need)
    }

    fn candidates(&mut self, shard: ShardId, shape: &Arc<Shape>, mut query: RackQuery) -> Vec<Candidate> {
        let rack = self.copy.shard(shard);
        if let Goal::Instances { part, .. } = query.goal
            && !query.avoid.is_empty()
            && !shape.overlapping
            && !shape.level(part).may_fit(&rack.free_outside(&query.avoid))
        {
            return Vec::new();
        }
        if self.has_own_reservations && rack.has_reservations() {
            query.avoid.extend(rack.reserved(query.when));
        }
        self.racks.candidates(shard, shape, query)
    }

    fn next_with_free(
        &self,
        shards: Range<u32>,
        backwards: bool,
        shape: &Shape,
        part: PartId,
        when: StartTime,
    ) -> Option<ShardId> {
        self.racks.next_with_free(shards, backwards, shape, part, when)
    }
}
