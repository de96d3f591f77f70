//! SSD shares: a job's directory and capacity on each rack's storage.
//!
//! An SSD share stays booked after the job's last node is released, until any live agent of the rack has torn
//! it down. It is quarantined if that fails, if the rack has no live agent, or if a lost node may still be
//! writing to it.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::bookings::INDEFINITELY;
use super::volumes::NO_JOB;
use super::{Ledger, Refusal, SsdShare, SsdShareId, SsdShareState, StateChange, Subject};
use crate::agent::TornDown;
use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::job::{Attempt, JobId, Uid};
use crate::matcher::Change;
use crate::text::hostlist;
use crate::time::{Interval, StartTime, Timestamp};
use crate::version::Version;

/// The range of the ids of a job's SSD shares.
fn ids_of(job: JobId) -> RangeInclusive<SsdShareId> {
    let id = |number, rack| SsdShareId { attempt: Attempt { job, number }, rack: VertexId(rack) };
    id(0, 0)..=id(u32::MAX, u32::MAX)
}

impl Ledger {
    /// The SSD shares that count as a job's.
    pub(super) fn ssd_shares_of(&self, job: JobId) -> impl Iterator<Item = (&SsdShareId, &SsdShare)> {
        self.ssd_shares.range(ids_of(job)).filter(|(_, share)| share.belongs_to_job())
    }

    pub(super) fn ssd_shares_of_mut(&mut self, job: JobId) -> impl Iterator<Item = &mut SsdShare> {
        self.ssd_shares.range_mut(ids_of(job)).map(|(_, share)| share).filter(|share| share.belongs_to_job())
    }

    /// The SSD share that a job uses in the rack of `node`.
    pub(super) fn ssd_share_in_use(&self, job: JobId, node: VertexId) -> Option<(SsdShareId, &SsdShare)> {
        let rack = self.graph().ok()?.rack_of(node)?;
        let (&id, share) = self.ssd_shares_of(job).find(|(id, share)| id.rack == rack && share.is_used())?;
        Some((id, share))
    }

    /// Chooses this many bytes of a rack's SSD that are free from now until `until`. `None` if there are too few.
    pub(super) fn free_ssd(
        &self,
        rack: VertexId,
        bytes: u64,
        until: Timestamp,
    ) -> Option<Vec<ResourceUnits>> {
        if bytes == 0 {
            return Some(Vec::new());
        }
        let resource_state = self.resource_state().ok()?;
        let graph = resource_state.graph();
        let kind = graph.type_named("ssd")?;
        let when = StartTime::Now { until };
        let mut wanted = bytes.div_ceil(graph.base_unit_bytes(kind)?);
        let mut resources = Vec::new();
        for vertex in graph.subtree(rack).filter(|&id| graph[id].kind == kind && graph.node_of(id).is_none())
        {
            let units =
                graph[vertex].portion(resource_state.shard_of(vertex).available(vertex, when), wanted);
            let resource = ResourceUnits { vertex, units };
            if units != 0 && resource_state.obstacle(&[resource], when).is_none() {
                wanted = wanted.saturating_sub(graph[vertex].amount(units));
                resources.push(resource);
            }
        }
        graph.normalize(&mut resources);
        (wanted == 0).then_some(resources)
    }

    /// The id that an attempt's SSD share has in the rack of `node`, whether or not that share exists. `None`
    /// if the node is in no rack.
    pub(super) fn ssd_share_id(&self, attempt: Attempt, node: VertexId) -> Option<SsdShareId> {
        Some(SsdShareId { attempt, rack: self.graph().ok()?.rack_of(node)? })
    }

    /// Moves the SSD among `resources` into the job's SSD share in each rack in which it has a node. A share that
    /// does not exist is made, and the job's first node in the rack will set it up. Returns the resources that remain.
    pub(super) fn add_to_ssd_shares(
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
                let in_use = self.ssd_share_in_use(attempt.job, setup_node).map(|(id, _)| id);
                let empty = SsdShare {
                    setup_node: Some(setup_node),
                    ..SsdShare::new(SsdShareState::InUse, Vec::new(), interval)
                };
                let share =
                    self.ssd_shares.entry(in_use.unwrap_or(SsdShareId { attempt, rack })).or_insert(empty);
                share.resources.push(resource);
                graph.normalize(&mut share.resources);
            } else {
                remaining.push(resource);
            }
        }
        remaining
    }

    /// Gives up all SSD shares of a job that has released its last node.
    pub(super) fn tear_down_ssd_shares(&mut self, job: JobId) {
        self.pass_on_ssd_shares(job, &[]);
    }

    /// Keeps a job's SSD shares in the racks of `nodes`, which are those of its next attempt, and begins the
    /// stage-out or the teardown of the others.
    pub(super) fn pass_on_ssd_shares(&mut self, job: JobId, nodes: &[VertexId]) {
        let Ok(graph) = self.graph().cloned() else { return };
        let in_use = self.ssd_shares_of(job).filter(|(_, share)| share.is_used());
        let in_use = Vec::from_iter(in_use.map(|(id, _)| *id));
        let has_several = self.ssd_shares_of(job).count() > 1;
        for id in in_use {
            let first_node = nodes.iter().copied().find(|&node| graph.rack_of(node) == Some(id.rack));
            let is_staged = self.stage_out_of(id).is_some();
            let Some(share) = self.ssd_shares.get_mut(&id) else { continue };
            share.is_merged |= is_staged && has_several;
            match first_node {
                Some(node) => {
                    share.setup_node = Some(node);
                    share.is_kept = share.is_ready;
                }
                None if is_staged && share.is_ready => share.state = SsdShareState::StagingOut(()),
                None => share.state = SsdShareState::TearingDown,
            }
            self.review_ssd_share(id);
        }
    }

    /// Notes that `node` was lost, and may still be writing to a job's SSD share and volumes in its rack.
    pub(super) fn add_suspect(&mut self, job: JobId, node: VertexId) {
        let names = self.active.get(&job).into_iter().flat_map(|job| &job.spec.storage.volumes);
        let of_volumes = names.filter_map(|name| Some(self.volumes().get(name)?.share));
        for id in Vec::from_iter(of_volumes.chain(self.ssd_share_in_use(job, node).map(|(id, _)| id))) {
            self.ssd_shares.entry(id).and_modify(|share| _ = share.suspects.insert(node));
        }
    }

    /// Adds an event about an SSD share to its job's history or, for a volume's, to the cluster's events.
    fn add_share_event(&mut self, id: SsdShareId, what: &str) {
        if id.attempt.job == NO_JOB {
            self.event_log
                .record(Subject::Cluster, format!("removed volume on {} {what}", self.name(id.rack)));
        } else {
            self.add_job_event(id.attempt.job, format!("SSD share on {} {what}", self.name(id.rack)));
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
            self.finish_if_released(id.attempt.job);
        }
        // A job that waits for a node of this rack may look elsewhere once the rack has no live node. The last one
        // may have been suspect or drained already, so its loss need not change any resource.
        if self.is_any_job_restarting() {
            self.changes.push(StateChange::RulesChanged);
        }
    }

    /// Orders a live node of the rack to stage out or tear down an SSD share that is no longer in use, and
    /// quarantines the share if the teardown has to wait.
    pub(super) fn review_ssd_share(&mut self, id: SsdShareId) {
        let Some(share) = self.ssd_shares.get(&id).filter(|share| !share.is_used()) else { return };
        let old = share.setup_node;
        let setup_node = old.filter(|&node| self.is_up(node)).or_else(|| self.live_node_in(id.rack));
        let suspects = hostlist::compress(&self.suspect_names(share));
        if share.state == SsdShareState::StagingOut(()) {
            // A lost node may go on copying, and would cut files short if the share were removed meanwhile.
            let is_copying = |node: &VertexId| {
                self.nodes.get(node).is_some_and(|node| node.teardowns.contains(&id.attempt))
            };
            let lost = old.filter(|node| !self.is_up(*node) && is_copying(node));
            self.ssd_shares.entry(id).and_modify(|share| share.suspects.extend(lost));
            if setup_node.is_none() {
                return self.staged_out(id, Err("its rack has no live agent".into()));
            }
        } else if !suspects.is_empty() {
            self.quarantine(id, format!("{suspects} was lost and may still be writing to it"));
        } else if setup_node.is_none() {
            self.quarantine(id, "its rack has no live agent".into());
        }
        self.ssd_shares.entry(id).and_modify(|share| share.setup_node = setup_node);
        if let Some(old) = old {
            self.edit_node(old, |node| node.teardowns.remove(&id.attempt));
        }
        if let Some(setup_node) = setup_node.filter(|_| !self.waits_to_stage_out(id)) {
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

    pub(super) fn live_node_in(&self, rack: VertexId) -> Option<VertexId> {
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
        }
        if matches!(old_state, SsdShareState::TearingDown | SsdShareState::RemovedVolume(())) {
            self.add_share_event(id, &format!("quarantined: {reason}"));
        }
    }

    /// Applies a node's report on the teardown of an attempt's SSD share.
    pub(super) fn torn_down(&mut self, node: VertexId, attempt: Attempt, result: &TornDown) {
        let Some(id) = self.ssd_share_id(attempt, node) else { return };
        let Some(share) = self.ssd_shares.get(&id).filter(|share| !share.is_used()) else { return };
        let is_staging_out = share.state == SsdShareState::StagingOut(());
        match result {
            TornDown::StagedOut(result) if is_staging_out && share.setup_node == Some(node) => {
                self.staged_out(id, result.clone().map_err(|why| format!("{}: {why}", self.name(node))));
            }
            TornDown::StagedOut(_) => return,
            _ if is_staging_out => return,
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
                    self.add_share_event(id, "left quarantine");
                }
                self.release(share.resources, share.interval);
                if let Some(setup_node) = share.setup_node {
                    self.edit_node(setup_node, |node| node.teardowns.remove(&attempt));
                }
            }
        }
        if self.active.get(&attempt.job).is_some_and(|job| job.outcome.is_none())
            && self.version >= Version(2)
        {
            self.update_size(attempt.job);
        }
        self.finish_if_released(attempt.job);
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
            self.add_share_event(id, &format!("freed from quarantine by user {}", user.0));
            self.review_ssd_share(id);
        }
        Ok(())
    }
}
