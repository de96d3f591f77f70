//! Checks an inventory and derives a graph's indexes and shards from it.

use std::collections::BTreeMap;

use super::{
    Graph, HOST_KINDS, Inventory, Link, MAX_KINDS, RACK_KINDS, Region, ShardId, Sharing, TypeFacts, Vertex,
    VertexId, id_key,
};
use crate::text::hostlist;

/// Matching recurses once per level.
pub(crate) const MAX_DEPTH: u8 = 32;
/// Nodes outside any rack are sharded in runs of this many.
const NODES_PER_RUN: usize = 32;

impl Graph {
    pub fn new(inventory: Inventory) -> Result<Self, String> {
        Self::build(inventory, true)
    }

    /// The same graph with everything in the trunk, to show that sharding changes no answer.
    #[cfg(test)]
    pub(crate) fn unsharded(inventory: Inventory) -> Result<Self, String> {
        Self::build(inventory, false)
    }

    fn build(inventory: Inventory, sharded: bool) -> Result<Self, String> {
        check(&inventory)?;
        let mut graph = Self {
            inventory,
            links: Vec::new(),
            children: Vec::new(),
            totals: Vec::new(),
            kinds: Vec::new(),
            regions: vec![Region::default()],
            node_kind: None,
            stepchildren: BTreeMap::new(),
            branches: Vec::new(),
            hosts: Vec::new(),
            by_name: BTreeMap::new(),
            by_rank: Vec::new(),
        };
        graph.node_kind = graph.kind(HOST_KINDS[0]);
        graph.link_downwards();
        graph.sum_upwards();
        graph.order_children();
        graph.count_siblings();
        if sharded {
            graph.cut(VertexId::ROOT);
        }
        graph.fill_regions();
        graph.adopt_stepchildren()?;
        Ok(graph)
    }

    fn link_downwards(&mut self) {
        let named = |names: [&str; 2]| -> Vec<bool> {
            self.inventory.kinds.iter().map(|kind| names.contains(&&*kind.name)).collect()
        };
        let is_host = named(HOST_KINDS);
        let is_rack = named(RACK_KINDS);
        self.kinds = is_host.iter().map(|&is_host| TypeFacts::new(is_host)).collect();
        self.branches = vec![Vec::new(); self.kinds.len()];
        let mut rows = 0;
        for (id, vertex) in (0..).map(VertexId).zip(&self.inventory.vertices) {
            let parent = vertex.parent.map(|parent| &self.links[parent.index()]);
            let kind = vertex.kind.index();
            let host = parent.and_then(|parent| parent.host).or(is_host[kind].then_some(id));
            let rack =
                parent.and_then(|parent| parent.rack).or((is_rack[kind] && host.is_none()).then_some(id));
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
                child_kinds: 0,
                crosses: false,
            });
            rows += u32::from(vertex.sharing == Sharing::Branch);
            if vertex.everything() == 0 {
                continue;
            }
            self.branches[kind].extend((vertex.sharing == Sharing::Branch).then_some(id));
            self.kinds[kind].include(vertex, host.is_some());
            self.kinds[kind].hosts_nest |= is_host[kind] && host != Some(id);
            if host == Some(id) {
                self.hosts.push(id);
                self.by_name.entry(vertex.name()).or_default().push(id);
                if let Ok(rank) = vertex.rank.try_into() {
                    self.by_rank.push((rank, id));
                }
            }
        }
        self.by_rank.sort_unstable();
        self.totals = vec![0; rows as usize * self.kinds.len()];
    }

    fn sum_upwards(&mut self) {
        let width = self.kinds.len();
        for id in self.vertices().rev() {
            let vertex = &self.inventory.vertices[id.index()];
            let Some(parent) = vertex.parent.filter(|_| vertex.everything() != 0) else { continue };
            let Link { row, lowest_host, highest_host, .. } = self.links[id.index()];
            let above = &mut self.links[parent.index()];
            above.lowest_host = above.lowest_host.min(lowest_host);
            above.highest_host = above.highest_host.max(highest_host);
            above.child_kinds |= vertex.kind.bit();
            let sums = above.row as usize * width;
            self.totals[sums + vertex.kind.index()] += vertex.amount(vertex.everything());
            if vertex.sharing == Sharing::Branch {
                for kind in 0..width {
                    self.totals[sums + kind] += self.totals[row as usize * width + kind];
                }
            }
        }
    }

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
                (link.position, link.highest_host) = (position, highest);
            }
            let parent = vertices[siblings[0].index()].parent.unwrap_or(VertexId::ROOT);
            let end = start + siblings.len() as u32;
            self.links[parent.index()].children = std::mem::replace(&mut start, end)..end;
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

    fn count_siblings(&mut self) {
        let mut counts = vec![0; self.kinds.len()];
        for &branch in self.branches.iter().flatten() {
            for &child in self.children(branch) {
                counts[self[child].kind.index()] +=
                    self[child].members(self[child].everything()).count() as u64;
            }
            for (facts, count) in self.kinds.iter_mut().zip(&mut counts) {
                facts.most_siblings = facts.most_siblings.max(std::mem::take(count));
            }
        }
    }

    /// Makes a shard of each rack, and of each run of other nodes, beneath a trunk vertex.
    fn cut(&mut self, trunk: VertexId) {
        if self.link(trunk).host.is_some() {
            return;
        }
        let children = self.children(trunk).to_vec();
        let is_host = |child: &VertexId| self.link(*child).host.is_some();
        let groups = children.chunk_by(|a, b| is_host(a) && is_host(b));
        for roots in groups.flat_map(|group| group.chunks(NODES_PER_RUN)).collect::<Vec<_>>() {
            let first = self.link(roots[0]);
            if first.host.is_none() && first.rack != Some(roots[0]) {
                self.cut(roots[0]);
                continue;
            }
            let name = hostlist::compress(&roots.iter().map(|&root| self[root].name()).collect::<Vec<_>>());
            for root in roots {
                self.links[root.index()].shard = ShardId(self.regions.len() as u32);
            }
            self.regions.push(Region { name, roots: roots.to_vec(), ..Region::default() });
        }
    }

    /// A second parent offers another way to a resource. Its totals, and its ancestors', become upper bounds.
    fn adopt_stepchildren(&mut self) -> Result<(), String> {
        let own_totals = if self.inventory.cross_edges.is_empty() { Vec::new() } else { self.totals.clone() };
        let width = self.kinds.len();
        let mut kinds_above = BTreeMap::new();
        for (parent, child) in self.inventory.cross_edges.clone() {
            if !self.contains(parent) || !self.contains(child) || self[parent].sharing != Sharing::Branch {
                return Err("the graph's list of edges is damaged".into());
            }
            let Some(first) = self[child]
                .parent
                .filter(|_| self[parent].everything() != 0 && self[child].everything() != 0)
            else {
                continue;
            };
            let above = kinds_above.entry(child).or_insert(self[first].kind.bit());
            let twice = *above & self[parent].kind.bit() != 0;
            *above |= self[parent].kind.bit();
            if twice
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
                amounts.copy_from_slice(&own_totals[self.link(child).row as usize * width..][..width]);
            }
            amounts[self[child].kind.index()] += self[child].amount(self[child].everything());
            for above in self.ancestors(parent).collect::<Vec<_>>() {
                let link = &mut self.links[above.index()];
                link.crosses = true;
                for (total, amount) in self.totals[link.row as usize * width..].iter_mut().zip(&amounts) {
                    *total = total.saturating_add(*amount);
                }
            }
            self.links[parent.index()].child_kinds |= self[child].kind.bit();
            let kind = self[child].kind;
            let members = self[child].members(self[child].everything()).count();
            self.kinds[kind.index()].most_siblings += members as u64;
            self.stepchildren.entry(parent).or_default().push(child);
        }
        Ok(())
    }

    fn fill_regions(&mut self) {
        for region in &mut self.regions {
            region.totals = vec![0; self.kinds.len()];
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
        let follows = |&a: &ShardId, &b: &ShardId| {
            let first = self.region(a).roots[0];
            let next = self.region(b).roots[0];
            let end = self.link(first).position as usize + self.region(a).roots.len();
            self[first].parent == self[next].parent && end == self.link(next).position as usize
        };
        let shards: Vec<ShardId> = self.shards().collect();
        for stretch in shards
            .chunk_by(follows)
            .map(|chunk| chunk[0].0..chunk[0].0 + chunk.len() as u32)
            .collect::<Vec<_>>()
        {
            for shard in stretch.clone() {
                self.regions[shard as usize].stretch = stretch.clone();
            }
        }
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
    fn new(is_host: bool) -> Self {
        let smallest = u64::MAX;
        let lowest_id = u32::MAX;
        Self {
            only_in_hosts: true,
            any_in_hosts: false,
            is_host,
            hosts_nest: false,
            only_branches: true,
            waste: 0,
            largest: 1,
            most_siblings: 0,
            smallest,
            lowest_id,
            highest_id: 0,
        }
    }

    fn include(&mut self, vertex: &Vertex, in_host: bool) {
        let granule = if vertex.sharing == Sharing::Pool { 1 } else { vertex.size };
        let last = vertex.members(vertex.everything()).last().unwrap_or(0);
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

/// An inventory also arrives from peers and from disk, so nothing in it is taken on trust.
fn check(inventory: &Inventory) -> Result<(), String> {
    let Inventory { kinds, vertices, .. } = inventory;
    if vertices.is_empty() {
        return Err("the graph has no resources".into());
    }
    if kinds.len() > MAX_KINDS || kinds.iter().any(|kind| kind.base_units == 0) {
        return Err("the graph's table of resource types is damaged".into());
    }
    let mut depths: Vec<u8> = Vec::with_capacity(vertices.len());
    let mut total = 0u64;
    for vertex in vertices {
        let depth = match vertex.parent {
            None if depths.is_empty() && vertex.sharing == Sharing::Branch => Some(0),
            None => None,
            Some(parent) => depths
                .get(parent.index())
                .filter(|_| vertices[parent.index()].sharing == Sharing::Branch)
                .map(|d| d + 1),
        };
        let sound = vertex.kind.index() < kinds.len()
            && !matches!(vertex.sharing, Sharing::Bitmap(0 | 65..))
            && depth.is_some()
            && match vertex.parent {
                Some(parent) => vertex.everything() == 0 || vertices[parent.index()].everything() != 0,
                None => vertex.everything() != 0,
            };
        match depth.filter(|_| sound) {
            None => return Err(format!("{} is not a valid member of the tree", vertex.name())),
            Some(MAX_DEPTH..) => {
                return Err(format!("{} is more than {MAX_DEPTH} levels deep", vertex.name()));
            }
            Some(depth) => depths.push(depth),
        }
        if vertex.stem.is_empty() && !vertex.numbered {
            return Err(format!("a {} has an empty name", kinds[vertex.kind.index()].name));
        }
        // Bounding the sum here lets every later sum of amounts be plain addition.
        total = total.saturating_add(vertex.size.saturating_mul(64));
        if vertex.size == 0 || total == u64::MAX {
            return Err(format!("{} has a size of {}, which is out of range", vertex.name(), vertex.size));
        }
    }
    Ok(())
}
