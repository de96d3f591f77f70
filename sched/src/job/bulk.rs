//! Specs and environments are the bulk of a job, and jobs mostly have them in common.
//!
//! As a `#[serde(with)]` module, this writes each only once for a whole list.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::hash::Hash;
use std::sync::Arc;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Environment, Spec};
use crate::request::Request;

/// How many distinct specs are remembered. Past that, all are forgotten.
pub(crate) const RECENT: usize = 4096;

/// Something that may carry a job.
pub trait Bulky: Clone {
    fn is_bulky(&self) -> bool;

    fn bulk(&mut self) -> Option<(&mut Arc<Spec>, &mut Arc<Environment>)>;
}

/// Each item has blanks in place of its bulk, and the positions of that in the two tables.
type Packed<'a, T> = (Vec<Arc<Spec>>, Vec<Arc<Environment>>, Vec<(Cow<'a, T>, u32, u32)>);

pub fn serialize<T: Bulky + Serialize, S: Serializer>(items: &[T], to: S) -> Result<S::Ok, S::Error> {
    let (mut packed, blank): (Packed<'_, T>, (Arc<Spec>, Arc<Environment>)) = Default::default();
    let (mut specs, mut environments) = (HashMap::new(), BTreeMap::new());
    for item in items {
        let mut row = (Cow::Borrowed(item), 0, 0);
        if let Some((spec, environment)) = item.is_bulky().then(|| row.0.to_mut().bulk()).flatten() {
            let spec = specs.entry(std::mem::replace(spec, blank.0.clone()));
            let environment = environments.entry(std::mem::replace(environment, blank.1.clone()));
            row.1 = *spec.or_insert_with_key(|spec| append(&mut packed.0, spec));
            row.2 = *environment.or_insert_with_key(|environment| append(&mut packed.1, environment));
        }
        packed.2.push(row);
    }
    packed.serialize(to)
}

fn append<T>(table: &mut Vec<Arc<T>>, value: &Arc<T>) -> u32 {
    table.push(value.clone());
    table.len() as u32 - 1
}

pub fn deserialize<'de, T: Bulky + Deserialize<'de>, D: Deserializer<'de>>(
    from: D,
) -> Result<Vec<T>, D::Error> {
    let (specs, environments, rows) = Packed::<T>::deserialize(from)?;
    let unpack = |(item, spec, environment): (Cow<'_, T>, u32, u32)| {
        let mut item = item.into_owned();
        if let Some(bulk) = item.bulk() {
            *bulk.0 = specs.get(spec as usize)?.clone();
            *bulk.1 = environments.get(environment as usize)?.clone();
        }
        Some(item)
    };
    rows.into_iter().map(unpack).collect::<Option<_>>().ok_or_else(|| Error::custom("a job lacks its spec"))
}

/// Lets jobs that were submitted apart share what they have in common. It changes only where things are in memory.
#[derive(Debug, Default)]
pub(crate) struct Specs {
    specs: HashSet<Arc<Spec>>,
    requests: HashSet<Arc<Request>>,
}

impl Specs {
    pub(crate) fn share(&mut self, spec: &Arc<Spec>) -> Arc<Spec> {
        share(&mut self.specs, spec, || {
            let request = share(&mut self.requests, &spec.request, || spec.request.clone());
            Arc::new(Spec { request, ..Spec::clone(spec) })
        })
    }
}

fn share<T: Hash + Eq>(known: &mut HashSet<Arc<T>>, value: &T, make: impl FnOnce() -> Arc<T>) -> Arc<T> {
    known.get(value).cloned().unwrap_or_else(|| {
        if known.len() == RECENT {
            known.clear();
        }
        let made = make();
        known.insert(made.clone());
        made
    })
}
