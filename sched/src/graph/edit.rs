//! Growing and shrinking a machine. Vertices keep their ids, so every hold stays valid.

use super::{Graph, Inventory, MAX_KINDS, ResourceType, ResourceUnits, Sharing, Vertex, VertexId};

impl Graph {
    /// This machine with whatever `addition` has that it lacks. Resources are the same if their paths are.
    pub(crate) fn attach(&self, addition: &Graph) -> Result<Self, String> {
        let mut inventory = self.inventory.clone();
        inventory.make_way_for_cores(&addition.inventory);
        // Where each of the addition's branches is in the result.
        let mut places: Vec<Option<VertexId>> = vec![None; addition.vertices().len()];
        let mut last_rank = [self, addition]
            .iter()
            .flat_map(|graph| graph.hosts().iter().map(|&host| graph[host].rank))
            .max()
            .unwrap_or(0);
        for id in addition.present() {
            let vertex = &addition[id];
            let kind = inventory.adopt_kind(addition, vertex.kind)?;
            let parent = vertex.parent.and_then(|parent| places[parent.index()]);
            let mut gone = vertex.gone;
            for member in vertex
                .members(vertex.everything())
                .filter(|_| parent.is_none_or(|parent| self.contains(parent)))
            {
                let Some(known) = self.children_at(parent, &addition.segment(id, member)).next() else {
                    continue;
                };
                let has_children = !addition.children(id).is_empty();
                if (self[known.vertex].kind, self[known.vertex].size) != (kind, vertex.size)
                    || (has_children && self[known.vertex].sharing != Sharing::Branch)
                {
                    return Err(format!(
                        "{} is there already, with another type or size; remove it first",
                        addition.member_path(id, member)
                    ));
                }
                places[id.index()] = Some(known.vertex);
                gone |= if vertex.sharing == Sharing::Pool { u64::MAX } else { 1 << member };
            }
            let mut new = Vertex { kind, parent, gone, ..vertex.clone() };
            // A file that lists only the new nodes counts their ranks from zero again.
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
                let theirs = addition.path(id);
                let ours = self.path(VertexId::ROOT);
                return Err(format!(
                    "its root is {theirs}, but this machine's is {ours}; give the paths from the same root"
                ));
            }
            places[id.index()] = Some(inventory.append(new));
        }
        for &(parent, child) in &addition.inventory.cross_edges {
            let edge = places[parent.index()].zip(places[child.index()]);
            inventory.cross_edges.extend(edge.filter(|edge| !self.inventory.cross_edges.contains(edge)));
        }
        Self::new(inventory)
    }

    /// The properties that `addition` gives to nodes which this machine has without them.
    pub fn missing_properties<'a>(&self, addition: &'a Graph) -> Vec<(VertexId, &'a (String, String))> {
        let mut missing = Vec::new();
        for theirs in addition.nodes() {
            let Some(own) = self.node(&addition[theirs].name()) else { continue };
            let lacking = addition[theirs]
                .properties
                .iter()
                .filter(|property| !self[own].properties.contains(property));
            missing.extend(lacking.map(|property| (own, property)));
        }
        missing
    }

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

    /// This graph as an addition, whose nodes get new ids wherever they get new ranks. Policies order nodes by id.
    ///
    /// `attach` keeps an id that a name ends in, as `node10` does in 0 if it is a file's first node.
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

    /// This machine without some resources and all beneath them.
    pub(crate) fn remove(&self, what: &[ResourceUnits]) -> Result<Self, String> {
        let mut inventory = self.inventory.clone();
        for units in what {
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

    fn adopt_kind(&mut self, other: &Graph, kind: ResourceType) -> Result<ResourceType, String> {
        let info = &other.inventory.kinds[kind.index()];
        let position = self.named(&info.name).map_or(self.kinds.len(), ResourceType::index);
        match self.kinds.get(position) {
            Some(own) if own.base_units != info.base_units => {
                return Err(format!(
                    "`{}` is divisible in one graph and whole in the other; use the same format",
                    info.name
                ));
            }
            None if position == MAX_KINDS => {
                return Err(format!("a graph may have {MAX_KINDS} resource types"));
            }
            None => self.kinds.push(info.clone()),
            Some(_) => {}
        }
        Ok(ResourceType(position as u8))
    }

    /// Sets a property on one resource. A member of a run moves to a vertex of its own, which is returned.
    pub(crate) fn set_property(&mut self, what: ResourceUnits, name: &str, value: &str) -> VertexId {
        let mut id = what.vertex;
        let vertex = &mut self.vertices[id.index()];
        if matches!(vertex.sharing, Sharing::Bitmap(2..)) {
            let member = what.units.trailing_zeros();
            let id_in_run = vertex.id.saturating_add(member.into());
            let down = vertex.down >> member & 1;
            let alone =
                Vertex { sharing: Sharing::Bitmap(1), id: id_in_run, down, gone: 0, ..vertex.clone() };
            vertex.gone |= what.units;
            id = self.append(alone);
        }
        let properties = &mut self.vertices[id.index()].properties;
        let mut all: std::collections::BTreeMap<_, _> = std::mem::take(properties).into_iter().collect();
        all.insert(name.to_owned(), value.to_owned());
        *properties = all.into_iter().collect();
        id
    }
}
