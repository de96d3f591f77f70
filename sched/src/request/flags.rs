//! The command line's way to ask for resources.

use serde::{Deserialize, Serialize};

use super::{Bundle, Constraint, Count, Part, PartId, PartKind, Request, Task, TaskCount};
use crate::graph::Graph;

const SEAT: &str = "task";

/// `-N`, `-n`, `-c` and the rest. Sizes are in bytes, and zero means none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags {
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// Per task; at least one is taken.
    pub cores: u32,
    pub gpus: u32,
    pub task_memory: u64,
    /// Per node.
    pub node_gpus: u32,
    pub memory: u64,
    pub ssd: u64,
    pub exclusive: bool,
    pub same_rack: bool,
    pub requires: Constraint,
}

impl Flags {
    pub fn task(&self, command: Vec<String>) -> Task {
        Task { command, slot: SEAT.into(), count: self.tasks.map_or(TaskCount::PerSlot(1), TaskCount::Total) }
    }

    pub fn request(&self, graph: &Graph) -> Result<Request, String> {
        let mut request = Request { constraint: self.requires.clone(), ..Request::default() };
        let mut add =
            |part: Part| request.push(Part { deep: part.kind != resource("ssd"), ..part }).map(Some);
        let mut parent = None;
        if self.same_rack {
            let rack = graph.rack_kind().ok_or("--same-rack needs racks, and this machine has none")?;
            parent = add(Part::new(None, resource(graph.kind_name(rack)), Count::exactly(1)))?;
        }
        let mut tasks = u64::from(self.tasks.or(self.nodes).unwrap_or(1));
        if let Some(mut nodes) = self.node_count(graph)? {
            tasks = tasks.div_ceil(nodes.max(1));
            if self.ssd > 0 {
                let pair = Part::new(parent, PartKind::Bundle(Bundle::InRack), Count::exactly(nodes));
                (parent, nodes) = (add(pair)?, 1);
                add(bytes(parent, "ssd", self.ssd))?;
            }
            let node = Part::new(parent, resource("node"), Count::exactly(nodes));
            parent = add(Part { exclusive: Some(self.exclusive), ..node })?;
            if self.memory > 0 {
                add(bytes(parent, "memory", self.memory))?;
            }
            if self.node_gpus > 0 {
                let gpus = Part::new(parent, resource("gpu"), Count::exactly(self.node_gpus.into()));
                add(Part { exclusive: Some(true), ..gpus })?;
            }
        }
        let seats = Part::new(parent, PartKind::Bundle(Bundle::OnNode), Count::exactly(tasks));
        let seats = add(Part { slot: Some(SEAT.into()), ..seats })?;
        for (kind, count) in self.per_task() {
            add(Part::new(seats, resource(kind), Count::exactly(count)))?;
        }
        if self.task_memory > 0 {
            add(bytes(seats, "memory", self.task_memory))?;
        }
        Ok(request)
    }

    fn per_task(&self) -> impl Iterator<Item = (&str, u64)> {
        [("core", self.cores.max(1).into()), ("gpu", self.gpus.into())]
            .into_iter()
            .filter(|&(_, count)| count > 0)
    }

    /// `None` lets tasks land wherever there is room.
    fn node_count(&self, graph: &Graph) -> Result<Option<u64>, String> {
        match (self.nodes, self.tasks) {
            (Some(nodes), Some(tasks)) if tasks < nodes => {
                Err(format!("{tasks} tasks cannot cover {nodes} nodes; raise -n or lower -N"))
            }
            (Some(nodes), _) => Ok(Some(nodes.into())),
            (None, None | Some(1)) => Ok(Some(1)),
            // An amount per node needs a node count: take the fewest nodes that could hold the tasks.
            (None, Some(tasks))
                if self.memory > 0 || self.node_gpus > 0 || self.ssd > 0 || self.exclusive =>
            {
                let allowed = self.requires.hosts(graph)?;
                let seats = |node| {
                    let has = |kind| graph.kind(kind).map_or(0, |kind| graph.totals(node)[kind.index()]);
                    self.per_task().map(|(kind, count)| has(kind) / count).min().unwrap_or(0)
                };
                let mut sizes: Vec<u64> =
                    graph.nodes().filter(|&node| allowed.contains(node)).map(seats).collect();
                sizes.sort_unstable_by(|a, b| b.cmp(a));
                let tasks = u64::from(tasks);
                let fewest =
                    (1u64..).zip(&sizes).find(|(nodes, smallest)| nodes.saturating_mul(**smallest) >= tasks);
                let too_many = || tasks.div_ceil(sizes.first().map_or(1, |&largest| largest.max(1)));
                Ok(Some(fewest.map_or_else(too_many, |(nodes, _)| nodes)))
            }
            (None, Some(_)) => Ok(None),
        }
    }
}

fn resource(kind: &str) -> PartKind {
    PartKind::Resource(kind.to_owned())
}

fn bytes(parent: Option<PartId>, kind: &str, bytes: u64) -> Part {
    Part {
        unit: Some("B".into()),
        exclusive: Some(true),
        ..Part::new(parent, resource(kind), Count::exactly(bytes))
    }
}
