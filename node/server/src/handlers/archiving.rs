//! Moves accounting records from the ledger into this server's archive.
//!
//! Every server stores the records that wait in its ledger. Once a majority has them, the leader drops them from
//! the ledger. A server that is new, or that was away meanwhile, fetches them from another server.

use std::sync::Arc;
use std::time::Duration;

use berth_net::api::accounting::{FetchRecords, RecordPage};
use berth_net::api::view::{AdminAction, Number, Use};
use berth_net::{RpcError, ServerId};
use berth_raft::blocking;
use berth_sched::ledger::{AccountingRecord, Command, Ledger, Refusal};
use berth_sched::policy::Unit;
use futures_util::future::join_all;
use tokio::sync::MutexGuard;
use tokio::time::{Instant, sleep};

use super::{Server, views};
use crate::archive::{Archive, Attempt, Record};

const PERIOD: Duration = Duration::from_millis(500);
const EXPIRY_PERIOD: Duration = Duration::from_secs(60);
const PEER_TIMEOUT: Duration = Duration::from_secs(5);
/// The most records that are stored with one sync.
const MAX_STORED: usize = 5000;

/// The error for a caller when the database fails.
pub(super) fn archive_failed(error: anyhow::Error) -> RpcError {
    RpcError::Refused(format!("the server's accounting records fail: {error:#}"))
}

impl Server {
    /// Keeps this server's archive up to date. It never returns.
    pub async fn archive_records(self: Arc<Self>) {
        let mut next_expiry = Instant::now();
        let mut has_failed = false;
        // The latest record as of the last round. Every server that is up has had a round of its own since then, so
        // none has to fetch the records up to this one.
        let mut last_before = 0;
        loop {
            sleep(PERIOD).await;
            let last = self.replica.read(|ledger| ledger.unarchived().last());
            let result = self.update_archive().await;
            if let Err(error) = &result
                && !has_failed
            {
                tracing::warn!(%error, "cannot archive accounting records; they wait in the ledger");
            }
            has_failed = result.is_err();
            if self.replica.status().leads {
                let _ = self.drop_archived_records(last_before).await;
            }
            last_before = last;
            if !self.records.keep_for.is_zero() && Instant::now() >= next_expiry {
                let mut archive = self.archive.lock().await;
                let has_more = blocking(|| archive.expire(berth_net::now().before(self.records.keep_for)));
                if !has_more.unwrap_or(false) {
                    next_expiry = Instant::now() + EXPIRY_PERIOD;
                }
            }
        }
    }

    async fn update_archive(&self) -> Result<(), RpcError> {
        loop {
            let mut archive = self.archive.lock().await;
            let through = archive.through().map_err(archive_failed)?;
            let archived = self.replica.read(|ledger| ledger.unarchived().archived());
            if through >= archived {
                let last = self.replica.read(|ledger| ledger.unarchived().last());
                return self.store_waiting(&mut archive, last);
            }
            drop(archive);
            let page = self.fetch_missing(through, archived).await?;
            let mut archive = self.archive.lock().await;
            blocking(|| archive.store_page(&page)).map_err(archive_failed)?;
        }
    }

    /// Stores the ledger's waiting records up to the number `last`. It fails if earlier ones must be fetched first.
    fn store_waiting(&self, archive: &mut Archive, last: u64) -> Result<(), RpcError> {
        let mut through = archive.through().map_err(archive_failed)?;
        while through < last {
            let waiting = self.replica.read(|ledger| {
                let waiting =
                    ledger.unarchived().after(through).take(MAX_STORED.min((last - through) as usize));
                Vec::from_iter(waiting.map(|(number, record)| (number, record.clone())))
            });
            let is_fetching = || RpcError::unavailable("the server is still fetching accounting records");
            (through, _) = *waiting.last().ok_or_else(is_fetching)?;
            let records = waiting
                .iter()
                .map(|(number, record)| Ok((*number, self.replica.read(|ledger| convert(ledger, record))?)));
            blocking(|| archive.store(records, through)).map_err(archive_failed)?;
        }
        Ok(())
    }

    /// Asks each other server for the records after this number. A server that does not answer gives `None`.
    async fn ask_peers(&self, after: u64) -> Vec<(ServerId, Option<RecordPage>)> {
        let live = self.replica.live_members();
        let leads = self.replica.status().leads;
        let ask = async |id: ServerId| {
            let peer = self.replica.peer(id).ok().filter(|_| !leads || live.contains(&id))?;
            peer.call(&FetchRecords(after), PEER_TIMEOUT).await.ok()
        };
        let peers = self.replica.members().into_iter().filter(|&id| id != self.replica.id());
        join_all(peers.map(async |id| (id, ask(id).await))).await
    }

    /// Fetches the next records after `through`, which have left the ledger. If every server answers and none has
    /// them, they are lost, and the page skips to `archived`.
    async fn fetch_missing(&self, through: u64, archived: u64) -> Result<RecordPage, RpcError> {
        let members = self.replica.members();
        let mut have_all_answered = members.contains(&self.replica.id());
        for id in members.into_iter().filter(|&id| id != self.replica.id()) {
            match self.replica.peer(id)?.call(&FetchRecords(through), PEER_TIMEOUT).await {
                Ok(page) if page.through > through => return Ok(page),
                Ok(_) => {}
                Err(_) => have_all_answered = false,
            }
        }
        if !have_all_answered {
            return Err(RpcError::unavailable("no server that has the missing records answers"));
        }
        tracing::error!(
            first = through + 1,
            last = archived,
            "no server has these accounting records any more"
        );
        Ok(RecordPage { records: Vec::new(), through: archived })
    }

    /// Drops from the ledger the records up to the number `last` that a majority of the servers has archived.
    async fn drop_archived_records(&self, last: u64) -> Result<(), RpcError> {
        let archived = self.replica.read(|ledger| ledger.unarchived().archived());
        if archived >= last {
            return Ok(());
        }
        let of_peers =
            self.ask_peers(u64::MAX).await.into_iter().map(|(_, page)| page.map_or(0, |page| page.through));
        let mut progress = Vec::from_iter(of_peers);
        progress.push(self.archive.lock().await.through().unwrap_or(0));
        progress.sort_unstable();
        let of_majority = progress[(progress.len() - 1) / 2].min(last);
        if of_majority > archived {
            self.replica.propose(None, Command::Archived(of_majority)).await?;
        }
        Ok(())
    }

    /// Refuses to remove a server that answers, while no other server has the records that it has.
    pub(super) async fn check_records_outlive(&self, server: ServerId) -> Result<(), RpcError> {
        let archived = self.replica.read(|ledger| ledger.unarchived().archived());
        if archived == 0 {
            return Ok(());
        }
        let of_peers = self.ask_peers(u64::MAX).await.into_iter();
        let mut progress = Vec::from_iter(of_peers.filter_map(|(id, page)| Some((id, page?.through))));
        progress.push((self.replica.id(), self.archive.lock().await.through().unwrap_or(0)));
        progress.retain(|&(_, through)| through >= archived);
        match progress[..] {
            [(only, _)] if only == server && self.replica.members().len() > 1 => {
                Err(RpcError::unavailable(format!(
                    "only server {server} has all accounting records; the others are still fetching them"
                )))
            }
            _ => Ok(()),
        }
    }

    /// Answers with the records in this server's own archive. For an admin, those include all that the cluster
    /// has acknowledged.
    pub(super) async fn fetch_records(
        &self,
        is_for_admin: bool,
        FetchRecords(after): FetchRecords,
    ) -> Result<RecordPage, RpcError> {
        let archive =
            if is_for_admin { self.complete_archive(|_| Ok(())).await?.0 } else { self.archive.lock().await };
        blocking(|| archive.page(after)).map_err(archive_failed)
    }

    /// Reads the ledger linearizably, and returns the archive with exactly the records that there were then.
    pub(super) async fn complete_archive<T>(
        &self,
        view: impl FnOnce(&Ledger) -> Result<T, Refusal>,
    ) -> Result<(MutexGuard<'_, Archive>, T), RpcError> {
        self.read(|_| Ok(())).await?;
        let mut archive = self.archive.lock().await;
        let (last, viewed) = self.replica.read(|ledger| (ledger.unarchived().last(), view(ledger)));
        self.store_waiting(&mut archive, last)?;
        Ok((archive, viewed?))
    }
}

fn convert(ledger: &Ledger, record: &AccountingRecord) -> Result<Record, Refusal> {
    Ok(match record {
        AccountingRecord::Attempt { job, is_last, .. } => {
            let mut view = views::job(ledger, job)?;
            view.steps = views::steps(job);
            // These describe the job as it is now, which may be its next attempt.
            view.resources.clear();
            Record::Attempt(Box::new(Attempt { job: view, events: views::events(job), is_last: *is_last }))
        }
        AccountingRecord::AdminAction { at, by, action } => Record::AdminAction(AdminAction {
            time: Number::seconds(*at),
            by: by.clone(),
            action: action.clone(),
        }),
        AccountingRecord::EarlierUse { before, queue, user, runs, used } => {
            let graph = ledger.graph()?;
            let hours = |name| {
                let kind = used.keys().find(|&&kind| graph.type_name(kind) == name);
                Number(kind.map_or(0.0, |&kind| Unit::Resource(kind).hours(graph, used[&kind])))
            };
            let [core_hours, gpu_hours, node_hours, memory_hours] =
                ["core", "gpu", "node", "memory"].map(hours);
            let total = Use {
                user: Some(user.0),
                queue: Some(queue.clone()),
                runs: *runs,
                core_hours,
                gpu_hours,
                node_hours,
                memory_hours,
                ..Use::default()
            };
            Record::EarlierUse { before: Number::seconds(*before), total }
        }
    })
}
