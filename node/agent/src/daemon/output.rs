//! Makes the files that an attempt's tasks will write to, before any of them starts.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use berth_net::api::steps::Stream;
use berth_sched::agent::{Failure, Launch};
use berth_sched::job::{Attempt, JobKind, Output, expand_path};

use super::AgentContext;
use crate::supervisor::Owner;
use crate::supervisor::wire::Destination;

/// Returns where standard output and standard error go. It may block.
pub(super) fn prepare(
    node: &AgentContext,
    attempt: Attempt,
    launch: &Launch,
    owner: &Owner,
    is_repeated: bool,
) -> Result<[Destination; 2], Failure> {
    let spec = &launch.spec;
    let cwd = Path::new(&launch.spec.cwd);
    let cannot_open = |path: &Path, error| format!("cannot open {}: {error}", path.display());
    let kept = |stream| {
        let path = node.kept.path(attempt, stream);
        let made = File::options().create(true).append(true).mode(0o600).open(&path);
        made.and_then(|file| owner.give(&file))
            .map_err(|error| Failure::Launch(cannot_open(&path, error)))?;
        Ok(Destination::Kept(path))
    };
    let named = |pattern: &str| {
        let path: PathBuf = cwd.join(expand_path(pattern, attempt.job, launch.element));
        if path == Path::new("/dev/null") {
            return Ok(Destination::Nowhere);
        }
        let file = owner.append_to(&path, launch.environment.umask);
        let file = file.map_err(|error| Failure::Job(cannot_open(&path, error)))?;
        // The elements of an array that share a file must not empty it for one another.
        let is_own = launch.element.is_none() || pattern.contains("%j") || pattern.contains("%a");
        // No task starts before every node is past this point for the first time.
        let may_be_in_use = is_repeated && spec.kind == JobKind::Tasks && launch.nodes > 1;
        // A device cannot be truncated, and need not be.
        if attempt.number == 1 && is_own && !spec.append && !may_be_in_use {
            let _ = owner.act(|| file.set_len(0));
        }
        Ok(Destination::Named(path))
    };
    if spec.kind == JobKind::Client || (spec.kind != JobKind::Tasks && launch.node_index > 0) {
        return Ok([Destination::Nowhere, Destination::Nowhere]);
    }
    owner.check_directory(&spec.cwd).map_err(Failure::Job)?;
    let stdout = spec.output.pattern().map_or_else(|| kept(Stream::Out), named)?;
    let stderr = match (&spec.error, &spec.output) {
        (Some(pattern), _) => named(pattern)?,
        (None, Output::Split) => kept(Stream::Err)?,
        (None, _) => stdout.clone(),
    };
    Ok([stdout, stderr])
}
