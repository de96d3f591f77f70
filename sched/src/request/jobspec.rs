//! Flux's canonical jobspec (RFC 14), in YAML or JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, IgnoredAny, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::constraint::Expression;
use super::count::Step;
use super::{Count, Group, Part, PartId, Request, What};
use crate::job::{Task, TaskCount};
use crate::text::units::{self, Scalar};
use crate::text::{self, ParseError};

#[derive(Clone, Debug, Default)]
pub struct Jobspec {
    pub request: Request,
    pub tasks: Vec<Task>,
    pub limit: Option<Duration>,
    pub name: Option<String>,
    pub cwd: Option<String>,
    /// `None` unsets a variable.
    pub environment: BTreeMap<String, Option<String>>,
}

impl Jobspec {
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let text = text::decode(bytes)?;
        // JSON is YAML too, but has a faster parser.
        let document: Document = match text.trim_start().starts_with('{').then(|| serde_json::from_str(&text))
        {
            Some(Ok(document)) => document,
            Some(Err(error)) if !error.is_syntax() => return Err(error.into()),
            _ => serde_saphyr::from_str(&text).map_err(yaml_error)?,
        };
        Ok(document.into_jobspec()?)
    }
}

fn yaml_error(error: serde_saphyr::Error) -> ParseError {
    let at = error.location().map(|at| (at.line() as usize, at.column() as usize));
    let text = error.without_snippet().to_string();
    let message = text.rsplit_once(" at line ").map_or(&*text, |(message, _)| message);
    ParseError { at, message: message.to_owned() }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(deserialize_with = "units::whole")]
    version: u64,
    resources: Vec<Resource>,
    tasks: Vec<TaskEntry>,
    // Required, but may be empty.
    #[serde(deserialize_with = "Option::deserialize")]
    attributes: Option<Attributes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Resource {
    #[serde(rename = "type")]
    kind: String,
    #[serde(deserialize_with = "count")]
    count: Count,
    unit: Option<String>,
    exclusive: Option<bool>,
    label: Option<String>,
    id: Option<Scalar>,
    #[serde(default)]
    with: Vec<Resource>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TaskEntry {
    command: Vec<String>,
    slot: String,
    count: TaskCounts,
    #[serde(rename = "distribution")]
    _distribution: Option<IgnoredAny>,
    #[serde(rename = "attributes")]
    _attributes: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct TaskCounts {
    per_slot: Option<Whole>,
    per_resource: Option<PerResource>,
    total: Option<Whole>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Whole(#[serde(deserialize_with = "units::whole")] u32);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PerResource {
    #[serde(rename = "type")]
    kind: String,
    count: Whole,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Attributes {
    system: Option<System>,
    #[serde(rename = "user")]
    _user: Option<IgnoredAny>,
}

/// The RFC asks readers to tolerate keys here that they do not know.
#[derive(Default, Deserialize)]
#[serde(default)]
struct System {
    #[serde(deserialize_with = "limit")]
    duration: Option<Duration>,
    cwd: Option<String>,
    environment: Option<BTreeMap<String, Option<String>>>,
    constraints: Option<Expression>,
    job: Option<JobAttributes>,
}

#[derive(Deserialize)]
struct JobAttributes {
    name: Option<String>,
}

impl Document {
    fn into_jobspec(self) -> Result<Jobspec, String> {
        if !(1..=9999).contains(&self.version) {
            return Err(format!("`version` is {}; write `version: 1`", self.version));
        }
        if self.resources.is_empty() || self.tasks.is_empty() {
            return Err("`resources` and `tasks` each need at least one entry".into());
        }
        let system = self.attributes.and_then(|attributes| attributes.system).unwrap_or_default();
        let constraint = system.constraints.map(Expression::flatten).transpose()?.unwrap_or_default();
        let mut reader = Reader { request: Request { parts: Vec::new(), constraint }, slots: Vec::new() };
        self.resources.into_iter().try_for_each(|resource| reader.resource(None, resource))?;
        Ok(Jobspec {
            tasks: self.tasks.into_iter().map(|task| reader.task(task)).collect::<Result<_, _>>()?,
            request: reader.request,
            limit: system.duration,
            name: system.job.and_then(|job| job.name),
            cwd: system.cwd,
            environment: system.environment.unwrap_or_default(),
        })
    }
}

struct Reader {
    request: Request,
    /// Each slot's label, with the range of parts that it spans.
    slots: Vec<(String, std::ops::Range<usize>)>,
}

impl Reader {
    fn resource(&mut self, parent: Option<PartId>, resource: Resource) -> Result<(), String> {
        let Resource { kind, count, unit, exclusive, label, id, with } = resource;
        if id.is_some() {
            return Err(format!("`id` on `{kind}` is not supported; choose nodes with `constraints`"));
        }
        let slot = match label {
            _ if kind != "slot" => None,
            None => return Err("a slot needs a `label`, for tasks to refer to".into()),
            Some(label) if with.is_empty() => {
                return Err(format!("slot `{label}` needs resources under `with`"));
            }
            label => label,
        };
        let what = if slot.is_some() { What::Group(Group::Slot) } else { What::Resource(kind) };
        let part = self.request.push(Part { unit, exclusive, ..Part::new(parent, what, count) })?;
        with.into_iter().try_for_each(|child| self.resource(Some(part), child))?;
        self.slots.extend(slot.map(|label| (label, part.into()..self.request.parts.len())));
        Ok(())
    }

    /// A task whose slot does not exist still matches, as in Fluxion; only running it is refused.
    fn task(&mut self, task: TaskEntry) -> Result<Task, String> {
        let (kind, count) = match task.count {
            TaskCounts { per_slot: Some(count), per_resource: None, total: None } => {
                (None, TaskCount::PerSeat(count.0))
            }
            TaskCounts { per_slot: None, per_resource: None, total: Some(count) } => {
                (None, TaskCount::Total(count.0))
            }
            TaskCounts { per_slot: None, per_resource: Some(per), total: None } => {
                (Some(per.kind), TaskCount::PerSeat(per.count.0))
            }
            _ => {
                return Err(
                    "a task's `count` needs exactly one of `per_slot`, `per_resource` and `total`".into()
                );
            }
        };
        let seat = kind.as_ref().map_or_else(|| task.slot.clone(), |kind| format!("{}/{kind}", task.slot));
        let wanted = kind.map(What::Resource);
        for (_, span) in self.slots.iter().filter(|(label, _)| *label == task.slot) {
            let mut parts = self.request.parts[span.clone()].iter_mut();
            if let Some(part) = parts.find(|part| wanted.as_ref().is_none_or(|what| *what == part.what)) {
                part.seat = Some(seat.clone());
            }
        }
        Ok(Task { command: task.command, seat, count })
    }
}

fn limit<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    let Scalar(text) = Scalar::deserialize(deserializer)?;
    let seconds = text.trim().parse().map_err(|_| format!("`duration` is a number of seconds, not `{text}`"));
    let limit = seconds.and_then(units::seconds_to_duration).map_err(de::Error::custom)?;
    Ok((!limit.is_zero()).then_some(limit))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Range {
    min: Whole,
    max: Option<Whole>,
    operator: Option<String>,
    operand: Option<Whole>,
}

impl Range {
    fn count(self) -> Result<Count, String> {
        let step = match (self.operator.as_deref(), self.operand) {
            (None, None) => Step::Add(1),
            (Some("+"), Some(operand)) => Step::Add(operand.0.into()),
            (Some("*"), Some(operand)) => Step::Multiply(operand.0.into()),
            (Some("^"), Some(operand)) => Step::Power(operand.0),
            (Some(other), Some(_)) => {
                return Err(format!("`operator` must be `+`, `*` or `^`, not `{other}`"));
            }
            _ => return Err("`operator` and `operand` go together; give both or neither".into()),
        };
        Count { min: self.min.0.into(), max: self.max.map_or(u64::MAX, |max| max.0.into()), step }.check()
    }
}

fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Count, D::Error> {
    deserializer.deserialize_any(CountVisitor)
}

struct CountVisitor;

impl<'de> Visitor<'de> for CountVisitor {
    type Value = Count;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a positive whole number, or a range with `min` and `max`")
    }

    fn visit_u64<E: de::Error>(self, count: u64) -> Result<Count, E> {
        Count::exactly(count).check().map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, count: i64) -> Result<Count, E> {
        self.visit_str(&count.to_string())
    }

    fn visit_f64<E: de::Error>(self, count: f64) -> Result<Count, E> {
        self.visit_str(&count.to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Count, E> {
        let count = text.trim().parse().map_err(|_| E::invalid_value(de::Unexpected::Other(text), &self))?;
        self.visit_u64(count)
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Count, A::Error> {
        Range::deserialize(MapAccessDeserializer::new(map))?.count().map_err(de::Error::custom)
    }
}
