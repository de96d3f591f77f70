//! The ledger as a list of records. Whatever can be derived is left out, and derived again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::records::EnvironmentId;
use super::{Job, Ledger, Node, RequestKey, Response, Share, ShareId};
use crate::graph::{Hold, Inventory, VertexId};
use crate::job::{Environment, State};
use crate::shard::Change;
use crate::time::{Term, Timestamp};

/// One piece of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(Item);

/// Stored: add variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Item {
    Counters { index: u64, now: Timestamp, last_job: u64 },
    Inventory(Inventory),
    Node(VertexId, Node),
    Environment(EnvironmentId, Arc<Environment>),
    Job(Arc<Job>),
    Share(ShareId, Share),
    Request(RequestKey, Timestamp, Response),
}

impl Ledger {
    pub fn records(&self) -> impl Iterator<Item = Record> {
        std::iter::once(Item::Counters { index: self.index, now: self.now, last_job: self.last_job })
            .chain(self.graph().map(|graph| Item::Inventory(graph.inventory().clone())))
            .chain(self.nodes.iter().map(|(&id, node)| Item::Node(id, node.clone())))
            .chain(
                self.environments.iter().map(|(id, environment)| Item::Environment(id, environment.clone())),
            )
            .chain(self.active.values().map(|job| Item::Job(Arc::new(job.clone()))))
            .chain(self.finished.values().cloned().map(Item::Job))
            .chain(self.shares.iter().map(|(&id, share)| Item::Share(id, share.clone())))
            .chain(
                self.requests.values().map(|(key, at, response)| Item::Request(*key, *at, response.clone())),
            )
            .map(Record)
    }

    pub fn restore(records: impl IntoIterator<Item = Record>) -> Result<Self, String> {
        let mut ledger = Self::default();
        for Record(item) in records {
            if !item
                .vertices()
                .into_iter()
                .all(|vertex| ledger.graph().is_ok_and(|graph| graph.contains(vertex)))
            {
                return Err("a record names a resource that the inventory lacks".into());
            }
            ledger.restore_item(item)?;
        }
        let bookings: Vec<_> =
            ledger.bookings().map(|(_, holds, term)| Change::Booked(holds.to_vec(), term)).collect();
        bookings.into_iter().for_each(|booking| ledger.change(booking));
        ledger.events.clear();
        Ok(ledger)
    }

    fn restore_item(&mut self, item: Item) -> Result<(), String> {
        match item {
            Item::Counters { index, now, last_job } => {
                (self.index, self.now, self.last_job) = (index, now, last_job)
            }
            Item::Inventory(inventory) => self.install(&inventory).map_err(|refusal| refusal.to_string())?,
            Item::Node(id, node) => {
                self.nodes.insert(id, node);
                self.mark(id);
            }
            Item::Environment(id, environment) => _ = self.environments.intern(&environment, id),
            Item::Job(job) if job.state == State::Finished => {
                self.history.insert((job.ended, job.id));
                self.finished.insert(job.id, job);
            }
            Item::Job(job) => {
                self.environments.hold(job.environment);
                self.active.insert(job.id, Arc::unwrap_or_clone(job));
            }
            Item::Share(id, share) => _ = self.shares.insert(id, share),
            Item::Request(key, at, response) => {
                _ = self.requests.insert((key.user, key.id), (key, at, response))
            }
        }
        Ok(())
    }

    /// Everything that is held, by the records alone. The holder is `None` for quarantine.
    pub(super) fn bookings(&self) -> impl Iterator<Item = (Option<&Job>, &[Hold], Term)> {
        let runs = self
            .active
            .values()
            .flat_map(|job| job.own_holds().map(move |(holds, term)| (Some(job), holds, term)));
        runs.chain(self.shares.iter().map(|(id, share)| {
            (self.active.get(&id.attempt.job).filter(|_| share.is_the_jobs()), &*share.holds, share.term)
        }))
    }
}

impl Job {
    /// What it holds, less its SSD shares.
    pub(super) fn own_holds(&self) -> impl Iterator<Item = (&[Hold], Term)> {
        self.run.iter().flat_map(|run| {
            run.members
                .values()
                .map(|member| &*member.holds)
                .chain([&*run.brokerless])
                .map(|holds| (holds, run.term))
        })
    }
}

impl Item {
    fn vertices(&self) -> Vec<VertexId> {
        let of = |holds: &[Hold]| holds.iter().map(|hold| hold.vertex).collect::<Vec<_>>();
        match self {
            Self::Node(id, _) => vec![*id],
            Self::Job(job) => job
                .own_holds()
                .flat_map(|(holds, _)| of(holds))
                .chain(of(&job.granted))
                .chain(job.held_nodes())
                .chain(job.nodes.clone())
                .collect(),
            Self::Share(id, share) => of(&share.holds)
                .into_iter()
                .chain([id.rack])
                .chain(share.keeper)
                .chain(share.suspects.clone())
                .collect(),
            Self::Counters { .. } | Self::Inventory(_) | Self::Environment(..) | Self::Request(..) => {
                Vec::new()
            }
        }
    }
}
