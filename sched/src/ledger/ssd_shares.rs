//! SSD shares: a job's directory and capacity on each rack's storage.
//!
//! An SSD share stays booked after the job's last node is released, until any live agent of the rack has torn
//! it down. It is quarantined if that fails, if the rack has no live agent, or if a lost node may still be
//! writing to it.

use std::collections::{BTreeMap, BTreeSet};

use super::bookings::INDEFINITELY;
use super::{Ledger, Refusal, SsdShare, SsdShareId, SsdShareState};
use crate::agent::TornDown;
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::{Attempt, JobId, Uid};
use crate::matcher::Change;
use crate::text::hostlist;
use crate::time::Interval;

impl Ledger {
    /// An attempt's SSD shares, in order of rack.
    pub(super) fn ssd_shares_of(&self, attempt: Attempt) -> impl Iterator<Item = (&SsdShareId, &SsdShare)> {
        self.ssd_shares
            .range(SsdShareId { attempt, rack: VertexId::ROOT }..)
            .take_while(move |(id, _)| id.attempt == attempt)
    }

    /// The id that an attempt's SSD share has in the rack of `node`, whether or not that share exists. `None`
    /// if the node is in no rack.
    pub(super) fn ssd_share_id(&self, attempt: Attempt, node: VertexId) -> Option<SsdShareId> {
        Some(SsdShareId { attempt, rack: self.graph().ok()?.rack_of(node)? })
    }

    /// Moves the SSD among `resources` into an SSD share for each rack in which the job has a node. The job's
    /// first node in the rack will set it up. Returns the resources that remain.
    pub(super) fn create_ssd_shares(
        &mut self,
        graph: &Graph,
        attempt: Attempt,
        nodes: &[VertexId],
        resources: Vec<ResourceUnits>,
        interval: Interval,
    ) -> Vec<ResourceUnits> {
        let first_nodes: BTreeMap<_, _> =
            nodes.iter().rev().map(|&node| (graph.rack_of(node), node)).collect();
        let mut remaining = Vec::new();
        for resource in resources {
            let is_ssd = graph.type_name(graph[resource.vertex].kind) == "ssd";
            if is_ssd
                && let Some(rack) = graph.rack_of(resource.vertex)
                && let Some(&setup_node) = first_nodes.get(&Some(rack))
            {
                let empty = SsdShare {
                    state: SsdShareState::InUse,
                    resources: Vec::new(),
                    interval,
                    setup_node: Some(setup_node),
                    suspects: BTreeSet::new(),
                };
                self.ssd_shares.entry(SsdShareId { attempt, rack }).or_insert(empty).resources.push(resource);
            } else {
                remaining.push(resource);
            }
        }
        remaining
    }

    /// Begins the teardown of all SSD shares of an attempt that has released its last node.
    pub(super) fn tear_down_ssd_shares(&mut self, attempt: Attempt) {
        for id in self.ssd_shares_of(attempt).map(|(id, _)| *id).collect::<Vec<_>>() {
            self.ssd_shares.entry(id).and_modify(|share| share.state = SsdShareState::TearingDown);
            self.review_ssd_share(id);
        }
    }

    /// Notes that `node` was lost, and may still be writing to the attempt's SSD share in its rack.
    pub(super) fn add_suspect(&mut self, attempt: Attempt, node: VertexId) {
        if let Some(share) = self.ssd_share_id(attempt, node).and_then(|id| self.ssd_shares.get_mut(&id)) {
            share.suspects.insert(node);
        }
    }

    /// Notes that a node has joined, and so no longer writes to the SSD share of any attempt that the ledger
    /// dropped.
    pub(super) fn clear_suspect(&mut self, node: VertexId) {
        for share in self.ssd_shares.values_mut() {
            share.suspects.remove(&node);
        }
        self.review_rack_ssd_shares(node);
    }

    /// Reviews every SSD share in the rack of `node`, after that node has joined, been lost or been removed.
    pub(super) fn review_rack_ssd_shares(&mut self, node: VertexId) {
        let rack = self.graph().ok().and_then(|graph| graph.rack_of(node));
        for id in self.ssd_shares.keys().filter(|id| Some(id.rack) == rack).copied().collect::<Vec<_>>() {
            self.review_ssd_share(id);
            self.finish_if_released(id.attempt);
        }
    }

    /// Orders a live node of the rack to tear down an SSD share that is no longer in use, and quarantines the
    /// share if the teardown has to wait.
    fn review_ssd_share(&mut self, id: SsdShareId) {
        let Some(share) = self.ssd_shares.get(&id).filter(|share| share.state != SsdShareState::InUse) else {
            return;
        };
        let old = share.setup_node;
        let setup_node = old.filter(|&node| self.is_up(node)).or_else(|| self.live_node_in(id.rack));
        let suspects = hostlist::compress(&self.suspect_names(share));
        if !suspects.is_empty() {
            self.quarantine(id, format!("{suspects} was lost and may still be writing to it"));
        } else if setup_node.is_none() {
            self.quarantine(id, "its rack has no live agent".into());
        }
        self.ssd_shares.entry(id).and_modify(|share| share.setup_node = setup_node);
        if let Some(old) = old {
            self.edit_node(old, |node| node.teardowns.remove(&id.attempt));
        }
        if let Some(setup_node) = setup_node {
            self.edit_node(setup_node, |node| node.teardowns.insert(id.attempt));
        }
    }

    /// The names of the lost nodes that may still be writing to an SSD share.
    pub(super) fn suspect_names(&self, share: &SsdShare) -> Vec<String> {
        share.suspects.iter().map(|&node| self.name(node)).collect()
    }

    fn is_up(&self, node: VertexId) -> bool {
        self.nodes.get(&node).is_some_and(|node| node.is_up())
    }

    fn live_node_in(&self, rack: VertexId) -> Option<VertexId> {
        let graph = self.graph().ok()?;
        let shard_vertices = graph.region(graph.shard_of(rack)).vertices.iter().copied();
        shard_vertices
            .filter(|&vertex| graph.rack_of(vertex) == Some(rack))
            .find(|&vertex| self.is_up(vertex))
    }

    /// Quarantines an SSD share, so that its job no longer waits for it. The capacity is rebooked with no
    /// end, so that no backfill plan counts on it. For a share that is already quarantined, only the reason
    /// changes.
    fn quarantine(&mut self, id: SsdShareId, reason: String) {
        let Some(share) = self.ssd_shares.get_mut(&id).filter(|share| share.state != SsdShareState::Freed)
        else {
            return;
        };
        let old_state = std::mem::replace(&mut share.state, SsdShareState::Quarantined(reason.clone()));
        if old_state == SsdShareState::TearingDown {
            let resources = share.resources.clone();
            let interval = std::mem::replace(&mut share.interval, INDEFINITELY);
            self.release(resources.clone(), interval);
            self.change_resources(Change::Booked(resources, INDEFINITELY));
            self.add_job_event(
                id.attempt.job,
                format!("SSD share on {} quarantined: {reason}", self.name(id.rack)),
            );
        }
    }

    /// Applies a node's report on the teardown of an attempt's SSD share.
    pub(super) fn torn_down(&mut self, node: VertexId, attempt: Attempt, result: &TornDown) {
        let Some(id) = self.ssd_share_id(attempt, node) else { return };
        let Some(share) = self.ssd_shares.get(&id).filter(|share| share.state != SsdShareState::InUse) else {
            return;
        };
        match result {
            // Removing the directory is not enough while a lost node may still write to it.
            TornDown::Removed if !share.suspects.is_empty() => return,
            // A share that an admin has freed is not quarantined again, but stays on record until its
            // directory is gone.
            TornDown::Failed(why) => {
                self.quarantine(id, format!("teardown failed on {}: {why}", self.name(node)));
            }
            TornDown::Removed | TornDown::Revoked => {
                let Some(share) = self.ssd_shares.remove(&id) else { return };
                if matches!(share.state, SsdShareState::Quarantined(_)) {
                    self.add_job_event(
                        attempt.job,
                        format!("SSD share on {} left quarantine", self.name(id.rack)),
                    );
                }
                self.release(share.resources, share.interval);
                if let Some(setup_node) = share.setup_node {
                    self.edit_node(setup_node, |node| node.teardowns.remove(&attempt));
                }
            }
        }
        self.finish_if_released(attempt);
    }

    /// Frees the capacity of a job's quarantined SSD shares on an admin's word. Their directories are still
    /// torn down.
    pub(super) fn free_quarantined(&mut self, user: Uid, job: JobId) -> Result<(), Refusal> {
        let mut freed = Vec::new();
        for (&id, share) in &mut self.ssd_shares {
            if id.attempt.job == job && matches!(share.state, SsdShareState::Quarantined(_)) {
                share.state = SsdShareState::Freed;
                share.suspects.clear();
                freed.push((id, std::mem::take(&mut share.resources), share.interval));
            }
        }
        if freed.is_empty() {
            return Err(Refusal::NotQuarantined(job));
        }
        for (id, resources, interval) in freed {
            self.release(resources, interval);
            self.add_job_event(
                job,
                format!("SSD share on {} freed from quarantine by user {}", self.name(id.rack), user.0),
            );
            self.review_ssd_share(id);
        }
        Ok(())
    }
}
