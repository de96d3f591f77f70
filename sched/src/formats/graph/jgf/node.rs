//! The `metadata` of a vertex, with Fluxion's defaults for what it leaves out.

use std::collections::BTreeMap;

use crate::formats::graph::builder::VertexInfo;
use crate::formats::graph::json::Json;
use crate::formats::graph::{CONTAINMENT, host_number};
use crate::graph::split_name;
use crate::text::ParseError;

#[derive(Default)]
pub(super) struct Node {
    pub(super) info: VertexInfo,
    pub(super) rank: i64,
    id: Option<i64>,
    uniq_id: Option<i64>,
    /// Each of these is empty if it was left out.
    name: String,
    basename: String,
    segment: String,
}

impl Node {
    pub(super) fn read(&mut self, json: &mut Json<'_>, subsystem: &str) -> Result<(), ParseError> {
        (self.id, self.uniq_id, self.rank) = (None, None, -1);
        for text in [&mut self.name, &mut self.basename, &mut self.segment] {
            text.clear();
        }
        let traits = &mut self.info;
        (traits.size, traits.down, traits.alias, traits.required) =
            (1, false, None, subsystem == CONTAINMENT);
        traits.properties.clear();
        traits.unit = None;
        let mut typed = false;

        let mut object = json.object()?;
        while json.key()? {
            match json.token() {
                b"type" => typed = set(&mut self.info.kind, json)?,
                b"unit" => self.info.unit = Some(json.string()?.to_owned()).filter(|unit| !unit.is_empty()),
                b"name" => _ = set(&mut self.name, json)?,
                b"basename" => _ = set(&mut self.basename, json)?,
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
        if typed { Ok(()) } else { Err(object.lacks("this vertex", "type")) }
    }

    fn paths(&mut self, json: &mut Json<'_>, subsystem: &str) -> Result<(), ParseError> {
        json.object()?;
        let mut inside = false;
        let mut any = false;
        while json.key()? {
            any = true;
            if json.token() == subsystem.as_bytes() {
                inside = true;
                let last = json.scalar()?.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
                self.segment.clear();
                self.segment.push_str(str::from_utf8(last).unwrap_or_default());
            } else if json.token() == CONTAINMENT.as_bytes() {
                self.info.alias = Some(json.string()?.to_owned());
            } else {
                json.skip()?;
            }
        }
        if any {
            self.info.required = inside;
        }
        if !inside {
            self.info.alias = None;
        }
        Ok(())
    }

    /// Works out the name, and returns the id: if none is given, a node takes the number in its name
    /// and anything else the number of its `key`.
    pub(super) fn settle(&mut self, key: i64) -> i64 {
        let traits = &mut self.info;
        let numbered = || host_number(&self.name).filter(|_| traits.kind == "node");
        let id = self.id.or_else(numbered).or(self.uniq_id).unwrap_or(key);
        let name = match (&*self.name, &*self.basename) {
            ("", "") => (&*traits.kind, true),
            ("", basename) => (basename, true),
            (name, _) => split_name(name, id),
        };
        let differs = !self.segment.is_empty() && split_name(&self.segment, id) != name;
        traits.segment = differs.then(|| self.segment.clone());
        traits.numbered = name.1;
        name.0.clone_into(&mut traits.stem);
        id
    }
}

/// Reads a string into `text`, which most often holds it already. False if it is empty.
#[inline]
fn set(text: &mut String, json: &mut Json<'_>) -> Result<bool, ParseError> {
    if json.scalar()? != text.as_bytes() {
        json.text().clone_into(text);
    }
    Ok(!text.is_empty())
}

fn size(json: &mut Json<'_>) -> Result<u64, ParseError> {
    match (json.at()?, json.integer()?) {
        (_, size @ 1..) => Ok(size as u64),
        (at, size) => Err(at.mistake(format!("a size must be at least 1, not {size}"))),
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
