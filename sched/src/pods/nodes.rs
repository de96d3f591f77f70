//! Kubernetes nodes in the graph: a node with one divisible pool for each of its resources, and no agent.

use std::collections::BTreeMap;

use super::{Host, PodRequests};
use crate::graph::{
    Amounts, Graph, Inventory, MAX_NAME, NewVertex, ResourceType, ResourceUnits, Sharing, VertexId,
};
use crate::text::units::{GIB, MIB};

const PROPERTY: &str = "kubernetes";
const MILLI: u64 = 1000;
/// In steps. It keeps sums over the whole machine from overflowing.
const MOST: u64 = 1 << 40;

impl Graph {
    pub(crate) fn is_outpost(&self, node: VertexId) -> bool {
        self[node].properties.iter().any(|(name, value)| name == PROPERTY && value == "outpost")
    }

    /// False only if there is none.
    pub(crate) fn may_have_outposts(&self) -> bool {
        self.kind("pods").is_some()
    }

    /// Rounded up. Also gives a resource that no node has ever had.
    pub(crate) fn pod_amounts<'a>(&self, needs: &'a PodRequests) -> (Amounts, Option<&'a str>) {
        let mut amounts = Amounts::default();
        let mut unknown = None;
        for (name, &need) in needs.iter().filter(|(_, need)| **need > 0) {
            match self.inventory.kind_of(name) {
                Some(kind) => amounts.put(kind, self.inventory.base_units(kind, name, need, u64::div_ceil)),
                None => unknown = Some(&**name),
            }
        }
        (amounts, unknown)
    }

    /// Tidy holds on these amounts of a node, or else a kind that it lacks.
    pub(crate) fn pod_holds(
        &self,
        node: VertexId,
        amounts: &Amounts,
    ) -> Result<Vec<ResourceUnits>, ResourceType> {
        let units =
            |(kind, share)| Ok(ResourceUnits { vertex: self.pool(node, kind).ok_or(kind)?, units: share });
        let mut resources = amounts.iter().map(units).collect::<Result<_, _>>()?;
        self.normalize(&mut resources);
        Ok(resources)
    }

    fn pool(&self, node: VertexId, kind: ResourceType) -> Option<VertexId> {
        let is_it = |id: &VertexId| (self[*id].kind, self[*id].sharing) == (kind, Sharing::Pool);
        self.children(node).iter().copied().find(is_it)
    }

    pub(crate) fn is_in_its_rack(&self, node: VertexId, host: &Host) -> bool {
        self.rack_of(node).map(|rack| self[rack].name()) == host.rack
    }
}

/// Collects edits, since a new graph costs as much for one as for many.
pub(crate) struct NodeEdits<'a> {
    graph: &'a Graph,
    /// `None` until something changes.
    edited: Option<Inventory>,
    racks: BTreeMap<String, VertexId>,
    /// The id and rank of the next node.
    next: i64,
    /// In bytes, for each rack that it adds.
    rack_ssd: u64,
}

impl<'a> NodeEdits<'a> {
    pub(crate) fn new(graph: &'a Graph, rack_ssd: u64) -> Self {
        let racks = graph.racks().map(|id| (graph[id].name(), id)).collect();
        let last = graph.hosts().iter().map(|&host| graph[host].id.max(graph[host].rank)).max();
        Self { graph, edited: None, racks, next: last.unwrap_or(-1).saturating_add(1), rack_ssd }
    }

    fn edit(&mut self) -> &mut Inventory {
        self.edited.get_or_insert_with(|| self.graph.inventory.clone())
    }

    pub(crate) fn finish(self) -> Result<Option<Graph>, String> {
        self.edited.map(Graph::new).transpose()
    }

    pub(crate) fn remove(&mut self, node: VertexId) {
        for id in self.graph.subtree(node) {
            self.edit().vertices[id.index()].gone = u64::MAX;
        }
    }

    pub(crate) fn add(&mut self, name: &str, host: &Host) -> Result<VertexId, String> {
        let parent = host.rack.as_deref().map_or(Ok(VertexId::ROOT), |rack| self.rack(rack))?;
        let rank = self.next;
        let properties = vec![(PROPERTY.into(), "outpost".into())];
        let inventory = self.edit();
        inventory.intern(&inventory.pool_draft("pods"))?;
        let node = inventory
            .push(Some(parent), NewVertex { rank, properties, ..NewVertex::branch("node", name, rank) })?;
        for (name, &amount) in host.capacity.iter() {
            inventory.add_pool(node, name, amount);
        }
        self.next = rank.saturating_add(1);
        Ok(node)
    }

    fn rack(&mut self, name: &str) -> Result<VertexId, String> {
        if let Some(&known) = self.racks.get(name) {
            return Ok(known);
        }
        let id = self.racks.len() as i64;
        let ssd = self.rack_ssd;
        let rack = self.edit().push(Some(VertexId::ROOT), NewVertex::branch("rack", name, id))?;
        self.edit().add_pool(rack, "ssd", ssd);
        self.racks.insert(name.to_owned(), rack);
        Ok(rack)
    }

    /// Gives a node a capacity, but shrinks no pool below what is `held` of it. Tells whether it got there.
    pub(crate) fn resize(
        &mut self,
        node: VertexId,
        capacity: &PodRequests,
        held: impl Fn(VertexId) -> u64,
    ) -> bool {
        let graph = self.graph;
        let mut wanted = BTreeMap::new();
        let mut is_done = true;
        for (name, &amount) in capacity {
            match graph.inventory.kind_of(name).and_then(|kind| Some((kind, graph.pool(node, kind)?))) {
                Some((kind, pool)) => {
                    _ = wanted.insert(pool, graph.inventory.whole_steps(kind, name, amount))
                }
                None if graph.inventory.would_add(name, amount) => self.edit().add_pool(node, name, amount),
                None => {}
            }
        }
        for &pool in graph.children(node).iter().filter(|&&id| graph[id].sharing == Sharing::Pool) {
            let wanted = wanted.get(&pool).copied().unwrap_or(0);
            let size = wanted.max(held(pool).min(graph[pool].size));
            is_done &= size == wanted;
            match size {
                0 => self.edit().vertices[pool.index()].gone = u64::MAX,
                _ if size != graph[pool].size => self.edit().vertices[pool.index()].size = size,
                _ => {}
            }
        }
        is_done
    }
}

impl Inventory {
    /// Kubernetes's `cpu` is `core`, unless the machine also has cores that are granted whole.
    fn kind_of(&self, resource: &str) -> Option<ResourceType> {
        let mut cores = ["cpu", "core"].into_iter().filter_map(|name| self.named(name));
        match resource {
            "cpu" => cores.find(|kind| self.kinds[kind.index()].base_units == MILLI),
            other => self.named(other),
        }
    }

    /// Leaves the name `core` to whole cores that are about to be added.
    pub(crate) fn make_way_for_cores(&mut self, addition: &Self) {
        let has_whole =
            addition.named("core").is_some_and(|kind| addition.kinds[kind.index()].base_units == 1);
        if let Some(kind) = self.kind_of("cpu").filter(|_| has_whole && self.named("cpu").is_none()) {
            self.kinds[kind.index()].name = "cpu".into();
        }
    }

    fn base_units(
        &self,
        kind: ResourceType,
        resource: &str,
        amount: u64,
        divide: fn(u64, u64) -> u64,
    ) -> u64 {
        let info = &self.kinds[kind.index()];
        let steps = match info.step_bytes() {
            Some(bytes) => divide(amount, bytes),
            None if resource == "cpu" => amount,
            None => amount.saturating_mul(info.base_units),
        };
        // What is beyond any pool stays so.
        steps.min(MOST + 1)
    }

    fn whole_steps(&self, kind: ResourceType, resource: &str, amount: u64) -> u64 {
        self.base_units(kind, resource, amount, u64::div_euclid).min(MOST)
    }

    fn pool_draft(&self, resource: &str) -> NewVertex<'static> {
        let is_size =
            matches!(resource, "memory" | "ssd" | "ephemeral-storage") || resource.starts_with("hugepages-");
        let (kind, unit, steps) = match (self.kind_of(resource), resource) {
            (Some(kind), _) => (&*self.kinds[kind.index()].name, "", 1),
            (None, "cpu") => (if self.named("core").is_some() { "cpu" } else { "core" }, "", MILLI),
            (None, _) if is_size => (resource, "GiB", GIB / MIB),
            (None, _) => (resource, "", 1),
        };
        NewVertex {
            kind: kind.to_owned().into(),
            unit: unit.into(),
            divisible: Some(steps),
            ..NewVertex::default()
        }
    }

    fn would_add(&self, resource: &str, amount: u64) -> bool {
        match self.kind_of(resource) {
            Some(kind) => self.whole_steps(kind, resource, amount) > 0,
            None => {
                let is_new = self.named(&self.pool_draft(resource).kind).is_none();
                amount > 0
                    && is_new
                    && self.kinds.len() < crate::graph::MAX_KINDS
                    && resource.len() <= MAX_NAME
            }
        }
    }

    /// A resource that the graph has no room for is left out, so a pod that needs it waits.
    fn add_pool(&mut self, parent: VertexId, resource: &str, amount: u64) {
        let draft = NewVertex { rank: self.vertices[parent.index()].rank, ..self.pool_draft(resource) };
        if self.would_add(resource, amount)
            && let Ok(kind) = self.intern(&draft)
            && let size @ 1.. = self.whole_steps(kind, resource, amount)
        {
            let _ = self.push(Some(parent), NewVertex { size, ..draft });
        }
    }
}
