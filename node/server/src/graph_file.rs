//! Reads the resource graph from the file that a config or a user names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use berth_sched::formats::graph::ReadOptions;
use berth_sched::graph::{Graph, Inventory};

/// Reads a graph file in any supported format, without building the graph. An error names the file.
pub fn read_inventory(path: &Path, options: &ReadOptions) -> Result<Inventory> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Inventory::read(file, options).with_context(|| path.display().to_string())
}

/// Reads a graph file in any supported format, and builds the graph. An error names the file.
pub fn read_graph(path: &Path, options: &ReadOptions) -> Result<Graph> {
    Graph::new(read_inventory(path, options)?)
        .map_err(anyhow::Error::msg)
        .with_context(|| path.display().to_string())
}

/// Reads the graph of a machine that is to run jobs.
pub fn read_cluster_graph(path: &Path) -> Result<Graph> {
    read_graph(path, &ReadOptions::for_cluster())
}
