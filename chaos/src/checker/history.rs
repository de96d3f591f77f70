//! Compares three views of each job: what its client was told, what its tasks wrote, and what the ledger
//! says.

use std::collections::{BTreeMap, BTreeSet};

use berth_net::api::view;
use berth_sched::job::{JobId, Outcome, State};
use berth_sched::text::hostlist;

use super::{Check, Journal, RequestHistory};

/// What the ledger says about a job at the end of a drill.
#[derive(Clone, Debug)]
pub(crate) struct LedgerJob {
    pub(crate) name: String,
    pub(crate) state: State,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) exit_code: Option<i32>,
    pub(crate) attempt: u32,
    pub(crate) nodes: Vec<String>,
    /// Whether any resources or nodes are still allocated to the job.
    pub(crate) has_resources: bool,
}

impl LedgerJob {
    pub(crate) fn of(job: view::Job) -> (JobId, Self) {
        let has_resources = !job.resources.is_empty() || !job.held_nodes.is_empty();
        let view::Job { id, name, state, outcome, exit_code, attempt, nodes, .. } = job;
        (id, Self { name, state, outcome, exit_code, attempt, nodes, has_resources })
    }
}

/// Everything that is known about a drill's jobs. It is gathered after every client has had its answers, and
/// every job has had time to finish.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) requests: Vec<RequestHistory>,
    pub(crate) journal: Journal,
    pub(crate) ledger: BTreeMap<JobId, LedgerJob>,
    /// The nodes that the drill gave a reason to be lost. A job may end as `node-lost` only if it ran on one
    /// of them.
    pub(crate) losable_nodes: BTreeSet<String>,
}

impl History {
    pub(crate) fn checks(&self) -> [Check; 5] {
        [
            ("every job that was acknowledged is in the ledger, finished", self.lost()),
            ("a request made one job, however often it was sent", self.duplicated()),
            ("no task started twice", self.repeated()),
            ("jobs ran whole, and where the ledger says", self.misplaced()),
            ("every job has its true outcome and exit code", self.misreported()),
        ]
        .map(|(promise, violations)| Check { promise, violations })
    }

    /// A phrase for the timeline that says how many jobs, tasks and retries there were to check.
    pub(crate) fn summary(&self) -> String {
        let ran = self.jobs().filter(|&(id, ..)| self.journal.of(id).next().is_some()).count();
        let retries: usize =
            self.requests.iter().map(|request| request.answers.len().saturating_sub(1)).sum();
        let jobs = self.ledger.len();
        let tasks = self.journal.tasks().count();
        format!("{jobs} jobs, of which {ran} ran {tasks} tasks, and {retries} repeated answers")
    }

    /// The acknowledged jobs that the ledger has under the name their client gave. `lost` reports the other
    /// requests.
    pub(super) fn jobs(&self) -> impl Iterator<Item = (JobId, &RequestHistory, &LedgerJob)> {
        self.requests.iter().filter_map(|request| {
            let id = *request.answers.first()?;
            Some((id, request, self.ledger.get(&id).filter(|record| record.name == request.name)?))
        })
    }

    /// Requests that were refused, and acknowledged jobs that are missing, unfinished or still have
    /// resources.
    fn lost(&self) -> Vec<String> {
        let problem = |RequestHistory { name, answers, refusal, .. }: &RequestHistory| {
            if let Some(why) = refusal {
                return Some(format!("{name} was refused: {why}"));
            }
            let id = answers.first()?;
            Some(match self.ledger.get(id) {
                None => format!("job {id} is not in the ledger"),
                Some(job) if job.name != *name => format!("job {id} was {name}, and is now {}", job.name),
                Some(job) if job.state != State::Finished => format!("job {id} is still {}", job.state),
                Some(job) if job.has_resources => format!("job {id} has finished, but holds resources"),
                Some(_) => return None,
            })
        };
        self.requests.iter().filter_map(problem).collect()
    }

    /// Requests that were answered with two different job ids, and jobs that no client was told about.
    fn duplicated(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for RequestHistory { name, answers, .. } in &self.requests {
            if let Some(other) = answers.iter().find(|&&id| id != answers[0]) {
                problems.push(format!("{name} became job {}, and then job {other}", answers[0]));
            }
        }
        let acknowledged: BTreeSet<_> = self.requests.iter().flat_map(|request| &request.answers).collect();
        let ran = self.journal.tasks().map(|task| &task.attempt.job);
        let known: BTreeSet<_> = self.ledger.keys().chain(ran).collect();
        for id in known.difference(&acknowledged) {
            problems.push(format!("no client was told of job {id}"));
        }
        problems
    }

    /// Tasks that did not start exactly once, and jobs that had a second attempt without a reason.
    fn repeated(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (id, request, record) in self.jobs() {
            let mut starts = BTreeMap::<_, u32>::new();
            for task in self.journal.of(id) {
                *starts.entry((task.attempt, task.rank)).or_default() += task.starts;
            }
            for ((attempt, rank), count) in starts.into_iter().filter(|&(_, count)| count != 1) {
                problems.push(format!("task {rank} of attempt {attempt} started {count} times"));
            }
            let attempts = self.journal.of(id).map(|task| task.attempt.number).fold(record.attempt, u32::max);
            if attempts > 1 && (!request.drill_job.requeue || self.losable_nodes.is_empty()) {
                problems.push(format!("job {id} had {attempts} attempts, with no cause for a second"));
            }
        }
        problems
    }

    /// Jobs that ran while held, on the wrong nodes or only in part, and journal lines that cannot be parsed.
    fn misplaced(&self) -> Vec<String> {
        let problem = |(id, request, record): (JobId, &RequestHistory, &LedgerJob)| {
            let latest = || self.journal.of(id).filter(|task| task.attempt.number >= record.attempt);
            let nodes: BTreeSet<&String> = latest().map(|task| &task.node).collect();
            let ended = latest().filter(|task| task.ended).count();
            let tasks = request.drill_job.tasks();
            let ran_to_its_end = matches!(record.outcome, Some(Outcome::Completed | Outcome::Failed));
            let granted = hostlist::compress(&record.nodes);
            Some(if request.drill_job.hold && !nodes.is_empty() {
                format!("job {id} ran although it was held")
            } else if let Some(task) = latest().find(|task| task.attempt.number > record.attempt) {
                format!("attempt {} ran, and the ledger does not have it", task.attempt)
            } else if let Some(node) = nodes.iter().find(|node| !record.nodes.contains(node)) {
                format!("job {id} ran on {node}, and was granted `{granted}`")
            } else if ran_to_its_end && (ended, nodes.len()) != (tasks, record.nodes.len()) {
                format!("job {id} had {tasks} tasks on {granted}, and {ended} ended on {} nodes", nodes.len())
            } else {
                return None;
            })
        };
        let garbled = self.journal.garbled.iter().map(|line| format!("a task wrote `{line}`"));
        self.jobs().filter_map(problem).chain(garbled).collect()
    }

    /// Jobs whose outcome or exit code is not what their tasks and the drill gave them reason to have.
    fn misreported(&self) -> Vec<String> {
        let problem = |(id, request, record): (JobId, &RequestHistory, &LedgerJob)| {
            let outcome = record.outcome?;
            let expected_code = request.drill_job.exit_code;
            let is_true = match outcome {
                Outcome::Completed => expected_code == 0 && record.exit_code == Some(0),
                Outcome::Failed => expected_code != 0 && record.exit_code == Some(expected_code),
                Outcome::Canceled => request.canceled,
                Outcome::NodeLost => record.nodes.iter().any(|node| self.losable_nodes.contains(node)),
                Outcome::Timeout | Outcome::Preempted => false,
            };
            let code = record.exit_code.map_or("none".into(), |code| code.to_string());
            if is_true {
                return None;
            }
            Some(format!("job {id} was to exit with {expected_code}, and is {outcome} with exit code {code}"))
        };
        self.jobs().filter_map(problem).collect()
    }
}
