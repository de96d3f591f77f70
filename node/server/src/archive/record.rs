//! An accounting record as JSON, which is how it is stored, copied between servers and put in a backup.

use std::sync::LazyLock;

use berth_net::api::view::{AdminAction, Job, JobEvent, Number, Use};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

/// The JSON of a job in which nothing is set.
static BLANK_JOB: LazyLock<String> =
    LazyLock::new(|| serde_json::to_string(&Job::default()).unwrap_or_default());
/// The members of [`BLANK_JOB`] in order, each as `"key":value` and the comma or brace that follows it.
static BLANK_MEMBERS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let mut rest = BLANK_JOB.trim_start_matches('{');
    std::iter::from_fn(|| take_member(&mut rest)).collect()
});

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

/// Takes the first member from the compact JSON of an object's members, with the comma or brace that follows it.
/// Its key must have no colon.
fn take_member<'a>(members: &mut &'a str) -> Option<&'a str> {
    let value_start = members.find(':')? + 1;
    let mut values =
        serde_json::Deserializer::from_str(&members[value_start..]).into_iter::<de::IgnoredAny>();
    values.next()?.ok()?;
    let (member, rest) = members.split_at_checked(value_start + values.byte_offset() + 1)?;
    *members = rest;
    Some(member)
}

/// Writes only the keys that differ from those of a blank job, which saves about half the bytes. It compares
/// text, because building a tree of the values costs more than all the rest of a short job's life on a server.
fn write_job<S: Serializer>(job: &Job, to: S) -> Result<S::Ok, S::Error> {
    let mut whole = Vec::with_capacity(2 * BLANK_JOB.len());
    serde_json::to_writer(&mut whole, job).map_err(ser::Error::custom)?;
    let mut members = str::from_utf8(&whole).map_err(ser::Error::custom)?.trim_start_matches('{');
    let mut json = String::with_capacity(whole.len());
    json.push('{');
    for blank in BLANK_MEMBERS.iter() {
        match members.strip_prefix(blank) {
            Some(rest) => members = rest,
            None => json
                .push_str(take_member(&mut members).ok_or_else(|| ser::Error::custom("a key is missing"))?),
        }
    }
    if json.ends_with([',', '}']) {
        json.pop();
    }
    json.push('}');
    serde_json::from_str::<&RawValue>(&json).map_err(ser::Error::custom)?.serialize(to)
}

/// Takes each missing key from a blank job, including the keys that a later release has added.
fn read_job<'de, D: Deserializer<'de>>(from: D) -> Result<Job, D::Error> {
    let mut keys: Map<String, Value> = serde_json::from_str(&BLANK_JOB).map_err(de::Error::custom)?;
    keys.extend(Map::deserialize(from)?);
    Job::deserialize(Value::Object(keys)).map_err(de::Error::custom)
}
