//! Finds a node for each pod of a job.
//!
//! A pod takes amounts from one node's pools, so there is no tree to search. But the pods of a job can
//! differ, and can constrain one another. So the search takes the hardest pod first, gives each pod the first
//! node that suits it, and backtracks for a bounded time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::{PodState, PodVictim, allocation};
use crate::allocator::pass_state::PassState;
use crate::graph::{Amounts, Graph, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::QueuedJob;
use crate::ledger::Grant;
use crate::matcher::ResourceState;
use crate::plugin::{Allocation, PluginRunner, PodToPlace};
use crate::pods::{Gang, Host, Pod, Taint};
use crate::request::TaskSlots;
use crate::time::{StartTime, Timestamp};

/// How many more nodes the search may check by backtracking after its first dead end. Bin packing is hard, so
/// the search can miss a placement that exists.
const MAX_BACKTRACKING_CHECKS: usize = 20_000;
/// After this many node checks, the search stops restarting from other topology domains.
const MAX_RESTART_CHECKS: usize = 1_000_000;
/// The period for which a pod needs its resources: from now, with no known end.
const FROM_NOW_ON: StartTime = StartTime::Now { until: Timestamp::SOME_DAY };

/// A placement: for each pod, in the order of the search, its node's position in [`Search::nodes`] and its
/// resources.
pub(super) type Found = Vec<(usize, Vec<ResourceUnits>)>;

/// The nodes that a search may use, as positions in [`Search::nodes`].
#[derive(Clone, Copy)]
pub(super) enum Among<'a> {
    Any,
    /// The first pod must take one of these nodes. The other pods may take any.
    First(&'a [usize]),
    /// Each pod must take the node at its own position in this list.
    Exactly(&'a [usize]),
}

/// The search for one job's nodes, with its own copies of the cluster's and the plugins' state.
pub(super) struct Search<'a> {
    pub(super) state: &'a PassState,
    pub(super) pod_state: &'a PodState,
    pub(super) queued: &'a QueuedJob,
    pub(super) gang: &'a Gang,
    /// Every Kubernetes node, sorted by id.
    pub(super) nodes: Vec<SearchNode<'a>>,
    resource_state: ResourceState,
    classes: Vec<PodClass<'a>>,
    /// The pods in the order of the search: each pod's position in its job, and its position in `classes`.
    order: Vec<(usize, usize)>,
    /// How many times the search has checked a node for a pod.
    checks: usize,
}

/// A Kubernetes node, as one job's search sees it.
pub(super) struct SearchNode<'a> {
    pub(super) id: VertexId,
    host: &'a Host,
    /// Why no pod of the job may use this node, such as "reserved". `None` if they may.
    pub(super) exclusion: Option<&'static str>,
}

/// The pods of a job that differ only in name. They share their needs and their plugin state.
struct PodClass<'a> {
    pod: &'a Pod,
    needs: Amounts,
    /// The name of a resource that the pods request and no node has.
    unknown: Option<&'a str>,
    runner: PluginRunner<'a>,
}

/// Why a node does not suit a pod.
enum Mismatch<'a> {
    Plain(&'static str),
    Taint(&'a Taint),
    Short(ResourceType),
    Unknown(&'a str),
    Plugin,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        state: &'a PassState,
        pod_state: &'a PodState,
        queued: &'a QueuedJob,
        gang: &'a Gang,
    ) -> Self {
        let graph = &**state.graph();
        let mut classes = Vec::new();
        let mut known = HashMap::new();
        let mut class_of = |pod: &'a Pod| {
            *known.entry((&pod.info, &pod.constraints)).or_insert_with(|| {
                let pod_to_place = PodToPlace {
                    info: pod.info.clone(),
                    constraints: pod.constraints.clone(),
                    hosts: pod_state.hosts.clone(),
                };
                let mut job = Allocation::new(queued.attempt.job, queued.spec.clone(), Vec::new());
                job.pod_to_place = Some(Arc::new(pod_to_place));
                let (needs, unknown) = graph.pod_amounts(&pod.info.requests);
                classes.push(PodClass {
                    pod,
                    needs,
                    unknown,
                    runner: PluginRunner::new(&state.plugins, graph, job, &pod_state.pods),
                });
                classes.len() - 1
            })
        };
        let mut order: Vec<_> = gang.pods.iter().map(&mut class_of).enumerate().collect();
        order.sort_by_cached_key(|&(_, class)| (classes[class].sort_key(graph), class));
        let nodes = search_nodes(state, pod_state, queued);
        let resource_state = state.resource_state.clone();
        Self { state, pod_state, queued, gang, nodes, resource_state, classes, order, checks: 0 }
    }

    /// Finds a placement, with backtracking and restarts. The error describes the first dead end, for users.
    pub(super) fn place(&mut self) -> Result<Found, String> {
        let mut reason = String::new();
        let found = self.run(Among::Any, MAX_BACKTRACKING_CHECKS, Some(&mut reason));
        found.or_else(|| self.try_each_domain()).ok_or(reason)
    }

    /// For a job with pod affinity, repeats the search with the first pod in each topology domain in turn.
    /// The first pod's domain decides where the pods that must be near it can go.
    fn try_each_domain(&mut self) -> Option<Found> {
        if self.order.len() < 2 {
            return None;
        }
        let peers = self.gang.pods.iter().find_map(|pod| pod.constraints.near.first())?;
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        for (position, node) in self.nodes.iter().enumerate() {
            domains.entry(node.host.labels.get(&peers.topology)).or_default().push(position);
        }
        let max_checks = self.checks + MAX_RESTART_CHECKS;
        for nodes in domains.values() {
            if self.checks >= max_checks {
                break;
            }
            if let Some(found) = self.run(Among::First(nodes), 0, None) {
                return Some(found);
            }
        }
        None
    }

    /// Searches once, and leaves nothing booked. After the first dead end it backtracks for up to `effort`
    /// more node checks. If `reason` is given, it receives a description of that dead end.
    pub(super) fn run(
        &mut self,
        among: Among<'_>,
        effort: usize,
        mut reason: Option<&mut String>,
    ) -> Option<Found> {
        let mut found = Found::new();
        let mut from = 0;
        let mut max_checks = None;
        while let Some(&(_, class)) = self.order.get(found.len()) {
            if let Some((position, resources)) = self.next_node(class, among, found.len(), from) {
                self.book_pod(class, position, &resources);
                found.push((position, resources));
                // The nodes that did not suit this pod will not suit an identical pod either, unless it has
                // rules about other pods.
                let is_alike = self.order.get(found.len()).is_some_and(|(_, next)| *next == class);
                from =
                    if is_alike && !self.classes[class].pod.depends_on_other_pods() { position } else { 0 };
                continue;
            }
            if let Some(reason) = reason.take() {
                *reason = self.explain(found.len());
            }
            let is_hopeless = self.classes.len() == 1 && !self.classes[0].pod.depends_on_other_pods();
            if is_hopeless || self.checks >= *max_checks.get_or_insert(self.checks + effort) {
                break;
            }
            let Some((position, resources)) = found.pop() else { break };
            self.unbook_pod(&resources);
            from = position + 1;
        }
        for (_, resources) in found.iter().rev() {
            self.unbook_pod(resources);
        }
        (found.len() == self.order.len()).then_some(found)
    }

    /// The first node, from position `from`, that suits the pod at position `turn` in the search's order.
    /// Returns the node's position and the resources that the pod would get.
    fn next_node(
        &mut self,
        class: usize,
        among: Among<'_>,
        turn: usize,
        from: usize,
    ) -> Option<(usize, Vec<ResourceUnits>)> {
        let (listed, all) = match among {
            Among::First(nodes) if turn == 0 => (nodes, 0..0),
            Among::Exactly(nodes) => (nodes.get(turn..=turn)?, 0..0),
            _ => (&[][..], from..self.nodes.len()),
        };
        for position in listed.iter().copied().filter(|&position| position >= from).chain(all) {
            self.checks += 1;
            // Most nodes that do not suit are simply full, and that is the cheapest check.
            if self.has_enough_free(class, self.nodes[position].id)
                && let Ok(resources) = self.fit(class, position)
            {
                return Some((position, resources));
            }
        }
        None
    }

    fn has_enough_free(&self, class: usize, node: VertexId) -> bool {
        let free = self.resource_state.shard_of(node).free_beneath(node);
        self.classes[class].needs.iter().all(|(kind, need)| free[kind.index()] >= need)
    }

    /// The resources that a pod of `class` would get on the node at `position`, or why that node does not
    /// suit.
    fn fit(&mut self, class: usize, position: usize) -> Result<Vec<ResourceUnits>, Mismatch<'a>> {
        let &SearchNode { id, host, exclusion } = &self.nodes[position];
        let graph = self.state.graph();
        let PodClass { pod: Pod { constraints, .. }, ref needs, unknown, .. } = self.classes[class];
        if let Some(why) = exclusion {
            return Err(Mismatch::Plain(why));
        }
        if let Some(taint) = constraints.untolerated_taint(host) {
            return Err(Mismatch::Taint(taint));
        }
        if !constraints.selects(|| graph[id].name(), host) {
            return Err(Mismatch::Plain("not matching its node selector or affinity"));
        }
        if let Some(name) = unknown {
            return Err(Mismatch::Unknown(name));
        }
        let mut resources = graph.pod_resources(id, needs).map_err(Mismatch::Short)?;
        if let Some(pool) = self.resource_state.obstacle(&resources, FROM_NOW_ON) {
            let is_unavailable =
                |vertex| self.resource_state.shard_of(vertex).available(vertex, FROM_NOW_ON) == 0;
            if graph.ancestors(id).any(is_unavailable) {
                return Err(Mismatch::Plain("drained or unavailable"));
            }
            return Err(Mismatch::Short(graph[pool].kind));
        }
        if constraints.ssd > 0 {
            let ssd = if graph.is_in_its_rack(id, host) { self.rack_ssd(id, constraints.ssd) } else { None };
            resources.extend(ssd.ok_or(Mismatch::Plain("short of SSD in the rack"))?);
            graph.normalize(&mut resources);
        }
        if self.classes[class].runner.allows(id) { Ok(resources) } else { Err(Mismatch::Plugin) }
    }

    /// Picks `bytes` of free SSD in a node's rack. Returns `None` if the rack has too little.
    fn rack_ssd(&self, node: VertexId, bytes: u64) -> Option<Vec<ResourceUnits>> {
        let graph = self.state.graph();
        let kind = graph.type_named("ssd")?;
        let rack = graph.rack_of(node)?;
        let mut wanted = bytes.div_ceil(graph.base_unit_bytes(kind)?);
        let mut resources = Vec::new();
        let is_ssd =
            |&vertex: &VertexId| graph[vertex].kind == kind && graph[vertex].sharing != Sharing::Branch;
        for vertex in graph.children(rack).iter().copied().filter(is_ssd) {
            let available = self.resource_state.shard_of(vertex).available(vertex, FROM_NOW_ON);
            let units = graph[vertex].portion(available, wanted);
            if units != 0 {
                resources.push(ResourceUnits { vertex, units });
            }
            wanted = wanted.saturating_sub(graph[vertex].amount(units));
        }
        if wanted == 0 { Some(resources) } else { None }
    }

    /// Books one pod on the node at `position`, and shows it to the plugins.
    fn book_pod(&mut self, class: usize, position: usize, resources: &[ResourceUnits]) {
        let job = (self.queued.attempt.job, &self.queued.spec);
        let info = &self.classes[class].pod.info;
        let pick = allocation(self.state.graph(), job, info, self.nodes[position].id);
        for class in self.classes.iter_mut() {
            class.runner.push(pick.clone());
        }
        self.resource_state.book(resources, self.state.interval(self.queued));
    }

    /// Undoes the latest [`Self::book_pod`].
    fn unbook_pod(&mut self, resources: &[ResourceUnits]) {
        for class in self.classes.iter_mut() {
            class.runner.pop();
        }
        self.resource_state.release(resources, self.state.interval(self.queued));
    }

    /// Puts a running job back into the search's copies of the cluster and the plugins' state, or removes it.
    pub(super) fn set_present(&mut self, PodVictim { allocated, pods, .. }: &PodVictim, present: bool) {
        if present {
            self.resource_state.book(&allocated.resources, allocated.interval)
        } else {
            self.resource_state.release(&allocated.resources, allocated.interval)
        }
        for class in &mut self.classes {
            for position in pods.clone() {
                class.runner.set_present(position, present);
            }
        }
    }

    pub(super) fn grant(&self, found: &Found) -> Grant {
        let mut resources = found.iter().flat_map(|(_, resources)| resources).copied().collect();
        self.state.graph().normalize(&mut resources);
        let mut task_slots = Vec::new();
        for (&(pod, _), &(position, _)) in self.order.iter().zip(found) {
            task_slots.push(TaskSlots { node: self.nodes[position].id, part: pod as u16, count: 1 });
        }
        task_slots.sort_by_key(|slots| slots.part);
        Grant { attempt: self.queued.attempt, resources, task_slots }
    }

    /// Says, for users, why no node suits the pod at position `turn` in the search's order: how many nodes
    /// each of the six commonest causes rules out.
    fn explain(&mut self, turn: usize) -> String {
        let (pod, class) = self.order[turn];
        let graph = self.state.graph();
        let mut causes = BTreeMap::<_, usize>::new();
        for position in 0..self.nodes.len() {
            let cause = match self.fit(class, position) {
                Ok(_) => "already ruled out".to_owned(),
                Err(Mismatch::Plain(text)) => text.to_owned(),
                Err(Mismatch::Taint(taint)) if taint.key == Taint::CORDON => "cordoned".to_owned(),
                Err(Mismatch::Taint(taint)) => format!("with the untolerated taint {taint}"),
                Err(Mismatch::Short(kind)) => format!("short of {}", graph.type_name(kind)),
                Err(Mismatch::Unknown(name)) => format!("short of {name}"),
                Err(Mismatch::Plugin) => {
                    let node = graph.all_of(self.nodes[position].id);
                    format!("ruled out by {}", self.classes[class].runner.blocking_rules(&[node]))
                }
            };
            *causes.entry(cause).or_default() += 1;
        }
        let mut causes = Vec::from_iter(causes);
        causes.sort_by_key(|(_, count)| Reverse(*count));
        let causes =
            Vec::from_iter(causes.iter().take(6).map(|(cause, count)| format!("{count} {cause}"))).join(", ");
        match (self.nodes.len(), &self.gang.pods[..]) {
            (0, _) => "Kubernetes has no nodes".to_owned(),
            (_, [_]) => format!("no node suits it ({causes})"),
            (_, pods) => format!(
                "only {turn} of its {} pods fit; no node suits {} ({causes})",
                pods.len(),
                pods[pod].name
            ),
        }
    }
}

impl PodClass<'_> {
    /// The key by which pods are sorted for the search. First come the pods that need no other pod nearby,
    /// then those with a node selector or node affinity, then those that need the largest fraction of any
    /// resource type.
    fn sort_key(&self, graph: &Graph) -> (bool, bool, Reverse<u128>) {
        let Pod { info, constraints, .. } = self.pod;
        let totals = graph.totals(VertexId::ROOT);
        let fraction = |(kind, need): (ResourceType, u64)| {
            (u128::from(need) << 32) / u128::from(totals[kind.index()].max(1))
        };
        let needs_others = !constraints.near.iter().all(|peers| peers.include(info));
        (
            needs_others,
            constraints.nodes.is_none(),
            Reverse(self.needs.iter().map(fraction).max().unwrap_or(0)),
        )
    }
}

/// Lists the Kubernetes nodes for one job, and marks those that are outside its queue or reserved for others.
fn search_nodes<'a>(
    state: &PassState,
    pod_state: &'a PodState,
    QueuedJob { user, spec, .. }: &QueuedJob,
) -> Vec<SearchNode<'a>> {
    let blocking =
        state.advance_reservations.all.iter().filter(|reservation| reservation.bars(*user, FROM_NOW_ON));
    let reserved =
        BTreeSet::from_iter(blocking.flat_map(|reservation| &reservation.nodes).map(|units| units.vertex));
    let allowed = state.queues.nodes(state.graph(), &spec.queue).map(BTreeSet::from_iter);
    let exclusion = |id| {
        if allowed.as_ref().is_some_and(|allowed| !allowed.contains(id)) {
            Some("outside its queue")
        } else if reserved.contains(id) {
            Some("reserved")
        } else {
            None
        }
    };
    pod_state.hosts.iter().map(|(id, host)| SearchNode { id: *id, host, exclusion: exclusion(id) }).collect()
}
