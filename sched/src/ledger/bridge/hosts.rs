//! Keeps the graph's Kubernetes nodes as Kubernetes has them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::graph::{Graph, VertexId, check_node_name};
use crate::ledger::bookings::FOR_GOOD;
use crate::ledger::{Ledger, PodChange, PodOutcome, Refusal};
use crate::pods::{Host, NodeEdits};

impl Ledger {
    /// Carries out the changes to nodes, and earlier ones that had to wait. Returns those that it refuses.
    pub(super) fn change_hosts(&mut self, changes: &[PodChange], rack_ssd: u64) -> Vec<(u32, String)> {
        let Ok(graph) = self.graph().cloned() else { return Vec::new() };
        let named = (0..).zip(changes).filter_map(|(position, change)| match change {
            PodChange::Host(name, host) => Some((name, (position, host))),
            _ => None,
        });
        let named = BTreeMap::from_iter(named);
        let mut refused = Vec::new();
        if named.is_empty() && self.kubernetes.territory.misfits.is_empty() {
            return refused;
        }
        let mut survey = NodeEdits::new(&graph, rack_ssd);
        let mut added = Vec::new();
        for (name, &(position, host)) in &named {
            match (graph.node(name).filter(|&node| self.host(node).is_some()), host) {
                (Some(node), Some(host)) => {
                    let territory = &mut self.kubernetes.territory;
                    Arc::make_mut(&mut territory.hosts).insert(node, Arc::new(host.clone()));
                    territory.misfits.insert(node);
                }
                (Some(node), None) => {
                    self.clear_host(node);
                    self.kubernetes.territory.misfits.remove(&node);
                    survey.remove(node);
                }
                (None, Some(host)) => match check_new(&graph, name).and_then(|()| survey.add(name, host)) {
                    Ok(node) => added.push((None, node, Arc::new(host.clone()))),
                    Err(why) => refused.push((position, why)),
                },
                (None, None) => {}
            }
        }
        for node in std::mem::take(&mut self.kubernetes.territory.misfits) {
            let Some(host) = self.hosts().get(&node).cloned() else { continue };
            let is_placed = graph.is_in_its_rack(node, &host);
            // A vertex cannot change its parent, so a node moves as a new one, which no grant may name.
            if !is_placed
                && graph.children(node).iter().all(|&pool| self.held_by_jobs(pool) == 0)
                && let Ok(new) = survey.add(&graph[node].name(), &host)
            {
                survey.remove(node);
                added.push((Some(node), new, host));
            } else if !survey.resize(node, &host.capacity, |pool| self.held_by_jobs(pool)) || !is_placed {
                self.kubernetes.territory.misfits.insert(node);
            }
        }
        if let Err(why) =
            survey.finish().map_err(Refusal::from).and_then(|new| self.adopt(&graph, new, added))
        {
            refused = named.values().map(|(position, _)| (*position, why.to_string())).collect();
        }
        refused
    }

    /// Each of the added nodes may take the place of an old one.
    fn adopt(
        &mut self,
        old: &Graph,
        new: Option<Graph>,
        added: Vec<(Option<VertexId>, VertexId, Arc<Host>)>,
    ) -> Result<(), Refusal> {
        let Some(new) = new else { return Ok(()) };
        new.check_node_names()?;
        let has_new_kinds = new.kinds().len() > old.kinds().len();
        for (former, node, host) in added {
            Arc::make_mut(&mut self.kubernetes.territory.hosts).insert(node, host);
            let Some(former) = former else { continue };
            self.nodes.remove(&former).into_iter().for_each(|record| _ = self.nodes.insert(node, record));
            let reserved = self.reservations.values_mut().flat_map(|own| &mut Arc::make_mut(own).nodes);
            let mentions = self
                .foreign
                .values_mut()
                .map(|own| &mut own.node)
                .chain(reserved.map(|units| &mut units.vertex));
            for mention in mentions.filter(|mention| **mention == former) {
                *mention = node;
            }
        }
        self.replace_graph(new)?;
        if has_new_kinds {
            for uid in Vec::from_iter(self.kubernetes.foreign_pods.keys().cloned()).iter() {
                self.count_resident(uid);
            }
        }
        Ok(())
    }

    /// How much of a pool is granted, or kept for a preemptor.
    fn held_by_jobs(&self, pool: VertexId) -> u64 {
        let spans = self.resource_state.iter().flat_map(|machine| machine.shard_of(pool).spans(pool));
        spans.filter(|(interval, _)| *interval != FOR_GOOD).map(|(_, share)| share).sum()
    }

    /// Takes every job off a node that has gone.
    fn clear_host(&mut self, node: VertexId) {
        for attempt in self.nodes.get(&node).map(|own| own.attempts.clone()).unwrap_or_default() {
            let seating = self.kubernetes.seatings.get(&attempt.job).cloned().unwrap_or_default();
            for (pod, _) in seating.into_iter().enumerate().filter(|(_, seat)| *seat == Some(node)) {
                self.release_pod(attempt.job, pod, PodOutcome::NodeGone);
            }
        }
        for id in self.pending_grants.clone() {
            let pending_grant = self.active.get(&id).and_then(|job| job.pending_grant.as_ref());
            if pending_grant.is_some_and(|pending_grant| {
                pending_grant.grant.task_slots.iter().any(|seat| seat.node == node)
            }) {
                self.update_pending(id);
            }
        }
    }

    /// Drops what was known of the nodes that a new graph lacks.
    pub(in crate::ledger) fn forget_hosts(&mut self, graph: &Graph) {
        let kubernetes = &mut self.kubernetes;
        let is_gone = |node: &VertexId| graph[*node].everything() == 0;
        if kubernetes.territory.hosts.keys().any(is_gone) {
            Arc::make_mut(&mut kubernetes.territory.hosts).retain(|node, _| !is_gone(node));
            kubernetes.territory.misfits.retain(|node| !is_gone(node));
            kubernetes.foreign_pods.retain(|_, foreign_pod| graph.node(&foreign_pod.node).is_some());
        }
    }
}

fn check_new(graph: &Graph, name: &str) -> Result<(), String> {
    match graph.hosts_named(name) {
        [] => check_node_name(name),
        _ => Err(format!("`{name}` is already a node with an agent; remove it with `berth node remove`")),
    }
}
