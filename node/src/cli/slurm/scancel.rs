//! `scancel`: cancels or signals jobs, chosen by id, by user or by name.

use anyhow::Result;
use berth_net::api::control::Action;
use berth_net::api::jobs::ShowJob;
use berth_net::api::view::Job;
use berth_net::{Client, RpcError};
use berth_sched::job::{JobRef, Signal, SignalTarget, State, Uid};
use berth_sched::ledger::{JobAction, Listing, Selection};
use clap::Args;

use crate::cli::common::client::{control, user};
use crate::cli::common::words;
use crate::cli::jobs::list;

#[derive(Args)]
pub(crate) struct Scancel {
    #[arg(value_name = "ID", value_delimiter = ',', required_unless_present_any = ["user", "me", "name"])]
    ids: Vec<JobRef>,
    /// Send this signal to the job's steps, instead of canceling the job
    #[arg(short, long)]
    signal: Option<Signal>,
    /// Signal only the batch script
    #[arg(short, long)]
    batch: bool,
    /// Signal the batch script too
    #[arg(short, long)]
    full: bool,
    /// Say nothing of jobs that are unknown or have ended
    #[arg(short = 'Q', long)]
    quiet: bool,
    #[arg(short, long, value_parser = words::user)]
    user: Option<Uid>,
    #[arg(long)]
    me: bool,
    #[arg(short, long, alias = "jobname")]
    name: Option<String>,
    #[arg(short = 'M', long, value_parser = ["all"])]
    clusters: Option<String>,
}

impl Scancel {
    pub(super) async fn run(self, client: &Client) -> Result<()> {
        let action = self.action();
        let mut outcome = Ok(());
        // As in Slurm, one bad id does not spare the other jobs. The first error is reported at the end.
        for id in self.chosen_jobs(client).await? {
            let result = control(client, Action::Jobs(Selection::These(vec![id]), action.clone())).await;
            if self.quiet && result.is_err() && is_unknown_or_over(client, id).await {
                continue;
            }
            outcome = outcome.and(result);
        }
        outcome
    }

    fn action(&self) -> JobAction {
        let target = if self.full {
            SignalTarget::Both
        } else if self.batch {
            SignalTarget::Script
        } else {
            SignalTarget::Steps
        };
        match self.signal {
            None | Some(Signal::Kill) => JobAction::Cancel,
            Some(signal) => JobAction::Signal(signal, target),
        }
    }

    /// The jobs to act on. A user or a name narrows the ids that were given, or else chooses among all
    /// active jobs.
    async fn chosen_jobs(&self, client: &Client) -> Result<Vec<JobRef>> {
        // As in Slurm, a name alone means the caller's own jobs, unless the caller is root.
        let is_by_name = self.name.is_some() && self.ids.is_empty() && user() != Uid(0);
        let mut owner = self.user;
        if owner.is_none() && (self.me || is_by_name) {
            owner = Some(user());
        }
        let mut ids = self.ids.clone();
        if owner.is_none() && self.name.is_none() {
            return Ok(ids);
        }
        let users = Vec::from_iter(owner);
        let names = Vec::from_iter(self.name.clone());
        let listing = Listing { users, names, ..list::active() };
        let matching = list::list(listing, async |page| client.call(page).await).await?;
        // One listed job may stand for many array elements, which all have their array's user and name.
        if ids.is_empty() {
            return Ok(matching.iter().map(list::whole).collect());
        }
        ids.retain(|given| matching.iter().any(|job| is_named(job, &given.id.into())));
        Ok(ids)
    }
}

async fn is_unknown_or_over(client: &Client, id: JobRef) -> bool {
    match client.call(&ShowJob { id, awaiting: None }).await {
        Ok(detail) => detail.job.state >= State::Completing,
        Err(error) => matches!(error, RpcError::Refused(_)),
    }
}

/// Whether `name` refers to this job, or to the array that it is an element of.
fn is_named(job: &Job, name: &JobRef) -> bool {
    job.name_in_commands() == *name
        || (name.index.is_none() && (job.id == name.id || job.array_id == Some(name.id)))
}
