//! The HTTP API. A route makes the calls that the command line makes, on behalf of its token's holder.

mod allocations;
mod caller;
mod events;
mod input;
mod job_request;
mod jobs;
mod listener;
mod machine;
mod openapi;
mod paging;
mod problem;

use axum::extract::DefaultBodyLimit;
use axum::{Router, middleware};
use berth_net::Client;
use berth_raft::Replica;
use utoipa_axum::router::OpenApiRouter;

use self::caller::Gate;
pub(crate) use self::listener::Listener;
pub(crate) use self::openapi::document;

fn routes() -> OpenApiRouter {
    [jobs::routes(), allocations::routes(), machine::routes(), events::routes()]
        .into_iter()
        .fold(openapi::routes(), OpenApiRouter::merge)
}

/// The layers cover unknown paths and methods too, so nothing answers without a token.
pub(crate) fn router(client: Client, replica: Replica) -> Router {
    Router::from(routes())
        .layer(DefaultBodyLimit::max(input::MAX_BODY))
        .layer(middleware::from_fn_with_state(Gate::new(client, replica), caller::admit))
        .layer(middleware::map_response(problem::ensure))
}
