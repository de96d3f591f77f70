//! Checks the promises against the records, apart from the code that keeps them.

use std::collections::{BTreeMap, BTreeSet};

use super::bookings::Owner;
use super::{Job, Ledger, SsdShareState};
use crate::agent::{Inspection, Stage};
use crate::graph::{Graph, ResourceUnits, Sharing, VertexId};
use crate::job::{Attempt, JobId, State};
use crate::matcher::{Change, ResourceState};
use crate::policy::RunningTotals;

impl Ledger {
    /// Every broken promise within this ledger.
    pub fn audit(&self) -> Vec<String> {
        let Ok(machine) = self.resource_state() else { return Vec::new() };
        let mut found = self.double_bookings(machine.graph());
        found.extend(self.loose_ends());
        found.extend(self.miscounts());
        found.extend(self.misseated());
        found.extend(self.audit_leases());
        let mut rebuilt = ResourceState::new(machine.graph().clone());
        for (&vertex, _) in self.nodes.iter().filter(|(id, node)| !self.takes_work(**id, node)) {
            rebuilt.apply(&Change::Marked { what: ResourceUnits { vertex, units: 1 }, down: true });
        }
        for (_, resources, interval) in self.bookings() {
            rebuilt.apply(&Change::Booked(resources.to_vec(), interval))
        }
        for (expected, actual) in rebuilt.shards.iter().zip(&machine.shards) {
            found.extend(expected.contents().differences(&actual.contents(), machine.graph()));
        }
        found
    }

    fn double_bookings(&self, graph: &Graph) -> Vec<String> {
        let name = |owner: Owner| match owner {
            Owner::Job(job) | Owner::Claim(job) => format!("job {job}"),
            Owner::Quarantine => "quarantine".into(),
            Owner::Foreign => "foreign use".into(),
        };
        let mut holders = BTreeMap::<VertexId, Vec<(Owner, u64)>>::new();
        for (owner, resources, _) in self.bookings().filter(|(owner, ..)| !matches!(owner, Owner::Claim(_))) {
            for units in resources {
                holders.entry(units.vertex).or_default().push((owner, units.units));
            }
        }
        let mut found = Vec::new();
        for (&vertex, shares) in &holders {
            let sum = shares.iter().map(|(_, share)| u128::from(graph[vertex].amount(*share))).sum::<u128>();
            let union = shares.iter().fold(0, |union, (_, share)| union | share);
            let room = graph[vertex].amount(if graph[vertex].sharing == Sharing::Pool {
                graph[vertex].size
            } else {
                union
            });
            if sum > room.into() {
                let names: Vec<_> = shares.iter().map(|(job, _)| name(*job)).collect();
                found.push(format!("{} is held twice, by {}", graph.path(vertex), names.join(" and ")));
            }
            let owners =
                graph.ancestors(vertex).skip(1).flat_map(|above| holders.get(&above).into_iter().flatten());
            for (owner, _) in owners {
                // A job's own share may be quarantined while it still holds the rack around it.
                for (job, _) in shares.iter().filter(|(job, _)| *job != Owner::Quarantine && job != owner) {
                    found.push(format!(
                        "{} holds {} inside what {} has to itself",
                        name(*job),
                        graph.path(vertex),
                        name(*owner)
                    ));
                }
            }
        }
        found
    }

    /// Limits and throttles are only as good as the counts that they are checked against.
    fn miscounts(&self) -> Vec<String> {
        let mut load = RunningTotals::default();
        let mut arrays = BTreeMap::<JobId, (u64, u64)>::new();
        for job in self.active.values() {
            if let Some(size) = job.counted() {
                load.add(&job.spec.queue, job.user, size);
            }
            if let Some(element) = job.element {
                let (active, running) = arrays.entry(element.array).or_default();
                (*active, *running) = (*active + 1, *running + u64::from(job.counted().is_some()));
            }
        }
        let is_wrong = |job: &&Job| {
            let counted = arrays.get(&job.id).copied().unwrap_or_default();
            job.array.as_ref().is_some_and(|array| (array.active, array.running) != counted)
        };
        let wrong = self
            .active
            .values()
            .filter(is_wrong)
            .map(|job| format!("array {} miscounts its elements", job.id));
        wrong
            .chain((load != self.running_totals).then(|| "the queues' use is not that of their jobs".into()))
            .collect()
    }

    fn loose_ends(&self) -> Vec<String> {
        let mut found = Vec::new();
        let mut expected = BTreeSet::new();
        for job in self.active.values().chain(self.finished_jobs(None)) {
            let holding = matches!(job.state, State::Running | State::Completing) && job.array.is_none();
            if holding != job.active.is_some() || job.outcome.is_some() != (job.state >= State::Completing) {
                found.push(format!(
                    "job {} is {}, which its holdings or its outcome contradict",
                    job.id, job.state
                ));
            }
            if job.imposed.hold && !matches!(job.state, State::Held | State::Completing | State::Finished) {
                found.push(format!("job {} is {}, though an admin holds it", job.id, job.state));
            }
            if holding
                && (job.spec.key().is_none() || job.state == State::Completing)
                && job.held_nodes().next().is_none()
                && !self.shares_of(job.attempt()).any(|(_, share)| share.is_the_jobs())
            {
                found.push(format!("job {} is {} but waits for nothing", job.id, job.state));
            }
            expected.extend(job.held_nodes().map(|node| (node, job.attempt())));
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
        for (id, share) in &self.ssd_shares {
            let live = self
                .active
                .get(&id.attempt.job)
                .is_some_and(|job| job.attempt() == id.attempt && job.active.is_some());
            let keeper = share.setup_node.and_then(|keeper| self.nodes.get(&keeper));
            let tended = keeper.is_some_and(|node| node.is_up() && node.teardowns.contains(&id.attempt));
            if (share.is_the_jobs() && !live) || (share.state == SsdShareState::TearingDown && !tended) {
                found.push(format!(
                    "the SSD share of job {} on {} has leaked",
                    id.attempt.job,
                    self.name(id.rack)
                ));
            }
        }
        found
    }

    /// Where what an agent really runs differs from this ledger. Work in flight differs for a moment.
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
            let keeps = self
                .share_id(attempt, id)
                .and_then(|share| self.ssd_shares.get(&share))
                .is_some_and(|share| share.setup_node == Some(id));
            if in_use && keeps && seen.shares.as_ref().is_some_and(|shares| !shares.contains(&attempt)) {
                found.push(format!("the SSD directory of job {} is missing on {name}", attempt.job));
            }
        }
        for &attempt in seen.shares.iter().flatten() {
            if let Some(share) =
                self.share_id(attempt, id).filter(|share| !self.ssd_shares.contains_key(share))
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
