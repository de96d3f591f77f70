//! berth's own inventory: racks of nodes, in TOML.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use toml::Spanned;

use crate::graph::{Inventory, NewVertex, VertexId};
use crate::text;
use crate::text::units::{MIB, Scalar};
use crate::text::{ParseError, hostlist, units};

const MAX_NODES: usize = 1 << 20;
const RESERVED: [&str; 10] =
    ["cluster", "rack", "chassis", "node", "storage_node", "slot", "core", "gpu", "memory", "ssd"];
const MAX_UNITS: u64 = 1 << 26;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: Option<String>,
    #[serde(default)]
    rack: Vec<Rack>,
    /// Nodes outside any rack.
    #[serde(default)]
    nodes: Vec<Nodes>,
    #[serde(default)]
    resources: Pools,
}

/// Divisible resources that belong to no node: a count such as `licence = 10`, or a size such as `scratch = "2P"`.
type Pools = BTreeMap<String, Spanned<Scalar>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rack {
    /// A hostlist: several racks alike share out their nodes evenly and in order.
    name: Spanned<String>,
    #[serde(default, deserialize_with = "units::size")]
    ssd: u64,
    #[serde(default)]
    resources: Pools,
    #[serde(default)]
    nodes: Vec<Nodes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Nodes {
    names: Spanned<String>,
    #[serde(deserialize_with = "units::whole")]
    cores: u32,
    #[serde(default, deserialize_with = "units::whole")]
    gpus: u32,
    #[serde(default, deserialize_with = "units::size")]
    memory: u64,
    /// Counts of any other type, such as `fpga = 2`.
    #[serde(default)]
    resources: BTreeMap<String, u32>,
    #[serde(default)]
    properties: Vec<String>,
}

/// Identical nodes, spread evenly and in order over identical racks. Sizes are in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Uniform {
    pub racks: u32,
    pub nodes: u32,
    pub cores: u32,
    pub gpus: u32,
    pub memory: u64,
    pub ssd: u64,
}

impl Uniform {
    /// This machine as an inventory file.
    pub fn to_toml(self) -> String {
        let Self { racks, nodes, cores, gpus, memory, ssd } = self;
        let names = |stem: &str, count: u32| match count {
            0 => String::new(),
            _ => format!("{stem}[0-{}]", count - 1),
        };
        let memory = memory.div_ceil(MIB);
        let ssd = ssd.div_ceil(MIB);
        let head = match racks {
            0 => "[[nodes]]".to_owned(),
            _ => format!("[[rack]]\nname = \"{}\"\nssd = \"{ssd}M\"\n\n[[rack.nodes]]", names("rack", racks)),
        };
        let nodes = names("node", nodes);
        format!("{head}\nnames = \"{nodes}\"\ncores = {cores}\ngpus = {gpus}\nmemory = \"{memory}M\"\n")
    }
}

pub(super) fn parse(text: &str) -> Result<Inventory, ParseError> {
    let file: File = text::from_toml(text)?;
    if file.rack.is_empty() && file.nodes.is_empty() && file.resources.is_empty() {
        return Err("the inventory is empty; add a [[rack]] with [[rack.nodes]]".to_owned().into());
    }
    let mut builder = Builder { text, ..Builder::default() };
    let cluster = NewVertex::branch("cluster", file.name.unwrap_or_else(|| "cluster0".into()), 0);
    let root = builder.inventory.push(None, cluster)?;
    builder.add_pools(root, &file.resources)?;
    for rack in &file.rack {
        builder.add_racks(root, rack)?;
    }
    for group in &file.nodes {
        for name in builder.claim(&group.names)? {
            builder.add_node(root, name, group)?;
        }
    }
    Ok(builder.inventory)
}

#[derive(Default)]
struct Builder<'a> {
    text: &'a str,
    inventory: Inventory,
    names: BTreeSet<String>,
    racks: i64,
    nodes: i64,
    units: u64,
}

impl Builder<'_> {
    fn mistake(&self, at: &Spanned<String>, message: impl Into<String>) -> ParseError {
        ParseError::at_offset(self.text, at.span().start, message)
    }

    fn claim(&mut self, list: &Spanned<String>) -> Result<Vec<String>, ParseError> {
        let names = hostlist::expand(list.get_ref()).map_err(|why| self.mistake(list, why))?;
        for name in &names {
            if !self.names.insert(name.clone()) {
                return Err(self.mistake(list, format!("`{name}` is listed twice; give each its own name")));
            }
        }
        if self.names.len() > MAX_NODES {
            return Err(self.mistake(list, format!("an inventory may have {MAX_NODES} racks and nodes")));
        }
        Ok(names)
    }

    fn add_racks(&mut self, root: VertexId, rack: &Rack) -> Result<(), ParseError> {
        let names = self.claim(&rack.name)?;
        if names.is_empty() {
            return Err(self.mistake(&rack.name, "a rack needs a name"));
        }
        let groups: Vec<_> =
            rack.nodes.iter().map(|group| self.claim(&group.names)).collect::<Result<_, _>>()?;
        for (position, name) in names.iter().enumerate() {
            let vertex =
                self.inventory.push(Some(root), NewVertex::branch("rack", name.clone(), self.racks))?;
            self.racks += 1;
            self.add_pool(vertex, "ssd", rack.ssd, -1)?;
            self.add_pools(vertex, &rack.resources)?;
            for (group, nodes) in rack.nodes.iter().zip(&groups) {
                let edge = |position: usize| (position * nodes.len()).div_ceil(names.len());
                for name in &nodes[edge(position)..edge(position + 1)] {
                    self.add_node(vertex, name.clone(), group)?;
                }
            }
        }
        Ok(())
    }

    fn add_node(&mut self, parent: VertexId, name: String, group: &Nodes) -> Result<(), ParseError> {
        let rank = self.nodes;
        self.nodes += 1;
        let properties = group.properties.iter().map(|property| (property.clone(), String::new())).collect();
        let node = self
            .inventory
            .push(Some(parent), NewVertex { rank, properties, ..NewVertex::branch("node", name, rank) })?;
        if let Some(kind) = RESERVED.iter().find(|kind| group.resources.contains_key(**kind)) {
            return Err(self.mistake(&group.names, format!("`{kind}` cannot be listed under `resources`")));
        }
        let others = group.resources.iter().map(|(kind, count)| (kind.as_str(), *count));
        for (kind, count) in [("core", group.cores), ("gpu", group.gpus)].into_iter().chain(others) {
            self.units += u64::from(count);
            if self.units > MAX_UNITS {
                return Err(self
                    .mistake(&group.names, format!("an inventory may have {MAX_UNITS} cores and devices")));
            }
            for id in 0..count.into() {
                self.inventory.push(
                    Some(node),
                    NewVertex { kind: kind.into(), id, rank, size: 1, ..NewVertex::default() },
                )?;
            }
        }
        self.add_pool(node, "memory", group.memory, rank)
    }

    fn add_pools(&mut self, parent: VertexId, pools: &Pools) -> Result<(), ParseError> {
        for (kind, amount) in pools {
            let mistake = |why: String| ParseError::at_offset(self.text, amount.span().start, why);
            if RESERVED.contains(&&**kind) {
                return Err(mistake(format!("`{kind}` cannot be listed under `resources`")));
            }
            match amount.get_ref().0.parse::<u32>() {
                Ok(0) => {}
                Ok(size) => {
                    let pool = NewVertex {
                        kind: kind.into(),
                        rank: -1,
                        size: size.into(),
                        divisible: Some(1),
                        ..NewVertex::default()
                    };
                    self.inventory.push(Some(parent), pool)?;
                }
                Err(_) => {
                    self.add_pool(parent, kind, units::parse_size(&amount.get_ref().0).map_err(mistake)?, -1)?
                }
            }
        }
        Ok(())
    }

    fn add_pool(&mut self, parent: VertexId, kind: &str, bytes: u64, rank: i64) -> Result<(), ParseError> {
        if bytes > 0 {
            self.inventory.push(Some(parent), NewVertex::pool_of_bytes(kind, bytes, rank))?;
        }
        Ok(())
    }
}
