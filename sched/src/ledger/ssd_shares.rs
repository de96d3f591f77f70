//! SSD shares: held past the last node, torn down by any live agent of the rack, or quarantined.

use std::collections::{BTreeMap, BTreeSet};

use super::bookings::FOR_GOOD;
use super::{Ledger, Refusal, SsdShare, SsdShareId, SsdShareState};
use crate::agent::TornDown;
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::{Attempt, JobId, Uid};
use crate::matcher::Change;
use crate::text::hostlist;
use crate::time::Interval;

impl Ledger {
    pub(super) fn shares_of(&self, attempt: Attempt) -> impl Iterator<Item = (&SsdShareId, &SsdShare)> {
        self.ssd_shares
            .range(SsdShareId { attempt, rack: VertexId::ROOT }..)
            .take_while(move |(id, _)| id.attempt == attempt)
    }

    pub(super) fn share_id(&self, attempt: Attempt, node: VertexId) -> Option<SsdShareId> {
        Some(SsdShareId { attempt, rack: self.graph().ok()?.rack_of(node)? })
    }

    /// Makes a share of the SSD in each rack where the job has a node, and returns the other holds.
    pub(super) fn open_shares(
        &mut self,
        graph: &Graph,
        attempt: Attempt,
        nodes: &[VertexId],
        mut resources: Vec<ResourceUnits>,
        interval: Interval,
    ) -> Vec<ResourceUnits> {
        let first_nodes: BTreeMap<_, _> =
            nodes.iter().rev().map(|&node| (graph.rack_of(node), node)).collect();
        resources.retain(|&units| {
            let rack =
                graph.rack_of(units.vertex).filter(|_| graph.kind_name(graph[units.vertex].kind) == "ssd");
            let (Some(rack), Some(&keeper)) = (rack, first_nodes.get(&rack)) else { return true };
            let state = SsdShareState::InUse;
            let keeper = Some(keeper);
            let suspects = BTreeSet::new();
            let share = SsdShare { state, resources: Vec::new(), interval, setup_node: keeper, suspects };
            self.ssd_shares.entry(SsdShareId { attempt, rack }).or_insert(share).resources.push(units);
            false
        });
        resources
    }

    pub(super) fn close_shares(&mut self, attempt: Attempt) {
        for id in self.shares_of(attempt).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.ssd_shares.entry(id).and_modify(|share| share.state = SsdShareState::TearingDown);
            self.review(id);
        }
    }

    pub(super) fn add_suspect(&mut self, attempt: Attempt, node: VertexId) {
        if let Some(share) = self.share_id(attempt, node).and_then(|id| self.ssd_shares.get_mut(&id)) {
            share.suspects.insert(node);
        }
    }

    /// The node is back, and runs nothing that the ledger does not list.
    pub(super) fn clear_suspect(&mut self, node: VertexId) {
        for share in self.ssd_shares.values_mut() {
            share.suspects.remove(&node);
        }
        self.review_shares_near(node);
    }

    pub(super) fn review_shares_near(&mut self, node: VertexId) {
        let rack = self.graph().ok().and_then(|graph| graph.rack_of(node));
        for id in self.ssd_shares.keys().filter(|id| Some(id.rack) == rack).copied().collect::<Vec<_>>() {
            self.review(id);
            self.finish_if_released(id.attempt);
        }
    }

    /// Gives a share that is due for teardown a live keeper, and quarantines it if teardown must wait.
    fn review(&mut self, id: SsdShareId) {
        let Some(share) = self.ssd_shares.get(&id).filter(|share| share.state != SsdShareState::InUse) else {
            return;
        };
        let old = share.setup_node;
        let keeper = old.filter(|&node| self.is_up(node)).or_else(|| self.live_node_in(id.rack));
        let suspects = hostlist::compress(&self.suspects(share));
        if !suspects.is_empty() {
            self.quarantine(id, format!("{suspects} was lost and may still be writing to it"));
        } else if keeper.is_none() {
            self.quarantine(id, "its rack has no live agent".into());
        }
        self.ssd_shares.entry(id).and_modify(|share| share.setup_node = keeper);
        if let Some(old) = old {
            self.touch(old, |node| node.teardowns.remove(&id.attempt));
        }
        if let Some(keeper) = keeper {
            self.touch(keeper, |node| node.teardowns.insert(id.attempt));
        }
    }

    pub(super) fn suspects(&self, share: &SsdShare) -> Vec<String> {
        share.suspects.iter().map(|&node| self.name(node)).collect()
    }

    fn is_up(&self, node: VertexId) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.is_up())
    }

    fn live_node_in(&self, rack: VertexId) -> Option<VertexId> {
        let graph = self.graph().ok()?;
        let near = graph.region(graph.shard_of(rack)).vertices.iter().copied();
        near.filter(|&vertex| graph.rack_of(vertex) == Some(rack)).find(|&vertex| self.is_up(vertex))
    }

    /// Takes a share from its job. No plan may count on it, so it is booked again with no end.
    fn quarantine(&mut self, id: SsdShareId, reason: String) {
        let Some(share) = self.ssd_shares.get_mut(&id).filter(|share| share.state != SsdShareState::Freed)
        else {
            return;
        };
        if std::mem::replace(&mut share.state, SsdShareState::Quarantined(reason.clone()))
            == SsdShareState::TearingDown
        {
            let resources = share.resources.clone();
            let interval = std::mem::replace(&mut share.interval, FOR_GOOD);
            self.release(resources.clone(), interval);
            self.change(Change::Booked(resources, FOR_GOOD));
            self.note(id.attempt.job, format!("SSD share on {} quarantined: {reason}", self.name(id.rack)));
        }
    }

    pub(super) fn torn_down(&mut self, node: VertexId, attempt: Attempt, result: &TornDown) {
        let Some(id) = self.share_id(attempt, node) else { return };
        let Some(share) = self.ssd_shares.get(&id).filter(|share| share.state != SsdShareState::InUse) else {
            return;
        };
        match result {
            TornDown::Removed if !share.suspects.is_empty() => return,
            // One that an admin has freed stays free, and on record until its directory has gone.
            TornDown::Failed(why) => {
                self.quarantine(id, format!("teardown failed on {}: {why}", self.name(node)));
            }
            _ => {
                let Some(share) = self.ssd_shares.remove(&id) else { return };
                if matches!(share.state, SsdShareState::Quarantined(_)) {
                    self.note(attempt.job, format!("SSD share on {} left quarantine", self.name(id.rack)));
                }
                self.release(share.resources, share.interval);
                if let Some(keeper) = share.setup_node {
                    self.touch(keeper, |node| node.teardowns.remove(&attempt));
                }
            }
        }
        self.finish_if_released(attempt);
    }

    pub(super) fn free_quarantined(&mut self, user: Uid, job: JobId) -> Result<(), Refusal> {
        let mut freed = Vec::new();
        for (&id, share) in &mut self.ssd_shares {
            if id.attempt.job == job && matches!(share.state, SsdShareState::Quarantined(_)) {
                (share.state, share.suspects) = (SsdShareState::Freed, BTreeSet::new());
                freed.push((id, std::mem::take(&mut share.resources), share.interval));
            }
        }
        if freed.is_empty() {
            return Err(Refusal::NotQuarantined(job));
        }
        for (id, resources, interval) in freed {
            self.release(resources, interval);
            self.note(
                job,
                format!("SSD share on {} freed from quarantine by user {}", self.name(id.rack), user.0),
            );
            self.review(id);
        }
        Ok(())
    }
}
