//! Each job's story, as its client, its tasks and the ledger tell it.

use std::collections::{BTreeMap, BTreeSet};

use berth_net::api::view;
use berth_sched::job::{JobId, Outcome, State};
use berth_sched::text::hostlist;

use super::{Check, Journal, Request};

/// What the ledger says of a job.
#[derive(Clone, Debug)]
pub(crate) struct Record {
    pub(crate) name: String,
    pub(crate) state: State,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) exit_code: Option<i32>,
    pub(crate) attempt: u32,
    pub(crate) nodes: Vec<String>,
    pub(crate) holds_any: bool,
}

impl Record {
    pub(crate) fn of(job: view::Job) -> (JobId, Self) {
        let holds_any = !job.resources.is_empty() || !job.held_nodes.is_empty();
        let view::Job { id, name, state, outcome, exit_code, attempt, nodes, .. } = job;
        (id, Self { name, state, outcome, exit_code, attempt, nodes, holds_any })
    }
}

/// Gathered once every client has had its answers and every job its chance to finish.
#[derive(Default)]
pub(crate) struct History {
    pub(crate) requests: Vec<Request>,
    pub(crate) journal: Journal,
    pub(crate) ledger: BTreeMap<JobId, Record>,
    /// The nodes that had cause to be lost. A job that ends as `node-lost` without one was lost by berth.
    pub(crate) losable: BTreeSet<String>,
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

    /// How much there was to check, in words.
    pub(crate) fn size(&self) -> String {
        let ran = self.jobs().filter(|&(id, ..)| self.journal.of(id).next().is_some()).count();
        let retries: usize =
            self.requests.iter().map(|request| request.answers.len().saturating_sub(1)).sum();
        let jobs = self.ledger.len();
        let tasks = self.journal.runs().count();
        format!("{jobs} jobs, of which {ran} ran {tasks} tasks, and {retries} repeated answers")
    }

    /// The jobs on which client and ledger agree.
    pub(super) fn jobs(&self) -> impl Iterator<Item = (JobId, &Request, &Record)> {
        self.requests.iter().filter_map(|request| {
            let id = *request.answers.first()?;
            Some((id, request, self.ledger.get(&id).filter(|record| record.name == request.name)?))
        })
    }

    fn lost(&self) -> Vec<String> {
        let problem = |Request { name, answers, refusal, .. }: &Request| {
            if let Some(why) = refusal {
                return Some(format!("{name} was refused: {why}"));
            }
            let id = answers.first()?;
            Some(match self.ledger.get(id) {
                None => format!("job {id} is not in the ledger"),
                Some(job) if job.name != *name => format!("job {id} was {name}, and is now {}", job.name),
                Some(job) if job.state != State::Finished => format!("job {id} is still {}", job.state),
                Some(job) if job.holds_any => format!("job {id} has finished, but holds resources"),
                Some(_) => return None,
            })
        };
        self.requests.iter().filter_map(problem).collect()
    }

    fn duplicated(&self) -> Vec<String> {
        let fickle = self.requests.iter().filter_map(|Request { name, answers, .. }| {
            let other = answers.iter().find(|&&id| id != answers[0])?;
            Some(format!("{name} became job {}, and then job {other}", answers[0]))
        });
        let told: BTreeSet<_> = self.requests.iter().flat_map(|request| &request.answers).collect();
        let ran = self.journal.runs().map(|run| &run.attempt.job);
        let known: BTreeSet<_> = self.ledger.keys().chain(ran).collect();
        fickle.chain(known.difference(&told).map(|id| format!("no client was told of job {id}"))).collect()
    }

    fn repeated(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (id, request, record) in self.jobs() {
            let mut starts = BTreeMap::<_, u32>::new();
            for run in self.journal.of(id) {
                *starts.entry((run.attempt, run.rank)).or_default() += run.starts;
            }
            for ((attempt, rank), count) in starts.into_iter().filter(|&(_, count)| count != 1) {
                problems.push(format!("task {rank} of attempt {attempt} started {count} times"));
            }
            let attempts = self.journal.of(id).map(|run| run.attempt.number).fold(record.attempt, u32::max);
            if attempts > 1 && (!request.order.requeue || self.losable.is_empty()) {
                problems.push(format!("job {id} had {attempts} attempts, with no cause for a second"));
            }
        }
        problems
    }

    fn misplaced(&self) -> Vec<String> {
        let problem = |(id, request, record): (JobId, &Request, &Record)| {
            let latest = || self.journal.of(id).filter(|run| run.attempt.number >= record.attempt);
            let nodes: BTreeSet<&String> = latest().map(|run| &run.node).collect();
            let ended = latest().filter(|run| run.ended).count();
            let tasks = request.order.tasks();
            let ran_to_its_end = matches!(record.outcome, Some(Outcome::Completed | Outcome::Failed));
            let granted = hostlist::compress(&record.nodes);
            Some(if request.order.hold && !nodes.is_empty() {
                format!("job {id} ran although it was held")
            } else if let Some(run) = latest().find(|run| run.attempt.number > record.attempt) {
                format!("attempt {} ran, and the ledger does not have it", run.attempt)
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

    fn misreported(&self) -> Vec<String> {
        let problem = |(id, request, record): (JobId, &Request, &Record)| {
            let outcome = record.outcome?;
            let own = request.order.exit_code;
            let is_true = match outcome {
                Outcome::Completed => own == 0 && record.exit_code == Some(0),
                Outcome::Failed => own != 0 && record.exit_code == Some(own),
                Outcome::Canceled => request.canceled,
                Outcome::NodeLost => record.nodes.iter().any(|node| self.losable.contains(node)),
                Outcome::Timeout | Outcome::Preempted => false,
            };
            let code = record.exit_code.map_or("none".into(), |code| code.to_string());
            (!is_true)
                .then(|| format!("job {id} was to exit with {own}, and is {outcome} with exit code {code}"))
        };
        self.jobs().filter_map(problem).collect()
    }
}
