//! Whose token a request has, and the calls that are made for them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::extract::{Request, State};
use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use berth_net::api::control::{Action, Control};
use berth_net::api::tokens::CheckToken;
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
/// Requests and streams at once. Admins count as one user.
const MOST_PER_USER: usize = 128;
/// Leaves connections for other requests.
const MOST_STREAMS: usize = MAX_CONNECTIONS / 2;
/// The routes that are of most use without a quorum, and how long they wait for one.
const STATUS: &str = "/v1/status";
pub(super) const METRICS: &str = "/metrics";
const STATUS_PATIENCE: Duration = Duration::from_secs(1);

pub(super) struct Authenticator {
    client: Client,
    replica: Replica,
    allowances: Mutex<BTreeMap<Option<Uid>, Arc<Semaphore>>>,
    streams: Arc<Semaphore>,
}

/// Until its last copy is dropped, it counts against its user's allowance.
#[derive(Clone)]
pub(super) struct Caller {
    gate: Arc<Authenticator>,
    hash: TokenHash,
    /// `None` for an admin.
    caller: Option<Uid>,
    pub(super) user: Uid,
    /// Makes a write safe to repeat.
    pub(super) request: Uuid,
    _place: Arc<OwnedSemaphorePermit>,
}

pub(super) async fn admit(
    State(gate): State<Arc<Authenticator>>,
    mut request: Request,
    next: Next,
) -> Result<Response> {
    let hash = token_hash(request.headers())?;
    let token = match request.uri().path() {
        STATUS | METRICS => gate.check_even_alone(hash).await?,
        _ => gate.check(hash).await?,
    };
    let user = token.user;
    let acting_as = (!token.is_admin).then_some(token.user);
    let _place = Arc::new(gate.enter(acting_as)?);
    let id = request_id(request.headers());
    let caller = Caller { gate, hash, caller: acting_as, user, request: id, _place };
    request.extensions_mut().insert(caller.clone());
    let method = request.method().clone();
    let uri = request.uri().clone();
    let response = next.run(request).await;
    tracing::debug!(request = %id, user = user.0, %method, path = uri.path(), status = response.status().as_u16(), "answered");
    Ok(response)
}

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

fn request_id(headers: &HeaderMap) -> Uuid {
    let key = headers.get(IDEMPOTENCY_KEY).filter(|key| !key.is_empty());
    key.map_or_else(Uuid::new_v4, |key| Uuid::from_bytes(codec::digest(key.as_bytes())))
}

impl Authenticator {
    pub(super) fn new(client: Client, replica: Replica) -> Arc<Self> {
        let allowances = Mutex::default();
        let streams = Arc::new(Semaphore::new(MOST_STREAMS));
        Arc::new(Self { client: client.passing_on_busy(), replica, allowances, streams })
    }

    async fn check(&self, hash: TokenHash) -> Result<ApiToken> {
        self.client.call(&CheckToken(hash)).await.map_err(RpcError::unavailable)?.ok_or_else(wrong_token)
    }

    /// If no leader answers, it goes by this server's own ledger.
    async fn check_even_alone(&self, hash: TokenHash) -> Result<ApiToken> {
        tokio::time::timeout(STATUS_PATIENCE, self.check(hash)).await.unwrap_or_else(|_| {
            let own = self.replica.read(|ledger| ledger.tokens().find(&hash, berth_net::now()).cloned());
            own.ok_or_else(wrong_token)
        })
    }

    fn enter(&self, caller: Option<Uid>) -> Result<OwnedSemaphorePermit, RpcError> {
        let mut all = berth_net::lock(&self.allowances);
        let own = all.entry(caller).or_insert_with(|| Semaphore::new(MOST_PER_USER).into()).clone();
        let crowded =
            |_| RpcError::Busy(format!("you have {MOST_PER_USER} requests and streams open at this server"));
        own.try_acquire_owned().map_err(crowded)
    }
}

impl Caller {
    pub(super) async fn call<C: Call>(&self, call: C) -> Result<C::Reply> {
        Ok(self.gate.client.call(&OnBehalf::of(self.caller, call)).await?)
    }

    pub(super) async fn control(&self, action: Action) -> Result<StatusCode> {
        self.call(Control { id: self.request, user: self.user, action }).await?;
        Ok(StatusCode::NO_CONTENT)
    }

    pub(super) async fn status(&self) -> Result<view::Status> {
        Ok(self.gate.client.status().await?)
    }

    pub(super) async fn check_again(&self) -> Result<()> {
        self.gate.check(self.hash).await.map(drop)
    }

    /// Keep the permit while the stream is open.
    pub(super) fn open_stream(&self) -> Result<OwnedSemaphorePermit, RpcError> {
        let crowded = |_| RpcError::Busy(format!("this server has {MOST_STREAMS} streams open"));
        self.gate.streams.clone().try_acquire_owned().map_err(crowded)
    }
}
