//! A map from job ids to values, for tables that may have millions of jobs.

use std::collections::BTreeSet;
use std::ops::{Bound, RangeBounds};

use rustc_hash::FxHashMap;

use super::JobId;

/// How many consecutive ids share a page.
const PAGE_IDS: u64 = 8;

type Page<T> = [Option<T>; PAGE_IDS as usize];

/// Values by job id, in order of id. Ids are given out in order, so neighbours share a page. That takes half the
/// memory of a `BTreeMap`, whose nodes stay half empty when keys ascend, and a lookup takes constant time.
#[derive(Debug)]
pub(crate) struct JobMap<T> {
    /// The pages that have any value, by number.
    pages: FxHashMap<u64, Box<Page<T>>>,
    /// The keys of `pages`, in order.
    page_numbers: BTreeSet<u64>,
    len: usize,
}

impl<T> Default for JobMap<T> {
    fn default() -> Self {
        Self { pages: FxHashMap::default(), page_numbers: BTreeSet::new(), len: 0 }
    }
}

fn page_number(id: JobId) -> u64 {
    id.0 / PAGE_IDS
}

fn offset(id: JobId) -> usize {
    (id.0 % PAGE_IDS) as usize
}

impl<T> JobMap<T> {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn get(&self, id: &JobId) -> Option<&T> {
        self.pages.get(&page_number(*id))?[offset(*id)].as_ref()
    }

    pub(crate) fn get_mut(&mut self, id: &JobId) -> Option<&mut T> {
        self.pages.get_mut(&page_number(*id))?[offset(*id)].as_mut()
    }

    pub(crate) fn contains_key(&self, id: &JobId) -> bool {
        self.get(id).is_some()
    }

    pub(crate) fn insert(&mut self, id: JobId, value: T) {
        let page = self.pages.entry(page_number(id)).or_insert_with(|| {
            self.page_numbers.insert(page_number(id));
            Box::default()
        });
        if page[offset(id)].replace(value).is_none() {
            self.len += 1;
        }
    }

    pub(crate) fn remove(&mut self, id: &JobId) -> Option<T> {
        let number = page_number(*id);
        let page = self.pages.get_mut(&number)?;
        let value = page[offset(*id)].take()?;
        self.len -= 1;
        if page.iter().all(Option::is_none) {
            self.pages.remove(&number);
            self.page_numbers.remove(&number);
        }
        Some(value)
    }

    /// The values of the ids in a range, in order of id.
    pub(crate) fn range(&self, ids: impl RangeBounds<JobId>) -> impl Iterator<Item = &T> {
        let page_of = |bound: Bound<&JobId>| match bound {
            Bound::Included(&id) | Bound::Excluded(&id) => Some(page_number(id)),
            Bound::Unbounded => None,
        };
        let first_page = page_of(ids.start_bound()).unwrap_or(0);
        let last_page = page_of(ids.end_bound()).unwrap_or(u64::MAX);
        let numbers = self.page_numbers.range(first_page..).take_while(move |&&number| number <= last_page);
        let places = numbers.flat_map(|number| {
            let ids = (0..PAGE_IDS).map(move |offset| JobId(number * PAGE_IDS + offset));
            ids.zip(self.pages[number].iter())
        });
        places.filter(move |(id, _)| ids.contains(id)).filter_map(|(_, value)| value.as_ref())
    }

    pub(crate) fn values(&self) -> impl Iterator<Item = &T> {
        self.range(..)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn any_id() -> impl Strategy<Value = JobId> {
        prop_oneof![0..40u64, u64::MAX - 9..=u64::MAX].prop_map(JobId)
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn it_agrees_with_an_ordered_map(
            edits in prop::collection::vec((any_id(), prop::option::of(any::<u8>())), 0..100),
            bounds in (any_id(), any_id()),
        ) {
            let mut map = JobMap::default();
            let mut plain = BTreeMap::new();
            for (id, value) in edits {
                match value {
                    Some(value) => {
                        map.insert(id, value);
                        plain.insert(id, value);
                    }
                    None => prop_assert_eq!(map.remove(&id), plain.remove(&id)),
                }
                prop_assert_eq!((map.get(&id), map.len()), (plain.get(&id), plain.len()));
            }
            let ids = (Bound::Excluded(bounds.0), Bound::Included(bounds.1));
            let in_range = plain.iter().filter(|(id, _)| ids.contains(*id)).map(|(_, value)| value);
            prop_assert!(map.range(ids).eq(in_range));
            prop_assert!(map.values().eq(plain.values()));
            prop_assert!(map.pages.len() <= map.len());
        }
    }
}
