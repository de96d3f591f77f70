//! Starts an attempt's tasks: works out each task's command, rank, streams and environment, and explains a
//! launch that fails.

use std::ffi::CString;
use std::io;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::path::Path;

use berth_sched::job::step::Layout;
use berth_sched::job::{Abort, Cause, Environment, JobKind};
use berth_sched::job::{PathFields, Repeats};
use berth_sched::text::hostlist;
use tokio::net::UnixStream;
use uuid::Uuid;

use super::{KILLED, Tasks};
use crate::supervisor::pmi::PmiGroup;
use crate::supervisor::pmix::PmixServer;
use crate::supervisor::shared_memory::is_of_enclosing_step;
use crate::supervisor::spawn::Spawn;
use crate::supervisor::variables::LocalTasks;
use crate::supervisor::variables::TaskRank;
use crate::supervisor::wire::LaunchSpec;
use crate::supervisor::{Owner, ProcessGroup, pipes, pmi, rlimits, variables};

impl Tasks {
    /// The commands to start on this node, each with its global rank.
    fn commands(&self) -> Vec<(Vec<String>, u32)> {
        let LaunchSpec { launch, tracker, .. } = &*self.launch_spec;
        let command_of =
            |task: u32| launch.spec.tasks.get(task as usize).map_or(&[][..], |task| &task.command);
        let mut commands = Vec::new();
        match &launch.spec.kind {
            JobKind::Tasks => {
                for ranks in &launch.ranks {
                    for offset in 0..ranks.count {
                        commands.push((command_of(ranks.task).to_vec(), ranks.first + offset));
                    }
                }
            }
            JobKind::Script { interpreter } if launch.node_index == 0 => {
                let mut words = interpreter.clone();
                words.push(tracker.script.display().to_string());
                words.extend(command_of(0).iter().skip(1).cloned());
                commands.push((words, 0));
            }
            JobKind::Script { .. } | JobKind::Client | JobKind::Allocation { .. } | JobKind::Pods(_) => {}
        }
        commands
    }

    /// New PMI state for the attempt's own tasks. Every node derives the same id from the attempt.
    pub(super) fn pmi_group(&self) -> PmiGroup {
        let LaunchSpec { attempt, launch, .. } = &*self.launch_spec;
        let id = Uuid::from_u64_pair(attempt.job.0, attempt.number.into());
        let ranks = self.commands().into_iter().map(|(_, rank)| rank).collect();
        let size = if launch.spec.kind == JobKind::Tasks { launch.tasks } else { 1 };
        PmiGroup::new(id, ranks, size, self.own_layout().as_ref())
    }

    /// Where the attempt's own tasks are, if there are several and each node's ranks follow the last node's.
    fn own_layout(&self) -> Option<Layout> {
        let launch = &self.launch_spec.launch;
        let is_in_blocks = launch.spec.kind == JobKind::Tasks && launch.spec.tasks.len() == 1;
        let is_known = launch.tasks > 1 && launch.tasks_per_node != Repeats::default();
        (is_in_blocks && is_known)
            .then(|| Layout { tasks: launch.tasks_per_node.clone(), ..Layout::default() })
    }

    /// Starts a PMIx server for the attempt's own tasks, if there are several and this node has the library.
    pub(super) async fn start_own_pmix(&self, group: &PmiGroup) -> Option<PmixServer> {
        let launch = &self.launch_spec.launch;
        let layout = self.own_layout().filter(|_| !group.ranks.is_empty())?;
        let place = (hostlist::expand(&launch.nodelist).ok()?, launch.node_index, layout);
        self.start_pmix(group, place, &launch.environment).await.ok()
    }

    /// Starts a PMIx server for a group's tasks. `place` has their nodes, this node's position, and their layout.
    pub(super) async fn start_pmix(
        &self,
        group: &PmiGroup,
        place: (Vec<String>, u32, Layout),
        environment: &Environment,
    ) -> io::Result<PmixServer> {
        self.wait_for_lease().await?;
        let local = LocalTasks { step: None, ranks: &[] };
        let rank = TaskRank { global: 0, local: 0, tasks: 1 };
        let prepare =
            |words: &[String], streams| self.prepare_spawn(words, environment, "/", (&local, rank), streams);
        PmixServer::start(group, self.owner(), place, prepare).await
    }

    /// Starts the tasks in turn, and returns the process group and PMI socket of each task that started.
    ///
    /// If a task could not be started, the second value is the exit code to report, and no later task starts.
    pub(super) async fn start(
        &self,
        group: &PmiGroup,
        pmix: Option<&PmixServer>,
    ) -> (Vec<(ProcessGroup, UnixStream)>, Option<i32>) {
        let launch = &self.launch_spec.launch;
        let mut started = Vec::new();
        for (local, (words, global)) in (0..).zip(self.commands()) {
            if self.is_stopping() {
                break;
            }
            if self.wait_for_lease().await.is_err() {
                return (started, Some(KILLED));
            }
            let rank = TaskRank { global, local, tasks: launch.tasks };
            let grace_has_passed = async {
                let grace = self.wait_for_stop().await;
                tokio::time::sleep(grace).await;
            };
            let spawned = tokio::select! {
                spawned = self.spawn(&words, rank, group, pmix) => spawned,
                () = grace_has_passed => return (started, Some(KILLED)),
            };
            match spawned {
                Ok(task) => started.push(task),
                Err(error) => {
                    let (code, reason) = launch_failure(self.owner(), &words, &launch.spec.cwd, &error).await;
                    self.abort(Abort::failed(Cause::LaunchFailed, reason));
                    return (started, Some(code));
                }
            }
        }
        (started, None)
    }

    /// Starts one of the attempt's own tasks, with its output going to the job's files.
    async fn spawn(
        &self,
        words: &[String],
        mut rank: TaskRank,
        group: &PmiGroup,
        pmix: Option<&PmixServer>,
    ) -> io::Result<(ProcessGroup, UnixStream)> {
        let LaunchSpec { launch, owner, .. } = &*self.launch_spec;
        let [stdout, stderr] = self.open_output().await?.streams(owner)?;
        let stdin = if launch.spec.has_input && rank.global == 0 {
            let (supervisor_end, task_end) = pipes::input(owner)?;
            self.input.attach(Some(supervisor_end)).await;
            task_end
        } else if let Some(pattern) = &launch.spec.input {
            self.open_input(pattern).await?
        } else {
            pipes::dev_null()?
        };
        let streams = [stdin, stdout, stderr];
        let local = LocalTasks { step: None, ranks: &group.ranks };
        let mut spawn =
            self.prepare_spawn(words, &launch.environment, &launch.spec.cwd, (&local, rank), streams)?;
        if let Some(pmix) = pmix {
            pmix.add_variables(&mut spawn, rank.local);
        }
        // A script is not one of the job's ranks, so an MPI program that it runs directly has a size of 1.
        if launch.spec.kind != JobKind::Tasks {
            rank.tasks = 1;
        }
        pmi::spawn(spawn, rank).await
    }

    /// Opens the file that the job named as its standard input. It may be on a file system that hangs, so it is
    /// opened on another thread.
    async fn open_input(&self, pattern: &str) -> io::Result<OwnedFd> {
        let LaunchSpec { attempt, launch, owner, .. } = &*self.launch_spec;
        let path =
            Path::new(&launch.spec.cwd).join(PathFields::of_job(attempt.job, launch.element).expand(pattern));
        let owner = owner.clone();
        let open = move || {
            owner.read_from(&path).map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
        };
        Ok(tokio::task::spawn_blocking(open).await??.into())
    }

    /// Creates the attempt's cgroup again if it has been removed.
    pub(super) fn restore_cgroup(&self) -> io::Result<()> {
        let LaunchSpec { tracker, limits, .. } = &*self.launch_spec;
        if let Some(limits) = limits
            && tracker.cgroup.is_missing()
        {
            tracker.cgroup.create(limits)?;
            tracker.cgroup.deny_devices(&limits.denied_devices)?;
        }
        Ok(())
    }

    /// Describes the process for a task of the attempt or of a step, in the attempt's cgroup.
    pub(super) fn prepare_spawn(
        &self,
        words: &[String],
        environment: &Environment,
        cwd: &str,
        (local, rank): (&LocalTasks<'_>, TaskRank),
        streams: [OwnedFd; 3],
    ) -> io::Result<Spawn> {
        let LaunchSpec { tracker, owner, launch, .. } = &*self.launch_spec;
        let cgroup_files = tracker.cgroup.open_join_files().or_else(|_| {
            self.restore_cgroup()?;
            tracker.cgroup.open_join_files()
        })?;
        Ok(Spawn {
            words: words.to_vec(),
            variables: self.task_environment(environment, local, rank),
            streams,
            cgroup_files,
            user: owner.ids(),
            umask: environment.umask,
            limits: rlimits::to_set(&environment.inherited),
            cwd: CString::new(cwd)?,
            has_terminal: false,
            cpus: None,
            pid_variable: variables::speaks_slurm(launch, local).then_some("SLURM_TASK_PID"),
        })
    }

    /// A task's environment: the variables that it inherits from the submitter, followed by berth's.
    fn task_environment(
        &self,
        submitted: &Environment,
        local: &LocalTasks<'_>,
        rank: TaskRank,
    ) -> Vec<(Vec<u8>, Vec<u8>)> {
        let LaunchSpec { tracker, launch, .. } = &*self.launch_spec;
        let mut dropped = Vec::from(variables::NOT_INHERITED.map(str::as_bytes));
        dropped.extend(variables::SLURM_GPUS.map(str::as_bytes));
        if launch.resources.gpus.of > 0 {
            dropped.extend(variables::GPU_FILTERS.map(str::as_bytes));
        }
        // The variables of an enclosing step's PMIx server would lead these tasks to that server.
        let is_kept = |name: &[u8]| {
            !dropped.contains(&name) && (!name.starts_with(b"PMIX_") || name.starts_with(b"PMIX_MCA_"))
        };
        let inherited =
            submitted.iter().filter(|(name, value)| is_kept(name) && !is_of_enclosing_step(name, value));
        let inherited = inherited.map(|(name, value)| (name.to_vec(), value.to_vec()));
        let added =
            variables::of_task(&self.launch_spec, local, rank).into_iter().chain([tracker.variable()]);
        let added = added.map(|(name, value)| (name.into_bytes(), value.into_bytes()));
        inherited.chain(added).collect()
    }
}

/// Explains why a task could not be started: the exit code that a shell would give, and a message.
pub(super) async fn launch_failure(
    owner: &Owner,
    words: &[String],
    cwd: &str,
    error: &io::Error,
) -> (i32, String) {
    let owner = owner.clone();
    let dir = cwd.to_owned();
    if error.kind() == ErrorKind::InvalidInput && error.raw_os_error().is_none() {
        return (1, error.to_string());
    }
    if let Ok(Err(reason)) = tokio::task::spawn_blocking(move || owner.check_directory(&dir)).await {
        return (1, reason);
    }
    let program = words.first().map_or("", String::as_str);
    match error.kind() {
        ErrorKind::NotFound => (127, format!("command not found: {program:.200}")),
        _ => (126, format!("cannot run {program:.200}: {error}")),
    }
}
