//! How clap and serde read the values of job options that are not plain strings, numbers or switches.

use std::path::PathBuf;

use clap::builder::{PathBufValueParser, TypedValueParser};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use utoipa::openapi::schema::SchemaType;
use utoipa::openapi::{ObjectBuilder, Type};

/// A jobspec that has not been parsed yet.
///
/// Nothing in this crate opens `path`, and JSON cannot set it, so no HTTP request makes a server read a file.
#[derive(Clone, Debug)]
pub struct JobspecSource {
    /// The file that a command line named. `None` if the jobspec came in a request's body.
    pub path: Option<PathBuf>,
    /// The YAML or JSON. If there is a `path`, this is empty until the command has read the file into it.
    pub bytes: Vec<u8>,
}

impl<'de> Deserialize<'de> for JobspecSource {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            value => value.to_string(),
        };
        Ok(Self { path: None, bytes: text.into_bytes() })
    }
}

/// The clap parser of `--jobspec FILE`.
pub(super) fn jobspec_path() -> impl TypedValueParser<Value = JobspecSource> {
    PathBufValueParser::new().map(|path| JobspecSource { path: Some(path), bytes: Vec::new() })
}

pub(super) fn jobspec_schema() -> ObjectBuilder {
    let description = "A Flux jobspec, as an object or as YAML or JSON in a string. It takes the place of \
                       `shape`, and of the keys that ask for resources, such as `nodes` and `mem`";
    ObjectBuilder::new()
        .schema_type(SchemaType::from_iter([Type::Object, Type::String, Type::Null]))
        .description(Some(description))
}

/// A clap parser that keeps a value's text if `parse` accepts it. A bad value is then a usage error.
pub(super) fn checked_by<T: 'static>(
    parse: fn(&str) -> Result<T, String>,
) -> impl TypedValueParser<Value = String> {
    move |text: &str| parse(text).map(|_| text.to_owned())
}

/// Reads an option that a command line may repeat, but that JSON gives as one string or as null.
pub(super) fn optional_string_as_list<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<String>, D::Error> {
    Option::<String>::deserialize(deserializer).map(Vec::from_iter)
}

/// Checks the list of `--export` for a value with a comma in it, as in `HOSTS=a,b`, which would be cut short.
/// The item after `NAME=value` must therefore be another assignment, `ALL`, `NONE`, or a variable that is
/// set.
pub(super) fn check_export(list: &str) -> Result<(), String> {
    let is_name = |item: &str| {
        ["all", "none"].contains(&&*item.to_ascii_lowercase()) || std::env::var_os(item).is_some()
    };
    let items = Vec::from_iter(list.split(',').filter(|item| !item.is_empty()));
    for (before, item) in items.iter().zip(items.iter().skip(1)) {
        if let Some((name, _)) = before.split_once('=')
            && !item.contains('=')
            && !is_name(item)
        {
            return Err(format!(
                "`{item}` is no variable here, and a value cannot have a comma; set {name} in your shell, and name only it"
            ));
        }
    }
    Ok(())
}
