//! Reads GRUG, Fluxion's format for generating a graph from a short recipe written in GraphML.
//!
//! `recipe.rs` parses the file into templates and generators. `plan.rs` works out which resources they make,
//! and checks the limits. This file then adds those resources to a [`GraphBuilder`].

mod plan;
mod recipe;

use roxmltree::Node;

use self::plan::{Batch, Plan};
use super::CONTAINMENT;
use super::builder::{GraphBuilder, GraphError, VertexInfo};
use super::xml_elements::error_at;
use crate::graph::Inventory;
use crate::text::ParseError;

pub(super) fn read<'a>(graphml: Node<'a, 'a>, subsystem: &str) -> Result<Inventory, ParseError> {
    let templates = recipe::read(graphml)?;
    if !templates.iter().any(|template| template.root && template.subsystem == subsystem) {
        let message =
            format!("the graph has no `{subsystem}` subsystem: none of its nodes has `root` set to 1");
        return Err(error_at(graphml, message));
    }
    let plan = Plan::new(&templates)?;
    let blame = |GraphError(position, message)| {
        error_at(position.map_or(graphml, |position| plan.batch(position).template.element), message)
    };
    generate(&plan, subsystem).map_err(blame)
}

/// Builds the tree of one subsystem from a plan.
fn generate(plan: &Plan<'_>, subsystem: &str) -> Result<Inventory, GraphError> {
    let mut builder = GraphBuilder::default();
    let mut link = |parent, child| builder.link(parent, child).map_err(|why| GraphError(Some(child), why));
    for batch in plan.batches.iter().filter(|batch| batch.edge_subsystem == subsystem) {
        for child in batch.positions.clone() {
            if let Some(parent) = batch.parent(child) {
                link(parent, child)?;
            }
        }
    }
    if let Some(joins) = plan.joins.get(subsystem) {
        for &(parent, child) in joins {
            link(parent, child)?;
        }
    }
    for batch in &plan.batches {
        add(&mut builder, plan, batch, subsystem)
            .map_err(|why| GraphError(Some(batch.positions.start), why))?;
    }
    builder.inventory(subsystem)
}

/// Adds the resources of one batch to the builder, which must already have all the edges.
fn add(
    builder: &mut GraphBuilder,
    plan: &Plan<'_>,
    batch: &Batch<'_>,
    subsystem: &str,
) -> Result<(), String> {
    let template = batch.template;
    let mut info = VertexInfo {
        kind: template.kind.into(),
        stem: template.basename.into(),
        size: template.size,
        unit: if template.unit.is_empty() { None } else { Some(template.unit.into()) },
        required: batch.sources.is_none() && template.subsystem == subsystem,
        ..VertexInfo::default()
    };
    let may_alias =
        subsystem != CONTAINMENT && batch.positions.clone().any(|child| builder.has_parent(child));
    // Siblings that differ only in consecutive ids are added in one call.
    let count = if batch.is_regular() && !may_alias { batch.scale } else { 1 };
    for position in batch.positions.clone().step_by(count as usize) {
        let id = batch.id(position);
        info.numbered = id != -1;
        info.alias = if may_alias && builder.has_parent(position) { path(plan, position) } else { None };
        builder.add(&info, id, batch.rank(position), count)?;
    }
    Ok(())
}

/// The containment path of the resource at this position, or `None` if it is not in the containment
/// subsystem.
fn path(plan: &Plan<'_>, position: u32) -> Option<String> {
    let segments = plan.ancestors(position, CONTAINMENT).map(|position| {
        let batch = plan.batch(position);
        match batch.id(position) {
            -1 => format!("/{}", batch.template.basename),
            id => format!("/{}{id}", batch.template.basename),
        }
    });
    segments.reduce(|below, above| above + &below)
}
