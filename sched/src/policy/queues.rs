//! Named queues: who may submit to each, where its jobs run, and how much they may hold.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::settings::flag;
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{Spec, Uid};
use crate::request::{Constraint, Request};
use crate::text::spelling;
use crate::text::units::{format_duration, parse_duration};
use crate::version::{Since, Version};

const MAX_QUEUES: usize = 4096;
const MAX_NAME: usize = 255;

/// A tree by name: `lab.ml` lies in `lab`, whose rules bind its jobs too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queues {
    pub rules: BTreeMap<String, QueueConfig>,
    /// For jobs that name none.
    pub default: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueConfig {
    /// A stopped queue starts no job, and a disabled one accepts none.
    pub stopped: bool,
    pub disabled: bool,
    /// With the text that it was read from.
    pub requires: Option<(String, Constraint)>,
    /// `None` lets everyone submit.
    pub users: Option<BTreeSet<Uid>>,
    pub default_time: Option<Duration>,
    pub default_urgency: Option<u8>,
    pub max_time: Option<Duration>,
    pub max_per_job: Amounts,
    /// Its part of its parent's fair share, against its siblings' weights. `None` counts as 1.
    pub weight: Option<u32>,
    pub guaranteed: Amounts,
    /// For all its running jobs together, and for each user's.
    pub max: Limit,
    pub max_per_user: Limit,
    /// The most that a user may ask for.
    #[serde(with = "Since::<2>")]
    pub max_urgency: Option<u8>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub jobs: Option<u64>,
    pub amounts: Amounts,
}

/// Keys and values are those of `berth queue set`. The value `none` clears a rule.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum QueueEdit {
    Create(Vec<(String, String)>),
    Set(Vec<(String, String)>),
    Remove,
}

impl QueueEdit {
    /// The first format version that knows all its keys.
    pub fn version(&self) -> Version {
        let (Self::Create(changes) | Self::Set(changes)) = self else { return Version::FIRST };
        if changes.iter().any(|(key, _)| key == "max-urgency") { Version(2) } else { Version::FIRST }
    }
}

impl Default for Queues {
    fn default() -> Self {
        Self { rules: [("default".into(), QueueConfig::default())].into(), default: "default".into() }
    }
}

/// A queue's name, then its ancestors'.
pub(crate) fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| parent(name))
}

pub(crate) fn parent(name: &str) -> Option<&str> {
    Some(name.rsplit_once('.')?.0)
}

impl Queues {
    pub(crate) fn get(&self, name: &str) -> Result<&QueueConfig, String> {
        self.rules.get(name).ok_or_else(|| {
            let guess = spelling::meant(name, &Vec::from_iter(self.rules.keys().map(String::as_str)));
            let advice = guess
                .map_or("`berth queue list` lists them".into(), |name| format!("did you mean `{name}`?"));
            format!("there is no queue `{name}`; {advice}")
        })
    }

    /// Every queue whose rules bind the jobs of this one, from the innermost.
    pub(crate) fn over<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, &'a QueueConfig)> {
        ancestors(name).filter_map(|name| Some((name, self.rules.get(name)?)))
    }

    fn name_or_default<'a>(&'a self, queue: &'a str) -> &'a str {
        if queue.is_empty() { &self.default } else { queue }
    }

    fn max_urgency(&self, queue: &str) -> Option<u8> {
        self.over(self.name_or_default(queue)).filter_map(|(_, rules)| rules.max_urgency).min()
    }

    pub fn default_urgency(&self, queue: &str) -> u8 {
        let named = self.over(self.name_or_default(queue)).find_map(|(_, rules)| rules.default_urgency);
        named.unwrap_or(Spec::URGENCY).min(self.max_urgency(queue).unwrap_or(u8::MAX))
    }

    /// The most that a user may ask for in a queue.
    pub fn highest_urgency(&self, queue: &str) -> u8 {
        self.max_urgency(queue).unwrap_or_else(|| self.default_urgency(queue).max(Spec::URGENCY))
    }

    pub fn describe_highest_urgency(&self, queue: &str) -> String {
        let highest = self.highest_urgency(queue);
        let queue = self.name_or_default(queue);
        format!("an urgency above {highest} needs the admin's certificate in queue `{queue}`")
    }

    /// Gives a job the queue and the time limit that it did not name.
    pub(crate) fn fill_in(&self, spec: &mut Spec) -> Result<(), String> {
        if spec.queue.is_empty() {
            spec.queue.clone_from(&self.default);
        }
        self.get(&spec.queue)?;
        let over = || self.over(&spec.queue).map(|(_, rules)| rules);
        let usual = over().find_map(|rules| rules.default_time);
        spec.limit = spec.limit.or_else(|| over().filter_map(|rules| rules.max_time).chain(usual).min());
        Ok(())
    }

    /// What a job asks for, kept to its queue's nodes.
    pub(crate) fn request(&self, spec: &Spec) -> Arc<Request> {
        let mut request = spec.request.clone();
        for (_, constraint) in self.over(&spec.queue).filter_map(|(_, rules)| rules.requires.as_ref()) {
            Arc::make_mut(&mut request).constrain(constraint);
        }
        request
    }

    /// The nodes that a queue is kept to, if it is.
    pub fn nodes(&self, graph: &Graph, name: &str) -> Option<Vec<VertexId>> {
        let mut all = Request::default();
        for (_, constraint) in self.over(name).filter_map(|(_, rules)| rules.requires.as_ref()) {
            all.constrain(constraint);
        }
        (all != Request::default()).then(|| all.nodes(graph))
    }

    /// Whether a job may enter its queue.
    pub(crate) fn accept(&self, graph: &Graph, user: Uid, spec: &Spec) -> Result<(), String> {
        self.get(&spec.queue)?;
        for (name, rules) in self.over(&spec.queue) {
            if rules.disabled {
                return Err(format!("queue `{name}` is disabled, and accepts no jobs"));
            }
            if rules.users.as_ref().is_some_and(|users| !users.contains(&user)) {
                return Err(format!("user {} may not submit to queue `{name}`; ask an admin", user.0));
            }
            for limit in [&rules.max_per_job, &rules.max_per_user.amounts, &rules.max.amounts] {
                if let Some((kind, most)) = limit.passed_by(&Amounts::default(), &spec.size) {
                    let need = graph.describe(kind, spec.size.get(kind));
                    let most = graph.quantity(kind, most);
                    return Err(format!(
                        "the job needs {need}, but queue `{name}` allows {most}; ask for less"
                    ));
                }
            }
        }
        self.check_time(spec)
    }

    pub(crate) fn check_time(&self, spec: &Spec) -> Result<(), String> {
        let limits = self.over(&spec.queue).filter_map(|(name, rules)| Some((rules.max_time?, name)));
        match limits.min().filter(|(most, _)| spec.limit.is_none_or(|limit| limit > *most)) {
            Some((most, name)) => {
                Err(format!("queue `{name}` allows a time limit of {}; ask for less", format_duration(most)))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn edit(
        &mut self,
        graph: &Graph,
        version: Version,
        name: &str,
        edit: &QueueEdit,
    ) -> Result<(), String> {
        let (mut rules, changes) = match edit {
            QueueEdit::Create(changes) => self.check_new(name).map(|()| (QueueConfig::default(), changes))?,
            QueueEdit::Set(changes) => (self.get(name)?.clone(), changes),
            QueueEdit::Remove => return self.remove(name),
        };
        for (key, value) in changes {
            match &**key {
                "default" => name.clone_into(&mut self.default),
                _ => rules.set(graph, version, key, value.trim()).map_err(|why| format!("--{key}: {why}"))?,
            }
        }
        self.rules.insert(name.to_owned(), rules);
        ancestors(name).try_for_each(|name| self.check_shares(graph, name))
    }

    fn check_new(&self, name: &str) -> Result<(), String> {
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric())
                && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
        };
        if name.len() > MAX_NAME || !name.split('.').all(is_word) {
            return Err(
                "a queue's name has letters, digits, `-` and `_`, and a `.` after its parent's".into()
            );
        }
        if self.rules.contains_key(name) {
            return Err(format!("queue `{name}` exists; change it with `berth queue set`"));
        }
        if self.rules.len() >= MAX_QUEUES {
            return Err(format!("a cluster may have {MAX_QUEUES} queues"));
        }
        parent(name).map_or(Ok(()), |parent| self.get(parent).map(drop))
    }

    fn children<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a String, &'a QueueConfig)> {
        self.rules.iter().filter(move |(child, _)| parent(child) == Some(name))
    }

    /// A guarantee that a maximum, or the parent's guarantee, contradicts could never be kept.
    fn check_shares(&self, graph: &Graph, name: &str) -> Result<(), String> {
        let rules = self.get(name)?;
        let none = Amounts::default();
        let mut promised = Amounts::default();
        if let Some((kind, most)) = rules.max.amounts.passed_by(&none, &rules.guaranteed) {
            return Err(format!(
                "queue `{name}` is guaranteed more than its maximum, {}",
                graph.describe(kind, most)
            ));
        }
        for (_, child) in self.children(name) {
            promised.add(&child.guaranteed);
        }
        match rules.guaranteed.passed_by(&none, &promised).or(rules.max.amounts.passed_by(&none, &promised)) {
            Some((kind, most)) => Err(format!(
                "the queues in `{name}` are guaranteed more than its own {}",
                graph.describe(kind, most)
            )),
            None => Ok(()),
        }
    }

    fn remove(&mut self, name: &str) -> Result<(), String> {
        self.get(name)?;
        if name == self.default {
            return Err(format!("`{name}` is the default queue; first give another --default"));
        }
        if let Some((child, _)) = self.children(name).next() {
            return Err(format!("queue `{child}` lies in `{name}`; remove that first"));
        }
        self.rules.remove(name);
        Ok(())
    }
}

impl QueueConfig {
    /// One user's, or everyone's.
    pub(crate) fn cap(&self, user: Option<Uid>) -> &Limit {
        if user.is_some() { &self.max_per_user } else { &self.max }
    }

    fn set(&mut self, graph: &Graph, version: Version, key: &str, value: &str) -> Result<(), String> {
        let given = Some(value).filter(|value| !value.eq_ignore_ascii_case("none"));
        let amounts = || Amounts::parse(graph, given.unwrap_or_default());
        let time = || given.map(parse_duration).transpose().map(|time| time.filter(|time| !time.is_zero()));
        let number = |text: &str, range: std::ops::RangeInclusive<u32>| {
            let number = text.trim().parse().ok().filter(|number| range.contains(number));
            number
                .ok_or_else(|| format!("`{text}` is not a number from {} to {}", range.start(), range.end()))
        };
        let within = |range| given.map(|text| number(text, range)).transpose();
        match key {
            "stopped" => self.stopped = flag(value)?,
            "disabled" => self.disabled = flag(value)?,
            "requires" => {
                let read = |text: &str| text.parse().map(|constraint| (text.to_owned(), constraint));
                self.requires = given.map(read).transpose()?;
            }
            "users" => {
                let read =
                    |list: &str| list.split(',').map(|uid| number(uid, 0..=u32::MAX).map(Uid)).collect();
                self.users = given.map(read).transpose()?;
            }
            "default-time" => self.default_time = time()?,
            "default-urgency" => {
                self.default_urgency = within(0..=Spec::MAX_URGENCY.into())?.map(|n| n as u8)
            }
            "max-urgency" if version >= Version(2) => {
                self.max_urgency = within(0..=Spec::MAX_URGENCY.into())?.map(|n| n as u8)
            }
            "max-time" => self.max_time = time()?,
            "max-per-job" => self.max_per_job = amounts()?,
            "weight" => self.weight = within(1..=1_000_000)?,
            "guaranteed" => self.guaranteed = amounts()?,
            "max" => self.max.amounts = amounts()?,
            "max-jobs" => self.max.jobs = within(0..=u32::MAX)?.map(u64::from),
            "max-per-user" => self.max_per_user.amounts = amounts()?,
            "max-jobs-per-user" => self.max_per_user.jobs = within(0..=u32::MAX)?.map(u64::from),
            _ => return Err("there is no such rule".into()),
        }
        Ok(())
    }
}
