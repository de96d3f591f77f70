//! Checks whether one node suits one pod, and says why not.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::devices::{Offer, Unmet};
use super::search::{Pick, Search, SearchNode};
use super::{Nominee, allocation};
use crate::graph::{Amounts, ResourceType, ResourceUnits, Sharing, VertexId};
use crate::job::JobId;
use crate::pods::{ClaimGrant, Pod, Taint};

/// Why a node does not suit a pod.
pub(super) enum Mismatch<'a> {
    Plain(&'a str),
    Taint(&'a Taint),
    Short(ResourceType),
    Unknown(&'a str),
    Plugin,
    Claim(Unmet<'a>),
    /// The node lacks the rack, the switch or the label that the job's pods are to share.
    NoDomain,
    /// The node is in another rack or switch than the job's other pods.
    OtherDomain,
    /// The room is kept for this earlier job or, with `None`, for a pod that another scheduler has nominated.
    Kept(Option<JobId>),
}

impl<'a> Search<'a> {
    /// What the pod at position `turn` in the search's order would get on the node at `position`, or why that
    /// node does not suit. The pod must fit both with and without the pods for which the node keeps room.
    pub(super) fn fit(&mut self, turn: usize, position: usize) -> Result<Pick, Mismatch<'a>> {
        let pick = self.fit_beside(turn, position, &Amounts::default())?;
        let node = self.nodes[position].id;
        let nominees = self.pod_state.nominees.get(&node).into_iter().flatten();
        let nominees: Vec<&Nominee> =
            nominees.filter(|nominee| nominee.priority >= self.gang.priority).collect();
        let Some(last) = nominees.last() else { return Ok(pick) };

        let graph = self.state.graph();
        let (_, class) = self.order[turn];
        let mut kept = Amounts::default();
        for Nominee { occupant, .. } in &nominees {
            kept.add(&graph.pod_amounts(&occupant.info).0);
            self.occupancy.count_pod(graph, occupant, 1);
            self.classes[class].runner.push(allocation(
                graph,
                (JobId(0), &self.queued.spec),
                &occupant.info,
                node,
            ));
        }
        let pick = self.fit_beside(turn, position, &kept);
        for Nominee { occupant, .. } in &nominees {
            self.occupancy.count_pod(graph, occupant, -1);
            self.classes[class].runner.pop();
        }
        pick.map_err(|_| Mismatch::Kept(last.job))
    }

    /// Does as [`Self::fit`], but leaves the amounts `kept` free on the node, and knows of no nominated pod.
    fn fit_beside(&mut self, turn: usize, position: usize, kept: &Amounts) -> Result<Pick, Mismatch<'a>> {
        let &SearchNode { id, host, exclusion } = &self.nodes[position];
        let graph = self.state.graph();
        let (pod, class) = self.order[turn];
        let pod = &self.gang.pods[pod];
        if let Some(why) = exclusion {
            return Err(Mismatch::Plain(why));
        }
        if let Some(taint) = pod.constraints.untolerated_taint(host) {
            return Err(Mismatch::Taint(taint));
        }
        if !pod.constraints.selects(|| graph[id].name(), host) {
            return Err(Mismatch::Plain("not matching its node selector or affinity"));
        }
        if self.gang.same.is_some() {
            let domain = self.domain_of(id).ok_or(Mismatch::NoDomain)?;
            if self.anchor.is_some_and(|anchor| self.domain_of(anchor) != Some(domain)) {
                return Err(Mismatch::OtherDomain);
            }
        }
        if let Some(name) = self.classes[class].unknown {
            return Err(Mismatch::Unknown(name));
        }
        let mut resources = self.node_resources(class, position, kept)?;
        if pod.constraints.ssd > 0 {
            let ssd =
                if graph.is_in_its_rack(id, host) { self.rack_ssd(id, pod.constraints.ssd) } else { None };
            resources.extend(ssd.ok_or(Mismatch::Plain("short of SSD in the rack"))?);
            graph.normalize(&mut resources);
        }
        if !self.classes[class].runner.allows(id) {
            return Err(Mismatch::Plugin);
        }
        Ok(Pick { position, resources, claims: self.claims(pod, position)? })
    }

    /// The resources that a pod of `class` would get from the pools of the node at `position`.
    fn node_resources(
        &self,
        class: usize,
        position: usize,
        kept: &Amounts,
    ) -> Result<Vec<ResourceUnits>, Mismatch<'a>> {
        let &SearchNode { id, host, .. } = &self.nodes[position];
        let graph = self.state.graph();
        let class = &self.classes[class];
        let available = |vertex| self.resource_state.shard_of(vertex).available(vertex, self.when);
        let resources = graph.pod_resources(id, &class.needs).map_err(Mismatch::Short)?;
        if let Some(pool) = self.resource_state.obstacle(&resources, self.when) {
            if graph.ancestors(id).any(|vertex| available(vertex) == 0) {
                return Err(Mismatch::Plain("drained or unavailable"));
            }
            return Err(Mismatch::Short(graph[pool].kind));
        }
        let left = |kind| graph.pool(id, kind).map_or(0, available).saturating_sub(kept.get(kind));
        if let Some((kind, _)) =
            class.needs.iter().find(|&(kind, need)| kept.get(kind) > 0 && left(kind) < need)
        {
            return Err(Mismatch::Short(kind));
        }
        for &(kind, bytes) in &class.sizes {
            let needed = bytes.saturating_add(self.occupancy.unbooked_bytes(id, kind));
            if graph.free_bytes(host, kind, left(kind)).is_some_and(|free| free < needed) {
                return Err(Mismatch::Short(kind));
            }
        }
        Ok(resources)
    }

    /// What a pod's claims would get on the node at `position`.
    fn claims(&self, pod: &'a Pod, position: usize) -> Result<Vec<ClaimGrant>, Mismatch<'a>> {
        let &SearchNode { id, host, .. } = &self.nodes[position];
        let name = || self.state.graph()[id].name();
        let claims = &pod.claims;
        if let Some(rule) = claims.rules.iter().find(|rule| !rule.nodes.matches(name, host)) {
            return Err(Mismatch::Plain(&rule.mismatch));
        }
        if self.occupancy.has_exclusive_conflict(&claims.volumes) {
            return Err(Mismatch::Plain("ruled out by another pod's use of its ReadWriteOncePod claim"));
        }
        if self.occupancy.exceeds_attach_limit(id, host, &claims.volumes) {
            return Err(Mismatch::Plain("at the limit of attached volumes"));
        }
        if claims.unallocated.is_empty() {
            return Ok(Vec::new());
        }
        let name = name();
        let slices = self.pod_state.slices.reached_by(&name, host);
        let offer = Offer { name: &name, host, slices, occupancy: self.occupancy, is_idle: self.is_idle() };
        offer.choose(&claims.unallocated).map_err(Mismatch::Claim)
    }

    /// Picks `bytes` of free SSD in a node's rack. Returns `None` if the rack has too little.
    fn rack_ssd(&self, node: VertexId, bytes: u64) -> Option<Vec<ResourceUnits>> {
        let graph = self.state.graph();
        let kind = graph.type_named("ssd")?;
        let rack = graph.rack_of(node)?;
        let needed = bytes.div_ceil(graph.base_unit_bytes(kind)?);
        let mut wanted = needed;
        let mut free = 0;
        let mut resources = Vec::new();
        let is_ssd =
            |&vertex: &VertexId| graph[vertex].kind == kind && graph[vertex].sharing != Sharing::Branch;
        for vertex in graph.children(rack).iter().copied().filter(is_ssd) {
            let available = self.resource_state.shard_of(vertex).available(vertex, self.when);
            let units = graph[vertex].portion(available, wanted);
            if units != 0 {
                resources.push(ResourceUnits { vertex, units });
            }
            free += graph[vertex].amount(available);
            wanted = wanted.saturating_sub(graph[vertex].amount(units));
        }
        let kept = self.pod_state.kept_ssd.get(&rack).map_or(0, |kept| kept.get(kind));
        (wanted == 0 && free.saturating_sub(kept) >= needed).then_some(resources)
    }

    /// Says, for users, why no node suits the pod at position `turn` in the search's order: how many nodes
    /// each of the six commonest causes rules out.
    pub(super) fn explain(&mut self, turn: usize) -> String {
        let (pod, _) = self.order[turn];
        let mut causes = BTreeMap::<_, usize>::new();
        for position in 0..self.nodes.len() {
            *causes.entry(self.cause(turn, position)).or_default() += 1;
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

    /// Words for why the node at `position` does not suit a pod, to follow a number of nodes.
    fn cause(&mut self, turn: usize, position: usize) -> String {
        let graph = self.state.graph();
        let Err(mismatch) = self.fit(turn, position) else { return "already ruled out".to_owned() };
        let same = self.gang.same.as_deref().unwrap_or_default();
        match mismatch {
            Mismatch::Plain(text) => text.to_owned(),
            Mismatch::Taint(taint) if taint.key == Taint::CORDON => "cordoned".to_owned(),
            Mismatch::Taint(taint) => format!("with the untolerated taint {taint}"),
            Mismatch::Short(kind) => format!("short of {}", graph.type_name(kind)),
            Mismatch::Unknown(name) => format!("short of {name}"),
            Mismatch::Plugin => {
                let node = graph.all_of(self.nodes[position].id);
                format!("ruled out by {}", self.classes[self.order[turn].1].runner.blocking_rules(&[node]))
            }
            Mismatch::Claim(Unmet::Short(claim)) => format!("short of {}", claim.needs.description),
            Mismatch::Claim(Unmet::Unsupported(claim, feature)) => {
                format!("with {} that use {feature}, which berth does not implement", claim.needs.description)
            }
            Mismatch::Claim(Unmet::Error(claim, why)) => {
                format!("where choosing {} fails: {why}", claim.needs.description)
            }
            Mismatch::NoDomain => format!("without the `{same}` that its group must share"),
            Mismatch::OtherDomain => format!("outside the one `{same}` of its group"),
            Mismatch::Kept(Some(job)) | Mismatch::Claim(Unmet::Kept(job)) => {
                format!("with room kept for job {job}")
            }
            Mismatch::Kept(None) => "with room kept for a nominated pod".to_owned(),
        }
    }
}
