//! Keeps the Kubernetes nodes in the resource graph the same as Kubernetes reports them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::graph::{Graph, VertexId, check_node_name};
use crate::ledger::bookings::INDEFINITELY;
use crate::ledger::{Ledger, PodChange, PodOutcome, Refusal};
use crate::pods::{Host, NodeEdits};

impl Ledger {
    /// Applies the changes to Kubernetes nodes among `changes`, and retries earlier changes that had to wait
    /// for pods to leave. Returns the position of each refused change, with the reason.
    pub(super) fn change_hosts(&mut self, changes: &[PodChange], rack_ssd: u64) -> Vec<(u32, String)> {
        let Ok(graph) = self.graph().cloned() else { return Vec::new() };
        let named = (0..).zip(changes).filter_map(|(position, change)| match change {
            PodChange::Host(name, host) => Some((name, (position, host))),
            _ => None,
        });
        let named = BTreeMap::from_iter(named);
        let mut refused = Vec::new();
        if named.is_empty() && self.kubernetes.state.outdated_nodes.is_empty() {
            return refused;
        }
        let mut edits = NodeEdits::new(&graph, rack_ssd);
        let mut added = Vec::new();
        for (name, &(position, host)) in &named {
            match (graph.node(name).filter(|&node| self.host(node).is_some()), host) {
                (Some(node), Some(host)) => {
                    let state = &mut self.kubernetes.state;
                    Arc::make_mut(&mut state.hosts).insert(node, Arc::new(host.clone()));
                    state.outdated_nodes.insert(node);
                }
                (Some(node), None) => {
                    self.clear_host(node);
                    self.kubernetes.state.outdated_nodes.remove(&node);
                    edits.remove(node);
                }
                (None, Some(host)) => match check_new(&graph, name).and_then(|()| edits.add(name, host)) {
                    Ok(node) => added.push((None, node, Arc::new(host.clone()))),
                    Err(why) => refused.push((position, why)),
                },
                (None, None) => {}
            }
        }
        for node in std::mem::take(&mut self.kubernetes.state.outdated_nodes) {
            let Some(host) = self.hosts().get(&node).cloned() else { continue };
            let is_placed = graph.is_in_its_rack(node, &host);
            // A vertex cannot change its parent, so a node moves to another rack as a new vertex. That must
            // wait until no grant refers to the old vertex.
            if !is_placed
                && graph.children(node).iter().all(|&pool| self.booked_for_jobs(pool) == 0)
                && let Ok(new) = edits.add(&graph[node].name(), &host)
            {
                edits.remove(node);
                added.push((Some(node), new, host));
            } else if !edits.resize(node, &host, |pool| self.booked_for_jobs(pool)) || !is_placed {
                self.kubernetes.state.outdated_nodes.insert(node);
            }
        }
        let result = edits
            .finish()
            .map_err(Refusal::from)
            .and_then(|new| self.install_edited_graph(&graph, new, added));
        if let Err(why) = result {
            refused = named.values().map(|(position, _)| (*position, why.to_string())).collect();
        }
        refused
    }

    /// Switches to the graph `new`, or does nothing if it is `None` because no edit changed the graph. Each
    /// item of `added` has the vertex that a node had before it moved racks, if it did, then its new vertex
    /// and its description.
    fn install_edited_graph(
        &mut self,
        old: &Graph,
        new: Option<Graph>,
        added: Vec<(Option<VertexId>, VertexId, Arc<Host>)>,
    ) -> Result<(), Refusal> {
        let Some(new) = new else { return Ok(()) };
        new.check_node_names()?;
        let has_new_kinds = new.resource_types().len() > old.resource_types().len();
        for (former, node, host) in added {
            Arc::make_mut(&mut self.kubernetes.state.hosts).insert(node, host);
            let Some(former) = former else { continue };
            if let Some(record) = self.nodes.remove(&former) {
                self.nodes.insert(node, record);
            }
            for foreign in self.foreign.values_mut().filter(|foreign| foreign.node == former) {
                foreign.node = node;
            }
            for reservation in self.reservations.values_mut().map(Arc::make_mut) {
                for resource in reservation.nodes.iter_mut().filter(|resource| resource.vertex == former) {
                    resource.vertex = node;
                }
            }
        }
        self.replace_graph(new)?;
        // A foreign pod's request for a resource type that no node had was not counted before.
        if has_new_kinds {
            for uid in Vec::from_iter(self.kubernetes.foreign_pods.keys().cloned()) {
                self.count_foreign_pod(&uid);
            }
        }
        Ok(())
    }

    /// How much of a pool is granted to jobs, or reserved for a preemptor. Foreign use is not counted.
    fn booked_for_jobs(&self, pool: VertexId) -> u64 {
        let Some(resource_state) = &self.resource_state else { return 0 };
        let spans = resource_state.shard_of(pool).spans(pool).iter();
        spans.filter(|(interval, _)| *interval != INDEFINITELY).map(|(_, units)| units).sum()
    }

    /// Releases every pod on a node that Kubernetes has deleted, and drops the pending grants that include
    /// the node.
    fn clear_host(&mut self, node: VertexId) {
        for attempt in self.nodes.get(&node).map(|record| record.attempts.clone()).unwrap_or_default() {
            let pod_nodes = self.kubernetes.pod_nodes.get(&attempt.job).cloned().unwrap_or_default();
            for (position, pod_node) in pod_nodes.into_iter().enumerate() {
                if pod_node == Some(node) {
                    self.release_pod(attempt.job, position, PodOutcome::NodeGone);
                }
            }
        }
        for id in self.pending_grants.clone() {
            let pending_grant = self.active.get(&id).and_then(|job| job.pending_grant.as_ref());
            if pending_grant.is_some_and(|pending_grant| {
                pending_grant.grant.task_slots.iter().any(|slots| slots.node == node)
            }) {
                self.update_pending(id);
            }
        }
    }

    /// Forgets the Kubernetes nodes that a new graph lacks, and the foreign pods on them.
    pub(in crate::ledger) fn forget_hosts(&mut self, graph: &Graph) {
        let kubernetes = &mut self.kubernetes;
        let is_gone = |node: &VertexId| graph[*node].everything() == 0;
        if kubernetes.state.hosts.keys().any(is_gone) {
            Arc::make_mut(&mut kubernetes.state.hosts).retain(|node, _| !is_gone(node));
            kubernetes.state.outdated_nodes.retain(|node| !is_gone(node));
            kubernetes.foreign_pods.retain(|_, foreign_pod| graph.node(&foreign_pod.node).is_some());
        }
    }
}

/// Checks that the name of a new Kubernetes node is valid, and that no node with an agent has it.
fn check_new(graph: &Graph, name: &str) -> Result<(), String> {
    match graph.hosts_named(name) {
        [] => check_node_name(name),
        _ => Err(format!("`{name}` is already a node with an agent; remove it with `berth node remove`")),
    }
}
