//! Flux's R, version 1 (RFC 20): cores and GPUs by rank.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::text::{hostlist, idset};
use crate::time::{Interval, Timestamp};

pub(super) struct Execution {
    /// Ranks with the same children share an entry.
    entries: Vec<Value>,
    nodelist: String,
    properties: BTreeMap<String, String>,
}

impl Execution {
    /// `None` if no node has a core or GPU among the entries.
    pub(super) fn of(graph: &Graph, entries: &[ResourceUnits]) -> Option<Self> {
        let mut hosts = BTreeMap::<(i64, VertexId), BTreeMap<&str, BTreeSet<u64>>>::new();
        for entry in entries {
            let vertex = &graph[entry.vertex];
            let kind = graph.kind_name(graph[entry.vertex].kind);
            if let Some(host) = graph.link(entry.vertex).host.filter(|_| ["core", "gpu"].contains(&kind)) {
                let ids = vertex
                    .members(entry.units.max(1))
                    .filter_map(|member| u64::try_from(vertex.id).ok()?.checked_add(member.into()));
                hosts.entry((graph[host].rank, host)).or_default().entry(kind).or_default().extend(ids);
            }
        }
        let mut alike = BTreeMap::<_, Vec<i64>>::new();
        let mut properties = BTreeMap::<String, Vec<i64>>::new();
        for (&(rank, host), children) in &hosts {
            let children: BTreeMap<_, _> =
                children.iter().map(|(kind, ids)| (*kind, idset::compress(ids.iter().copied()))).collect();
            alike.entry(children).or_default().push(rank);
            for (name, value) in &graph[host].properties {
                properties
                    .entry(if value.is_empty() { name.clone() } else { format!("{name}={value}") })
                    .or_default()
                    .push(rank);
            }
        }
        let mut alike: Vec<_> = alike.into_iter().collect();
        alike.sort_by_key(|(_, ranks)| ranks[0]);
        (!hosts.is_empty()).then(|| Self {
            entries: alike
                .into_iter()
                .map(|(children, of)| json!({ "rank": ranks(of), "children": children }))
                .collect(),
            nodelist: hostlist::compress(
                &hosts.keys().map(|&(_, host)| graph[host].name()).collect::<Vec<_>>(),
            ),
            properties: properties.into_iter().map(|(name, of)| (name, ranks(of))).collect(),
        })
    }

    pub(super) fn into_rlite(self) -> Value {
        self.entries.into()
    }

    /// An allocation has a term. `slots` is zero if it is not known.
    pub(super) fn into_document(
        mut self,
        interval: Option<Interval>,
        slots: u32,
        scheduling: Option<Value>,
    ) -> Value {
        if interval.is_some() {
            // The RFC keeps these within the instance that has them.
            self.properties.retain(|name, _| !name.starts_with('+'));
        }
        // The RFC writes "no limit" as zero.
        let seconds = |time: Option<Timestamp>| {
            time.filter(|&time| time < Timestamp::SOME_DAY).map_or(0, |time| time.0 / 1000)
        };
        let mut execution = json!({
            "R_lite": self.entries,
            "nodelist": [self.nodelist],
            "starttime": seconds(interval.and_then(|interval| interval.start)),
            "expiration": seconds(interval.map(|interval| interval.end)),
        });
        if slots > 0 {
            execution["nslots"] = json!(slots);
        }
        if !self.properties.is_empty() {
            execution["properties"] = json!(self.properties);
        }
        let mut document = json!({ "version": 1, "execution": execution });
        if let Some(scheduling) = scheduling {
            document["scheduling"] = scheduling;
        }
        document
    }
}

/// Sorted ranks as an idset. Nodes without one are all written as -1.
fn ranks(mut sorted: Vec<i64>) -> String {
    sorted.dedup();
    match idset::compress(sorted.into_iter().filter_map(|rank| rank.try_into().ok())) {
        none if none.is_empty() => "-1".into(),
        some => some,
    }
}
