//! Authentication: checks each request's API token, limits how many requests a user has open, and makes calls
//! to the leader on that user's behalf.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use berth_net::api::control::{Action, Control};
use berth_net::api::tokens::CheckApiToken;
use berth_net::api::{tokens, view};
use berth_net::{Call, Client, OnBehalf, RpcError, codec};
use berth_raft::Replica;
use berth_sched::job::Uid;
use berth_sched::ledger::{ApiToken, TokenHash};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use uuid::Uuid;

use super::listener::MAX_CONNECTIONS;
use super::problem::{Problem, Result};

pub(super) const IDEMPOTENCY_KEY: &str = "Idempotency-Key";
/// How many requests and streams one user may have open at this server. All admins count as one user.
const MAX_OPEN_PER_USER: usize = 128;
/// How many event streams may be open at this server. The limit leaves connections for other requests.
const MAX_STREAMS: usize = MAX_CONNECTIONS / 2;
/// This route and `/metrics` are most useful when there is no quorum, so they must not depend on a leader.
const STATUS: &str = "/v1/status";
pub(super) const METRICS: &str = "/metrics";
/// How long those two routes wait for a leader to check their token, before this server checks it alone.
const LEADER_TIMEOUT: Duration = Duration::from_secs(1);

/// What all requests to one server share: the means to check tokens, and the limits on open requests.
pub(super) struct Authenticator {
    client: Client,
    replica: Replica,
    /// Each user's permits for open requests. The key `None` is for all admins.
    permits_by_user: Mutex<BTreeMap<Option<Uid>, Arc<Semaphore>>>,
    /// The permits for open event streams.
    streams: Arc<Semaphore>,
}

/// The authenticated sender of a request. The request counts toward its user's limit until the last clone of
/// this is dropped.
#[derive(Clone)]
pub(super) struct Caller {
    authenticator: Arc<Authenticator>,
    hash: TokenHash,
    /// The user whose permissions apply to the calls, or `None` for an admin.
    acting_as: Option<Uid>,
    /// The token's user, who owns the jobs that it submits unless the request names another.
    pub(super) user: Uid,
    /// The id that the ledger recognizes a repeated write by. It comes from the `Idempotency-Key` header.
    pub(super) request: Uuid,
    _permit: Arc<OwnedSemaphorePermit>,
}

/// The middleware that checks a request's token, and gives the route a `Caller`.
pub(super) async fn authenticate(
    State(authenticator): State<Arc<Authenticator>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let hash = token_hash(request.headers())?;
    let token = match request.uri().path() {
        STATUS | METRICS => authenticator.check_without_quorum(hash).await?,
        _ => authenticator.check(hash).await?,
    };
    let user = token.user;
    let acting_as = if token.is_admin { None } else { Some(user) };
    let _permit = Arc::new(authenticator.enter(acting_as)?);
    let id = request_id(request.headers());
    let caller = Caller { authenticator, hash, acting_as, user, request: id, _permit };
    request.extensions_mut().insert(caller.clone());
    let method = request.method().clone();
    let uri = request.uri().clone();
    let response = next.run(request).await;
    tracing::debug!(request = %id, user = user.0, %method, path = uri.path(), status = response.status().as_u16(), "answered");
    Ok(response)
}

/// The hash of the bearer token in the `Authorization` header.
fn token_hash(headers: &HeaderMap) -> Result<TokenHash> {
    let given = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let (_, token) = given.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(|| {
        let advice = "send `Authorization: Bearer TOKEN`, with a token from `berth token create`";
        Problem::new(StatusCode::UNAUTHORIZED, advice)
    })?;
    tokens::hash(token.trim()).ok_or_else(wrong_token)
}

fn wrong_token() -> Problem {
    let why = "the token is wrong, has expired or was revoked; `berth token create` makes one";
    Problem::new(StatusCode::UNAUTHORIZED, why)
}

/// An id derived from the request's `Idempotency-Key`, or a random one if it has none.
fn request_id(headers: &HeaderMap) -> Uuid {
    let key = headers.get(IDEMPOTENCY_KEY).filter(|key| !key.is_empty());
    key.map_or_else(Uuid::new_v4, |key| Uuid::from_bytes(codec::digest(key.as_bytes())))
}

impl Authenticator {
    pub(super) fn new(client: Client, replica: Replica) -> Arc<Self> {
        let permits_by_user = Mutex::default();
        let streams = Arc::new(Semaphore::new(MAX_STREAMS));
        Arc::new(Self { client: client.passing_on_busy(), replica, permits_by_user, streams })
    }

    /// Asks the leader about a token, so that a revocation takes effect on every server at once.
    async fn check(&self, hash: TokenHash) -> Result<ApiToken> {
        self.client.call(&CheckApiToken(hash)).await.map_err(RpcError::unavailable)?.ok_or_else(wrong_token)
    }

    /// Asks the leader about a token, and if none answers in time, looks it up in this server's own ledger.
    async fn check_without_quorum(&self, hash: TokenHash) -> Result<ApiToken> {
        tokio::time::timeout(LEADER_TIMEOUT, self.check(hash)).await.unwrap_or_else(|_| {
            let token = self.replica.read(|ledger| ledger.tokens().find(&hash, berth_net::now()).cloned());
            token.ok_or_else(wrong_token)
        })
    }

    /// Takes one of a user's permits for an open request, or refuses if all are in use.
    fn enter(&self, caller: Option<Uid>) -> Result<OwnedSemaphorePermit, RpcError> {
        let mut all = berth_net::lock(&self.permits_by_user);
        let permits = all.entry(caller).or_insert_with(|| Semaphore::new(MAX_OPEN_PER_USER).into()).clone();
        let busy = |_| {
            RpcError::Busy(format!("you have {MAX_OPEN_PER_USER} requests and streams open at this server"))
        };
        permits.try_acquire_owned().map_err(busy)
    }
}

impl Caller {
    /// Makes a call to the leader with the caller's permissions.
    pub(super) async fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        Ok(self.authenticator.client.call(&OnBehalf::of(self.acting_as, call)).await?)
    }

    /// Carries out an action as the caller, and returns the status for a success without a body.
    pub(super) async fn control(&self, action: Action) -> Result<StatusCode> {
        self.call(Control { id: self.request, user: self.user, action }).await?;
        Ok(StatusCode::NO_CONTENT)
    }

    pub(super) async fn status(&self) -> Result<view::Status> {
        Ok(self.authenticator.client.status().await?)
    }

    /// Checks that the token is still valid, for a stream that outlasts the first check.
    pub(super) async fn check_again(&self) -> Result<()> {
        self.authenticator.check(self.hash).await.map(drop)
    }

    /// Takes a permit for an event stream, or refuses if all are in use. Keep it while the stream is open.
    pub(super) fn open_stream(&self) -> Result<OwnedSemaphorePermit, RpcError> {
        let busy = |_| RpcError::Busy(format!("this server has {MAX_STREAMS} streams open"));
        self.authenticator.streams.clone().try_acquire_owned().map_err(busy)
    }
}
