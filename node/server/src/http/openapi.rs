//! The OpenAPI document: what each route declares, and what they all have in common.

use std::sync::LazyLock;

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use super::caller::IDEMPOTENCY_KEY;
use super::problem::{MEDIA_TYPE, Problem};

#[derive(OpenApi)]
#[openapi(
    info(title = "berth", description = "A highly available batch scheduler for HPC and AI clusters"),
    components(schemas(Problem, berth_net::api::view::Event))
)]
/// The parts of the document that belong to no route.
struct Base;

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::with_openapi(Base::openapi()).routes(routes!(show_openapi))
}

/// Show this document
#[utoipa::path(get, path = "/v1/openapi.json", responses((status = 200, body = Object)))]
async fn show_openapi() -> Json<&'static Value> {
    Json(document())
}

/// The whole OpenAPI document. It is built on first use.
pub fn document() -> &'static Value {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
        let mut document = json!(super::routes().into_openapi());
        document["info"]["license"] = json!({ "name": env!("CARGO_PKG_LICENSE") });
        document["security"] = json!([{ "token": [] }]);
        document["components"]["securitySchemes"]["token"] =
            json!({ "type": "http", "scheme": "bearer", "description": "From `berth token create`." });
        let schemas = document["components"]["schemas"].clone();
        for (path, item) in entries(&mut document["paths"]) {
            for (method, operation) in entries(item) {
                complete(path, method, operation, &schemas);
            }
        }
        widen_u32(&mut document);
        document
    });
    &DOCUMENT
}

/// The keys and values of a JSON object, or nothing for any other value.
fn entries(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}

/// Adds to an operation what the routes have in common: descriptions of responses, the problems that it can
/// answer with, whether its body is required, the `Idempotency-Key` header, and a tag.
fn complete(path: &str, method: &str, operation: &mut Value, schemas: &Value) {
    let writes = method != "get";
    let has_body = operation.get("requestBody").is_some();
    for (status, response) in entries(&mut operation["responses"]) {
        if response["description"].as_str().is_none_or(str::is_empty) {
            response["description"] =
                json!(status.parse::<StatusCode>().ok().and_then(|status| status.canonical_reason()));
        }
    }
    let problems = [
        ("400", true, "The query or the body does not fit its schema."),
        ("401", true, "The token is missing, wrong, expired or revoked."),
        ("403", writes, "The token's holder may not do this."),
        ("404", path.contains('{'), "The path names something that does not exist."),
        ("408", has_body, "The body came too slowly."),
        ("409", writes, "It is too late for this, or its key was used for another request."),
        ("410", path.starts_with("/v1/events"), "The events after that position are not kept."),
        ("413", has_body, "The body is too large."),
        ("422", true, "The request makes no sense, or can never be met."),
        ("429", true, "Nothing has happened. Try again after `Retry-After` seconds."),
        ("503", true, "No leader could be reached. A write may or may not have happened."),
    ];
    for (status, _, description) in problems.into_iter().filter(|(_, applies, _)| *applies) {
        let content = json!({ MEDIA_TYPE: { "schema": { "$ref": "#/components/schemas/Problem" } } });
        operation["responses"][status] = json!({ "description": description, "content": content });
    }
    if has_body {
        let body = &mut operation["requestBody"];
        let schema = body["content"]["application/json"]["schema"]["$ref"].as_str().unwrap_or_default();
        body["required"] =
            json!(schema.rsplit('/').next().is_some_and(|name| schemas[name]["required"].is_array()));
    }
    // Two writes take no idempotency key: a dry run changes nothing, and an allocation has its own key.
    if writes && !matches!((method, path), ("post", "/v1/dry-run") | ("put", "/v1/allocations/{key}")) {
        let description =
            "Any text. For a day, a retry with the same key gets the first answer, on any server.";
        let key = json!({ "name": IDEMPOTENCY_KEY, "in": "header", "description": description, "schema": { "type": "string" } });
        let mut parameters = operation["parameters"].as_array().cloned().unwrap_or_default();
        parameters.push(key);
        operation["parameters"] = parameters.into();
    }
    operation["tags"] = json!([path.split(['/', '.']).nth(2)]);
}

/// Gives every `u32` in the document the format `int64`, with its true maximum. utoipa calls a `u32` an
/// `int32`, which has no room for the upper half of the uids.
fn widen_u32(value: &mut Value) {
    if value["format"] == "int32" && value["minimum"].is_number() && value["maximum"].is_null() {
        value["format"] = "int64".into();
        value["maximum"] = u32::MAX.into();
    }
    match value {
        Value::Array(items) => {
            for item in items {
                widen_u32(item);
            }
        }
        object => {
            for (_, member) in entries(object) {
                widen_u32(member);
            }
        }
    }
}
