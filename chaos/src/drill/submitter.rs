//! Every job of a drill is submitted here, so that the checker knows all that its clients were told.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::api::control::{Action, Control};
use berth_net::api::jobs::{Resources, ShowJob, Submission, Submit};
use berth_net::api::view::Job;
use berth_net::{Client, RpcError, lock};
use berth_sched::job::{Environment, JobId, State, Uid};
use berth_sched::ledger::{JobAction, Selection};
use uuid::Uuid;

use crate::checker::{Order, Request};

/// In its tasks' directory.
pub(super) const JOURNAL: &str = "journal";
/// More beats than a time limit has room for.
pub(super) const UNTIL_TOLD: u32 = u32::MAX >> 1;

#[derive(Clone)]
pub(super) struct Submitter {
    pub(super) client: Client,
    /// What its jobs have in common.
    template: Arc<Submission>,
    /// Where tasks write; with none, it is their standard output.
    journal: Option<&'static str>,
    requests: Arc<Mutex<Vec<Request>>>,
    unanswered: Arc<Mutex<BTreeMap<usize, SubmittedJob>>>,
}

/// A request, to be sent any number of times.
#[derive(Clone)]
pub(super) struct SubmittedJob {
    index: usize,
    pub(super) call: Submit,
}

impl Submitter {
    pub(super) fn new(client: Client, template: Submission, journal: Option<&'static str>) -> Self {
        Self {
            client,
            template: Arc::new(template),
            journal,
            requests: Arc::default(),
            unanswered: Arc::default(),
        }
    }

    /// A job whose tasks last for this many tenths of a second.
    pub(super) fn ticket(&self, order: Order, beats: u32) -> SubmittedJob {
        let beats = beats.to_string();
        let exit_code = order.exit_code.to_string();
        let command = ["sh", "-c", include_str!("task.sh"), "sh", &beats, &exit_code];
        let command = command.into_iter().chain(self.journal).map(str::to_owned).collect();
        let mut environment = Environment::default();
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        environment.push(b"PATH", path.as_encoded_bytes());
        let mut requests = lock(&self.requests);
        let job = Submission {
            name: format!("{}-{}", self.template.name, requests.len()),
            resources: Resources::Flags(order.flags.clone()),
            tasks: vec![order.flags.task(command)],
            requeue: order.requeue,
            hold: order.hold,
            ..(*self.template).clone()
        };
        requests.push(Request {
            name: job.name.clone(),
            order,
            answers: vec![],
            refusal: None,
            canceled: false,
        });
        SubmittedJob {
            index: requests.len() - 1,
            call: Submit {
                id: Uuid::new_v4(),
                user: user(),
                job,
                environment,
                inherited: Default::default(),
            },
        }
    }

    /// Tries until there is an answer.
    pub(super) async fn send(&self, ticket: &SubmittedJob) -> Result<JobId, RpcError> {
        lock(&self.unanswered).insert(ticket.index, ticket.clone());
        let answer = self.client.call_patiently(&ticket.call).await;
        lock(&self.unanswered).remove(&ticket.index);
        let request = &mut lock(&self.requests)[ticket.index];
        match &answer {
            Ok(id) => request.answers.push(*id),
            Err(refusal) => request.refusal = Some(refusal.to_string()),
        }
        answer
    }

    /// Notes the answer to a request that a command has made in the desk's place.
    pub(super) fn note_answer(&self, ticket: &SubmittedJob, id: JobId) {
        lock(&self.requests)[ticket.index].answers.push(id);
    }

    /// Sends it, and stops listening after a while, as a client that crashes does.
    pub(super) async fn send_and_leave(&self, ticket: &SubmittedJob, after: Duration) {
        let _ = tokio::time::timeout(after, self.send(ticket)).await;
    }

    pub(super) async fn cancel(&self, ticket: &SubmittedJob, id: JobId) -> Result<(), RpcError> {
        lock(&self.requests)[ticket.index].canceled = true;
        self.control(id, JobAction::Cancel).await
    }

    /// Cancels its own jobs, and no other. An unanswered request is sent again, to learn its job.
    pub(super) async fn cancel_all(&self) {
        let unanswered = std::mem::take(&mut *lock(&self.unanswered));
        for ticket in unanswered.values() {
            let _ = self.send(ticket).await;
        }
        for id in self.requests().into_iter().flat_map(|request| request.answers) {
            let _ = self.control(id, JobAction::Cancel).await;
        }
    }

    pub(super) async fn control(&self, id: JobId, verb: JobAction) -> Result<(), RpcError> {
        let action = Action::Jobs(Selection::These(vec![id.into()]), verb);
        self.client.call_patiently(&Control { id: Uuid::new_v4(), user: user(), action }).await
    }

    /// The job, once it is in this state or a later one.
    pub(super) async fn job(&self, id: JobId, state: State) -> Result<Job, RpcError> {
        loop {
            let job =
                self.client.call_patiently(&ShowJob { id: id.into(), awaiting: Some(state) }).await?.job;
            if job.state >= state {
                return Ok(job);
            }
        }
    }

    /// Sends a request, and returns its job once that has finished.
    pub(super) async fn see_through(&self, ticket: &SubmittedJob) -> Result<Job, RpcError> {
        self.job(self.send(ticket).await?, State::Finished).await
    }

    /// What was asked and answered so far.
    pub(super) fn requests(&self) -> Vec<Request> {
        lock(&self.requests).clone()
    }
}

fn user() -> Uid {
    Uid(rustix::process::getuid().as_raw())
}
