//! Submitting a job: checking its caller, building its spec, admitting it and committing it. The keep-alive
//! of a job that needs its client is here too.

use std::sync::Arc;
use std::time::Duration;

use berth_net::api::jobs::{KeepAlive, Resources, Submission, Submit};
use berth_net::api::permissions::{check_owner, check_urgency, check_user};
use berth_net::config::Jobs;
use berth_net::{RefusalKind, RpcError, lock};
use berth_sched::allocator::Admission;
use berth_sched::graph::{Graph, VertexId};
use berth_sched::job::{Conditions, JobId, JobKind, Spec, Uid};
use berth_sched::ledger::{AccountChange, Backlog, Command, Ledger, Refusal, Reply, RequestKey, Response};
use berth_sched::policy::Queues;
use berth_sched::request::{Circumstances, Constraint};
use berth_sched::text::hostlist;
use berth_sched::text::units::format_size;
use berth_sched::time::Timestamp;
use berth_sched::version::Version;
use tokio::time::Instant;

use super::common::{MAX_TEXT, PAYLOAD, check_size, request_key};
use super::{Server, host, views};

/// The limit on a job's description, and separately on its script. It bounds what one job adds to every
/// listing and snapshot.
const MAX_JOB_BYTES: usize = 1 << 20;
const MAX_ENVIRONMENT_BYTES: usize = 4 << 20;

impl Server {
    /// Submits a job, and returns its id. `caller` is `None` for an admin, who may submit for any user.
    pub(super) async fn submit(&self, caller: Option<Uid>, call: Submit) -> Result<JobId, RpcError> {
        let began = Instant::now();
        check_user(caller, call.user)?;
        let key = request_key(call.user, call.id, &call.job)?;
        let outcome = self.propose_submission(caller, key, call).await;
        let Reply::Submitted(job) = self.prefer_first_answer(key, outcome)? else {
            return Err(Refusal::RequestReused(key.id).into());
        };
        self.replica.measurements().submission.observe(began.elapsed(), 1);
        tracing::debug!(request = %key.id, job = job.0, user = key.user.0, "submitted");
        Ok(job)
    }

    /// Checks a submission, builds its spec, and commits it to the log.
    async fn propose_submission(
        &self,
        caller: Option<Uid>,
        key: RequestKey,
        Submit { user, mut job, mut environment, inherited, .. }: Submit,
    ) -> Result<Reply, RpcError> {
        self.check_submission(caller, user, &job).await?;
        check_has_processes(&job)?;
        if self.submit_hook.exists() && self.recall(key, &job)?.is_none() {
            job = Box::pin(self.filter_submission(caller, user, job)).await?;
        }
        let _permit = self.enter_throttle(caller)?;
        let environment_bytes = PAYLOAD.size(&environment)?;
        check_size("the job's environment", environment_bytes, MAX_ENVIRONMENT_BYTES)?;
        let bytes = environment_bytes + PAYLOAD.size(&job)?;
        let _bytes_permit = match caller {
            Some(user) => self.throttle.enter_submission(user, bytes).await,
            None => None,
        };
        // A retry gets the first answer, even if the job would not be admitted any more.
        if let Some(first) = self.recall(key, &job)? {
            return Ok(first?);
        }
        environment.script = std::mem::take(&mut job.script);
        check_size("the script", environment.script.len(), MAX_JOB_BYTES)?;
        let (spec, conditions) = self.prepare(user, &job).await?;
        if self.replica.version() >= Version(2) {
            environment.inherited = inherited;
        }
        self.check_backlog(caller).await?;
        let environment = Arc::new(environment);
        self.replica.propose(Some(key), Command::Submit { user, spec, conditions, environment }).await
    }

    /// Refuses a user who submits as another user, or who asks for more urgency than the queue and the QOS allow.
    /// It also brings the ledger's knowledge of the user's groups up to date.
    pub(super) async fn check_submission(
        &self,
        caller: Option<Uid>,
        user: Uid,
        job: &Submission,
    ) -> Result<(), RpcError> {
        check_user(caller, user)?;
        self.refresh_groups(user).await?;
        if caller.is_none() || job.urgency.is_none() {
            return Ok(());
        }
        let queues = self.read(|ledger| Ok(ledger.queues().clone())).await?;
        let chosen = queues.choose_account_and_qos(user, job.account.as_deref(), job.qos.as_deref());
        let qos = chosen.ok().and_then(|(_, qos)| qos);
        queue_names(job)
            .into_iter()
            .try_for_each(|queue| check_urgency(&queues, queue, qos.as_deref(), job.urgency))
    }

    /// Looks up a user's Unix groups if any rule names a group, and records them if they have changed.
    pub(super) async fn refresh_groups(&self, user: Uid) -> Result<(), RpcError> {
        if self.replica.read(|ledger| ledger.named_groups().is_empty()) {
            return Ok(());
        }
        let own = host::groups(user).map_err(RpcError::unavailable)?;
        let change = |ledger: &Ledger| {
            let groups = &own & &ledger.named_groups();
            Ok((groups != *ledger.queues().groups_of(user)).then_some(AccountChange::Groups(user, groups)))
        };
        if let Some(change) = self.read(change).await? {
            self.replica.propose(None, Command::Accounts(change)).await?;
        }
        Ok(())
    }

    /// Refuses a user whose unfinished jobs have reached `jobs.user_jobs` or `jobs.user_bytes`, which limit
    /// how much of the servers' memory one user can fill. An admin has no such limit.
    pub(super) async fn check_backlog(&self, caller: Option<Uid>) -> Result<(), RpcError> {
        let Some(user) = caller else { return Ok(()) };
        let Jobs { user_jobs, user_bytes, .. } = self.jobs;
        let is_full = |backlog: Backlog| backlog.jobs >= user_jobs || backlog.bytes >= user_bytes;
        if !is_full(self.replica.read(|ledger| ledger.backlog(user))) {
            return Ok(());
        }
        // This server's ledger may be behind, so catch up before refusing.
        let backlog = self.read(|ledger| Ok(ledger.backlog(user))).await?;
        let what = if backlog.jobs >= user_jobs {
            format!("has {} unfinished jobs, the most that `jobs.user_jobs` allows", backlog.jobs)
        } else {
            let max_bytes = format_size(user_bytes);
            format!(
                "has unfinished jobs whose scripts, commands and environments fill `jobs.user_bytes`, {max_bytes}"
            )
        };
        if is_full(backlog) {
            let why = format!("user {} {what}; wait for some to finish, or submit an array", user.0);
            return Err(RpcError::Declined(RefusalKind::Full, why));
        }
        Ok(())
    }

    /// Notes that the client of a job is still there, and returns how soon it should call again.
    pub(super) async fn keep_alive(
        &self,
        caller: Option<Uid>,
        KeepAlive(job): KeepAlive,
    ) -> Result<Duration, RpcError> {
        check_owner(job, self.read(|ledger| Ok(ledger.job(job)?.user)).await?, caller)?;
        Ok(self.actors.hear_client(job))
    }

    /// Returns the ledger's answer to an earlier request with this id, or `None` if it knows of none.
    ///
    /// Slurm's commands simplify a job while the cluster is not upgraded. The first try may therefore have been
    /// simpler than its retry.
    fn recall(&self, key: RequestKey, job: &Submission) -> Result<Option<Response>, RpcError> {
        let recall = |key| self.replica.read(|ledger| ledger.recall(key));
        match recall(key) {
            Some(Err(_)) if job.speaks_slurm => {
                Ok(recall(request_key(key.user, key.id, &job.in_first_version())?))
            }
            first => Ok(first),
        }
    }

    /// Checks a submission's size and format version, and builds its admitted spec and the conditions for its
    /// start.
    ///
    /// A refusal may come from a ledger that is behind, so after one this catches up and tries once more.
    pub(super) async fn prepare(
        &self,
        user: Uid,
        job: &Submission,
    ) -> Result<(Arc<Spec>, Conditions), RpcError> {
        check_size("the job's name", job.name.len(), MAX_TEXT)?;
        for (what, name) in [("the account", &job.account), ("the QOS", &job.qos), ("the queue", &job.queue)]
        {
            check_size(what, name.as_ref().map_or(0, String::len), MAX_TEXT)?;
        }
        let (version, bytes) = PAYLOAD.measure(job)?;
        check_size("the job's description", bytes, MAX_JOB_BYTES)?;
        // Proposing would check the version too, but a dry run proposes nothing, and must be refused as the
        // job would be.
        self.replica.require(version).await?;
        if queue_names(job).len() > 1 {
            self.replica.require(Version(2)).await?;
        }
        if let Ok(prepared) = self.build_in_first_queue(user, job) {
            return Ok(prepared);
        }
        self.replica.catch_up().await?;
        self.refresh_groups(user).await?;
        Ok(self.build_in_first_queue(user, job)?)
    }

    /// Builds a job's spec in the first of its queues that accepts it. The spec lists all the queues that do,
    /// if there are several. If none does, the first refusal is returned.
    fn build_in_first_queue(&self, user: Uid, job: &Submission) -> Result<(Arc<Spec>, Conditions), Refusal> {
        let names = queue_names(job);
        if names.len() <= 1 {
            return self.build_spec(user, job.clone());
        }
        let mut results = Vec::new();
        for name in names {
            self.replica.read(|ledger| ledger.queues().check_exists(name))?;
            let built = self.build_spec(user, Submission { queue: Some(name.to_owned()), ..job.clone() });
            results.push(built.and_then(|(spec, conditions)| {
                self.replica.read(|ledger| ledger.draft(user, &spec, &conditions))?;
                Ok((spec, conditions))
            }));
        }
        let queues = Vec::from_iter(results.iter().flatten().map(|(spec, _)| spec.queue.clone()));
        let first = results.iter().position(Result::is_ok).unwrap_or(0);
        let (mut spec, conditions) = results.swap_remove(first)?;
        if queues.len() > 1 {
            Arc::make_mut(&mut spec).queues = queues;
        }
        Ok((spec, conditions))
    }

    /// Turns a submission into an admitted spec, by the graph, queues and reservations in this server's
    /// ledger.
    fn build_spec(&self, user: Uid, job: Submission) -> Result<(Arc<Spec>, Conditions), Refusal> {
        let Submission {
            name,
            resources,
            tasks,
            limit,
            warning,
            requeue,
            cwd,
            output,
            queue,
            placement_rules,
            ..
        } = job;
        let (graph, queues, reserved, volumes_rack) = self.replica.read(|ledger| {
            let volumes_rack = ledger.rack_of_volumes(user, &job.storage.volumes)?;
            let reserved =
                job.reservation.as_deref().map(|name| reserved_nodes(ledger, name, user)).transpose()?;
            Ok::<_, Refusal>((ledger.graph()?.clone(), ledger.queues().clone(), reserved, volumes_rack))
        })?;
        let is_upgraded = self.replica.version() >= Version(2);
        let queue = queue.unwrap_or_default();
        let near_volumes =
            volumes_rack.map(|rack| nodes_in_rack(&graph, rack)).transpose()?.unwrap_or_default();
        let (mut request, flags) = match resources {
            Resources::Flags(flags) => {
                let needs_equal_nodes = !is_upgraded || placement_rules.spread;
                let mut allowed = queues.constraint(&queue);
                allowed.and(&near_volumes);
                let circumstances = Circumstances { allowed, needs_equal_nodes };
                (flags.request_in(&graph, &circumstances)?, Some(Arc::new(flags)))
            }
            Resources::Request(request) => (request, None),
        };
        if let Some((nodes, _)) = &reserved {
            request.constrain(&format!("host:{nodes}").parse()?);
        }
        request.constrain(&near_volumes);
        if is_upgraded {
            request.add_default_memory();
        }
        let request = Arc::new(request);
        let (account, qos) =
            queues.choose_account_and_qos(user, job.account.as_deref(), job.qos.as_deref())?;
        let urgency = job.urgency.unwrap_or_else(|| queues.default_urgency(&queue, qos.as_deref()));
        let spec = Spec {
            name,
            request,
            limit,
            warning,
            urgency,
            queue,
            placement_rules,
            requeue,
            tasks,
            cwd,
            output,
            error: job.error,
            append: job.append,
            kind: job.kind,
            speaks_slurm: job.speaks_slurm,
            has_input: job.has_input,
            comment: job.comment,
            needs_client: job.needs_client && is_upgraded,
            account,
            qos,
            mail: job.mail,
            recovery: job.recovery,
            storage: job.storage,
            input: job.input,
            flags: flags.filter(|_| is_upgraded),
            ..Spec::default()
        };
        let begin =
            job.begin.map(|begin| begin.resolve(berth_net::now())).max(reserved.map(|(_, from)| from));
        let conditions =
            Conditions { hold: job.hold, dependencies: job.dependencies, begin, array: job.array };
        Ok((Arc::new(self.admit(graph, &queues, spec)?), conditions))
    }

    /// Completes a spec with its queue's defaults, and refuses it if it could never run.
    ///
    /// That may need a search of the graph. However long it takes, it holds up neither the ledger nor other
    /// calls.
    pub(super) fn admit(&self, graph: Arc<Graph>, queues: &Queues, spec: Spec) -> Result<Spec, String> {
        let admission = {
            let mut cached = lock(&self.admission);
            cached.take_if(|cached| !Arc::ptr_eq(cached.graph(), &graph));
            cached.get_or_insert_with(|| Arc::new(Admission::new(graph))).clone()
        };
        admission.admit_by(spec, queues, |search| berth_raft::blocking(search))
    }
}

/// The distinct queues that a job names, in order. A job that names none has one empty name.
pub(super) fn queue_names(job: &Submission) -> Vec<&str> {
    let mut names = Vec::new();
    for name in job.queue.as_deref().unwrap_or_default().split(',') {
        if !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// Refuses an allocation or a group of pods, since each of those has a call of its own.
pub(super) fn check_has_processes(job: &Submission) -> Result<(), RpcError> {
    match job.kind {
        JobKind::Allocation { .. } | JobKind::Pods(_) => {
            Err(RpcError::Refused("allocations and pods are not submitted as jobs".into()))
        }
        _ => Ok(()),
    }
}

/// The constraint that keeps a job on the nodes of one rack.
fn nodes_in_rack(graph: &Graph, rack: VertexId) -> Result<Constraint, String> {
    let nodes = graph.nodes().filter(|&node| graph.rack_of(node) == Some(rack));
    format!("host:{}", hostlist::compress(&views::names(graph, nodes))).parse()
}

/// Returns the nodes of a reservation as a hostlist, and its start. It refuses a user who may not use the
/// reservation.
fn reserved_nodes(ledger: &Ledger, name: &str, user: Uid) -> Result<(String, Timestamp), Refusal> {
    let reservation = ledger.reservation(name)?;
    if !reservation.admits(user) || reservation.nodes.is_empty() {
        return Err(format!("reservation `{name}` has no nodes for user {}", user.0).into());
    }
    let nodes = reservation.nodes.iter().map(|units| units.vertex);
    Ok((hostlist::compress(&views::names(ledger.graph()?, nodes)), reservation.from))
}
