//! Nodes coming, going and being drained.

use serde::{Deserialize, Serialize};

use super::{Ledger, Node, Refusal, StateChange, Subject};
use crate::agent::{Identity, Join, Report};
use crate::graph::{ResourceUnits, VertexId};
use crate::job::Outcome;
use crate::matcher::Change;
use crate::version::Version;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeChange {
    /// Makes an agent the only one that gets a node's orders.
    Admit(String, Identity),
    /// These nodes are silent, or no longer.
    SetSuspect(Vec<String>, bool),
    /// An admin vouches that nothing runs on these nodes any more.
    Dead(Vec<String>),
    /// How a node's hardware falls short of the inventory, if it does.
    Shortfall(String, Option<String>),
}

impl Ledger {
    /// Edits a node, and tells its agent if the edit says that it changed something.
    pub(super) fn touch(&mut self, id: VertexId, edit: impl FnOnce(&mut Node) -> bool) {
        let Some(node) = self.nodes.get_mut(&id) else { return };
        if edit(node) && std::mem::replace(&mut node.version, self.index) != self.index {
            self.events.push(StateChange::Orders(id));
        }
    }

    /// Makes the machine agree with a node's record on whether it takes work.
    pub(super) fn mark(&mut self, id: VertexId) {
        let (Some(machine), Some(node)) = (&self.resource_state, self.nodes.get(&id)) else { return };
        let down = !self.takes_work(id, node) || machine.graph()[id].down != 0;
        if down != (machine.down(id) != 0) {
            self.change(Change::Marked { what: ResourceUnits { vertex: id, units: 1 }, down });
        }
    }

    /// Whether something is there to run what a node is granted.
    pub(super) fn is_attended(&self, id: VertexId) -> bool {
        self.has_joined(id) || self.host(id).is_some()
    }

    pub(super) fn takes_work(&self, id: VertexId, node: &Node) -> bool {
        self.is_attended(id) && node.drained.is_none() && !node.is_suspect
    }

    pub(super) fn change_nodes(&mut self, change: &NodeChange) -> Result<(), Refusal> {
        match change {
            NodeChange::Admit(name, agent) => self.admit(self.node_id(name)?, *agent)?,
            NodeChange::SetSuspect(names, is_suspect) => {
                for id in self.node_ids(names)? {
                    self.set_suspect(id, *is_suspect);
                }
            }
            NodeChange::Dead(names) => {
                for id in self.node_ids(names)? {
                    self.event_log.record(Subject::Node(self.name(id)), "declared dead");
                    self.lose(id);
                    self.end_all_cut_offs(|own| own.node == id);
                }
            }
            NodeChange::Shortfall(name, reason) => {
                let id = self.node_id(name)?;
                if self.nodes.get(&id).is_some_and(|node| node.drained.is_none() || node.is_short) {
                    self.set_drained(id, reason.clone());
                    self.nodes.entry(id).and_modify(|node| node.is_short = reason.is_some());
                }
            }
        }
        Ok(())
    }

    /// Refuses an agent that has no records of the node's jobs, since it would start them a second time.
    pub fn check_admission(&self, id: VertexId, agent: Identity) -> Result<(), Refusal> {
        let Some(node) = self.nodes.get(&id) else { return Ok(()) };
        let has_jobs = node.attempts.iter().any(|&attempt| !self.is_external(attempt));
        // Just after an upgrade, the ledger does not know the node's agent yet.
        let is_another = node.agent.map_or(agent.is_new, |old| old.disk != agent.disk);
        if has_jobs && is_another {
            let name = self.name(id);
            return Err(Refusal::Invalid(format!(
                "{name} has jobs from an agent with another `data_dir`; this one waits until that is lost, \
                 or until an admin runs `berth node dead {name}`"
            )));
        }
        Ok(())
    }

    fn admit(&mut self, id: VertexId, agent: Identity) -> Result<(), Refusal> {
        self.check_admission(id, agent)?;
        let old = self.nodes.get(&id).and_then(|node| node.agent);
        // An agent with other records may run what the ledger has dropped, so it must join afresh.
        if old.is_some_and(|old| old.disk != agent.disk) {
            self.lose(id);
            let index = self.index;
            self.nodes.entry(id).and_modify(|node| node.lost_at = Some(index));
        }
        self.touch(id, |node| node.agent.replace(agent) != Some(agent));
        Ok(())
    }

    fn set_suspect(&mut self, id: VertexId, is_suspect: bool) {
        let Some(node) = self.nodes.get_mut(&id).filter(|node| node.is_up()) else { return };
        if std::mem::replace(&mut node.is_suspect, is_suspect) != is_suspect {
            self.event_log.record(Subject::Node(self.name(id)), if is_suspect { "suspect" } else { "up" });
            self.mark(id);
        }
    }

    /// The reason of an earlier drain stays, since it may be an admin's.
    pub(super) fn drain_for_fault(&mut self, id: VertexId, reason: String) {
        let has_reason = self.nodes.get(&id).is_some_and(|node| node.drained.is_some() && !node.is_short);
        if !has_reason || self.version < Version(2) {
            self.set_drained(id, Some(reason));
        }
    }

    pub(super) fn set_drained(&mut self, id: VertexId, reason: Option<String>) {
        if self.nodes.get(&id).is_some_and(|node| node.drained != reason) {
            let text = reason.as_ref().map_or("undrained".into(), |reason| format!("drained: {reason}"));
            self.event_log.record(Subject::Node(self.name(id)), text);
        }
        if let Some(node) = self.nodes.get_mut(&id) {
            node.drained = reason;
            node.is_short = false;
        }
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
        let disk = node.agent.map(|agent| agent.disk);
        let has_moved = node.address.as_ref() != Some(&join.address);
        if !node.is_up() {
            self.event_log.record(Subject::Node(self.name(id)), "up");
        }
        // The other nodes of its jobs need its new address.
        for attempt in node.attempts.clone() {
            self.touch_members(attempt);
        }
        self.touch(id, |node| node.address.replace(join.address.clone()).as_ref() != Some(&join.address));
        if has_moved {
            self.note_new_address(id);
        }
        self.receive_report(id);
        match &join.node_error {
            Some(fault) => self.drain_for_fault(id, fault.clone()),
            None => self.mark(id),
        }
        self.clear_suspect(id);
        self.end_all_cut_offs(|own| own.node == id && own.disk.is_none_or(|own| Some(own) == disk));
    }

    pub(super) fn lose(&mut self, id: VertexId) {
        let Some(node) = self.nodes.get(&id).filter(|node| node.is_up()) else { return };
        let own = node.attempts.iter().copied().filter(|&attempt| !self.is_external(attempt));
        let attempts = Vec::from_iter(own);
        let index = self.index;
        self.touch(id, |node| {
            node.address = None;
            node.lost_at = Some(index);
            node.is_suspect = false;
            true
        });
        self.event_log.record(Subject::Node(self.name(id)), "down");
        self.incarnation.unheard.remove(&id);
        self.mark(id);
        for attempt in attempts {
            self.set_outcome(
                attempt,
                Outcome::NodeLost,
                Some(format!("{} stopped answering", self.name(id))),
            );
            self.cut_off(attempt, id);
            self.add_suspect(attempt, id);
            self.release_member(attempt, id);
        }
        self.review_shares_near(id);
    }
}
