//! GRUG: a recipe, in GraphML, that generates a graph.

mod plan;
mod recipe;

use roxmltree::Node;

use self::plan::{Batch, Plan};
use super::CONTAINMENT;
use super::builder::{GraphBuilder, GraphError, VertexInfo};
use super::xml_elements::mistake;
use crate::graph::Inventory;
use crate::text::ParseError;

pub(super) fn read<'a>(graphml: Node<'a, 'a>, subsystem: &str) -> Result<Inventory, ParseError> {
    let moulds = recipe::read(graphml)?;
    if !moulds.iter().any(|template| template.root && template.subsystem == subsystem) {
        let message =
            format!("the graph has no `{subsystem}` subsystem: none of its nodes has `root` set to 1");
        return Err(mistake(graphml, message));
    }
    let plan = Plan::new(&moulds)?;
    let blame = |GraphError(position, message)| {
        mistake(position.map_or(graphml, |position| plan.batch(position).mould.element), message)
    };
    generate(&plan, subsystem).map_err(blame)
}

fn generate(plan: &Plan<'_>, subsystem: &str) -> Result<Inventory, GraphError> {
    let mut builder = GraphBuilder::default();
    let made =
        plan.batches.iter().filter(|batch| batch.edges == subsystem).flat_map(|batch| {
            batch.positions.clone().filter_map(|child| Some((batch.parent(child)?, child)))
        });
    let joined = plan.joins.get(subsystem).into_iter().flatten().copied();
    made.chain(joined).try_for_each(|(parent, child)| {
        builder.link(parent, child).map_err(|why| GraphError(Some(child), why))
    })?;
    for batch in &plan.batches {
        add(&mut builder, plan, batch, subsystem)
            .map_err(|why| GraphError(Some(batch.positions.start), why))?;
    }
    builder.inventory(subsystem)
}

fn add(
    builder: &mut GraphBuilder,
    plan: &Plan<'_>,
    batch: &Batch<'_>,
    subsystem: &str,
) -> Result<(), String> {
    let template = batch.mould;
    let mut traits = VertexInfo {
        kind: template.kind.into(),
        stem: template.basename.into(),
        size: template.size,
        unit: (!template.unit.is_empty()).then(|| template.unit.into()),
        required: batch.sources.is_none() && template.subsystem == subsystem,
        ..VertexInfo::default()
    };
    let may_alias =
        subsystem != CONTAINMENT && batch.positions.clone().any(|child| builder.has_parent(child));
    let count = if batch.is_regular() && !may_alias { batch.scale } else { 1 };
    for position in batch.positions.clone().step_by(count as usize) {
        let id = batch.id(position);
        traits.numbered = id != -1;
        traits.alias = (may_alias && builder.has_parent(position)).then(|| path(plan, position)).flatten();
        builder.add(&traits, id, batch.rank(position), count)?;
    }
    Ok(())
}

/// The containment path of a resource, if it has one.
fn path(plan: &Plan<'_>, position: u32) -> Option<String> {
    let segments = plan.lineage(position, CONTAINMENT).map(|position| {
        let batch = plan.batch(position);
        match batch.id(position) {
            -1 => format!("/{}", batch.mould.basename),
            id => format!("/{}{id}", batch.mould.basename),
        }
    });
    segments.reduce(|below, above| above + &below)
}
