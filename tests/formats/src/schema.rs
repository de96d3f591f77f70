//! The layout of encoded types, and how two layouts differ.
//!
//! bincode writes no names, and nothing to mark where a struct begins or ends. So two layouts are compared as flat
//! lists of values. Names serve only to notice that two values of one type have changed places.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// What one value is encoded as.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Shape {
    /// A primitive such as `u64`, or a key of [`Schema::types`].
    Name(String),
    /// An `option`, a `list`, a `map` or a `tuple` of other shapes.
    Of(String, Vec<Shape>),
}

impl Shape {
    /// A value that takes no bytes.
    pub(crate) fn unit() -> Self {
        Self::Name("unit".into())
    }
}

pub(crate) type Fields = Vec<(String, Shape)>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Definition {
    Struct(Fields),
    /// The name and the fields of each variant, by index.
    Enum(BTreeMap<u32, (String, Fields)>),
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Schema {
    /// The values that are stored or sent whole.
    pub(crate) roots: BTreeMap<String, Shape>,
    /// Structs and enums, by their Rust paths.
    pub(crate) types: BTreeMap<String, Definition>,
}

/// A value that is not a struct or a tuple, with the names of the fields that lead to it.
struct Leaf<'a> {
    path: String,
    shape: &'a Shape,
}

impl Schema {
    /// JSON with one line for each root and type, so that a change makes a short diff.
    pub(crate) fn to_json(&self) -> String {
        format!("{{\"roots\": {{\n{}\n}}, \"types\": {{\n{}\n}}}}\n", lines(&self.roots), lines(&self.types))
    }

    /// The first way in which this schema would read or write a recorded root differently.
    pub(crate) fn check_against(&self, recorded: &Self) -> Result<(), String> {
        let comparison = Comparison { recorded, current: self };
        for (name, old) in &recorded.roots {
            let new = self.roots.get(name).ok_or_else(|| format!("`{name}` is gone"))?;
            comparison.shapes(name, old, new)?;
        }
        Ok(())
    }

    fn flatten<'a>(&'a self, path: String, shape: &'a Shape, leaves: &mut Vec<Leaf<'a>>) {
        match shape {
            _ if *shape == Shape::unit() => {}
            Shape::Name(name) if let Some(Definition::Struct(fields)) = self.types.get(name) => {
                for (field, shape) in fields {
                    self.flatten(format!("{path}.{field}"), shape, leaves);
                }
            }
            Shape::Of(kind, items) if kind == "tuple" => {
                for (position, shape) in items.iter().enumerate() {
                    self.flatten(format!("{path}.{position}"), shape, leaves);
                }
            }
            _ => leaves.push(Leaf { path, shape }),
        }
    }

    fn leaves<'a>(&'a self, fields: impl IntoIterator<Item = (String, &'a Shape)>) -> Vec<Leaf<'a>> {
        let mut leaves = Vec::new();
        for (path, shape) in fields {
            self.flatten(path, shape, &mut leaves);
        }
        leaves
    }

    fn variants(&self, shape: &Shape) -> Option<&BTreeMap<u32, (String, Fields)>> {
        match shape {
            Shape::Name(name) if let Some(Definition::Enum(variants)) = self.types.get(name) => {
                Some(variants)
            }
            _ => None,
        }
    }
}

fn lines(map: &BTreeMap<String, impl Serialize>) -> String {
    let mut lines = Vec::new();
    for (key, value) in map {
        lines.push(format!("{}: {}", serde_json::json!(key), serde_json::json!(value)));
    }
    lines.join(",\n")
}

struct Comparison<'a> {
    recorded: &'a Schema,
    current: &'a Schema,
}

impl Comparison<'_> {
    fn shapes(&self, path: &str, old: &Shape, new: &Shape) -> Result<(), String> {
        let old = self.recorded.leaves([(path.to_owned(), old)]);
        let new = self.current.leaves([(path.to_owned(), new)]);
        self.leaves(&old, &new)
    }

    fn leaves(&self, old: &[Leaf<'_>], new: &[Leaf<'_>]) -> Result<(), String> {
        let is_among = |leaf: &Leaf<'_>, all: &[Leaf<'_>]| all.iter().any(|other| other.path == leaf.path);
        if new.len() > old.len() {
            let added = new.iter().find(|leaf| !is_among(leaf, old)).unwrap_or(&new[old.len()]);
            return Err(format!("`{}` is new, and has no version", added.path));
        }
        if new.len() < old.len() {
            let removed = old.iter().find(|leaf| !is_among(leaf, new)).unwrap_or(&old[new.len()]);
            return Err(format!("`{}` is gone", removed.path));
        }
        for (before, after) in old.iter().zip(new) {
            if before.path != after.path && is_among(before, new) {
                return Err(format!("`{}` has moved, and `{}` is in its place", before.path, after.path));
            }
            self.leaf(&after.path, before.shape, after.shape)?;
        }
        Ok(())
    }

    fn leaf(&self, path: &str, old: &Shape, new: &Shape) -> Result<(), String> {
        if let (Some(old), Some(new)) = (self.recorded.variants(old), self.current.variants(new)) {
            return self.enums(path, old, new);
        }
        match (old, new) {
            (Shape::Of(old_kind, old), Shape::Of(new_kind, new)) if old_kind == new_kind => {
                old.iter().zip(new).try_for_each(|(old, new)| self.shapes(path, old, new))
            }
            _ if old == new => Ok(()),
            _ => Err(format!("`{path}` has changed from {old:?} to {new:?}")),
        }
    }

    fn enums(
        &self,
        path: &str,
        old: &BTreeMap<u32, (String, Fields)>,
        new: &BTreeMap<u32, (String, Fields)>,
    ) -> Result<(), String> {
        for (index, (old_name, old_fields)) in old {
            let (name, fields) = new.get(index).ok_or_else(|| format!("`{path}::{old_name}` is gone"))?;
            if name != old_name && new.values().any(|(other, _)| other == old_name) {
                return Err(format!("`{path}::{old_name}` has moved, and `{name}` is in its place"));
            }
            let full_name = |field: &String| format!("{path}::{name}.{field}");
            let old = self.recorded.leaves(old_fields.iter().map(|(field, shape)| (full_name(field), shape)));
            let new = self.current.leaves(fields.iter().map(|(field, shape)| (full_name(field), shape)));
            self.leaves(&old, &new)?;
        }
        match new.iter().find(|(index, _)| !old.contains_key(index)) {
            Some((_, (name, _))) => Err(format!("`{path}::{name}` is new, and has no version")),
            None => Ok(()),
        }
    }
}
