//! One attempt's tasks on this node, from their start until the last of their processes is gone.
//!
//! This file has [`Tasks`] and the order of events, in `run_to_end`. `launch.rs` starts the tasks.
//! `enforce.rs` applies the lease, the time and memory limits, and signals. `log.rs` opens and finishes the
//! job's output. `step_calls.rs` routes clients' calls to steps, and `step/` runs one step. On the job's first
//! node, `step_queue.rs` divides the job's resources among its steps.

mod enforce;
mod launch;
mod log;
mod step;
mod step_calls;
mod step_queue;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use berth_net::api::steps::StepFailure;
use berth_net::codec::with_checksum;
use berth_net::lock;
use berth_sched::job::{Abort, Cause, Outcome, Signal};
use berth_sched::version::Version;
use futures_util::future::join_all;
use tokio::net::UnixStream;
use tokio::sync::watch;
use uuid::Uuid;

use self::step::Step;
use self::step::StepUse;
use self::step_queue::StepQueue;
use super::activity::Activity;
use super::lease::AttemptLease;
use super::output::Outputs;
use super::pipes::TaskInput;
use super::pmi::OtherNodes;
use super::pmi::{PassedBarriers, PmiGroup};
use super::pmix::PmixServer;
use super::wire::{Control, FORMAT, LaunchSpec, Status};
use super::{Owner, ProcessGroup, ProcessGroupId};

/// The exit code of a process that SIGKILL has ended.
const KILLED: i32 = 128 + 9;
/// How often to check for out-of-memory kills, and to repeat the freezing of an attempt without a lease.
const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// The state of one attempt in the supervisor: its tasks on this node, and its steps.
pub(super) struct Tasks {
    launch_spec: Arc<LaunchSpec>,
    pub(super) lease: AttemptLease,
    /// The output files, which are opened when the first task starts.
    outputs: OnceLock<Outputs>,
    /// What the agent has asked for so far.
    pub(super) control: watch::Sender<Control>,
    /// What to report to the agent.
    pub(super) status: watch::Sender<Status>,
    pub(super) passed_barriers: watch::Sender<PassedBarriers>,
    /// Becomes true once every task has been started, or the launch has failed.
    has_started: watch::Sender<bool>,
    input: TaskInput,
    activity: Activity,
    /// Every step that has begun, by its id. `None` once the attempt is ending and no more steps may begin.
    steps: Mutex<Option<BTreeMap<Uuid, Arc<Step>>>>,
    /// What the steps that run on this node have there.
    step_use: StepUse,
    /// The resources of all steps, on all nodes. Only the job's first node uses it.
    step_queue: Mutex<StepQueue>,
}

impl Tasks {
    pub(super) fn new(launch_spec: LaunchSpec) -> Self {
        Self {
            lease: AttemptLease::new(launch_spec.lease),
            launch_spec: Arc::new(launch_spec),
            outputs: OnceLock::new(),
            control: watch::Sender::default(),
            status: watch::Sender::default(),
            passed_barriers: watch::Sender::default(),
            has_started: watch::Sender::default(),
            input: TaskInput::default(),
            activity: Activity::default(),
            steps: Mutex::new(Some(BTreeMap::new())),
            step_use: StepUse::default(),
            step_queue: Mutex::default(),
        }
    }

    /// Starts the tasks, and returns once all their processes are gone and `status` has the result.
    pub(super) async fn run(&self) {
        tokio::select! {
            () = self.run_to_end() => {}
            never = self.enforce_lease() => never,
            never = self.tend_step_queue() => never,
        }
    }

    async fn run_to_end(&self) {
        let pmi_group = self.pmi_group();
        let mut pmix = self.start_own_pmix(&pmi_group).await;
        let (started, launch_failure_code) = self.start(&pmi_group, pmix.as_ref()).await;
        self.has_started.send_replace(true);
        let (process_groups, sockets): (Vec<ProcessGroup>, _) = started.into_iter().unzip();
        let ids: Vec<ProcessGroupId> = process_groups.iter().filter_map(ProcessGroup::id).collect();
        self.status.send_modify(|status| status.process_groups.clone_from(&ids));

        let report_mpi_failure = |failure: Option<StepFailure>| {
            if let Some(StepFailure { reason, exit_code, .. }) = failure
                && self.is_mpi_failure_the_cause(&pmi_group)
            {
                self.abort(Abort { exit_code, ..Abort::failed(Cause::RankLeft, reason) });
            }
        };
        let codes = tokio::select! {
            codes = self.wait_for_tasks(process_groups, &pmi_group) => codes,
            never = self.apply_controls(&ids) => never,
            never = self.serve_mpi(&pmi_group, sockets, pmix.as_mut(), &report_mpi_failure) => never,
            never = self.watch_for_failures(&pmi_group) => never,
            never = self.watch_for_silence() => never,
        };
        report_mpi_failure(pmi_group.failure());
        drop(pmix);

        self.kill_remaining_processes().await;
        self.check_memory();
        self.finish_output().await;
        let tracker = &self.launch_spec.tracker;
        let exit_code = launch_failure_code.or(codes.into_iter().max());
        let used = tracker.cgroup.used();
        tracker.remove().await;
        let steps = lock(&self.step_queue).close();
        self.status.send_modify(|status| {
            status.steps = steps;
            status.process_groups = Vec::new();
            status.ended = Some((exit_code, used));
        });
    }

    /// Waits for the attempt's tasks to end, and returns their exit codes.
    async fn wait_for_tasks(&self, process_groups: Vec<ProcessGroup>, pmi_group: &PmiGroup) -> Vec<i32> {
        // A node without tasks of its own stays available for steps until the attempt is stopped.
        if process_groups.is_empty() {
            self.wait_for_stop().await;
        }
        let wait = async |(task, &rank): (ProcessGroup, &u32)| {
            let code = self.wait_for_task(task).await;
            pmi_group.note_exit(rank, code);
            // The other tasks may wait for this one for ever, and so keep the job from being restarted.
            if code != 0 && self.launch_spec.launch.spec.recovery.restarts > 0 && !self.is_stopping() {
                let failure = Abort::new(Outcome::Failed, format!("task {rank} exited with {code}"));
                self.abort(Abort { exit_code: Some(code), ..failure });
            }
            code
        };
        let codes = join_all(process_groups.into_iter().zip(&pmi_group.ranks).map(wait)).await;
        // Steps get their whole grace period, even if the script that began them ends at once on SIGTERM.
        if self.is_stopping() {
            let steps = lock(&self.steps).clone().unwrap_or_default();
            join_all(steps.values().map(|step| step.wait_until_delivered())).await;
        }
        codes
    }

    /// Waits for one task to end, or terminates it if the attempt is stopped. Then it kills the rest of the
    /// task's process group, and returns the task's exit code.
    async fn wait_for_task(&self, mut process_group: ProcessGroup) -> i32 {
        tokio::select! {
            _ = process_group.wait() => {}
            grace = self.wait_for_stop() => {
                if self.lease.is_valid() {
                    process_group.terminate(grace).await;
                }
            }
        }
        self.check_memory();
        self.wait_for_kill(self.launch_spec.kill_timeout, process_group.finish()).await.unwrap_or(KILLED)
    }

    /// Refuses new steps, and kills the running steps and any process that has left its process group.
    async fn kill_remaining_processes(&self) {
        let steps = lock(&self.steps).take().unwrap_or_default();
        for step in steps.values() {
            step.signal(Signal::Kill);
        }
        // If a process has already survived SIGKILL for `kill_timeout`, do not wait that long again.
        let is_stuck = self.status.borrow().is_stuck;
        let timeout = if is_stuck { Duration::ZERO } else { self.launch_spec.kill_timeout };
        self.wait_for_kill(timeout, self.launch_spec.tracker.kill_all()).await;
    }

    /// Waits up to `timeout` for `killing` to finish. If it does not, this reports the attempt as stuck and
    /// returns `None`: a process that hangs in the kernel must not keep its job from ending.
    async fn wait_for_kill<T>(&self, timeout: Duration, killing: impl Future<Output = T>) -> Option<T> {
        let killed = tokio::time::timeout(timeout, killing).await.ok();
        if killed.is_none() {
            self.status.send_if_modified(|status| !std::mem::replace(&mut status.is_stuck, true));
        }
        killed
    }

    /// Writes the last status to a file, in which the next agent will find how the attempt ended.
    pub(super) fn write_result_file(&self, version: Version) {
        let status = self.status.borrow().limited_to(version);
        if let Ok(bytes) = FORMAT.at(version).encode(&status) {
            let _ = std::fs::write(&self.launch_spec.result, with_checksum(bytes));
        }
    }

    /// Serves a group's ranks through PMI and PMIx, and calls `report` if their program cannot go on. It never
    /// returns.
    async fn serve_mpi<T>(
        &self,
        group: &PmiGroup,
        sockets: Vec<UnixStream>,
        pmix: Option<&mut PmixServer>,
        report: impl Fn(Option<StepFailure>),
    ) -> T {
        let other_nodes = OtherNodes { status: &self.status, passed: &self.passed_barriers };
        let serve_pmi = async { report(Some(group.serve(sockets, other_nodes).await)) };
        let serve_pmix = async {
            if let Some(pmix) = pmix {
                pmix.serve(group, other_nodes).await
            }
        };
        tokio::join!(serve_pmi, serve_pmix);
        std::future::pending().await
    }

    /// Whether to report an MPI rank's early end as the cause of a failure.
    ///
    /// It is not the cause if the program has only one rank, or if the attempt is ending for another reason,
    /// such as a lack of memory.
    fn is_mpi_failure_the_cause(&self, pmi_group: &PmiGroup) -> bool {
        if pmi_group.size <= 1 {
            return false;
        }
        self.check_memory();
        !self.is_stopping()
    }

    /// Makes the attempt stop, and tells the agent why. Only the first reason is kept.
    fn abort(&self, abort: Abort) {
        self.status.send_modify(|status| _ = status.abort.get_or_insert(abort));
    }

    /// Whether the agent has told the attempt to stop, or the supervisor has aborted it.
    fn is_stopping(&self) -> bool {
        self.control.borrow().stop.is_some() || self.status.borrow().abort.is_some()
    }

    /// Waits until the attempt is stopping, and returns the time to allow from SIGTERM to SIGKILL.
    async fn wait_for_stop(&self) -> Duration {
        let mut control = self.control.subscribe();
        let mut status = self.status.subscribe();
        let stopped = async { control.wait_for(|control| control.stop.is_some()).await.ok()?.stop? };
        let aborted = async { status.wait_for(|status| status.abort.is_some()).await.is_ok() };
        tokio::select! {
            grace = stopped => grace.unwrap_or(self.launch_spec.kill_wait),
            _ = aborted => self.launch_spec.kill_wait,
        }
    }

    fn owner(&self) -> &Owner {
        &self.launch_spec.owner
    }
}
