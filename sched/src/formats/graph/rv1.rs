//! The `execution` key of an R document (Flux RFC 20): ranks, their hosts and what each holds.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::json::{At, Json};
use super::{MAX_RESOURCES, host_number, too_many_resources};
use crate::graph::{Inventory, MAX_NAME, NewVertex, VertexId};
use crate::text::{ParseError, hostlist, idset};

const MAX_RANKS: u64 = 1 << 20;
/// Properties, counted once for each rank that has them.
const MAX_TAGS: u64 = 1 << 22;

#[derive(Default)]
pub(super) struct Execution {
    entries: Vec<Entry>,
    nodelist: Vec<(At, String)>,
    nodelist_at: At,
    properties: BTreeMap<String, Ids>,
}

/// Ranks that hold the same resources.
struct Entry {
    ranks: Ids,
    children: BTreeMap<String, Ids>,
}

/// An idset, as rising ranges that do not overlap.
struct Ids {
    at: At,
    ranges: Vec<RangeInclusive<u64>>,
}

impl Ids {
    fn read(json: &mut Json<'_>) -> Result<Self, ParseError> {
        let at = json.at()?;
        let mut ranges = idset::ranges(json.string()?).map_err(|why| at.mistake(why))?;
        ranges.sort_by_key(|range| *range.start());
        ranges.dedup_by(|next, kept| {
            let overlaps = next.start() <= kept.end();
            if overlaps {
                *kept = *kept.start()..=*kept.end().max(next.end());
            }
            overlaps
        });
        if ranges.last().is_some_and(|last| *last.end() > u32::MAX.into()) {
            return Err(at.mistake(format!("an id may be at most {}", u32::MAX)));
        }
        Ok(Self { at, ranges })
    }

    /// An object of idsets. Empty ones say nothing, and are dropped.
    fn read_named(json: &mut Json<'_>) -> Result<BTreeMap<String, Self>, ParseError> {
        let mut named = BTreeMap::new();
        json.object()?;
        while json.key()? {
            let name = json.text().to_owned();
            let ids = Self::read(json)?;
            if name.len() > MAX_NAME {
                return Err(ids.at.mistake(format!("a type or a property may have {MAX_NAME} characters")));
            }
            named.extend((ids.count() > 0).then_some((name, ids)));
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
        let lacks = |key| object.lacks("this entry of `R_lite`", key);
        Ok(Self {
            ranks: ranks.ok_or_else(|| lacks("rank"))?,
            children: children.ok_or_else(|| lacks("children"))?,
        })
    }
}

impl Execution {
    /// The inner mistake, a missing key, matters only if the document has no graph.
    pub(super) fn read(json: &mut Json<'_>) -> Result<Result<Self, ParseError>, ParseError> {
        let mut execution = Self::default();
        let mut missing = vec!["R_lite", "nodelist"];
        let mut object = json.object()?;
        while json.key()? {
            missing.retain(|key| key.as_bytes() != json.token());
            match json.token() {
                b"R_lite" => {
                    json.list(|json| Entry::read(json).map(|entry| execution.entries.push(entry)))?
                }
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
        Ok(missing.first().map_or(Ok(execution), |key| Err(object.lacks("`execution`", key))))
    }

    pub(super) fn inventory(&self) -> Result<Inventory, ParseError> {
        let ranks = self.ranks()?;
        let names = self.names(ranks.len())?;
        let tags = self.tags(&ranks)?;
        let mut inventory = Inventory::default();
        let branch = |kind: &'static str| NewVertex { kind: kind.into(), size: 1, ..NewVertex::default() };
        inventory.push(None, NewVertex { rank: -1, ..branch("cluster") })?;
        for ((&(rank, entry), name), properties) in ranks.iter().zip(names).zip(tags) {
            let rank = rank as i64;
            let id = host_number(&name).unwrap_or(-1);
            let node = NewVertex { name: Some(name.into()), id, rank, properties, ..branch("node") };
            let node =
                inventory.push(Some(VertexId::ROOT), node).map_err(|why| entry.ranks.at.mistake(why))?;
            for (kind, ids) in &entry.children {
                for range in &ids.ranges {
                    let id = *range.start() as i64;
                    let count = (range.end() - range.start() + 1) as u32;
                    let first = NewVertex { kind: kind.into(), id, rank, size: 1, ..NewVertex::default() };
                    let pushed = inventory.push_many(Some(node), &first, (kind, true), count, true);
                    pushed.map_err(|why| ids.at.mistake(why))?;
                }
            }
        }
        Ok(inventory)
    }

    /// Every rank in rising order, which is the order of the node list.
    fn ranks(&self) -> Result<Vec<(u64, &Entry)>, ParseError> {
        let mut ranks = Vec::new();
        let mut resources = 0;
        for entry in &self.entries {
            let count = entry.ranks.count();
            if ranks.len() as u64 + count > MAX_RANKS {
                return Err(entry.ranks.at.mistake(format!("an R document may have {MAX_RANKS} ranks")));
            }
            let each = entry.children.values().map(Ids::count).fold(1, u64::saturating_add);
            resources = count.saturating_mul(each).saturating_add(resources);
            if resources >= MAX_RESOURCES.into() {
                return Err(entry.ranks.at.mistake(too_many_resources()));
            }
            ranks.extend(entry.ranks.iter().map(|rank| (rank, entry)));
        }
        ranks.sort_by_key(|(rank, _)| *rank);
        match ranks.windows(2).find(|pair| pair[0].0 == pair[1].0) {
            Some(&[_, (rank, entry)]) => Err(entry.ranks.at.mistake(format!("rank {rank} is listed twice"))),
            _ => Ok(ranks),
        }
    }

    fn names(&self, ranks: usize) -> Result<Vec<String>, ParseError> {
        let mut names = Vec::new();
        for (at, list) in &self.nodelist {
            // Like Fluxion, ignore hosts beyond the last rank.
            if names.len() < ranks {
                names.extend(hostlist::expand(list).map_err(|why| at.mistake(why))?);
            }
        }
        if names.len() < ranks {
            let message = format!("`R_lite` has {ranks} ranks, but `nodelist` names only {}", names.len());
            return Err(self.nodelist_at.mistake(message));
        }
        Ok(names)
    }

    /// The properties of each of `ranks`.
    fn tags(&self, ranks: &[(u64, &Entry)]) -> Result<Vec<Vec<(String, String)>>, ParseError> {
        let mut found = Vec::new();
        let mut count = 0;
        let position = |id: u64| ranks.partition_point(|(rank, _)| *rank < id);
        for (name, ids) in &self.properties {
            for range in &ids.ranges {
                let positions = position(*range.start())..position(range.end() + 1);
                count += positions.len() as u64;
                if count > MAX_TAGS {
                    return Err(ids.at.mistake(format!("the ranks may have {MAX_TAGS} properties in all")));
                }
                found.push((name, positions));
            }
        }
        let mut tags = vec![Vec::new(); ranks.len()];
        for (name, positions) in found {
            for tags in tags[positions].iter_mut() {
                tags.push((name.clone(), String::new()));
            }
        }
        Ok(tags)
    }
}
