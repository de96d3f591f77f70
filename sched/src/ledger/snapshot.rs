//! Snapshots: the ledger as a list of records. State that can be derived is left out, and is rebuilt on
//! loading.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::bridge::{KubeState, PodNodes};
use super::incarnation::Incarnation;
use super::leases::Leases;
use super::mail::Outbox;
use super::records::EnvironmentId;
use super::retry_cache::Answer;
use super::run_times::RunTimes;
use super::volumes::Volumes;
use super::{
    AccountingRecord, ApiTokens, EventLog, Foreign, Job, Ledger, Node, RequestKey, Reservation, Response,
    Revocations, SsdShare, SsdShareId, UserUsage,
};
use crate::graph::{Inventory, ResourceUnits, VertexId};
use crate::job::{Environment, JobId, Spec, State, Uid};
use crate::matcher::Change;
use crate::pods::{ClaimGrant, ForeignPod, NominatedPod, Slice};
use crate::policy::{Cost, Queues, Settings};
use crate::time::Timestamp;
use crate::version::{ClusterVersionMarker, NewIn, Version};

/// How many specs a snapshot numbers before it starts again from 0. This is part of the stored format.
pub(super) const NUMBERED_SPECS: usize = 4096;

/// One record of a snapshot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record(Item);

/// The contents of a [`Record`]. Add new variants at the end, with a marker from [`crate::version`].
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
    SsdShare(SsdShareId, SsdShare),
    /// An entry of the retry cache.
    Request(RequestKey, Timestamp, Response),
    /// The spec of the jobs that follow, up to the next `Spec` or `SpecAgain`.
    Spec(Arc<Spec>),
    Settings(Settings, Arc<Queues>),
    /// What a user has used in the queue with this name.
    UserUsage(String, Uid, UserUsage),
    Reservation(Arc<Reservation>),
    Foreign(String, Foreign),
    Revocations(Revocations),
    Incarnation(Incarnation),
    /// Makes an earlier `Spec`, given by its position, the spec of the jobs that follow. Positions start
    /// again from 0 after every [`NUMBERED_SPECS`] specs.
    SpecAgain(u16),
    KubeState(KubeState),
    ForeignPod(String, ForeignPod),
    PodNodes(JobId, PodNodes),
    Tokens(ApiTokens),
    /// The cluster's format version. A snapshot in format version 1 has no such record.
    Version(#[serde(with = "ClusterVersionMarker")] Version),
    Leases(#[serde(with = "NewIn::<2>")] Leases),
    /// What a user, or with `None` everyone, has used in the account with this name.
    AccountUsage(#[serde(with = "NewIn::<2>")] String, Option<Uid>, UserUsage),
    /// What the account with this name has spent of its budget.
    Spent(#[serde(with = "NewIn::<2>")] String, Cost),
    /// The number of the last accounting record that has left the ledger.
    Archived(#[serde(with = "NewIn::<2>")] u64),
    /// The next accounting record.
    Unarchived(#[serde(with = "NewIn::<2>")] AccountingRecord),
    Outbox(#[serde(with = "NewIn::<2>")] Outbox),
    /// It comes after the volumes' SSD shares.
    Volumes(#[serde(with = "NewIn::<2>")] Volumes),
    RunTimes(#[serde(with = "NewIn::<2>")] RunTimes),
    Slice(#[serde(with = "NewIn::<2>")] String, Arc<Slice>),
    NominatedPod(#[serde(with = "NewIn::<2>")] String, NominatedPod),
    /// What a gang has been granted for its claims.
    Claims(#[serde(with = "NewIn::<2>")] JobId, Vec<ClaimGrant>),
}

/// The specs that have been written to a snapshot so far. Specs are compared by content and not by address,
/// so that every server writes the same bytes.
#[derive(Default)]
struct SpecWriter {
    positions: HashMap<Arc<Spec>, u16>,
    /// A cache of `positions` by address, which avoids hashing a spec. It keeps each spec alive, so that no
    /// other spec can get the same address.
    by_address: HashMap<usize, (Arc<Spec>, u16)>,
    /// The position of the spec of the last job written.
    current: Option<u16>,
}

impl SpecWriter {
    /// Returns the record that must come before a job with this spec, or `None` if the previous job had the
    /// same spec.
    fn record_for(&mut self, spec: &Arc<Spec>) -> Option<Item> {
        let address = Arc::as_ptr(spec).addr();
        let seen = self.by_address.get(&address).map(|(_, position)| position);
        if let Some(&position) = seen.or_else(|| self.positions.get(spec)) {
            self.by_address.entry(address).or_insert_with(|| (spec.clone(), position));
            if self.current == Some(position) {
                return None;
            }
            self.current = Some(position);
            return Some(Item::SpecAgain(position));
        }
        if self.positions.len() == NUMBERED_SPECS {
            *self = Self::default();
        }
        let position = self.positions.len() as u16;
        self.positions.insert(spec.clone(), position);
        self.current = Some(position);
        Some(Item::Spec(spec.clone()))
    }
}

/// The specs that have been read from a snapshot so far.
#[derive(Default)]
struct SpecReader {
    /// The specs by position, for [`Item::SpecAgain`].
    known: Vec<Arc<Spec>>,
    /// The spec of the jobs that come next.
    current: Arc<Spec>,
}

impl SpecReader {
    fn add(&mut self, spec: Arc<Spec>) {
        if self.known.len() == NUMBERED_SPECS {
            self.known.clear();
        }
        self.known.push(spec.clone());
        self.current = spec;
    }
}

impl Ledger {
    /// Returns the ledger as the records of a snapshot. The iterator does not borrow the ledger and copies
    /// only a pointer for each job, so another thread can encode it while the ledger applies more entries.
    pub fn records(&self) -> impl Iterator<Item = Record> + Send + Sync + use<> {
        let jobs = Vec::from_iter(self.active.shared().chain(self.finished.shared()));
        let mut specs = SpecWriter::default();
        let with_spec = move |job: Arc<Job>| {
            let spec = specs.record_for(&job.spec);
            [spec, Some(Item::Job(job))].into_iter().flatten()
        };
        let answers = Vec::from_iter(self.retry_cache.iter().cloned());
        let requests = answers.into_iter().map(|Answer { key, at, reply }| Item::Request(key, at, Ok(reply)));
        self.items_before_jobs()
            .into_iter()
            .chain(jobs.into_iter().flat_map(with_spec))
            .chain(self.items_after_jobs())
            .chain(requests)
            .map(Record)
    }

    /// The records that a snapshot has before its jobs. Their order is part of the stored format.
    fn items_before_jobs(&self) -> Vec<Item> {
        let mut items = vec![
            Item::Counters { index: self.index, now: self.now, last_job: self.last_job },
            Item::Settings(self.settings.clone(), self.queues.clone()),
            Item::Revocations(self.revocations.clone()),
        ];
        if self.version > Version::FIRST {
            items.push(Item::Version(self.version));
        }
        if self.incarnation.index > 0 {
            items.push(Item::Incarnation(self.incarnation.clone()));
        }
        if !self.tokens.is_unused() {
            items.push(Item::Tokens(self.tokens.clone()));
        }
        if let Ok(graph) = self.graph() {
            items.push(Item::Inventory(graph.inventory().clone()));
        }
        if self.leases != Leases::default() {
            items.push(Item::Leases(self.leases.clone()));
        }
        if self.bridge().is_some() {
            items.push(Item::KubeState(self.kubernetes.state.clone()));
        }
        for (uid, foreign_pod) in &self.kubernetes.foreign_pods {
            items.push(Item::ForeignPod(uid.clone(), foreign_pod.clone()));
        }
        for (&id, pod_nodes) in &self.kubernetes.pod_nodes {
            items.push(Item::PodNodes(id, pod_nodes.clone()));
        }
        for (key, slice) in self.kubernetes.slices.iter() {
            items.push(Item::Slice(key.clone(), slice.clone()));
        }
        for (uid, nominated) in &self.kubernetes.nominated_pods {
            items.push(Item::NominatedPod(uid.clone(), nominated.clone()));
        }
        for (id, claims) in self.kubernetes.claims.iter() {
            items.push(Item::Claims(id, claims.clone()));
        }
        for (&id, node) in &self.nodes {
            items.push(Item::Node(id, node.clone()));
        }
        for (id, environment) in self.environments.iter() {
            items.push(Item::Environment(id, environment.clone()));
        }
        items
    }

    /// The records that a snapshot has between its jobs and the retry cache. Their order is part of the
    /// stored format.
    fn items_after_jobs(&self) -> Vec<Item> {
        let mut items = Vec::new();
        for (queue, users) in &self.user_usage {
            for (&user, usage) in users {
                items.push(Item::UserUsage(queue.clone(), user, usage.clone()));
            }
        }
        for (account, users) in &self.account_usage {
            for (&user, usage) in users {
                items.push(Item::AccountUsage(account.clone(), user, usage.clone()));
            }
        }
        for (account, spent) in self.running_totals.spent() {
            items.push(Item::Spent(account.clone(), spent.clone()));
        }
        if self.unarchived.archived > 0 {
            items.push(Item::Archived(self.unarchived.archived));
        }
        items.extend(self.unarchived.waiting.iter().cloned().map(Item::Unarchived));
        if self.outbox != Outbox::default() {
            items.push(Item::Outbox(self.outbox.clone()));
        }
        for reservation in self.reservations() {
            items.push(Item::Reservation(reservation.clone()));
        }
        for (key, foreign) in &self.foreign {
            items.push(Item::Foreign(key.clone(), foreign.clone()));
        }
        for (&id, share) in &self.ssd_shares {
            items.push(Item::SsdShare(id, share.clone()));
        }
        if self.volumes != Volumes::default() {
            items.push(Item::Volumes(self.volumes.clone()));
        }
        if self.run_times != RunTimes::default() {
            items.push(Item::RunTimes(self.run_times.clone()));
        }
        items
    }

    /// Builds a ledger from the records of a snapshot, in the order in which [`Ledger::records`] gave them,
    /// and rebuilds the derived state.
    pub fn restore(records: impl IntoIterator<Item = Record>) -> Result<Self, String> {
        let mut ledger = Self::default();
        let mut specs = SpecReader::default();
        for Record(item) in records {
            let is_known = |vertex| ledger.graph().is_ok_and(|graph| graph.contains(vertex));
            if !item.vertices().into_iter().all(is_known) {
                return Err("a record names a resource that the inventory lacks".into());
            }
            ledger.restore_item(item, &mut specs)?;
        }
        let bookings: Vec<_> = ledger
            .bookings()
            .map(|(_, resources, interval)| Change::Booked(resources.to_vec(), interval))
            .collect();
        for booking in bookings {
            ledger.change_resources(booking);
        }
        ledger.overcommitted =
            ledger.nodes.keys().copied().filter(|&node| !ledger.overcommit(node).is_empty()).collect();
        ledger.reset_changed_gangs();
        ledger.changes.clear();
        ledger.event_log = EventLog::starting_after(ledger.index);
        Ok(ledger)
    }

    fn restore_item(&mut self, item: Item, specs: &mut SpecReader) -> Result<(), String> {
        match item {
            Item::Counters { index, now, last_job } => {
                self.index = index;
                self.now = now;
                self.last_job = last_job;
            }
            Item::Inventory(inventory) => self.install(&inventory).map_err(|refusal| refusal.to_string())?,
            Item::Node(id, node) => {
                self.nodes.insert(id, node);
                self.update_availability(id);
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
            Item::Settings(settings, queues) => {
                self.settings = settings;
                self.queues = queues;
            }
            Item::UserUsage(queue, user, usage) => {
                self.user_usage.entry(queue).or_default().insert(user, usage);
            }
            Item::AccountUsage(account, user, usage) => {
                self.account_usage.entry(account).or_default().insert(user, usage);
            }
            Item::Spent(account, spent) => _ = self.running_totals.spent_mut().insert(account, spent),
            Item::Archived(number) => self.unarchived.archived = number,
            Item::Unarchived(record) => self.unarchived.restore(record),
            Item::Outbox(outbox) => self.outbox = outbox,
            Item::RunTimes(run_times) => self.run_times = run_times,
            Item::Volumes(volumes) => {
                for volume in volumes.by_name.values() {
                    self.running_totals.add_as(0, (&volume.spec(), volume.owner), &self.volume_size(volume));
                }
                self.volumes = volumes;
            }
            Item::Reservation(reservation) => {
                self.reservations.insert(reservation.name.clone(), reservation);
            }
            Item::Foreign(key, foreign) => _ = self.foreign.insert(key, foreign),
            Item::KubeState(state) => self.kubernetes.state = state,
            Item::ForeignPod(uid, foreign_pod) => _ = self.kubernetes.foreign_pods.insert(uid, foreign_pod),
            Item::PodNodes(id, pod_nodes) => _ = self.kubernetes.pod_nodes.insert(id, pod_nodes),
            Item::Slice(key, slice) => Arc::make_mut(&mut self.kubernetes.slices).set(&key, Some(slice)),
            Item::NominatedPod(uid, nominated) => _ = self.kubernetes.nominated_pods.insert(uid, nominated),
            Item::Claims(id, claims) => self.kubernetes.claims.insert(id, claims),
            Item::Tokens(tokens) => self.tokens = tokens,
            Item::Version(version) => self.version = version,
            Item::Leases(leases) => self.leases = leases,
            Item::Revocations(revocations) => self.revocations = revocations,
            Item::SsdShare(id, share) => _ = self.ssd_shares.insert(id, share),
            Item::Request(key, at, response) => {
                if let Ok(reply) = response {
                    self.retry_cache.remember(Answer { key, at, reply });
                }
            }
        }
        Ok(())
    }

    /// Stores a job from a snapshot, and adds it to the derived indexes.
    fn restore_job(&mut self, mut job: Job) {
        if let Some(mut active) = job.active.take() {
            active.nodelist = self.nodelist(&job.nodes);
            job.active = Some(active);
        }
        if job.state == State::Finished {
            self.history.insert((job.ended, job.id));
            if job.array.is_some() {
                self.arrays.insert(job.id);
            }
            self.allocations.insert_job(&job);
            self.finished.insert(job);
            return;
        }
        if job.active.is_some() {
            self.allocated.insert((job.spec.urgency, job.id), job.user);
            if job.state == State::Completing {
                self.stopping.insert(job.id);
            }
        }
        if job.is_restarting() {
            self.restarting.insert(job.id);
        }
        if job.watchdog_waits().is_some() {
            self.waiting_watchdogs.insert(job.id);
        }
        if job.is_amendable() {
            self.amendable.insert(job.id);
        }
        if !job.cut_offs.is_empty() {
            self.cut_off_jobs.insert(job.id);
        }
        if job.pending_grant.is_some() {
            self.pending_grants.insert(job.id);
        }
        if let Some(size) = job.size_for_limits() {
            self.running_totals.add((&job.spec, job.user), size);
        }
        self.insert_job(job);
    }
}

impl Item {
    /// Every vertex of the resource graph that this record refers to. Loading checks that they exist, so that
    /// a damaged snapshot gives an error and not a panic.
    fn vertices(&self) -> Vec<VertexId> {
        let of = |resources: &[ResourceUnits]| resources.iter().map(|units| units.vertex).collect::<Vec<_>>();
        match self {
            Self::Node(id, node) => [of(&node.foreign_booked), vec![*id]].concat(),
            Self::Reservation(reservation) => of(&reservation.nodes),
            Self::Leases(leases) => leases.nodes(),
            Self::Volumes(volumes) => volumes.by_name.values().map(|volume| volume.share.rack).collect(),
            Self::Foreign(_, foreign) => vec![foreign.node],
            Self::KubeState(state) => state.nodes().collect(),
            Self::PodNodes(_, pod_nodes) => pod_nodes.iter().flatten().copied().collect(),
            Self::Job(job) | Self::Unarchived(AccountingRecord::Attempt { job, .. }) => {
                let mut vertices = of(&job.granted);
                vertices.extend(&job.nodes);
                vertices.extend(job.allocated_nodes());
                vertices.extend(job.active.iter().flat_map(|active| active.spares.keys()));
                for place in job.restart().into_iter().flat_map(|restart| &restart.places) {
                    vertices.extend(place.node.into_iter().chain(place.previous));
                }
                for (resources, _) in job.resources_without_ssd() {
                    vertices.extend(of(resources));
                }
                if let Some(pending_grant) = &job.pending_grant {
                    vertices.extend(of(&pending_grant.grant.resources));
                }
                for cut_off in &job.cut_offs {
                    vertices.push(cut_off.node);
                    vertices.extend(cut_off.witnesses.iter().flatten());
                }
                vertices
            }
            Self::SsdShare(id, share) => {
                let mut vertices = of(&share.resources);
                vertices.push(id.rack);
                vertices.extend(&share.suspects);
                if let Some(node) = share.setup_node {
                    vertices.push(node);
                }
                vertices
            }
            Self::Counters { .. }
            | Self::Inventory(_)
            | Self::Incarnation(_)
            | Self::Environment(..)
            | Self::Request(..)
            | Self::Spec(_)
            | Self::SpecAgain(_)
            | Self::ForeignPod(..)
            | Self::Slice(..)
            | Self::NominatedPod(..)
            | Self::Claims(..)
            | Self::Settings(..)
            | Self::Revocations(_)
            | Self::Tokens(_)
            | Self::Version(_)
            | Self::AccountUsage(..)
            | Self::Spent(..)
            | Self::Archived(_)
            | Self::Unarchived(_)
            | Self::Outbox(_)
            | Self::RunTimes(_)
            | Self::UserUsage(..) => Vec::new(),
        }
    }
}
