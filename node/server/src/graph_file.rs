//! Reading the graph file that a config or a user names.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use berth_sched::formats::graph::ReadOptions;
use berth_sched::graph::{Graph, Inventory};

pub fn read_inventory(path: &Path, reading: &ReadOptions) -> Result<Inventory> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Inventory::read(file, reading).with_context(|| path.display().to_string())
}

pub fn read_graph(path: &Path, reading: &ReadOptions) -> Result<Graph> {
    Graph::new(read_inventory(path, reading)?)
        .map_err(anyhow::Error::msg)
        .with_context(|| path.display().to_string())
}

/// Reads the graph of a machine that is to run jobs.
pub fn read_cluster_graph(path: &Path) -> Result<Graph> {
    read_graph(path, &ReadOptions::for_cluster())
}
