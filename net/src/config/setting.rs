//! One key of the config, from `--set` or from the environment.

use std::fmt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use toml::{Table, Value};

use super::Config;

const PREFIX: &str = "BERTH__";
const HOOKS: [&str; 4] = ["hooks.prolog", "hooks.epilog", "hooks.ssd_setup", "hooks.ssd_teardown"];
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

#[derive(Clone, Debug)]
pub struct Setting {
    /// Such as `nodes.grace`.
    key: String,
    value: Value,
}

impl std::str::FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, text) = text.split_once('=').ok_or("write it as KEY=VALUE, as in queue.policy=fcfs")?;
        let key = key.trim();
        let value = if HOOKS.contains(&key) || PATHS.contains(&key) {
            // It is named from where the user stands, not from the config's directory.
            let path = std::path::absolute(text).map_err(|error| error.to_string())?;
            let is_runnable =
                path.metadata().is_ok_and(|own| own.is_file() && own.permissions().mode() & 0o111 != 0);
            if HOOKS.contains(&key) && !is_runnable {
                return Err(format!("{} is not an executable file", path.display()));
            }
            path.to_str().ok_or("the path is not UTF-8")?.into()
        } else if key == "nodes.gpu_devices" {
            Vec::from_iter(text.split(',')).into()
        } else {
            text.to_lowercase().parse().map_or_else(|_| text.into(), Value::Boolean)
        };
        let setting = Self { key: key.to_owned(), value };
        let least = "credentials = ''\nservers = [{ id = 1, address = 'a:1' }]\nhooks.ssd_teardown = ''";
        let mut trial = least.parse().unwrap_or_default();
        setting.apply(&mut trial);
        Config::parse(&trial.to_string(), Path::new("")).map(|_| setting).map_err(|error| error.message)
    }
}

/// It parses as the same setting.
impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, plain(&self.value))
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Array(items) => Vec::from_iter(items.iter().map(plain)).join(","),
        other => other.to_string(),
    }
}

impl Setting {
    /// The names and values of variables such as `BERTH__NODES__GRACE`.
    pub fn variables() -> impl Iterator<Item = (String, String)> {
        let all =
            std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(PREFIX.as_bytes()));
        all.map(|(name, value)| (name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned()))
    }

    pub fn of_environment() -> Result<Vec<Self>, String> {
        let read = |(name, value): (String, String)| {
            let key = name[PREFIX.len()..].to_lowercase().replace("__", ".");
            format!("{key}={value}").parse().map_err(|why| format!("{name}: {why}"))
        };
        Self::variables().map(read).collect()
    }

    /// Whether it is in a section, and so makes sense for many daemons at once.
    pub fn is_shared(&self) -> bool {
        self.key.contains('.')
    }

    /// Its key and value, if the ledger keeps it.
    pub fn for_ledger(&self) -> Option<(String, String)> {
        matches!(self.key.split_once('.'), Some(("queue" | "match", _)))
            .then(|| (self.key.clone(), plain(&self.value)))
    }

    pub fn apply(&self, config: &mut Table) {
        let Some((name, key)) = self.key.split_once('.') else {
            config.insert(self.key.clone(), self.value.clone());
            return;
        };
        let mut section =
            config.remove(name).and_then(|own| own.try_into::<Table>().ok()).unwrap_or_default();
        section.insert(key.into(), self.value.clone());
        config.insert(name.into(), section.into());
    }
}
