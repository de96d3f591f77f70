//! Checks an inventory and derives a graph's indexes and shards from it.

use std::collections::BTreeMap;

use super::{
    Form, Graph, HOST_KINDS, Inventory, KindFacts, Link, MAX_KINDS, RACK_KINDS, Region, ShardId, VertexId,
};
use crate::text::hostlist;

/// Matching recurses once per level.
pub(super) const MAX_DEPTH: u8 = 32;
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
            hosts: Vec::new(),
            by_name: BTreeMap::new(),
            by_rank: BTreeMap::new(),
        };
        graph.link_downwards();
        graph.sum_upwards();
        graph.order_children();
        if sharded {
            graph.cut(VertexId::ROOT);
        }
        graph.fill_regions();
        Ok(graph)
    }

    fn link_downwards(&mut self) {
        self.kinds = vec![KindFacts { only_in_hosts: true, waste: 0, total: 0 }; self.inventory.kinds.len()];
        let mut rows = 0;
        for (index, vertex) in self.inventory.vertices.iter().enumerate() {
            let id = VertexId(index as u32);
            let parent = vertex.parent.map(|parent| &self.links[parent.index()]);
            let is = |names: [&str; 2]| names.contains(&self.kind_name(vertex.kind)).then_some(id);
            let host = parent.and_then(|parent| parent.host).or(is(HOST_KINDS));
            let rack = parent.and_then(|parent| parent.rack).or(is(RACK_KINDS).filter(|_| host.is_none()));
            let lowest_host = host.map_or(u32::MAX, |host| self[host].id.clamp(0, i32::MAX.into()) as u32);
            if host == Some(id) {
                self.hosts.push(id);
                self.by_name.entry(vertex.name()).or_default().push(id);
                if let Ok(rank) = vertex.rank.try_into() {
                    self.by_rank.entry(rank).or_default().push(id);
                }
            }
            let facts = &mut self.kinds[vertex.kind.index()];
            facts.only_in_hosts &= host.is_some();
            facts.total += vertex.amount(vertex.everything());
            if vertex.form != Form::Pool {
                facts.waste = facts.waste.max(vertex.size - 1);
            }
            let shard = ShardId::TRUNK;
            self.links.push(Link {
                children: 0..0,
                row: rows,
                shard,
                cell: 0,
                host,
                rack,
                lowest_host,
                child_kinds: 0,
            });
            rows += u32::from(vertex.form == Form::Branch);
        }
        self.totals = vec![0; rows as usize * self.kinds.len()];
    }

    fn sum_upwards(&mut self) {
        let width = self.kinds.len();
        for id in self.vertices().rev() {
            let vertex = &self.inventory.vertices[id.index()];
            let Some(parent) = vertex.parent else { continue };
            let Link { row, lowest_host, .. } = self.links[id.index()];
            let above = &mut self.links[parent.index()];
            above.lowest_host = above.lowest_host.min(lowest_host);
            above.child_kinds |= vertex.kind.bit();
            let sums = above.row as usize * width;
            self.totals[sums + vertex.kind.index()] += vertex.amount(vertex.everything());
            if vertex.form == Form::Branch {
                for kind in 0..width {
                    self.totals[sums + kind] += self.totals[row as usize * width + kind];
                }
            }
        }
    }

    fn order_children(&mut self) {
        let mut children: Vec<VertexId> = self.vertices().skip(1).collect();
        children.sort_by_key(|&child| (self[child].parent, self.link(child).lowest_host, self[child].id));
        for (position, &child) in (0..).zip(&children) {
            let Some(parent) = self[child].parent else { continue };
            let range = &mut self.links[parent.index()].children;
            *range = if range.end == 0 { position } else { range.start }..position + 1;
        }
        self.children = children;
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

    fn fill_regions(&mut self) {
        for region in &mut self.regions {
            region.totals = vec![0; self.kinds.len()];
        }
        for id in self.vertices() {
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

/// An inventory also arrives from peers and from disk, so nothing in it is taken on trust.
fn check(inventory: &Inventory) -> Result<(), String> {
    let Inventory { kinds, vertices, .. } = inventory;
    if vertices.is_empty() {
        return Err("the graph has no resources".into());
    }
    if kinds.len() > MAX_KINDS || kinds.iter().any(|kind| kind.steps == 0) {
        return Err("the graph's table of resource types is damaged".into());
    }
    let mut depths: Vec<u8> = Vec::with_capacity(vertices.len());
    let mut total = 0u64;
    for vertex in vertices {
        let depth = match vertex.parent {
            None if depths.is_empty() && vertex.form == Form::Branch => Some(0),
            None => None,
            Some(parent) => depths
                .get(parent.index())
                .filter(|_| vertices[parent.index()].form == Form::Branch)
                .map(|d| d + 1),
        };
        let sound = vertex.kind.index() < kinds.len() && !matches!(vertex.form, Form::Run(0 | 65..));
        match depth.filter(|_| sound) {
            None => return Err(format!("{} is not a valid member of the tree", vertex.name())),
            Some(MAX_DEPTH..) => {
                return Err(format!("{} is more than {MAX_DEPTH} levels deep", vertex.name()));
            }
            Some(depth) => depths.push(depth),
        }
        // Bounding the sum here lets every later sum of amounts be plain addition.
        total = total.saturating_add(vertex.size.saturating_mul(64));
        if vertex.size == 0 || total == u64::MAX {
            return Err(format!("{} has a size of {}, which is out of range", vertex.name(), vertex.size));
        }
    }
    Ok(())
}
