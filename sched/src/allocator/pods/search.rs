//! Finds a node for each pod of a job.
//!
//! A pod takes amounts from one node's pools, so there is no tree to search. But the pods of a job can
//! differ, and can constrain one another. So the search takes the hardest pod first, gives each pod the first
//! node that suits it, and backtracks for a bounded time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use super::occupancy::{Occupancy, Occupant};
use super::scores::Scorer;
use super::{PodState, PodVictim, allocation};
use crate::allocator::pass_state::PassState;
use crate::graph::{Amounts, Graph, ResourceType, ResourceUnits, VertexId};
use crate::job::QueuedJob;
use crate::ledger::Grant;
use crate::matcher::ResourceState;
use crate::plugin::{Allocation, PluginRunner, PodToPlace};
use crate::pods::{ClaimGrant, Gang, Host, Pod};
use crate::request::TaskSlots;
use crate::time::{Interval, StartTime, Timestamp};

/// How many more nodes the search may check by backtracking after its first dead end. Bin packing is hard, so
/// the search can miss a placement that exists.
pub(super) const MAX_BACKTRACKING_CHECKS: usize = 20_000;
/// About the most nodes that are scored for all the pods of a job together, and the fewest for each pod.
const MAX_SCORED: usize = 200_000;
const MIN_SCORED_FOR_EACH: usize = 100;

/// The period for which a pod needs its resources: from now, with no known end.
pub(super) const FROM_NOW_ON: StartTime = StartTime::Now { until: Timestamp::SOME_DAY };
/// A period in which all of berth's jobs have ended, and only foreign use is left.
pub(super) const ONCE_IDLE: StartTime =
    StartTime::Later { from: Timestamp::SOME_DAY, until: Timestamp::NEVER };
/// The interval for which the search books its own picks, so that they count in either period.
const PICKED: Interval = Interval { start: None, end: Timestamp::NEVER };

/// What one pod gets.
pub(super) struct Pick {
    /// The node's position in [`Search::nodes`].
    pub(super) position: usize,
    pub(super) resources: Vec<ResourceUnits>,
    pub(super) claims: Vec<ClaimGrant>,
}

/// A placement: a pick for each pod, in the order of the search.
pub(super) type Found = Vec<Pick>;

/// The nodes that a search may use, as positions in [`Search::nodes`].
#[derive(Clone, Copy)]
pub(super) enum Among<'a> {
    Any,
    /// Each pod takes the first of these nodes that suits it.
    InOrder(&'a [usize]),
    /// Each pod takes the one of these nodes that has the best score.
    Best(&'a [usize]),
    /// The first pod must take one of these nodes. The other pods may take any.
    First(&'a [usize]),
    /// Each pod must take the node at its own position in this list.
    Exactly(&'a [usize]),
}

/// The search for one job's nodes, with its own copies of the cluster's and the plugins' state.
pub(super) struct Search<'a> {
    pub(super) state: &'a PassState,
    pub(super) pod_state: &'a PodState,
    /// The search leaves this as it has found it.
    pub(super) occupancy: &'a mut Occupancy,
    pub(super) queued: &'a QueuedJob,
    pub(super) gang: &'a Gang,
    /// [`FROM_NOW_ON`] or [`ONCE_IDLE`].
    pub(super) when: StartTime,
    /// Every Kubernetes node, sorted by id.
    pub(super) nodes: Vec<SearchNode<'a>>,
    pub(super) resource_state: ResourceState,
    pub(super) classes: Vec<PodClass<'a>>,
    /// The pods in the order of the search: each pod's position in its job, and its position in `classes`.
    pub(super) order: Vec<(usize, usize)>,
    /// For a job that wants one rack or switch, a node that one of its group's pods has.
    pub(super) anchor: Option<VertexId>,
    /// Whether some claim belongs to several of the job's pods, or to another pod as well.
    shares_claims: bool,
    /// How many times the search has checked a node for a pod.
    pub(super) checks: usize,
    /// The most pods that the last [`Self::run`] had placed at once.
    pub(super) most_placed: usize,
}

/// A Kubernetes node, as one job's search sees it.
pub(super) struct SearchNode<'a> {
    pub(super) id: VertexId,
    pub(super) host: &'a Host,
    /// Why no pod of the job may use this node, such as "reserved". `None` if they may.
    pub(super) exclusion: Option<&'static str>,
}

/// The pods of a job that differ only in name and in their claims. They share their needs and their plugin
/// state.
pub(super) struct PodClass<'a> {
    pod: &'a Pod,
    pub(super) needs: Amounts,
    /// The exact bytes of each size that the pods request.
    pub(super) sizes: Vec<(ResourceType, u64)>,
    /// The name of a resource that the pods request and no node has.
    pub(super) unknown: Option<&'a str>,
    pub(super) runner: PluginRunner<'a>,
    pub(super) scorer: Option<Scorer<'a>>,
}

impl<'a> Search<'a> {
    pub(super) fn new(
        state: &'a PassState,
        pod_state: &'a PodState,
        occupancy: &'a mut Occupancy,
        (queued, gang): (&'a QueuedJob, &'a Gang),
        when: StartTime,
    ) -> Self {
        let nodes = search_nodes(state, pod_state, queued);
        let running =
            if when == ONCE_IDLE { &pod_state.pods[..pod_state.foreign_pods] } else { &pod_state.pods };
        let mut classes = Vec::new();
        let mut known = HashMap::new();
        let mut class_of = |pod: &'a Pod| {
            *known.entry((&pod.info, &pod.constraints)).or_insert_with(|| {
                classes.push(PodClass::new(state, pod_state, queued, pod, &nodes, running));
                classes.len() - 1
            })
        };
        let mut order: Vec<_> = gang.pods.iter().map(&mut class_of).enumerate().collect();
        order.sort_by_cached_key(|&(_, class)| (classes[class].sort_key(state.graph()), class));
        let mut keys = BTreeSet::new();
        let is_shared =
            |pod: &'a Pod| occupancy.knows_any(&pod.claims) || !pod.claims.keys().all(|key| keys.insert(key));
        Self {
            shares_claims: gang.pods.iter().any(is_shared),
            anchor: gang
                .name()
                .filter(|_| gang.same.is_some())
                .and_then(|name| pod_state.anchors.get(&name).copied()),
            resource_state: state.resource_state.clone(),
            state,
            pod_state,
            occupancy,
            queued,
            gang,
            when,
            nodes,
            classes,
            order,
            checks: 0,
            most_placed: 0,
        }
    }

    /// Whether the search supposes that berth's running pods have ended.
    pub(super) fn is_idle(&self) -> bool {
        self.when == ONCE_IDLE
    }

    /// Whether a node that does not suit the pod at position `turn` in the search's order cannot suit the
    /// next pod.
    fn is_like_next(&self, turn: usize) -> bool {
        let Some(&[(pod, class), (next, next_class)]) = self.order.get(turn..turn + 2) else { return false };
        let pod = &self.gang.pods[pod];
        class == next_class
            && !pod.depends_on_other_pods()
            && !self.shares_claims
            && pod.claims.is_like(&self.gang.pods[next].claims)
    }

    /// Searches once, and leaves nothing booked. After the first dead end it backtracks for up to `effort`
    /// more node checks. If `reason` is given, it receives a description of that dead end.
    pub(super) fn run(
        &mut self,
        among: Among<'_>,
        effort: usize,
        mut reason: Option<&mut String>,
    ) -> Option<Found> {
        let anchor = self.anchor;
        let mut found = Found::new();
        // For each pick, how far into its list of nodes it lies.
        let mut indexes = Vec::new();
        let mut from = 0;
        let mut max_checks = None;
        self.most_placed = 0;
        while found.len() < self.order.len() {
            let turn = found.len();
            self.anchor = anchor.or_else(|| Some(self.nodes[found.first()?.position].id));
            if let Some((index, pick)) = self.next_node(among, turn, from) {
                self.book_pod(turn, &pick, 1);
                found.push(pick);
                indexes.push(index);
                self.most_placed = self.most_placed.max(found.len());
                let has_one_list = matches!(among, Among::Any | Among::InOrder(_));
                from = if has_one_list && self.is_like_next(turn) { index } else { 0 };
                continue;
            }
            if let Some(reason) = reason.take() {
                *reason = self.explain(turn);
            }
            let is_hopeless =
                max_checks.is_none() && (1..self.order.len()).all(|turn| self.is_like_next(turn - 1));
            if is_hopeless || self.checks >= *max_checks.get_or_insert(self.checks + effort) {
                break;
            }
            let Some((pick, index)) = found.pop().zip(indexes.pop()) else { break };
            self.book_pod(found.len(), &pick, -1);
            from = index + 1;
        }
        for (turn, pick) in found.iter().enumerate().rev() {
            self.book_pod(turn, pick, -1);
        }
        self.anchor = anchor;
        (found.len() == self.order.len()).then_some(found)
    }

    /// A pick for the pod at position `turn` in the search's order, with its index in the list of nodes that
    /// `among` gives. The nodes before the index `from` are left out.
    fn next_node(&mut self, among: Among<'_>, turn: usize, from: usize) -> Option<(usize, Pick)> {
        let (_, class) = self.order[turn];
        let (listed, all) = match among {
            Among::InOrder(nodes) | Among::Best(nodes) => (nodes, 0..0),
            Among::First(nodes) if turn == 0 => (nodes, 0..0),
            Among::Exactly(nodes) => (nodes.get(turn..=turn)?, 0..0),
            Among::Any | Among::First(_) => (&[][..], 0..self.nodes.len()),
        };
        let is_scored = matches!(among, Among::Best(_)) && self.classes[class].scorer.is_some();
        let wanted = if is_scored { (MAX_SCORED / self.order.len()).max(MIN_SCORED_FOR_EACH) } else { 1 };
        let mut picks = Vec::new();
        for (index, position) in listed.iter().copied().chain(all).enumerate().skip(from) {
            self.checks += 1;
            // Most nodes that do not suit are simply full, and that is the cheapest check.
            if (self.is_idle() || self.room_now(class, position) >= 1.0)
                && let Ok(pick) = self.fit(turn, position)
            {
                picks.push((index, pick));
            }
            if picks.len() == wanted {
                break;
            }
        }
        let candidates = picks.iter().map(|(_, pick)| (pick.position, self.nodes[pick.position].host));
        let best = self.classes[class]
            .scorer
            .as_ref()
            .filter(|_| is_scored)
            .map_or(Some(0), |scorer| scorer.best(candidates))?;
        picks.into_iter().nth(best)
    }

    /// For how many pods of `class` the node at `position` has free resources now.
    pub(super) fn room_now(&self, class: usize, position: usize) -> f64 {
        let node = self.nodes[position].id;
        let free = self.resource_state.shard_of(node).free_beneath(node);
        let pods =
            self.classes[class].needs.iter().map(|(kind, need)| free[kind.index()] as f64 / need as f64);
        pods.fold(f64::INFINITY, f64::min)
    }

    /// The pod at position `turn` in the search's order, on the node of its pick.
    pub(super) fn occupant(&self, turn: usize, pick: &Pick) -> Occupant {
        let pod = &self.gang.pods[self.order[turn].0];
        Occupant {
            node: self.nodes[pick.position].id,
            info: pod.info.clone(),
            volumes: pod.claims.volumes.clone(),
        }
    }

    /// Books the pick of the pod at position `turn` (`delta` is 1), or undoes the latest such booking
    /// (`delta` is -1).
    fn book_pod(&mut self, turn: usize, pick: &Pick, delta: i64) {
        let graph = self.state.graph();
        let occupant = self.occupant(turn, pick);
        self.occupancy.count_pod(graph, &occupant, delta);
        for scorer in self.classes.iter_mut().filter_map(|class| class.scorer.as_mut()) {
            scorer.count(&occupant.info, self.nodes[pick.position].host, delta);
        }
        if delta > 0 {
            let placed = allocation(
                graph,
                (self.queued.attempt.job, &self.queued.spec),
                &occupant.info,
                occupant.node,
            );
            self.classes.iter_mut().for_each(|class| class.runner.push(placed.clone()));
            pick.claims.iter().for_each(|claim| self.occupancy.add_claim(claim));
            self.resource_state.book(&pick.resources, PICKED);
        } else {
            self.classes.iter_mut().for_each(|class| class.runner.pop());
            pick.claims.iter().for_each(|claim| self.occupancy.remove_claim(claim));
            self.resource_state.release(&pick.resources, PICKED);
        }
    }

    /// Puts a running job back into the search's state, or removes it. Its devices stay taken either way,
    /// because Kubernetes frees those only some time after the pods have gone.
    pub(super) fn set_present(&mut self, PodVictim { allocated, pods, .. }: &PodVictim, present: bool) {
        if present {
            self.resource_state.book(&allocated.resources, allocated.interval)
        } else {
            self.resource_state.release(&allocated.resources, allocated.interval)
        }
        for position in pods.clone() {
            self.occupancy.count_pod(
                self.state.graph(),
                &self.pod_state.occupants[position],
                if present { 1 } else { -1 },
            );
            for class in &mut self.classes {
                class.runner.set_present(position, present);
            }
        }
    }

    pub(super) fn grant(&self, found: &Found) -> Grant {
        let mut resources = found.iter().flat_map(|pick| &pick.resources).copied().collect();
        self.state.graph().normalize(&mut resources);
        let mut task_slots = Vec::new();
        for (&(pod, _), pick) in self.order.iter().zip(found) {
            task_slots.push(TaskSlots { node: self.nodes[pick.position].id, part: pod as u16, count: 1 });
        }
        task_slots.sort_by_key(|slots| slots.part);
        let claims = BTreeMap::from_iter(
            found.iter().flat_map(|pick| &pick.claims).map(|claim| (&claim.claim, claim)),
        );
        Grant {
            attempt: self.queued.attempt,
            resources,
            task_slots,
            claims: claims.into_values().cloned().collect(),
        }
    }
}

impl<'a> PodClass<'a> {
    /// `running` has the other pods that count, which are the first of [`PodState::pods`].
    fn new(
        state: &'a PassState,
        pod_state: &'a PodState,
        queued: &QueuedJob,
        pod: &'a Pod,
        nodes: &[SearchNode<'a>],
        running: &'a [Allocation],
    ) -> Self {
        let graph = &**state.graph();
        let pod_to_place = PodToPlace {
            info: pod.info.clone(),
            constraints: pod.constraints.clone(),
            hosts: pod_state.hosts.clone(),
        };
        let mut job = Allocation::new(queued.attempt.job, queued.spec.clone(), Vec::new());
        job.pod_to_place = Some(Arc::new(pod_to_place));
        let mut scorer = Scorer::new(graph, pod, nodes);
        if let Some(scorer) = &mut scorer {
            for Occupant { node, info, .. } in &pod_state.occupants[..running.len()] {
                if let Some(host) = pod_state.hosts.get(node) {
                    scorer.count(info, host, 1);
                }
            }
        }
        let (needs, unknown) = graph.pod_amounts(&pod.info);
        let runner = PluginRunner::new(&state.plugins, graph, job, running);
        Self { pod, needs, sizes: graph.pod_sizes(&pod.info).collect(), unknown, runner, scorer }
    }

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
    let when = StartTime::Now { until: state.now.after(spec.limit) };
    let blocking = state.advance_reservations.all.iter().filter(|reservation| reservation.bars(*user, when));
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
