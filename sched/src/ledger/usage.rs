//! Accounts for every resource: capacity = free + allocated + unavailable.

use std::collections::BTreeMap;

use super::{Job, Ledger, Refusal};
use crate::graph::{Form, Hold, Kind, VertexId};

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
    /// The use of each kind in each rack, and under `None` outside the racks. It covers leaves and
    /// nodes; a node counts as allocated while any job is on it.
    pub fn usage(&self) -> Result<BTreeMap<(Option<VertexId>, Kind), Usage>, Refusal> {
        let machine = self.machine()?;
        let graph = machine.graph();
        let (mut held, mut barred): (Vec<u64>, Vec<u64>) =
            graph.vertices().map(|id| (0, machine.down(id))).unzip();
        for (job, holds, _) in self.bookings() {
            let shares = if job.is_some() { &mut held } else { &mut barred };
            for &Hold { vertex, share } in holds {
                shares[vertex.index()] = graph[vertex].with(shares[vertex.index()], share);
            }
        }
        let mut usage = BTreeMap::<_, Usage>::new();
        for id in graph.vertices() {
            let (vertex, at) = (&graph[id], id.index());
            // Nobody else can use what lies beneath an exclusive or unavailable vertex.
            for shares in [&mut held, &mut barred] {
                if vertex.parent.is_some_and(|parent| shares[parent.index()] != 0) {
                    shares[at] = vertex.everything();
                }
            }
            let node = self.nodes.get(&id);
            if vertex.form == Form::Branch && node.is_none() {
                continue;
            }
            let used = if node.is_some_and(|node| !node.attempts.is_empty()) { 1 } else { held[at] };
            let total = vertex.amount(vertex.everything());
            let allocated = vertex.amount(used).min(total);
            let unavailable = match vertex.form {
                Form::Pool => barred[at].min(total - allocated),
                _ => vertex.amount(barred[at] & !used & vertex.everything()),
            };
            *usage.entry((graph.rack_of(id), vertex.kind)).or_default() +=
                Usage { total, allocated, unavailable };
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
