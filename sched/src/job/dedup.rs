//! Stores equal specs and environments only once. They are most of a job's size, and many jobs have the same
//! ones.
//!
//! Use this module as `#[serde(with = "dedup")]` on a list of [`HasSpec`] items, to write each spec and
//! environment once for the whole list. `Specs` does the same for specs in memory.

use std::borrow::Cow;
use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Weak};

use rustc_hash::FxBuildHasher;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Environment, Spec};
use crate::request::{Flags, Request};

/// How many recent values are searched for an equal one. Most jobs are like one of the last few, and
/// comparing is cheaper than hashing.
const RECENT: usize = 64;

/// A list item that may contain a job's spec and environment, such as a log entry or an order for an agent.
pub trait HasSpec: Clone {
    /// Whether this item contains a spec. An item without one is serialized without being cloned.
    fn has_spec(&self) -> bool;

    /// The item's spec and environment, or `None` if it has neither.
    fn spec_and_environment(&mut self) -> Option<(&mut Arc<Spec>, &mut Arc<Environment>)>;
}

/// The serialized form of a list: a table of specs, a table of environments, and the items. Each item has a
/// blank spec and environment, and is followed by the positions of its real ones in the two tables.
type Packed<'a, T> = (Vec<Arc<Spec>>, Vec<Arc<Environment>>, Vec<(Cow<'a, T>, u32, u32)>);

/// Writes `items` with their specs and environments moved into tables.
pub fn serialize<T: HasSpec + Serialize, S: Serializer>(items: &[T], to: S) -> Result<S::Ok, S::Error> {
    let blank_spec = Arc::<Spec>::default();
    let blank_environment = Arc::<Environment>::default();
    let mut specs = Vec::new();
    let mut environments = Vec::new();
    let mut rows = Vec::new();
    for item in items {
        let mut item = Cow::Borrowed(item);
        let mut spec_position = 0;
        let mut environment_position = 0;
        if item.has_spec()
            && let Some((spec, environment)) = item.to_mut().spec_and_environment()
        {
            let spec = std::mem::replace(spec, blank_spec.clone());
            let environment = std::mem::replace(environment, blank_environment.clone());
            spec_position = find_or_push(&mut specs, spec);
            environment_position = find_or_push(&mut environments, environment);
        }
        rows.push((item, spec_position, environment_position));
    }
    let packed: Packed<'_, T> = (specs, environments, rows);
    packed.serialize(to)
}

/// Returns the position of `value` in `table`, appending it unless one of the last [`RECENT`] entries is
/// equal.
fn find_or_push<T: Eq>(table: &mut Vec<Arc<T>>, value: Arc<T>) -> u32 {
    let mut recent = (0..table.len()).rev().take(RECENT);
    if let Some(position) = recent.find(|&position| table[position] == value) {
        return position as u32;
    }
    table.push(value);
    (table.len() - 1) as u32
}

/// Reads a list that [`serialize`] wrote, and gives each item its spec and environment back.
pub fn deserialize<'de, T: HasSpec + Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    let (specs, environments, rows) = Packed::<T>::deserialize(from)?;
    let unpack = |(item, spec_position, environment_position): (Cow<'_, T>, u32, u32)| {
        let mut item = item.into_owned();
        if let Some((spec, environment)) = item.spec_and_environment() {
            *spec = specs.get(spec_position as usize)?.clone();
            *environment = environments.get(environment_position as usize)?.clone();
        }
        Some(item)
    };
    rows.into_iter().map(unpack).collect::<Option<_>>().ok_or_else(|| Error::custom("a job lacks its spec"))
}

/// The specs that are in use, with their requests and flags. Jobs that were submitted separately use it to point
/// to one copy of each. It saves memory, and has no effect on any value.
#[derive(Debug, Default)]
pub(crate) struct Specs {
    specs: Copies<Spec>,
    requests: Copies<Request>,
    flags: Copies<Flags>,
}

impl Specs {
    /// Returns a spec equal to `spec`. It reuses an equal spec, or else an equal request and equal flags.
    pub(crate) fn intern(&mut self, spec: &Arc<Spec>) -> Arc<Spec> {
        self.specs.find_or_keep(spec, || {
            let request = self.requests.find_or_keep(&spec.request, || spec.request.clone());
            let flags = spec.flags.as_ref().map(|flags| self.flags.find_or_keep(flags, || flags.clone()));
            let has_same_flags = flags.as_ref().map(Arc::as_ptr) == spec.flags.as_ref().map(Arc::as_ptr);
            if Arc::ptr_eq(&request, &spec.request) && has_same_flags {
                return spec.clone();
            }
            Arc::new(Spec { request, flags, ..Spec::clone(spec) })
        })
    }
}

/// One copy of each of some values, by hash. It keeps none of them alive. Values with equal hashes replace each
/// other, so a user who chooses such values only loses the sharing.
#[derive(Debug)]
struct Copies<T>(HashMap<u64, Weak<T>>);

impl<T> Default for Copies<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T: Eq + Hash> Copies<T> {
    /// The known copy of `value`. If there is none, `copy` makes it.
    fn find_or_keep(&mut self, value: &T, copy: impl FnOnce() -> Arc<T>) -> Arc<T> {
        let hash = FxBuildHasher.hash_one(value);
        if let Some(known) = self.0.get(&hash).and_then(Weak::upgrade)
            && *known == *value
        {
            return known;
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, known| known.strong_count() > 0);
            // With room for as many again, the next such scan is paid for by the values that come before it.
            self.0.reserve(self.0.len());
        }
        let copy = copy();
        self.0.insert(hash, Arc::downgrade(&copy));
        copy
    }
}
