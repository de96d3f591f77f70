//! A job, as a request's body describes it.

use std::collections::BTreeMap;

use berth_net::api::jobs::{Resources, Submission};
use berth_net::api::time_spec::parse_time;
use berth_sched::formats::jobspec::Jobspec;
use berth_sched::job::{Dependencies, Environment, Output, PlacementRules, Uid, parse_label};
use berth_sched::request::Flags;
use berth_sched::text::units::{parse_duration, parse_size};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{ObjectBuilder, Type};

use super::input::{each, of, optional};
use super::problem::{Problem, Result};

/// The keys are the options of `berth submit`, and their values are written as there.
#[derive(Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
#[schema(examples(json!({"command": ["sleep", "1"], "nodes": 2, "mem": "1G", "time": "5m"})))]
pub(super) struct JobRequest {
    /// The program and its arguments. With `jobspec`, they replace its commands.
    command: Vec<String>,
    /// A Flux jobspec, in place of the keys from `nodes` to `requires`: an object, or YAML or JSON in a string.
    #[schema(schema_with = jobspec_schema)]
    jobspec: Option<Value>,
    /// A Flux shape such as `node=2/slot=4/core=8`, likewise.
    shape: Option<String>,
    #[schema(minimum = 1)]
    nodes: Option<u32>,
    #[schema(minimum = 1)]
    tasks: Option<u32>,
    /// Per task.
    #[schema(minimum = 1)]
    cores: Option<u32>,
    /// Per task.
    gpus: Option<u32>,
    gpus_per_node: Option<u32>,
    /// Per node, such as `512M`.
    mem: Option<String>,
    mem_per_task: Option<String>,
    /// Per node, from that node's rack.
    ssd: Option<String>,
    exclusive: bool,
    same_rack: bool,
    /// Such as `host:node[0-3]`.
    requires: Option<String>,
    /// The time limit, such as `90s` or `1:30:00`.
    time: Option<String>,
    /// To send before the time limit, such as `USR2@90s`.
    signal: Option<String>,
    queue: Option<String>,
    /// Above 16 only for an admin.
    #[schema(maximum = 31)]
    urgency: Option<u8>,
    hold: bool,
    /// Such as `afterok:7:8,afterany:9`.
    dependency: Option<String>,
    /// Such as `+2h` or `2030-01-31T18:00Z`. Without an offset, a time is the server's own.
    begin: Option<String>,
    /// Such as `0-99%10`.
    array: Option<String>,
    reservation: Option<String>,
    labels: Vec<String>,
    spread: bool,
    near: Vec<String>,
    avoid: Vec<String>,
    requeue: bool,
    name: Option<String>,
    /// Any text, which is kept and shown with the job.
    comment: Option<String>,
    /// An absolute path; by default the jobspec's, or `/`.
    cwd: Option<String>,
    /// Files for the output and for standard error, from `cwd`.
    output: Option<String>,
    error: Option<String>,
    append: bool,
    /// All that the job gets, beside the jobspec's and berth's own variables.
    environment: BTreeMap<String, String>,
    /// The uid to run as; by default the token's. Only an admin may name another.
    user: Option<u32>,
}

fn jobspec_schema() -> ObjectBuilder {
    ObjectBuilder::new().schema_type(SchemaType::from_iter([Type::Object, Type::String, Type::Null]))
}

pub(super) struct Described {
    pub(super) user: Option<Uid>,
    pub(super) job: Submission,
    pub(super) environment: Environment,
    /// Of what in its jobspec will have no effect.
    pub(super) warnings: Vec<String>,
}

impl JobRequest {
    /// A large jobspec takes a while, so other calls move to another thread meanwhile.
    pub(super) fn read(self) -> Result<Described> {
        if self.jobspec.is_some() { tokio::task::block_in_place(|| self.describe()) } else { self.describe() }
    }

    pub(super) fn read_without_processes(self) -> Result<Described> {
        // Without a name, it goes by its key.
        Self { command: vec!["true".into()], name: self.name.or(Some(String::new())), ..self }.read()
    }

    fn describe(self) -> Result<Described> {
        let (resources, jobspec, warnings) = self.resources()?;
        let name = self.name.unwrap_or_else(|| jobspec.job_name());
        let cwd = self.cwd.or(jobspec.cwd).unwrap_or_else(|| "/".into());
        if !cwd.starts_with('/') {
            return Err(Problem::invalid("`cwd` must be an absolute path"));
        }
        let file = |key, path: Option<String>| optional(key, path, |path| Output::path_from(&cwd, path));
        let output = file("output", self.output)?;
        let error = file("error", self.error)?;
        let job = Submission {
            name,
            resources,
            tasks: jobspec.tasks,
            limit: optional("time", self.time, parse_duration)?
                .or(jobspec.limit)
                .filter(|limit| !limit.is_zero()),
            warning: optional("signal", self.signal, str::parse)?,
            urgency: self.urgency,
            requeue: self.requeue,
            cwd,
            output: output.map_or(Output::Merged, Output::File),
            error,
            append: self.append,
            queue: self.queue.or(jobspec.queue),
            placement_rules: PlacementRules {
                labels: each("labels", self.labels, parse_label)?,
                spread: self.spread,
                near: each("near", self.near, str::parse)?,
                avoid: each("avoid", self.avoid, str::parse)?,
            },
            hold: self.hold,
            dependencies: optional("dependency", self.dependency, str::parse::<Dependencies>)?
                .unwrap_or_default(),
            begin: optional("begin", self.begin, parse_time)?,
            array: self.array,
            reservation: self.reservation,
            comment: self.comment.filter(|comment| !comment.is_empty()),
            ..Submission::default()
        };
        let mut variables = jobspec.environment;
        variables.extend(self.environment.into_iter().map(|(name, value)| (name, Some(value))));
        Ok(Described { user: self.user.map(Uid), job, environment: environment(variables)?, warnings })
    }

    fn resources(&self) -> Result<(Resources, Jobspec, Vec<String>)> {
        let flags = self.flags()?;
        let command = self.command.clone();
        let has_flags = flags != Flags::default();
        let (mut jobspec, warnings) = match (&self.jobspec, &self.shape) {
            (Some(spec), None) if !has_flags => {
                let text = spec.as_str().map_or_else(|| spec.to_string(), str::to_owned);
                of("jobspec", Jobspec::parse_to_run(text.as_bytes(), &command))?
            }
            (None, _) if command.is_empty() => {
                return Err(Problem::invalid("give a `command` or a `jobspec`"));
            }
            (None, Some(shape)) if !has_flags => {
                (of("shape", Jobspec::from_shape(shape, command))?, Vec::new())
            }
            (None, None) => {
                let rest = Jobspec { tasks: vec![flags.task(command)], ..Jobspec::default() };
                return Ok((Resources::Flags(flags), rest, Vec::new()));
            }
            _ => {
                return Err(Problem::invalid(
                    "give only one of `jobspec`, `shape`, and keys such as `nodes`",
                ));
            }
        };
        let request = std::mem::take(&mut jobspec.request);
        Ok((Resources::Request(request), jobspec, warnings.iter().map(ToString::to_string).collect()))
    }

    fn flags(&self) -> Result<Flags> {
        let mistakes = [
            (
                [self.nodes, self.tasks, self.cores].contains(&Some(0)),
                "`nodes`, `tasks` and `cores` start at 1",
            ),
            (self.gpus.and(self.gpus_per_node).is_some(), "give only one of `gpus` and `gpus_per_node`"),
            (self.mem.is_some() && self.mem_per_task.is_some(), "give only one of `mem` and `mem_per_task`"),
            (self.spread && self.same_rack, "give only one of `spread` and `same_rack`"),
        ];
        if let Some((_, why)) = mistakes.into_iter().find(|(is_made, _)| *is_made) {
            return Err(Problem::invalid(why));
        }
        let size = |key, text: &Option<String>| {
            optional(key, text.as_ref(), parse_size).map(Option::unwrap_or_default)
        };
        Ok(Flags {
            nodes: self.nodes,
            tasks: self.tasks,
            cores: self.cores.unwrap_or(0),
            gpus: self.gpus.unwrap_or(0),
            task_memory: size("mem_per_task", &self.mem_per_task)?,
            node_gpus: self.gpus_per_node.unwrap_or(0),
            memory: size("mem", &self.mem)?,
            ssd: size("ssd", &self.ssd)?,
            exclusive: self.exclusive,
            same_rack: self.same_rack,
            requires: optional("requires", self.requires.as_ref(), str::parse)?.unwrap_or_default(),
        })
    }
}

fn environment(variables: BTreeMap<String, Option<String>>) -> Result<Environment> {
    let mut environment = Environment::default();
    for (name, value) in variables.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            let why = format!("`environment`: {name:?} needs a name without `=`, and no zero byte anywhere");
            return Err(Problem::invalid(why));
        }
        environment.push(name.as_bytes(), value.as_bytes());
    }
    Ok(environment)
}
