//! What the handlers share: linearizable reads, request ids, the throttle and size limits.

use berth_net::codec::Format;
use berth_net::{RpcError, codec};
use berth_sched::job::Uid;
use berth_sched::ledger::{Ledger, Refusal, Reply, RequestKey};
use serde::Serialize;
use tokio::sync::SemaphorePermit;
use tokio::time::Instant;
use uuid::Uuid;

use super::Server;

/// The encoding in which a request's payload is measured and hashed.
pub(super) const PAYLOAD: Format = Format::new("request");
/// The longest job name, or reason for a drain or a reservation, in bytes.
pub(super) const MAX_TEXT: usize = 1024;
/// The most items in one page of a listing.
pub(crate) const PAGE: usize = 1000;

/// Hashes a request's payload, so that the ledger can tell a retry from another request with the same id.
///
/// The payload is encoded in the lowest format version that can hold it. A request that an older release
/// could have made therefore has the same digest here, and its retry is recognized after an upgrade.
pub(super) fn request_digest(payload: &impl Serialize) -> Result<[u8; 16], RpcError> {
    Ok(codec::digest(&PAYLOAD.encode_lowest(payload)?))
}

/// The key under which the ledger remembers its answer to a request.
pub(super) fn request_key(user: Uid, id: Uuid, payload: &impl Serialize) -> Result<RequestKey, RpcError> {
    Ok(RequestKey { user, id, digest: request_digest(payload)? })
}

/// Refuses something that has more than `limit` bytes. `what` names it in the message.
pub(super) fn check_size(what: &str, size: usize, limit: usize) -> Result<(), RpcError> {
    if size <= limit {
        Ok(())
    } else {
        Err(RpcError::Refused(format!("{what} has {size} bytes, and the limit is {limit}; shorten it")))
    }
}

/// An error that the client shows and does not retry.
pub(super) fn refused(why: impl ToString) -> RpcError {
    RpcError::Refused(why.to_string())
}

impl Server {
    /// Reads the ledger linearizably: only on the leader, and only once it has applied every acknowledged
    /// write.
    ///
    /// Until a new cluster has its inventory, this fails with an error that clients retry, because only then
    /// is the cluster's first format version settled.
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

    /// Counts a request against its caller's rate, and against the limit on requests under way. Keep the
    /// permit until the request is answered. `caller` is `None` for an admin, who has no rate.
    pub(super) fn enter_throttle(&self, caller: Option<Uid>) -> Result<SemaphorePermit<'_>, RpcError> {
        self.throttle.enter(caller, Instant::now().into_std())
    }

    /// Replaces a refusal with the ledger's first answer, if the same request has been carried out before.
    ///
    /// A handler's checks may refuse a retry although its first try succeeded: the job may have been
    /// forgotten since, or its reservation may have ended. Such checks refuse only after [`Self::read`] or
    /// another catch-up, so by then this server's ledger remembers the first try.
    pub(super) fn prefer_first_answer(
        &self,
        key: RequestKey,
        outcome: Result<Reply, RpcError>,
    ) -> Result<Reply, RpcError> {
        if outcome.as_ref().is_err_and(RpcError::is_final)
            && let Some(Ok(first)) = self.replica.read(|ledger| ledger.recall(key))
        {
            return Ok(first);
        }
        outcome
    }
}
