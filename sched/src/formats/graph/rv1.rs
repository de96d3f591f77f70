//! Reads the `execution` key of a Flux R document (RFC 20), which lists ranks, their host names and their
//! resources.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::json::{FilePosition, Json};
use super::{MAX_RESOURCES, host_number, too_many_resources};
use crate::graph::{Inventory, MAX_NAME, NewVertex, VertexId};
use crate::text::{ParseError, hostlist, idset};

const MAX_RANKS: u64 = 1 << 20;
/// The most properties, counting each once for every rank that has it.
const MAX_PROPERTIES: u64 = 1 << 22;

/// The value of `execution`, as written.
#[derive(Default)]
pub(super) struct Execution {
    entries: Vec<Entry>,
    /// Hostlists that name the ranks in rising order, each with its position in the file.
    nodelist: Vec<(FilePosition, String)>,
    nodelist_at: FilePosition,
    /// The ranks that have each property.
    properties: BTreeMap<String, Ids>,
}

/// One entry of `R_lite`: ranks that have the same resources.
struct Entry {
    ranks: Ids,
    /// The ids of the resources on each of the ranks, by type.
    children: BTreeMap<String, Ids>,
}

/// An idset, as rising ranges that do not overlap, with its position in the file.
struct Ids {
    at: FilePosition,
    ranges: Vec<RangeInclusive<u64>>,
}

impl Ids {
    fn read(json: &mut Json<'_>) -> Result<Self, ParseError> {
        let at = json.at()?;
        let ranges = idset::ranges(json.string()?).map_err(|why| at.error(why))?;
        if ranges.last().is_some_and(|last| *last.end() > u32::MAX.into()) {
            return Err(at.error(format!("an id may be at most {}", u32::MAX)));
        }
        Ok(Self { at, ranges })
    }

    /// Reads an object whose values are idsets. Keys with an empty idset are dropped.
    fn read_named(json: &mut Json<'_>) -> Result<BTreeMap<String, Self>, ParseError> {
        let mut named = BTreeMap::new();
        json.object()?;
        while json.key()? {
            let name = json.text().to_owned();
            let ids = Self::read(json)?;
            if name.len() > MAX_NAME {
                return Err(ids.at.error(format!("a type or a property may have {MAX_NAME} characters")));
            }
            if ids.count() > 0 {
                named.insert(name, ids);
            }
        }
        Ok(named)
    }

    fn count(&self) -> u64 {
        self.ranges.iter().map(|range| range.end() - range.start() + 1).sum()
    }

    fn iter(&self) -> impl Iterator<Item = u64> {
        self.ranges.iter().cloned().flatten()
    }
}

impl Entry {
    fn read(json: &mut Json<'_>) -> Result<Self, ParseError> {
        let mut ranks = None;
        let mut children = None;
        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"rank" => ranks = Some(Ids::read(json)?),
                b"children" => children = Some(Ids::read_named(json)?),
                _ => object.skip(json)?,
            }
        }
        let missing_key = |key| object.missing_key("this entry of `R_lite`", key);
        Ok(Self {
            ranks: ranks.ok_or_else(|| missing_key("rank"))?,
            children: children.ok_or_else(|| missing_key("children"))?,
        })
    }
}

impl Execution {
    /// Reads the value of `execution`. The outer error is for a value that is malformed. The inner error is
    /// for a missing key, which the caller ignores if the document also has a JGF graph.
    pub(super) fn read(json: &mut Json<'_>) -> Result<Result<Self, ParseError>, ParseError> {
        let mut execution = Self::default();
        let mut missing = vec!["R_lite", "nodelist"];
        let mut object = json.object()?;
        while json.key()? {
            missing.retain(|key| key.as_bytes() != json.token());
            match json.token() {
                b"R_lite" => json.list(|json| {
                    execution.entries.push(Entry::read(json)?);
                    Ok(())
                })?,
                b"nodelist" => {
                    execution.nodelist_at = json.at()?;
                    let mut hosts = |json: &mut Json<'_>| {
                        execution.nodelist.push((json.at()?, json.string()?.to_owned()));
                        Ok(())
                    };
                    if json.peek()? == b'"' { hosts(json)? } else { json.list(hosts)? }
                }
                b"properties" => execution.properties = Ids::read_named(json)?,
                _ => object.skip(json)?,
            }
        }
        match missing.first() {
            Some(key) => Ok(Err(object.missing_key("`execution`", key))),
            None => Ok(Ok(execution)),
        }
    }

    /// Builds a cluster with a node for each rank, and that rank's resources directly below the node.
    pub(super) fn inventory(&self) -> Result<Inventory, ParseError> {
        let ranks = self.ranks()?;
        let names = self.names(ranks.len())?;
        let properties = self.properties_by_rank(&ranks)?;
        let mut inventory = Inventory::default();
        let branch = |kind: &'static str| NewVertex { kind: kind.into(), size: 1, ..NewVertex::default() };
        inventory.push(None, NewVertex { rank: -1, ..branch("cluster") })?;
        for ((&(rank, entry), name), properties) in ranks.iter().zip(names).zip(properties) {
            let rank = rank as i64;
            let id = host_number(&name).unwrap_or(-1);
            let node = NewVertex { name: Some(name.into()), id, rank, properties, ..branch("node") };
            let node = inventory.push(Some(VertexId::ROOT), node).map_err(|why| entry.ranks.at.error(why))?;
            for (kind, ids) in &entry.children {
                for range in &ids.ranges {
                    let id = *range.start() as i64;
                    let count = (range.end() - range.start() + 1) as u32;
                    let first = NewVertex { kind: kind.into(), id, rank, size: 1, ..NewVertex::default() };
                    let pushed = inventory.push_many(Some(node), &first, (kind, true), count, true);
                    pushed.map_err(|why| ids.at.error(why))?;
                }
            }
        }
        Ok(inventory)
    }

    /// Every rank with its entry, in rising order, which is the order in which `nodelist` names them.
    fn ranks(&self) -> Result<Vec<(u64, &Entry)>, ParseError> {
        let mut ranks = Vec::new();
        let mut resources = 0;
        for entry in &self.entries {
            let count = entry.ranks.count();
            if ranks.len() as u64 + count > MAX_RANKS {
                return Err(entry.ranks.at.error(format!("an R document may have {MAX_RANKS} ranks")));
            }
            let per_rank = entry.children.values().map(Ids::count).fold(1, u64::saturating_add);
            resources = count.saturating_mul(per_rank).saturating_add(resources);
            if resources >= MAX_RESOURCES.into() {
                return Err(entry.ranks.at.error(too_many_resources()));
            }
            ranks.extend(entry.ranks.iter().map(|rank| (rank, entry)));
        }
        ranks.sort_by_key(|(rank, _)| *rank);
        match ranks.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(&[_, (rank, entry)]) => Err(entry.ranks.at.error(format!("rank {rank} is listed twice"))),
            _ => Ok(ranks),
        }
    }

    /// Expands `nodelist`, and fails if it has fewer names than there are ranks.
    fn names(&self, ranks: usize) -> Result<Vec<String>, ParseError> {
        let mut names = Vec::new();
        for (at, list) in &self.nodelist {
            // As in Fluxion, hosts after the last rank are ignored.
            if names.len() < ranks {
                names.extend(hostlist::expand(list).map_err(|why| at.error(why))?);
            }
        }
        if names.len() < ranks {
            let message = format!("`R_lite` has {ranks} ranks, but `nodelist` names only {}", names.len());
            return Err(self.nodelist_at.error(message));
        }
        Ok(names)
    }

    /// The properties of each of `ranks`, in the same order. The total is checked before any are copied.
    fn properties_by_rank(&self, ranks: &[(u64, &Entry)]) -> Result<Vec<Vec<(String, String)>>, ParseError> {
        let mut found = Vec::new();
        let mut count = 0;
        let position = |id: u64| ranks.partition_point(|(rank, _)| *rank < id);
        for (name, ids) in &self.properties {
            for range in &ids.ranges {
                let positions = position(*range.start())..position(range.end() + 1);
                count += positions.len() as u64;
                if count > MAX_PROPERTIES {
                    return Err(ids
                        .at
                        .error(format!("the ranks may have {MAX_PROPERTIES} properties in all")));
                }
                found.push((name, positions));
            }
        }
        let mut by_rank = vec![Vec::new(); ranks.len()];
        for (name, positions) in found {
            for properties in &mut by_rank[positions] {
                properties.push((name.clone(), String::new()));
            }
        }
        Ok(by_rank)
    }
}
