//! `berth usage`: shows what each user has used in each queue, or exports the finished jobs as a trace.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::{Result, ensure};
use berth_net::Client;
use berth_net::api::queues::{ListQueues, ListUsage};
use berth_net::api::resources::ListResources;
use berth_net::api::view::{Job, Number, UserUsage};
use berth_sched::formats::swf;
use berth_sched::formats::swf::{FinishedJob, TraceJob};
use berth_sched::job::{Outcome, Uid};
use berth_sched::ledger::Listing;
use clap::Args;

use crate::cli::common::print::{amounts, number};
use crate::cli::common::{Format, print, words};
use crate::cli::jobs::list;

#[derive(Args)]
pub(crate) struct Usage {
    /// Only this user's usage
    #[arg(long, value_parser = words::user)]
    user: Option<Uid>,
    /// Only the usage of this queue, and of the queues within it
    #[arg(short, long, value_name = "NAME")]
    queue: Option<String>,
    /// `swf` prints the finished jobs in Standard Workload Format, for `berth sim`
    #[arg(long = "format", value_name = "FORMAT", conflicts_with = "json", value_parser = ["swf"])]
    export: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl Usage {
    /// Whether `--user` and `--queue` let this user's usage of this queue through.
    fn covers(&self, user: u32, queue: &str) -> bool {
        let lies_in = |outer: &String| {
            queue.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        self.user.is_none_or(|only| only.0 == user) && self.queue.as_ref().is_none_or(lies_in)
    }

    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        if self.export.is_some() {
            return self.export(client).await;
        }
        let mut usages = client.call(&ListUsage).await?;
        usages.retain(|usage| self.covers(usage.user, &usage.queue));
        // Usage outlasts its queue, so an unknown queue is an error only if it has no usage either.
        if let Some(name) = &self.queue
            && usages.is_empty()
        {
            let is_known = client.call(&ListQueues).await?.iter().any(|queue| queue.name == *name);
            ensure!(is_known, "there is no queue `{name}`; `berth queue list` lists them");
        }
        if self.format.json {
            return Ok(print::json(&usages)?);
        }
        let mut names = BTreeMap::new();
        let row = |UserUsage { user, queue, runs, hours, held, recent }| {
            let [cores, gpus, nodes] =
                ["core", "gpu", "node"].map(|kind| number(hours.get(kind).copied().unwrap_or_default()));
            let name = names.entry(user).or_insert_with(|| words::user_name(user)).clone();
            [
                name,
                queue,
                runs.to_string(),
                cores,
                gpus,
                nodes,
                format!("{:.2}%", 100.0 * recent.0),
                amounts(&held),
            ]
        };
        let header = ["USER", "QUEUE", "RUNS", "CORE HOURS", "GPU HOURS", "NODE HOURS", "RECENT", "HOLDS"];
        Ok(print::table(header, usages.into_iter().map(row))?)
    }

    /// Prints the finished jobs in the Standard Workload Format (SWF).
    async fn export(&self, client: &Client) -> Result<()> {
        let all = Listing { finished_too: true, ..list::active() };
        let jobs = list::list(all, async |page| client.call(page).await).await?;
        let history: Vec<_> =
            jobs.iter().filter(|job| self.covers(job.user, &job.queue)).filter_map(swf_record).collect();
        let cores = client.call(&ListResources).await?.totals.get("core").map_or(0.0, |pool| pool.total.0);
        Ok(std::io::stdout().write_all(swf::write(&history, cores as u64).as_bytes())?)
    }
}

/// A finished job as an SWF record, or `None` if it has not run to an end. A job without a time limit counts
/// as having asked for the time that it took.
fn swf_record(job: &Job) -> Option<FinishedJob<'_>> {
    let millis = |Number(seconds): Number| (seconds * 1000.0).round() as u64;
    let [submit, start, end] = [job.submitted, job.started?, job.ended?].map(millis);
    let run = end.saturating_sub(start);
    let size = job.size.get("core").map_or(0, |cores| cores.0 as u32);
    let row = TraceJob {
        job: job.id.0 as i64,
        user: Uid(job.user),
        submit,
        runtime: run,
        limit: job.time_limit.map_or(run, millis),
        size,
    };
    // These are SWF's status codes.
    let status = match job.outcome? {
        Outcome::Completed => 1,
        Outcome::Canceled | Outcome::Preempted => 5,
        _ => 0,
    };
    Some(FinishedJob { row, wait: start.saturating_sub(submit), status, queue: &job.queue })
}
