//! All the slices of a cluster, with an index that finds those which one node can reach.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Host, Operator, Selector, Slice};

/// A label and one of its values. The label `None` stands for the node's name.
type IndexKey = (Option<String>, String);

#[derive(Clone, Debug, Default)]
pub(crate) struct Slices {
    by_key: BTreeMap<String, Arc<Slice>>,
    /// The keys of the slices that a node with this label or name may reach.
    by_label: BTreeMap<IndexKey, BTreeSet<String>>,
    /// The labels that `by_label` has ever had.
    labels: BTreeSet<String>,
    /// The keys of the slices that any node may reach.
    unindexed: BTreeSet<String>,
}

/// Labels or names of which a node must have one to reach a slice. `None` if there is no such list.
fn index_keys(slice: &Slice) -> Option<Vec<IndexKey>> {
    let first_list = |selector: &Selector| {
        selector.0.iter().find_map(|requirement| match &requirement.operator {
            Operator::In(values) => Some((requirement.key.clone(), values.clone())),
            _ => None,
        })
    };
    let mut keys = Vec::new();
    for (labels, names) in &slice.nodes.as_ref()?.0 {
        let by_name = first_list(names).map(|(_, values)| (None, values));
        let (label, values) =
            by_name.or_else(|| first_list(labels).map(|(label, values)| (Some(label), values)))?;
        keys.extend(values.into_iter().map(|value| (label.clone(), value)));
    }
    Some(keys)
}

impl Slices {
    pub(crate) fn iter(&self) -> impl Iterator<Item = (&String, &Arc<Slice>)> {
        self.by_key.iter()
    }

    /// Stores a slice, or removes it if `slice` is `None`.
    pub(crate) fn set(&mut self, key: &str, slice: Option<Arc<Slice>>) {
        self.unindexed.remove(key);
        let old = self.by_key.remove(key);
        for index_key in old.and_then(|old| index_keys(&old)).unwrap_or_default() {
            let Some(keys) = self.by_label.get_mut(&index_key) else { continue };
            keys.remove(key);
            if keys.is_empty() {
                self.by_label.remove(&index_key);
            }
        }
        let Some(slice) = slice else { return };
        match index_keys(&slice) {
            None => _ = self.unindexed.insert(key.to_owned()),
            Some(index_keys) => {
                for index_key in index_keys {
                    self.labels.extend(index_key.0.clone());
                    self.by_label.entry(index_key).or_default().insert(key.to_owned());
                }
            }
        }
        self.by_key.insert(key.to_owned(), slice);
    }

    /// The slices that a node can reach, in the order of their keys.
    pub(crate) fn reached_by(&self, name: &str, host: &Host) -> Vec<&Slice> {
        let labels = self
            .labels
            .iter()
            .filter_map(|label| Some((Some(label.clone()), host.labels.get(label)?.clone())));
        let indexed =
            labels.chain([(None, name.to_owned())]).filter_map(|index_key| self.by_label.get(&index_key));
        let keys = BTreeSet::from_iter(indexed.flatten().chain(&self.unindexed));
        let slices = keys.into_iter().filter_map(|key| self.by_key.get(key)).map(Arc::as_ref);
        slices
            .filter(|slice| slice.nodes.as_ref().is_none_or(|nodes| nodes.matches(|| name.to_owned(), host)))
            .collect()
    }
}
