//! An agent's decisions. The daemon feeds it orders and results, and carries out its effects.

pub mod lease;
mod messages;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use self::messages::{DesiredState, Join, Order, Stage};
pub use self::messages::{
    Identity, Inspection, Launch, NodeResources, Orders, Progress, Report, RuntimeControls, Ssd, Teardown,
    TornDown, Units,
};
use crate::job::{Abort, Attempt, Cause, ResourceUse};
use crate::version::Version;

#[derive(Debug)]
pub struct Agent {
    address: String,
    /// Whether the site's teardown hook cuts lost nodes off from a share.
    revokes: bool,
    /// Orders from before this log index are stale.
    index: u64,
    /// The cluster's. The agent reports and records nothing that needs a later one.
    version: Version,
    /// Whether it is about to exit, and so takes on no more attempts.
    is_closing: bool,
    joined: Option<bool>,
    /// A failed cleanup of something that the ledger had dropped, to report on joining.
    node_error: Option<String>,
    attempts: BTreeMap<Attempt, Local>,
    teardowns: BTreeMap<Attempt, TeardownState>,
}

#[derive(Debug)]
struct Local {
    desired: DesiredState,
    alone: bool,
    /// The last that was passed on.
    controls: Option<RuntimeControls>,
    stop: Stop,
    /// Whether the ledger still lists it.
    listed: bool,
    /// Whether an earlier agent began to prepare it, and this one has yet to be given its launch.
    lacks_launch: bool,
    /// Whether an effect is under way, and whether it has been told to stop.
    busy: bool,
    stopping: bool,
    progress: Progress,
    acknowledged: Progress,
}

#[derive(Debug)]
struct TeardownState {
    order: Teardown,
    /// `None` while it runs.
    result: Option<TornDown>,
    acknowledged: bool,
}

/// How to stop an attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Stop {
    /// From SIGTERM to SIGKILL, if not the agent's usual time.
    pub grace: Option<Duration>,
    /// What its log is to say.
    pub reason: Option<String>,
}

/// Work for the daemon. `Prepare`, `Start`, `Clean` and `TearDown` each end in one [`Input`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Record the attempt on disk, then set up its share and run the prolog. After a restart this may come again.
    Prepare(Attempt, Box<Launch>),
    /// Start the tasks, or after a restart take them over.
    Start(Attempt),
    /// Cut short the `Prepare` or `Start` that is under way.
    Stop(Attempt, Stop),
    Control(Attempt, RuntimeControls),
    /// Record this progress, which a restart must not lose, then run the epilog.
    Clean(Attempt, Progress),
    Record(Attempt, Progress),
    Forget(Attempt),
    TearDown(Teardown),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Input {
    Orders(Orders),
    Prepared(Attempt, Result<(), Failure>),
    /// The job must end, for a cause found here. Its tasks may still be running.
    Abort(Attempt, Abort),
    /// Every task is gone. This is their highest exit code, if there were any.
    Ended(Attempt, Option<i32>, Option<ResourceUse>),
    Cleaned(Attempt, Result<(), String>),
    TornDown(Attempt, TornDown),
    /// This report is committed.
    Acknowledged(Report),
    /// Time to try failed teardowns again.
    Retry,
    /// The daemon is about to exit.
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    Stopped,
    Job(String),
    /// The next job would fail here too, but this one may be the cause.
    Prolog(String),
    /// The node cannot start any job, so this one runs elsewhere.
    Launch(String),
}

/// Whether an earlier agent handed an attempt's tasks to a supervisor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Started {
    /// The attempt is prepared again.
    #[default]
    No,
    Yes,
    /// Its record does not say. It is taken over if a supervisor has it, and is never started.
    Unknown,
}

impl Agent {
    /// `index` must be a fresh one from the leader: it keeps a lagging server from reviving finished work.
    pub fn new(address: String, revokes: bool, index: u64, version: Version) -> Self {
        Self {
            address,
            revokes,
            index,
            version,
            is_closing: false,
            joined: None,
            node_error: None,
            attempts: BTreeMap::new(),
            teardowns: BTreeMap::new(),
        }
    }

    /// Takes over an attempt that an earlier agent recorded.
    pub fn recover(&mut self, attempt: Attempt, progress: Progress, started: Started) -> Option<Effect> {
        let mut local = Local { progress, ..Local::new(DesiredState::Prepare, false) };
        if !local.progress.has_ended() {
            // The job's other nodes start on the word that this one is prepared, so that word must be sure.
            local.progress.stage = if started == Started::Yes { Stage::Prepared } else { Stage::Assigned };
            local.lacks_launch = started == Started::No;
            local.busy = !local.lacks_launch;
        }
        let take_over = local.busy.then_some(Effect::Start(attempt));
        self.attempts.insert(attempt, local);
        take_over
    }

    /// The attempts that it needs no launch for.
    pub fn attempts(&self) -> Vec<Attempt> {
        let known = self.attempts.iter().filter(|(_, local)| !local.lacks_launch);
        known.map(|(&attempt, _)| attempt).collect()
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// Whether it has been told to close, and can exit now at no cost to any job.
    ///
    /// Until the cluster is upgraded, the next agent may be of the first release. That one gives up an attempt whose
    /// tasks have not started.
    pub fn may_exit(&self) -> bool {
        self.is_closing && (self.version > Version::FIRST || !self.attempts.values().any(Local::is_starting))
    }

    pub fn handle(&mut self, input: Input) -> Vec<Effect> {
        let mut effects = Vec::new();
        match input {
            Input::Orders(orders) if orders.index < self.index => {}
            Input::Orders(orders) => self.obey(orders, &mut effects),
            Input::Prepared(attempt, result) => self.finish(attempt, |progress| progress.prepared(result)),
            Input::Abort(attempt, abort) => {
                if let Some(local) = self.attempts.get_mut(&attempt) {
                    local.progress.abort.get_or_insert(abort);
                }
            }
            Input::Ended(attempt, code, used) => {
                self.finish(attempt, |progress| {
                    (progress.stage, progress.exit_code, progress.used) = (Stage::Ended, code, used)
                });
                let waiting = self.attempts.get(&attempt).filter(|local| !local.may_clean());
                effects.extend(waiting.map(|local| Effect::Record(attempt, local.progress.clone())));
            }
            Input::Cleaned(attempt, result) => {
                self.finish(attempt, |progress| {
                    progress.stage = Stage::Cleaned;
                    progress.node_error = progress.node_error.take().or(result.err());
                });
                effects.extend(
                    self.attempts.get(&attempt).map(|local| Effect::Record(attempt, local.progress.clone())),
                );
            }
            Input::TornDown(attempt, result) => {
                _ = self.teardowns.entry(attempt).and_modify(|chore| chore.result = Some(result))
            }
            Input::Acknowledged(report) => self.acknowledge(report),
            Input::Retry => {
                for chore in self.teardowns.values_mut().filter(|chore| chore.has_failed()) {
                    effects.push(chore.restart());
                }
            }
            Input::Close => self.is_closing = true,
        }
        self.attempts.retain(|&attempt, local| {
            // A restore may even have lowered the version.
            if let Some(abort) = &mut local.progress.abort {
                abort.limit_to(self.version);
            }
            let effect = local.next(attempt);
            let keep = !matches!(effect, Some(Effect::Forget(_)));
            if !keep
                && local.progress.node_error != local.acknowledged.node_error
                && self.joined != Some(true)
            {
                self.node_error =
                    local.progress.node_error.take().map(|fault| format!("job {}: {fault}", attempt.job));
            }
            effects.extend(effect);
            keep
        });
        effects
    }

    fn finish(&mut self, attempt: Attempt, edit: impl FnOnce(&mut Progress)) {
        if let Some(local) = self.attempts.get_mut(&attempt) {
            local.busy = false;
            edit(&mut local.progress);
        }
    }

    fn obey(&mut self, orders: Orders, effects: &mut Vec<Effect>) {
        let was_joined = self.joined;
        self.index = orders.index;
        self.version = orders.version;
        self.joined = Some(orders.address.as_ref() == Some(&self.address));
        self.node_error.take_if(|_| self.joined == Some(true));
        for local in self.attempts.values_mut() {
            local.listed = false;
        }
        for Order { attempt, desired: goal, controls, grace, launch, reason } in orders.attempts {
            let is_due = |local: &Local| local.lacks_launch && launch.is_some();
            let is_resumed = self.attempts.get(&attempt).is_some_and(is_due);
            if is_resumed {
                self.attempts.remove(&attempt);
            }
            match (self.attempts.get_mut(&attempt), launch) {
                (Some(local), _) => {
                    local.listed = true;
                    local.desired = local.desired.max(goal);
                    local.stop = Stop { grace, reason };
                    effects.extend(local.steer(attempt, controls));
                }
                // It ended before it began here, so there is nothing to clean up.
                (None, _) if goal == DesiredState::Stop => {
                    let progress = Progress { stage: Stage::Cleaned, ..Progress::default() };
                    self.attempts.insert(attempt, Local { progress, ..Local::new(goal, false) });
                }
                (None, Some(launch)) if is_resumed || !self.is_closing => {
                    let mut local = Local { busy: true, ..Local::new(goal, launch.alone) };
                    local.controls =
                        Some(RuntimeControls { limit: launch.spec.limit, ..RuntimeControls::default() });
                    effects.push(Effect::Prepare(attempt, launch));
                    effects.extend(local.steer(attempt, controls));
                    self.attempts.insert(attempt, local);
                }
                (None, _) => {}
            }
        }
        let ordered = |attempt: &Attempt| orders.teardowns.iter().any(|order| order.attempt == *attempt);
        self.teardowns.retain(|attempt, chore| ordered(attempt) || chore.result.is_none());
        for order in orders.teardowns.into_iter().filter(|order| order.suspects.is_empty() || self.revokes) {
            match self.teardowns.get_mut(&order.attempt) {
                Some(chore) => {
                    // A change, such as a lost node's return, is worth another try at once.
                    if std::mem::replace(&mut chore.order, order) != chore.order && chore.has_failed() {
                        effects.push(chore.restart());
                    }
                }
                None => {
                    effects.push(Effect::TearDown(order.clone()));
                    self.teardowns
                        .insert(order.attempt, TeardownState { order, result: None, acknowledged: false });
                }
            }
        }
        // A ledger that does not know this agent may be a restored one, which has forgotten what it was told.
        if self.joined == Some(false) && was_joined != Some(false) {
            let listed = self.attempts.values_mut().filter(|local| local.listed);
            listed.for_each(|local| local.acknowledged = Progress::default());
            for chore in self.teardowns.values_mut() {
                chore.acknowledged = false;
            }
        }
    }

    /// What the ledger has yet to hear, if anything. Send it until it is acknowledged.
    pub fn report(&self) -> Option<Report> {
        let news = self.attempts.iter().filter(|(_, local)| local.listed && local.has_news());
        let chores = self.teardowns.iter().filter(|(_, chore)| !chore.acknowledged);
        let clean = self.attempts.values().all(|local| local.listed);
        let report = Report {
            attempts: news.map(|(&attempt, local)| (attempt, local.progress.clone())).collect(),
            teardowns: chores
                .filter_map(|(&attempt, chore)| Some((attempt, chore.result.clone()?)))
                .collect(),
            join: (self.joined == Some(false) && clean).then(|| Join {
                seen: self.index,
                address: self.address.clone(),
                node_error: self.node_error.clone(),
            }),
        };
        (report != Report::default()).then_some(report)
    }

    fn acknowledge(&mut self, report: Report) {
        for (attempt, progress) in report.attempts {
            self.attempts.entry(attempt).and_modify(|local| local.acknowledged = progress);
        }
        for (attempt, result) in report.teardowns {
            self.teardowns
                .entry(attempt)
                .and_modify(|chore| chore.acknowledged = chore.result == Some(result));
        }
        // Whether the join was accepted shows in the next orders.
        if report.join.is_some_and(|join| join.seen == self.index) {
            self.joined = None;
        }
    }
}

impl Progress {
    /// Of an attempt that has ended without a result.
    pub fn aborted(abort: Abort) -> Self {
        Self { stage: Stage::Ended, abort: Some(abort), ..Self::default() }
    }

    fn prepared(&mut self, result: Result<(), Failure>) {
        self.stage = if result.is_ok() { Stage::Prepared } else { Stage::Ended };
        let abort = match &result {
            Ok(()) | Err(Failure::Stopped) => None,
            Err(Failure::Job(why) | Failure::Launch(why)) => Some(Abort::failed(Cause::LaunchFailed, why)),
            Err(Failure::Prolog(why)) => Some(Abort::failed(Cause::PrologFailed, why)),
        };
        self.abort = self.abort.take().or(abort);
        self.is_blameless = matches!(result, Err(Failure::Launch(_)));
        if let Err(Failure::Prolog(why) | Failure::Launch(why)) = result {
            self.node_error = Some(why);
        }
    }
}

impl Local {
    fn new(goal: DesiredState, alone: bool) -> Self {
        Self {
            desired: goal,
            alone,
            controls: None,
            stop: Stop::default(),
            listed: true,
            lacks_launch: false,
            busy: false,
            stopping: false,
            progress: Progress::default(),
            acknowledged: Progress::default(),
        }
    }

    fn steer(&mut self, attempt: Attempt, controls: RuntimeControls) -> Option<Effect> {
        let is_news = self.controls.replace(controls.clone()).as_ref() != Some(&controls);
        (is_news && self.progress.stage < Stage::Ended).then_some(Effect::Control(attempt, controls))
    }

    /// Whether its tasks have yet to be handed to the supervisor.
    fn is_starting(&self) -> bool {
        match self.progress.stage {
            Stage::Assigned => true,
            Stage::Prepared => !self.busy,
            Stage::Ended | Stage::Cleaned => false,
        }
    }

    fn must_stop(&self) -> bool {
        self.desired == DesiredState::Stop || !self.listed || self.progress.abort.is_some()
    }

    fn how_to_stop(&self) -> Stop {
        let own = self.progress.abort.as_ref().map(|abort| abort.reason.clone());
        let lost = (!self.listed).then(|| "the cluster has given this node up as lost".to_owned());
        Stop { grace: self.stop.grace, reason: own.or_else(|| self.stop.reason.clone()).or(lost) }
    }

    fn may_clean(&self) -> bool {
        self.must_stop() || self.alone
    }

    fn has_news(&self) -> bool {
        // Nobody waits to hear that a lone node has prepared.
        let quiet = self.alone && self.progress.stage == Stage::Prepared && self.progress.abort.is_none();
        self.progress != self.acknowledged && !quiet
    }

    fn next(&mut self, attempt: Attempt) -> Option<Effect> {
        if self.busy {
            let stop = self.progress.stage < Stage::Ended && self.must_stop() && !self.stopping;
            self.stopping |= stop;
            return stop.then(|| Effect::Stop(attempt, self.how_to_stop()));
        }
        if self.progress.stage < Stage::Ended && self.must_stop() {
            self.progress.stage = Stage::Ended;
            self.lacks_launch = false;
        }
        let effect = match self.progress.stage {
            Stage::Prepared if self.desired == DesiredState::Run => Effect::Start(attempt),
            Stage::Ended if self.may_clean() => Effect::Clean(attempt, self.progress.clone()),
            Stage::Cleaned if !self.listed => Effect::Forget(attempt),
            _ => return None,
        };
        self.busy = true;
        Some(effect)
    }
}

impl TeardownState {
    fn has_failed(&self) -> bool {
        matches!(self.result, Some(TornDown::Failed(_)))
    }

    fn restart(&mut self) -> Effect {
        (self.result, self.acknowledged) = (None, false);
        Effect::TearDown(self.order.clone())
    }
}
