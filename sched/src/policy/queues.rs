//! Named queues: who may submit to each, where its jobs run, and how much they may use. A queue is like a
//! Slurm partition.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::rules::RuleText;
use super::settings::flag;
use super::stored_queue::StoredQueue;
use super::{Access, Accounts, Limits, QosTable, RulesEdit, Scope, Weights};
use crate::graph::{Amounts, Graph, VertexId};
use crate::job::{Gid, Spec, Uid};
use crate::request::{Constraint, Request};
use crate::version::{Since, Version};

const MAX_QUEUES: usize = 4096;
/// In a queue's list of accounts, this stands for every account.
pub(super) const ANY_ACCOUNT: &str = "*";
/// The rules that format version 2 added.
const NEW_IN_VERSION_2: [&str; 6] =
    ["max-urgency", "max-submitted-per-user", "groups", "accounts", "qos", "billing"];

/// All the queues. Their names form a tree: `lab.ml` lies in `lab`, and the rules of `lab` bind its jobs too.
/// The accounts and the QOS are here as well, since every check of a job needs all three.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queues {
    pub configs: BTreeMap<String, QueueConfig>,
    /// The queue for jobs that name none.
    pub default: String,
    #[serde(with = "Since::<2>")]
    pub accounts: Arc<Accounts>,
    #[serde(with = "Since::<2>")]
    pub qos: QosTable,
    /// For each user, the user's Unix groups among those that some rule names. The leader looks them up at each
    /// submission, because the ledger must not depend on one server's user database.
    #[serde(with = "Since::<2>")]
    pub(crate) memberships: Arc<BTreeMap<Uid, BTreeSet<Gid>>>,
}

/// The rules of one queue, as `berth queue set` gives them. A `None` or an empty amount sets no rule.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredQueue", into = "StoredQueue")]
pub struct QueueConfig {
    /// A stopped queue starts no jobs.
    pub stopped: bool,
    /// A disabled queue accepts no new jobs.
    pub disabled: bool,
    /// The constraint that the nodes of the queue's jobs must meet, with the text that it was parsed from.
    pub requires: Option<(String, Constraint)>,
    pub access: Access,
    /// The accounts whose jobs the queue takes, with those inside them. `None` takes any job.
    pub accounts: Option<BTreeSet<String>>,
    /// The QOS whose jobs the queue takes. `None` takes any job.
    pub qos: Option<BTreeSet<String>>,
    pub limits: Limits,
    /// What the queue's jobs are billed. If it is empty, the weights are those of the enclosing queue.
    pub billing: Weights,
    /// The time limit of a job that gives none.
    pub default_time: Option<Duration>,
    /// The urgency of a job that gives none.
    pub default_urgency: Option<u8>,
    /// The queue's fair share, relative to the weights of its sibling queues. `None` counts as 1.
    pub weight: Option<u32>,
    /// The queue's jobs go first, and may preempt, as long as they fit within these amounts together.
    pub guaranteed: Amounts,
    /// The highest urgency that a user may ask for.
    pub max_urgency: Option<u8>,
}

impl RulesEdit {
    /// The oldest format version that knows every key of this edit to a queue.
    pub fn version(&self) -> Version {
        let (Self::Create(changes) | Self::Set(changes)) = self else { return Version::FIRST };
        if changes.iter().any(|(key, _)| NEW_IN_VERSION_2.contains(&&**key)) {
            Version(2)
        } else {
            Version::FIRST
        }
    }
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            configs: [("default".into(), QueueConfig::default())].into(),
            default: "default".into(),
            accounts: Arc::default(),
            qos: QosTable::default(),
            memberships: Arc::default(),
        }
    }
}

/// A queue's own name, and then the names of the queues that enclose it: `a.b.c`, `a.b`, `a`.
pub(crate) fn ancestors(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |name| parent(name))
}

/// Whether `queue` is `outer`, or lies inside it.
pub fn is_within(queue: &str, outer: &str) -> bool {
    ancestors(queue).any(|name| name == outer)
}

/// The name of the queue that directly encloses this queue. `None` for a top-level queue.
pub fn parent(name: &str) -> Option<&str> {
    // Every check of a limit comes here, and for such short names this is several times as fast as
    // `rsplit_once`.
    Some(&name[..name.bytes().rposition(|byte| byte == b'.')?])
}

impl Queues {
    /// A queue's rules. The error is a message for the user, which suggests a similar name if there is one.
    pub(crate) fn get(&self, name: &str) -> Result<&QueueConfig, String> {
        self.configs.get(name).ok_or_else(|| Scope::Queue.unknown(name, self.configs.keys()))
    }

    /// The queue `name` and every queue that encloses it, innermost first. The rules of all of them bind its
    /// jobs.
    pub(crate) fn over<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, &'a QueueConfig)> {
        ancestors(name).filter_map(|name| Some((name, self.configs.get(name)?)))
    }

    pub(super) fn name_or_default<'a>(&'a self, queue: &'a str) -> &'a str {
        if queue.is_empty() { &self.default } else { queue }
    }

    /// A job's request, with the node constraints of its queues added.
    pub(crate) fn request(&self, spec: &Spec) -> Arc<Request> {
        let mut request = spec.request.clone();
        for (_, constraint) in self.over(&spec.queue).filter_map(|(_, config)| config.requires.as_ref()) {
            Arc::make_mut(&mut request).constrain(constraint);
        }
        request
    }

    /// Refuses the name of a queue that does not exist.
    pub fn check_exists(&self, name: &str) -> Result<(), String> {
        self.get(name).map(drop)
    }

    /// The node constraints of a queue and of the queues that enclose it. An empty name means the default queue.
    pub fn constraint(&self, name: &str) -> Constraint {
        let name = if name.is_empty() { &self.default } else { name };
        let mut all = Constraint::default();
        for (_, constraint) in self.over(name).filter_map(|(_, config)| config.requires.as_ref()) {
            all.and(constraint);
        }
        all
    }

    /// The nodes that a queue's jobs may use. `None` if neither it nor an enclosing queue restricts them.
    pub fn nodes(&self, graph: &Graph, name: &str) -> Option<Vec<VertexId>> {
        let all = Request { constraint: self.constraint(name), ..Request::default() };
        if all == Request::default() { None } else { Some(all.nodes(graph)) }
    }

    /// Creates, changes or removes a queue. An error can leave `self` partly changed, so the caller edits a
    /// copy.
    pub(crate) fn edit(
        &mut self,
        graph: &Graph,
        version: Version,
        name: &str,
        edit: &RulesEdit,
    ) -> Result<(), String> {
        let (mut config, changes) = match edit {
            RulesEdit::Create(changes) => {
                Scope::Queue.check_new(
                    name,
                    self.configs.contains_key(name),
                    (self.configs.len(), MAX_QUEUES),
                )?;
                if let Some(parent) = parent(name) {
                    self.get(parent)?;
                }
                (QueueConfig::default(), changes)
            }
            RulesEdit::Set(changes) => (self.get(name)?.clone(), changes),
            RulesEdit::Remove => return self.remove(name),
        };
        for (key, value) in changes {
            match &**key {
                "default" => name.clone_into(&mut self.default),
                _ => config
                    .set((graph, self, version), key, value.trim())
                    .map_err(|why| format!("--{key}: {why}"))?,
            }
        }
        self.configs.insert(name.to_owned(), config);
        for name in ancestors(name) {
            self.check_guarantees(graph, name)?;
        }
        Ok(())
    }

    fn children<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a String, &'a QueueConfig)> {
        self.configs.iter().filter(move |(child, _)| parent(child) == Some(name))
    }

    /// Checks that a queue's guarantees can be kept. Its own must fit within its maximum. Those of the queues
    /// directly inside it must together fit within both its guarantee and its maximum.
    fn check_guarantees(&self, graph: &Graph, name: &str) -> Result<(), String> {
        let config = self.get(name)?;
        let none = Amounts::default();
        let mut of_children = Amounts::default();
        if let Some((kind, max)) = config.limits.max.amounts.exceeded_by(&none, &config.guaranteed) {
            return Err(format!(
                "queue `{name}` is guaranteed more than its maximum, {}",
                graph.describe(kind, max)
            ));
        }
        for (_, child) in self.children(name) {
            of_children.add(&child.guaranteed);
        }
        match config.guaranteed.exceeded_by(&none, &of_children).or(config
            .limits
            .max
            .amounts
            .exceeded_by(&none, &of_children))
        {
            Some((kind, max)) => Err(format!(
                "the queues in `{name}` are guaranteed more than its own {}",
                graph.describe(kind, max)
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
        self.configs.remove(name);
        Ok(())
    }
}

impl QueueConfig {
    /// Parses and sets one rule. A key that is newer than the cluster's format `version` is unknown.
    fn set(
        &mut self,
        (graph, queues, version): (&Graph, &Queues, Version),
        key: &str,
        value: &str,
    ) -> Result<(), String> {
        if version < Version(2) && NEW_IN_VERSION_2.contains(&key) {
            return Err("there is no such rule".into());
        }
        let text = RuleText::new(value);
        match key {
            "stopped" => self.stopped = flag(value)?,
            "disabled" => self.disabled = flag(value)?,
            "requires" => {
                let read = |text: &str| text.parse().map(|constraint| (text.to_owned(), constraint));
                self.requires = text.0.map(read).transpose()?;
            }
            "users" => self.access.users = text.ids(Uid)?,
            "groups" => self.access.groups = text.ids(Gid)?,
            "accounts" => {
                let resolve = |name: &str| {
                    if name == ANY_ACCOUNT { Ok(name.to_owned()) } else { queues.accounts.resolve(name) }
                };
                self.accounts = text.names(resolve)?;
            }
            "qos" => self.qos = text.names(|name| queues.qos.resolve(name))?,
            "billing" => self.billing = Weights::parse(graph, text.0.unwrap_or_default())?,
            "default-time" => self.default_time = text.duration()?,
            "default-urgency" => self.default_urgency = text.urgency()?,
            "max-urgency" => self.max_urgency = text.urgency()?,
            "weight" => self.weight = text.weight()?,
            "guaranteed" => self.guaranteed = text.amounts(graph)?,
            _ => self.limits.set(graph, key, text)?,
        }
        Ok(())
    }
}
