//! A jobspec's `attributes`, and those of its tasks (Flux RFC 14).

use std::collections::BTreeMap;
use std::time::Duration;

use super::tree::{Entry, Field, Value};
use super::{Jobspec, Node};
use crate::text::{SyntaxError, units};

/// `None` unsets a variable.
pub(super) type Variables = BTreeMap<String, Option<String>>;

/// What does not matter to a match, but does to whoever runs the job.
#[derive(Default)]
pub(super) struct Caveats {
    /// The first reason why it cannot run as written.
    pub(super) refusal: Option<SyntaxError>,
    pub(super) ignored: Vec<SyntaxError>,
}

impl Caveats {
    const MAX_IGNORED: usize = 16;

    pub(super) fn refuse(&mut self, mistake: SyntaxError) {
        self.refusal.get_or_insert(mistake);
    }

    pub(super) fn ignore(&mut self, at: usize, key: &str) {
        if self.ignored.len() < Self::MAX_IGNORED {
            self.ignored.push(SyntaxError::new(at, format!("`{key}` has no effect in berth")));
        }
    }

    fn ignore_entry(&mut self, entry: &Entry<'_>) {
        if !is_blank(&entry.node) {
            self.ignore(entry.at, &entry.key);
        }
    }
}

pub(super) fn read(node: &Node<'_>, jobspec: &mut Jobspec, caveats: &mut Caveats) -> Result<(), SyntaxError> {
    if node.is_null() {
        return Ok(());
    }
    let [system, _user] = node.fields("attributes", ["system", "user"])?;
    let Some(system) = system.given() else { return Ok(()) };
    // The RFC asks readers to tolerate keys here that they do not know.
    let keys = ["duration", "cwd", "environment", "constraints", "job", "queue", "dependencies", "files"];
    let [duration, cwd, environment, constraints, job, queue, dependencies, files] =
        system.open_fields("system", keys, |entry| caveats.ignore_entry(entry))?;
    jobspec.limit = duration.given().map(seconds).transpose()?.filter(|limit| !limit.is_zero());
    jobspec.cwd = cwd.text()?.map(str::to_owned);
    jobspec.queue = queue.text()?.map(str::to_owned);
    jobspec.environment = variables(environment, caveats)?;
    jobspec.request.constraint =
        constraints.given().map(super::constraint::read).transpose()?.unwrap_or_default();
    if let Some(job) = job.given() {
        // Its other keys are the user's own, so none of them is a slip.
        let name = job.entries("job")?.iter().find(|entry| entry.key == "name" && !entry.node.is_null());
        jobspec.name = name.map(|name| name.node.text("name").map(str::to_owned)).transpose()?;
    }
    for (field, advice) in
        [(dependencies, "use --dependency"), (files, "put the files where the nodes can read them")]
    {
        if let Some(node) = field.node.filter(|node| !is_blank(node)) {
            caveats.refuse(
                node.mistake(format!("`attributes.system.{}` is not supported; {advice}", field.name)),
            );
        }
    }
    Ok(())
}

/// A task's own changes to the environment.
pub(super) fn read_task(node: &Node<'_>, caveats: &mut Caveats) -> Result<Variables, SyntaxError> {
    let [environment] =
        node.open_fields("attributes", ["environment"], |entry| caveats.ignore_entry(entry))?;
    variables(environment, caveats)
}

fn is_blank(node: &Node<'_>) -> bool {
    match &node.value {
        Value::List(items) => items.is_empty(),
        Value::Map(entries) => entries.is_empty(),
        Value::Plain(_) | Value::Quoted(_) => node.is_null(),
    }
}

fn seconds(node: &Node<'_>) -> Result<Duration, SyntaxError> {
    let seconds = node.scalar().and_then(|text| text.trim().parse().ok());
    node.locate(units::seconds_to_duration(
        seconds.ok_or_else(|| node.expected("duration", "a number of seconds"))?,
    ))
}

fn variables(field: Field<'_>, caveats: &mut Caveats) -> Result<Variables, SyntaxError> {
    let mut variables = Variables::new();
    let Some(node) = field.given() else { return Ok(variables) };
    for entry in node.entries(field.name)? {
        let value = (!entry.node.is_null()).then(|| entry.node.text(&entry.key)).transpose()?;
        if entry.key.is_empty()
            || entry.key.contains(['=', '\0'])
            || value.is_some_and(|text| text.contains('\0'))
        {
            caveats.refuse(entry.mistake(format!("the jobspec's variable {:?} is not valid", entry.key)));
        }
        if variables.insert(entry.key.to_string(), value.map(str::to_owned)).is_some() {
            return Err(entry.repeated());
        }
    }
    Ok(variables)
}
