//! The calls that users and admins make.

use std::sync::{Arc, PoisonError};
use std::time::Duration;

use berth_net::api::{Action, Control, ListJobs, Probe, Resources, ShowJob, Standing, Submission, Submit};
use berth_net::codec::{self, Format};
use berth_net::{Fault, view};
use berth_sched::graph::Graph;
use berth_sched::job::{JobId, Spec, State, Uid};
use berth_sched::ledger::{Command, Ledger, Refusal, Reply, RequestKey};
use berth_sched::machine::Machine;
use serde::Serialize;
use tokio::task::block_in_place;
use uuid::Uuid;

use super::bells::Topic;
use super::{Server, views};

const PAYLOAD: Format = Format { name: "request", version: 1 };
/// Bounds what one job adds to every listing and snapshot.
const MAX_JOB_BYTES: usize = 1 << 20;
const MAX_ENVIRONMENT_BYTES: usize = 4 << 20;
const MAX_TEXT: usize = 1024;
const MAX_URGENCY: u8 = 31;
/// A page ends at this many jobs, or once they name about this many bytes.
const PAGE_JOBS: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;
const JOB_HOLD: Duration = Duration::from_secs(2);

fn request_key(user: Uid, id: Uuid, payload: &impl Serialize) -> Result<RequestKey, Fault> {
    Ok(RequestKey { user, id, digest: codec::digest(&PAYLOAD.encode(payload)?) })
}

fn at_most(what: &str, size: usize, limit: usize) -> Result<(), Fault> {
    match size <= limit {
        true => Ok(()),
        false => {
            Err(Fault::Refused(format!("{what} has {size} bytes, and the limit is {limit}; shorten it")))
        }
    }
}

impl Server {
    /// A linearizable read.
    pub(super) async fn read<T>(&self, view: impl FnOnce(&Ledger) -> Result<T, Refusal>) -> Result<T, Fault> {
        self.replica.catch_up().await?;
        Ok(self.replica.read(view)?)
    }

    pub(super) async fn probe(&self, probe: Probe) -> Result<Standing, Fault> {
        if let Some(term) = probe.await_term_after {
            let _ =
                tokio::time::timeout(Probe::HOLD, self.replica.wait_for(|own| own.leads && own.term > term))
                    .await;
        }
        let berth_raft::Standing { term, leads, votes, .. } = self.replica.standing();
        let shards =
            if leads && probe.await_term_after.is_none() { self.actors.shards() } else { Default::default() };
        Ok(Standing { term, leads, votes, applied: self.replica.read(Ledger::index), shards })
    }

    pub(super) async fn submit(&self, Submit { id, user, job, environment }: Submit) -> Result<JobId, Fault> {
        at_most("the job's name", job.name.len(), MAX_TEXT)?;
        at_most("the job's description", PAYLOAD.encode(&job)?.len(), MAX_JOB_BYTES)?;
        at_most("the job's environment", PAYLOAD.encode(&environment)?.len(), MAX_ENVIRONMENT_BYTES)?;
        if job.urgency > MAX_URGENCY {
            return Err(Fault::Refused(format!("urgency goes from 0 to {MAX_URGENCY}")));
        }
        let key = request_key(user, id, &job)?;
        // A reused id is the first thing to know, even if this job could never run.
        let graph =
            self.replica.read(|ledger| ledger.recall(key).transpose().and(ledger.graph().cloned()))?;
        // Admission is a match. However long it takes, it holds up neither the ledger nor Raft's threads.
        let spec = block_in_place(|| self.admit(graph, job)).map_err(Fault::Refused)?;
        match self
            .replica
            .propose(Some(key), Command::Submit { user, spec, environment: Arc::new(environment) })
            .await?
        {
            Reply::Submitted(job) => Ok(job),
            _ => Err(Refusal::RequestReused(id).into()),
        }
    }

    fn admit(&self, graph: Arc<Graph>, job: Submission) -> Result<Arc<Spec>, String> {
        let Submission { name, resources, tasks, limit, urgency, requeue, cwd, output } = job;
        let request = match resources {
            Resources::Flags(flags) => flags.request(&graph)?,
            Resources::Request(request) => request,
        };
        let machine = {
            let mut empty = self.empty_machine.lock().unwrap_or_else(PoisonError::into_inner);
            empty.take_if(|machine| !Arc::ptr_eq(machine.graph(), &graph));
            empty.get_or_insert_with(|| Arc::new(Machine::new(graph))).clone()
        };
        let spec = Spec { name, request: Arc::new(request), limit, urgency, requeue, tasks, cwd, output };
        machine.admit(&spec).map(|()| Arc::new(spec))
    }

    pub(super) async fn control(&self, Control { id, user, action }: Control) -> Result<(), Fault> {
        let key = request_key(user, id, &action)?;
        let command = match action {
            Action::Cancel(jobs) => Command::Cancel { user, jobs },
            Action::Drain { nodes, reason } => {
                at_most("the reason", reason.len(), MAX_TEXT)?;
                Command::Drain { nodes, reason }
            }
            Action::Undrain(nodes) => Command::Undrain(nodes),
            Action::Attach(inventory) => Command::Attach(inventory),
            Action::Remove(names) => Command::Remove(names),
            Action::FreeQuarantined(job) => Command::FreeQuarantined { user, job },
        };
        self.replica.propose(Some(key), command).await.map(drop)
    }

    pub(super) async fn list_jobs(
        &self,
        ListJobs { finished_too, after }: ListJobs,
    ) -> Result<Vec<view::Job>, Fault> {
        let page = |ledger: &Ledger| {
            let finished = ledger.finished_jobs(after).take(if finished_too { PAGE_JOBS } else { 0 });
            let mut jobs: Vec<_> = ledger.active_jobs(after).take(PAGE_JOBS).chain(finished).collect();
            jobs.sort_unstable_by_key(|job| job.id);
            let (mut page, mut bytes) = (Vec::new(), 0);
            for job in jobs.into_iter().take(PAGE_JOBS) {
                let job = views::job(ledger, job)?;
                bytes +=
                    job.command.iter().chain(&job.nodes).chain([&job.cwd]).map(String::len).sum::<usize>();
                page.push(job);
                if bytes > PAGE_BYTES {
                    break;
                }
            }
            Ok(page)
        };
        let mut jobs = self.read(page).await?;
        self.explain_waits(&mut jobs).await;
        Ok(jobs)
    }

    pub(super) async fn show_job(&self, ShowJob { id, awaiting }: ShowJob) -> Result<view::JobDetail, Fault> {
        if let Some(state) = awaiting {
            let arrived =
                || self.replica.read(|ledger| ledger.job(id).map_or(true, |job| job.state >= state));
            self.bells.wait(Topic::Job(id), JOB_HOLD, arrived).await;
        }
        let mut detail = self.read(|ledger| views::job_detail(ledger, ledger.job(id)?)).await?;
        self.explain_waits(std::slice::from_mut(&mut detail.job)).await;
        Ok(detail)
    }

    /// Reasons stay out of the log, so they come from the queue manager. A listing is worth having without them.
    async fn explain_waits(&self, jobs: &mut [view::Job]) {
        let pending: Vec<_> = jobs.iter_mut().filter(|job| job.state == State::Pending).collect();
        if pending.is_empty() {
            return;
        }
        let reasons = self.actors.reasons(pending.iter().map(|job| job.id).collect()).await;
        for (job, wait) in pending.into_iter().zip(reasons.unwrap_or_default()) {
            job.reason = wait.map(|wait| wait.to_string());
        }
    }

    pub(super) async fn list_nodes(&self) -> Result<Vec<view::Node>, Fault> {
        let suspects = self.actors.suspects().await?;
        self.read(|ledger| views::nodes(ledger, &suspects)).await
    }
}
