//! The files that `berth cluster init` and `--join` write: a daemon's config and keys, and the config for
//! clients on its host.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berth_net::config::{Config, ServerAddress};
use berth_net::{Authority, Credentials, replace_file};
use toml::{Table, Value};

pub(crate) const SYSTEM_DIR: &str = "/etc/berth";
pub(crate) const CLIENT_CONFIG: &str = "berth.toml";
/// The file in which a host remembers the servers that it has learned of.
const KNOWN_SERVERS: &str = "known-servers";

/// The places of a daemon's files. They lie beside its config file, and are named after that file.
pub(crate) struct DaemonFiles {
    pub(crate) config: PathBuf,
    dir: PathBuf,
    /// The config file's name without its extension, such as `server`.
    stem: String,
}

/// A path as a TOML string.
pub(crate) fn path_value(path: &Path) -> Result<Value> {
    Ok(path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?.into())
}

impl DaemonFiles {
    pub(crate) fn new(config: &Path) -> Result<Self> {
        let config = std::path::absolute(config)?;
        let stem = config.file_stem().and_then(|stem| stem.to_str());
        let (Some(dir), Some(stem), Some(_)) = (config.parent(), stem, config.extension()) else {
            bail!("name the config like DIR/server.toml");
        };
        ensure!(
            !config.ends_with(CLIENT_CONFIG),
            "{} is for clients; give the daemon its own file with --config",
            config.display()
        );
        Ok(Self { stem: stem.to_owned(), dir: dir.to_owned(), config })
    }

    /// The path of a file beside the config.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// The daemon's config, or `None` if none has been written yet.
    pub(crate) fn existing(&self) -> Result<Option<Config>> {
        if !self.config.exists() {
            return Ok(None);
        }
        Ok(Some(Config::load(&self.config)?))
    }

    /// The default path of a data directory or a socket. If the config is under `/etc`, the path starts with
    /// `system_prefix`. Otherwise it is relative, and so lies beside the config.
    fn default_path(&self, system_prefix: &str, name: String) -> Value {
        if self.dir.starts_with("/etc") { format!("{system_prefix}{name}") } else { name }.into()
    }

    pub(crate) fn socket(&self) -> Value {
        self.default_path("/run/berth-", format!("{}.sock", self.stem))
    }

    /// Writes the daemon's credentials, its copy of the authority if it is a server, and its config, and
    /// returns the config. An existing config keeps all of its keys except `servers` and those in `keys`.
    pub(crate) fn write(
        &self,
        credentials: &Credentials,
        authority: Option<&Authority>,
        servers: &[ServerAddress],
        mut keys: Table,
    ) -> Result<Config> {
        std::fs::create_dir_all(&self.dir)
            .with_context(|| format!("cannot create {}", self.dir.display()))?;
        let mut defaults = vec![
            ("credentials", format!("{}.pem", self.stem).into()),
            ("data_dir", self.default_path("/var/lib/berth/", self.stem.clone())),
        ];
        if authority.is_some() {
            defaults.push(("authority", format!("{}-authority.pem", self.stem).into()));
        }
        keys.insert("servers".into(), Value::try_from(servers)?);
        let table = merged(&self.config, defaults, keys)?;
        let config = Config::parse(&table, &self.dir).map_err(|error| anyhow::anyhow!(error.message))?;
        if let (Some(authority), Some(path)) = (authority, &config.authority) {
            authority.save(path)?;
        }
        credentials.save(&config.credentials)?;
        // The mark says that the server of the old certificate has had a Raft log, which is not true of the
        // new one.
        let _ = std::fs::remove_file(config.used_mark());
        replace_file(&self.config, &table, 0o644)?;
        Ok(config)
    }

    /// Writes the config for this host's clients, which every user may read. A user who cannot read the
    /// credentials that it names, or finds that they are not an admin's, calls through its socket.
    pub(crate) fn write_for_clients(
        &self,
        credentials: &Path,
        servers: &[ServerAddress],
        keys: Table,
    ) -> Result<()> {
        let path = self.file(CLIENT_CONFIG);
        let credentials = credentials.strip_prefix(&self.dir).unwrap_or(credentials);
        let defaults =
            vec![("credentials", path_value(credentials)?), ("servers", Value::try_from(servers)?)];
        Ok(replace_file(&path, &merged(&path, defaults, keys)?, 0o644)?)
    }
}

/// The text of a config file after adding the `defaults` that it lacks and setting `keys`. If that changes
/// nothing, this returns the old text, so that its comments are kept.
fn merged(path: &Path, defaults: Vec<(&str, Value)>, keys: Table) -> Result<String> {
    let bytes = if path.exists() { std::fs::read(path)? } else { Vec::new() };
    let named = || path.display().to_string();
    let text = berth_sched::text::decode(&bytes).with_context(named)?;
    let old: Table = berth_sched::text::from_toml(&text).with_context(named)?;
    let mut new = old.clone();
    for (key, value) in defaults.into_iter().chain([("known_servers", KNOWN_SERVERS.into())]) {
        new.entry(key).or_insert(value);
    }
    new.extend(keys);
    Ok(if new == old { text } else { to_toml(new) })
}

/// Writes a config with `servers` as an inline array. With `[[servers]]` tables, a key that an admin added at
/// the end of the file would belong to the last server.
fn to_toml(mut table: Table) -> String {
    let servers = table.remove("servers").map(|servers| format!("servers = {servers}\n"));
    format!("{}{table}", servers.unwrap_or_default())
}
