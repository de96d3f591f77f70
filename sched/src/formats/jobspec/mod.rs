//! Flux's canonical jobspec (RFC 14, of which RFC 25 is a subset), in YAML or JSON.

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
pub(crate) use self::tree::Node;
use crate::request::{Request, Task, TaskCount};
use crate::text;
use crate::text::{ParseError, SyntaxError};

const MAX_MIB: usize = 16;
const MAX_TASK_ENTRIES: usize = 4096;

#[derive(Clone, Debug, Default)]
pub struct Jobspec {
    pub request: Request,
    pub tasks: Vec<Task>,
    pub limit: Option<Duration>,
    pub name: Option<String>,
    pub queue: Option<String>,
    pub cwd: Option<String>,
    /// `None` unsets a variable.
    pub environment: BTreeMap<String, Option<String>>,
}

impl Jobspec {
    /// Its own, or else its first program's.
    pub fn job_name(&self) -> String {
        let program = self.tasks.first().and_then(|task| task.command.first());
        self.name.clone().or(program.map(|path| name_after(path))).unwrap_or_default()
    }

    /// Reads a jobspec to match it. As in Fluxion, one that could not run still matches.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let text = text::decode(bytes)?;
        Ok(JobspecReader::of(&text).map_err(|mistake| mistake.in_text(&text))?.jobspec)
    }

    /// Reads a jobspec to run it, and warns of what will have no effect.
    /// A `command` that is not empty replaces those of its tasks.
    pub fn parse_to_run(bytes: &[u8], command: &[String]) -> Result<(Self, Vec<ParseError>), ParseError> {
        let text = text::decode(bytes)?;
        let locate = |mistake: SyntaxError| mistake.in_text(&text);
        let mut options = JobspecReader::of(&text).map_err(locate)?;
        options.prepare(command).map_err(locate)?;
        Ok((options.jobspec, options.caveats.ignored.into_iter().map(locate).collect()))
    }
}

#[derive(Default)]
struct JobspecReader {
    jobspec: Jobspec,
    caveats: Caveats,
    /// Where each task is written, and its own variables.
    overrides: Vec<(usize, Variables)>,
}

impl JobspecReader {
    fn of(text: &str) -> Result<Self, SyntaxError> {
        if text.len() > MAX_MIB << 20 {
            return Err(SyntaxError::new(0, format!("a jobspec may have {MAX_MIB} MiB of text")));
        }
        let document = json::parse_or_yaml(text)?;
        let [version, resources, tasks, attributes] =
            document.fields("a jobspec", ["version", "resources", "tasks", "attributes"])?;
        let version = version.required()?;
        if !matches!(version.as_whole(), Some(1..=9999)) {
            return Err(version.expected("version", "a number from 1 to 9999"));
        }
        let mut options = Self::default();
        let mut resources = Resources::read(resources.required()?)?;
        let tasks = tasks.required()?;
        let entries = tasks.list("tasks")?;
        if !(1..=MAX_TASK_ENTRIES).contains(&entries.len()) {
            return Err(tasks.mistake(format!("`tasks` needs between 1 and {MAX_TASK_ENTRIES} entries")));
        }
        for task in entries.iter() {
            options.task(task, &mut resources)?;
        }
        options.jobspec.request = resources.request;
        attributes::read(attributes.required()?, &mut options.jobspec, &mut options.caveats)?;
        Ok(options)
    }

    fn task(&mut self, node: &Node<'_>, resources: &mut Resources<'_>) -> Result<(), SyntaxError> {
        let [command, slot, count, distribution, attributes] =
            node.fields("a task", ["command", "slot", "count", "distribution", "attributes"])?;
        let words = command.required()?.list("command")?.iter();
        let command = words.map(|word| word.text("a word of `command`").map(str::to_owned));
        let command = command.collect::<Result<_, _>>()?;
        let slot = slot.required()?;
        let label = slot.text("slot")?;
        let (kind, count) = task_count(count.required()?)?;
        let seat = kind.map_or_else(|| label.to_owned(), |kind| format!("{label}/{kind}"));
        if let Err(why) = resources.seat(label, kind, &seat) {
            self.caveats.refuse(slot.mistake(why));
        }
        if let Some(node) = distribution.given() {
            node.text(distribution.name)?;
            self.caveats.ignore(node.at, distribution.name);
        }
        let variables = attributes.given().map(|node| attributes::read_task(node, &mut self.caveats));
        self.overrides.push((node.at, variables.transpose()?.unwrap_or_default()));
        self.jobspec.tasks.push(Task { command, slot: seat, count });
        Ok(())
    }

    fn prepare(&mut self, command: &[String]) -> Result<(), SyntaxError> {
        self.caveats.refusal.take().map_or(Ok(()), Err)?;
        let Jobspec { tasks, name, environment, .. } = &mut self.jobspec;
        let alike = self.overrides.windows(2).all(|pair| pair[0].1 == pair[1].1);
        for (task, (at, variables)) in tasks.iter_mut().zip(self.overrides.drain(..)) {
            if !command.is_empty() {
                task.command = command.to_vec();
            }
            let program =
                task.command.first().ok_or_else(|| SyntaxError::new(at, "this task's `command` is empty"))?;
            // Otherwise the job could be named after `env`.
            name.get_or_insert_with(|| name_after(program));
            if alike || variables.is_empty() {
                environment.extend(variables);
            } else if program.contains('=') {
                return Err(SyntaxError::new(
                    at,
                    "a task with its own `environment` cannot have `=` in its program's name",
                ));
            } else {
                task.command.splice(..0, through_env(&variables));
            }
        }
        Ok(())
    }
}

fn name_after(program: &str) -> String {
    program.rsplit('/').next().unwrap_or_default().chars().take(64).collect()
}

/// A job has one environment, so a task that differs from the others starts through `env`.
fn through_env(variables: &Variables) -> Vec<String> {
    let mut words = vec!["/usr/bin/env".to_owned()];
    let unset = variables.iter().filter(|(_, value)| value.is_none());
    words.extend(unset.flat_map(|(name, _)| ["-u".to_owned(), name.clone()]));
    words.push("--".into());
    words.extend(variables.iter().filter_map(|(name, value)| Some(format!("{name}={}", value.as_ref()?))));
    words
}

/// The count, and the type of resource that it is per, if that is not the slot.
fn task_count<'t>(node: &'t Node<'t>) -> Result<(Option<&'t str>, TaskCount), SyntaxError> {
    let number = |node: &Node<'_>, name| {
        u32::try_from(node.whole(name)?).map_err(|_| node.mistake("that is too many tasks"))
    };
    match node.fields("count", ["per_slot", "per_resource", "total"])?.map(|field| field.given()) {
        [Some(count), None, None] => Ok((None, TaskCount::PerSlot(number(count, "per_slot")?))),
        [None, None, Some(count)] => Ok((None, TaskCount::Total(number(count, "total")?))),
        [None, Some(per), None] => {
            let [kind, count] = per.fields("per_resource", ["type", "count"])?;
            Ok((
                Some(kind.required()?.text("type")?),
                TaskCount::PerSlot(number(count.required()?, "count")?),
            ))
        }
        _ => {
            Err(node.mistake("a task's `count` needs exactly one of `per_slot`, `per_resource` and `total`"))
        }
    }
}
