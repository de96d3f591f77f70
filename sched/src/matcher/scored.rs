//! Matching for a job that likes some nodes better than others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::search::Search;
use super::{Best, Machine, Offer, Placement, Policy, Shape};
use crate::graph::{Graph, Hold, ShardId, VertexId};
use crate::time::When;

pub(crate) trait Taste {
    /// Higher is better.
    fn score(&mut self, node: VertexId) -> i64;

    /// The job has been given something on these nodes, which may lower later scores.
    fn take(&mut self, nodes: &[VertexId]);
}

impl Machine {
    /// Like [`super::place`], but chooses by taste among all instances of each top level of the shape.
    pub(crate) fn place_to_taste(
        &self,
        shape: &Arc<Shape>,
        policy: Policy,
        when: When,
        avoid: &[Hold],
        taste: &mut impl Taste,
    ) -> Option<Placement> {
        let (graph, shard, racks) = (&**self.graph(), self.shard(ShardId::TRUNK), &mut &*self);
        let mut search = Search::new(shard, racks, shape, policy, when, avoid);
        let mark = search.taken.len();
        shape.variants.iter().find_map(|roots| {
            let mut chosen = Offer::default();
            search.taken.truncate(mark);
            for &root in roots {
                let supply = search.supply(None, root, u64::MAX);
                let amount = shape.level(root).count.largest_within(supply.amount())?;
                favourites(graph, supply.into_offers(), amount, taste).deal(graph, amount, &mut chosen);
                search.remember(mark, &chosen);
            }
            search.widen(&mut chosen);
            Some(Placement::new(graph, chosen))
        })
    }
}

/// Takes the best offer again and again. A score is worked out afresh only when its offer is on top.
fn favourites(graph: &Graph, mut offers: Vec<Offer>, amount: u64, taste: &mut impl Taste) -> Best {
    let nodes = |offer: &Offer| graph.nodes_of(offer.holds());
    let mut ranked: BinaryHeap<_> = offers
        .iter()
        .enumerate()
        .map(|(position, offer)| (score(taste, &nodes(offer)), Reverse(position)))
        .collect();
    let mut best = Best::new(amount);
    while let Some((old, Reverse(position))) = ranked.pop().filter(|_| !best.is_full()) {
        let nodes = nodes(&offers[position]);
        match score(taste, &nodes) {
            new if new < old => ranked.push((new, Reverse(position))),
            _ => {
                taste.take(&nodes);
                best.push(Offer { score: 0, ..std::mem::take(&mut offers[position]) });
            }
        }
    }
    best
}

fn score(taste: &mut impl Taste, nodes: &[VertexId]) -> i64 {
    nodes.iter().fold(0, |sum, &node| sum.saturating_add(taste.score(node)))
}
