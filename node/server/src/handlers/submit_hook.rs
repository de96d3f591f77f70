//! Runs the site's `hooks.submit` on each submission, allocation and update, which it may refuse or amend.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_net::RpcError;
use berth_net::api::jobs::Submission;
use berth_net::api::view::Number;
use berth_sched::job::{Spec, Uid};
use berth_sched::ledger::{JobAction, Ledger, Resize, Selection, Update};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::common::refused;
use super::host::{self, Failure};
use super::submit::queue_names;
use super::{Server, views};

/// A hook that takes longer than this, or than `hooks.timeout`, refuses its job. A client waits twice as long.
const MAX_TIME: Duration = Duration::from_secs(5);
/// The most hooks that run at once.
const MAX_RUNNING: usize = 16;
/// The most jobs with different specs that one update may change, and the most queues that a job may name, since
/// each needs a run of the hook.
const MAX_SPECS: usize = 16;

pub(super) struct SubmitHook {
    program: Option<PathBuf>,
    timeout: Duration,
    running: Semaphore,
}

/// The keys that a hook may change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Amendable {
    name: String,
    queue: Option<String>,
    account: Option<String>,
    qos: Option<String>,
    /// In seconds.
    time_limit: Option<Number>,
    urgency: Option<u8>,
    comment: Option<String>,
}

impl SubmitHook {
    pub(super) fn new(hooks: &berth_net::config::Hooks) -> Self {
        Self {
            program: hooks.submit.clone(),
            timeout: hooks.timeout.min(MAX_TIME),
            running: Semaphore::new(MAX_RUNNING),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.program.is_some()
    }

    /// Shows the hook a request with these keys and facts, and returns the keys as it wants them.
    async fn run(&self, keys: &Amendable, facts: Value) -> Result<Amendable, RpcError> {
        let Some(program) = &self.program else { return Ok(keys.clone()) };
        let broke = |why: &dyn std::fmt::Display| {
            tracing::warn!(%why, "the submit hook failed");
            refused(format!("the site's submit hook failed, so nothing was changed: {why}"))
        };
        let [Value::Object(mut amendable), Value::Object(facts)] = [json!(keys), facts] else {
            return Ok(keys.clone());
        };
        let request = Map::from_iter(amendable.clone().into_iter().chain(facts.clone()));
        let _permit = timeout(self.timeout, self.running.acquire())
            .await
            .map_err(|_| broke(&"too many submissions wait for it"))?;
        let output =
            match host::run(program, &[], format!("{}\n", Value::Object(request)), self.timeout).await {
                Ok(output) if output.trim_ascii().is_empty() => return Ok(keys.clone()),
                Ok(output) => output,
                Err(Failure::Said(why)) => {
                    return Err(refused(format!("the site's submit hook refuses the job: {why}")));
                }
                Err(Failure::Broke(why)) => return Err(broke(&why)),
            };
        let not_an_object = |error| broke(&format!("its output is not a JSON object: {error}"));
        for (key, value) in serde_json::from_slice::<Map<String, Value>>(&output).map_err(not_an_object)? {
            match amendable.get_mut(&key) {
                Some(old) => *old = value,
                // A hook may print the whole request again.
                None if facts.contains_key(&key) && is_same(&facts[&key], &value) => {}
                None => return Err(broke(&format!("it may not change `{key:.100}`"))),
            }
        }
        let amended: Amendable =
            serde_json::from_value(Value::Object(amendable)).map_err(|error| broke(&error))?;
        if amended.time_limit.is_some_and(|Number(seconds)| !(0.001..1e10).contains(&seconds)) {
            return Err(broke(&"`time_limit` must be a number of seconds, or null"));
        }
        Ok(amended)
    }
}

/// Whether a hook has printed a value as it got it. A float may have lost its last digits on the way.
fn is_same(given: &Value, printed: &Value) -> bool {
    match (given, printed) {
        (Value::Object(given), Value::Object(printed)) => {
            given.len() == printed.len()
                && given
                    .iter()
                    .all(|(key, value)| printed.get(key).is_some_and(|other| is_same(value, other)))
        }
        (Value::Number(_), Value::Number(_)) => {
            given.as_f64().map(|number| number as f32) == printed.as_f64().map(|number| number as f32)
        }
        _ => given == printed,
    }
}

impl Amendable {
    fn of(spec: &Spec) -> Self {
        Self {
            name: spec.name.clone(),
            queue: Some(spec.queue.clone()).filter(|queue| !queue.is_empty()),
            account: spec.account.clone(),
            qos: spec.qos.clone(),
            time_limit: spec.limit.map(|limit| Number(limit.as_secs_f64())),
            urgency: Some(spec.urgency),
            comment: spec.comment.clone(),
        }
    }

    /// The changes from `before`, as an update. An empty text removes a value.
    fn changes_from(self, before: &Self) -> Update {
        let text = |new: Option<String>, old: &Option<String>| (new != *old).then(|| new.unwrap_or_default());
        let limit =
            self.time_limit.map(|Number(seconds)| Duration::from_millis((seconds * 1000.0).round() as u64));
        Update {
            name: Some(self.name).filter(|name| *name != before.name),
            queue: text(self.queue, &before.queue),
            account: text(self.account, &before.account),
            qos: text(self.qos, &before.qos),
            comment: text(self.comment, &before.comment),
            limit: (self.time_limit != before.time_limit).then_some(limit),
            urgency: self.urgency.filter(|_| self.urgency != before.urgency),
            ..Update::default()
        }
    }
}

impl Server {
    /// What a hook is told about a job, but may not change.
    fn facts(&self, action: &str, caller: Option<Uid>, user: Uid, spec: &Spec) -> Value {
        let size =
            self.replica.read(|ledger| ledger.graph().ok().map(|graph| views::amounts(graph, &spec.size)));
        json!({
            "action": action,
            "by_admin": caller.is_none(),
            "user": user.0,
            "user_name": host::user_name(user),
            "size": size,
            "command": spec.tasks.first().map(|task| &task.command),
            "cwd": spec.cwd,
        })
    }

    /// Returns a submission as the hook has amended it. No permit for writing may be held meanwhile, so that a slow
    /// hook stalls nothing else.
    pub(super) async fn filter_submission(
        &self,
        caller: Option<Uid>,
        user: Uid,
        mut job: Submission,
    ) -> Result<Submission, RpcError> {
        if !self.submit_hook.exists() {
            return Ok(job);
        }
        drop(self.enter_throttle(caller)?);
        let _turn = self.throttle.enter_submit_hook(user).await;
        let script = std::mem::take(&mut job.script);
        let queues = queue_names(&job);
        if queues.len() > MAX_SPECS {
            return Err(refused(format!(
                "the site's submit hook checks each queue, so name at most {MAX_SPECS}"
            )));
        }
        // The job may run in any of its queues, so the hook must accept it in each.
        let mut amendments = Vec::new();
        for queue in queues {
            let queue = Some(queue.to_owned()).filter(|queue| !queue.is_empty());
            amendments
                .push(self.amendments(caller, user, Submission { queue, ..job.clone() }, &script).await?);
        }
        amendments.dedup();
        if amendments.len() > 1 {
            return Err(refused(
                "the site's submit hook amends the job differently in each queue; name one queue",
            ));
        }
        let changes = amendments.pop().unwrap_or_default();
        let text = |new: Option<String>, old: Option<String>| new.or(old).filter(|text| !text.is_empty());
        Ok(Submission {
            name: changes.name.unwrap_or(job.name),
            queue: text(changes.queue, job.queue),
            account: text(changes.account, job.account),
            qos: text(changes.qos, job.qos),
            comment: text(changes.comment, job.comment),
            limit: changes.limit.unwrap_or(job.limit),
            urgency: changes.urgency.or(job.urgency),
            script,
            ..job
        })
    }

    /// Runs the hook on a submission to one queue, and returns what it changes.
    async fn amendments(
        &self,
        caller: Option<Uid>,
        user: Uid,
        job: Submission,
        script: &[u8],
    ) -> Result<Update, RpcError> {
        // The hook sees the job with its defaults filled in. If it would be refused, the hook may yet mend it.
        let spec = match self.prepare(user, &job).await {
            Ok((spec, _)) => Spec::clone(&spec),
            Err(error) if !error.is_final() => return Err(error),
            Err(_) => {
                let Submission { name, queue, account, qos, limit, comment, tasks, cwd, urgency, .. } =
                    job.clone();
                Spec {
                    name,
                    queue: queue.unwrap_or_default(),
                    account,
                    qos,
                    limit,
                    comment,
                    tasks,
                    cwd,
                    urgency: urgency.unwrap_or(Spec::URGENCY),
                    ..Spec::default()
                }
            }
        };
        let mut facts = self.facts("submit", caller, user, &spec);
        facts["array"] = json!(job.array);
        facts["script"] = json!(Some(String::from_utf8_lossy(script)).filter(|script| !script.is_empty()));
        let before = Amendable::of(&spec);
        Ok(self.submit_hook.run(&before, facts).await?.changes_from(&before))
    }

    /// Has the hook check each job that is to grow, with the size that it would then have. The hook may refuse that,
    /// but cannot amend a job that is running.
    pub(super) async fn filter_growth(
        &self,
        caller: Option<Uid>,
        user: Uid,
        jobs: &Selection,
        nodes: u32,
    ) -> Result<(), RpcError> {
        drop(self.enter_throttle(caller)?);
        let _turn = self.throttle.enter_submit_hook(user).await;
        let gather = |ledger: &Ledger| {
            let mut grown = Vec::new();
            for id in ledger.select(user, jobs, &JobAction::Resize(Resize::Nodes(nodes)))? {
                let job = ledger.job(id)?;
                if let Some(size) = ledger.size_if_grown(job, nodes) {
                    grown.push((job.user, Spec { size, ..Spec::clone(&job.spec) }));
                }
            }
            Ok(grown)
        };
        let grown = self.read(gather).await?;
        if grown.len() > MAX_SPECS {
            return Err(refused(format!(
                "the site's submit hook checks each job, so name at most {MAX_SPECS}"
            )));
        }
        for (owner, spec) in grown {
            let before = Amendable::of(&spec);
            if self.submit_hook.run(&before, self.facts("resize", caller, owner, &spec)).await? != before {
                return Err(refused(
                    "the site's submit hook would amend a job of that size, so it cannot grow to it",
                ));
            }
        }
        Ok(())
    }

    /// Returns an update as the hook has amended it. The hook sees each job as the update would leave it.
    pub(super) async fn filter_update(
        &self,
        caller: Option<Uid>,
        user: Uid,
        jobs: &Selection,
        update: Update,
    ) -> Result<Update, RpcError> {
        if !self.submit_hook.exists() {
            return Ok(update);
        }
        drop(self.enter_throttle(caller)?);
        let _turn = self.throttle.enter_submit_hook(user).await;
        let gather = |ledger: &Ledger| {
            let mut specs = BTreeMap::new();
            for id in ledger.select(user, jobs, &JobAction::Update(update.clone()))? {
                let job = ledger.find(id)?;
                specs.entry((job.user, Arc::as_ptr(&job.spec).addr())).or_insert_with(|| job.spec.clone());
            }
            Ok(specs)
        };
        let specs = self.read(gather).await?;
        if specs.len() > MAX_SPECS {
            return Err(refused(format!(
                "the site's submit hook checks each update, so name at most {MAX_SPECS} different jobs"
            )));
        }
        let mut amendments = Vec::new();
        for ((owner, _), spec) in specs {
            let spec = update.apply(&spec);
            let before = Amendable::of(&spec);
            let amended = self.submit_hook.run(&before, self.facts("update", caller, owner, &spec)).await?;
            amendments.push(amended.changes_from(&before));
        }
        amendments.dedup();
        if amendments.len() > 1 {
            return Err(refused(
                "the site's submit hook amends these jobs in different ways; update them one by one",
            ));
        }
        let changes = amendments.pop().unwrap_or_default();
        Ok(Update {
            name: changes.name.or(update.name),
            queue: changes.queue.or(update.queue),
            account: changes.account.or(update.account),
            qos: changes.qos.or(update.qos),
            comment: changes.comment.or(update.comment),
            limit: changes.limit.or(update.limit),
            urgency: changes.urgency.or(update.urgency),
            ..update
        })
    }
}
