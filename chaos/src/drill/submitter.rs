//! Submits a drill's jobs, and remembers each request and every answer to it, so that the checker knows all
//! that clients were told.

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

use crate::checker::{DrillJob, RequestHistory};

/// The name of the journal's file, in the tasks' working directory.
pub(super) const JOURNAL: &str = "journal";
/// A number of ticks so large that a task runs until it is told to end.
pub(super) const UNTIL_DISMISSED: u32 = u32::MAX >> 1;

/// A client that records its submissions. Its clones add to the same record.
#[derive(Clone)]
pub(super) struct Submitter {
    pub(super) client: Client,
    /// The settings that all of the drill's jobs have in common.
    template: Arc<Submission>,
    /// The file that tasks append their journal lines to. With `None`, they write to standard output.
    journal: Option<&'static str>,
    requests: Arc<Mutex<Vec<RequestHistory>>>,
    /// The requests that were sent but not answered, by their index in `requests`.
    unanswered: Arc<Mutex<BTreeMap<usize, SubmitRequest>>>,
}

/// A submission with a fixed request id. However often it is sent, the cluster must make only one job.
#[derive(Clone)]
pub(super) struct SubmitRequest {
    /// The position of this request's history in `Submitter::requests`.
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

    /// Creates and records a request, without sending it. Its tasks run for `ticks` tenths of a second.
    pub(super) fn new_request(&self, drill_job: DrillJob, ticks: u32) -> SubmitRequest {
        let ticks = ticks.to_string();
        let exit_code = drill_job.exit_code.to_string();
        let command = ["sh", "-c", include_str!("task.sh"), "sh", &ticks, &exit_code];
        let command = command.into_iter().chain(self.journal).map(str::to_owned).collect();
        let mut environment = Environment::default();
        let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
        environment.push(b"PATH", path.as_encoded_bytes());
        let mut requests = lock(&self.requests);
        let job = Submission {
            name: format!("{}-{}", self.template.name, requests.len()),
            resources: Resources::Flags(drill_job.flags.clone()),
            tasks: vec![drill_job.flags.task(command)],
            requeue: drill_job.requeue,
            hold: drill_job.hold,
            ..(*self.template).clone()
        };
        requests.push(RequestHistory {
            name: job.name.clone(),
            drill_job,
            answers: vec![],
            refusal: None,
            canceled: false,
        });
        SubmitRequest {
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

    /// Sends a request, retrying until the cluster accepts or refuses it, and records the answer.
    pub(super) async fn send(&self, request: &SubmitRequest) -> Result<JobId, RpcError> {
        lock(&self.unanswered).insert(request.index, request.clone());
        let answer = self.client.call_without_timeout(&request.call).await;
        lock(&self.unanswered).remove(&request.index);
        let history = &mut lock(&self.requests)[request.index];
        match &answer {
            Ok(id) => history.answers.push(*id),
            Err(refusal) => history.refusal = Some(refusal.to_string()),
        }
        answer
    }

    /// Records the job id for a request that a `berth` command submitted instead of this submitter.
    pub(super) fn note_answer(&self, request: &SubmitRequest, id: JobId) {
        lock(&self.requests)[request.index].answers.push(id);
    }

    /// Sends a request, but gives up on the answer after a time, as a client that crashes would.
    pub(super) async fn send_and_abandon(&self, request: &SubmitRequest, after: Duration) {
        let _ = tokio::time::timeout(after, self.send(request)).await;
    }

    pub(super) async fn cancel(&self, request: &SubmitRequest, id: JobId) -> Result<(), RpcError> {
        lock(&self.requests)[request.index].canceled = true;
        self.control(id, JobAction::Cancel).await
    }

    /// Cancels every job that this submitter made, and no other. An unanswered request is first sent again,
    /// to learn its job's id.
    pub(super) async fn cancel_all(&self) {
        let unanswered = std::mem::take(&mut *lock(&self.unanswered));
        for request in unanswered.values() {
            let _ = self.send(request).await;
        }
        for id in self.requests().into_iter().flat_map(|request| request.answers) {
            let _ = self.control(id, JobAction::Cancel).await;
        }
    }

    pub(super) async fn control(&self, id: JobId, action: JobAction) -> Result<(), RpcError> {
        let action = Action::Jobs(Selection::These(vec![id.into()]), action);
        self.client.call_without_timeout(&Control { id: Uuid::new_v4(), user: user(), action }).await
    }

    /// Waits until a job is in `state` or a later state, and returns the job.
    pub(super) async fn await_job(&self, id: JobId, state: State) -> Result<Job, RpcError> {
        loop {
            let job = self
                .client
                .call_without_timeout(&ShowJob { id: id.into(), awaiting: Some(state) })
                .await?
                .job;
            if job.state >= state {
                return Ok(job);
            }
        }
    }

    /// Sends a request, and returns its job once that has finished.
    pub(super) async fn run_to_end(&self, request: &SubmitRequest) -> Result<Job, RpcError> {
        self.await_job(self.send(request).await?, State::Finished).await
    }

    /// The history of every request so far, for the checker.
    pub(super) fn requests(&self) -> Vec<RequestHistory> {
        lock(&self.requests).clone()
    }
}

fn user() -> Uid {
    Uid(rustix::process::getuid().as_raw())
}
