//! One attempt's tasks, from their start until the last of their processes is gone.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use berth_net::api::permissions::check_owner;
use berth_net::api::steps::{StepReply, StepRequest};
use berth_net::codec::with_checksum;
use berth_net::{RpcError, lock};
use berth_sched::agent::RuntimeControls;
use berth_sched::job::{
    Abort, Cause, Environment, JobKind, Outcome, Output, Signal, SignalTarget, TimeLimitSignal, Uid,
};
use berth_sched::text::units::{format_duration, format_size};
use berth_sched::version::Version;
use futures_util::future::join_all;
use tokio::net::UnixStream;
use tokio::sync::watch;
use uuid::Uuid;

use super::lease::HeldLease;
use super::output::Outputs;
use super::pipes::Feed;
use super::pmi::{Passed, PmiGroup};
use super::spawn::Spawn;
use super::step::Step;
use super::wire::{Control, FORMAT, LaunchSpec, Status};
use super::{Owner, ProcessGroup, ProcessGroupId, pipes, pmi, rlimits, variables};

pub(super) const KILLED: i32 = 128 + 9;
const WATCH_PERIOD: Duration = Duration::from_secs(1);
const MAX_STEP_TASKS: u32 = 1 << 14;
const MAX_STEPS: usize = 100_000;

pub(super) struct Tasks {
    plan: Arc<LaunchSpec>,
    pub(super) lease: HeldLease,
    outputs: OnceLock<Outputs>,
    pub(super) control: watch::Sender<Control>,
    pub(super) status: watch::Sender<Status>,
    pub(super) passed: watch::Sender<Passed>,
    has_started: watch::Sender<bool>,
    feed: Feed,
    /// `None` once no more may begin.
    steps: Mutex<Option<BTreeMap<Uuid, Arc<Step>>>>,
}

/// A task's rank among all, and on this node.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rank: u32,
    pub(super) local_rank: u32,
    pub(super) tasks: u32,
}

impl Tasks {
    pub(super) fn new(plan: LaunchSpec) -> Self {
        Self {
            lease: HeldLease::new(plan.lease),
            plan: Arc::new(plan),
            outputs: OnceLock::new(),
            control: watch::Sender::default(),
            status: watch::Sender::default(),
            passed: watch::Sender::default(),
            has_started: watch::Sender::default(),
            feed: Feed::default(),
            steps: Mutex::new(Some(BTreeMap::new())),
        }
    }

    fn steps(&self) -> MutexGuard<'_, Option<BTreeMap<Uuid, Arc<Step>>>> {
        lock(&self.steps)
    }

    pub(super) async fn run(&self) {
        tokio::select! {
            () = self.run_to_end() => {}
            never = self.keep_lease() => never,
        }
    }

    /// Keeps its processes frozen while its lease is not valid. It never returns.
    async fn keep_lease<T>(&self) -> T {
        let tracker = &self.plan.tracker;
        loop {
            self.lease.expired().await;
            while !self.lease.is_valid() {
                let groups = self.status.borrow().groups.clone();
                tracker.set_frozen(&groups, true).await;
                tokio::select! {
                    () = self.lease.valid() => {}
                    // A successor may be running, so these get no time to write a last checkpoint.
                    _ = self.told_to_stop() => {
                        tracker.empty().await;
                        groups.iter().for_each(|group| group.signal(Signal::Kill));
                        return std::future::pending().await;
                    }
                    // A signal may have missed a process that was being born.
                    () = tokio::time::sleep(WATCH_PERIOD) => {}
                }
            }
            let groups = self.status.borrow().groups.clone();
            tracker.set_frozen(&groups, false).await;
        }
    }

    /// Waits until a process may start.
    pub(super) async fn may_start(&self) -> io::Result<()> {
        tokio::select! {
            biased;
            () = self.lease.valid() => Ok(()),
            _ = self.told_to_stop() => Err(io::Error::other("the job was stopped while it had no lease")),
        }
    }

    /// Ends the job if it runs out of memory or its output is lost, and tells MPI of other nodes. It never returns.
    async fn watch<T>(&self, gang: &PmiGroup) -> T {
        let memory = async {
            loop {
                tokio::time::sleep(WATCH_PERIOD).await;
                self.check_memory();
            }
        };
        let output = async {
            if let Some(outputs) = self.outputs.get() {
                self.abort(Abort::failed(Cause::OutputFailed, outputs.failed().await));
            }
        };
        let others = async {
            let has_ended =
                |control: &Control| control.controls.as_ref().is_some_and(|own| own.has_ended_node);
            let _ = self.control.subscribe().wait_for(has_ended).await;
            gang.note_ended_node();
        };
        tokio::join!(memory, output, others).0
    }

    /// What its log is to say of its end. An attached client says that itself.
    fn last_line(&self) -> Option<String> {
        let launch = &self.plan.launch;
        let reason = match &self.status.borrow().abort {
            // Each node finds that the time is up.
            Some(abort) if abort.outcome == Outcome::Timeout && launch.node_index > 0 => None,
            Some(abort) => Some(abort.reason.clone()),
            None => self.control.borrow().reason.clone(),
        };
        let reason = reason.filter(|_| launch.spec.output != Output::Split)?;
        Some(format!("job {} was stopped: {}", self.plan.attempt.job, reason.replace(char::is_control, " ")))
    }

    async fn finish_output(&self) {
        let Some(outputs) = self.outputs.get() else { return };
        let finish = async {
            let failure = outputs.finish().await;
            if let Some(line) = self.last_line() {
                outputs.note(line).await;
            }
            failure
        };
        let finished = tokio::time::timeout(self.plan.kill_timeout, finish).await;
        if let Some(why) =
            finished.unwrap_or_else(|_| Some("its output's file system does not answer".into()))
        {
            self.abort(Abort::failed(Cause::OutputFailed, why));
        }
    }

    /// Opens its output, and says there what it could not inherit.
    async fn open_output(&self) -> io::Result<&Outputs> {
        if let Some(outputs) = self.outputs.get() {
            return Ok(outputs);
        }
        let opened = Outputs::open(self.plan.clone()).await?;
        let outputs = self.outputs.get_or_init(|| opened);
        let inherited = &self.plan.launch.environment.inherited;
        let own = self.plan.owner.group();
        if self.plan.launch.node_index == 0 {
            if let Some(group) = inherited.group.filter(|&group| group != own) {
                outputs
                    .note(format!("the job has group {own}, since this node cannot give it {group}"))
                    .await;
            }
            for option in rlimits::lowered(inherited) {
                outputs.note(format!("`ulimit {option}` is lowered to this node's hard limit")).await;
            }
        }
        Ok(outputs)
    }

    async fn run_to_end(&self) {
        let (started, unstarted) = self.start().await;
        self.has_started.send_replace(true);
        let (groups, sockets): (Vec<ProcessGroup>, _) = started.into_iter().unzip();
        let marks: Vec<ProcessGroupId> = groups.iter().filter_map(ProcessGroup::mark).collect();
        self.status.send_modify(|status| status.groups.clone_from(&marks));
        let running = async {
            // A node without tasks of its own is there for steps.
            if groups.is_empty() {
                self.told_to_stop().await;
            }
            let codes = join_all(groups.into_iter().map(|group| self.see_out(group))).await;
            // Steps get their whole grace period, even if the script that began them does not use its own.
            let steps = self.steps().clone().filter(|_| self.is_stopping()).unwrap_or_default();
            join_all(steps.values().map(|step| step.delivered())).await;
            codes
        };
        let gang = self.gang();
        let blame = |how: Option<String>| {
            how.into_iter()
                .filter(|_| self.minds(&gang))
                .for_each(|how| self.abort(Abort::failed(Cause::RankLeft, how)))
        };
        let mpi = async {
            blame(Some(gang.serve(sockets, &self.status, &self.passed).await));
            std::future::pending().await
        };
        let codes = tokio::select! {
            codes = running => codes,
            never = self.steer(&marks) => never,
            never = mpi => never,
            never = self.watch(&gang) => never,
        };
        blame(gang.desertion());
        let tracker = &self.plan.tracker;
        let steps = self.steps().take();
        steps.iter().flat_map(BTreeMap::values).for_each(|step| _ = step.signal(Signal::Kill));
        // Those that have outlasted their own deadline get no second one.
        let is_stuck = self.status.borrow().is_stuck;
        self.within(if is_stuck { Duration::ZERO } else { self.plan.kill_timeout }, tracker.empty()).await;
        self.check_memory();
        self.finish_output().await;
        let ended = Some((unstarted.or(codes.into_iter().max()), tracker.cgroup.used()));
        tracker.remove().await;
        self.status.send_modify(|status| (status.groups, status.ended) = (Vec::new(), ended));
    }

    pub(super) fn leave_result(&self, version: Version) {
        let status = self.status.borrow().limited_to(version);
        let _ = FORMAT
            .at(version)
            .encode(&status)
            .map(|bytes| std::fs::write(&self.plan.result, with_checksum(bytes)));
    }

    /// `None` if there is no such step, and can be none.
    pub(super) async fn step(
        self: Arc<Self>,
        id: Uuid,
        ask: StepRequest,
        caller: Option<Uid>,
    ) -> Result<Option<StepReply>, RpcError> {
        check_owner(self.plan.attempt.job, self.plan.launch.user, caller)?;
        match ask {
            StepRequest::Write { offset, bytes } if id.is_nil() => {
                let _ = self.has_started.subscribe().wait_for(|&has| has).await;
                Ok(Some(self.feed.write(offset, &bytes).await))
            }
            ask => self.ask_step(id, ask).await,
        }
    }

    async fn ask_step(self: Arc<Self>, id: Uuid, ask: StepRequest) -> Result<Option<StepReply>, RpcError> {
        let step = {
            let mut guard = self.steps();
            let Some(steps) = guard.as_mut() else { return Ok(None) };
            if let StepRequest::Begin(plan) = &ask
                && !steps.contains_key(&id)
            {
                check_room(steps.len(), plan.count)?;
                let step = steps.entry(id).or_default().clone();
                let plan = plan.clone();
                let tasks = self.clone();
                tokio::spawn(async move { step.run(id, plan, &tasks).await });
            }
            let Some(step) = steps.get(&id) else { return Ok(None) };
            step.clone()
        };
        // The client was in the script's process group, and passes on the signal that the step has had already.
        if matches!(ask, StepRequest::Signal(Signal::Term)) && self.is_stopping() {
            return Ok(Some(StepReply::Done));
        }
        Ok(Some(step.answer(ask).await))
    }

    fn gang(&self) -> PmiGroup {
        let LaunchSpec { attempt, launch, .. } = &*self.plan;
        let id = Uuid::from_u64_pair(attempt.job.0, attempt.number.into());
        let ranks = self.commands().into_iter().map(|(_, rank)| rank);
        PmiGroup::new(id, ranks, if launch.spec.kind == JobKind::Tasks { launch.tasks } else { 1 })
    }

    /// Whether a rank's going is the cause of anything: it has others to keep waiting, and nothing killed it.
    pub(super) fn minds(&self, gang: &PmiGroup) -> bool {
        if gang.size <= 1 {
            return false;
        }
        self.check_memory();
        !self.is_stopping()
    }

    fn abort(&self, abort: Abort) {
        self.status.send_modify(|status| _ = status.abort.get_or_insert(abort));
    }

    fn is_stopping(&self) -> bool {
        self.control.borrow().stop.is_some() || self.status.borrow().abort.is_some()
    }

    /// Returns the time from SIGTERM to SIGKILL.
    async fn told_to_stop(&self) -> Duration {
        let mut control = self.control.subscribe();
        let mut status = self.status.subscribe();
        let told = async { control.wait_for(|control| control.stop.is_some()).await.ok()?.stop? };
        let aborted = async { status.wait_for(|status| status.abort.is_some()).await.is_ok() };
        tokio::select! {
            grace = told => grace.unwrap_or(self.plan.kill_wait),
            _ = aborted => self.plan.kill_wait,
        }
    }

    async fn out_of_grace(&self) {
        tokio::time::sleep(self.told_to_stop().await).await;
    }

    /// Each command to start here, with its rank.
    fn commands(&self) -> Vec<(Vec<String>, u32)> {
        let launch = &self.plan.launch;
        let script = self.plan.tracker.script.display().to_string();
        let words = |task: u32| launch.spec.tasks.get(task as usize).map_or(&[][..], |task| &task.command);
        match &launch.spec.kind {
            JobKind::Tasks => {
                let ranks =
                    launch.ranks.iter().flat_map(|own| (0..own.count).map(|n| (own.task, own.first + n)));
                ranks.map(|(task, rank)| (words(task).to_vec(), rank)).collect()
            }
            JobKind::Script { interpreter } if launch.node_index == 0 => {
                vec![(
                    interpreter.iter().chain([&script]).chain(words(0).iter().skip(1)).cloned().collect(),
                    0,
                )]
            }
            JobKind::Script { .. } | JobKind::Client | JobKind::Allocation { .. } | JobKind::Pods(_) => {
                Vec::new()
            }
        }
    }

    /// With the exit code of a task that could not be started.
    async fn start(&self) -> (Vec<(ProcessGroup, UnixStream)>, Option<i32>) {
        let launch = &self.plan.launch;
        let mut groups = Vec::new();
        for (local_rank, (words, rank)) in (0..).zip(self.commands()).take_while(|_| !self.is_stopping()) {
            if self.may_start().await.is_err() {
                return (groups, Some(KILLED));
            }
            let spawned = tokio::select! {
                spawned = self.spawn(&words, Place { rank, local_rank, tasks: launch.tasks }) => spawned,
                () = self.out_of_grace() => return (groups, Some(KILLED)),
            };
            match spawned {
                Ok(group) => groups.push(group),
                Err(error) => {
                    let (code, why) = launch_failure(self.owner(), &words, &launch.spec.cwd, &error).await;
                    self.abort(Abort::failed(Cause::LaunchFailed, why));
                    return (groups, Some(code));
                }
            }
        }
        (groups, None)
    }

    async fn spawn(&self, words: &[String], place: Place) -> io::Result<(ProcessGroup, UnixStream)> {
        let LaunchSpec { launch, owner, .. } = &*self.plan;
        let [stdout, stderr] = self.open_output().await?.streams(owner)?;
        let stdin = if launch.spec.has_input && place.rank == 0 {
            let (ours, theirs) = pipes::input(owner)?;
            self.feed.attach(Some(ours)).await;
            theirs
        } else {
            pipes::nowhere()?
        };
        let birth =
            self.birth(words, &launch.environment, &launch.spec.cwd, place, [stdin, stdout, stderr])?;
        // A script is not one of the job's tasks, so a program that it starts itself is alone.
        let place = if launch.spec.kind == JobKind::Tasks { place } else { Place { tasks: 1, ..place } };
        pmi::spawn(birth, place).await
    }

    pub(super) fn birth(
        &self,
        words: &[String],
        environment: &Environment,
        cwd: &str,
        place: Place,
        streams: [OwnedFd; 3],
    ) -> io::Result<Spawn> {
        let LaunchSpec { tracker, owner, launch, variables: of_job, limits, .. } = &*self.plan;
        if let Some(limits) = limits.as_ref().filter(|_| tracker.cgroup.is_missing()) {
            tracker.cgroup.create(limits)?;
            tracker.cgroup.deny_devices(&limits.barred)?;
        }
        let gpu_filters = variables::GPU_FILTERS.iter().filter(|_| launch.resources.gpus.of > 0);
        let dropped =
            Vec::from_iter(variables::NOT_INHERITED.iter().chain(gpu_filters).map(|own| own.as_bytes()));
        let inherited = environment.iter().filter(|(name, _)| !dropped.contains(name));
        let own = variables::of_task(launch, of_job, place).into_iter().chain([tracker.variable()]);
        let own = own.map(|(name, value)| (name.into_bytes(), value.into_bytes()));
        Ok(Spawn {
            words: words.to_vec(),
            variables: inherited.map(|(name, value)| (name.to_vec(), value.to_vec())).chain(own).collect(),
            streams,
            doors: tracker.cgroup.doors()?,
            user: owner.ids(),
            umask: environment.umask,
            limits: rlimits::to_set(&environment.inherited),
            cwd: CString::new(cwd)?,
            has_terminal: false,
        })
    }

    /// Returns a task's exit code, once its group is gone.
    pub(super) async fn see_out(&self, mut group: ProcessGroup) -> i32 {
        tokio::select! {
            _ = group.wait() => {}
            grace = self.told_to_stop() => {
                if self.lease.is_valid() {
                    group.terminate(grace).await;
                }
            }
        }
        self.check_memory();
        self.within(self.plan.kill_timeout, group.finish()).await.unwrap_or(KILLED)
    }

    /// A process that is stuck in the kernel must not keep its job from ending.
    async fn within<T>(&self, timeout: Duration, killing: impl Future<Output = T>) -> Option<T> {
        let killed = tokio::time::timeout(timeout, killing).await.ok();
        self.status
            .send_if_modified(|status| killed.is_none() && !std::mem::replace(&mut status.is_stuck, true));
        killed
    }

    pub(super) fn owner(&self) -> &Owner {
        &self.plan.owner
    }

    fn check_memory(&self) {
        let cgroup = &self.plan.tracker.cgroup;
        if cgroup.has_oom_kills() {
            let limit = self.plan.launch.resources.memory;
            let detail = if limit > 0 && cgroup.has_reached_memory_limit() {
                let is_default = self.plan.launch.spec.request.has_default_memory();
                let advice = if is_default {
                    ", which is its cores' part of the node's; ask for more with --mem"
                } else {
                    ""
                };
                format!("it passed its {}{advice}", format_size(limit))
            } else {
                "the node had none left".to_owned()
            };
            self.abort(Abort::out_of_memory(&detail));
        }
    }

    fn signal(&self, groups: &[ProcessGroupId], signal: Signal, audience: SignalTarget) {
        let steps = self.steps();
        let steps = steps.iter().flat_map(BTreeMap::values).filter(|_| audience != SignalTarget::Script);
        let any_steps = steps.filter(|step| step.signal(signal)).count() > 0;
        match audience {
            _ if self.plan.launch.spec.kind == JobKind::Tasks => {
                groups.iter().for_each(|group| group.signal(signal))
            }
            SignalTarget::Busy if !any_steps => groups.iter().for_each(|group| group.signal(signal)),
            // Its children include the clients of its steps, which a signal would end.
            SignalTarget::Script | SignalTarget::Both => {
                groups.iter().for_each(|group| group.signal_leader(signal))
            }
            SignalTarget::Busy | SignalTarget::Steps => {}
        }
    }

    /// Passes on signals, and enforces the time limit, counted from now, however that changes. It never returns.
    async fn steer<T>(&self, groups: &[ProcessGroupId]) -> T {
        let spec = &self.plan.launch.spec;
        let started = Instant::now();
        let mut control = self.control.subscribe();
        let mut warning = spec.warning;
        let mut sent = 0;
        loop {
            let controls = control.borrow_and_update().controls.clone();
            let RuntimeControls { limit, signals, .. } =
                controls.unwrap_or(RuntimeControls { limit: spec.limit, ..RuntimeControls::default() });
            for &(signal, audience) in signals.iter().skip(sent) {
                self.signal(groups, signal, audience);
            }
            sent = sent.max(signals.len());
            let due = limit
                .map(|limit| limit.saturating_sub(warning.map_or(Duration::ZERO, |warning| warning.before)));
            tokio::select! {
                () = tokio::time::sleep(due.unwrap_or_default().saturating_sub(started.elapsed())), if due.is_some() => {}
                _ = control.changed() => continue,
            }
            let Some(TimeLimitSignal { signal, audience, .. }) = warning.take() else {
                let limit = format_duration(limit.unwrap_or_default());
                self.abort(Abort::new(Outcome::Timeout, format!("the time limit of {limit} has passed")));
                return std::future::pending().await;
            };
            self.signal(groups, signal, audience);
        }
    }
}

/// It must be a refusal: a client retries anything else for as long as the job runs.
fn check_room(earlier_steps: usize, tasks: u32) -> Result<(), RpcError> {
    if tasks > MAX_STEP_TASKS {
        return Err(RpcError::Refused(format!(
            "a step may have {MAX_STEP_TASKS} tasks on a node, not {tasks}; spread it over more nodes"
        )));
    }
    if earlier_steps >= MAX_STEPS {
        return Err(RpcError::Refused(format!(
            "a job may run {MAX_STEPS} steps on a node; go on in another job"
        )));
    }
    Ok(())
}

/// The exit code that a shell would give, and the reason.
pub(super) async fn launch_failure(
    owner: &Owner,
    words: &[String],
    cwd: &str,
    error: &io::Error,
) -> (i32, String) {
    let owner = owner.clone();
    let dir = cwd.to_owned();
    if let Ok(Err(why)) = tokio::task::spawn_blocking(move || owner.check_directory(&dir)).await {
        return (1, why);
    }
    let program: String = words.iter().take(1).flat_map(|word| word.chars()).take(200).collect();
    match error.kind() {
        ErrorKind::NotFound => (127, format!("command not found: {program}")),
        _ => (126, format!("cannot run {program}: {error}")),
    }
}
