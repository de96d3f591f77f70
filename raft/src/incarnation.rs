//! What follows a restore or a recovery, each of which starts a new incarnation of the cluster. The servers
//! of the old incarnation are kept out, and the SSD directories that its jobs have left are found.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use berth_net::api::agents::Inspect;
use berth_net::{Call, EncodedReply, Incoming, Role, RpcError};
use berth_sched::ledger::{Command, Ledger};
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Replica;
use crate::replica::QUORUM_TIMEOUT;
use crate::state_machine::blocking;

/// The pause between tries to sweep the racks' storage.
const SWEEP_PERIOD: Duration = Duration::from_millis(500);

/// The incarnation of the cluster that this server's data belongs to.
pub(crate) struct Incarnation {
    /// It is 0 in a cluster that has never been restored, and greater for each later incarnation.
    number: AtomicU64,
    /// Notified when this server meets a later incarnation, and so must stop.
    pub(crate) superseded: Notify,
}

impl Incarnation {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        Self { number: AtomicU64::new(ledger.incarnation().0), superseded: Notify::new() }
    }

    fn number(&self) -> u64 {
        self.number.load(Ordering::SeqCst)
    }

    /// Adds this incarnation's number to one of Raft's calls.
    pub(crate) fn stamp<C>(&self, call: C) -> Stamped<C> {
        Stamped(self.number(), call)
    }
}

/// One of Raft's calls, with the number of its sender's incarnation. A server of a later incarnation replies
/// `None`.
#[derive(Serialize, Deserialize)]
pub(crate) struct Stamped<C>(u64, C);

impl<C: Call> Call for Stamped<C> {
    const METHOD: &'static str = C::METHOD;
    type Reply = Option<C::Reply>;

    fn permits(&self, caller: &Role) -> bool {
        self.1.permits(caller)
    }
}

impl Replica {
    /// Answers a [`Stamped`] call, but runs the handler only for a caller of the same incarnation, because
    /// terms and indexes mean nothing across a restore. A server with an empty log adopts a later
    /// incarnation; any other stops when it meets one.
    pub(crate) async fn answer_peer<C: Call, F>(
        &self,
        call: Incoming,
        handler: impl FnOnce(C) -> F,
    ) -> EncodedReply
    where
        F: Future<Output = Result<C::Reply, RpcError>>,
    {
        let incarnation = &self.shared.incarnation;
        let answer = |Stamped(theirs, call)| async move {
            if theirs < incarnation.number() {
                return Ok(None);
            }
            if theirs > incarnation.number() {
                if self.metrics(|metrics| metrics.last_log_index.is_some()) {
                    incarnation.superseded.notify_one();
                    return Err(RpcError::unavailable("its data is from before a restore"));
                }
                incarnation.number.fetch_max(theirs, Ordering::SeqCst);
            }
            handler(call).await.map(Some)
        };
        call.answer(answer).await
    }

    /// Waits until this server meets a later incarnation, and returns the reason to stop.
    pub(crate) async fn notice_restore(&self) -> String {
        self.shared.incarnation.superseded.notified().await;
        format!(
            "the cluster has been restored or recovered without server {}; empty its data directory, \
             and let it join under a new id with `berth server --join`",
            self.id
        )
    }

    /// Runs for ever. While this server leads a restored cluster, it asks one agent in each unswept rack
    /// which SSD directories exist, and commits the answer. Jobs that the restored ledger does not know may
    /// have left directories there, which only agents can see.
    pub(crate) async fn sweep_racks(&self) -> String {
        let sweep = async |(node, address): (String, String)| {
            let seen =
                self.peers.agent(&address).call(&Inspect { node: node.clone() }, QUORUM_TIMEOUT).await?;
            self.propose(None, Command::Sweep { node, found: seen.ssd_shares.unwrap_or_default() }).await
        };
        loop {
            self.wait_for(|status| status.leads && self.shared.incarnation.number() > 0).await;
            // Errors are ignored, because a rack that is still unswept is tried again in the next round.
            join_all(blocking(|| self.read(Ledger::sweepers)).into_iter().map(sweep)).await;
            sleep(SWEEP_PERIOD).await;
        }
    }
}
