//! Builds the [`Orders`] for a node's agent from the ledger's records.

use super::records::NodeAllocation;
use super::{Job, Ledger, Node, SsdShare, SsdShareState};
use crate::agent::{DesiredState, Launch, NodeResources, Order, Orders, RuntimeControls, Ssd, Teardown};
use crate::graph::{Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::Repeats;
use crate::job::step::NodeShare;
use crate::job::{Attempt, State};

/// Once the launch details in one set of orders exceed this many bytes, the rest are left for the agent's
/// next request. This keeps the orders within one network frame.
const MAX_LAUNCH_BYTES: usize = 1 << 20;
/// About how many bytes of any job's launch details are not the user's text or the list of nodes.
const FIXED_LAUNCH_BYTES: usize = 1 << 10;

impl Ledger {
    /// The whole desired state of a node, or `None` if there is no such node. Launch details are left out for
    /// the attempts in `known`, which the agent already has.
    pub fn orders(&self, id: VertexId, known: &[Attempt]) -> Option<Orders> {
        let node = self.nodes.get(&id)?;
        let mut attempts = Vec::new();
        let mut launch_bytes = 0;
        let mut partial = false;
        for &attempt in &node.attempts {
            let Some(job) = self.active.get(&attempt.job) else { continue };
            let Some(mut order) = self.order(job, attempt, id, known) else { continue };
            if order.desired != DesiredState::Stop && !known.contains(&attempt) {
                if launch_bytes > MAX_LAUNCH_BYTES {
                    partial = true;
                } else if let Some(launch) = self.launch(job, id) {
                    launch_bytes += self.launch_bytes(job);
                    order.launch = Some(Box::new(launch));
                }
            }
            attempts.push(order);
        }
        let teardown = |&attempt: &Attempt| {
            let share_id = self.ssd_share_id(attempt, id)?;
            let share = self.ssd_shares.get(&share_id)?;
            Some(Teardown {
                attempt,
                bytes: self.ssd_share_bytes(share),
                suspects: self.suspect_names(share),
                stage_out: self
                    .stage_out_of(share_id)
                    .filter(|_| share.state == SsdShareState::StagingOut(())),
            })
        };
        Some(Orders {
            index: self.index,
            address: if self.has_joined(id) { node.address.clone() } else { None },
            attempts,
            partial,
            teardowns: node.teardowns.iter().filter_map(teardown).collect(),
            version: self.version,
            must_reboot: node.must_reboot(),
            witnesses: self.witnesses_for(node),
        })
    }

    /// Roughly how many bytes of launch details a node's orders have, for an agent that knows the attempts in `known`.
    pub fn orders_bytes(&self, id: VertexId, known: &[Attempt]) -> usize {
        let attempts = self.nodes.get(&id).into_iter().flat_map(|node| &node.attempts);
        let jobs = attempts
            .filter(|attempt| !known.contains(attempt))
            .filter_map(|attempt| self.active.get(&attempt.job));
        jobs.map(|job| self.launch_bytes(job)).sum()
    }

    /// Roughly how many bytes a job's launch details take in a message.
    fn launch_bytes(&self, job: &Job) -> usize {
        let nodelist = job.active.as_deref().map_or(0, |active| active.nodelist.len());
        // Two of Slurm's variables repeat the list.
        let copies = if job.spec.speaks_slurm { 3 } else { 1 };
        let environment = self.environments.get(job.environment).map_or(0, |environment| environment.bytes());
        FIXED_LAUNCH_BYTES + job.spec.text_bytes() + environment + copies * nodelist
    }

    /// Whether a node is up and its orders have nothing for its agent to do, apart from forgetting past attempts.
    pub fn is_left_idle(&self, id: VertexId) -> bool {
        let is_idle =
            |node: &Node| node.attempts.is_empty() && node.teardowns.is_empty() && !node.must_reboot();
        self.has_joined(id) && self.nodes.get(&id).is_some_and(is_idle)
    }

    /// The order for one attempt on `node`, without launch details. `None` if agents do not run the job.
    fn order(&self, job: &Job, attempt: Attempt, node: VertexId, known: &[Attempt]) -> Option<Order> {
        if job.spec.is_external() {
            return None;
        }
        let active = job.active.as_deref()?;
        let desired = match job.state {
            // An attempt from a restored backup that the agent lacks may have run already.
            _ if self.incarnation.inherited.contains(&attempt) && !known.contains(&attempt) => {
                DesiredState::Stop
            }
            State::Running if active.restart.is_some() => DesiredState::Stop,
            State::Running if active.launched => DesiredState::Run,
            State::Running => DesiredState::Prepare,
            _ => DesiredState::Stop,
        };
        let barrier_address = match &job.nodes[..] {
            [first, _, ..] => self.nodes.get(first).and_then(|first| first.address.clone()),
            _ => None,
        };
        let controls = RuntimeControls {
            limit: job.spec.limit,
            signals: active.signals.clone(),
            barrier_address,
            has_ended_node: active.has_ended_node,
            elapsed: active.times.elapsed,
        };
        // Only the first remaining node gets the reason, so that it appears once in the job's output.
        let is_first = job.allocations().next().is_some_and(|(first, _)| first == node);
        let restart_reason = || job.restart().map(|restart| restart.reason.clone());
        let reason = if is_first { job.reason.clone().or_else(restart_reason) } else { None };
        Some(Order { attempt, desired, controls, grace: active.grace, launch: None, reason })
    }

    /// The details that `node` needs to start its part of a job's current attempt.
    fn launch(&self, job: &Job, node: VertexId) -> Option<Launch> {
        let share = self.ssd_share_in_use(job.id, node);
        let active = job.active.as_deref()?;
        let allocation = active.nodes.get(&node)?;
        Some(Launch {
            user: job.user,
            element: job.element,
            spec: job.spec.clone(),
            environment: self.environments.get(job.environment)?.clone(),
            nodelist: active.nodelist.clone(),
            node_index: job.nodes.iter().position(|&other| other == node)? as u32,
            nodes: job.nodes.len() as u32,
            tasks: active.tasks,
            alone: job.spec.is_alone_on(job.nodes.len()) && active.times.restarted.is_none(),
            ranks: allocation.ranks.clone(),
            resources: node_resources(
                self.graph().ok()?,
                node,
                &allocation.resources,
                job.spec.request.memory_per_core,
            ),
            ssd: share.map(|(id, share)| Ssd {
                made_by: Some(id.attempt),
                is_kept: share.is_kept,
                bytes: self.ssd_share_bytes(share),
                is_setup_node: share.setup_node == Some(node),
            }),
            lease: active.lease,
            cause: job.start_cause(),
            volumes: self.job_volumes(job),
            tasks_per_node: active.tasks_per_node.clone(),
            slurm_variables: if job.spec.speaks_slurm { self.slurm_variables(job) } else { Vec::new() },
        })
    }

    /// What a job has on each of its nodes, which its steps divide. It is empty unless the job has resources.
    pub fn node_shares(&self, job: &Job) -> Vec<NodeShare> {
        let (Some(active), Ok(graph)) = (job.active.as_deref(), self.graph()) else { return Vec::new() };
        // The supervisors of an attempt that started in format version 1 cannot divide it.
        if active.tasks_per_node == Repeats::default() {
            return Vec::new();
        }
        let share = |(node, allocation): (VertexId, &NodeAllocation)| {
            let resources =
                node_resources(graph, node, &allocation.resources, job.spec.request.memory_per_core);
            NodeShare {
                slots: allocation.tasks(),
                cores: resources.cores.granted.len() as u32,
                gpus: gpu_types(graph, node, &resources.gpus.granted),
                memory: resources.memory,
            }
        };
        job.allocations().map(share).collect()
    }

    /// The size of an SSD share, in bytes.
    pub fn ssd_share_bytes(&self, share: &SsdShare) -> u64 {
        let Ok(graph) = self.graph() else { return 0 };
        let mut total: u64 = 0;
        for resource in &share.resources {
            let vertex = &graph[resource.vertex];
            let unit_bytes = graph.base_unit_bytes(vertex.kind).unwrap_or(0);
            total = total.saturating_add(vertex.amount(resource.units).saturating_mul(unit_bytes));
        }
        total
    }
}

/// Converts the resources granted on `node` to the cores, GPUs and memory that its agent enforces. A granted
/// branch, such as a socket, includes everything beneath it.
pub(super) fn node_resources(
    graph: &Graph,
    node: VertexId,
    resources: &[ResourceUnits],
    memory_per_core: bool,
) -> NodeResources {
    let granted_of = |id| {
        let position = resources.binary_search_by_key(&id, |resource| resource.vertex);
        position.map_or(0, |position| resources[position].units)
    };
    let mut result = NodeResources::default();
    for id in graph.subtree(node) {
        let vertex = &graph[id];
        let is_covered = graph.ancestors(id).skip(1).any(|above| granted_of(above) != 0);
        let granted = if is_covered { vertex.everything() } else { granted_of(id) };
        let units = match graph.type_name(vertex.kind) {
            "core" => &mut result.cores,
            "gpu" => &mut result.gpus,
            "memory" => {
                let bytes =
                    vertex.amount(granted).saturating_mul(graph.base_unit_bytes(vertex.kind).unwrap_or(0));
                result.memory = result.memory.saturating_add(bytes);
                continue;
            }
            _ => continue,
        };
        // A core or GPU that was removed from the graph keeps its position, because the hardware is still
        // there.
        units.granted.extend(vertex.offsets(granted).map(|offset| units.of + offset));
        let count = if let Sharing::Bitmap(count) = vertex.sharing { count.into() } else { 1 };
        units.of += count;
        units.ids.extend((0..count).map(|offset| vertex.id.saturating_add(offset.into())));
    }
    // Memory that comes in indivisible parts is not granted with each core. The job is still limited to its
    // cores' part of the node's memory.
    if memory_per_core && result.memory == 0 && result.cores.of > 0 {
        let bytes = |kind| {
            graph.totals(node)[ResourceType::index(kind)]
                .saturating_mul(graph.base_unit_bytes(kind).unwrap_or(0))
        };
        let per_core = graph.type_named("memory").map_or(0, bytes) / u64::from(result.cores.of);
        result.memory = per_core * result.cores.granted.len() as u64;
    }
    result
}

/// The types of the GPUs at some positions among a node's GPUs.
fn gpu_types(graph: &Graph, node: VertexId, positions: &[u32]) -> Vec<Option<String>> {
    let mut all = Vec::new();
    for id in graph.subtree(node).filter(|&id| graph.type_name(graph[id].kind) == "gpu") {
        let count = if let Sharing::Bitmap(count) = graph[id].sharing { count.into() } else { 1 };
        all.extend(std::iter::repeat_n(graph.gpu_type_name(id), count));
    }
    positions.iter().map(|&position| all[position as usize].map(str::to_owned)).collect()
}
