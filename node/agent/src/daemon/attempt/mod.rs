//! Carries out one attempt's effects, in order: prepare, have the tasks run, clean up.

mod tasks;

use std::path::PathBuf;
use std::sync::Arc;

use berth_net::config::Jobs;
use berth_sched::agent::{Effect, Failure, Input, Launch, Progress};
use berth_sched::job::Attempt;
use berth_sched::text::units::format_duration;
use berth_sched::version::Version;
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;

use super::hooks::Hook;
use super::record::Found;
use super::ssd::SsdDir;
use super::supervisor_client::Connection;
use super::{AgentContext, Record, hooks, output, supervisor_client, watchdog};
use crate::supervisor::wire::{Control, LaunchSpec};
use crate::supervisor::{Owner, ProcessTracker};

pub(super) struct Worker {
    effects: mpsc::UnboundedSender<Effect>,
    control: watch::Sender<Control>,
}

impl Worker {
    /// `found` is for an attempt that an earlier agent recorded.
    pub(super) fn spawn(
        node: Arc<AgentContext>,
        attempt: Attempt,
        record: Record,
        found: Option<Found>,
    ) -> Self {
        let (effects, queue) = mpsc::unbounded_channel();
        let control = watch::Sender::default();
        let running = Running {
            node,
            attempt,
            record,
            found,
            control: control.subscribe(),
            prepared: None,
            receipt: None,
            is_keeper: true,
        };
        let span = tracing::debug_span!("job", job = attempt.job.0, attempt = attempt.number);
        tokio::spawn(tracing::Instrument::instrument(running.work(queue), span));
        Self { effects, control }
    }

    pub(super) fn push(&self, effect: Effect) {
        match effect {
            Effect::Stop(_, stop) => self.control.send_modify(|control| {
                control.stop = Some(stop.grace);
                control.reason = stop.reason;
            }),
            Effect::Control(_, controls) => {
                self.control.send_modify(|control| control.controls = Some(controls))
            }
            effect => _ = self.effects.send(effect),
        }
    }
}

struct Running {
    node: Arc<AgentContext>,
    attempt: Attempt,
    record: Record,
    found: Option<Found>,
    control: watch::Receiver<Control>,
    prepared: Option<(Connection, LaunchSpec)>,
    receipt: Option<supervisor_client::ResultAck>,
    /// Whether this node set its SSD share up. An agent that has taken the attempt over cannot tell, and assumes so.
    is_keeper: bool,
}

impl Running {
    async fn work(mut self, mut effects: mpsc::UnboundedReceiver<Effect>) {
        let attempt = self.attempt;
        // Dropping it ends the measuring.
        let mut measuring = JoinSet::new();
        while let Some(effect) = effects.recv().await {
            let input = match effect {
                Effect::Prepare(_, launch) => {
                    let result = self.prepare(*launch).await;
                    let is_stopped = self.control.borrow().stop.is_some();
                    Input::Prepared(
                        attempt,
                        result.map_err(|failure| if is_stopped { Failure::Stopped } else { failure }),
                    )
                }
                Effect::Start(_) => {
                    tracing::debug!("starting its tasks");
                    if let Some((bytes, tracker)) = self.share_bytes().zip(self.record.tracker.clone()) {
                        measuring.spawn(watchdog::watch_share(
                            self.node.clone(),
                            attempt,
                            bytes,
                            tracker,
                            self.is_keeper,
                        ));
                    }
                    let ended = self.run_tasks().await;
                    tracing::debug!(?ended, "its tasks have ended");
                    ended
                }
                Effect::Clean(_, progress) => {
                    measuring.abort_all();
                    self.node.holder.take(attempt);
                    // An attempt that never started still has its cgroup.
                    self.record.kill(self.node.config.jobs.kill_timeout).await;
                    self.prepared = None;
                    self.note(progress).await;
                    Input::Cleaned(attempt, self.clean().await)
                }
                Effect::Record(_, progress) => {
                    self.note(progress).await;
                    continue;
                }
                Effect::Forget(_) => return self.forget(),
                Effect::Stop(..) | Effect::Control(..) | Effect::TearDown(_) => continue,
            };
            self.node.send(input);
        }
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.record.variables.iter().find(|(own, _)| own == name).map(|(_, value)| value.as_str())
    }

    fn share_bytes(&self) -> Option<u64> {
        self.variable("BERTH_SSD_BYTES")?.parse().ok()
    }

    fn forget(&self) {
        self.node.supervisors.forget(self.attempt);
        if let Err(error) = self.node.spool.forget(self.attempt, self.unreadable().is_some()) {
            tracing::warn!(job = %self.attempt.job, %error, "cannot remove a job's record");
        }
    }

    /// Why its record could not be decoded, if it could not.
    fn unreadable(&self) -> Option<&str> {
        self.found.as_ref()?.unreadable.as_deref()
    }

    fn stopped(&self) -> impl Future<Output = ()> + use<> {
        let mut control = self.control.clone();
        async move {
            if control.wait_for(|control| control.stop.is_some()).await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Tells whether it could. Most saves only help an agent that restarts.
    fn save(&self) -> bool {
        if self.unreadable().is_some() {
            return false;
        }
        let saved = self.node.spool.save(self.attempt, &self.record);
        saved
            .inspect_err(
                |error| tracing::warn!(job = %self.attempt.job, %error, "cannot update a job's record"),
            )
            .is_ok()
    }

    async fn note(&mut self, progress: Progress) {
        self.record.progress = progress;
        let is_saved = self.save();
        if self.record.progress.has_ended()
            && let Some(receipt) = self.receipt.take()
            && is_saved
        {
            receipt.sign().await;
        }
    }

    async fn hook(
        &mut self,
        name: &'static str,
        program: Option<PathBuf>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), String> {
        let Some(program) = program else { return Ok(()) };
        let hook = Hook::start(&self.node, name, &program, &self.record.variables)?;
        self.record.groups.extend(hook.mark());
        self.save();
        let result = hook.finish(stop).await;
        self.record.groups.clear();
        result.inspect_err(
            |why| tracing::warn!(job = %self.attempt.job, hook = name, why, "a hook did not succeed"),
        )
    }

    /// It never runs without its variables, since it may delete files or kill processes by them.
    async fn epilog(&mut self) -> Result<(), String> {
        let program = self.node.config.hooks.epilog.clone();
        if program.is_some() && self.found.is_some() && self.record.variables.is_empty() {
            return Err("the epilog hook cannot run, since the job's record is unreadable".into());
        }
        self.hook("epilog", program, std::future::pending()).await
    }

    async fn clean(&mut self) -> Result<(), String> {
        let result = self.epilog().await;
        let waited = format_duration(self.node.config.jobs.kill_timeout);
        if self.record.is_stuck {
            Err(format!("its processes were still there {waited} after SIGKILL"))
        } else {
            result
        }
    }

    /// The user's account and paths may be on a service that hangs.
    async fn unless_stopped<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
    ) -> Result<T, Failure> {
        tokio::select! {
            done = tokio::task::spawn_blocking(work) => done.map_err(|error| Failure::Launch(error.to_string()))?,
            () = self.stopped() => Err(Failure::Stopped),
        }
    }

    async fn prepare(&mut self, launch: Launch) -> Result<(), Failure> {
        let node = self.node.clone();
        let attempt = self.attempt;
        self.is_keeper = launch.ssd.is_some_and(|ssd| ssd.is_setup_node);
        if let Some(grace) = launch.lease {
            node.holder.begin(attempt, grace, node.leases.last_renewal());
        }
        // An earlier agent may have run the prolog, and each run of that is followed by one of the epilog.
        let is_repeated = self.found.take().is_some();
        if is_repeated {
            self.clean().await.map_err(Failure::Prolog)?;
        }
        self.record.supervisor = node.supervisors.current();
        let share = launch.ssd.map(|ssd| SsdDir::of(&node, attempt).map(|share| (ssd, share))).transpose();
        let own = [("NODELIST", launch.nodelist.clone()), ("UID", launch.user.0.to_string())];
        let storage = share.iter().flatten().flat_map(|(ssd, share)| share.variables(ssd.bytes));
        let array = launch
            .element
            .iter()
            .flat_map(|own| [("ARRAY_ID", own.array.to_string()), ("ARRAY_INDEX", own.index.to_string())]);
        self.record.variables = hooks::variables(&node, attempt, own.into_iter().chain(storage).chain(array));
        let limits = node.machine.limits(&launch.resources, node.config.jobs.max_processes);
        let tracker = ProcessTracker::new(&node.hierarchies, attempt, &limits, launch.lease.is_some());
        self.record.tracker = Some(tracker.clone());
        let cannot = |what: &'static str| move |error| Failure::Launch(format!("cannot {what}: {error}"));
        let recorded = async { node.spool.save(attempt, &self.record).and(node.spool.sync().await) };
        recorded.await.map_err(cannot("record the job"))?;
        tracker.cgroup.create(&limits).map_err(cannot("make the job's cgroup"))?;
        let is_fenced =
            tracker.cgroup.deny_devices(&limits.barred).map_err(cannot("fence off the other GPUs"))?;
        let user = launch.user;
        let group = launch.environment.inherited.group;
        let owner = match Owner::own(user, group) {
            Some(owner) => owner,
            None => self.unless_stopped(move || Owner::other(user, group)).await?,
        };

        if let Some((_, share)) = share.map_err(Failure::Launch)?.filter(|(ssd, _)| ssd.is_setup_node) {
            share.check_not_gone().map_err(Failure::Job)?;
            self.hook("ssd_setup", node.config.hooks.ssd_setup.clone(), self.stopped())
                .await
                .map_err(Failure::Job)?;
            share.create(&owner).map_err(Failure::Job)?;
        }
        self.hook("prolog", node.config.hooks.prolog.clone(), self.stopped())
            .await
            .map_err(Failure::Prolog)?;

        let opener = node.clone();
        let opened = launch.clone();
        let user = owner.clone();
        let output = self
            .unless_stopped(move || output::prepare(&opener, attempt, &opened, &user, is_repeated))
            .await?;
        let connection = tokio::select! {
            connection = node.supervisors.connect_or_start(&self.record.supervisor, &node.hierarchies) => {
                connection.map_err(cannot("start the supervisor"))?
            }
            () = self.stopped() => return Err(Failure::Stopped),
        };
        if !launch.environment.script.is_empty() {
            tracker.store_script(&launch.environment.script, &owner).map_err(cannot("store the script"))?;
        }
        let variables = self
            .record
            .variables
            .iter()
            .cloned()
            .chain(node.machine.gpu_variables(&launch.resources, is_fenced))
            .collect();
        let Jobs { kill_wait, kill_timeout, .. } = node.config.jobs;
        let plan = LaunchSpec {
            attempt,
            launch,
            owner,
            variables,
            output,
            tracker,
            kill_wait,
            kill_timeout,
            result: node.spool.result_path(attempt),
            limits: Some(limits).filter(|_| self.record.supervisor.version() >= Version(2)),
            lease: None,
        };
        self.prepared = Some((connection, plan));
        Ok(())
    }
}
