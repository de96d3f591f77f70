//! Forecasts of when and where a job would start: for a dry run, and for `berth why`.

use berth_net::RpcError;
use berth_net::api::jobs::{DryRun, Why};
use berth_net::api::view;
use berth_sched::job::{JobRef, Uid};
use berth_sched::ledger::Job;

use super::submit::check_has_processes;
use super::{Server, views};

impl Server {
    /// Checks a job as a submission would, and forecasts it without submitting it.
    pub(super) async fn dry_run(
        &self,
        caller: Option<Uid>,
        DryRun { user, job }: DryRun,
    ) -> Result<view::Forecast, RpcError> {
        self.check_submission(caller, user, &job).await?;
        check_has_processes(&job)?;
        let job = self.filter_submission(caller, user, job).await?;
        let _permit = self.enter_throttle(caller)?;
        let (spec, conditions) = self.prepare(user, &job).await?;
        let _forecast_turn = self.throttle.enter_forecast(caller).await;
        let draft = self.read(|ledger| ledger.draft(user, &spec, &conditions)).await?;
        self.forecast(draft).await
    }

    /// Says why a submitted job waits, and when and where it is expected to start.
    pub(super) async fn why(&self, caller: Option<Uid>, Why(job): Why) -> Result<view::Forecast, RpcError> {
        let _permit = self.enter_throttle(caller)?;
        let _forecast_turn = self.throttle.enter_forecast(caller).await;
        self.forecast_job(job).await
    }

    /// Forecasts a job that is in the ledger.
    pub(super) async fn forecast_job(&self, job: JobRef) -> Result<view::Forecast, RpcError> {
        let job = self.read(|ledger| Ok(ledger.find(ledger.resolve(job)?)?.into_owned())).await?;
        self.forecast(job).await
    }

    /// Forecasts a job, which need not have been submitted. The allocator is asked only if the ledger can
    /// tell from when the job may start.
    pub(super) async fn forecast(&self, job: Job) -> Result<view::Forecast, RpcError> {
        let forecast = match self.replica.read(|ledger| ledger.eligible_from(&job)) {
            Some(begin) => Some(self.actors.forecast(job.queued_job(), begin).await?),
            None => None,
        };
        Ok(self.replica.read(|ledger| views::forecast(ledger, &job, forecast))?)
    }
}
