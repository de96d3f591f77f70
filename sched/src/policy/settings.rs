//! The cluster-wide scheduling settings, which `berth queue config` shows and changes. The ledger stores
//! them. The servers' config file gives only a new cluster's first values.

use std::fmt;
use std::time::Duration;

use serde::de::{DeserializeSeed, Deserializer};
use serde::{Deserialize, Serialize, Serializer, de};

use crate::job::Spec;
use crate::matcher;
use crate::text::spelling;
use crate::text::units::{Scalar, format_duration, parse_duration};
use crate::version::{NewIn, Since, Version};

const MAX_DEPTH: usize = 100_000;
const DEFAULT_REPLACE_WAIT: Duration = Duration::from_secs(30 * 60);

/// The backfill policy: when a later job may start ahead of a job that is waiting for resources.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum QueuePolicy {
    /// First come, first served: no job passes a job that is waiting for resources.
    Fcfs,
    /// A later job may start if the first waiting job can still start as early, on any resources.
    #[default]
    Easy,
    /// The first `queue.reservation_depth` waiting jobs get a backfill reservation: a start time and
    /// resources that later jobs must keep off.
    Hybrid,
    /// Every waiting job within `queue.depth` gets a backfill reservation.
    Conservative,
    /// As `Easy`, but jobs that are likely to be short go first, until the others have waited long enough.
    Adaptive,
}

/// A [`QueuePolicy`] as it is stored. A variant needs a field to carry its format version, and JSON would
/// show that.
#[derive(Serialize, Deserialize)]
enum StoredPolicy {
    Fcfs,
    Easy,
    Hybrid,
    Conservative,
    Adaptive(#[serde(with = "NewIn::<2>")] ()),
}

impl StoredPolicy {
    fn write<S: Serializer>(policy: &QueuePolicy, to: S) -> Result<S::Ok, S::Error> {
        let stored = match policy {
            QueuePolicy::Fcfs => Self::Fcfs,
            QueuePolicy::Easy => Self::Easy,
            QueuePolicy::Hybrid => Self::Hybrid,
            QueuePolicy::Conservative => Self::Conservative,
            QueuePolicy::Adaptive => Self::Adaptive(()),
        };
        stored.serialize(to)
    }

    fn read<'de, D: Deserializer<'de>>(from: D) -> Result<QueuePolicy, D::Error> {
        Ok(match Self::deserialize(from)? {
            Self::Fcfs => QueuePolicy::Fcfs,
            Self::Easy => QueuePolicy::Easy,
            Self::Hybrid => QueuePolicy::Hybrid,
            Self::Conservative => QueuePolicy::Conservative,
            Self::Adaptive(()) => QueuePolicy::Adaptive,
        })
    }
}

impl QueuePolicy {
    pub const ALL: [Self; 5] = [Self::Fcfs, Self::Easy, Self::Hybrid, Self::Conservative, Self::Adaptive];
}

impl fmt::Display for QueuePolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl std::str::FromStr for QueuePolicy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let names = Self::ALL.map(|policy| policy.to_string());
        let known = names.iter().position(|name| name.eq_ignore_ascii_case(text.trim()));
        let unknown = || spelling::unknown_word("policy", text, &names.each_ref().map(String::as_str));
        known.map(|known| Self::ALL[known]).ok_or_else(unknown)
    }
}

/// The current value of each setting. [`Self::entries`] gives their keys.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    #[serde(serialize_with = "StoredPolicy::write", deserialize_with = "StoredPolicy::read")]
    pub(crate) policy: QueuePolicy,
    /// How many pending jobs one pass takes in strict order.
    pub(crate) depth: usize,
    /// How many waiting jobs get a backfill reservation under `hybrid`.
    pub(crate) reservation_depth: usize,
    /// The longest fair-share delay. Zero turns fair share off.
    pub(crate) fair_share: Duration,
    /// The time in which the weight of past use halves, for fair share.
    pub(crate) half_life: Duration,
    /// Whether batch jobs may evict other jobs.
    pub(crate) preempt: bool,
    /// The time from a victim's SIGTERM to its SIGKILL.
    pub preempt_grace: Duration,
    /// How long after the grace period a preemptor still waits for a victim to leave.
    pub(crate) preempt_wait: Duration,
    /// Which of the free resources the matcher prefers.
    pub(crate) matching: matcher::MatchPolicy,
    /// `matching` as the admin wrote it, for display.
    matching_name: String,
    /// `None` stands for the default. Read it through [`Self::replace_wait`].
    #[serde(with = "Since::<2>")]
    replace_wait: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            policy: QueuePolicy::default(),
            depth: 1000,
            reservation_depth: 64,
            fair_share: Duration::from_secs(86_400),
            half_life: Duration::from_secs(7 * 86_400),
            preempt: false,
            preempt_grace: Duration::from_secs(10),
            preempt_wait: Duration::from_secs(60),
            matching: matcher::MatchPolicy::default(),
            matching_name: "lonode".into(),
            replace_wait: None,
        }
    }
}

impl Settings {
    /// Each setting's key, as a config file spells it, with its current value.
    pub fn entries(&self) -> [(&'static str, String); 10] {
        [
            ("queue.policy", self.policy.to_string()),
            ("queue.depth", self.depth.to_string()),
            ("queue.reservation_depth", self.reservation_depth.to_string()),
            ("queue.fair_share", format_duration(self.fair_share)),
            ("queue.half_life", format_duration(self.half_life)),
            ("queue.preempt", self.preempt.to_string()),
            ("queue.preempt_grace", format_duration(self.preempt_grace)),
            ("queue.preempt_wait", format_duration(self.preempt_wait)),
            ("queue.replace_wait", format_duration(self.replace_wait())),
            ("match.policy", self.matching_name.clone()),
        ]
    }

    /// Returns these settings with `changes` applied, or a message about the first invalid change.
    pub fn with(mut self, changes: &[(String, String)]) -> Result<Self, String> {
        for (key, value) in changes {
            self.set(key.trim(), value.trim())?;
        }
        Ok(self)
    }

    /// Parses and sets one setting. A key without a dot gets the prefix `queue.`.
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let key = if key.contains('.') { key.to_owned() } else { format!("queue.{key}") };
        let depth = || {
            let depth = value.parse().ok().filter(|depth| (1..=MAX_DEPTH).contains(depth));
            depth.ok_or_else(|| format!("`{key}` must be between 1 and {MAX_DEPTH}"))
        };
        let nonzero_duration = || match parse_duration(value)? {
            Duration::ZERO => Err(format!("`{key}` must be more than zero")),
            time => Ok(time),
        };
        match &*key {
            "queue.policy" => self.policy = value.parse()?,
            "queue.depth" => self.depth = depth()?,
            "queue.reservation_depth" => self.reservation_depth = depth()?,
            "queue.fair_share" => self.fair_share = parse_duration(value)?,
            "queue.half_life" => self.half_life = nonzero_duration()?,
            "queue.preempt" => self.preempt = flag(value)?,
            "queue.preempt_grace" => self.preempt_grace = parse_duration(value)?,
            "queue.preempt_wait" => self.preempt_wait = nonzero_duration()?,
            "queue.replace_wait" => {
                self.replace_wait = Some(nonzero_duration()?).filter(|&wait| wait != DEFAULT_REPLACE_WAIT);
            }
            "match.policy" => {
                self.matching = value.parse()?;
                self.matching_name = value.to_owned();
            }
            _ => return Err(spelling::unknown_word("key", &key, &self.entries().map(|(key, _)| key))),
        }
        Ok(())
    }

    /// How long a job that has lost a node keeps its other nodes while it waits for a replacement.
    pub(crate) fn replace_wait(&self) -> Duration {
        self.replace_wait.unwrap_or(DEFAULT_REPLACE_WAIT)
    }

    /// Refuses settings that a cluster of this format version could not store.
    pub(crate) fn check_version(&self, version: Version) -> Result<(), String> {
        if self.policy == QueuePolicy::Adaptive && version < Version(2) {
            return Err("the policy `adaptive` needs format version 2; run `berth cluster upgrade`".into());
        }
        if self.replace_wait.is_some() && version < Version(2) {
            return Err("`queue.replace_wait` needs format version 2; run `berth cluster upgrade`".into());
        }
        Ok(())
    }

    /// How long a preemptor waits for a batch job to leave, from when that job is told to stop.
    pub(crate) fn preempt_timeout(&self) -> Duration {
        self.preempt_grace.saturating_add(self.preempt_wait)
    }

    /// How long a preemptor waits for `job` to leave, from when it is told to stop. A job of pods has its own
    /// grace period.
    pub(crate) fn preempt_timeout_for(&self, job: &Spec) -> Duration {
        job.gang().map_or(self.preempt_grace, |gang| gang.grace).saturating_add(self.preempt_wait)
    }

    /// For `#[serde(deserialize_with)]`: reads a config file's `[queue]` table as a list of changes to the
    /// defaults.
    pub fn queue_table<'de, D: Deserializer<'de>>(table: D) -> Result<Vec<(String, String)>, D::Error> {
        table.deserialize_map(Checked("queue".into()))
    }

    /// For `#[serde(deserialize_with)]`: reads a config file's `[match]` table as a list of changes to the
    /// defaults.
    pub fn match_table<'de, D: Deserializer<'de>>(table: D) -> Result<Vec<(String, String)>, D::Error> {
        table.deserialize_map(Checked("match".into()))
    }
}

/// Parses a boolean that is written as `true`, `yes`, `on`, `false`, `no` or `off`, in any case.
pub(super) fn flag(text: &str) -> Result<bool, String> {
    match &*text.to_ascii_lowercase() {
        "true" | "yes" | "on" => Ok(true),
        "false" | "no" | "off" => Ok(false),
        _ => Err(format!("`{text}` is neither true nor false")),
    }
}

/// Deserializes the config table, or the single setting, that has this name. It checks each value as it reads
/// it, so that an error points to the value's line in the file.
struct Checked(String);

impl<'de> de::Visitor<'de> for Checked {
    type Value = Vec<(String, String)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a table")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut table: A) -> Result<Self::Value, A::Error> {
        let mut changes = Vec::new();
        while let Some(key) = table.next_key::<String>()? {
            changes.push(table.next_value_seed(Self(format!("{}.{key}", self.0)))?);
        }
        Ok(changes)
    }
}

impl<'de> DeserializeSeed<'de> for Checked {
    type Value = (String, String);

    fn deserialize<D: Deserializer<'de>>(self, value: D) -> Result<Self::Value, D::Error> {
        let Scalar(value) = Scalar::deserialize(value)?;
        Settings::default().set(&self.0, value.trim()).map_err(de::Error::custom)?;
        Ok((self.0, value))
    }
}
