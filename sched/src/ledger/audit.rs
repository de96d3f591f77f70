//! Checks the ledger's invariants, such as that nothing is booked twice or leaked. The checks work from the
//! records alone, and are separate from the code that maintains the invariants, so that they can catch its
//! bugs.

use std::collections::{BTreeMap, BTreeSet};

use super::bookings::Owner;
use super::{Job, Ledger, SsdShareState};
use crate::agent::{Inspection, Stage};
use crate::graph::{Graph, ResourceUnits, Sharing, VertexId};
use crate::job::step::MAX_STEP_RECORDS;
use crate::job::{Attempt, JobId, State};
use crate::matcher::{Change, ResourceState};

impl Ledger {
    /// Returns a description of each invariant that this ledger violates. An empty list means that it is
    /// consistent.
    pub fn audit(&self) -> Vec<String> {
        let Ok(resource_state) = self.resource_state() else { return Vec::new() };
        let mut found = self.audit_double_bookings(resource_state.graph());
        found.extend(self.audit_jobs());
        found.extend(self.audit_ssd_shares());
        found.extend(self.audit_totals());
        found.extend(self.audit_pod_nodes());
        found.extend(self.audit_claims());
        found.extend(self.audit_leases());
        found.extend(self.audit_restarts());
        found.extend(self.audit_volumes());
        // Rebuild the resource state from the records, and compare it with the one that commands have
        // updated.
        let mut rebuilt = ResourceState::new(resource_state.graph().clone());
        for (&vertex, _) in self.nodes.iter().filter(|(id, node)| !self.takes_work(**id, node)) {
            rebuilt.apply(&Change::Marked { what: ResourceUnits { vertex, units: 1 }, down: true });
        }
        for (_, resources, interval) in self.bookings() {
            rebuilt.apply(&Change::Booked(resources.to_vec(), interval))
        }
        for (expected, actual) in rebuilt.shards.iter().zip(&resource_state.shards) {
            found.extend(expected.contents().differences(&actual.contents(), resource_state.graph()));
        }
        found
    }

    /// Finds resources that are booked beyond their capacity, or that lie inside another owner's exclusive
    /// vertex.
    fn audit_double_bookings(&self, graph: &Graph) -> Vec<String> {
        let name = |owner: Owner| match owner {
            Owner::Job(job) | Owner::PendingGrant(job) => format!("job {job}"),
            Owner::Quarantine => "quarantine".into(),
            Owner::Foreign => "foreign use".into(),
            Owner::Volume => "a volume".into(),
        };
        let mut by_vertex = BTreeMap::<VertexId, Vec<(Owner, u64)>>::new();
        for (owner, resources, _) in self.bookings() {
            // A pending grant overlaps its victims' resources on purpose.
            if matches!(owner, Owner::PendingGrant(_)) {
                continue;
            }
            for resource in resources {
                by_vertex.entry(resource.vertex).or_default().push((owner, resource.units));
            }
        }
        let mut found = Vec::new();
        for (&id, bookings) in &by_vertex {
            let vertex = &graph[id];
            let booked: u128 = bookings.iter().map(|(_, units)| u128::from(vertex.amount(*units))).sum();
            // A pool must not exceed its size. Other vertices are bitmaps, in which no bit may be booked
            // twice.
            let union = bookings.iter().fold(0, |union, (_, units)| union | units);
            let capacity = vertex.amount(if vertex.sharing == Sharing::Pool { vertex.size } else { union });
            if booked > capacity.into() {
                let names: Vec<_> = bookings.iter().map(|(owner, _)| name(*owner)).collect();
                found.push(format!("{} is held twice, by {}", graph.path(id), names.join(" and ")));
            }
            let bookings_above =
                graph.ancestors(id).skip(1).filter_map(|above| by_vertex.get(&above)).flatten();
            for (outer, _) in bookings_above {
                // A job's SSD share may be quarantined or kept while the job still has the whole rack around it.
                for (inner, _) in bookings.iter().filter(|(inner, _)| {
                    !matches!(inner, Owner::Quarantine | Owner::Volume) && inner != outer
                }) {
                    found.push(format!(
                        "{} holds {} inside what {} has to itself",
                        name(*inner),
                        graph.path(id),
                        name(*outer)
                    ));
                }
            }
        }
        found
    }

    /// Recounts the running totals and each array's elements, because limits and throttles rely on those
    /// counts.
    fn audit_totals(&self) -> Vec<String> {
        let mut totals = self.running_totals.idle();
        let mut arrays = BTreeMap::<JobId, (u64, u64)>::new();
        for job in self.active.values() {
            if let Some(size) = job.size_for_limits() {
                totals.add((&job.spec, job.user), size);
            }
            if let Some(element) = job.element {
                let (active, running) = arrays.entry(element.array).or_default();
                *active += 1;
                *running += u64::from(job.size_for_limits().is_some());
            }
        }
        for volume in self.volumes().values() {
            totals.add_as(0, (&volume.spec(), volume.owner), &self.volume_size(volume));
        }
        let mut found = [self.audit_budgets(), self.audit_mail(), self.audit_health()].concat();
        for job in self.active.values() {
            let recounted = arrays.get(&job.id).copied().unwrap_or_default();
            if let Some(array) = &job.array
                && (array.active, array.running) != recounted
            {
                found.push(format!("array {} miscounts its elements", job.id));
            }
        }
        if totals != self.running_totals {
            found.push("the queues' use is not that of their jobs".into());
        }
        found
    }

    /// Finds jobs whose state contradicts the rest of their record, or the records of their nodes.
    fn audit_jobs(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut expected = BTreeSet::new();
        for job in self.active.values().chain(self.finished_jobs(None)) {
            let needs_resources =
                matches!(job.state, State::Running | State::Completing) && job.array.is_none();
            if needs_resources != job.active.is_some()
                || needs_resources != self.allocated.contains_key(&(job.spec.urgency, job.id))
                || job.pending_grant.is_some() != self.pending_grants.contains(&job.id)
                || job.outcome.is_some() != (job.state >= State::Completing)
            {
                found.push(format!(
                    "job {} is {}, which its holdings or its outcome contradict",
                    job.id, job.state
                ));
            }
            let is_recorded_once = job.steps.is_sorted_by(|a, b| a.number < b.number);
            if !is_recorded_once || job.steps.last().is_some_and(|step| step.number >= MAX_STEP_RECORDS) {
                found.push(format!(
                    "job {} has a step's record twice, or more records than a job may",
                    job.id
                ));
            }
            if job.admin_overrides.hold
                && !matches!(job.state, State::Held | State::Completing | State::Finished)
            {
                found.push(format!("job {} is {}, though an admin holds it", job.id, job.state));
            }
            if needs_resources
                && (job.spec.key().is_none() || job.state == State::Completing)
                && job.allocated_nodes().next().is_none()
                && !job.is_restarting()
                && self.ssd_shares_of(job.id).next().is_none()
            {
                found.push(format!("job {} is {} but waits for nothing", job.id, job.state));
            }
            expected.extend(job.allocated_nodes().map(|node| (node, job.attempt())));
        }
        let listed =
            self.nodes.iter().flat_map(|(&id, node)| node.attempts.iter().map(move |&attempt| (id, attempt)));
        for (node, attempt) in expected.symmetric_difference(&listed.collect()) {
            found.push(format!(
                "job {} and {} disagree on whether it is there",
                attempt.job,
                self.name(*node)
            ));
        }
        found
    }

    /// Finds leaked SSD shares: those whose attempt has finished, and those that no live node is tearing
    /// down.
    fn audit_ssd_shares(&self) -> Vec<String> {
        let mut found = Vec::new();
        for (id, share) in &self.ssd_shares {
            let job = self.active.get(&id.attempt.job);
            let is_live = job.is_some_and(|job| job.attempt() >= id.attempt && job.active.is_some());
            let is_ordered = !share.is_used()
                && !matches!(share.state, SsdShareState::Quarantined(_) | SsdShareState::Freed);
            let setup_node = share.setup_node.and_then(|node| self.nodes.get(&node));
            let has_teardown =
                setup_node.is_some_and(|node| node.is_up() && node.teardowns.contains(&id.attempt));
            if (share.belongs_to_job() && !is_live)
                || (is_ordered && !has_teardown && !self.waits_to_stage_out(*id))
            {
                found.push(format!(
                    "the SSD share of job {} on {} has leaked",
                    id.attempt.job,
                    self.name(id.rack)
                ));
            }
        }
        found
    }

    /// Describes each difference between what a node's agent really has and what the ledger lists for the
    /// node. An attempt that is just starting or ending can differ for a moment.
    pub fn audit_node(&self, id: VertexId, seen: &Inspection) -> Vec<String> {
        let Some(node) = self.nodes.get(&id) else { return Vec::new() };
        let name = self.name(id);
        let job = |attempt: Attempt| self.active.get(&attempt.job);
        let stage = |job: &Job| Some(job.active.as_deref()?.nodes.get(&id)?.stage);
        let mut found = Vec::new();
        if node.agent.zip(seen.process).is_some_and(|(admitted, process)| admitted.process != process) {
            found.push(format!("{name} has a second agent: the one at its address is not the one admitted"));
        }
        for attempt in seen.attempts.iter().filter(|attempt| !node.attempts.contains(attempt)) {
            found.push(format!(
                "{name} runs job {} (attempt {}), which the ledger does not list there",
                attempt.job, attempt.number
            ));
        }
        for &attempt in node.attempts.iter().filter(|&&attempt| !self.is_external(attempt)) {
            if !seen.attempts.contains(&attempt) {
                found.push(format!(
                    "the ledger has job {} on {name}, whose agent does not know it",
                    attempt.job
                ));
            }
            let in_use = job(attempt)
                .is_some_and(|job| job.state == State::Running && stage(job) >= Some(Stage::Prepared));
            let share =
                self.ssd_share_in_use(attempt.job, id).filter(|(_, share)| share.setup_node == Some(id));
            if in_use
                && let Some((share, _)) = share
                && seen.ssd_shares.as_ref().is_some_and(|shares| !shares.contains(&share.attempt))
            {
                found.push(format!("the SSD directory of job {} is missing on {name}", attempt.job));
            }
        }
        for &attempt in seen.ssd_shares.iter().flatten() {
            if let Some(share) =
                self.ssd_share_id(attempt, id).filter(|share| !self.ssd_shares.contains_key(share))
            {
                found.push(format!(
                    "{} has an SSD directory `{attempt}` that no job holds",
                    self.name(share.rack)
                ));
            }
        }
        found
    }
}
