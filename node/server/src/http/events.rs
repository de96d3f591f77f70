//! The routes under `/v1/events`.

use std::time::{Duration, Instant};

use axum::extract::Query;
use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response, Sse, sse};
use axum::{Extension, Json};
use berth_net::api::events::{EventPage, ListEvents, Start};
use berth_net::api::view::Event;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use utoipa::IntoParams;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::caller::Caller;
use super::input::optional;
use super::paging::{Page, Paging};
use super::problem::Result;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(stream_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct Streaming {
    /// Start after the event with this id, unless there is a `Last-Event-ID`. By default it starts now.
    after: Option<String>,
    /// End after about this many seconds.
    timeout: Option<u32>,
}

struct Follower {
    caller: Caller,
    start: Start,
    until: Option<Instant>,
    _place: OwnedSemaphorePermit,
}

type Messages = Vec<Result<sse::Event, axum::Error>>;

/// List the events that are kept, oldest first; any event's id serves as `after`
#[utoipa::path(get, path = "/v1/events", params(Paging), responses((status = 200, body = Page<Event>)))]
async fn list_events(
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Event>>> {
    let start = optional("after", paging.after.as_ref(), str::parse)?.map_or(Start::Oldest, Start::After);
    let EventPage { events, next, has_more } = caller.call(ListEvents { start, waits: false }).await?;
    paging.cut(events, has_more.then(|| next.to_string()), |event| event.id.clone()).map(Json)
}

/// Follow the events, as server-sent events
///
/// The `data` of each is an `Event`. A message with only an `id` moves the position on. If the stream
/// cannot go on, its last message is named `problem`, and its `data` is a `Problem`.
#[utoipa::path(
    get,
    path = "/v1/events/stream",
    params(Streaming, ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "The last id that any server sent.")),
    responses((status = 200, content_type = "text/event-stream", body = String))
)]
async fn stream_events(
    Extension(caller): Extension<Caller>,
    Query(Streaming { after, timeout }): Query<Streaming>,
    headers: HeaderMap,
) -> Result<Response> {
    let resumed = headers.get("Last-Event-ID").filter(|id| !id.is_empty());
    let resumed =
        optional("Last-Event-ID", resumed.map(|id| String::from_utf8_lossy(id.as_bytes())), str::parse)?;
    let start = resumed.or(optional("after", after, str::parse)?).map_or(Start::Now, Start::After);
    let until = timeout.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    let _place = caller.open_stream()?;
    // Before the head is sent, so that a position that is not kept gets its status.
    let first = caller.call(ListEvents { start, waits: false }).await?;
    let follower = Follower { caller, start: Start::After(first.next), until, _place };
    let rest = stream::unfold(Some(follower), Follower::step);
    Ok(Sse::new(stream::iter([messages(first)]).chain(rest).flat_map(stream::iter)).into_response())
}

impl Follower {
    async fn step(follower: Option<Self>) -> Option<(Messages, Option<Self>)> {
        let follower = follower.filter(|own| own.until.is_none_or(|until| Instant::now() < until))?;
        let page = follower.caller.call(ListEvents { start: follower.start, waits: true }).await;
        // Afterwards, so that a token sees nothing from after its revocation.
        let checked = if page.is_ok() { follower.caller.check_again().await } else { Ok(()) };
        Some(match checked.and(page) {
            Ok(page) => {
                let start = Start::After(page.next);
                (messages(page), Some(Self { start, ..follower }))
            }
            Err(problem) => (vec![sse::Event::default().event("problem").json_data(problem)], None),
        })
    }
}

/// A page without events still has a position, which also keeps the connection alive.
fn messages(EventPage { events, next, .. }: EventPage) -> Messages {
    if events.is_empty() {
        vec![Ok(sse::Event::default().id(next.to_string()))]
    } else {
        events.iter().map(|event| sse::Event::default().id(&event.id).json_data(event)).collect()
    }
}
