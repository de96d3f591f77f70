//! The top level of a JSON file: bare JGF, or an R document with or without JGF in it.

use super::json::{Json, Object};
use super::source::Source;
use super::{Format, ReadOptions, jgf, rv1};
use crate::graph::Inventory;
use crate::text::ParseError;

pub(super) fn read(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    let json = &mut Json::new(source);
    let wants = |format| options.format.is_none_or(|asked| asked == format);
    let mut graph = None;
    let mut execution = None;
    let mut version = None;
    let mut inner = None;
    let mut document = json.object()?;
    while json.key()? {
        match json.token() {
            b"graph" if wants(Format::Jgf) && graph.is_none() => {
                graph = Some(jgf::read(json, options.tree())?)
            }
            b"scheduling" if wants(Format::Jgf) => inner = Some(scheduling(json, options, &mut graph)?),
            b"execution" if wants(Format::Rv1) => execution = Some(rv1::Execution::read(json)?),
            b"version" => version = Some((json.at()?, json.string()?.to_owned())),
            b"graph" | b"scheduling" | b"execution" => json.skip_large()?,
            _ => document.skip(json)?,
        }
    }
    json.end()?;
    if let Some(graph) = graph {
        return Ok(graph);
    }
    // A misspelt key must not quietly turn a full graph into its summary.
    if wants(Format::Jgf)
        && let Some(slip) = inner.unwrap_or_default().slip("graph").or_else(|| document.slip("scheduling"))
    {
        return Err(slip);
    }
    match (execution, version) {
        (Some(_), Some((at, version))) if super::whole_number(&version) != Some(1) => {
            Err(at.mistake(format!("this R document has version {version:.20}; berth reads version 1")))
        }
        (Some(execution), _) => {
            options.ensure_containment()?;
            execution?.inventory()
        }
        (None, _) if options.format == Some(Format::Rv1) => {
            Err(document.lacks("this R document", "execution"))
        }
        (None, _) => {
            let slip = document.slip("execution").filter(|_| wants(Format::Rv1));
            Err(slip.unwrap_or_else(|| document.lacks("this is not JGF: it", "graph")))
        }
    }
}

fn scheduling(
    json: &mut Json<'_>,
    options: &ReadOptions,
    graph: &mut Option<Inventory>,
) -> Result<Object, ParseError> {
    let mut object = json.object()?;
    while json.key()? {
        match json.token() {
            b"graph" if graph.is_none() => *graph = Some(jgf::read(json, options.tree())?),
            b"graph" => json.skip_large()?,
            _ => object.skip(json)?,
        }
    }
    Ok(object)
}
