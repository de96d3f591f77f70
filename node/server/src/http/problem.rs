//! Errors, as the problem details of RFC 9457.

use axum::Json;
use axum::http::header::{ALLOW, CONNECTION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use berth_net::{RefusalKind, RpcError};
use serde::Serialize;
use utoipa::ToSchema;

pub(super) const MEDIA_TYPE: &str = "application/problem+json";
/// A refusal may quote its request.
const MAX_DETAIL: usize = 4096;

pub(super) type Result<T, E = Problem> = std::result::Result<T, E>;

#[derive(Debug, Serialize, ToSchema)]
pub(super) struct Problem {
    /// Always `about:blank`: the status says which kind of problem it is.
    #[serde(rename = "type")]
    kind: &'static str,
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

    /// It fits the schema, but makes no sense.
    pub(super) fn invalid(detail: impl ToString) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }

    /// For a route on which a status would mislead.
    pub(super) fn recast(self, from: StatusCode, to: StatusCode) -> Self {
        if self.status == from.as_u16() { Self::new(to, self.detail) } else { self }
    }

    /// For a route on which only the body can name something unknown.
    pub(super) fn of_body(self) -> Self {
        self.recast(StatusCode::NOT_FOUND, StatusCode::UNPROCESSABLE_ENTITY)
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
            // These are about this server, so another may do better.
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
        let more: &[_] = match status {
            // A stranger keeps no connection.
            StatusCode::UNAUTHORIZED => &[(WWW_AUTHENTICATE, "Bearer"), (CONNECTION, "close")],
            StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => &[(RETRY_AFTER, "1")],
            _ => &[],
        };
        let mut response = (status, [(CONTENT_TYPE, MEDIA_TYPE)], Json(self)).into_response();
        let headers = more.iter().map(|(name, value)| (name.clone(), HeaderValue::from_static(value)));
        response.headers_mut().extend(headers);
        response
    }
}

/// Makes problems of axum's own refusals, which are plain text or empty.
pub(super) async fn ensure(response: Response) -> Response {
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
    problem.headers_mut().extend(allowed.map(|methods| (ALLOW, methods)));
    problem
}
