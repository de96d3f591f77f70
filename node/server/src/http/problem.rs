//! The errors of the HTTP API, as the "problem details" of RFC 9457, and the status that each kind of error
//! gets.

use axum::Json;
use axum::http::header::{ALLOW, CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berth_net::{RefusalKind, RpcError};
use serde::Serialize;
use utoipa::ToSchema;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";
/// The most bytes in a problem's `detail`. There is a limit because a refusal may quote a large request.
const MAX_DETAIL: usize = 4096;

pub(super) type Result<T, E = Problem> = std::result::Result<T, E>;

/// An error, in the form of RFC 9457.
#[derive(Debug, Serialize, ToSchema)]
pub(super) struct Problem {
    /// Always `about:blank`: the status says which kind of problem it is.
    #[serde(rename = "type")]
    kind: &'static str,
    /// The name of the HTTP status.
    title: &'static str,
    status: u16,
    /// What is wrong, and what to do.
    detail: String,
}

impl Problem {
    pub(super) fn new(status: StatusCode, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        let mut detail = detail.to_string();
        detail.truncate(detail.floor_char_boundary(MAX_DETAIL));
        Self { kind: "about:blank", title, status: status.as_u16(), detail }
    }

    /// A 422 problem, for a request that fits its schema but makes no sense.
    pub(super) fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }

    /// Replaces the status `from` with `to`, for a route on which `from` would mislead.
    pub(super) fn replace_status(self, from: StatusCode, to: StatusCode) -> Self {
        if self.status == from.as_u16() { Self::new(to, self.detail) } else { self }
    }

    /// Turns a 404 into a 422, for a route on which only the body can name something unknown. A 404 there
    /// would suggest that the path is wrong.
    pub(super) fn not_found_as_invalid(self) -> Self {
        self.replace_status(StatusCode::NOT_FOUND, StatusCode::UNPROCESSABLE_ENTITY)
    }
}

impl From<RpcError> for Problem {
    fn from(error: RpcError) -> Self {
        let status = match error {
            RpcError::Refused(_) | RpcError::NeedsUpgrade(_) => StatusCode::UNPROCESSABLE_ENTITY,
            RpcError::Declined(RefusalKind::Forbidden, _) => StatusCode::FORBIDDEN,
            RpcError::Declined(RefusalKind::Unknown, _) => StatusCode::NOT_FOUND,
            RpcError::Declined(RefusalKind::Conflict, _) => StatusCode::CONFLICT,
            RpcError::Declined(RefusalKind::Forgotten, _) => StatusCode::GONE,
            RpcError::Declined(RefusalKind::Full, _) | RpcError::Busy(_) => StatusCode::TOO_MANY_REQUESTS,
            RpcError::NotLeader | RpcError::Unavailable(_) | RpcError::NotAdmitted(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            // These errors concern only this server, so the client may do better at another.
            RpcError::Removed(_) | RpcError::Untrusted(_) | RpcError::NoAgent(_) => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self::new(status, error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let extra_headers: &[_] = match status {
            // A client without a valid token may not keep one of the server's connections.
            StatusCode::UNAUTHORIZED => &[(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")],
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => &[(RETRY_AFTER, "1")],
            _ => &[],
        };
        let mut response = (status, [(CONTENT_TYPE, MEDIA_TYPE)], Json(self)).into_response();
        let headers =
            extra_headers.iter().map(|(name, value)| (name.clone(), HeaderValue::from_static(value)));
        response.headers_mut().extend(headers);
        response
    }
}

/// The middleware that turns axum's own error responses, which are plain text or empty, into problems.
pub(super) async fn replace_plain_errors(response: Response) -> Response {
    let status = response.status();
    let kind = response.headers().get(CONTENT_TYPE);
    if status.is_success() || kind.is_some_and(|kind| kind == MEDIA_TYPE) {
        return response;
    }
    let allowed = response.headers().get(ALLOW).cloned();
    let text = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
    let detail = match status {
        StatusCode::NOT_FOUND => "there is no such route; /v1/openapi.json lists them".into(),
        StatusCode::METHOD_NOT_ALLOWED => "this route takes only the methods in the `Allow` header".into(),
        _ => String::from_utf8_lossy(&text),
    };
    let mut problem = Problem::new(status, detail).into_response();
    if let Some(methods) = allowed {
        problem.headers_mut().append(ALLOW, methods);
    }
    problem
}
