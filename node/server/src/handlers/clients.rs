//! What clients' calls share, and the reads of this server's standing, of jobs and of nodes.

use std::borrow::Cow;
use std::time::Duration;

use berth_net::api::jobs::{JobPage, ListJobs, ShowJob};
use berth_net::api::permissions::hide_arguments;
use berth_net::api::servers::{Probe, ProbeReply};
use berth_net::api::view;
use berth_net::codec::Format;
use berth_net::{RpcError, codec};
use berth_sched::job::{State, Uid};
use berth_sched::ledger::{Ledger, Listing, Refusal, RequestKey};
use berth_sched::queue::PendingReason;
use serde::Serialize;
use uuid::Uuid;

use super::{Server, views};

pub(super) const PAYLOAD: Format = Format::new("request");
pub(super) const MAX_TEXT: usize = 1024;
/// A page ends at this many items, or once they name about this many bytes.
pub(crate) const PAGE: usize = 1000;
const PAGE_BYTES: usize = 4 << 20;
const MAX_FILTERS: usize = 1000;
const JOB_HOLD: Duration = Duration::from_secs(2);

/// The ledger stores it. A request that an older release could have made keeps the digest that it had there.
pub(super) fn request_digest(payload: &impl Serialize) -> Result<[u8; 16], RpcError> {
    Ok(codec::digest(&PAYLOAD.encode_lowest(payload)?))
}

pub(super) fn request_key(user: Uid, id: Uuid, payload: &impl Serialize) -> Result<RequestKey, RpcError> {
    Ok(RequestKey { user, id, digest: request_digest(payload)? })
}

pub(super) fn at_most(what: &str, size: usize, limit: usize) -> Result<(), RpcError> {
    if size <= limit {
        Ok(())
    } else {
        Err(RpcError::Refused(format!("{what} has {size} bytes, and the limit is {limit}; shorten it")))
    }
}

impl Server {
    /// A linearizable read. It fails, with an error worth a retry, until a new cluster has its inventory, because
    /// only then is the cluster's first format version settled.
    pub(super) async fn read<T>(
        &self,
        view: impl FnOnce(&Ledger) -> Result<T, Refusal>,
    ) -> Result<T, RpcError> {
        self.replica.catch_up().await?;
        Ok(self.replica.read(|ledger| {
            ledger.graph()?;
            view(ledger)
        })?)
    }

    pub(super) async fn probe(&self, probe: Probe) -> Result<ProbeReply, RpcError> {
        if let Some(term) = probe.await_term_after {
            let _ = tokio::time::timeout(
                Probe::POLL_TIMEOUT,
                self.replica.wait_for(|own| own.leads && own.term > term),
            )
            .await;
        }
        let berth_raft::RaftStatus { term, leads, votes, .. } = self.replica.status();
        let tells_all = leads && probe.await_term_after.is_none();
        let shards = if tells_all { self.actors.shards() } else { Default::default() };
        let applied = self.replica.last_applied();
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(ProbeReply {
            term,
            leads,
            votes,
            applied,
            shards,
            servers: self.servers(),
            version,
            trouble: self.replica.trouble(),
            url: self.url.clone(),
            now: berth_net::now(),
            format_version: self.replica.version(),
            newest_format_version: self.replica.newest_version(),
            outdated_nodes: if tells_all { self.actors.outdated_nodes() } else { None },
        })
    }

    pub(super) async fn list_jobs(
        &self,
        caller: Option<Uid>,
        ListJobs(listing): ListJobs,
    ) -> Result<JobPage, RpcError> {
        let Listing { users, names, queues, states, .. } = &listing;
        if users.len() + names.len() + queues.len() + states.len() > MAX_FILTERS {
            return Err(RpcError::Refused(format!(
                "a listing may name {MAX_FILTERS} users, names, queues and states"
            )));
        }
        let page = |ledger: &Ledger| {
            let (records, next) = ledger.page(&listing, PAGE);
            let mut bytes = 0;
            let mut page = JobPage { jobs: Vec::new(), next };
            for record in records {
                let mut job = views::job(ledger, &record)?;
                hide_arguments(&mut job, caller);
                if listing.folded && matches!(record, Cow::Owned(_)) {
                    job.array = job.array_id.and_then(|id| views::array(ledger.job(id).ok()?));
                }
                bytes += job
                    .command
                    .iter()
                    .chain(&job.nodes)
                    .chain(&job.pods)
                    .chain([&job.cwd])
                    .chain(&job.comment)
                    .map(String::len)
                    .sum::<usize>();
                page.jobs.push(job);
                if bytes > PAGE_BYTES {
                    page.next = Some(record.id);
                    break;
                }
            }
            Ok(page)
        };
        let mut page = self.read(page).await?;
        self.explain_waits(&mut page.jobs).await;
        Ok(page)
    }

    pub(super) async fn show_job(
        &self,
        caller: Option<Uid>,
        ShowJob { id, awaiting }: ShowJob,
    ) -> Result<view::JobDetail, RpcError> {
        if let (Some(state), Ok(id)) = (awaiting, self.replica.read(|ledger| ledger.resolve(id))) {
            let arrived =
                || self.replica.read(|ledger| ledger.find(id).map_or(true, |job| job.shown_state() >= state));
            self.actors.await_job(id, JOB_HOLD, arrived).await;
        }
        let view = |ledger: &Ledger| {
            let mut detail = views::job_detail(ledger, &*ledger.find(ledger.resolve(id)?)?)?;
            hide_arguments(&mut detail.job, caller);
            Ok(detail)
        };
        // A job that has finished stays so, whoever leads by now.
        let mut detail = match awaiting.map(|_| self.replica.read(view)) {
            Some(Ok(detail)) if detail.job.state == State::Finished => return Ok(detail),
            _ => self.read(view).await?,
        };
        self.explain_waits(std::slice::from_mut(&mut detail.job)).await;
        Ok(detail)
    }

    /// A pass's reasons stay out of the log, so they come from the queue manager. A listing is worth having without them.
    pub(super) async fn explain_waits(&self, jobs: &mut [view::Job]) {
        let pending: Vec<_> =
            jobs.iter_mut().filter(|job| job.state == State::Pending && job.reason.is_none()).collect();
        if pending.is_empty() {
            return;
        }
        let reasons = self.actors.reasons(pending.iter().map(|job| job.id).collect()).await;
        for (job, wait) in pending.into_iter().zip(reasons.unwrap_or_default()) {
            job.promised_start = wait.as_ref().and_then(PendingReason::start).map(views::seconds);
            job.reason_code = wait.as_ref().map(PendingReason::code);
            job.reason = wait.map(|wait| wait.to_string());
        }
    }

    pub(super) async fn list_nodes(&self) -> Result<Vec<view::Node>, RpcError> {
        let suspects = self.actors.suspects().await?;
        self.read(|ledger| views::nodes(ledger, &suspects)).await
    }
}
