//! Puts Kubernetes nodes into the resource graph. Each becomes a `node` vertex with one divisible pool for
//! each of its resources, and has no agent.

use std::collections::BTreeMap;

use super::{Host, PodInfo, PodRequests};
use crate::graph::{
    Amounts, Graph, Inventory, MAX_NAME, NewVertex, ResourceType, ResourceUnits, Sharing, VertexId,
};
use crate::text::units::{GIB, MIB};

/// The name and the value of the property that marks a Kubernetes node. Both are stored in the log.
pub const PROPERTY: &str = "kubernetes";
const PROPERTY_VALUE: &str = "outpost";
/// The millicores in one core.
const MILLI: u64 = 1000;
/// The largest size of a pool, in base units. It keeps sums over the whole machine from overflowing.
const MAX_POOL_SIZE: u64 = 1 << 40;

/// Whether a Kubernetes resource is measured in bytes.
fn is_size(resource: &str) -> bool {
    matches!(resource, "memory" | "ssd" | "ephemeral-storage") || resource.starts_with("hugepages-")
}

/// Whether any of these amounts is a size that is not a whole number of MiB.
pub fn has_partial_size(amounts: &PodRequests) -> bool {
    amounts.iter().any(|(resource, amount)| is_size(resource) && amount % MIB != 0)
}

/// How bytes are rounded to base units.
type Divide = fn(u64, u64) -> u64;

impl Host {
    fn rounding(&self) -> Divide {
        if self.counts_bytes { u64::div_ceil } else { u64::div_euclid }
    }
}

impl Graph {
    pub(crate) fn is_kubernetes_node(&self, node: VertexId) -> bool {
        self[node].properties.iter().any(|(name, value)| name == PROPERTY && value == PROPERTY_VALUE)
    }

    /// A quick test that is false only if the graph has no Kubernetes node. Adding the first one adds the
    /// resource type `pods`.
    pub(crate) fn may_have_kubernetes_nodes(&self) -> bool {
        self.type_named("pods").is_some()
    }

    /// Converts a pod's requests to base units. It also returns the name of a requested resource that no node
    /// has ever had, if there is one.
    pub(crate) fn pod_amounts<'a>(&self, info: &'a PodInfo) -> (Amounts, Option<&'a str>) {
        self.amounts(&info.requests, if info.counts_bytes { u64::div_euclid } else { u64::div_ceil })
    }

    /// Converts bytes of SSD to base units, rounded up.
    pub(crate) fn ssd_amounts(&self, bytes: u64) -> Amounts {
        self.amounts(&[("ssd".into(), bytes)].into(), u64::div_ceil).0
    }

    /// The bytes of each size that a pod requests.
    pub(crate) fn pod_sizes(&self, info: &PodInfo) -> impl Iterator<Item = (ResourceType, u64)> {
        let sizes = info.requests.iter().filter(|(name, _)| is_size(name));
        sizes.filter_map(|(name, &bytes)| Some((self.inventory.type_of(name)?, bytes)))
    }

    /// For each size that a pod requests, the bytes that it needs beyond what is booked for it.
    pub(crate) fn unbooked_bytes(&self, info: &PodInfo) -> impl Iterator<Item = (ResourceType, u64)> {
        let sizes = info.counts_bytes.then(|| self.pod_sizes(info)).into_iter().flatten();
        sizes.filter_map(|(kind, bytes)| Some((kind, bytes % self.base_unit_bytes(kind)?)))
    }

    /// The bytes that are free of one of a node's sizes, if `available` base units of its pool are.
    pub(crate) fn free_bytes(&self, host: &Host, kind: ResourceType, available: u64) -> Option<u64> {
        let unit = self.base_unit_bytes(kind)?;
        let capacity = host.capacity.get(self.type_name(kind)).filter(|_| host.counts_bytes);
        let rounded_up_by = capacity.map_or(0, |capacity| (unit - capacity % unit) % unit);
        Some(available.saturating_mul(unit).saturating_sub(rounded_up_by))
    }

    fn amounts<'a>(&self, requests: &'a PodRequests, divide: Divide) -> (Amounts, Option<&'a str>) {
        let mut amounts = Amounts::default();
        let mut unknown = None;
        for (name, &need) in requests.iter().filter(|(_, need)| **need > 0) {
            match self.inventory.type_of(name) {
                Some(kind) => amounts.put(kind, self.inventory.base_units(kind, name, need, divide)),
                None => unknown = Some(&**name),
            }
        }
        (amounts, unknown)
    }

    /// The normalized resources that take these amounts from a node's pools. The error is a resource type for
    /// which the node has no pool.
    pub(crate) fn pod_resources(
        &self,
        node: VertexId,
        amounts: &Amounts,
    ) -> Result<Vec<ResourceUnits>, ResourceType> {
        let mut resources = Vec::new();
        for (kind, units) in amounts.iter() {
            let vertex = self.pool(node, kind).ok_or(kind)?;
            resources.push(ResourceUnits { vertex, units });
        }
        self.normalize(&mut resources);
        Ok(resources)
    }

    /// A node's pool of one resource type.
    pub(crate) fn pool(&self, node: VertexId, kind: ResourceType) -> Option<VertexId> {
        let is_wanted = |id: &VertexId| (self[*id].kind, self[*id].sharing) == (kind, Sharing::Pool);
        self.children(node).iter().copied().find(is_wanted)
    }

    /// Whether the graph has the node in the rack that the node's label names.
    pub(crate) fn is_in_its_rack(&self, node: VertexId, host: &Host) -> bool {
        self.rack_of(node).map(|rack| self[rack].name()) == host.rack
    }
}

/// A batch of changes to the Kubernetes nodes of a graph. Building a new graph costs as much for one change
/// as for many.
pub(crate) struct NodeEdits<'a> {
    graph: &'a Graph,
    /// The changed copy of the graph's inventory; `None` until something changes.
    edited: Option<Inventory>,
    /// The racks by name, including those added by this batch.
    racks: BTreeMap<String, VertexId>,
    /// The id and rank for the next node that is added.
    next: i64,
    /// The bytes of SSD to give each rack that this batch adds.
    rack_ssd: u64,
}

impl<'a> NodeEdits<'a> {
    pub(crate) fn new(graph: &'a Graph, rack_ssd: u64) -> Self {
        let racks = graph.racks().map(|id| (graph[id].name(), id)).collect();
        let last = graph.hosts().iter().map(|&host| graph[host].id.max(graph[host].rank)).max();
        Self { graph, edited: None, racks, next: last.unwrap_or(-1).saturating_add(1), rack_ssd }
    }

    /// The inventory to change, which is copied from the graph on first use.
    fn edit(&mut self) -> &mut Inventory {
        self.edited.get_or_insert_with(|| self.graph.inventory.clone())
    }

    /// Builds the new graph; `None` if nothing has changed.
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
        let properties = vec![(PROPERTY.into(), PROPERTY_VALUE.into())];
        let inventory = self.edit();
        inventory.intern(&inventory.new_pool("pods"))?;
        let node = inventory
            .push(Some(parent), NewVertex { rank, properties, ..NewVertex::branch("node", name, rank) })?;
        for (name, &amount) in host.capacity.iter() {
            inventory.add_pool(node, name, amount, host.rounding());
        }
        self.next = rank.saturating_add(1);
        Ok(node)
    }

    /// Finds a rack by its name, and adds it with its SSD if it is new.
    fn rack(&mut self, name: &str) -> Result<VertexId, String> {
        if let Some(&known) = self.racks.get(name) {
            return Ok(known);
        }
        let id = self.racks.len() as i64;
        let ssd = self.rack_ssd;
        let rack = self.edit().push(Some(VertexId::ROOT), NewVertex::branch("rack", name, id))?;
        self.edit().add_pool(rack, "ssd", ssd, u64::div_euclid);
        self.racks.insert(name.to_owned(), rack);
        Ok(rack)
    }

    /// Resizes a node's pools to match its capacity, but shrinks no pool below the amount of it that
    /// `allocated` gives. Returns whether every pool has reached its new size.
    pub(crate) fn resize(
        &mut self,
        node: VertexId,
        host: &Host,
        allocated: impl Fn(VertexId) -> u64,
    ) -> bool {
        let graph = self.graph;
        let mut wanted = BTreeMap::new();
        let mut is_done = true;
        let divide = host.rounding();
        for (name, &amount) in &host.capacity {
            match graph.inventory.type_of(name).and_then(|kind| Some((kind, graph.pool(node, kind)?))) {
                Some((kind, pool)) => {
                    wanted.insert(pool, graph.inventory.pool_size(kind, name, amount, divide));
                }
                None if graph.inventory.would_add(name, amount, divide) => {
                    self.edit().add_pool(node, name, amount, divide)
                }
                None => {}
            }
        }
        for &pool in graph.children(node).iter().filter(|&&id| graph[id].sharing == Sharing::Pool) {
            let wanted = wanted.get(&pool).copied().unwrap_or(0);
            let size = wanted.max(allocated(pool).min(graph[pool].size));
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
    /// The resource type for a Kubernetes resource name. Kubernetes's `cpu` is the type `core`, unless the
    /// machine also has cores that are granted whole; then it is the type `cpu`.
    fn type_of(&self, resource: &str) -> Option<ResourceType> {
        let mut cores = ["cpu", "core"].into_iter().filter_map(|name| self.named(name));
        match resource {
            "cpu" => cores.find(|kind| self.types[kind.index()].base_units == MILLI),
            other => self.named(other),
        }
    }

    /// If `addition` has cores that are granted whole, renames the type of Kubernetes's divisible cores from
    /// `core` to `cpu`, so that the two types can exist in one graph.
    pub(crate) fn make_way_for_cores(&mut self, addition: &Self) {
        let has_whole =
            addition.named("core").is_some_and(|kind| addition.types[kind.index()].base_units == 1);
        if has_whole
            && self.named("cpu").is_none()
            && let Some(kind) = self.type_of("cpu")
        {
            self.types[kind.index()].name = "cpu".into();
        }
    }

    /// Converts an amount of a Kubernetes resource to base units. `divide` decides how bytes are rounded.
    fn base_units(&self, kind: ResourceType, resource: &str, amount: u64, divide: Divide) -> u64 {
        let info = &self.types[kind.index()];
        let base_units = match info.base_unit_bytes() {
            Some(bytes) => divide(amount, bytes),
            None if resource == "cpu" => amount,
            None => amount.saturating_mul(info.base_units),
        };
        // A request that is too large for any pool must still be too large after it is clamped.
        base_units.min(MAX_POOL_SIZE + 1)
    }

    /// The size of a pool with this capacity, in base units.
    fn pool_size(&self, kind: ResourceType, resource: &str, amount: u64, divide: Divide) -> u64 {
        self.base_units(kind, resource, amount, divide).min(MAX_POOL_SIZE)
    }

    /// Describes a pool of a Kubernetes resource, without its size.
    fn new_pool(&self, resource: &str) -> NewVertex<'static> {
        let (kind, unit, base_units) = match (self.type_of(resource), resource) {
            (Some(kind), _) => (&*self.types[kind.index()].name, "", 1),
            (None, "cpu") => (if self.named("core").is_some() { "cpu" } else { "core" }, "", MILLI),
            (None, _) if is_size(resource) => (resource, "GiB", GIB / MIB),
            (None, _) => (resource, "", 1),
        };
        NewVertex {
            kind: kind.to_owned().into(),
            unit: unit.into(),
            divisible: Some(base_units),
            ..NewVertex::default()
        }
    }

    /// Whether `add_pool` would try to add a pool: the amount is not too small, and the resource type exists
    /// or can be added.
    fn would_add(&self, resource: &str, amount: u64, divide: Divide) -> bool {
        match self.type_of(resource) {
            Some(kind) => self.pool_size(kind, resource, amount, divide) > 0,
            None => {
                let is_new = self.named(&self.new_pool(resource).kind).is_none();
                amount > 0
                    && is_new
                    && self.types.len() < crate::graph::MAX_TYPES
                    && resource.len() <= MAX_NAME
            }
        }
    }

    /// Adds a pool of a Kubernetes resource beneath a vertex. A resource that would exceed the graph's limits
    /// is left out, so a pod that needs it waits.
    fn add_pool(&mut self, parent: VertexId, resource: &str, amount: u64, divide: Divide) {
        let new_vertex = NewVertex { rank: self.vertices[parent.index()].rank, ..self.new_pool(resource) };
        if self.would_add(resource, amount, divide)
            && let Ok(kind) = self.intern(&new_vertex)
            && let size @ 1.. = self.pool_size(kind, resource, amount, divide)
        {
            let _ = self.push(Some(parent), NewVertex { size, ..new_vertex });
        }
    }
}
