//! What the ledger wants of one node.

use super::{Job, Ledger, SsdShare};
use crate::agent::{DesiredState, Launch, NodeResources, Order, Orders, RuntimeControls, Ssd, Teardown};
use crate::graph::{Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::{Attempt, State};

/// One set of orders stops carrying launch details past this size, so that it always fits a frame.
const LAUNCH_BYTES: usize = 1 << 20;

impl Ledger {
    /// The whole desired state of a node, less the launch details of attempts that it knows.
    pub fn orders(&self, id: VertexId, known: &[Attempt]) -> Option<Orders> {
        let node = self.nodes.get(&id)?;
        let mut bytes = 0;
        let mut partial = false;
        let order = |&attempt: &Attempt| {
            let job = self.active.get(&attempt.job).filter(|job| !job.spec.is_external())?;
            let run = job.active.as_deref()?;
            let goal = match job.state {
                _ if self.incarnation.inherited.contains(&attempt) && !known.contains(&attempt) => {
                    DesiredState::Stop
                }
                State::Running if run.launched => DesiredState::Run,
                State::Running => DesiredState::Prepare,
                _ => DesiredState::Stop,
            };
            let first =
                job.nodes.first().filter(|_| job.nodes.len() > 1).and_then(|first| self.nodes.get(first));
            let hub = first.and_then(|first| first.address.clone());
            let controls = RuntimeControls {
                limit: job.spec.limit,
                signals: run.signals.clone(),
                barrier_address: hub,
                has_ended_node: run.has_ended_node,
            };
            // One node tells the job's log.
            let is_first = job.held_nodes().next() == Some(id);
            let reason = job.reason.clone().filter(|_| is_first);
            let wanted = goal != DesiredState::Stop && !known.contains(&attempt);
            partial |= wanted && bytes > LAUNCH_BYTES;
            let launch = if wanted && !partial { self.launch(job, id) } else { None };
            bytes += launch.as_ref().map_or(0, Launch::weight);
            Some(Order {
                attempt,
                desired: goal,
                controls,
                grace: run.grace,
                launch: launch.map(Box::new),
                reason,
            })
        };
        let teardown = |&attempt: &Attempt| {
            let share = self.ssd_shares.get(&self.share_id(attempt, id)?)?;
            Some(Teardown { attempt, bytes: self.bytes(share), suspects: self.suspects(share) })
        };
        Some(Orders {
            index: self.index,
            address: node.address.clone().filter(|_| self.has_joined(id)),
            attempts: node.attempts.iter().filter_map(order).collect(),
            partial,
            teardowns: node.teardowns.iter().filter_map(teardown).collect(),
            version: self.version,
            witnesses: self.witnesses_for(node),
        })
    }

    fn launch(&self, job: &Job, node: VertexId) -> Option<Launch> {
        let share = self.share_id(job.attempt(), node).and_then(|id| self.ssd_shares.get(&id));
        let member = job.active.as_deref()?.nodes.get(&node)?;
        Some(Launch {
            user: job.user,
            element: job.element,
            spec: job.spec.clone(),
            environment: self.environments.get(job.environment)?.clone(),
            nodelist: job.active.as_deref()?.nodelist.clone(),
            node_index: job.nodes.binary_search(&node).ok()? as u32,
            nodes: job.nodes.len() as u32,
            tasks: job.active.as_deref()?.tasks,
            alone: job.nodes.len() == 1,
            ranks: member.ranks.clone(),
            resources: slice(self.graph().ok()?, node, &member.resources, job.spec.request.memory_per_core),
            ssd: share
                .map(|share| Ssd { bytes: self.bytes(share), is_setup_node: share.setup_node == Some(node) }),
            lease: job.active.as_deref()?.lease,
        })
    }

    /// The size of a share.
    pub fn bytes(&self, share: &SsdShare) -> u64 {
        let Ok(graph) = self.graph() else { return 0 };
        share.resources.iter().fold(0, |sum, units| {
            let vertex = &graph[units.vertex];
            sum.saturating_add(
                vertex.amount(units.units).saturating_mul(graph.step_bytes(vertex.kind).unwrap_or(0)),
            )
        })
    }
}

/// What some holds on a node come to, with all that lies beneath a branch among them.
fn slice(graph: &Graph, node: VertexId, resources: &[ResourceUnits], memory_per_core: bool) -> NodeResources {
    let own = |id| {
        resources.binary_search_by_key(&id, |hold| hold.vertex).map_or(0, |found| resources[found].units)
    };
    let mut slice = NodeResources::default();
    for id in graph.subtree(node) {
        let vertex = &graph[id];
        let is_covered = graph.ancestors(id).skip(1).any(|above| own(above) != 0);
        let share = if is_covered { vertex.everything() } else { own(id) };
        let units = match graph.kind_name(vertex.kind) {
            "core" => &mut slice.cores,
            "gpu" => &mut slice.gpus,
            "memory" => {
                let bytes = vertex.amount(share).saturating_mul(graph.step_bytes(vertex.kind).unwrap_or(0));
                slice.memory = slice.memory.saturating_add(bytes);
                continue;
            }
            _ => continue,
        };
        // A member that has been removed keeps its position, as the hardware does.
        units.held.extend(vertex.members(share).map(|member| units.of + member));
        let members = if let Sharing::Bitmap(members) = vertex.sharing { members.into() } else { 1 };
        units.of += members;
        units.ids.extend((0..members).map(|member| vertex.id.saturating_add(member.into())));
    }
    // Memory that comes in indivisible parts is not granted with each core, but the same limit holds.
    if memory_per_core && slice.memory == 0 && slice.cores.of > 0 {
        let bytes = |kind| {
            graph.totals(node)[ResourceType::index(kind)].saturating_mul(graph.step_bytes(kind).unwrap_or(0))
        };
        let per_core = graph.kind("memory").map_or(0, bytes) / u64::from(slice.cores.of);
        slice.memory = per_core * slice.cores.held.len() as u64;
    }
    slice
}
