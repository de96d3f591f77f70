//! Reads the top level of a JSON graph file, which is either bare JGF or a Flux R document. An R document has
//! a summary under `execution`, and may have a full JGF graph under `scheduling`.

use super::json::{Json, Object};
use super::source::Source;
use super::{Format, ReadOptions, jgf, rv1};
use crate::graph::Inventory;
use crate::text::ParseError;

/// Reads the file's JGF graph if it has one and `options` allows JGF, and otherwise its `execution` summary.
pub(super) fn read(source: Source<'_>, options: &ReadOptions) -> Result<Inventory, ParseError> {
    let json = &mut Json::new(source);
    let wants = |format| options.format.is_none_or(|asked| asked == format);
    let mut graph = None;
    let mut execution = None;
    let mut version = None;
    let mut scheduling_object = None;
    let mut document = json.object()?;
    while json.key()? {
        match json.token() {
            b"graph" if wants(Format::Jgf) && graph.is_none() => {
                graph = Some(jgf::read(json, options.subsystem_name())?)
            }
            b"scheduling" if wants(Format::Jgf) => {
                scheduling_object = Some(scheduling(json, options, &mut graph)?)
            }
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
    // Report a misspelt `scheduling` or `graph`. Otherwise the summary would silently be read in place of the
    // full graph.
    if wants(Format::Jgf)
        && let Some(error) = scheduling_object
            .unwrap_or_default()
            .misspelling("graph")
            .or_else(|| document.misspelling("scheduling"))
    {
        return Err(error);
    }
    match (execution, version) {
        (Some(_), Some((at, version))) if super::whole_number(&version) != Some(1) => {
            Err(at.error(format!("this R document has version {version:.20}; berth reads version 1")))
        }
        (Some(execution), _) => {
            options.ensure_containment()?;
            execution?.inventory()
        }
        (None, _) if options.format == Some(Format::Rv1) => {
            Err(document.missing_key("this R document", "execution"))
        }
        (None, _) => {
            if wants(Format::Rv1)
                && let Some(error) = document.misspelling("execution")
            {
                return Err(error);
            }
            Err(document.missing_key("this is not JGF: it", "graph"))
        }
    }
}

/// Reads the value of `scheduling`, and stores its JGF in `graph` unless that is already set. Returns the
/// object, so that the caller can look for a misspelt key in it.
fn scheduling(
    json: &mut Json<'_>,
    options: &ReadOptions,
    graph: &mut Option<Inventory>,
) -> Result<Object, ParseError> {
    let mut object = json.object()?;
    while json.key()? {
        match json.token() {
            b"graph" if graph.is_none() => *graph = Some(jgf::read(json, options.subsystem_name())?),
            b"graph" => json.skip_large()?,
            _ => object.skip(json)?,
        }
    }
    Ok(object)
}
