//! Finds a node for each pod of a job.
//!
//! A pod is some amounts of one node's pools, so there is no tree to search. But pods differ and bind one
//! another, so it takes the hardest first, gives each the lowest node that suits, and backs up a little.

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

/// Bin packing is hard. These bound how many nodes it looks at again after a dead end, and from other first nodes.
const BACKING_UP: usize = 20_000;
const STARTING_OVER: usize = 1_000_000;
const FROM_NOW_ON: StartTime = StartTime::Now { until: Timestamp::SOME_DAY };

/// In the order of search, each pod's position among the nodes, and its holds.
pub(super) type Found = Vec<(usize, Vec<ResourceUnits>)>;

/// The nodes that pods may take, by position.
#[derive(Clone, Copy)]
pub(super) enum Among<'a> {
    Any,
    /// Only the first pod is bound.
    First(&'a [usize]),
    /// One for each pod.
    Exactly(&'a [usize]),
}

pub(super) struct Search<'a> {
    pub(super) state: &'a PassState,
    pub(super) pod_state: &'a PodState,
    pub(super) queued: &'a QueuedJob,
    pub(super) gang: &'a Gang,
    pub(super) nodes: Vec<Spot<'a>>,
    machine: ResourceState,
    classes: Vec<Class<'a>>,
    /// Each pod's position in its job, and its class.
    order: Vec<(usize, usize)>,
    /// How many nodes it has looked at.
    looks: usize,
}

pub(super) struct Spot<'a> {
    pub(super) id: VertexId,
    host: &'a Host,
    /// What keeps the whole job off it.
    pub(super) bar: Option<&'static str>,
}

/// Pods that differ only in name.
struct Class<'a> {
    pod: &'a Pod,
    needs: Amounts,
    /// A resource that no node has.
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
                let traits = pod.info.clone();
                let demands = pod.constraints.clone();
                let hosts = pod_state.hosts.clone();
                let mut job = Allocation::new(queued.attempt.job, queued.spec.clone(), Vec::new());
                job.pod_to_place = Some(Arc::new(PodToPlace { info: traits, constraints: demands, hosts }));
                let (needs, unknown) = graph.pod_amounts(&pod.info.requests);
                classes.push(Class {
                    pod,
                    needs,
                    unknown,
                    runner: PluginRunner::new(&state.plugins, graph, job, &pod_state.pods),
                });
                classes.len() - 1
            })
        };
        let mut order: Vec<_> = gang.pods.iter().map(&mut class_of).enumerate().collect();
        order.sort_by_cached_key(|&(_, class)| (classes[class].ease(graph), class));
        let nodes = spots(state, pod_state, queued);
        let machine = state.machine.clone();
        Self { state, pod_state, queued, gang, nodes, machine, classes, order, looks: 0 }
    }

    /// Its best effort, or else why the first try failed.
    pub(super) fn place(&mut self) -> Result<Found, String> {
        let mut reason = String::new();
        let found = self.run(Among::Any, BACKING_UP, Some(&mut reason));
        found.or_else(|| self.start_over()).ok_or(reason)
    }

    /// The first pod chooses where those that must be near it go, so it tries each domain.
    fn start_over(&mut self) -> Option<Found> {
        let peers = self
            .gang
            .pods
            .iter()
            .find_map(|pod| pod.constraints.near.first())
            .filter(|_| self.order.len() > 1)?;
        let mut domains = BTreeMap::<_, Vec<_>>::new();
        let most = self.looks + STARTING_OVER;
        for (position, spot) in self.nodes.iter().enumerate() {
            domains.entry(spot.host.labels.get(&peers.topology)).or_default().push(position);
        }
        domains
            .values()
            .find_map(|nodes| (self.looks < most).then(|| self.run(Among::First(nodes), 0, None))?)
    }

    /// Leaves everything as it was. After a dead end it looks at up to `effort` more nodes.
    pub(super) fn run(
        &mut self,
        among: Among<'_>,
        effort: usize,
        mut reason: Option<&mut String>,
    ) -> Option<Found> {
        let mut found = Found::new();
        let mut from = 0;
        let mut most = None;
        while let Some(&(_, class)) = self.order.get(found.len()) {
            if let Some((position, resources)) = self.next_node(class, among, found.len(), from) {
                self.seat(class, position, &resources);
                found.push((position, resources));
                // What did not suit a pod will not suit its like, unless where the others are matters.
                let is_alike = self.order.get(found.len()).is_some_and(|(_, next)| *next == class);
                from = if is_alike && !self.classes[class].pod.minds_others() { position } else { 0 };
                continue;
            }
            if let Some(reason) = reason.take() {
                *reason = self.explain(found.len());
            }
            let is_hopeless = self.classes.len() == 1 && !self.classes[0].pod.minds_others();
            if is_hopeless || self.looks >= *most.get_or_insert(self.looks + effort) {
                break;
            }
            let Some((position, resources)) = found.pop() else { break };
            self.unseat(&resources);
            from = position + 1;
        }
        for (_, resources) in found.iter().rev() {
            self.unseat(resources);
        }
        (found.len() == self.order.len()).then_some(found)
    }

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
        listed.iter().copied().filter(|&position| position >= from).chain(all).find_map(|position| {
            self.looks += 1;
            // Most nodes are passed over for being full, which is the cheapest thing to see.
            self.shortage(class, self.nodes[position].id)
                .is_none()
                .then(|| Some((position, self.fit(class, position).ok()?)))?
        })
    }

    fn shortage(&self, class: usize, node: VertexId) -> Option<ResourceType> {
        let free = self.machine.shard_of(node).free_beneath(node);
        self.classes[class].needs.iter().find(|(kind, need)| free[kind.index()] < *need).map(|(kind, _)| kind)
    }

    fn fit(&mut self, class: usize, position: usize) -> Result<Vec<ResourceUnits>, Mismatch<'a>> {
        let &Spot { id, host, bar } = &self.nodes[position];
        let graph = self.state.graph();
        let Class { pod: Pod { constraints: demands, .. }, ref needs, unknown, .. } = self.classes[class];
        let unselected = || {
            (!demands.selects(|| graph[id].name(), host))
                .then_some("not matching its node selector or affinity")
        };
        let flaw = (bar.map(Mismatch::Plain))
            .or_else(|| demands.repelled_by(host).map(Mismatch::Taint))
            .or_else(|| unselected().map(Mismatch::Plain))
            .or(unknown.map(Mismatch::Unknown));
        flaw.map_or(Ok(()), Err)?;
        let mut resources = graph.pod_holds(id, needs).map_err(Mismatch::Short)?;
        match self.machine.obstacle(&resources, FROM_NOW_ON) {
            Some(_)
                if graph
                    .ancestors(id)
                    .any(|above| self.machine.shard_of(above).available(above, FROM_NOW_ON) == 0) =>
            {
                return Err(Mismatch::Plain("drained or unavailable"));
            }
            Some(pool) => return Err(Mismatch::Short(graph[pool].kind)),
            None => {}
        }
        if demands.ssd > 0 {
            let ssd = graph.is_in_its_rack(id, host).then(|| self.rack_ssd(id, demands.ssd)).flatten();
            resources.extend(ssd.ok_or(Mismatch::Plain("short of SSD in the rack"))?);
            graph.normalize(&mut resources);
        }
        if self.classes[class].runner.allows(id) { Ok(resources) } else { Err(Mismatch::Plugin) }
    }

    fn rack_ssd(&self, node: VertexId, bytes: u64) -> Option<Vec<ResourceUnits>> {
        let graph = self.state.graph();
        let kind = graph.kind("ssd")?;
        let rack = graph.rack_of(node)?;
        let mut wanted = bytes.div_ceil(graph.step_bytes(kind)?);
        let mut resources = Vec::new();
        for &vertex in graph
            .children(rack)
            .iter()
            .filter(|&&id| graph[id].kind == kind && graph[id].sharing != Sharing::Branch)
        {
            let share =
                graph[vertex].portion(self.machine.shard_of(vertex).available(vertex, FROM_NOW_ON), wanted);
            resources.extend((share != 0).then_some(ResourceUnits { vertex, units: share }));
            wanted = wanted.saturating_sub(graph[vertex].amount(share));
        }
        (wanted == 0).then_some(resources)
    }

    fn seat(&mut self, class: usize, position: usize, resources: &[ResourceUnits]) {
        let job = (self.queued.attempt.job, &self.queued.spec);
        let traits = &self.classes[class].pod.info;
        let pick = allocation(self.state.graph(), job, traits, self.nodes[position].id);
        for class in self.classes.iter_mut() {
            class.runner.push(pick.clone());
        }
        self.machine.book(resources, self.state.interval(self.queued));
    }

    fn unseat(&mut self, resources: &[ResourceUnits]) {
        for class in self.classes.iter_mut() {
            class.runner.pop();
        }
        self.machine.release(resources, self.state.interval(self.queued));
    }

    /// Takes a job away, or puts it back.
    pub(super) fn set_present(&mut self, PodVictim { holder, pods, .. }: &PodVictim, present: bool) {
        if present {
            self.machine.book(&holder.resources, holder.interval)
        } else {
            self.machine.release(&holder.resources, holder.interval)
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
        let seats = self.order.iter().zip(found);
        let mut seats: Vec<_> = seats
            .map(|(&(pod, _), (position, _))| TaskSlots {
                node: self.nodes[*position].id,
                part: pod as u16,
                count: 1,
            })
            .collect();
        seats.sort_by_key(|seat| seat.part);
        Grant { attempt: self.queued.attempt, resources, task_slots: seats }
    }

    /// Counts the nodes that each cause keeps from the pod whose turn it is.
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
                Err(Mismatch::Short(kind)) => format!("short of {}", graph.kind_name(kind)),
                Err(Mismatch::Unknown(name)) => format!("short of {name}"),
                Err(Mismatch::Plugin) => {
                    let node = graph.all_of(self.nodes[position].id);
                    format!("ruled out by {}", self.classes[class].runner.objection(&[node]))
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

impl Class<'_> {
    /// Less goes first: those that need no other pod, those that only some nodes suit, and the large.
    fn ease(&self, graph: &Graph) -> (bool, bool, Reverse<u128>) {
        let Pod { info: traits, constraints: demands, .. } = self.pod;
        let totals = graph.totals(VertexId::ROOT);
        let share = |(kind, need): (ResourceType, u64)| {
            (u128::from(need) << 32) / u128::from(totals[kind.index()].max(1))
        };
        let needs_others = !demands.near.iter().all(|peers| peers.include(traits));
        (needs_others, demands.nodes.is_none(), Reverse(self.needs.iter().map(share).max().unwrap_or(0)))
    }
}

fn spots<'a>(
    state: &PassState,
    pod_state: &'a PodState,
    QueuedJob { user, spec, .. }: &QueuedJob,
) -> Vec<Spot<'a>> {
    let barring = state.windows.all.iter().filter(|window| window.bars(*user, FROM_NOW_ON));
    let reserved = BTreeSet::from_iter(barring.flat_map(|window| &window.nodes).map(|units| units.vertex));
    let allowed = state.queues.nodes(state.graph(), &spec.queue).map(BTreeSet::from_iter);
    let bar = |id| {
        if allowed.as_ref().is_some_and(|allowed| !allowed.contains(id)) {
            Some("outside its queue")
        } else {
            reserved.contains(id).then_some("reserved")
        }
    };
    pod_state.hosts.iter().map(|(id, host)| Spot { id: *id, host, bar: bar(id) }).collect()
}
