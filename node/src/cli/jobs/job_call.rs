//! A job that is ready to be submitted, and sending it.

use anyhow::{Result, anyhow};
use berth_net::api::jobs::{DryRun, Submit};
use berth_net::{Client, RpcError};
use berth_sched::job::JobId;

use super::why;
use crate::cli::common::{Format, print};
use crate::cli::say;

pub(crate) struct JobCall {
    pub(crate) submit: Submit,
    /// Whether its comment came from Slurm's option, which a cluster at format version 1 accepts and does not keep.
    pub(crate) may_drop_comment: bool,
}

impl JobCall {
    /// Makes a call, and makes it again without the comment if only that needs an upgrade and may be dropped.
    pub(crate) async fn send<T>(
        &self,
        call: impl AsyncFn(&Submit) -> Result<T, RpcError>,
    ) -> Result<T, RpcError> {
        match call(&self.submit).await {
            Err(RpcError::NeedsUpgrade(_)) if self.may_drop_comment => {
                say("--comment is not kept until an admin has run `berth cluster upgrade`");
                let mut plain = self.submit.clone();
                plain.job.comment = None;
                call(&plain).await
            }
            Err(error @ RpcError::NeedsUpgrade(_)) if self.submit.job.comment.is_some() => {
                Err(RpcError::Refused(format!("--comment: {error}")))
            }
            reply => reply,
        }
    }

    pub(crate) fn retry_advice(&self) -> String {
        format!("To try again without risking a second job, add --request-id {}", self.submit.id)
    }

    pub(crate) async fn queue(&self, client: &Client) -> Result<JobId> {
        match self.send(async |submit| client.call(submit).await).await {
            Err(why) if !why.is_final() => Err(anyhow!("{why}. {}", self.retry_advice())),
            reply => Ok(reply?),
        }
    }

    /// Prints the job's id, or for a dry run what would become of it.
    pub(crate) async fn queue_or_try(&self, client: &Client, dry_run: Option<Format>) -> Result<()> {
        let Some(format) = dry_run else { return Ok(print::line(self.queue(client).await?)?) };
        let try_out =
            async |submit: &Submit| client.call(&DryRun { user: submit.user, job: submit.job.clone() }).await;
        Ok(why::show("", self.send(try_out).await?, format)?)
    }
}
