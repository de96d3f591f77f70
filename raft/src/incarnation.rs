//! After a restore: keeping the servers of the old incarnation out, and clearing up after its jobs.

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

const SWEEP_PERIOD: Duration = Duration::from_millis(500);

/// The one that this server's data belongs to. A later one has a greater number.
pub(crate) struct Incarnation {
    own: AtomicU64,
    pub(crate) superseded: Notify,
}

impl Incarnation {
    pub(crate) fn of(ledger: &Ledger) -> Self {
        Self { own: AtomicU64::new(ledger.incarnation().0), superseded: Notify::new() }
    }

    fn number(&self) -> u64 {
        self.own.load(Ordering::SeqCst)
    }

    pub(crate) fn stamp<C>(&self, call: C) -> Stamped<C> {
        Stamped(self.number(), call)
    }
}

/// One of Raft's calls, with its sender's incarnation. A server of a later one replies `None`.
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
    /// Terms and indexes mean nothing across a restore, so Raft hears only its own incarnation.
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
                incarnation.own.fetch_max(theirs, Ordering::SeqCst);
            }
            handler(call).await.map(Some)
        };
        call.answer(answer).await
    }

    pub(crate) async fn notice_restore(&self) -> String {
        self.shared.incarnation.superseded.notified().await;
        format!(
            "the cluster has been restored or recovered without server {}; empty its data directory, \
             and let it join under a new id with `berth server --join`",
            self.id
        )
    }

    /// Jobs that the ledger never heard of have left directories on the racks' storage, which only agents can see.
    pub(crate) async fn sweep_racks(&self) -> String {
        let sweep = async |(node, address): (String, String)| {
            let seen =
                self.peers.agent(&address).call(&Inspect { node: node.clone() }, QUORUM_TIMEOUT).await?;
            self.propose(None, Command::Sweep { node, found: seen.shares.unwrap_or_default() }).await
        };
        loop {
            self.wait_for(|status| status.leads && self.shared.incarnation.number() > 0).await;
            // What fails is tried again.
            join_all(blocking(|| self.read(Ledger::sweepers)).into_iter().map(sweep)).await;
            sleep(SWEEP_PERIOD).await;
        }
    }
}
