//! Accounts for every resource: capacity = free + allocated + foreign + unavailable.

use std::collections::BTreeMap;

use super::bookings::Owner;
use super::{Job, Ledger, Refusal};
use crate::amounts::Amounts;
use crate::graph::{Form, Hold, Kind, VertexId};
use crate::job::JobId;
use crate::time::Term;
use crate::write::{Drawing, Format, Writer};

/// Amounts of one kind, in the graph's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    pub allocated: u64,
    pub foreign: u64,
    /// Idle, but drained, down, quarantined or kept for a preemptor.
    pub unavailable: u64,
    /// Foreign use that there is no room for. It is no part of the total.
    pub overcommit: u64,
}

impl Usage {
    pub fn free(self) -> u64 {
        self.total - self.allocated - self.foreign - self.unavailable
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.allocated += other.allocated;
        self.foreign += other.foreign;
        self.unavailable += other.unavailable;
        self.overcommit = self.overcommit.saturating_add(other.overcommit);
    }
}

impl Ledger {
    /// The use of each kind of leaf, and of nodes, in each rack, and under `None` outside the racks.
    pub fn usage(&self) -> Result<BTreeMap<(Option<VertexId>, Kind), Usage>, Refusal> {
        let (graph, by_vertex) = (self.graph()?, self.usage_by_vertex()?);
        let mut usage = BTreeMap::<_, Usage>::new();
        for id in graph.present().filter(|id| graph[*id].form != Form::Branch || self.nodes.contains_key(id))
        {
            *usage.entry((graph.rack_of(id), graph[id].kind)).or_default() += by_vertex[id.index()];
        }
        for node in self.overcommitted() {
            for (kind, excess) in self.overcommit(node).iter() {
                let usage = usage.entry((graph.rack_of(node), kind)).or_default();
                usage.overcommit = usage.overcommit.saturating_add(excess);
            }
        }
        Ok(usage)
    }

    pub fn draw(&self, drawing: Drawing) -> Result<String, Refusal> {
        Ok(drawing.draw(self.graph()?, &self.usage_by_vertex()?))
    }

    /// What a job was last granted, whether or not it still holds it.
    pub fn write_grant(&self, id: JobId, format: Format) -> Result<String, Refusal> {
        let (job, graph, mut text) = (self.find(id)?, self.graph()?, Vec::new());
        let started = job.started.filter(|_| job.array.is_none()).ok_or_else(|| {
            Refusal::Invalid(format!("job {id} has not been granted any resources of its own"))
        })?;
        let term = Term { start: Some(started), end: started.after(job.spec.limit) };
        Writer::for_job(format, job.slots).write(graph, &job.granted, Some(term), &mut text);
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// A node counts as allocated while any job is on it, and otherwise as foreign while anything else is.
    fn usage_by_vertex(&self) -> Result<Vec<Usage>, Refusal> {
        let machine = self.machine()?;
        let graph = machine.graph();
        let [mut held, mut taken, mut barred] = [(); 3].map(|()| vec![0; graph.vertices().len()]);
        graph.present().for_each(|id| barred[id.index()] = machine.down(id));
        for (owner, holds, _) in self.bookings() {
            let shares = match owner {
                Owner::Job(_) => &mut held,
                Owner::Foreign => &mut taken,
                Owner::Claim(_) | Owner::Quarantine => &mut barred,
            };
            for &Hold { vertex, share } in holds {
                shares[vertex.index()] = graph[vertex].with(shares[vertex.index()], share);
            }
        }
        let mut usage = vec![Usage::default(); held.len()];
        for id in graph.present() {
            let (vertex, at) = (&graph[id], id.index());
            // Nobody else can use what lies beneath an exclusive or unavailable vertex.
            for shares in [&mut held, &mut barred] {
                if vertex.parent.is_some_and(|parent| shares[parent.index()] != 0) {
                    shares[at] = vertex.everything();
                }
            }
            let node = self.nodes.get(&id);
            let used = if node.is_some_and(|node| !node.attempts.is_empty()) { 1 } else { held[at] };
            let total = vertex.amount(vertex.everything());
            let allocated = vertex.amount(used).min(total);
            let taken = if node.is_some_and(|node| !node.taken.is_empty()) { 1 & !used } else { taken[at] };
            let foreign = vertex.amount(taken).min(total - allocated);
            let unavailable = match vertex.form {
                Form::Pool => barred[at].min(total - allocated - foreign),
                _ => vertex.amount(barred[at] & !used & !taken & vertex.everything()),
            };
            usage[at] = Usage { total, allocated, foreign, unavailable, overcommit: 0 };
        }
        Ok(usage)
    }

    /// The amount of each kind of leaf that a job holds now.
    pub fn holdings(&self, job: &Job) -> Amounts {
        let (Ok(graph), mut amounts) = (self.graph(), Amounts::default()) else { return Amounts::default() };
        for hold in self.holds_of(job).filter(|hold| graph[hold.vertex].form != Form::Branch) {
            amounts.put(graph[hold.vertex].kind, graph[hold.vertex].amount(hold.share));
        }
        amounts
    }
}
