//! Specs and environments are the bulk of a job, and jobs mostly have them in common.
//!
//! As a `#[serde(with)]` module, this writes each only once for a whole list.

use std::borrow::Cow;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Environment, Spec};

/// How far back to look for an equal. Most jobs are like one of the last few, and comparing is cheaper than hashing.
const RECENT: usize = 64;

/// Something that may carry a job.
pub trait HasSpec: Clone {
    fn has_spec(&self) -> bool;

    fn spec_and_environment(&mut self) -> Option<(&mut Arc<Spec>, &mut Arc<Environment>)>;
}

/// Each item has blanks in place of its bulk, and the positions of that in the two tables.
type Packed<'a, T> = (Vec<Arc<Spec>>, Vec<Arc<Environment>>, Vec<(Cow<'a, T>, u32, u32)>);

pub fn serialize<T: HasSpec + Serialize, S: Serializer>(items: &[T], to: S) -> Result<S::Ok, S::Error> {
    let (mut packed, blank): (Packed<'_, T>, (Arc<Spec>, Arc<Environment>)) = Default::default();
    for item in items {
        let mut row = (Cow::Borrowed(item), 0, 0);
        if let Some((spec, environment)) =
            item.has_spec().then(|| row.0.to_mut().spec_and_environment()).flatten()
        {
            row.1 = enter(&mut packed.0, std::mem::replace(spec, blank.0.clone()));
            row.2 = enter(&mut packed.1, std::mem::replace(environment, blank.1.clone()));
        }
        packed.2.push(row);
    }
    packed.serialize(to)
}

fn enter<T: Eq>(table: &mut Vec<Arc<T>>, value: Arc<T>) -> u32 {
    let known = (0..table.len()).rev().take(RECENT).find(|&position| table[position] == value);
    table.extend(known.is_none().then_some(value));
    known.unwrap_or(table.len() - 1) as u32
}

pub fn deserialize<'de, T: HasSpec + Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    let (specs, environments, rows) = Packed::<T>::deserialize(from)?;
    let unpack = |(item, spec, environment): (Cow<'_, T>, u32, u32)| {
        let mut item = item.into_owned();
        if let Some(bulk) = item.spec_and_environment() {
            *bulk.0 = specs.get(spec as usize)?.clone();
            *bulk.1 = environments.get(environment as usize)?.clone();
        }
        Some(item)
    };
    rows.into_iter().map(unpack).collect::<Option<_>>().ok_or_else(|| Error::custom("a job lacks its spec"))
}

/// Lets jobs that were submitted apart share what they have in common. It changes only where things are in memory.
#[derive(Debug, Default)]
pub(crate) struct Specs(Vec<Arc<Spec>>);

impl Specs {
    pub(crate) fn intern(&mut self, spec: &Arc<Spec>) -> Arc<Spec> {
        let shared = match self.0.iter().rposition(|known| known == spec) {
            Some(position) => self.0.remove(position),
            None => match self.0.iter().rfind(|known| known.request == spec.request) {
                Some(like) => Arc::new(Spec { request: like.request.clone(), ..Spec::clone(spec) }),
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
