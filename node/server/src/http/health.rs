//! The health probes `/healthz` and `/readyz`, for load balancers and Kubernetes. They need no token.

use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use berth_raft::Replica;

use super::problem::Problem;

pub(super) fn routes(replica: Replica) -> Router {
    let ready = async move || match why_not_ready(&replica).await {
        None => Ok("ready\n"),
        Some(why) => Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)),
    };
    Router::new().route("/healthz", get("alive\n")).route("/readyz", get(ready))
}

/// Why this server should get no requests, or `None` if it is ready for them.
async fn why_not_ready(replica: &Replica) -> Option<&'static str> {
    if replica.trouble().is_some() {
        return Some("this server cannot write; see `berth status`");
    }
    if !replica.status().votes {
        return Some("this server has no vote yet");
    }
    if !replica.is_in_touch().await {
        return Some("this server is in touch with no leader");
    }
    None
}
