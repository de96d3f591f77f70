//! The environment that a job or a step gets from the process that submits it.

use std::collections::BTreeMap;

use berth_net::api::job_options::JobOptions;
use berth_sched::job::Environment;
use rustix::fs::Mode;

/// The variables that a job gets even under `--export NONE`, since it has no login shell to set them.
const ESSENTIAL: [&str; 4] = ["PATH", "HOME", "USER", "BERTH_CONFIG"];

/// This process's umask and environment, or the part of the environment that the `--export` list names.
///
/// `changes` sets variables, or unsets them with `None`. An assignment in `export` wins over a change.
pub(crate) fn environment(export: Option<&str>, changes: &BTreeMap<String, Option<String>>) -> Environment {
    let items = Vec::from_iter(export.unwrap_or("ALL").split(','));
    let is_exported = |name: &str| {
        items.iter().any(|item| item.eq_ignore_ascii_case("all") || *item == name)
            || ESSENTIAL.contains(&name)
    };
    let mut overrides = BTreeMap::new();
    for (name, value) in changes {
        overrides.insert(name.as_str(), value.as_deref());
    }
    for (name, value) in items.iter().filter_map(|item| item.split_once('=')) {
        overrides.insert(name, Some(value));
    }

    let mut environment = Environment::default();
    for (name, value) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if is_exported(&text) && !overrides.contains_key(&*text) {
            environment.push(name.as_encoded_bytes(), value.as_encoded_bytes());
        }
    }
    for (name, value) in overrides {
        if let Some(value) = value {
            environment.push(name.as_bytes(), value.as_bytes());
        }
    }
    // The only way to read the umask is to set it, so it is set and then put back.
    let umask = rustix::process::umask(Mode::from_raw_mode(0o077));
    rustix::process::umask(umask);
    environment.umask = Some(umask.as_raw_mode());
    environment
}

/// The `SLURM_*` variables that only the submitter knows, for a job that asked for Slurm's variables.
/// A value of `None` unsets its variable, so that a job submitted from another job does not inherit it.
pub(super) fn slurm_variables(options: &JobOptions) -> BTreeMap<String, Option<String>> {
    if !options.client.slurm {
        return BTreeMap::new();
    }
    let submit_dir = std::env::current_dir().ok().map(|path| path.display().to_string());
    BTreeMap::from([
        ("SLURM_SUBMIT_DIR".to_owned(), submit_dir),
        ("SLURM_CPUS_PER_TASK".to_owned(), options.cores.map(|cores| cores.to_string())),
    ])
}
