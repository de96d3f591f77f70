//! Reading the files that a user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use berth_sched::graph::{Graph, Inventory, Reading};

pub(super) const MAX_GRAPH_MIB: u64 = 2048;
pub(super) const MAX_JOBSPEC_MIB: u64 = 16;

/// Reads a file that a user named, and refuses one too large to be what they meant.
pub(super) fn read_file(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| {
        bytes.reserve(file.metadata()?.len().min(max_mib << 20) as usize + 1);
        file.take((max_mib << 20) + 1).read_to_end(&mut bytes)
    });
    read.with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(
        bytes.len() as u64 <= max_mib << 20,
        "{} is larger than the limit of {max_mib} MiB",
        path.display()
    );
    Ok(bytes)
}

pub(super) fn read_inventory(path: &Path, reading: &Reading) -> Result<Inventory> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Inventory::read(file, reading).with_context(|| path.display().to_string())
}

pub(super) fn read_graph(path: &Path, reading: &Reading) -> Result<Graph> {
    Graph::new(read_inventory(path, reading)?)
        .map_err(anyhow::Error::msg)
        .with_context(|| path.display().to_string())
}

/// Reads the graph of a machine that is to run jobs.
pub(crate) fn read_cluster_graph(path: &Path) -> Result<Graph> {
    read_graph(path, &Reading::for_cluster())
}
