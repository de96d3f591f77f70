//! The routes under `/v1/events`: the cluster's event log, in pages or as a stream.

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
use super::input::parse_optional;
use super::paging::{Page, Paging};
use super::problem::Result;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(list_events)).routes(routes!(stream_events))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
struct StreamQuery {
    /// Start after the event with this id. A `Last-Event-ID` header overrides it. By default the stream
    /// starts now.
    after: Option<String>,
    /// End the stream after about this many seconds.
    timeout: Option<u32>,
}

/// The state of one open event stream.
struct EventStream {
    caller: Caller,
    /// Where the next page of events starts.
    start: Start,
    /// When to end the stream. `None` means never.
    until: Option<Instant>,
    _permit: OwnedSemaphorePermit,
}

/// The server-sent events that one page of the event log becomes.
type Messages = Vec<Result<sse::Event, axum::Error>>;

/// List the events that are kept, oldest first; any event's id serves as `after`
#[utoipa::path(get, path = "/v1/events", params(Paging), responses((status = 200, body = Page<Event>)))]
async fn list_events(
    Extension(caller): Extension<Caller>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<Event>>> {
    let start =
        parse_optional("after", paging.after.as_ref(), str::parse)?.map_or(Start::Oldest, Start::After);
    let EventPage { events, next, has_more } = caller.call(ListEvents { start, waits: false }).await?;
    paging.cut(events, has_more.then(|| next.to_string()), |event| event.id.clone()).map(Json)
}

/// Follow the events, as server-sent events
///
/// The `data` of each message is an `Event`. A message with only an `id` moves the position on. If the stream
/// cannot go on, its last message is named `problem`, and its `data` is a `Problem`.
#[utoipa::path(
    get,
    path = "/v1/events/stream",
    params(StreamQuery, ("Last-Event-ID" = Option<String>, Header, nullable = false, description = "The last id that any server sent.")),
    responses((status = 200, content_type = "text/event-stream", body = String))
)]
async fn stream_events(
    Extension(caller): Extension<Caller>,
    Query(StreamQuery { after, timeout }): Query<StreamQuery>,
    headers: HeaderMap,
) -> Result<Response> {
    let resumed = headers.get("Last-Event-ID").filter(|id| !id.is_empty());
    let resumed = parse_optional(
        "Last-Event-ID",
        resumed.map(|id| String::from_utf8_lossy(id.as_bytes())),
        str::parse,
    )?;
    let start = resumed.or(parse_optional("after", after, str::parse)?).map_or(Start::Now, Start::After);
    let until = timeout.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    let _permit = caller.open_stream()?;
    // The first page is fetched before the response starts, so that a position that is no longer kept gets a
    // 410.
    let first = caller.call(ListEvents { start, waits: false }).await?;
    let state = EventStream { caller, start: Start::After(first.next), until, _permit };
    let rest = stream::unfold(Some(state), EventStream::next_messages);
    Ok(Sse::new(stream::iter([messages(first)]).chain(rest).flat_map(stream::iter)).into_response())
}

impl EventStream {
    /// Waits for the next page. Returns its messages and the state to go on from, which is `None` after a
    /// problem. Returns `None` itself when the stream is over.
    async fn next_messages(stream: Option<Self>) -> Option<(Messages, Option<Self>)> {
        let stream = stream.filter(|stream| stream.until.is_none_or(|until| Instant::now() < until))?;
        let page = stream.caller.call(ListEvents { start: stream.start, waits: true }).await;
        // The token is checked after the wait, so that a stream shows no event from after the token's
        // revocation.
        let checked = if page.is_ok() { stream.caller.check_again().await } else { Ok(()) };
        Some(match checked.and(page) {
            Ok(page) => {
                let start = Start::After(page.next);
                (messages(page), Some(Self { start, ..stream }))
            }
            Err(problem) => (vec![sse::Event::default().event("problem").json_data(problem)], None),
        })
    }
}

/// The messages for one page. A page without events gives one message with only its position, which also
/// keeps the connection alive.
fn messages(EventPage { events, next, .. }: EventPage) -> Messages {
    if events.is_empty() {
        vec![Ok(sse::Event::default().id(next.to_string()))]
    } else {
        events.iter().map(|event| sse::Event::default().id(&event.id).json_data(event)).collect()
    }
}
