//! Reading the files that a user names.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

pub(crate) const MAX_GRAPH_MIB: u64 = 2048;
pub(crate) const MAX_JOBSPEC_MIB: u64 = 16;

/// Reads a file that a user named. A file over `max_mib` MiB is refused, since it cannot be what the user
/// meant.
pub(crate) fn read_file(path: &Path, max_mib: u64) -> Result<Vec<u8>> {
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
