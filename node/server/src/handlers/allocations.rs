//! Allocations without processes: an outside program asks berth for resources, uses them by itself, and
//! releases them. Each allocation is a job that its user names by a key.

use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_net::api::allocations::{ListAllocations, Match, Matched, Mode, Release, ShowAllocation, Verdict};
use berth_net::api::jobs::{ShowJob, Submission};
use berth_net::api::permissions::check_user;
use berth_net::api::view;
use berth_sched::job::{JobId, JobKind, State, Uid};
use berth_sched::ledger::{Command, JobAction, Ledger, Refusal, Released, Reply, Selection};

use super::common::{request_digest, request_key};
use super::{PAGE, Server, views};

/// How long a match waits for the grant of an allocation that its forecast says will fit.
const GRANT_TIMEOUT: Duration = Duration::from_secs(5);

impl Server {
    /// Tests whether an allocation fits, makes it only if it fits now, or submits it to wait, as `mode` says.
    /// A repeated call with the same key and request reports on the first call's allocation.
    pub(super) async fn match_now(
        &self,
        caller: Option<Uid>,
        Match { user, key, mode, job }: Match,
    ) -> Result<Matched, RpcError> {
        check_allocation_options(&job)?;
        self.check_submission(caller, user, &job).await?;
        let permit = self.enter_throttle(caller)?;
        // An allocation has no processes, so the fields that describe them are dropped.
        let mut job = Submission {
            name: if job.name.is_empty() { key.clone() } else { job.name },
            resources: job.resources,
            limit: job.limit,
            urgency: job.urgency,
            queue: job.queue,
            placement_rules: job.placement_rules,
            begin: job.begin,
            reservation: job.reservation,
            comment: job.comment,
            account: job.account,
            qos: job.qos,
            ..Submission::default()
        };
        let digest = request_digest(&(mode, &job))?;
        if mode != Mode::Test
            && let Some(id) = self.read(|ledger| ledger.earlier_allocation(user, &key, digest)).await?
        {
            return self.match_result(user, id, mode, mode == Mode::Allocate).await;
        }
        job.kind = JobKind::Allocation { key, digest };
        let (job, _permit) = if self.submit_hook.exists() {
            drop(permit);
            (self.filter_submission(caller, user, job).await?, self.enter_throttle(caller)?)
        } else {
            (job, permit)
        };
        let (spec, conditions) = self.prepare(user, &job).await?;
        let forecast_turn = self.throttle.enter_forecast(caller).await;
        let draft = self.read(|ledger| ledger.draft(user, &spec, &conditions)).await?;
        let forecast = self.forecast(draft).await?;
        drop(forecast_turn);
        let fits = forecast.reason.is_none() && forecast.victims.is_empty();
        if mode == Mode::Test || (mode == Mode::Allocate && !fits) {
            let result = if fits { Verdict::Fits } else { Verdict::Busy };
            return Ok(Matched { result, job: None, forecast: Some(forecast) });
        }
        self.check_backlog(caller).await?;
        let submit = Command::Submit { user, spec, conditions, environment: Arc::default() };
        let Reply::Submitted(id) = self.replica.propose(None, submit).await? else {
            return Err(RpcError::unavailable("the ledger gave no job id"));
        };
        self.match_result(user, id, mode, fits).await
    }

    /// Reports what has become of a submitted allocation. With `expects_grant`, it first waits a while for
    /// the grant. In [`Mode::Allocate`], it cancels an allocation that still waits.
    async fn match_result(
        &self,
        user: Uid,
        id: JobId,
        mode: Mode,
        expects_grant: bool,
    ) -> Result<Matched, RpcError> {
        let is_waiting =
            || self.replica.read(|ledger| ledger.job(id).is_ok_and(|job| job.state <= State::Pending));
        if expects_grant {
            self.actors.await_job(id, GRANT_TIMEOUT, || !is_waiting()).await;
        }
        let forecast = if is_waiting() { Some(self.forecast_job(id.into()).await?) } else { None };
        if mode == Mode::Allocate && forecast.is_some() {
            // Another job took the resources first. Hold before cancelling: unlike a cancel, a hold is
            // refused if the grant has come after all.
            let control = |action| Command::Control { user, jobs: Selection::These(vec![id.into()]), action };
            match self.replica.propose(None, control(JobAction::Hold)).await {
                Ok(_) => _ = self.replica.propose(None, control(JobAction::Cancel)).await?,
                Err(RpcError::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let job = self.show_job(Some(user), ShowJob { id: id.into(), awaiting: None }).await?.job;
        let result = match job.state {
            State::Running => Verdict::Allocated,
            state if state <= State::Pending => Verdict::Reserved,
            _ if job.started.is_some() => Verdict::Released,
            _ => Verdict::Busy,
        };
        Ok(Matched { result, forecast: forecast.filter(|_| job.started.is_none()), job: Some(job) })
    }

    /// Releases some nodes of an allocation, or all of it.
    pub(super) async fn release(
        &self,
        caller: Option<Uid>,
        Release { id, user, key, nodes }: Release,
    ) -> Result<Released, RpcError> {
        check_user(caller, user)?;
        let _permit = self.enter_throttle(caller)?;
        if self.read(|ledger| Ok(ledger.allocation(user, &key).is_none())).await? {
            return Ok(Released::NoSuchAllocation);
        }
        let request = request_key(user, id, &(&key, &nodes))?;
        match self.replica.propose(Some(request), Command::Release { user, key, nodes }).await? {
            Reply::Released(result) => Ok(result),
            _ => Err(Refusal::RequestReused(id).into()),
        }
    }

    /// Returns `None` if the user has no allocation with this key.
    pub(super) async fn show_allocation(
        &self,
        ShowAllocation { user, key }: ShowAllocation,
    ) -> Result<Option<view::Job>, RpcError> {
        let mut job = self
            .read(|ledger| ledger.allocation(user, &key).map(|job| views::job(ledger, job)).transpose())
            .await?;
        self.explain_waits(job.as_mut_slice()).await;
        Ok(job)
    }

    /// Lists one page of allocations.
    pub(super) async fn list_allocations(
        &self,
        ListAllocations { after }: ListAllocations,
    ) -> Result<Vec<view::Job>, RpcError> {
        let page = |ledger: &Ledger| {
            ledger.allocations(after).take(PAGE).map(|job| views::job(ledger, job)).collect()
        };
        let mut jobs: Vec<_> = self.read(page).await?;
        self.explain_waits(&mut jobs).await;
        Ok(jobs)
    }
}

/// Refuses the options that would change when or how often an allocation is granted.
fn check_allocation_options(job: &Submission) -> Result<(), RpcError> {
    let unsupported = [
        ("hold", job.hold),
        ("dependency", !job.dependencies.is_empty()),
        ("array", job.array.is_some()),
        ("requeue", job.requeue),
        ("on_node_loss", job.recovery.on_node_loss.is_some()),
        ("restarts", job.recovery.restarts > 0),
        ("watchdog", job.recovery.watchdog.is_some()),
        ("node_grace", job.recovery.node_grace.is_some()),
        ("volume", !job.storage.volumes.is_empty()),
        ("stage_in", job.storage.stage_in.is_some()),
        ("stage_out", job.storage.stage_out.is_some()),
    ];
    match unsupported.iter().find(|(_, is_given)| *is_given) {
        Some((name, _)) => {
            Err(RpcError::Refused(format!("an allocation cannot have `{name}`; leave it out")))
        }
        None => Ok(()),
    }
}
