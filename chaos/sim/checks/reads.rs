//! Checks what readers are told: no read may miss an entry that was committed before the read began, and an
//! audit must find nothing wrong.

use std::collections::BTreeMap;

use berth_net::RpcError;
use berth_net::api::events::EventPage;
use berth_net::api::jobs::JobPage;
use berth_net::api::view;
use berth_raft::Applied;
use berth_sched::job::{JobId, State};
use berth_sched::ledger::{Listing, Position};

use super::{Check, require};
use crate::trace;

/// More jobs than any seed has unfinished at once.
const MAX_JOBS: usize = 1000;

/// Words in an audit's mismatches that the end of any fault may leave behind: a server that is still catching
/// up, or a restarted or cloned agent that has not been admitted.
const AFTER_FAULTS: [&str; 2] = ["has not kept up with the log", "has a second agent"];
/// Words in an audit's mismatches that say that an agent lags behind its orders, as it may while jobs run.
const LAGGING_AGENT: [&str; 2] = ["which the ledger does not list there", "whose agent does not know it"];

/// The state and the attempt number of each unfinished job.
type UnfinishedJobs = BTreeMap<JobId, (State, u32)>;

/// The unfinished jobs at every point of the committed log.
#[derive(Default)]
pub(crate) struct JobStates {
    /// The jobs after each command that changed them, with that command's log index.
    changes: Vec<(u64, UnfinishedJobs)>,
}

impl JobStates {
    pub(super) fn follow(&mut self, applied: &Applied<'_>) {
        let (jobs, _) = applied.ledger.page(&Listing::default(), MAX_JOBS);
        let jobs = jobs.iter().map(|job| (job.id, (job.shown_state(), job.attempt().number))).collect();
        if self.changes.last().is_none_or(|(_, last)| *last != jobs) {
            self.changes.push((applied.index, jobs));
        }
    }

    /// The jobs as they were at a log index, and after each change since.
    fn since(&self, index: u64) -> impl Iterator<Item = &UnfinishedJobs> {
        let first_later = self.changes.partition_point(|(changed_at, _)| *changed_at <= index);
        self.changes[first_later.saturating_sub(1)..].iter().map(|(_, jobs)| jobs)
    }

    /// Requires a listing to show the jobs as they were at one moment between the call and its answer.
    pub(crate) fn check_listing(&self, committed_before: u64, page: Result<JobPage, RpcError>) {
        let listed = page.map(|page| {
            UnfinishedJobs::from_iter(page.jobs.iter().map(|job| (job.id, (job.state, job.attempt))))
        });
        let is_current = self.since(committed_before).any(|jobs| listed.as_ref() == Ok(jobs));
        require!(Deposed, is_current, "a listing after entry {committed_before} got {listed:?}");
        trace::count("listings checked");
    }

    /// Requires a job, which is no array, to be shown as it was at one moment between the call and its
    /// answer.
    pub(crate) fn check_job(
        &self,
        committed_before: u64,
        id: JobId,
        shown: Result<view::JobDetail, RpcError>,
    ) {
        let shown = shown.map(|detail| (detail.job.state, detail.job.attempt));
        // A finished job may have been forgotten, and then the call is refused.
        let unfinished = shown.as_ref().ok().filter(|(state, _)| *state != State::Finished);
        let is_current = self.since(committed_before).any(|jobs| jobs.get(&id) == unfinished);
        require!(Deposed, is_current, "after entry {committed_before}, job {id} was shown as {shown:?}");
        trace::count("jobs shown");
    }
}

/// Requires the end of the event log, which names the log index that the server read, to miss no earlier
/// commit.
pub(crate) fn on_end_of_events(committed_before: u64, page: Result<EventPage, RpcError>) {
    match page.map(|page| page.next) {
        Ok(end) if end >= Position::end_of(committed_before) => trace::count("reads of the log index"),
        stale => trace::fail(Check::Deposed, format!("a read after entry {committed_before} got {stale:?}")),
    }
}

/// Requires an audit to succeed, and to find every shard and every replica equal to the leader's ledger.
/// Returns whether the agents agree with that ledger too, which they must only once the cluster is idle.
pub(crate) fn on_audit(audit: Result<view::Audit, RpcError>) -> bool {
    let mut mismatches = match audit {
        Ok(audit) => audit.mismatches,
        Err(error) => vec![error.to_string()],
    };
    let has_any = |mismatch: &str, texts: [&str; 2]| texts.iter().any(|text| mismatch.contains(text));
    mismatches.retain(|mismatch| !has_any(mismatch, AFTER_FAULTS));
    let do_only_agents_differ = mismatches.iter().all(|mismatch| has_any(mismatch, LAGGING_AGENT));
    require!(Sharding, do_only_agents_differ, "an audit finds {mismatches:?}");
    trace::count("audits");
    mismatches.is_empty()
}
