//! Reads the `metadata` of a JGF vertex, and fills in Fluxion's defaults for the keys that it lacks.

use std::collections::BTreeMap;

use crate::formats::graph::builder::VertexInfo;
use crate::formats::graph::json::Json;
use crate::formats::graph::{CONTAINMENT, host_number};
use crate::graph::split_name;
use crate::text::ParseError;

/// The metadata of one vertex. [`Self::read`] overwrites it, and [`Self::resolve_name_and_id`] completes it.
#[derive(Default)]
pub(super) struct Node {
    pub(super) info: VertexInfo,
    pub(super) rank: i64,
    id: Option<i64>,
    uniq_id: Option<i64>,
    /// Empty if the vertex has no `name`.
    name: String,
    /// Empty if the vertex has no `basename`.
    basename: String,
    /// The last segment of the vertex's path in the subsystem being read. Empty if it has no such path.
    segment: String,
}

impl Node {
    pub(super) fn read(&mut self, json: &mut Json<'_>, subsystem: &str) -> Result<(), ParseError> {
        self.id = None;
        self.uniq_id = None;
        self.rank = -1;
        for text in [&mut self.name, &mut self.basename, &mut self.segment] {
            text.clear();
        }
        let info = &mut self.info;
        info.size = 1;
        info.down = false;
        info.alias = None;
        info.required = subsystem == CONTAINMENT;
        info.properties.clear();
        info.unit = None;
        let mut has_type = false;

        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"type" => has_type = read_into(&mut self.info.kind, json)?,
                b"unit" => self.info.unit = Some(json.string()?.to_owned()).filter(|unit| !unit.is_empty()),
                b"name" => _ = read_into(&mut self.name, json)?,
                b"basename" => _ = read_into(&mut self.basename, json)?,
                b"id" => self.id = Some(json.integer()?),
                b"uniq_id" => self.uniq_id = Some(json.integer()?),
                b"rank" => self.rank = json.integer()?,
                b"size" => self.info.size = size(json)?,
                b"status" => self.info.down = json.integer()? != 0,
                b"paths" => self.paths(json, subsystem)?,
                b"properties" => self.info.properties = properties(json)?,
                b"exclusive" => json.skip()?,
                _ => object.skip(json)?,
            }
        }
        if has_type { Ok(()) } else { Err(object.missing_key("this vertex", "type")) }
    }

    /// Reads `paths`. A vertex that has paths is required in the tree only if one of them is in `subsystem`.
    fn paths(&mut self, json: &mut Json<'_>, subsystem: &str) -> Result<(), ParseError> {
        json.object()?;
        let mut is_in_subsystem = false;
        let mut has_paths = false;
        while json.key()? {
            has_paths = true;
            if json.token() == subsystem.as_bytes() {
                is_in_subsystem = true;
                let last = json.scalar()?.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                self.segment.clear();
                self.segment.push_str(str::from_utf8(last).unwrap_or_default());
            } else if json.token() == CONTAINMENT.as_bytes() {
                self.info.alias = Some(json.string()?.to_owned());
            } else {
                json.skip()?;
            }
        }
        if has_paths {
            self.info.required = is_in_subsystem;
        }
        if !is_in_subsystem {
            self.info.alias = None;
        }
        Ok(())
    }

    /// Sets the name in `info`, and returns the vertex's id. Without an `id`, a node takes the number at the
    /// end of its name. Failing that, a vertex takes its `uniq_id`, or else `default_id`.
    pub(super) fn resolve_name_and_id(&mut self, default_id: i64) -> i64 {
        let info = &mut self.info;
        let number_in_name = || if info.kind == "node" { host_number(&self.name) } else { None };
        let id = self.id.or_else(number_in_name).or(self.uniq_id).unwrap_or(default_id);
        let (stem, numbered) = match (&*self.name, &*self.basename) {
            ("", "") => (&*info.kind, true),
            ("", basename) => (basename, true),
            (name, _) => split_name(name, id),
        };
        let differs = !self.segment.is_empty() && split_name(&self.segment, id) != (stem, numbered);
        info.segment = if differs { Some(self.segment.clone()) } else { None };
        info.numbered = numbered;
        stem.clone_into(&mut info.stem);
        id
    }
}

/// Reads a string into `text`, and returns whether the string is not empty. The copy is skipped if `text`
/// already has that value, as a vertex's type usually does.
#[inline]
fn read_into(text: &mut String, json: &mut Json<'_>) -> Result<bool, ParseError> {
    if json.scalar()? != text.as_bytes() {
        json.text().clone_into(text);
    }
    Ok(!text.is_empty())
}

fn size(json: &mut Json<'_>) -> Result<u64, ParseError> {
    match (json.at()?, json.integer()?) {
        (_, size @ 1..) => Ok(size as u64),
        (at, size) => Err(at.error(format!("a size must be at least 1, not {size}"))),
    }
}

fn properties(json: &mut Json<'_>) -> Result<Vec<(String, String)>, ParseError> {
    let mut properties = BTreeMap::new();
    json.object()?;
    while json.key()? {
        properties.insert(json.text().to_owned(), json.string()?.to_owned());
    }
    Ok(properties.into_iter().collect())
}
