//! The files that `cluster init` and `--join` write: a daemon's config and keys, and its host's config for clients.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use berth_net::config::{Config, ServerAddress};
use berth_net::{Authority, Credentials, replace_file};
use toml::{Table, Value};

pub(crate) const SYSTEM_DIR: &str = "/etc/berth";
pub(crate) const CLIENT_CONFIG: &str = "berth.toml";
const KNOWN_SERVERS: &str = "known-servers";

/// A daemon's config file. Its other files are named after it.
pub(crate) struct DaemonFiles {
    pub(crate) config: PathBuf,
    dir: PathBuf,
    stem: String,
}

pub(crate) fn text(path: &Path) -> Result<Value> {
    Ok(path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?.into())
}

impl DaemonFiles {
    pub(crate) fn new(config: &Path) -> Result<Self> {
        let config = std::path::absolute(config)?;
        let stem = config.file_stem().and_then(|stem| stem.to_str()).filter(|_| config.extension().is_some());
        let (stem, dir) = stem.zip(config.parent()).context("name the config like DIR/server.toml")?;
        ensure!(
            !config.ends_with(CLIENT_CONFIG),
            "{} is for clients; give the daemon its own file with --config",
            config.display()
        );
        Ok(Self { stem: stem.to_owned(), dir: dir.to_owned(), config })
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Its config, if it has been here before.
    pub(crate) fn existing(&self) -> Result<Option<Config>> {
        Ok(self.config.exists().then(|| Config::load(&self.config)).transpose()?)
    }

    /// Under /etc, state and sockets go where the system keeps them. Elsewhere they stay beside the config.
    fn placed(&self, system: &str, name: String) -> Value {
        if self.dir.starts_with("/etc") { format!("{system}{name}") } else { name }.into()
    }

    pub(crate) fn socket(&self) -> Value {
        self.placed("/run/berth-", format!("{}.sock", self.stem))
    }

    /// A config that is there keeps every key but those given.
    pub(crate) fn write(
        &self,
        credentials: &Credentials,
        authority: Option<&Authority>,
        servers: &[ServerAddress],
        keys: Table,
    ) -> Result<Config> {
        std::fs::create_dir_all(&self.dir)
            .with_context(|| format!("cannot create {}", self.dir.display()))?;
        let mut usual = vec![
            ("credentials", format!("{}.pem", self.stem).into()),
            ("data_dir", self.placed("/var/lib/berth/", self.stem.clone())),
        ];
        usual.extend(authority.map(|_| ("authority", format!("{}-authority.pem", self.stem).into())));
        let mut keys = keys;
        keys.insert("servers".into(), Value::try_from(servers)?);
        let table = merged(&self.config, usual, keys)?;
        let config = Config::parse(&table, &self.dir).map_err(|error| anyhow::anyhow!(error.message))?;
        authority.zip(config.authority.as_ref()).map(|(authority, path)| authority.save(path)).transpose()?;
        credentials.save(&config.credentials)?;
        // The mark belongs to the server that the old certificate named.
        let _ = std::fs::remove_file(config.used_mark());
        replace_file(&self.config, &table, 0o644)?;
        Ok(config)
    }

    /// Everyone may read it. Whoever cannot read its credentials, or finds them not the admin's, uses its socket.
    pub(crate) fn write_for_clients(
        &self,
        credentials: &Path,
        servers: &[ServerAddress],
        keys: Table,
    ) -> Result<()> {
        let path = self.file(CLIENT_CONFIG);
        let credentials = credentials.strip_prefix(&self.dir).unwrap_or(credentials);
        let usual = vec![("credentials", text(credentials)?), ("servers", Value::try_from(servers)?)];
        Ok(replace_file(&path, &merged(&path, usual, keys)?, 0o644)?)
    }
}

/// What a file has, with the `usual` keys that it lacks, and `keys` in any case. Unchanged, it keeps its comments.
fn merged(path: &Path, usual: Vec<(&str, Value)>, keys: Table) -> Result<String> {
    let bytes = if path.exists() { std::fs::read(path)? } else { Vec::new() };
    let named = || path.display().to_string();
    let text = berth_sched::text::decode(&bytes).with_context(named)?;
    let old: Table = berth_sched::text::from_toml(&text).with_context(named)?;
    let mut new = old.clone();
    for (key, value) in usual.into_iter().chain([("known_servers", KNOWN_SERVERS.into())]) {
        new.entry(key).or_insert(value);
    }
    new.extend(keys);
    Ok(if new == old { text.into_owned() } else { written(new) })
}

/// With `servers` inline, so that a line added at the end is not taken for the last server's.
fn written(mut table: Table) -> String {
    let servers = table.remove("servers").map(|servers| format!("servers = {servers}\n"));
    format!("{}{table}", servers.unwrap_or_default())
}
