//! Reads the `attributes` of a jobspec and of its tasks (Flux RFC 14): time limit, queue, environment and so
//! on.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Jobspec;
use super::tree::{Entry, Field, Node, Value};
use crate::text::{SyntaxError, units};

/// Changes to the environment, by variable name. A value of `None` unsets the variable.
pub(super) type Variables = BTreeMap<String, Option<String>>;

/// Problems in a jobspec that matter only if the job is to run. `berth query` matches such a jobspec anyway.
#[derive(Default)]
pub(super) struct Caveats {
    /// The first reason why the job cannot run as written, if there is one.
    pub(super) refusal: Option<SyntaxError>,
    /// Warnings about keys that have no effect in berth.
    pub(super) ignored: Vec<SyntaxError>,
}

impl Caveats {
    /// The most warnings that are kept for one jobspec.
    const MAX_WARNINGS: usize = 16;

    /// Records that the job cannot run. Only the first reason is kept.
    pub(super) fn refuse(&mut self, error: SyntaxError) {
        self.refusal.get_or_insert(error);
    }

    /// Records a warning that `key`, at byte offset `at`, has no effect.
    pub(super) fn ignore(&mut self, at: usize, key: &str) {
        if self.ignored.len() < Self::MAX_WARNINGS {
            self.ignored.push(SyntaxError::new(at, format!("`{key}` has no effect in berth")));
        }
    }

    /// Records a warning that an entry has no effect, unless the entry's value is empty.
    fn ignore_entry(&mut self, entry: &Entry<'_>) {
        if !is_blank(&entry.node) {
            self.ignore(entry.at, &entry.key);
        }
    }
}

/// Reads the top-level `attributes` into `jobspec`. Everything under `user` is ignored.
pub(super) fn read(node: &Node<'_>, jobspec: &mut Jobspec, caveats: &mut Caveats) -> Result<(), SyntaxError> {
    if node.is_null() {
        return Ok(());
    }
    let [system, _user] = node.fields("attributes", ["system", "user"])?;
    let Some(system) = system.given() else { return Ok(()) };
    // RFC 14 asks readers to tolerate unknown keys under `system`, so those get a warning and not an error.
    let keys = ["duration", "cwd", "environment", "constraints", "job", "queue", "dependencies", "files"];
    let [duration, cwd, environment, constraints, job, queue, dependencies, files] =
        system.open_fields("system", keys, |entry| caveats.ignore_entry(entry))?;
    jobspec.limit = duration.given().map(read_duration).transpose()?.filter(|limit| !limit.is_zero());
    jobspec.cwd = cwd.text()?.map(str::to_owned);
    jobspec.queue = queue.text()?.map(str::to_owned);
    jobspec.environment = read_variables(environment, caveats)?;
    if let Some(constraints) = constraints.given() {
        jobspec.request.constraint = super::constraint::read(constraints)?;
    }
    if let Some(job) = job.given() {
        // Users may put any other keys under `job`, so unknown keys are not checked for misspellings.
        let name = job.entries("job")?.iter().find(|entry| entry.key == "name" && !entry.node.is_null());
        jobspec.name = name.map(|name| name.node.text("name").map(str::to_owned)).transpose()?;
    }
    for (field, advice) in
        [(dependencies, "use --dependency"), (files, "put the files where the nodes can read them")]
    {
        if let Some(node) = field.node.filter(|node| !is_blank(node)) {
            caveats
                .refuse(node.error(format!("`attributes.system.{}` is not supported; {advice}", field.name)));
        }
    }
    Ok(())
}

/// Reads a task's `attributes`, and returns the task's changes to the environment.
pub(super) fn read_task(node: &Node<'_>, caveats: &mut Caveats) -> Result<Variables, SyntaxError> {
    let [environment] =
        node.open_fields("attributes", ["environment"], |entry| caveats.ignore_entry(entry))?;
    read_variables(environment, caveats)
}

/// Whether a value is null, an empty list or an empty mapping.
fn is_blank(node: &Node<'_>) -> bool {
    match &node.value {
        Value::List(items) => items.is_empty(),
        Value::Map(entries) => entries.is_empty(),
        Value::Plain(_) | Value::Quoted(_) => node.is_null(),
    }
}

/// Reads a `duration`, which is a number of seconds.
fn read_duration(node: &Node<'_>) -> Result<Duration, SyntaxError> {
    let seconds = node.scalar().and_then(|text| text.trim().parse().ok());
    let seconds = seconds.ok_or_else(|| node.expected("duration", "a number of seconds"))?;
    node.locate(units::seconds_to_duration(seconds))
}

/// Reads an `environment` mapping.
fn read_variables(field: Field<'_>, caveats: &mut Caveats) -> Result<Variables, SyntaxError> {
    let mut variables = Variables::new();
    let Some(node) = field.given() else { return Ok(variables) };
    for entry in node.entries(field.name)? {
        let value = if entry.node.is_null() { None } else { Some(entry.node.text(&entry.key)?) };
        if entry.key.is_empty()
            || entry.key.contains(['=', '\0'])
            || value.is_some_and(|text| text.contains('\0'))
        {
            caveats.refuse(entry.error(format!("the jobspec's variable {:?} is not valid", entry.key)));
        }
        if variables.insert(entry.key.to_string(), value.map(str::to_owned)).is_some() {
            return Err(entry.repeated());
        }
    }
    Ok(variables)
}
