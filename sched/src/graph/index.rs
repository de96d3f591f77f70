//! Validates an inventory, and builds a graph's indexes and shards from it.

use std::collections::BTreeMap;

use super::{
    Graph, HOST_TYPES, Inventory, Link, MAX_TYPES, RACK_TYPES, Region, ShardId, Sharing, TypeFacts, Vertex,
    VertexId, id_key,
};
use crate::text::hostlist;

/// The limit on the depth of the tree. It bounds the matcher's stack, since matching recurses at each level.
pub(crate) const MAX_DEPTH: u8 = 32;
/// The most hosts in one shard, for hosts that lie outside any rack.
const HOSTS_PER_SHARD: usize = 32;

impl Graph {
    pub fn new(inventory: Inventory) -> Result<Self, String> {
        Self::build(inventory, true)
    }

    /// Builds a graph with every vertex in the trunk, so that tests can show that sharding changes no answer.
    #[cfg(test)]
    pub(crate) fn unsharded(inventory: Inventory) -> Result<Self, String> {
        Self::build(inventory, false)
    }

    fn build(mut inventory: Inventory, sharded: bool) -> Result<Self, String> {
        check(&inventory)?;
        let gpu_types = inventory.index_gpu_types()?;
        let mut graph = Self {
            inventory,
            links: Vec::new(),
            children: Vec::new(),
            totals: Vec::new(),
            type_facts: Vec::new(),
            regions: vec![Region::default()],
            node_type: None,
            cross_children: BTreeMap::new(),
            branches: Vec::new(),
            hosts: Vec::new(),
            by_name: Default::default(),
            by_rank: Vec::new(),
            gpu_types,
        };
        graph.node_type = graph.type_named(HOST_TYPES[0]);
        graph.link_downwards();
        graph.sum_upwards();
        graph.order_children();
        graph.count_siblings();
        if sharded {
            graph.cut_into_shards(VertexId::ROOT);
        }
        graph.fill_regions();
        graph.find_adjacent_shards();
        graph.make_shard_names_unique();
        graph.index_cross_edges()?;
        Ok(graph)
    }

    /// Visits parents before children, to give each vertex its host, rack and depth. It also collects the
    /// lists of hosts and branches, and the facts about each resource type.
    fn link_downwards(&mut self) {
        let named = |names: [&str; 2]| -> Vec<bool> {
            self.inventory.types.iter().map(|kind| names.contains(&&*kind.name)).collect()
        };
        let is_host = named(HOST_TYPES);
        let is_rack = named(RACK_TYPES);
        self.type_facts = is_host.iter().map(|&is_host| TypeFacts::new(is_host)).collect();
        self.branches = vec![Vec::new(); self.type_facts.len()];
        let mut rows = 0;
        for (id, vertex) in (0..).map(VertexId).zip(&self.inventory.vertices) {
            let parent = vertex.parent.map(|parent| &self.links[parent.index()]);
            let kind = vertex.kind.index();
            let mut host = parent.and_then(|parent| parent.host);
            if host.is_none() && is_host[kind] {
                host = Some(id);
            }
            let mut rack = parent.and_then(|parent| parent.rack);
            if rack.is_none() && host.is_none() && is_rack[kind] {
                rack = Some(id);
            }
            let key = host.map(|host| id_key(self[host].id));
            self.links.push(Link {
                children: 0..0,
                row: rows,
                shard: ShardId::TRUNK,
                cell: 0,
                host,
                rack,
                lowest_host: key.unwrap_or(u32::MAX),
                highest_host: key.unwrap_or(0),
                position: 0,
                postorder: 0,
                depth: parent.map_or(0, |parent| parent.depth + 1),
                child_types: 0,
                has_cross_edges: false,
            });
            rows += u32::from(vertex.sharing == Sharing::Branch);
            if vertex.everything() == 0 {
                continue;
            }
            if vertex.sharing == Sharing::Branch {
                self.branches[kind].push(id);
            }
            self.type_facts[kind].include(vertex, host.is_some());
            self.type_facts[kind].hosts_nest |= is_host[kind] && host != Some(id);
            if host == Some(id) {
                self.hosts.push(id);
                self.by_name.entry(vertex.name()).or_default().push(id);
                if let Ok(rank) = vertex.rank.try_into() {
                    self.by_rank.push((rank, id));
                }
            }
        }
        self.by_rank.sort_unstable();
        self.totals = vec![0; rows as usize * self.type_facts.len()];
    }

    /// Visits children before parents, to give each branch its totals, the types of its children and the
    /// range of the host ids beneath it.
    fn sum_upwards(&mut self) {
        let width = self.type_facts.len();
        for id in self.vertices().rev() {
            let vertex = &self.inventory.vertices[id.index()];
            let Some(parent) = vertex.parent else { continue };
            if vertex.everything() == 0 {
                continue;
            }
            let Link { row, lowest_host, highest_host, .. } = self.links[id.index()];
            let above = &mut self.links[parent.index()];
            above.lowest_host = above.lowest_host.min(lowest_host);
            above.highest_host = above.highest_host.max(highest_host);
            above.child_types |= vertex.kind.bit();
            let sums = above.row as usize * width;
            self.totals[sums + vertex.kind.index()] += vertex.amount(vertex.everything());
            if let Some(gpu_type) = self.gpu_types.get(&id) {
                self.totals[sums + gpu_type.index()] += vertex.amount(vertex.everything());
            }
            if vertex.sharing == Sharing::Branch {
                for kind in 0..width {
                    self.totals[sums + kind] += self.totals[row as usize * width + kind];
                }
            }
        }
    }

    /// Sorts each vertex's children into matching order, and numbers the vertices in postorder.
    fn order_children(&mut self) {
        let mut children: Vec<VertexId> = self.present().skip(1).collect();
        children
            .sort_by_cached_key(|&child| (self[child].parent, self.link(child).lowest_host, self[child].id));
        let vertices = &self.inventory.vertices;
        let mut start = 0;
        for siblings in children.chunk_by(|a, b| vertices[a.index()].parent == vertices[b.index()].parent) {
            let mut highest = 0;
            for (position, child) in (0..).zip(siblings) {
                let link = &mut self.links[child.index()];
                highest = link.highest_host.max(highest);
                link.position = position;
                link.highest_host = highest;
            }
            let parent = vertices[siblings[0].index()].parent.unwrap_or(VertexId::ROOT);
            let end = start + siblings.len() as u32;
            self.links[parent.index()].children = start..end;
            start = end;
        }
        self.children = children;
        let mut stack = vec![VertexId::ROOT];
        let mut next = self.links.len() as u32;
        while let Some(vertex) = stack.pop() {
            next -= 1;
            self.links[vertex.index()].postorder = next;
            stack.extend(self.children(vertex));
        }
    }

    /// Finds, for each resource type, the most resources of that type that one branch has as direct children.
    fn count_siblings(&mut self) {
        let mut counts = vec![0; self.type_facts.len()];
        for &branch in self.branches.iter().flatten() {
            for &child in self.children(branch) {
                counts[self[child].kind.index()] +=
                    self[child].offsets(self[child].everything()).count() as u64;
            }
            for (facts, count) in self.type_facts.iter_mut().zip(&mut counts) {
                facts.max_siblings = facts.max_siblings.max(std::mem::take(count));
            }
        }
    }

    /// Makes a shard of each rack beneath a trunk vertex, and of each batch of adjacent hosts outside the
    /// racks. Only the roots are assigned here; `fill_regions` assigns the vertices beneath them.
    fn cut_into_shards(&mut self, trunk: VertexId) {
        if self.link(trunk).host.is_some() {
            return;
        }
        let children = self.children(trunk).to_vec();
        let is_host = |child: &VertexId| self.link(*child).host.is_some();
        let batches = children.chunk_by(|a, b| is_host(a) && is_host(b));
        for roots in batches.flat_map(|batch| batch.chunks(HOSTS_PER_SHARD)).collect::<Vec<_>>() {
            let first = self.link(roots[0]);
            if first.host.is_none() && first.rack != Some(roots[0]) {
                self.cut_into_shards(roots[0]);
                continue;
            }
            let name = hostlist::compress(&roots.iter().map(|&root| self[root].name()).collect::<Vec<_>>());
            for root in roots {
                self.links[root.index()].shard = ShardId(self.regions.len() as u32);
            }
            self.regions.push(Region { name, roots: roots.to_vec(), ..Region::default() });
        }
    }

    /// Validates and indexes the cross edges, each of which gives a resource a second parent.
    ///
    /// The resource is added to the totals of the second parent and of its ancestors. An ancestor of both
    /// parents then counts it twice, so those totals are only upper bounds.
    fn index_cross_edges(&mut self) -> Result<(), String> {
        let tree_totals =
            if self.inventory.cross_edges.is_empty() { Vec::new() } else { self.totals.clone() };
        let width = self.type_facts.len();
        let mut parent_types = BTreeMap::new();
        for (parent, child) in self.inventory.cross_edges.clone() {
            if !self.contains(parent) || !self.contains(child) || self[parent].sharing != Sharing::Branch {
                return Err("the graph's list of edges is damaged".into());
            }
            let Some(first_parent) = self[child].parent else { continue };
            if self[parent].everything() == 0 || self[child].everything() == 0 {
                continue;
            }
            let types_above = parent_types.entry(child).or_insert(self[first_parent].kind.bit());
            let repeats_type = *types_above & self[parent].kind.bit() != 0;
            *types_above |= self[parent].kind.bit();
            if repeats_type
                || self.link(parent).rack.or(self.link(parent).host).is_some()
                || self.ancestors(parent).any(|above| above == child)
            {
                let parent = self.path(parent);
                let child = self.path(child);
                return Err(format!(
                    "{parent} cannot be a second parent of {child}: it must lie outside racks and nodes, and differ in type from the others"
                ));
            }
            let mut amounts = vec![0; width];
            if self[child].sharing == Sharing::Branch {
                amounts.copy_from_slice(&tree_totals[self.link(child).row as usize * width..][..width]);
            }
            amounts[self[child].kind.index()] += self[child].amount(self[child].everything());
            for above in self.ancestors(parent).collect::<Vec<_>>() {
                let link = &mut self.links[above.index()];
                link.has_cross_edges = true;
                for (total, amount) in self.totals[link.row as usize * width..].iter_mut().zip(&amounts) {
                    *total = total.saturating_add(*amount);
                }
            }
            self.links[parent.index()].child_types |= self[child].kind.bit();
            let kind = self[child].kind;
            let resources = self[child].offsets(self[child].everything()).count();
            self.type_facts[kind.index()].max_siblings += resources as u64;
            self.cross_children.entry(parent).or_default().push(child);
        }
        Ok(())
    }

    /// Assigns every vertex to the shard of its root, and lists each shard's vertices and totals.
    fn fill_regions(&mut self) {
        for region in &mut self.regions {
            region.totals = vec![0; self.type_facts.len()];
        }
        for id in self.present().collect::<Vec<_>>() {
            let vertex = &self.inventory.vertices[id.index()];
            let inherited = vertex.parent.map_or(ShardId::TRUNK, |parent| self.links[parent.index()].shard);
            let link = &mut self.links[id.index()];
            link.shard = link.shard.max(inherited);
            let region = &mut self.regions[link.shard.index()];
            link.cell = region.vertices.len() as u32;
            region.vertices.push(id);
            region.totals[vertex.kind.index()] += vertex.amount(vertex.everything());
        }
        self.regions[0].roots = vec![VertexId::ROOT];
    }

    /// Records, for each shard, the range of shards whose roots are adjacent siblings.
    fn find_adjacent_shards(&mut self) {
        let follows = |&a: &ShardId, &b: &ShardId| {
            let first = self.region(a).roots[0];
            let next = self.region(b).roots[0];
            let end = self.link(first).position as usize + self.region(a).roots.len();
            self[first].parent == self[next].parent && end == self.link(next).position as usize
        };
        let shards: Vec<ShardId> = self.shards().collect();
        let ranges: Vec<_> =
            shards.chunk_by(follows).map(|chunk| chunk[0].0..chunk[0].0 + chunk.len() as u32).collect();
        for range in ranges {
            for shard in range.clone() {
                self.regions[shard as usize].adjacent_shards = range.clone();
            }
        }
    }

    /// Names a shard by the path of its first root if another shard has the same name.
    fn make_shard_names_unique(&mut self) {
        let mut uses = BTreeMap::<String, u32>::new();
        for region in &self.regions {
            *uses.entry(region.name.clone()).or_default() += 1;
        }
        for shard in self.shards() {
            if uses[self.shard_name(shard)] > 1 {
                self.regions[shard.index()].name = self.path(self.region(shard).roots[0]);
            }
        }
    }
}

impl TypeFacts {
    /// The facts about a resource type before any of its vertices has been included.
    fn new(is_host: bool) -> Self {
        Self {
            only_in_hosts: true,
            any_in_hosts: false,
            is_host,
            hosts_nest: false,
            only_branches: true,
            waste: 0,
            largest: 1,
            max_siblings: 0,
            smallest: u64::MAX,
            lowest_id: u32::MAX,
            highest_id: 0,
        }
    }

    /// Updates the facts with one more vertex of the type.
    fn include(&mut self, vertex: &Vertex, in_host: bool) {
        let granule = if vertex.sharing == Sharing::Pool { 1 } else { vertex.size };
        let last = vertex.offsets(vertex.everything()).last().unwrap_or(0);
        self.only_in_hosts &= in_host;
        self.any_in_hosts |= in_host;
        self.only_branches &= vertex.sharing == Sharing::Branch;
        self.waste = self.waste.max(granule - 1);
        self.largest = self.largest.max(vertex.size);
        self.smallest = self.smallest.min(granule);
        self.lowest_id = self.lowest_id.min(id_key(vertex.id));
        self.highest_id = self.highest_id.max(id_key(vertex.id.saturating_add(last.into())));
    }
}

/// Checks that an inventory is a well-formed tree within the limits. Inventories also arrive from peers and
/// from disk, so nothing in one is trusted.
fn check(inventory: &Inventory) -> Result<(), String> {
    let Inventory { types: kinds, vertices, .. } = inventory;
    if vertices.is_empty() {
        return Err("the graph has no resources".into());
    }
    if kinds.len() > MAX_TYPES || kinds.iter().any(|kind| kind.base_units == 0) {
        return Err("the graph's table of resource types is damaged".into());
    }
    let mut depths: Vec<u8> = Vec::with_capacity(vertices.len());
    let mut total = 0u64;
    for vertex in vertices {
        let invalid = || format!("{} is not a valid member of the tree", vertex.name());
        // This comes first, since `everything` needs a bitmap of a valid size.
        if matches!(vertex.sharing, Sharing::Bitmap(0 | 65..)) {
            return Err(invalid());
        }
        let is_present = vertex.everything() != 0;
        // The root comes first. Any other vertex comes after its parent, and is removed if its parent is.
        let has_valid_parent = match vertex.parent {
            None => depths.is_empty() && vertex.sharing == Sharing::Branch && is_present,
            Some(parent) if parent.index() < depths.len() => {
                let parent = &vertices[parent.index()];
                parent.sharing == Sharing::Branch && (!is_present || parent.everything() != 0)
            }
            Some(_) => false,
        };
        if !has_valid_parent || vertex.kind.index() >= kinds.len() {
            return Err(invalid());
        }
        let depth = vertex.parent.map_or(0, |parent| depths[parent.index()] + 1);
        if depth >= MAX_DEPTH {
            return Err(format!("{} is more than {MAX_DEPTH} levels deep", vertex.name()));
        }
        depths.push(depth);
        if vertex.stem.is_empty() && !vertex.numbered {
            return Err(format!("a {} has an empty name", kinds[vertex.kind.index()].name));
        }
        // Bounding the sum of all sizes here lets later sums of amounts use plain addition without overflow.
        total = total.saturating_add(vertex.size.saturating_mul(64));
        if vertex.size == 0 || total == u64::MAX {
            return Err(format!("{} has a size of {}, which is out of range", vertex.name(), vertex.size));
        }
    }
    Ok(())
}
