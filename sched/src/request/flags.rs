//! Turns Slurm-style resource flags, such as `-N 2 -n 8 --mem 4G`, into a [`Request`].

use serde::{Deserialize, Serialize};

use super::{Bundle, Constraint, Count, Part, PartId, PartKind, Request, Task, TaskCount};
use crate::graph::Graph;

/// The name of the slot in which the tasks of a job that was described by flags run.
const TASK_SLOT: &str = "task";

/// The resource flags of a submission, such as `-N`, `-n` and `-c`. Sizes are in bytes, and an amount of zero
/// asks for none of that resource.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Flags {
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    /// Cores for each task. Zero is taken as one.
    pub cores: u32,
    /// GPUs for each task.
    pub gpus: u32,
    /// Memory for each task.
    pub task_memory: u64,
    /// GPUs for each node.
    pub node_gpus: u32,
    /// Memory for each node.
    pub memory: u64,
    /// SSD space for each node, from that node's rack.
    pub ssd: u64,
    /// Whether the job takes its nodes whole.
    pub exclusive: bool,
    pub same_rack: bool,
    pub requires: Constraint,
}

impl Flags {
    /// The task entry that runs `command` in the slots of [`Self::request`].
    pub fn task(&self, command: Vec<String>) -> Task {
        Task {
            command,
            slot: TASK_SLOT.into(),
            count: self.tasks.map_or(TaskCount::PerSlot(1), TaskCount::Total),
        }
    }

    /// Builds the request. From the top, its levels are a rack (with `same_rack`), a bundle of one node and
    /// its SSD space (with `ssd`), the nodes (unless tasks may go anywhere), and a slot for each task.
    pub fn request(&self, graph: &Graph) -> Result<Request, String> {
        let mut request = Request { constraint: self.requires.clone(), ..Request::default() };
        // Every part but the SSD space may lie any number of levels below its parent.
        let mut add =
            |part: Part| request.push(Part { deep: part.kind != resource("ssd"), ..part }).map(Some);
        let mut parent = None;
        if self.same_rack {
            let rack = graph.rack_type().ok_or("--same-rack needs racks, and this machine has none")?;
            parent = add(Part::new(None, resource(graph.type_name(rack)), Count::exactly(1)))?;
        }
        let mut tasks = u64::from(self.tasks.or(self.nodes).unwrap_or(1));
        if let Some(mut nodes) = self.node_count(graph)? {
            tasks = tasks.div_ceil(nodes.max(1));
            if self.ssd > 0 {
                let pair = Part::new(parent, PartKind::Bundle(Bundle::InRack), Count::exactly(nodes));
                parent = add(pair)?;
                nodes = 1;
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
        let slots = Part::new(parent, PartKind::Bundle(Bundle::OnNode), Count::exactly(tasks));
        let slots = add(Part { slot: Some(TASK_SLOT.into()), ..slots })?;
        for (kind, count) in self.per_task() {
            add(Part::new(slots, resource(kind), Count::exactly(count)))?;
        }
        if self.task_memory > 0 {
            add(bytes(slots, "memory", self.task_memory))?;
        }
        Ok(request)
    }

    /// The cores and GPUs that one task needs, as pairs of type and count. Zero counts are left out.
    fn per_task(&self) -> impl Iterator<Item = (&str, u64)> {
        [("core", self.cores.max(1).into()), ("gpu", self.gpus.into())]
            .into_iter()
            .filter(|&(_, count)| count > 0)
    }

    /// How many nodes to ask for. `None` means that the tasks may be spread over any number of nodes.
    fn node_count(&self, graph: &Graph) -> Result<Option<u64>, String> {
        match (self.nodes, self.tasks) {
            (Some(nodes), Some(tasks)) if tasks < nodes => {
                Err(format!("{tasks} tasks cannot cover {nodes} nodes; raise -n or lower -N"))
            }
            (Some(nodes), _) => Ok(Some(nodes.into())),
            (None, None | Some(1)) => Ok(Some(1)),
            // An amount for each node needs a number of nodes, so take the fewest that could fit the tasks.
            (None, Some(tasks))
                if self.memory > 0 || self.node_gpus > 0 || self.ssd > 0 || self.exclusive =>
            {
                self.fewest_nodes(graph, tasks.into()).map(Some)
            }
            (None, Some(_)) => Ok(None),
        }
    }

    /// The fewest allowed nodes that fit `tasks` with the same number of slots on each. If no number of the
    /// graph's nodes is enough, this returns how many copies of the largest node would be.
    fn fewest_nodes(&self, graph: &Graph, tasks: u64) -> Result<u64, String> {
        let allowed = self.requires.hosts(graph)?;
        let slots_on = |node| {
            let total = |kind| graph.type_named(kind).map_or(0, |kind| graph.totals(node)[kind.index()]);
            self.per_task().map(|(kind, count)| total(kind) / count).min().unwrap_or(0)
        };
        let mut capacities: Vec<u64> =
            graph.nodes().filter(|&node| allowed.contains(node)).map(slots_on).collect();
        capacities.sort_unstable_by(|a, b| b.cmp(a));
        for (nodes, &smallest) in (1u64..).zip(&capacities) {
            if nodes.saturating_mul(smallest) >= tasks {
                return Ok(nodes);
            }
        }
        let largest = capacities.first().copied().unwrap_or(0);
        Ok(tasks.div_ceil(largest.max(1)))
    }
}

fn resource(kind: &str) -> PartKind {
    PartKind::Resource(kind.to_owned())
}

/// A part that asks for a number of bytes of a resource, for this job alone.
fn bytes(parent: Option<PartId>, kind: &str, bytes: u64) -> Part {
    Part {
        unit: Some("B".into()),
        exclusive: Some(true),
        ..Part::new(parent, resource(kind), Count::exactly(bytes))
    }
}
