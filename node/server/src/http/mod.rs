//! The HTTP API. A route makes the calls that the command line makes, on behalf of its token's holder.

mod allocations;
mod caller;
mod dashboard;
mod events;
mod input;
mod job_request;
mod jobs;
mod listener;
mod machine;
mod monitoring;
mod openapi;
mod paging;
mod problem;

use std::path::PathBuf;

use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use berth_net::Client;
use berth_raft::Replica;
use utoipa_axum::router::OpenApiRouter;

use self::caller::Authenticator;
pub use self::listener::Listener;
pub use self::openapi::document;

fn routes() -> OpenApiRouter {
    [jobs::routes(), allocations::routes(), machine::routes(), events::routes()]
        .into_iter()
        .fold(openapi::routes(), OpenApiRouter::merge)
}

/// The gate covers unknown paths and methods too. What is outside it tells nothing of jobs or nodes.
pub(crate) fn router(client: Client, replica: Replica, credentials: PathBuf) -> Router {
    let guarded = Router::from(routes())
        .merge(monitoring::metrics(replica.clone(), credentials))
        .layer(DefaultBodyLimit::max(input::MAX_BODY))
        .layer(middleware::from_fn_with_state(Authenticator::new(client, replica.clone()), caller::admit));
    dashboard::files()
        .merge(monitoring::probes(replica))
        .fallback_service(guarded)
        .layer(middleware::map_response(problem::ensure))
        .layer(middleware::from_fn(dashboard::allow_other_servers_pages))
}
