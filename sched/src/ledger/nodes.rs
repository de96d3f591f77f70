//! Nodes coming, going and being drained.

use super::{Event, Ledger, Node, Subject};
use crate::agent::{Join, Report};
use crate::graph::{Hold, VertexId};
use crate::job::Outcome;
use crate::shard::Change;

impl Ledger {
    /// Edits a node, and tells its agent if the edit says that it changed something.
    pub(super) fn touch(&mut self, id: VertexId, edit: impl FnOnce(&mut Node) -> bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if edit(node) && std::mem::replace(&mut node.version, self.index) != self.index {
            self.events.push(Event::Orders(id));
        }
    }

    /// Makes the machine agree with a node's record on whether it takes work.
    pub(super) fn mark(&mut self, id: VertexId) {
        let (Some(machine), Some(node)) = (&self.machine, self.nodes.get(&id)) else { return };
        let down = !self.is_attended(id) || node.drained.is_some() || machine.graph()[id].down != 0;
        if down != (machine.down(id) != 0) {
            self.change(Change::Marked { what: Hold { vertex: id, share: 1 }, down });
        }
    }

    /// Whether something is there to run what a node is granted.
    pub(super) fn is_attended(&self, id: VertexId) -> bool {
        self.has_joined(id) || self.host(id).is_some()
    }

    pub(super) fn set_drained(&mut self, id: VertexId, reason: Option<String>) {
        if self.nodes.get(&id).is_some_and(|node| node.drained != reason) {
            let text = reason.as_ref().map_or("undrained".into(), |reason| format!("drained: {reason}"));
            self.journal.tell(Subject::Node(self.name(id)), text);
        }
        self.nodes.entry(id).and_modify(|node| node.drained = reason);
        self.mark(id);
    }

    pub(super) fn report(&mut self, node: VertexId, report: &Report) {
        for (attempt, progress) in &report.attempts {
            self.end_if_forgotten(node, *attempt, progress);
            self.progress(node, *attempt, progress);
        }
        for (attempt, result) in &report.teardowns {
            self.torn_down(node, *attempt, result);
        }
        if let Some(join) = &report.join {
            self.join(node, join);
        }
    }

    fn join(&mut self, id: VertexId, join: &Join) {
        let Some(node) = self.nodes.get(&id).filter(|_| self.host(id).is_none()) else { return };
        // An agent that has not yet heard of its own loss may still be running what the ledger dropped.
        if join.seen < node.lost_at.unwrap_or(0).max(self.incarnation.index) {
            return;
        }
        if !node.is_up() {
            self.journal.tell(Subject::Node(self.name(id)), "up");
        }
        // The other nodes of its jobs need its new address.
        node.attempts.clone().into_iter().for_each(|attempt| self.touch_members(attempt));
        self.touch(id, |node| node.address.replace(join.address.clone()).as_ref() != Some(&join.address));
        self.hear(id);
        match &join.fault {
            Some(fault) => self.set_drained(id, Some(fault.clone())),
            None => self.mark(id),
        }
        self.clear_suspect(id);
    }

    pub(super) fn lose(&mut self, id: VertexId) {
        let Some(node) = self.nodes.get(&id).filter(|node| node.is_up()) else { return };
        let own = node.attempts.iter().copied().filter(|&attempt| !self.is_outside(attempt));
        let (attempts, index) = (Vec::from_iter(own), self.index);
        self.touch(id, |node| {
            (node.address, node.lost_at) = (None, Some(index));
            true
        });
        self.journal.tell(Subject::Node(self.name(id)), "down");
        self.incarnation.unheard.remove(&id);
        self.mark(id);
        for attempt in attempts {
            self.conclude(attempt, Outcome::NodeLost, Some(format!("{} stopped answering", self.name(id))));
            self.add_suspect(attempt, id);
            self.release_member(attempt, id);
        }
        self.review_shares_near(id);
    }
}
