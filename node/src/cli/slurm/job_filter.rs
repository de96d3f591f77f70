//! Chooses the jobs that `squeue` and `sacct` list: by id, by user, and by Slurm's names for states.

use std::io;

use anyhow::Result;
use berth_net::api::jobs::ShowJob;
use berth_net::api::view::Job;
use berth_net::{Client, RpcError};
use berth_sched::job::{JobId, JobRef, Outcome, State, Uid};
use berth_sched::ledger::Listing;
use clap::Args;

use super::job_fields::state;
use crate::cli::common::words;
use crate::cli::jobs::list;

/// The options with which both `squeue` and `sacct` choose jobs.
#[derive(Args)]
pub(super) struct JobFilter {
    /// Only these jobs; a step, as in 7.0, stands for its job
    #[arg(short, long, value_delimiter = ',', value_parser = |text: &str| text.split('.').next().unwrap_or(text).parse::<JobRef>())]
    jobs: Vec<JobRef>,
    #[arg(short, long, value_delimiter = ',', value_parser = words::user)]
    pub(super) user: Vec<Uid>,
    #[arg(short = 'M', long, value_parser = ["all"])]
    clusters: Option<String>,
}

/// The states that a job may have in berth while it has the named state in Slurm's terms.
fn berth_states_of(name: &str) -> &'static [State] {
    match &*name.to_ascii_uppercase() {
        "ALL" => {
            &[State::Held, State::Waiting, State::Pending, State::Running, State::Completing, State::Finished]
        }
        "PENDING" | "PD" => &[State::Held, State::Waiting, State::Pending],
        "RUNNING" | "R" | "COMPLETING" | "CG" => &[State::Running, State::Completing],
        _ if outcomes_of(name).is_empty() => &[],
        _ => &[State::Finished],
    }
}

/// The outcomes that a finished job may have while it has the named state in Slurm's terms.
fn outcomes_of(name: &str) -> &'static [Outcome] {
    match &*name.to_ascii_uppercase() {
        "ALL" => &Outcome::ALL,
        "COMPLETED" | "CD" => &[Outcome::Completed],
        "FAILED" | "F" | "OUT_OF_MEMORY" | "OOM" => &[Outcome::Failed],
        "CANCELLED" | "CA" => &[Outcome::Canceled],
        "TIMEOUT" | "TO" => &[Outcome::Timeout],
        "NODE_FAIL" | "NF" => &[Outcome::NodeLost],
        "PREEMPTED" | "PR" => &[Outcome::Preempted],
        _ => &[],
    }
}

impl JobFilter {
    /// The ranges of ids that cover the named jobs and their array elements, sorted and merged. Each range is
    /// a listing's `after` and `through`. If no job is named, there is one unbounded range.
    async fn id_ranges(&self, client: &Client) -> Result<Vec<(Option<JobId>, Option<JobId>)>> {
        if self.jobs.is_empty() {
            return Ok(vec![(None, None)]);
        }
        let mut ranges = Vec::new();
        for &id in &self.jobs {
            let job = match client.call(&ShowJob { id, awaiting: None }).await {
                Ok(detail) => detail.job,
                // As in Slurm, an unknown job is left out without an error.
                Err(RpcError::Refused(_)) => continue,
                Err(error) => return Err(error.into()),
            };
            // The ids of an array's elements follow its own.
            let elements = match job.array {
                Some(array) if job.array_index.is_none() => array.size,
                _ => 0,
            };
            ranges.push((Some(JobId(job.id.0 - 1)), Some(JobId(job.id.0 + elements))));
        }
        ranges.sort_unstable();
        ranges.dedup_by(|next, kept| {
            let touches = next.0 <= kept.1;
            if touches {
                kept.1 = kept.1.max(next.1);
            }
            touches
        });
        Ok(ranges)
    }

    /// Prints the jobs that match, a page at a time. `states` has Slurm's names, and allows any state if it
    /// is empty. The header is printed only once the cluster has answered, so that an error comes without
    /// one.
    pub(super) async fn print_jobs(
        &self,
        client: &Client,
        listing: Listing,
        states: &[String],
        print_header: impl FnOnce() -> io::Result<()>,
        mut print_job: impl FnMut(Job) -> io::Result<()>,
    ) -> Result<()> {
        let berth_states = states.iter().flat_map(|name| berth_states_of(name)).copied().collect();
        let outcomes = states.iter().flat_map(|name| outcomes_of(name)).copied().collect();
        let listing = Listing { users: self.user.clone(), states: berth_states, outcomes, ..listing };
        // Slurm has states, such as SUSPENDED, that no job in berth is ever in. Asking for only those lists
        // nothing.
        let can_match = states.is_empty() || !listing.states.is_empty();
        let has_state = |job: &Job, wanted: &String| {
            state(job).iter().chain(&["all"]).any(|name| name.eq_ignore_ascii_case(wanted))
        };
        let is_wanted = |job: &Job| states.is_empty() || states.iter().any(|wanted| has_state(job, wanted));
        let mut print_header = Some(print_header);
        let mut print_page = |jobs: Vec<Job>| {
            if let Some(print_header) = print_header.take() {
                print_header()?;
            }
            for job in jobs.into_iter().filter(is_wanted) {
                print_job(job)?;
            }
            Ok(())
        };
        let ranges = self.id_ranges(client).await?;
        if can_match {
            for (after, through) in ranges {
                let range = Listing { after, through, ..listing.clone() };
                list::each_page(range, async |page| client.call(page).await, &mut print_page).await?;
            }
        }
        // An empty page prints the header, in case no page has.
        Ok(print_page(Vec::new())?)
    }
}
