//! An agent's effects, in the order that the binary carries them out. Hooks and tasks are sleeps.

use std::sync::Arc;
use std::time::Duration;

use berth_net::{Leases, lock};
use berth_sched::agent::lease::Lease;
use berth_sched::agent::{Effect, Failure, Input, Launch, Started, Teardown, TornDown};
use berth_sched::graph::VertexId;
use berth_sched::job::{Abort, Attempt, Outcome};
use berth_sched::ledger::SsdShareId;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::ground_truth::{Record, Task};
use super::leases::{Holder, run_for, uptime};
use super::process_run::ProcessRun;
use super::{End, Mishap};
use crate::dice::{any_scale, millis, one_in, pick};
use crate::faults::{Fault, TriggerPoint};
use crate::world::World;
use crate::{checks, trace};

#[derive(Clone)]
pub(super) struct Daemon {
    pub(super) world: Arc<World>,
    pub(super) life: ProcessRun,
    pub(super) node: VertexId,
    pub(super) name: String,
    pub(super) inputs: mpsc::UnboundedSender<Input>,
    pub(super) holder: Arc<Holder>,
    pub(super) leases: Arc<Leases>,
}

impl Daemon {
    fn tell(&self, input: Input) {
        let _ = self.inputs.send(input);
    }

    fn note(&self, attempt: Attempt, what: &str) {
        trace::event(format!("{}: {attempt} {what}", self.name));
    }

    fn reach(&self, step: TriggerPoint) {
        self.world.reach(step, None, Some(self.node));
    }

    fn share(&self, attempt: Attempt) -> SsdShareId {
        SsdShareId { attempt, rack: self.world.setup.graph.rack_of(self.node).expect("nodes are in racks") }
    }

    fn has_bad_luck(&self) -> bool {
        !self.world.is_calm() && self.world.setup.faults.contains(&Fault::Hooks) && one_in(15)
    }

    async fn hook(&self, name: &str) -> Result<(), String> {
        sleep(if self.has_bad_luck() { any_scale(200..=2000) } else { any_scale(1..=60) }).await;
        if self.has_bad_luck() { Err(format!("{name} failed")) } else { Ok(()) }
    }

    pub(super) async fn tear_down(self, order: Teardown) {
        let share = self.share(order.attempt);
        self.note(order.attempt, "is being torn down");
        self.reach(TriggerPoint::Teardown);
        if !order.suspects.is_empty() || order.bytes == 0 {
            lock(&self.world.ground_truth).tombstones.insert(share);
        }
        let result = match self.hook("ssd_teardown").await {
            Err(why) => TornDown::Failed(why),
            Ok(()) => {
                checks::on_share_removal(&self.world, share);
                lock(&self.world.ground_truth).directories.remove(&share);
                self.reach(TriggerPoint::Teardown);
                sleep(millis(1..=3)).await;
                let revokes = self.world.setup.config.hooks.ssd_teardown_revokes;
                if revokes { TornDown::Revoked } else { TornDown::Removed }
            }
        };
        self.tell(Input::TornDown(order.attempt, result));
    }
}

pub(super) struct Worker {
    effects: mpsc::UnboundedSender<Effect>,
    stop: watch::Sender<bool>,
}

impl Worker {
    pub(super) fn spawn(daemon: Daemon, attempt: Attempt) -> Self {
        let (effects, queue) = mpsc::unbounded_channel();
        let stop = watch::Sender::new(false);
        daemon.life.clone().spawn(Running { daemon, attempt, stop: stop.clone(), launch: None }.work(queue));
        Self { effects, stop }
    }

    pub(super) fn push(&self, effect: Effect) {
        match effect {
            Effect::Stop(..) => _ = self.stop.send_replace(true),
            effect => _ = self.effects.send(effect),
        }
    }
}

struct Running {
    daemon: Daemon,
    attempt: Attempt,
    stop: watch::Sender<bool>,
    /// From when it is prepared until it starts.
    launch: Option<Launch>,
}

async fn raised(flag: &watch::Sender<bool>) {
    let _ = flag.subscribe().wait_for(|is_raised| *is_raised).await;
}

impl Running {
    async fn work(mut self, mut effects: mpsc::UnboundedReceiver<Effect>) {
        let attempt = self.attempt;
        while let Some(effect) = effects.recv().await {
            let input = match effect {
                Effect::Prepare(_, launch) => {
                    let result = self.prepare(&launch).await;
                    self.launch = Some(*launch);
                    Input::Prepared(attempt, result)
                }
                Effect::Start(_) => self.run_tasks().await,
                Effect::Clean(_, progress) => {
                    self.daemon.note(attempt, "is being cleaned up");
                    lock(&self.daemon.holder.prepared).remove(&attempt);
                    self.save(|record| record.progress = progress);
                    Input::Cleaned(attempt, self.daemon.hook("epilog").await)
                }
                Effect::Record(_, progress) => {
                    self.save(|record| record.progress = progress);
                    continue;
                }
                _ => continue,
            };
            self.daemon.tell(input);
        }
    }

    fn save(&self, edit: impl FnOnce(&mut Record)) {
        lock(&self.daemon.world.ground_truth).records.get_mut(&(self.daemon.node, self.attempt)).map(edit);
    }

    fn blame(&self, mishap: Mishap) {
        lock(&self.daemon.world.ground_truth).mishaps.insert((self.attempt, mishap));
    }

    async fn hook(&self, name: &str, failure: fn(String) -> Failure) -> Result<(), Failure> {
        tokio::select! {
            biased;
            () = raised(&self.stop) => Err(Failure::Stopped),
            result = self.daemon.hook(name) => {
                result.inspect_err(|_| self.blame(Mishap::HookFailed)).map_err(failure)
            }
        }
    }

    async fn prepare(&self, launch: &Launch) -> Result<(), Failure> {
        let daemon @ Daemon { world, node, .. } = &self.daemon;
        let attempt = self.attempt;
        daemon.note(attempt, "is being prepared");
        checks::on_prepare(world, *node, attempt);
        if let Some(grace) = launch.lease {
            let mut lease = Lease::new(grace);
            if let Some(renewal) = daemon.leases.last_renewal() {
                lease.renew(renewal, uptime());
            }
            lock(&daemon.holder.prepared).insert(attempt, lease);
        }
        daemon.reach(TriggerPoint::Launch);
        sleep(millis(1..=3)).await;
        lock(&world.ground_truth).records.insert((*node, attempt), Record::default());
        if daemon.has_bad_luck() {
            self.blame(Mishap::LaunchFailed);
            return Err(Failure::Launch("cannot make the job's cgroup".into()));
        }
        if launch.ssd.is_some_and(|ssd| ssd.is_setup_node) {
            self.hook("ssd_setup", Failure::Job).await?;
            let mut ground_truth = lock(&world.ground_truth);
            if ground_truth.tombstones.contains(&daemon.share(attempt)) {
                return Err(Failure::Job("its share has been torn down already".into()));
            }
            ground_truth.directories.insert(daemon.share(attempt));
        }
        self.hook("prolog", Failure::Prolog).await
    }

    /// Starts the tasks, or takes over those that an earlier agent started.
    async fn run_tasks(&mut self) -> Input {
        let launch = self.launch.take();
        let daemon @ Daemon { world, node, .. } = &self.daemon;
        let attempt = self.attempt;
        match launch {
            Some(launch) => {
                self.save(|record| record.started = Started::Yes);
                self.start(launch);
            }
            None => trace::count("tasks taken over by a new agent"),
        }
        let known = |task: &Task| (!task.is_forgotten).then(|| (task.stop.clone(), task.end.subscribe()));
        let task = lock(&world.ground_truth).tasks.get(&(*node, attempt)).and_then(known);
        let mut end = None;
        if let Some((stop, mut ended)) = task {
            let relay = async {
                raised(&self.stop).await;
                daemon.note(attempt, "is told to stop");
                if checks::on_stop(world, *node, attempt) {
                    daemon.reach(TriggerPoint::Preemption);
                }
                stop.send_replace(true);
                std::future::pending().await
            };
            end = tokio::select! {
                biased;
                Ok(end) = ended.wait_for(Option::is_some) => *end,
                never = relay => never,
            };
        }
        let abort = |outcome, why: &str| daemon.tell(Input::Abort(attempt, Abort::new(outcome, why)));
        let code = match end.unwrap_or(End::PowerCut) {
            End::Exited(code) => Some(code),
            End::Killed => Some(143),
            End::TimedOut => Some(143).inspect(|_| abort(Outcome::Timeout, "its time is up")),
            End::PowerCut => {
                abort(Outcome::NodeLost, "it rebooted");
                None
            }
        };
        Input::Ended(attempt, code, None)
    }

    /// How long its tasks work. A command may give that in milliseconds, for its first attempt.
    fn span(&self, launch: &Launch) -> Duration {
        let given = launch.spec.tasks[0].command.get(1).filter(|_| self.attempt.number == 1);
        match given {
            Some(millis) => Duration::from_millis(millis.parse().expect("it is a number")),
            None if self.daemon.world.is_calm() => any_scale(4..=100),
            // Long enough to outlast its lease.
            None if launch.lease.is_some() && one_in(4) => millis(2000..=5000),
            None => any_scale(60..=2000),
        }
    }

    fn start(&self, launch: Launch) {
        let daemon = self.daemon.clone();
        let attempt = self.attempt;
        daemon.note(attempt, "starts");
        checks::on_start(&daemon.world, daemon.node, attempt, &launch);
        let stop = watch::Sender::new(false);
        let end = watch::Sender::new(None);
        let lease = watch::Sender::new(lock(&daemon.holder.prepared).remove(&attempt));
        let leased = lease.subscribe();
        let span = self.span(&launch);
        let task = Task {
            slice: launch.resources,
            lease,
            has_run: false,
            stop: stop.clone(),
            end: end.clone(),
            is_forgotten: false,
        };
        lock(&daemon.world.ground_truth).tasks.insert((daemon.node, attempt), task);
        daemon.reach(TriggerPoint::Launch);
        let natural = match launch.spec.limit.filter(|limit| *limit < span) {
            Some(limit) => (limit, End::TimedOut),
            None => (span, End::Exited(pick([0, 0, 0, 0, 0, 0, 1, 2, 7]))),
        };
        // The supervisor is no part of the agent, and outlives it.
        tokio::spawn(async move {
            let killed = async {
                raised(&stop).await;
                sleep(any_scale(1..=600)).await;
            };
            let mut ended = end.subscribe();
            let how = tokio::select! {
                biased;
                _ = ended.wait_for(Option::is_some) => return,
                () = killed => End::Killed,
                () = run_for(&daemon.world, (daemon.node, attempt), leased, natural.0) => natural.1,
            };
            daemon.note(attempt, &format!("ends: {how:?}"));
            if how == End::TimedOut {
                lock(&daemon.world.ground_truth).mishaps.insert((attempt, Mishap::TimedOut));
            }
            if lock(&daemon.world.servers).running().next().is_none() {
                trace::count("tasks that ended with no server running");
            }
            end.send_replace(Some(how));
        });
    }
}
