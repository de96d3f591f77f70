//! Writes Flux's R, version 1 (RFC 20), which lists the cores and GPUs of each rank.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::graph::{Graph, ResourceUnits, VertexId};
use crate::text::{hostlist, idset};
use crate::time::{Interval, Timestamp};

/// The contents of the `execution` key of an R document.
pub(super) struct Execution {
    /// The entries of `R_lite`. Ranks that have the same core and GPU ids share an entry.
    entries: Vec<Value>,
    nodelist: String,
    /// The ranks that have each property, as an idset.
    properties: BTreeMap<String, String>,
}

impl Execution {
    /// Collects the cores and GPUs among `entries` by host. Returns `None` if no host has any.
    pub(super) fn of(graph: &Graph, entries: &[ResourceUnits]) -> Option<Self> {
        let mut hosts = BTreeMap::<(i64, VertexId), BTreeMap<&str, BTreeSet<u64>>>::new();
        for entry in entries {
            let vertex = &graph[entry.vertex];
            let kind = graph.type_name(vertex.kind);
            if let Some(host) = graph.link(entry.vertex).host
                && matches!(kind, "core" | "gpu")
            {
                let ids = vertex
                    .offsets(entry.units.max(1))
                    .filter_map(|leaf| u64::try_from(vertex.id).ok()?.checked_add(leaf.into()));
                hosts.entry((graph[host].rank, host)).or_default().entry(kind).or_default().extend(ids);
            }
        }
        if hosts.is_empty() {
            return None;
        }
        let mut ranks_by_children = BTreeMap::<_, Vec<i64>>::new();
        let mut properties = BTreeMap::<String, Vec<i64>>::new();
        for (&(rank, host), children) in &hosts {
            let children: BTreeMap<_, _> =
                children.iter().map(|(kind, ids)| (*kind, idset::compress(ids.iter().copied()))).collect();
            ranks_by_children.entry(children).or_default().push(rank);
            for (name, value) in &graph[host].properties {
                let property = if value.is_empty() { name.clone() } else { format!("{name}={value}") };
                properties.entry(property).or_default().push(rank);
            }
        }
        let mut ranks_by_children: Vec<_> = ranks_by_children.into_iter().collect();
        ranks_by_children.sort_by_key(|(_, ranks)| ranks[0]);
        let entry = |(children, ranks)| json!({ "rank": rank_idset(ranks), "children": children });
        let names: Vec<_> = hosts.keys().map(|&(_, host)| graph[host].name()).collect();
        Some(Self {
            entries: ranks_by_children.into_iter().map(entry).collect(),
            nodelist: hostlist::compress(&names),
            properties: properties.into_iter().map(|(name, ranks)| (name, rank_idset(ranks))).collect(),
        })
    }

    pub(super) fn into_rlite(self) -> Value {
        self.entries.into()
    }

    /// Makes the whole R document. `interval` is given only for an allocation or a reservation. `slots` is
    /// zero if it is unknown, and `scheduling` is the JGF to include, if any.
    pub(super) fn into_document(
        mut self,
        interval: Option<Interval>,
        slots: u32,
        scheduling: Option<Value>,
    ) -> Value {
        if interval.is_some() {
            // RFC 20 says that properties starting with `+` are local to an instance, and are not passed to
            // its jobs.
            self.properties.retain(|name, _| !name.starts_with('+'));
        }
        // RFC 20 writes a time that is unset or unlimited as zero.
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

/// Writes sorted ranks as an idset. Nodes that have no rank are left out, and if none has a rank the result
/// is `-1`.
fn rank_idset(sorted: Vec<i64>) -> String {
    let idset = idset::compress(sorted.into_iter().filter_map(|rank| rank.try_into().ok()));
    if idset.is_empty() { "-1".into() } else { idset }
}
