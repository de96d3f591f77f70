//! Makes a new graph with resources added or removed. Vertices keep their ids, so the resources of running
//! jobs stay valid.

use super::{Graph, Inventory, MAX_TYPES, ResourceType, ResourceUnits, Sharing, Vertex, VertexId};

impl Graph {
    /// Returns this graph plus every resource of `addition` that it lacks. Two resources are the same if
    /// their paths are equal.
    pub(crate) fn attach(&self, addition: &Graph) -> Result<Self, String> {
        let mut inventory = self.inventory.clone();
        inventory.make_way_for_cores(&addition.inventory);
        // For each vertex of the addition, its id in the new graph, once that is known.
        let mut places: Vec<Option<VertexId>> = vec![None; addition.vertices().len()];
        let mut last_rank = [self, addition]
            .iter()
            .flat_map(|graph| graph.hosts().iter().map(|&host| graph[host].rank))
            .max()
            .unwrap_or(0);
        for id in addition.present() {
            let vertex = &addition[id];
            let kind = inventory.import_type(addition, vertex.kind)?;
            let parent = vertex.parent.and_then(|parent| places[parent.index()]);
            // Mark as gone whatever this graph has already. Nothing can exist yet beneath a new parent.
            let mut gone = vertex.gone;
            let is_parent_old = parent.is_none_or(|parent| self.contains(parent));
            let may_exist = if is_parent_old { vertex.everything() } else { 0 };
            for offset in vertex.offsets(may_exist) {
                let Some(known) = self.children_at(parent, &addition.segment(id, offset)).next() else {
                    continue;
                };
                let has_children = !addition.children(id).is_empty();
                if (self[known.vertex].kind, self[known.vertex].size) != (kind, vertex.size)
                    || (has_children && self[known.vertex].sharing != Sharing::Branch)
                {
                    return Err(format!(
                        "{} is there already, with another type or size; remove it first",
                        addition.path_at(id, offset)
                    ));
                }
                places[id.index()] = Some(known.vertex);
                gone |= if vertex.sharing == Sharing::Pool { u64::MAX } else { 1 << offset };
            }
            let mut new = Vertex { kind, parent, gone, ..vertex.clone() };
            // A file that lists only the new nodes numbers their ranks from zero again. A new host whose rank
            // is taken therefore gets the next free rank, and so do the resources inside it.
            if let Ok(rank) = u64::try_from(new.rank)
                && addition.link(id).host == Some(id)
                && new.everything() != 0
                && self.has_rank(rank)
            {
                last_rank = last_rank.saturating_add(1);
                new.id = if new.numbered || new.id != new.rank { new.id } else { last_rank };
                new.rank = last_rank;
            } else if let Some(host) =
                addition.link(id).host.filter(|&host| host != id && addition[host].rank == new.rank)
            {
                new.rank =
                    places[host.index()].map_or(new.rank, |host| inventory.vertices[host.index()].rank);
            }
            if new.everything() == 0 {
                continue;
            }
            if parent.is_none() {
                let new_root = addition.path(id);
                let old_root = self.path(VertexId::ROOT);
                return Err(format!(
                    "its root is {new_root}, but this machine's is {old_root}; give the paths from the same root"
                ));
            }
            places[id.index()] = Some(inventory.append(new));
        }
        for &(parent, child) in &addition.inventory.cross_edges {
            if let Some(edge) = places[parent.index()].zip(places[child.index()])
                && !self.inventory.cross_edges.contains(&edge)
            {
                inventory.cross_edges.push(edge);
            }
        }
        Self::new(inventory)
    }

    /// The properties that a node has in `addition` but lacks in this graph, each with the node's id in this
    /// graph.
    pub fn missing_properties<'a>(&self, addition: &'a Graph) -> Vec<(VertexId, &'a (String, String))> {
        let mut missing = Vec::new();
        for added in addition.nodes() {
            let Some(node) = self.node(&addition[added].name()) else { continue };
            for property in &addition[added].properties {
                if !self[node].properties.contains(property) {
                    missing.push((node, property));
                }
            }
        }
        missing
    }

    /// Returns this graph with the properties that `addition` gives to its nodes.
    pub(crate) fn with_properties_of(self, addition: &Graph) -> Result<Self, String> {
        let missing = self.missing_properties(addition);
        if missing.is_empty() {
            return Ok(self);
        }
        let mut inventory = self.inventory.clone();
        for (node, (name, value)) in missing {
            inventory.set_property(self.all_of(node), name, value);
        }
        Self::new(inventory)
    }

    /// Prepares this graph for `attach`, so that a node which gets a new rank there also gets a new id. That
    /// matters because match policies order nodes by id.
    ///
    /// `attach` keeps an id that the node's name ends in, as `node10` does in 0 if it is a file's first node.
    /// So each node whose rank is taken stores its whole name here, apart from its id.
    pub fn as_addition(&self, is_rank_taken: impl Fn(u64) -> bool) -> Inventory {
        let mut inventory = self.inventory.clone();
        for node in self.nodes() {
            let vertex = &mut inventory.vertices[node.index()];
            let may_move = vertex.id == vertex.rank && u64::try_from(vertex.rank).is_ok_and(&is_rank_taken);
            if may_move && vertex.sharing == Sharing::Branch {
                vertex.stem = vertex.name().into();
                vertex.numbered = false;
            }
        }
        inventory
    }

    pub fn has_rank(&self, rank: u64) -> bool {
        self.hosts_ranked(rank..=rank).next().is_some()
    }

    /// Returns this graph without some resources and everything beneath them.
    pub(crate) fn remove(&self, resources: &[ResourceUnits]) -> Result<Self, String> {
        let mut inventory = self.inventory.clone();
        for units in resources {
            if units.vertex == VertexId::ROOT {
                return Err("the root cannot be removed".into());
            }
            inventory.vertices[units.vertex.index()].gone |= units.units;
            for below in self.subtree(units.vertex).skip(1) {
                inventory.vertices[below.index()].gone = u64::MAX;
            }
        }
        Self::new(inventory)
    }
}

impl Inventory {
    fn append(&mut self, vertex: Vertex) -> VertexId {
        self.vertices.push(vertex);
        VertexId(self.vertices.len() as u32 - 1)
    }

    /// Finds a resource type of another graph in this inventory by its name, and adds it if it is new.
    fn import_type(&mut self, other: &Graph, kind: ResourceType) -> Result<ResourceType, String> {
        let info = &other.inventory.types[kind.index()];
        let position = self.named(&info.name).map_or(self.types.len(), ResourceType::index);
        match self.types.get(position) {
            Some(known) if known.base_units != info.base_units => {
                return Err(format!(
                    "`{}` is divisible in one graph and whole in the other; use the same format",
                    info.name
                ));
            }
            None if position == MAX_TYPES => {
                return Err(format!("a graph may have {MAX_TYPES} resource types"));
            }
            None => self.types.push(info.clone()),
            Some(_) => {}
        }
        Ok(ResourceType(position as u8))
    }

    /// Sets a property on one resource, and returns the resource's vertex. The leaves of a bitmap have the
    /// same properties, so a leaf with neighbours first moves to a new vertex.
    pub(crate) fn set_property(&mut self, resources: ResourceUnits, name: &str, value: &str) -> VertexId {
        let mut id = resources.vertex;
        let vertex = &mut self.vertices[id.index()];
        if matches!(vertex.sharing, Sharing::Bitmap(2..)) {
            let offset = resources.units.trailing_zeros();
            let leaf_id = vertex.id.saturating_add(offset.into());
            let down = vertex.down >> offset & 1;
            let alone = Vertex { sharing: Sharing::Bitmap(1), id: leaf_id, down, gone: 0, ..vertex.clone() };
            vertex.gone |= resources.units;
            id = self.append(alone);
        }
        let properties = &mut self.vertices[id.index()].properties;
        let mut all: std::collections::BTreeMap<_, _> = std::mem::take(properties).into_iter().collect();
        all.insert(name.to_owned(), value.to_owned());
        *properties = all.into_iter().collect();
        id
    }
}
