//! The ledger as a list of records. Whatever can be derived is left out, and derived again.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bridge::{KubeState, PodNodes};
use super::incarnation::Incarnation;
use super::leases::Leases;
use super::records::EnvironmentId;
use super::retry_cache::Answer;
use super::{
    ApiTokens, EventLog, Foreign, Job, Ledger, Node, RequestKey, Reservation, Response, Revocations,
    SsdShare, SsdShareId, UserUsage,
};
use crate::graph::{Inventory, ResourceUnits, VertexId};
use crate::job::{Environment, JobId, Spec, State, Uid};
use crate::matcher::Change;
use crate::pods::ForeignPod;
use crate::policy::{Queues, Settings};
use crate::time::Timestamp;
use crate::version::{InItself, NewIn, Version};

/// Part of the format.
pub(super) const NUMBERED_SPECS: usize = 4096;

/// One piece of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(Item);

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
    Share(SsdShareId, SsdShare),
    Request(RequestKey, Timestamp, Response),
    /// Of the jobs that follow.
    Spec(Arc<Spec>),
    Rules(Settings, Arc<Queues>),
    Account(String, Uid, UserUsage),
    Reservation(Arc<Reservation>),
    Foreign(String, Foreign),
    Members(Revocations),
    Incarnation(Incarnation),
    /// An earlier `Spec`, by position. Positions start again after every [`NUMBERED_SPECS`] of them.
    SpecAgain(u16),
    Territory(KubeState),
    Resident(String, ForeignPod),
    Seating(JobId, PodNodes),
    Tokens(ApiTokens),
    /// Absent in the first.
    Version(#[serde(with = "InItself")] Version),
    Leases(#[serde(with = "NewIn::<2>")] Leases),
}

/// The specs that a snapshot has had so far. They count by content, so that every replica writes the same bytes.
#[derive(Default)]
struct Written {
    positions: HashMap<Arc<Spec>, u16>,
    /// A shortcut. It holds each spec, so that no other can get its address.
    by_address: HashMap<usize, (Arc<Spec>, u16)>,
    current: Option<u16>,
}

impl Written {
    /// What must come before a job that has this spec.
    fn mention(&mut self, spec: &Arc<Spec>) -> Option<Item> {
        let address = Arc::as_ptr(spec).addr();
        let seen = self.by_address.get(&address).map(|(_, position)| position);
        if let Some(&position) = seen.or_else(|| self.positions.get(spec)) {
            self.by_address.entry(address).or_insert_with(|| (spec.clone(), position));
            return (self.current.replace(position) != Some(position)).then_some(Item::SpecAgain(position));
        }
        if self.positions.len() == NUMBERED_SPECS {
            *self = Self::default();
        }
        self.positions.insert(spec.clone(), *self.current.insert(self.positions.len() as u16));
        Some(Item::Spec(spec.clone()))
    }
}

#[derive(Default)]
struct Read {
    known: Vec<Arc<Spec>>,
    current: Arc<Spec>,
}

impl Read {
    fn add(&mut self, spec: Arc<Spec>) {
        if self.known.len() == NUMBERED_SPECS {
            self.known.clear();
        }
        self.known.push(spec.clone());
        self.current = spec;
    }
}

impl Ledger {
    /// It copies little and borrows nothing, so most of the work can be done away from the ledger.
    pub fn records(&self) -> impl Iterator<Item = Record> + Send + Sync + use<> {
        let jobs = Vec::from_iter(self.active.shared().chain(self.finished.shared()));
        let mut written = Written::default();
        let with_spec = move |job: Arc<Job>| written.mention(&job.spec).into_iter().chain([Item::Job(job)]);
        let accounts = self.user_usage.iter().flat_map(|(queue, users)| {
            users.iter().map(|(&user, account)| Item::Account(queue.clone(), user, account.clone()))
        });
        let before_jobs =
            std::iter::once(Item::Counters { index: self.index, now: self.now, last_job: self.last_job })
                .chain([
                    Item::Rules(self.settings.clone(), self.queues.clone()),
                    Item::Members(self.revocations.clone()),
                ])
                .chain((self.version > Version::FIRST).then_some(Item::Version(self.version)))
                .chain((self.incarnation.index > 0).then(|| Item::Incarnation(self.incarnation.clone())))
                .chain((!self.tokens.is_unused()).then(|| Item::Tokens(self.tokens.clone())))
                .chain(self.graph().map(|graph| Item::Inventory(graph.inventory().clone())))
                .chain((self.leases != Leases::default()).then(|| Item::Leases(self.leases.clone())))
                .chain(self.bridge().map(|_| Item::Territory(self.kubernetes.territory.clone())))
                .chain(
                    self.kubernetes
                        .foreign_pods
                        .iter()
                        .map(|(uid, own)| Item::Resident(uid.clone(), own.clone())),
                )
                .chain(
                    self.kubernetes.seatings.iter().map(|(&id, seating)| Item::Seating(id, seating.clone())),
                )
                .chain(self.nodes.iter().map(|(&id, node)| Item::Node(id, node.clone())))
                .chain(
                    self.environments
                        .iter()
                        .map(|(id, environment)| Item::Environment(id, environment.clone())),
                );
        let after_jobs = accounts
            .chain(self.reservations().cloned().map(Item::Reservation))
            .chain(self.foreign.iter().map(|(key, foreign)| Item::Foreign(key.clone(), foreign.clone())))
            .chain(self.ssd_shares.iter().map(|(&id, share)| Item::Share(id, share.clone())));
        let request = |Answer { key, at, reply }| Item::Request(key, at, Ok(reply));
        Vec::from_iter(before_jobs)
            .into_iter()
            .chain(jobs.into_iter().flat_map(with_spec))
            .chain(Vec::from_iter(after_jobs))
            .chain(Vec::from_iter(self.retry_cache.iter().cloned()).into_iter().map(request))
            .map(Record)
    }

    pub fn restore(records: impl IntoIterator<Item = Record>) -> Result<Self, String> {
        let mut ledger = Self::default();
        let mut specs = Read::default();
        for Record(item) in records {
            if !item
                .vertices()
                .into_iter()
                .all(|vertex| ledger.graph().is_ok_and(|graph| graph.contains(vertex)))
            {
                return Err("a record names a resource that the inventory lacks".into());
            }
            ledger.restore_item(item, &mut specs)?;
        }
        let bookings: Vec<_> = ledger
            .bookings()
            .map(|(_, resources, interval)| Change::Booked(resources.to_vec(), interval))
            .collect();
        for booking in bookings {
            ledger.change(booking);
        }
        ledger.overcommitted =
            ledger.nodes.keys().copied().filter(|&node| !ledger.overcommit(node).is_empty()).collect();
        ledger.reset_journal();
        ledger.events.clear();
        ledger.event_log = EventLog::starting_after(ledger.index);
        Ok(ledger)
    }

    fn restore_item(&mut self, item: Item, specs: &mut Read) -> Result<(), String> {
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
            Item::Spec(spec) => specs.add(self.specs.intern(&spec)),
            Item::SpecAgain(position) => {
                specs.current = specs.known.get(usize::from(position)).ok_or("a job lacks its spec")?.clone()
            }
            Item::Job(job) => {
                self.restore_job(Job { spec: specs.current.clone(), ..Arc::unwrap_or_clone(job) })
            }
            Item::Rules(settings, queues) => (self.settings, self.queues) = (settings, queues),
            Item::Account(queue, user, account) => {
                _ = self.user_usage.entry(queue).or_default().insert(user, account)
            }
            Item::Reservation(own) => _ = self.reservations.insert(own.name.clone(), own),
            Item::Foreign(key, foreign) => _ = self.foreign.insert(key, foreign),
            Item::Territory(territory) => self.kubernetes.territory = territory,
            Item::Resident(uid, foreign_pod) => _ = self.kubernetes.foreign_pods.insert(uid, foreign_pod),
            Item::Seating(id, seating) => _ = self.kubernetes.seatings.insert(id, seating),
            Item::Tokens(tokens) => self.tokens = tokens,
            Item::Version(version) => self.version = version,
            Item::Leases(leases) => self.leases = leases,
            Item::Members(members) => self.revocations = members,
            Item::Share(id, share) => _ = self.ssd_shares.insert(id, share),
            Item::Request(key, at, response) => {
                response.into_iter().for_each(|reply| self.retry_cache.remember(Answer { key, at, reply }))
            }
        }
        Ok(())
    }

    fn restore_job(&mut self, mut job: Job) {
        for run in job.active.iter_mut() {
            run.nodelist = self.nodelist(&job.nodes);
        }
        if job.state == State::Finished {
            self.history.insert((job.ended, job.id));
            self.arrays.extend(job.array.is_some().then_some(job.id));
            self.allocations.insert_job(&job);
            self.finished.insert(job);
            return;
        }
        self.holding.extend(job.active.is_some().then_some((job.spec.urgency, job.id)));
        self.stopping.extend((job.active.is_some() && job.state == State::Completing).then_some(job.id));
        self.cut_off_jobs.extend((!job.cut_offs.is_empty()).then_some(job.id));
        self.pending_grants.extend(job.pending_grant.is_some().then_some(job.id));
        if let Some(size) = job.counted() {
            self.running_totals.add(&job.spec.queue, job.user, size);
        }
        self.insert_job(job);
    }
}

impl Item {
    fn vertices(&self) -> Vec<VertexId> {
        let of = |resources: &[ResourceUnits]| resources.iter().map(|units| units.vertex).collect::<Vec<_>>();
        match self {
            Self::Node(id, node) => [of(&node.taken), vec![*id]].concat(),
            Self::Reservation(reservation) => of(&reservation.nodes),
            Self::Leases(leases) => leases.nodes(),
            Self::Foreign(_, foreign) => vec![foreign.node],
            Self::Territory(territory) => territory.nodes().collect(),
            Self::Seating(_, seating) => seating.iter().flatten().copied().collect(),
            Self::Job(job) => job
                .own_holds()
                .flat_map(|(resources, _)| of(resources))
                .chain(of(&job.granted))
                .chain(job.pending_grant.iter().flat_map(|pending_grant| of(&pending_grant.grant.resources)))
                .chain(job.held_nodes())
                .chain(job.cut_offs.iter().flat_map(|own| [own.witnesses.concat(), vec![own.node]].concat()))
                .chain(job.nodes.clone())
                .collect(),
            Self::Share(id, share) => of(&share.resources)
                .into_iter()
                .chain([id.rack])
                .chain(share.setup_node)
                .chain(share.suspects.clone())
                .collect(),
            Self::Counters { .. }
            | Self::Inventory(_)
            | Self::Incarnation(_)
            | Self::Environment(..)
            | Self::Request(..)
            | Self::Spec(_)
            | Self::SpecAgain(_)
            | Self::Resident(..)
            | Self::Rules(..)
            | Self::Members(_)
            | Self::Tokens(_)
            | Self::Version(_)
            | Self::Account(..) => Vec::new(),
        }
    }
}
