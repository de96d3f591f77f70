//! Parses what a request sends: its JSON body, and the text values in its body, query and path.

use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::problem::{Problem, Result};

/// The most bytes that a request's body may have.
pub(super) const MAX_BODY: usize = 2 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

/// Extracts a body that is a JSON object. The content type is ignored, because `curl -d` labels its data as a
/// form. An empty body counts as `{}`.
pub(super) struct Object<T>(pub(super) T);

impl<T: DeserializeOwned> FromRequest<()> for Object<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let mut body = read(request).await?;
        if let Ok(mut value) = serde_json::from_slice(&body)
            && whole_floats_to_integers(&mut value)
        {
            body = value.to_string().into();
        }
        let parsed = Json::from_bytes(&body).map(|Json(value)| Self(value));
        parsed.map_err(|error| Problem::new(StatusCode::BAD_REQUEST, error.body_text()))
    }
}

/// Turns an object's whole floats, such as `2.0`, into integers, and returns whether there were any. JSON
/// Schema counts them as integers, but serde would refuse them.
fn whole_floats_to_integers(value: &mut Value) -> bool {
    let Some(object) = value.as_object_mut() else { return false };
    let mut has_changed = false;
    for value in object.values_mut() {
        if value.is_f64()
            && let Some(number) = value.as_f64()
            && number.fract() == 0.0
            && number.abs() < 1e15
        {
            *value = (number as i64).into();
            has_changed = true;
        }
    }
    has_changed
}

/// Reads a body within the limits of time and size, and checks that it starts as an object does.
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
        // serde would accept an array, and read its items as the struct's fields in order.
        _ => Err(Problem::new(StatusCode::BAD_REQUEST, "the body must be a JSON object")),
    }
}

/// Turns a parser's error into a 422 problem that names the key of the bad value.
pub(super) fn with_key<T, E: Display>(key: &str, parsed: Result<T, E>) -> Result<T> {
    parsed.map_err(|why| Problem::invalid(format!("`{key}`: {why}")))
}

/// Parses a key's value if it was given. An error names the key.
pub(super) fn parse_optional<T, E: Display>(
    key: &str,
    text: Option<impl AsRef<str>>,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>> {
    with_key(key, text.map(|text| parse(text.as_ref())).transpose())
}

/// Parses each of a key's values. An error names the key.
pub(super) fn parse_each<T, E: Display>(
    key: &str,
    texts: impl IntoIterator<Item: AsRef<str>>,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Vec<T>> {
    texts.into_iter().map(|text| with_key(key, parse(text.as_ref()))).collect()
}
