//! Overrides of single config keys, from `--set KEY=VALUE` or from environment variables.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use toml::{Table, Value};

use super::Config;

/// The start of the name of every environment variable that overrides a config key.
const PREFIX: &str = "BERTH__";
/// The keys whose values are paths of executable files.
const HOOKS: [&str; 4] = ["hooks.prolog", "hooks.epilog", "hooks.ssd_setup", "hooks.ssd_teardown"];
/// The other keys whose values are paths.
const PATHS: [&str; 10] = [
    "credentials",
    "authority",
    "socket",
    "known_servers",
    "data_dir",
    "pid_file",
    "resources",
    "ssd_dir",
    "http.certificate",
    "http.key",
];

/// One config key and a value for it. Parsing one from `KEY=VALUE` checks that a config would accept it.
#[derive(Clone, Debug)]
pub struct Setting {
    /// The key with its section, such as `nodes.grace`.
    key: String,
    value: Value,
}

/// The smallest config to which any one valid setting can be added.
const MINIMAL_CONFIG: &str =
    "credentials = ''\nservers = [{ id = 1, address = 'a:1' }]\nhooks.ssd_teardown = ''";

impl std::str::FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, text) = text.split_once('=').ok_or("write it as KEY=VALUE, as in queue.policy=fcfs")?;
        let key = key.trim();
        let value = if HOOKS.contains(&key) || PATHS.contains(&key) {
            // A relative path here starts from the working directory, not from the config's directory.
            let path = std::path::absolute(text).map_err(|error| error.to_string())?;
            let is_runnable =
                path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
            if HOOKS.contains(&key) && !is_runnable {
                return Err(format!("{} is not an executable file", path.display()));
            }
            path.to_str().ok_or("the path is not UTF-8")?.into()
        } else if key == "nodes.gpu_devices" {
            Vec::from_iter(text.split(',')).into()
        } else if let Ok(flag) = text.to_lowercase().parse() {
            Value::Boolean(flag)
        } else {
            text.into()
        };
        let setting = Self { key: key.to_owned(), value };
        let mut trial = MINIMAL_CONFIG.parse().unwrap_or_default();
        setting.apply(&mut trial);
        Config::parse(&trial.to_string(), Path::new("")).map_err(|error| error.message)?;
        Ok(setting)
    }
}

/// Writes `KEY=VALUE`, which parses back to the same setting.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, plain(&self.value))
    }
}

/// A value as `--set` takes it: without quotes, and with commas between the items of a list.
fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        other => other.to_string(),
    }
}

impl Setting {
    /// The names and values of the environment variables that override config keys, such as
    /// `BERTH__NODES__GRACE`.
    pub fn variables() -> impl Iterator<Item = (String, String)> {
        let all =
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        all.map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
    }

    /// Parses every such variable of this process. An error names the variable that is wrong.
    pub fn of_environment() -> Result<Vec<Self>, String> {
        let read = |(name, value): (String, String)| {
            let key = name[PREFIX.len()..].to_lowercase().replace("__", ".");
            format!("{key}={value}").parse().map_err(|why| format!("{name}: {why}"))
        };
        Self::variables().map(read).collect()
    }

    /// The key with its section.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// Whether the key is in a section, like `nodes.grace`. Such a key makes sense for many daemons at once,
    /// unlike a top-level key such as `data_dir`.
    pub fn is_shared(&self) -> bool {
        self.key.contains('.')
    }

    /// The key and its value if the ledger stores this setting, as it does those of `[queue]` and `[match]`.
    pub fn for_ledger(&self) -> Option<(String, String)> {
        matches!(self.key.split_once('.'), Some(("queue" | "match", _)))
            .then(|| (self.key.clone(), plain(&self.value)))
    }

    /// Sets the key in a config's TOML table, replacing any value that it has there.
    pub fn apply(&self, config: &mut Table) {
        let Some((name, key)) = self.key.split_once('.') else {
            config.insert(self.key.clone(), self.value.clone());
            return;
        };
        let existing = config.remove(name);
        let mut section = existing.and_then(|value| value.try_into::<Table>().ok()).unwrap_or_default();
        section.insert(key.into(), self.value.clone());
        config.insert(name.into(), section.into());
    }
}
