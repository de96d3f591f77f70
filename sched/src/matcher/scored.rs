//! Matching for a job that likes some nodes better than others.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::search::Search;
use super::{Best, Candidate, MatchPolicy, Placement, ResourceState, Shape};
use crate::graph::{Graph, ResourceUnits, ShardId, VertexId};
use crate::time::StartTime;

pub(crate) trait NodeScorer {
    /// Higher is better.
    fn score(&mut self, node: VertexId) -> i64;

    /// The job has been given something on these nodes, which may lower later scores.
    fn take(&mut self, nodes: &[VertexId]);
}

impl ResourceState {
    /// Like [`super::place`], but chooses by taste among all instances of each top level of the shape.
    pub(crate) fn place_scored(
        &self,
        shape: &Arc<Shape>,
        policy: MatchPolicy,
        when: StartTime,
        avoid: &[ResourceUnits],
        scorer: &mut impl NodeScorer,
    ) -> Option<Placement> {
        let graph = &**self.graph();
        let shard = self.shard(ShardId::TRUNK);
        let racks = &mut &*self;
        let mut search = Search::new(shard, racks, shape, policy, when, avoid);
        let mark = search.taken.len();
        shape.variants.iter().find_map(|roots| {
            let mut chosen = Candidate::default();
            search.taken.truncate(mark);
            for &root in roots {
                let supply = search.supply(None, root, u64::MAX);
                let amount = shape.level(root).count.largest_within(supply.amount())?;
                favourites(graph, supply.into_offers(), amount, scorer).deal(graph, amount, &mut chosen);
                search.remember(mark, &chosen);
            }
            search.widen(&mut chosen);
            Some(Placement::new(graph, chosen))
        })
    }
}

/// Takes the best offer again and again. A score is worked out afresh only when its offer is on top.
fn favourites(
    graph: &Graph,
    mut candidates: Vec<Candidate>,
    amount: u64,
    scorer: &mut impl NodeScorer,
) -> Best {
    let nodes = |candidate: &Candidate| graph.nodes_of(candidate.resources());
    let mut ranked: BinaryHeap<_> = candidates
        .iter()
        .enumerate()
        .map(|(position, candidate)| (score(scorer, &nodes(candidate)), Reverse(position)))
        .collect();
    let mut best = Best::new(amount);
    while let Some((old, Reverse(position))) = ranked.pop().filter(|_| !best.is_full()) {
        let nodes = nodes(&candidates[position]);
        match score(scorer, &nodes) {
            new if new < old => ranked.push((new, Reverse(position))),
            _ => {
                scorer.take(&nodes);
                best.push(Candidate { score: 0, ..std::mem::take(&mut candidates[position]) });
            }
        }
    }
    best
}

fn score(scorer: &mut impl NodeScorer, nodes: &[VertexId]) -> i64 {
    nodes.iter().fold(0, |sum, &node| sum.saturating_add(scorer.score(node)))
}
