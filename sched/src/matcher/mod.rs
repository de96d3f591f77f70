//! Finds resources for a shape. The search starts in the trunk and asks each rack in turn.

mod explain;
mod offer;
mod search;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub(crate) use self::offer::{Best, Offer, Pick, Score};
use self::search::Search;
use crate::graph::{Graph, Hold, ShardId, VertexId};
use crate::request::{PartId, Shape};
use crate::shard::Shard;
use crate::time::When;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Policy {
    /// The first fit found.
    First,
    /// The lowest-numbered nodes, and the lowest ids in them.
    #[default]
    Lonode,
}

/// How many instances of a part that runs tasks lie on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Seat {
    pub(crate) node: VertexId,
    pub(crate) part: PartId,
    pub(crate) count: u32,
}

/// The resources chosen for a request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// Sorted by shard and vertex, with one hold per vertex.
    pub holds: Vec<Hold>,
    pub(crate) seats: Vec<Seat>,
    /// Tickets and amounts. A placement with any is only a forecast.
    pub(crate) guesses: Vec<(u32, u64)>,
}

/// What the trunk asks of a rack about one shape.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Question {
    pub(crate) goal: Goal,
    pub(crate) policy: Policy,
    pub(crate) when: When,
    /// Resources to treat as taken.
    pub(crate) avoid: Vec<Hold>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Goal {
    /// The best instances of a part, up to an amount.
    Instances { part: PartId, want: u64 },
    /// One offer of the whole shard, if it is idle.
    Everything,
}

/// The racks as the trunk sees them: in this process, or behind the network.
pub(crate) trait Racks {
    /// A cheap test that is never wrongly false.
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: When) -> bool;

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: Question) -> Vec<Offer>;
}

impl Racks for &[Shard] {
    fn may_offer(&self, shard: ShardId, shape: &Arc<Shape>, part: PartId, when: When) -> bool {
        !matches!(when, When::Now { .. }) || shape.level(part).may_fit(self[shard.index()].summary())
    }

    fn offers(&mut self, shard: ShardId, shape: &Arc<Shape>, question: Question) -> Vec<Offer> {
        answer(&self[shard.index()], shape, question)
    }
}

/// A rack's side of a match.
pub(crate) fn answer(rack: &Shard, shape: &Arc<Shape>, question: Question) -> Vec<Offer> {
    let Question { goal, policy, when, avoid } = question;
    let no_racks: &mut &[Shard] = &mut &[][..];
    let mut search = Search {
        graph: rack.graph(),
        shard: rack,
        racks: no_racks,
        shape,
        policy,
        when,
        avoid: &[],
        taken: avoid,
    };
    let roots = &rack.graph().region(rack.id()).roots;
    match goal {
        Goal::Instances { part, want } => {
            let mut best = Best::new(want);
            search.gather(roots, part, &mut best);
            best.into_offers()
        }
        Goal::Everything => {
            let mut offer = Offer::new(Score::default(), 1);
            let idle =
                roots.iter().all(|&root| search.is_idle(root) && search.take_everything(root, &mut offer));
            idle.then_some(offer).into_iter().collect()
        }
    }
}

/// Places a shape without booking it. `avoid` must be tidy.
pub(crate) fn place(
    trunk: &Shard,
    racks: &mut impl Racks,
    shape: &Arc<Shape>,
    policy: Policy,
    when: When,
    avoid: &[Hold],
) -> Option<Placement> {
    let graph = trunk.graph();
    let taken = graph.in_shard(avoid, ShardId::TRUNK).to_vec();
    let mut search = Search { graph, shard: trunk, racks, shape, policy, when, avoid, taken };
    let mut chosen = Offer::default();
    search.fill(None, &shape.roots, &mut chosen).then(|| Placement::new(graph, chosen))
}

impl Placement {
    pub(crate) fn new(graph: &Graph, offer: Offer) -> Self {
        let mut placement = Self::default();
        for pick in offer.picks {
            match pick {
                Pick::Hold(hold) => placement.holds.push(hold),
                Pick::Seat(seat) => placement.seats.push(seat),
                Pick::Guess { ticket, amount } => placement.guesses.push((ticket, amount)),
            }
        }
        graph.tidy(&mut placement.holds);
        placement.seats.sort_unstable();
        placement.seats.dedup_by(|next, kept| {
            let same = (next.node, next.part) == (kept.node, kept.part);
            if same {
                kept.count = kept.count.saturating_add(next.count);
            }
            same
        });
        placement
    }
}
