//! Chooses among the placements that a job could have: in one rack or switch if it asks for that, on the
//! nodes that its pods prefer, and in as few racks as will hold it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::search::{Among, Found, MAX_BACKTRACKING_CHECKS, Search};
use crate::graph::VertexId;

/// After this many node checks, the search stops restarting from other topology domains.
const MAX_RESTART_CHECKS: usize = 1_000_000;

/// What the nodes of a job that asks for one rack, switch or label value have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Domain<'a> {
    Vertex(VertexId),
    Label(&'a str),
}

/// Divides nodes by a key. The groups come in the order of their first nodes.
fn group_by<K: Ord>(positions: &[usize], key: impl Fn(usize) -> K) -> Vec<Vec<usize>> {
    let mut numbers = BTreeMap::new();
    let mut groups = Vec::<Vec<usize>>::new();
    for &position in positions {
        let number = *numbers.entry(key(position)).or_insert(groups.len());
        groups.resize(groups.len().max(number + 1), Vec::new());
        groups[number].push(position);
    }
    groups
}

impl<'a> Search<'a> {
    /// A node's rack, switch or label value, whichever the job wants its nodes to share.
    pub(super) fn domain_of(&self, node: VertexId) -> Option<Domain<'a>> {
        let graph = self.state.graph();
        match self.gang.same.as_deref()? {
            "rack" => graph.rack_of(node).map(Domain::Vertex),
            "switch" => graph.leaf_switch_of(node).map(Domain::Vertex),
            label => Some(Domain::Label(self.pod_state.hosts.get(&node)?.labels.get(label)?)),
        }
    }

    /// Finds the best placement. The error describes the first dead end, for users.
    pub(super) fn place(&mut self) -> Result<Found, String> {
        let mut order = Vec::from_iter(0..self.nodes.len());
        self.sort_by_preference(&mut order);
        let found = self.find(&order)?;
        if let Some(first) = found.first().filter(|_| self.gang.same.is_some()) {
            let domain = self.domain_of(self.nodes[first.position].id);
            order.retain(|&position| self.domain_of(self.nodes[position].id) == domain);
        }
        let has_scores = self.classes.iter().any(|class| class.scorer.is_some());
        if found.len() > 1 && (has_scores || self.racks_of(&found) > 1) {
            order = self.by_fewest_racks(&order);
            self.sort_by_preference(&mut order);
        } else if !has_scores {
            return Ok(found);
        }
        let better = self.run(if has_scores { Among::Best(&order) } else { Among::InOrder(&order) }, 0, None);
        Ok(better
            .filter(|better| has_scores || self.racks_of(better) < self.racks_of(&found))
            .unwrap_or(found))
    }

    /// Finds any placement, with backtracking and restarts. It tries the nodes in this order.
    pub(super) fn find(&mut self, order: &[usize]) -> Result<Found, String> {
        let mut reason = String::new();
        let found = self.run(Among::InOrder(order), MAX_BACKTRACKING_CHECKS, Some(&mut reason));
        found.or_else(|| self.try_each_domain(order)).ok_or(reason)
    }

    /// Repeats the search in each domain in turn if the job wants only one. For a job with pod affinity, it
    /// repeats the search with the first pod in each topology domain, since that decides where the other pods
    /// can go.
    fn try_each_domain(&mut self, order: &[usize]) -> Option<Found> {
        if self.gang.pods.len() < 2 {
            return None;
        }
        let wants_one = self.gang.same.is_some();
        let domains = if wants_one {
            group_by(order, |position| self.domain_of(self.nodes[position].id))
        } else {
            let peers = self.gang.pods.iter().find_map(|pod| pod.constraints.near.first())?;
            group_by(order, |position| self.nodes[position].host.labels.get(&peers.topology))
        };
        let max_checks = self.checks + MAX_RESTART_CHECKS;
        for nodes in &domains {
            if self.checks >= max_checks {
                break;
            }
            let found = match wants_one {
                true => self.run(Among::InOrder(nodes), MAX_BACKTRACKING_CHECKS / domains.len(), None),
                false => self.run(Among::First(nodes), 0, None),
            };
            if found.is_some() {
                return found;
            }
        }
        None
    }

    /// Puts first the nodes that the job's first pod prefers for their own sake. Equal nodes keep their
    /// order.
    fn sort_by_preference(&self, order: &mut [usize]) {
        if let Some(scorer) = self.classes.iter().find_map(|class| class.scorer.as_ref()) {
            order.sort_by_key(|&position| Reverse(scorer.fixed(position)));
        }
    }

    fn racks_of(&self, found: &Found) -> usize {
        BTreeSet::from_iter(found.iter().map(|pick| self.state.graph().rack_of(self.nodes[pick.position].id)))
            .len()
    }

    /// These nodes rack by rack, starting with the racks that hold the most of the job's pods.
    fn by_fewest_racks(&mut self, order: &[usize]) -> Vec<usize> {
        let racks = group_by(order, |position| self.state.graph().rack_of(self.nodes[position].id));
        let mut room = vec![0; racks.len()];
        for (rack, room) in racks.iter().zip(&mut room) {
            let holds_all = self.run(Among::InOrder(rack), 0, None).is_some();
            *room = self.most_placed;
            if holds_all {
                break;
            }
        }
        let mut racks = Vec::from_iter(racks.into_iter().zip(room));
        racks.sort_by_key(|(_, room)| Reverse(*room));
        racks.into_iter().flat_map(|(nodes, _)| nodes).collect()
    }
}
