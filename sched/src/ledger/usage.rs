//! Accounts for every resource: capacity = free + allocated + unavailable.

use std::collections::BTreeMap;

use super::{Job, Ledger, Refusal};
use crate::graph::{Form, Hold, Kind, VertexId};
use crate::job::JobId;
use crate::time::Term;
use crate::write::{Drawing, Format, Writer};

/// Amounts of one kind, in the graph's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    pub allocated: u64,
    /// Idle, but drained, down or quarantined.
    pub unavailable: u64,
}

impl Usage {
    pub fn free(self) -> u64 {
        self.total - self.allocated - self.unavailable
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.allocated += other.allocated;
        self.unavailable += other.unavailable;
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
        Ok(usage)
    }

    pub fn draw(&self, drawing: Drawing) -> Result<String, Refusal> {
        Ok(drawing.draw(self.graph()?, &self.usage_by_vertex()?))
    }

    /// What a job was last granted, whether or not it still holds it.
    pub fn write_grant(&self, id: JobId, format: Format) -> Result<String, Refusal> {
        let (job, graph, mut text) = (self.job(id)?, self.graph()?, Vec::new());
        let started = job
            .started
            .ok_or_else(|| Refusal::Invalid(format!("job {id} has not been granted any resources")))?;
        let term = Term { start: Some(started), end: started.after(job.spec.limit) };
        Writer::new(format, None).write(graph, &job.granted, Some(term), &mut text);
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// A node counts as allocated while any job is on it.
    fn usage_by_vertex(&self) -> Result<Vec<Usage>, Refusal> {
        let machine = self.machine()?;
        let graph = machine.graph();
        let (mut held, mut barred) = (vec![0; graph.vertices().len()], vec![0; graph.vertices().len()]);
        graph.present().for_each(|id| barred[id.index()] = machine.down(id));
        for (job, holds, _) in self.bookings() {
            let shares = if job.is_some() { &mut held } else { &mut barred };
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
            let unavailable = match vertex.form {
                Form::Pool => barred[at].min(total - allocated),
                _ => vertex.amount(barred[at] & !used & vertex.everything()),
            };
            usage[at] = Usage { total, allocated, unavailable };
        }
        Ok(usage)
    }

    /// The amount of each kind of leaf that a job holds now.
    pub fn holdings(&self, job: &Job) -> BTreeMap<Kind, u64> {
        let Ok(graph) = self.graph() else { return BTreeMap::new() };
        let shares = self.shares_of(job.attempt()).filter(|(_, share)| share.is_the_jobs());
        let holds =
            job.own_holds().flat_map(|(holds, _)| holds).chain(shares.flat_map(|(_, share)| &share.holds));
        let mut amounts = BTreeMap::new();
        for hold in holds.filter(|hold| graph[hold.vertex].form != Form::Branch) {
            *amounts.entry(graph[hold.vertex].kind).or_default() += graph[hold.vertex].amount(hold.share);
        }
        amounts
    }
}
