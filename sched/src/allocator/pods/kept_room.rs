//! Keeps room for the first job of pods that waits, so that a stream of later pods cannot starve it.
//!
//! The job is placed as if berth's running pods had ended. Later pods may then use only what that placement
//! leaves.

use std::collections::BTreeSet;

use super::occupancy::Occupancy;
use super::search::{ONCE_IDLE, Search};
use super::{Nominee, PodState};
use crate::allocator::pass_state::PassState;
use crate::graph::VertexId;
use crate::job::{JobId, QueuedJob};
use crate::pods::Gang;

/// The job for which the last pass kept room, and on which nodes. If the room moved from pass to pass, later
/// pods would fill the nodes that it left, and the job might never start.
#[derive(Debug, Default)]
pub(in crate::allocator) struct KeptNodes(Option<(JobId, BTreeSet<VertexId>)>);

impl PodState {
    /// Keeps room for a job that does not fit now. Returns false if it would not fit even once berth's
    /// running pods had ended.
    pub(super) fn keep_room(
        &mut self,
        state: &PassState,
        occupancy: &mut Occupancy,
        (queued, gang): (&QueuedJob, &Gang),
        kept_nodes: &mut KeptNodes,
    ) -> bool {
        let id = queued.attempt.job;
        let graph = state.graph();
        let mut foreign = Occupancy::default();
        for occupant in &self.occupants[..self.foreign_pods] {
            foreign.count_pod(graph, occupant, 1);
        }
        let mut search = Search::new(state, self, &mut foreign, (queued, gang), ONCE_IDLE);
        let before = kept_nodes.0.as_ref().filter(|(job, _)| *job == id).map(|(_, nodes)| nodes);
        let rank = |position: usize| {
            let was_kept = before.is_some_and(|nodes| nodes.contains(&search.nodes[position].id));
            // The bits of a number that is not negative sort as the number does.
            std::cmp::Reverse((was_kept, search.room_now(0, position).to_bits()))
        };
        let mut order = Vec::from_iter(0..search.nodes.len());
        order.sort_by_cached_key(|&position| rank(position));
        let Ok(found) = search.find(&order) else { return false };

        let occupants =
            Vec::from_iter(found.iter().enumerate().map(|(turn, pick)| search.occupant(turn, pick)));
        let grant = search.grant(&found);
        drop(search);
        kept_nodes.0 = Some((id, occupants.iter().map(|occupant| occupant.node).collect()));
        for occupant in occupants {
            let nominees = self.nominees.entry(occupant.node).or_default();
            nominees.push(Nominee { priority: i32::MAX, job: Some(id), occupant });
        }
        for &units in grant.resources.iter().filter(|units| graph.node_of(units.vertex).is_none()) {
            if let Some(rack) = graph.rack_of(units.vertex) {
                self.kept_ssd.entry(rack).or_default().put_units(graph, units);
            }
        }
        for claim in &grant.claims {
            occupancy.keep_devices(id, claim);
        }
        true
    }
}
