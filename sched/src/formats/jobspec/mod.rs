//! Reads Flux's canonical jobspec (RFC 14, of which RFC 25 is a subset), from YAML or JSON.
//!
//! Reading has two stages. First `yaml.rs` or `json.rs` parses the text into the tree of `tree.rs`, in which
//! each value knows its position. Then this file walks that tree: it reads the tasks itself, and leaves the
//! other sections to `resources.rs`, `attributes.rs` and `constraint.rs`. `shorthand.rs` parses a one-line
//! shape, such as `slot=4/node`, into the same tree.

mod attributes;
mod constraint;
#[cfg(test)]
mod fuzz;
mod json;
mod resources;
mod shorthand;
#[cfg(test)]
mod tests;
mod tree;
mod yaml;

use std::collections::BTreeMap;
use std::time::Duration;

use self::attributes::{Caveats, Variables};
use self::resources::Resources;
use self::tree::Node;
use crate::request::{Request, Task, TaskCount};
use crate::text;
use crate::text::{ParseError, SyntaxError};

/// The most text that a jobspec may have, in MiB.
const MAX_MIB: usize = 16;
const MAX_TASK_ENTRIES: usize = 4096;

/// The contents of a jobspec that berth uses.
#[derive(Clone, Debug, Default)]
pub struct Jobspec {
    pub request: Request,
    pub tasks: Vec<Task>,
    /// The time limit. `None` if `duration` is missing or zero.
    pub limit: Option<Duration>,
    pub name: Option<String>,
    pub queue: Option<String>,
    pub cwd: Option<String>,
    /// Changes to the job's environment, by variable name. A value of `None` unsets the variable.
    pub environment: BTreeMap<String, Option<String>>,
}

impl Jobspec {
    /// The name that the jobspec gives the job, or else the file name of its first task's program.
    pub fn job_name(&self) -> String {
        let program = self.tasks.first().and_then(|task| task.command.first());
        self.name.clone().or(program.map(|path| name_after(path))).unwrap_or_default()
    }

    /// Reads a jobspec that is only to be matched against a graph. As in Fluxion, this accepts some jobspecs
    /// that could not run, such as one whose task names no slot that exists.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let text = text::decode(bytes)?;
        Ok(JobspecReader::read(&text).map_err(|error| error.in_text(&text))?.jobspec)
    }

    /// Reads a jobspec that is to be run. Also returns a warning for each key that will have no effect. If
    /// `command` is not empty, it replaces the command of every task.
    pub fn parse_to_run(bytes: &[u8], command: &[String]) -> Result<(Self, Vec<ParseError>), ParseError> {
        let text = text::decode(bytes)?;
        let locate = |error: SyntaxError| error.in_text(&text);
        let mut reader = JobspecReader::read(&text).map_err(locate)?;
        reader.prepare_to_run(command).map_err(locate)?;
        Ok((reader.jobspec, reader.caveats.ignored.into_iter().map(locate).collect()))
    }
}

/// A jobspec that has been read, with the extra details that are needed to prepare it for running.
#[derive(Default)]
struct JobspecReader {
    jobspec: Jobspec,
    caveats: Caveats,
    /// For each task, its byte offset in the text and its changes to the environment.
    task_variables: Vec<(usize, Variables)>,
}

impl JobspecReader {
    fn read(text: &str) -> Result<Self, SyntaxError> {
        if text.len() > MAX_MIB << 20 {
            return Err(SyntaxError::new(0, format!("a jobspec may have {MAX_MIB} MiB of text")));
        }
        let json_text = json::without_comments(text);
        let document = match &json_text {
            Some(json_text) => json::parse(json_text)?,
            None => yaml::parse(text)?,
        };
        let [version, resources, tasks, attributes] =
            document.fields("a jobspec", ["version", "resources", "tasks", "attributes"])?;
        let version = version.required()?;
        if !matches!(version.as_whole(), Some(1..=9999)) {
            return Err(version.expected("version", "a number from 1 to 9999"));
        }
        let mut reader = Self::default();
        let mut resources = Resources::read(resources.required()?)?;
        let tasks = tasks.required()?;
        let entries = tasks.list("tasks")?;
        if !(1..=MAX_TASK_ENTRIES).contains(&entries.len()) {
            return Err(tasks.error(format!("`tasks` needs between 1 and {MAX_TASK_ENTRIES} entries")));
        }
        for task in entries {
            reader.task(task, &mut resources)?;
        }
        reader.jobspec.request = resources.request;
        attributes::read(attributes.required()?, &mut reader.jobspec, &mut reader.caveats)?;
        Ok(reader)
    }

    /// Reads one entry of `tasks`, and marks the parts of the request in which it runs.
    fn task(&mut self, node: &Node<'_>, resources: &mut Resources<'_>) -> Result<(), SyntaxError> {
        let [command, slot, count, distribution, attributes] =
            node.fields("a task", ["command", "slot", "count", "distribution", "attributes"])?;
        let mut words = Vec::new();
        for word in command.required()?.list("command")? {
            words.push(word.text("a word of `command`")?.to_owned());
        }
        let slot = slot.required()?;
        let label = slot.text("slot")?;
        let (kind, count) = read_task_count(count.required()?)?;
        let slot_name = kind.map_or_else(|| label.to_owned(), |kind| format!("{label}/{kind}"));
        if let Err(why) = resources.mark_task_slots(label, kind, &slot_name) {
            self.caveats.refuse(slot.error(why));
        }
        if let Some(node) = distribution.given() {
            node.text(distribution.name)?;
            self.caveats.ignore(node.at, distribution.name);
        }
        let variables = match attributes.given() {
            Some(attributes) => attributes::read_task(attributes, &mut self.caveats)?,
            None => Variables::new(),
        };
        self.task_variables.push((node.at, variables));
        self.jobspec.tasks.push(Task { command: words, slot: slot_name, count });
        Ok(())
    }

    /// Fails if the job cannot run. Otherwise applies `command` and each task's environment, and names the
    /// job.
    fn prepare_to_run(&mut self, command: &[String]) -> Result<(), SyntaxError> {
        if let Some(refusal) = self.caveats.refusal.take() {
            return Err(refusal);
        }
        let Jobspec { tasks, name, environment, .. } = &mut self.jobspec;
        let all_tasks_agree = self.task_variables.windows(2).all(|pair| pair[0].1 == pair[1].1);
        for (task, (at, variables)) in tasks.iter_mut().zip(self.task_variables.drain(..)) {
            if !command.is_empty() {
                task.command = command.to_vec();
            }
            let program =
                task.command.first().ok_or_else(|| SyntaxError::new(at, "this task's `command` is empty"))?;
            // Name the job before `env` is put in front of the command, or the job would be named `env`.
            name.get_or_insert_with(|| name_after(program));
            if all_tasks_agree || variables.is_empty() {
                environment.extend(variables);
            } else if program.contains('=') {
                // `env` would take such a name for one more variable to set.
                return Err(SyntaxError::new(
                    at,
                    "a task with its own `environment` cannot have `=` in its program's name",
                ));
            } else {
                task.command.splice(..0, env_prefix(&variables));
            }
        }
        Ok(())
    }
}

/// A job name made from a program's path: the first 64 characters of the file name.
fn name_after(program: &str) -> String {
    program.rsplit('/').next().unwrap_or_default().chars().take(64).collect()
}

/// The words to put before a command so that it runs with these variables. A job has one environment, so a
/// task that needs a different one starts through `env`.
fn env_prefix(variables: &Variables) -> Vec<String> {
    let mut words = vec!["/usr/bin/env".to_owned()];
    for (name, value) in variables {
        if value.is_none() {
            words.push("-u".into());
            words.push(name.clone());
        }
    }
    words.push("--".into());
    for (name, value) in variables {
        if let Some(value) = value {
            words.push(format!("{name}={value}"));
        }
    }
    words
}

/// Reads a task's `count`. Also returns the resource type of a `per_resource` count, and `None` for the other
/// forms.
fn read_task_count<'t>(node: &'t Node<'t>) -> Result<(Option<&'t str>, TaskCount), SyntaxError> {
    let number = |node: &Node<'_>, name| {
        u32::try_from(node.whole(name)?).map_err(|_| node.error("that is too many tasks"))
    };
    match node.fields("count", ["per_slot", "per_resource", "total"])?.map(|field| field.given()) {
        [Some(count), None, None] => Ok((None, TaskCount::PerSlot(number(count, "per_slot")?))),
        [None, None, Some(count)] => Ok((None, TaskCount::Total(number(count, "total")?))),
        [None, Some(per), None] => {
            let [kind, count] = per.fields("per_resource", ["type", "count"])?;
            let kind = kind.required()?.text("type")?;
            let count = number(count.required()?, "count")?;
            Ok((Some(kind), TaskCount::PerSlot(count)))
        }
        _ => Err(node.error("a task's `count` needs exactly one of `per_slot`, `per_resource` and `total`")),
    }
}
