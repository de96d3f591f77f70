//! The promises, checked against the log, what clients were told and what really ran.
//!
//! They read the ledger's records, but work out for themselves what those should be.

mod allocations;
mod history;
mod leftovers;
mod outcomes;
mod placement;
mod pools;
mod tasks;

use std::fmt;

use berth_net::{ServerId, lock};
use berth_raft::Applied;
use berth_sched::graph::VertexId;

use self::allocations::ExpectedAllocations;
use self::history::History;
pub(crate) use self::leftovers::{at_the_end, unfinished};
use self::placement::Placements;
use self::pools::Pools;
pub(crate) use self::tasks::{on_freeze, on_prepare, on_run, on_share_removal, on_start, on_stop};
use crate::faults::TriggerPoint;
use crate::setup::Setup;
use crate::world::World;

#[derive(Clone, Copy)]
pub(crate) enum Check {
    Durable,
    Retries,
    HeldOnce,
    NoLeak,
    OneRecord,
    StartsOnce,
    NoOverlap,
    OneAgent,
    Deposed,
    Outlives,
    Sharding,
    Replicas,
    Versions,
    Progress,
    NoStarving,
    Running,
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Durable => "1: acknowledged means durable",
            Self::Retries => "1: a retry gets the first result",
            Self::HeldOnce => "2: nothing is held twice",
            Self::NoLeak => "3: nothing leaks",
            Self::OneRecord => "4: one job, one record",
            Self::StartsOnce => "5: an attempt starts at most once per node",
            Self::NoOverlap => "5: two attempts of a job never run at once",
            Self::OneAgent => "5: a node with jobs keeps its agent",
            Self::Deposed => "5: nobody obeys a deposed leader",
            Self::Outlives => "6: jobs do not need the servers",
            Self::Sharding => "7: sharding is invisible",
            Self::Replicas => "replicas agree",
            Self::Versions => "nothing is stored in a later version than the cluster's",
            Self::Progress => "progress once faults stop",
            Self::NoStarving => "no waiting job starves",
            Self::Running => "nothing panics or exits",
        })
    }
}

/// Fails the run unless a condition holds.
macro_rules! require {
    ($check:ident, $condition:expr, $($why:tt)*) => {
        if !$condition {
            $crate::trace::fail($crate::checks::Check::$check, format_args!($($why)*));
        }
    };
}
use require;

pub(crate) struct Checker {
    pub(crate) history: History,
    pub(crate) book: ExpectedAllocations,
    pools: Pools,
    placements: Placements,
}

/// The steps that an entry is part of, each with a node that it concerns.
type Steps = Vec<(TriggerPoint, Option<VertexId>)>;

impl Checker {
    pub(crate) fn new(setup: &Setup) -> Self {
        Self {
            history: History::default(),
            book: ExpectedAllocations::new(setup),
            pools: Pools::default(),
            placements: Placements::new(setup),
        }
    }
}

/// The first server to apply an entry shows that it is committed. The others must agree with it.
pub(crate) fn on_apply(world: &World, server: ServerId, applied: &Applied<'_>, is_restored: bool) -> Steps {
    let Checker { history, book, pools, placements } = &mut *lock(&world.checker);
    let mut steps = Steps::new();
    let is_news = history.is_news(applied);
    if is_news {
        steps.extend(
            history.commit(applied, &lock(&world.servers)).then_some((TriggerPoint::Membership, None)),
        );
    } else {
        history.confirm(server, applied);
    }
    if is_restored {
        crate::trace::count("ledgers restored from a snapshot");
        history.compare(server, applied.ledger, applied.part);
    }
    if is_news && applied.ledger.graph().is_ok() {
        placements.check(applied, book);
        steps.extend(book.follow(applied, &lock(&world.ground_truth)));
        pools.check(applied, book);
        if applied.index.is_multiple_of(8) || book.quarantined().next().is_some() {
            history.try_snapshot(applied.ledger);
        }
    }
    steps
}
