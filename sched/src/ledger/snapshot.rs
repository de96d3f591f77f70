//! The ledger as a list of records. Whatever can be derived is left out, and derived again.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::foreign::FOR_GOOD;
use super::incarnation::Incarnation;
use super::records::EnvironmentId;
use super::{
    Account, Foreign, Job, Ledger, Members, Node, RequestKey, Reservation, Response, Share, ShareId,
};
use crate::graph::{Hold, Inventory, VertexId};
use crate::job::{Environment, JobId, Spec, State, Uid};
use crate::queue::{Queues, Settings};
use crate::shard::Change;
use crate::time::{Term, Timestamp};

/// One piece of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(Item);

/// Stored: add variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Item {
    Counters {
        index: u64,
        now: Timestamp,
        last_job: u64,
    },
    Inventory(Inventory),
    Node(VertexId, Node),
    Environment(EnvironmentId, Arc<Environment>),
    Job(Arc<Job>),
    Share(ShareId, Share),
    Request(RequestKey, Timestamp, Response),
    /// Of the jobs that follow.
    Spec(Arc<Spec>),
    Rules(Settings, Arc<Queues>),
    Account(String, Uid, Account),
    Reservation(Arc<Reservation>),
    Foreign(String, Foreign),
    Members(Members),
    Incarnation(Incarnation),
}

/// Whom something is booked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Job(JobId),
    /// A preemptor, which does not hold it yet.
    Claim(JobId),
    Quarantine,
    Foreign,
}

impl Ledger {
    pub fn records(&self) -> impl Iterator<Item = Record> {
        let mut last: Option<Arc<Spec>> = None;
        let with_spec = move |job: Arc<Job>| {
            let is_new = last.replace(job.spec.clone()).is_none_or(|last| last != job.spec);
            is_new.then(|| Item::Spec(job.spec.clone())).into_iter().chain([Item::Job(job)])
        };
        let jobs = self.active.values().cloned().map(Arc::new).chain(self.finished.values().cloned());
        let accounts = self.accounts.iter().flat_map(|(queue, users)| {
            users.iter().map(|(&user, account)| Item::Account(queue.clone(), user, account.clone()))
        });
        std::iter::once(Item::Counters { index: self.index, now: self.now, last_job: self.last_job })
            .chain([
                Item::Rules(self.settings.clone(), self.queues.clone()),
                Item::Members(self.members.clone()),
            ])
            .chain((self.incarnation.index > 0).then(|| Item::Incarnation(self.incarnation.clone())))
            .chain(self.graph().map(|graph| Item::Inventory(graph.inventory().clone())))
            .chain(self.nodes.iter().map(|(&id, node)| Item::Node(id, node.clone())))
            .chain(
                self.environments.iter().map(|(id, environment)| Item::Environment(id, environment.clone())),
            )
            .chain(jobs.flat_map(with_spec))
            .chain(accounts)
            .chain(self.reservations().cloned().map(Item::Reservation))
            .chain(self.foreign.iter().map(|(key, foreign)| Item::Foreign(key.clone(), foreign.clone())))
            .chain(self.shares.iter().map(|(&id, share)| Item::Share(id, share.clone())))
            .chain(
                self.requests.values().map(|(key, at, response)| Item::Request(*key, *at, response.clone())),
            )
            .map(Record)
    }

    pub fn restore(records: impl IntoIterator<Item = Record>) -> Result<Self, String> {
        let (mut ledger, mut spec) = (Self::default(), Arc::default());
        for Record(item) in records {
            if !item
                .vertices()
                .into_iter()
                .all(|vertex| ledger.graph().is_ok_and(|graph| graph.contains(vertex)))
            {
                return Err("a record names a resource that the inventory lacks".into());
            }
            ledger.restore_item(item, &mut spec)?;
        }
        let bookings: Vec<_> =
            ledger.bookings().map(|(_, holds, term)| Change::Booked(holds.to_vec(), term)).collect();
        bookings.into_iter().for_each(|booking| ledger.change(booking));
        ledger.overcommitted =
            ledger.nodes.keys().copied().filter(|&node| !ledger.overcommit(node).is_empty()).collect();
        ledger.events.clear();
        Ok(ledger)
    }

    fn restore_item(&mut self, item: Item, spec: &mut Arc<Spec>) -> Result<(), String> {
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
            Item::Incarnation(incarnation) => self.incarnation = incarnation,
            Item::Spec(next) => *spec = next,
            Item::Job(job) => self.restore_job(Job { spec: spec.clone(), ..Arc::unwrap_or_clone(job) }),
            Item::Rules(settings, queues) => (self.settings, self.queues) = (settings, queues),
            Item::Account(queue, user, account) => {
                _ = self.accounts.entry(queue).or_default().insert(user, account)
            }
            Item::Reservation(own) => _ = self.reservations.insert(own.name.clone(), own),
            Item::Foreign(key, foreign) => _ = self.foreign.insert(key, foreign),
            Item::Members(members) => self.members = members,
            Item::Share(id, share) => _ = self.shares.insert(id, share),
            Item::Request(key, at, response) => {
                _ = self.requests.insert((key.user, key.id), (key, at, response))
            }
        }
        Ok(())
    }

    fn restore_job(&mut self, job: Job) {
        if job.state == State::Finished {
            self.history.insert((job.ended, job.id));
            self.arrays.extend(job.array.is_some().then_some(job.id));
            self.finished.insert(job.id, Arc::new(job));
            return;
        }
        self.holding.extend(job.run.is_some().then_some((job.spec.urgency, job.id)));
        self.claims.extend(job.claim.is_some().then_some(job.id));
        job.counted().into_iter().for_each(|size| self.load.add(&job.spec.queue, job.user, size));
        self.enrol(job);
    }

    /// Everything that is booked, by the records alone.
    pub(super) fn bookings(&self) -> impl Iterator<Item = (Owner, &[Hold], Term)> {
        let jobs = self.active.values().flat_map(|job| {
            let claim = job.claim.iter().map(|claim| (Owner::Claim(job.id), &*claim.grant.holds, claim.term));
            job.own_holds().map(|(holds, term)| (Owner::Job(job.id), holds, term)).chain(claim)
        });
        let shares = self.shares.iter().map(|(id, share)| {
            let is_held = share.is_the_jobs() && self.active.contains_key(&id.attempt.job);
            (if is_held { Owner::Job(id.attempt.job) } else { Owner::Quarantine }, &*share.holds, share.term)
        });
        let taken = self.nodes.values().filter(|node| !node.taken.is_empty());
        jobs.chain(shares).chain(taken.map(|node| (Owner::Foreign, &*node.taken, FOR_GOOD)))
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
            Self::Node(id, node) => [of(&node.taken), vec![*id]].concat(),
            Self::Reservation(reservation) => of(&reservation.nodes),
            Self::Foreign(_, foreign) => vec![foreign.node],
            Self::Job(job) => job
                .own_holds()
                .flat_map(|(holds, _)| of(holds))
                .chain(of(&job.granted))
                .chain(job.claim.iter().flat_map(|claim| of(&claim.grant.holds)))
                .chain(job.held_nodes())
                .chain(job.nodes.clone())
                .collect(),
            Self::Share(id, share) => of(&share.holds)
                .into_iter()
                .chain([id.rack])
                .chain(share.keeper)
                .chain(share.suspects.clone())
                .collect(),
            Self::Counters { .. }
            | Self::Inventory(_)
            | Self::Incarnation(_)
            | Self::Environment(..)
            | Self::Request(..)
            | Self::Spec(_)
            | Self::Rules(..)
            | Self::Members(_)
            | Self::Account(..) => Vec::new(),
        }
    }
}
