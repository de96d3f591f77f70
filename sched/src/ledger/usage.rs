//! Accounts for every resource: capacity = free + allocated + foreign + unavailable.

use std::collections::BTreeMap;

use super::bookings::Owner;
use super::{Job, Ledger, Refusal};
use crate::graph::{Amounts, ResourceType, ResourceUnits, Sharing, Usage, VertexId};

impl Ledger {
    /// The use of each kind of leaf, and of nodes, in each rack, and under `None` outside the racks.
    pub fn usage(&self) -> Result<BTreeMap<(Option<VertexId>, ResourceType), Usage>, Refusal> {
        let graph = self.graph()?;
        let by_vertex = self.usage_by_vertex()?;
        let mut usage = BTreeMap::<_, Usage>::new();
        for id in
            graph.present().filter(|id| graph[*id].sharing != Sharing::Branch || self.nodes.contains_key(id))
        {
            *usage.entry((graph.rack_of(id), graph[id].kind)).or_default() += by_vertex[id.index()];
        }
        for node in self.overcommitted() {
            for (kind, excess) in self.overcommit(node).iter() {
                let usage = usage.entry((graph.rack_of(node), kind)).or_default();
                usage.overcommit = usage.overcommit.saturating_add(excess);
            }
        }
        Ok(usage)
    }

    /// A node counts as allocated while any job is on it, and otherwise as foreign while anything else is.
    pub fn usage_by_vertex(&self) -> Result<Vec<Usage>, Refusal> {
        let machine = self.resource_state()?;
        let graph = machine.graph();
        let [mut held, mut taken, mut barred] = [(); 3].map(|()| vec![0; graph.vertices().len()]);
        for id in graph.present() {
            barred[id.index()] = machine.down(id);
        }
        for (owner, resources, _) in self.bookings() {
            let shares = match owner {
                Owner::Job(_) => &mut held,
                Owner::Foreign => &mut taken,
                Owner::Claim(_) | Owner::Quarantine => &mut barred,
            };
            for &ResourceUnits { vertex, units: share } in resources {
                shares[vertex.index()] = graph[vertex].with(shares[vertex.index()], share);
            }
        }
        let mut usage = vec![Usage::default(); held.len()];
        for id in graph.present() {
            let vertex = &graph[id];
            let at = id.index();
            // Nobody else can use what lies beneath an exclusive or unavailable vertex.
            for shares in [&mut held, &mut barred] {
                if vertex.parent.is_some_and(|parent| shares[parent.index()] != 0) {
                    shares[at] = vertex.everything();
                }
            }
            let node = self.nodes.get(&id);
            let used = if node.is_some_and(|node| !node.attempts.is_empty()) { 1 } else { held[at] };
            let total = vertex.amount(vertex.everything());
            let allocated = vertex.amount(used).min(total);
            let taken = if node.is_some_and(|node| !node.taken.is_empty()) { 1 & !used } else { taken[at] };
            let foreign = vertex.amount(taken).min(total - allocated);
            let unavailable = match vertex.sharing {
                Sharing::Pool => barred[at].min(total - allocated - foreign),
                _ => vertex.amount(barred[at] & !used & !taken & vertex.everything()),
            };
            usage[at] = Usage { total, allocated, foreign, unavailable, overcommit: 0 };
        }
        Ok(usage)
    }

    /// The amount of each kind of leaf that a job holds now.
    pub fn holdings(&self, job: &Job) -> Amounts {
        let (Ok(graph), mut amounts) = (self.graph(), Amounts::default()) else { return Amounts::default() };
        for units in self.holds_of(job).filter(|units| graph[units.vertex].sharing != Sharing::Branch) {
            amounts.put(graph[units.vertex].kind, graph[units.vertex].amount(units.units));
        }
        amounts
    }
}
