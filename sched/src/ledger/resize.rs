//! Growing and shrinking the machine while jobs run on it.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::bookings::Owner;
use super::{Ledger, Node, Refusal, StateChange};
use crate::graph::{Graph, Inventory, ResourceUnits};
use crate::matcher::ResourceState;
use crate::version::Version;

impl Ledger {
    pub(super) fn install(&mut self, inventory: &Inventory) -> Result<(), Refusal> {
        if self.resource_state.is_some() {
            return Err(Refusal::Invalid("the cluster already has an inventory".into()));
        }
        self.replace_graph(Graph::new(inventory.clone())?)
    }

    pub(super) fn attach(&mut self, addition: &Inventory) -> Result<(), Refusal> {
        let addition = Graph::new(addition.clone())?;
        let mut graph = self.graph()?.attach(&addition)?;
        if self.version() >= Version(2) {
            graph = graph.with_properties_of(&addition)?;
        }
        self.replace_graph(graph)
    }

    /// Removes resources by path or by node name, but none that anything still holds.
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
        let lost = |units: &&ResourceUnits| {
            smaller[units.vertex].without(units.units, smaller[units.vertex].everything()) != 0
        };
        for (owner, units) in
            self.bookings().filter_map(|(owner, resources, _)| Some((owner, resources.iter().find(lost)?)))
        {
            let advice = match owner {
                Owner::Job(job) | Owner::Claim(job) => {
                    format!("job {job} holds it; drain its nodes and wait, or cancel the job")
                }
                Owner::Quarantine => "it is quarantined; see `berth quarantine list`".into(),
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
        self.reset_journal();
        self.replace_graph(smaller)
    }

    pub(super) fn replace_graph(&mut self, graph: Graph) -> Result<(), Refusal> {
        graph.check_node_names()?;
        let graph = Arc::new(graph);
        let nodes: BTreeSet<_> = graph.nodes().collect();
        let removed: Vec<_> =
            self.nodes.extract_if(.., |id, _| !nodes.contains(id)).map(|(id, _)| id).collect();
        for &id in &nodes {
            // The version makes an agent that was removed notice that it is back.
            self.nodes.entry(id).or_insert(Node { version: self.index, ..Node::default() });
        }
        // Shards may have been renumbered, and holds are kept in their order.
        for &id in self.holding.iter().map(|(_, id)| id).chain(&self.pending_grants) {
            let Some(job) = self.active.get_mut(&id) else { continue };
            for run in job.active.iter_mut() {
                graph.normalize(&mut run.brokerless);
            }
            for pending_grant in job.pending_grant.iter_mut() {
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
            node.taken.clear();
        }
        self.ssd_shares.retain(|id, _| graph[id.rack].everything() != 0);
        let mut machine = ResourceState::new(graph);
        for (_, resources, interval) in self.bookings() {
            machine.book(resources, interval);
        }
        self.resource_state = Some(machine);
        for node in nodes {
            self.mark(node);
            self.fit_foreign(node);
        }
        // Listeners start afresh from the new machine, so the marks are no news to them.
        self.events.retain(|event| !matches!(event, StateChange::Resources(_)));
        self.events.push(StateChange::Installed);
        self.blocked.clear();
        for node in removed {
            self.review_shares_near(node);
            self.end_all_cut_offs(|own| own.node == node);
        }
        Ok(())
    }
}
