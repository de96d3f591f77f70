//! Installs the cluster's resource graph, and grows or shrinks it while jobs are running.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bookings::Owner;
use super::{Ledger, Node, Refusal, StateChange};
use crate::graph::{Graph, Inventory, ResourceUnits};
use crate::matcher::ResourceState;
use crate::version::Version;

impl Ledger {
    /// Sets the cluster's first inventory. It is refused if there already is one.
    pub(super) fn install(&mut self, inventory: &Inventory) -> Result<(), Refusal> {
        if self.resource_state.is_some() {
            return Err(Refusal::Invalid("the cluster already has an inventory".into()));
        }
        self.replace_graph(Graph::new(inventory.clone())?)
    }

    /// Adds the resources of `addition` that the graph lacks. From format version 2, existing nodes also get
    /// the properties that `addition` gives them.
    pub(super) fn attach(&mut self, addition: &Inventory) -> Result<(), Refusal> {
        let addition = Graph::new(addition.clone())?;
        let mut graph = self.graph()?.attach(&addition)?;
        if self.version() >= Version(2) {
            graph = graph.with_properties_of(&addition)?;
        }
        self.replace_graph(graph)
    }

    /// Removes resources by path or by node name. It is refused if a job or a quarantined SSD share has any
    /// of them, or if a removed node may still be writing to an SSD share.
    pub(super) fn remove(&mut self, names: &[String]) -> Result<(), Refusal> {
        let graph = self.graph()?;
        let find = |name: &String| {
            if name.starts_with('/') {
                graph.lookup(name).ok_or_else(|| {
                    Refusal::Invalid(format!("there is no {name}; see `berth resources --tree`"))
                })
            } else {
                self.node_id(name).map(|node| graph.all_of(node))
            }
        };
        let what: Vec<ResourceUnits> = names.iter().map(find).collect::<Result<_, _>>()?;
        let smaller = graph.remove(&what)?;
        let is_removed = |resource: &&ResourceUnits| {
            let vertex = &smaller[resource.vertex];
            vertex.without(resource.units, vertex.everything()) != 0
        };
        for (owner, resources, _) in self.bookings() {
            let Some(units) = resources.iter().find(is_removed) else { continue };
            let advice = match owner {
                Owner::Job(job) | Owner::PendingGrant(job) => {
                    format!("job {job} holds it; drain its nodes and wait, or cancel the job")
                }
                Owner::Quarantine => "it is quarantined; see `berth quarantine list`".into(),
                Owner::Volume => "a volume is on it; see `berth volume list`".into(),
                Owner::Foreign => continue,
            };
            return Err(Refusal::Invalid(format!("cannot remove {}: {advice}", graph.path(units.vertex))));
        }
        for (id, share) in &self.ssd_shares {
            if let Some(&node) = share.suspects.iter().find(|&&node| smaller[node].everything() == 0) {
                let node = graph[node].name();
                let job = id.attempt.job;
                return Err(Refusal::Invalid(format!(
                    "cannot remove {node}: it may still be writing to the SSD of job {job}; \
                     once it is off, run `berth quarantine free {job}`"
                )));
            }
        }
        self.reset_changed_gangs();
        self.replace_graph(smaller)
    }

    /// Switches to a new graph, updates every record that depends on the graph, and rebuilds the resource
    /// state. Vertices keep their ids from one graph to the next, so grants stay valid.
    pub(super) fn replace_graph(&mut self, graph: Graph) -> Result<(), Refusal> {
        graph.check_node_names()?;
        let graph = Arc::new(graph);
        let nodes: BTreeSet<_> = graph.nodes().collect();
        let removed: Vec<_> =
            self.nodes.extract_if(.., |id, _| !nodes.contains(id)).map(|(id, _)| id).collect();
        for &id in &nodes {
            // Starting at the current index makes the agent of a node that was removed notice that the node
            // is back.
            self.nodes.entry(id).or_insert(Node { version: self.index, ..Node::default() });
        }
        // Lists of resources are sorted by shard, and the new graph may number its shards differently.
        for &id in self.allocated.keys().map(|(_, id)| id).chain(&self.pending_grants) {
            let Some(job) = self.active.get_mut(&id) else { continue };
            if let Some(active) = &mut job.active {
                graph.normalize(&mut active.outside_nodes);
            }
            if let Some(pending_grant) = &mut job.pending_grant {
                graph.normalize(&mut pending_grant.grant.resources);
            }
        }
        for reservation in self.reservations.values_mut().map(Arc::make_mut) {
            reservation.nodes.retain(|units| nodes.contains(&units.vertex));
            graph.normalize(&mut reservation.nodes);
        }
        self.foreign.retain(|_, foreign| nodes.contains(&foreign.node));
        self.forget_hosts(&graph);
        self.overcommitted.clear();
        for node in self.nodes.values_mut() {
            node.foreign_booked.clear();
        }
        self.ssd_shares.retain(|id, _| graph[id.rack].everything() != 0);
        self.volumes.by_name.retain(|_, volume| self.ssd_shares.contains_key(&volume.share));
        let mut resource_state = ResourceState::new(graph);
        for (_, resources, interval) in self.bookings() {
            resource_state.book(resources, interval);
        }
        self.resource_state = Some(resource_state);
        for node in nodes {
            self.update_availability(node);
            self.fit_foreign(node);
        }
        // On `GraphReplaced` the actors rebuild from the new resource state, which already includes these
        // changes.
        self.changes.retain(|event| !matches!(event, StateChange::Resources(_)));
        self.changes.push(StateChange::GraphReplaced);
        self.blocked.clear();
        for node in removed {
            self.review_rack_ssd_shares(node);
            self.end_all_cut_offs(|cut_off| cut_off.node == node);
        }
        Ok(())
    }
}
