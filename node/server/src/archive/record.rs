//! An accounting record as JSON, which is how it is stored, copied between servers and put in a backup.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use berth_net::api::view::{AdminAction, Job, JobEvent, Number, Use};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// The keys of a JSON object, each with the text of its value.
type RawKeys<'a> = BTreeMap<&'a str, &'a RawValue>;

/// The JSON of a job in which nothing is set, and its keys.
static BLANK_JOB: LazyLock<String> =
    LazyLock::new(|| serde_json::to_string(&Job::default()).unwrap_or_default());
static BLANK_KEYS: LazyLock<RawKeys<'static>> =
    LazyLock::new(|| serde_json::from_str(&BLANK_JOB).unwrap_or_default());

/// One accounting record. Later releases must read this JSON, so keys may be added, but never changed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Attempt(Box<Attempt>),
    AdminAction(AdminAction),
    /// One user's use of one queue before this time, when there were no records yet.
    EarlierUse {
        before: Number,
        total: Use,
    },
}

/// A job as it was when one of its attempts ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attempt {
    #[serde(serialize_with = "write_job", deserialize_with = "read_job")]
    pub job: Job,
    pub events: Vec<JobEvent>,
    /// False if the job was requeued.
    pub is_last: bool,
}

/// Writes only the keys that differ from those of a blank job, which saves about half the bytes. The values
/// stay text, because building a tree of them costs more than all the rest of a short job's life on a server.
fn write_job<S: Serializer>(job: &Job, to: S) -> Result<S::Ok, S::Error> {
    let json = serde_json::to_string(job).map_err(ser::Error::custom)?;
    let keys: RawKeys<'_> = serde_json::from_str(&json).map_err(ser::Error::custom)?;
    let is_set =
        |(key, value): &(&str, &RawValue)| BLANK_KEYS.get(key).is_none_or(|blank| blank.get() != value.get());
    to.collect_map(keys.into_iter().filter(is_set))
}

/// Takes each missing key from a blank job, including the keys that a later release has added.
fn read_job<'de, D: Deserializer<'de>>(from: D) -> Result<Job, D::Error> {
    let mut keys: Map<String, Value> = serde_json::from_str(&BLANK_JOB).map_err(de::Error::custom)?;
    keys.extend(Map::deserialize(from)?);
    Job::deserialize(Value::Object(keys)).map_err(de::Error::custom)
}
