//! A GRUG file's GraphML, as kinds of resource and the steps that generate them.

use std::collections::{BTreeMap, HashMap};

use roxmltree::Node;

use crate::formats::graph::xml_elements::{elements, mistake, required};
use crate::formats::graph::{CONTAINMENT, hint, whole_number};
use crate::graph::MAX_NAME;
use crate::text::ParseError;

/// Nodes and edges together.
const MAX_ELEMENTS: usize = 1 << 16;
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

/// A `<node>`: what the resources generated from it have in common.
pub(super) struct Template<'a> {
    pub(super) element: Node<'a, 'a>,
    pub(super) root: bool,
    pub(super) kind: &'a str,
    pub(super) basename: &'a str,
    pub(super) size: u64,
    pub(super) unit: &'a str,
    pub(super) subsystem: &'a str,
    pub(super) generators: Vec<Generator<'a>>,
}

/// An `<edge>`.
pub(super) struct Generator<'a> {
    pub(super) element: Node<'a, 'a>,
    pub(super) target: usize,
    pub(super) subsystem: &'a str,
    pub(super) method: Method<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Method<'a> {
    /// Makes `scale` children for each source. Their ids run on across `scope` levels of ancestors.
    Multiply { scale: u32, scope: i64, start: i64, stride: i64 },
    /// Joins each source to every resource of the target's type.
    Associate,
    /// The same, for the pairs whose ancestors this many levels up in `subsystem` are one resource.
    AssociateByPath { subsystem: &'a str, source_up: i64, target_up: i64 },
}

/// The value of each setting, and the `<data>` or `<default>` element that gives it.
#[derive(Clone, Default)]
struct Settings<'a>(BTreeMap<&'a str, (&'a str, Node<'a, 'a>)>);

impl<'a> Settings<'a> {
    fn set(&mut self, name: &'a str, element: Node<'a, 'a>) -> Result<(), ParseError> {
        let text = element.text().unwrap_or_default().trim();
        if text.len() > MAX_NAME {
            return Err(mistake(element, format!("`{name}` may have {MAX_NAME} characters")));
        }
        self.0.insert(name, (text, element));
        Ok(())
    }

    fn text(&self, name: &str) -> Option<&'a str> {
        Some(self.0.get(name)?.0).filter(|text| !text.is_empty())
    }

    fn name(&self, name: &str, default: &'a str) -> &'a str {
        self.text(name).unwrap_or(default)
    }

    fn number(&self, name: &str, default: i64, least: i32, most: i64) -> Result<i64, ParseError> {
        let Some(text) = self.text(name) else { return Ok(default) };
        whole_number(text).filter(|number| (least.into()..=most).contains(number)).ok_or_else(|| {
            mistake(
                self.0[name].1,
                format!("`{name}` must be a whole number from {least} to {most}, not `{text:.40}`"),
            )
        })
    }

    fn int(&self, name: &str, default: i64, least: i32) -> Result<i64, ParseError> {
        self.number(name, default, least, i32::MAX.into())
    }
}

/// The `<key>` declarations.
#[derive(Default)]
struct Keys<'a> {
    /// The setting that each id stands for; `None` for another tool's, such as an editor's layout.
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
                return Err(mistake(key, format!("unknown setting `{name}`{hint}")));
            }
            keys.names.insert(id, known.then_some(name));
            for default in elements(key, "default").filter(|_| known) {
                keys.defaults.set(name, default)?;
            }
        }
        Ok(keys)
    }

    fn settings(&self, element: Node<'a, 'a>) -> Result<Settings<'a>, ParseError> {
        let mut settings = self.defaults.clone();
        for data in elements(element, "data") {
            let id = required(data, "key")?;
            let unknown = || mistake(data, format!("unknown key `{id}`{}", hint(id, SETTINGS)));
            if let Some(name) = self.names.get(id).ok_or_else(unknown)? {
                settings.set(name, data)?;
            }
        }
        Ok(settings)
    }
}

/// The moulds, and each one's steps, in the order of the file.
pub(super) fn read<'a>(graphml: Node<'a, 'a>) -> Result<Vec<Template<'a>>, ParseError> {
    let keys = Keys::read(graphml)?;
    let all = |tag| elements(graphml, "graph").flat_map(move |graph| elements(graph, tag));
    if let Some(excess) = all("node").chain(all("edge")).nth(MAX_ELEMENTS) {
        return Err(mistake(excess, format!("a recipe may have {MAX_ELEMENTS} nodes and edges")));
    }
    let mut moulds = Vec::new();
    let mut positions = HashMap::new();
    for element in all("node") {
        let id = required(element, "id")?;
        if id.len() > MAX_NAME {
            return Err(mistake(element, format!("a node id may have {MAX_NAME} characters")));
        }
        if positions.insert(id, moulds.len()).is_some() {
            return Err(mistake(element, format!("node id `{id}` is used twice")));
        }
        moulds.push(mould(element, &keys.settings(element)?)?);
    }
    for element in all("edge") {
        let end = |name| {
            let id = required(element, name)?;
            positions.get(id).copied().ok_or_else(|| {
                let hint = hint(id, all("node").take(1024).filter_map(|node| node.attribute("id")));
                mistake(element, format!("there is no node `{id}`{hint}"))
            })
        };
        let source = end("source")?;
        let target = end("target")?;
        let settings = keys.settings(element)?;
        let subsystem = settings.name("e_subsystem", CONTAINMENT);
        moulds[source].generators.push(Generator { element, target, subsystem, method: method(&settings)? });
    }
    Ok(moulds)
}

fn mould<'a>(element: Node<'a, 'a>, settings: &Settings<'a>) -> Result<Template<'a>, ParseError> {
    let kind = settings.name("type", "");
    if kind.is_empty() {
        return Err(mistake(element, "this <node> has no `type`"));
    }
    let root = match settings.text("root") {
        Some(word @ ("true" | "false")) => word == "true",
        _ => settings.int("root", 0, 0)? != 0,
    };
    Ok(Template {
        element,
        root,
        kind,
        basename: settings.name("basename", kind),
        size: settings.number("size", 1, 1, i64::MAX)? as u64,
        unit: settings.name("unit", ""),
        subsystem: settings.name("subsystem", CONTAINMENT),
        generators: Vec::new(),
    })
}

fn method<'a>(settings: &Settings<'a>) -> Result<Method<'a>, ParseError> {
    match settings.name("gen_method", "MULTIPLY") {
        "MULTIPLY" => Ok(Method::Multiply {
            scale: settings.int("multi_scale", 1, 0)? as u32,
            scope: settings.int("id_scope", 0, i32::MIN)?,
            start: settings.int("id_start", 0, i32::MIN)?,
            stride: settings.int("id_stride", 1, i32::MIN)?,
        }),
        "ASSOCIATE_IN" => Ok(Method::Associate),
        "ASSOCIATE_BY_PATH_IN" => Ok(Method::AssociateByPath {
            subsystem: settings.name("as_tgt_subsystem", CONTAINMENT),
            source_up: settings.int("as_src_uplvl", 1, 0)?,
            target_up: settings.int("as_tgt_uplvl", 1, 0)?,
        }),
        other => {
            let hint = hint(other, ["MULTIPLY", "ASSOCIATE_IN", "ASSOCIATE_BY_PATH_IN"]);
            Err(mistake(settings.0["gen_method"].1, format!("unknown `gen_method` `{other}`{hint}")))
        }
    }
}
