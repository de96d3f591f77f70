//! What a node's agent finds on its machine, beside what the inventory says of it.

use serde::{Deserialize, Serialize};

use super::{Graph, Inventory, VertexId};
use crate::text::units::{GIB, MIB, format_size};

/// Firmware and the kernel keep part of what is installed, and inventories quote the whole.
const MEMORY_PERCENT: u64 = 94;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hardware {
    pub sockets: u64,
    pub cores: u64,
    pub threads: u64,
    /// In bytes.
    pub memory: u64,
    pub gpus: u64,
}

impl Hardware {
    /// How it falls short of a node of the inventory, which may count threads as cores.
    pub fn shortfall(&self, graph: &Graph, node: VertexId) -> Option<String> {
        let listed = |name| graph.kind(name).map_or(0, |kind| graph.totals(node)[kind.index()]);
        let counts = [("socket", self.sockets), ("core", self.threads), ("gpu", self.gpus)];
        let short = counts.into_iter().filter(|&(kind, found)| found < listed(kind));
        let mut lacks: Vec<_> =
            short.map(|(kind, found)| format!("{found} of {} {kind}s", listed(kind))).collect();
        let step = graph.kind("memory").and_then(|kind| graph.step_bytes(kind));
        let memory = listed("memory").saturating_mul(step.unwrap_or(0));
        if self.memory < memory / 100 * MEMORY_PERCENT {
            lacks.push(format!(
                "{} of {} of memory",
                format_size(self.memory / MIB * MIB),
                format_size(memory)
            ));
        }
        (!lacks.is_empty()).then(|| format!("it has less than the inventory says: {}", lacks.join(", ")))
    }

    /// What a node that the inventory lacks keeps from jobs: 3% or 1 GiB, but no more than a quarter.
    fn system_memory(&self) -> u64 {
        (self.memory / 100 * 3).max(GIB).min(self.memory / 4)
    }

    /// An inventory that adds it to a machine, as one node.
    pub fn as_node(&self, graph: &Graph, rack: Option<&str>, name: &str) -> Result<Inventory, String> {
        let quoted = |text: &str| toml::Value::from(text);
        let place = rack
            .map_or("[[nodes]]".into(), |rack| format!("[[rack]]\nname = {}\n[[rack.nodes]]", quoted(rack)));
        let cluster = quoted(&graph[VertexId::ROOT].name());
        let name = quoted(name);
        let Self { cores, gpus, .. } = self;
        let memory = (self.memory - self.system_memory()) / MIB;
        let text = format!(
            "name = {cluster}\n{place}\nnames = {name}\ncores = {cores}\ngpus = {gpus}\nmemory = '{memory}M'"
        );
        let inventory = Inventory::parse(text.as_bytes()).map_err(|error| error.message)?;
        // Another node may join between now and this one's entry in the log.
        Ok(Graph::new(inventory)?.as_addition(|_| true))
    }
}
