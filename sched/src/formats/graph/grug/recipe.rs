//! Parses the GraphML of a GRUG file into templates of resources, and the generators that connect them.

use std::collections::{BTreeMap, HashMap};

use roxmltree::Node;

use crate::formats::graph::xml_elements::{elements, error_at, required};
use crate::formats::graph::{CONTAINMENT, hint, whole_number};
use crate::graph::MAX_NAME;
use crate::text::ParseError;

/// The most `<node>` and `<edge>` elements, counted together.
const MAX_ELEMENTS: usize = 1 << 16;
/// The names that GRUG allows in `<data>` elements.
const SETTINGS: [&str; 17] = [
    "root",
    "type",
    "basename",
    "size",
    "unit",
    "subsystem",
    "e_subsystem",
    "relation",
    "rrelation",
    "gen_method",
    "multi_scale",
    "id_scope",
    "id_start",
    "id_stride",
    "as_tgt_subsystem",
    "as_tgt_uplvl",
    "as_src_uplvl",
];

/// A `<node>` element, which describes what all the resources generated from it have in common.
pub(super) struct Template<'a> {
    pub(super) element: Node<'a, 'a>,
    pub(super) root: bool,
    pub(super) kind: &'a str,
    pub(super) basename: &'a str,
    pub(super) size: u64,
    pub(super) unit: &'a str,
    pub(super) subsystem: &'a str,
    /// The edges that start at this node, in the order of the file.
    pub(super) generators: Vec<Generator<'a>>,
}

/// An `<edge>` element, which says how to make or find children for the resources of its source template.
pub(super) struct Generator<'a> {
    pub(super) element: Node<'a, 'a>,
    /// The index of the children's template.
    pub(super) target: usize,
    pub(super) subsystem: &'a str,
    pub(super) method: Method<'a>,
}

/// A generator's `gen_method`, with its settings.
#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// Makes `scale` children for each source. Ids begin at `start` and rise by `stride`, and continue across
    /// `scope` levels of ancestors before they begin again. A scope of 0 ignores `stride`, and a negative
    /// scope gives every child the id -1.
    Multiply { scale: u32, scope: i64, start: i64, stride: i64 },
    /// Makes each source a parent of every existing resource of the target's type.
    Associate,
    /// Like `Associate`, but joins a pair only if the source's ancestor `source_up` levels up in `subsystem`
    /// is also the target's ancestor `target_up` levels up.
    AssociateByPath { subsystem: &'a str, source_up: i64, target_up: i64 },
}

/// The settings of one node or edge, by name. Each has its text, and the `<data>` or `<default>` element that
/// gives it.
#[derive(Clone, Default)]
struct Settings<'a>(BTreeMap<&'a str, (&'a str, Node<'a, 'a>)>);

impl<'a> Settings<'a> {
    fn set(&mut self, name: &'a str, element: Node<'a, 'a>) -> Result<(), ParseError> {
        let text = element.text().unwrap_or_default().trim();
        if text.len() > MAX_NAME {
            return Err(error_at(element, format!("`{name}` may have {MAX_NAME} characters")));
        }
        self.0.insert(name, (text, element));
        Ok(())
    }

    /// The text of a setting, or `None` if the setting is missing or empty.
    fn text(&self, name: &str) -> Option<&'a str> {
        Some(self.0.get(name)?.0).filter(|text| !text.is_empty())
    }

    fn text_or(&self, name: &str, default: &'a str) -> &'a str {
        self.text(name).unwrap_or(default)
    }

    fn number(&self, name: &str, default: i64, min: i32, max: i64) -> Result<i64, ParseError> {
        let Some(text) = self.text(name) else { return Ok(default) };
        whole_number(text).filter(|number| (min.into()..=max).contains(number)).ok_or_else(|| {
            error_at(
                self.0[name].1,
                format!("`{name}` must be a whole number from {min} to {max}, not `{text:.40}`"),
            )
        })
    }

    fn int(&self, name: &str, default: i64, min: i32) -> Result<i64, ParseError> {
        self.number(name, default, min, i32::MAX.into())
    }
}

/// The file's `<key>` elements, which declare the settings and their defaults.
#[derive(Default)]
struct Keys<'a> {
    /// The setting that each key id stands for. `None` marks a key of another tool, such as an editor's
    /// layout, whose data is ignored.
    names: BTreeMap<&'a str, Option<&'a str>>,
    defaults: Settings<'a>,
}

impl<'a> Keys<'a> {
    fn read(graphml: Node<'a, 'a>) -> Result<Self, ParseError> {
        let mut keys = Self { names: SETTINGS.map(|name| (name, Some(name))).into(), ..Self::default() };
        for key in elements(graphml, "key") {
            let id = required(key, "id")?;
            let name = key.attribute("attr.name").unwrap_or(id);
            let known = SETTINGS.contains(&name);
            let hint = hint(name, SETTINGS);
            if !known && !hint.is_empty() {
                return Err(error_at(key, format!("unknown setting `{name}`{hint}")));
            }
            keys.names.insert(id, if known { Some(name) } else { None });
            if known {
                for default in elements(key, "default") {
                    keys.defaults.set(name, default)?;
                }
            }
        }
        Ok(keys)
    }

    /// The settings of a node or an edge: the defaults, overridden by the element's `<data>` children.
    fn settings(&self, element: Node<'a, 'a>) -> Result<Settings<'a>, ParseError> {
        let mut settings = self.defaults.clone();
        for data in elements(element, "data") {
            let id = required(data, "key")?;
            let unknown = || error_at(data, format!("unknown key `{id}`{}", hint(id, SETTINGS)));
            if let Some(name) = self.names.get(id).ok_or_else(unknown)? {
                settings.set(name, data)?;
            }
        }
        Ok(settings)
    }
}

/// Reads the templates and their generators, both in the order of the file.
pub(super) fn read<'a>(graphml: Node<'a, 'a>) -> Result<Vec<Template<'a>>, ParseError> {
    let keys = Keys::read(graphml)?;
    let all = |tag| elements(graphml, "graph").flat_map(move |graph| elements(graph, tag));
    if let Some(excess) = all("node").chain(all("edge")).nth(MAX_ELEMENTS) {
        return Err(error_at(excess, format!("a recipe may have {MAX_ELEMENTS} nodes and edges")));
    }
    let mut templates = Vec::new();
    let mut positions = HashMap::new();
    for element in all("node") {
        let id = required(element, "id")?;
        if id.len() > MAX_NAME {
            return Err(error_at(element, format!("a node id may have {MAX_NAME} characters")));
        }
        if positions.insert(id, templates.len()).is_some() {
            return Err(error_at(element, format!("node id `{id}` is used twice")));
        }
        templates.push(read_template(element, &keys.settings(element)?)?);
    }
    for element in all("edge") {
        let end = |name| {
            let id = required(element, name)?;
            positions.get(id).copied().ok_or_else(|| {
                let hint = hint(id, all("node").take(1024).filter_map(|node| node.attribute("id")));
                error_at(element, format!("there is no node `{id}`{hint}"))
            })
        };
        let source = end("source")?;
        let target = end("target")?;
        let settings = keys.settings(element)?;
        let subsystem = settings.text_or("e_subsystem", CONTAINMENT);
        templates[source].generators.push(Generator {
            element,
            target,
            subsystem,
            method: read_method(&settings)?,
        });
    }
    Ok(templates)
}

fn read_template<'a>(element: Node<'a, 'a>, settings: &Settings<'a>) -> Result<Template<'a>, ParseError> {
    let kind = settings.text_or("type", "");
    if kind.is_empty() {
        return Err(error_at(element, "this <node> has no `type`"));
    }
    let root = match settings.text("root") {
        Some(word @ ("true" | "false")) => word == "true",
        _ => settings.int("root", 0, 0)? != 0,
    };
    Ok(Template {
        element,
        root,
        kind,
        basename: settings.text_or("basename", kind),
        size: settings.number("size", 1, 1, i64::MAX)? as u64,
        unit: settings.text_or("unit", ""),
        subsystem: settings.text_or("subsystem", CONTAINMENT),
        generators: Vec::new(),
    })
}

fn read_method<'a>(settings: &Settings<'a>) -> Result<Method<'a>, ParseError> {
    match settings.text_or("gen_method", "MULTIPLY") {
        "MULTIPLY" => Ok(Method::Multiply {
            scale: settings.int("multi_scale", 1, 0)? as u32,
            scope: settings.int("id_scope", 0, i32::MIN)?,
            start: settings.int("id_start", 0, i32::MIN)?,
            stride: settings.int("id_stride", 1, i32::MIN)?,
        }),
        "ASSOCIATE_IN" => Ok(Method::Associate),
        "ASSOCIATE_BY_PATH_IN" => Ok(Method::AssociateByPath {
            subsystem: settings.text_or("as_tgt_subsystem", CONTAINMENT),
            source_up: settings.int("as_src_uplvl", 1, 0)?,
            target_up: settings.int("as_tgt_uplvl", 1, 0)?,
        }),
        other => {
            let hint = hint(other, ["MULTIPLY", "ASSOCIATE_IN", "ASSOCIATE_BY_PATH_IN"]);
            Err(error_at(settings.0["gen_method"].1, format!("unknown `gen_method` `{other}`{hint}")))
        }
    }
}
