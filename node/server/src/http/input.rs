//! Reads bodies, and the words in requests.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::problem::{Problem, Result};

pub(super) const MAX_BODY: usize = 2 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// A JSON object, whatever the content type says, since `curl -d` calls it a form. No body is an empty one.
pub(super) struct Object<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<()> for Object<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let mut body = read(request).await?;
        if let Ok(mut value) = serde_json::from_slice(&body)
            && make_whole(&mut value)
        {
            body = value.to_string().into();
        }
        let parsed = Json::from_bytes(&body).map(|Json(value)| Self(value));
        parsed.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.body_text()))
    }
}

/// To JSON Schema, `2.0` is an integer. Tells whether there was one like that.
fn make_whole(value: &mut Value) -> bool {
    let Some(object) = value.as_object_mut() else { return false };
    let whole =
        |value: &Value| value.as_f64().filter(|own| value.is_f64() && own.fract() == 0.0 && own.abs() < 1e15);
    object.values_mut().filter_map(|value| whole(value).map(|own| *value = (own as i64).into())).count() > 0
}

async fn read(request: Request) -> Result<Bytes> {
    let late = |_| {
        let why = format!("the body did not arrive within {} seconds", BODY_TIMEOUT.as_secs());
        Problem::new(StatusCode::REQUEST_TIMEOUT, why)
    };
    let body = tokio::time::timeout(BODY_TIMEOUT, Bytes::from_request(request, &())).await.map_err(late)?;
    let bytes = body.map_err(|error| match error.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Problem::new(status, format!("a body may have {} MiB", MAX_BODY >> 20))
        }
        status => Problem::new(status, error.body_text()),
    })?;
    match bytes.trim_ascii_start() {
        [] => Ok(Bytes::from_static(b"{}")),
        [b'{', ..] => Ok(bytes),
        // serde would take an array for the fields in order.
        _ => Err(Problem::new(StatusCode::BAD_REQUEST, "the body must be a JSON object")),
    }
}

/// Says which key a mistake is in.
pub(super) fn of<T, E: Display>(key: &str, parsed: Result<T, E>) -> Result<T> {
    parsed.map_err(|why| Problem::invalid(format!("`{key}`: {why}")))
}

pub(super) fn optional<T, E: Display>(
    key: &str,
    text: Option<impl AsRef<str>>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    of(key, text.map(|text| parse(text.as_ref())).transpose())
}

pub(super) fn each<T, E: Display>(
    key: &str,
    texts: impl IntoIterator<Item: AsRef<str>>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>> {
    texts.into_iter().map(|text| of(key, parse(text.as_ref()))).collect()
}
