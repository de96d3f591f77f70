//! Stores equal specs and environments only once. They are most of a job's size, and many jobs have the same
//! ones.
//!
//! Use this module as `#[serde(with = "dedup")]` on a list of [`HasSpec`] items, to write each spec and
//! environment once for the whole list. `Specs` does the same for specs in memory.

use std::borrow::Cow;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Environment, Spec};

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

/// The most recently used specs, oldest first. Jobs that were submitted separately use it to point to one
/// copy of an equal spec. It saves memory, and has no effect on any value.
#[derive(Debug, Default)]
pub(crate) struct Specs(Vec<Arc<Spec>>);

impl Specs {
    /// Returns a spec equal to `spec`. It reuses a recent equal spec, or else a recent equal request.
    pub(crate) fn intern(&mut self, spec: &Arc<Spec>) -> Arc<Spec> {
        let shared = match self.0.iter().rposition(|known| known == spec) {
            Some(position) => self.0.remove(position),
            None => match self.0.iter().rfind(|known| known.request == spec.request) {
                Some(similar) => Arc::new(Spec { request: similar.request.clone(), ..Spec::clone(spec) }),
                None => spec.clone(),
            },
        };
        if self.0.len() == RECENT {
            self.0.remove(0);
        }
        self.0.push(shared.clone());
        shared
    }
}
