//! `--join`: how a server or an agent gets its certificate and config from a running cluster, with a join
//! token.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berth_agent::daemon::LocalHardware;
use berth_net::api::joining::{Join, JoinReply, JoinToken, Joiner};
use berth_net::config::{Config, ServerAddress, Setting};
use berth_net::{Client, Credentials, Key, Role};
use clap::Args;
use toml::Table;
use uuid::Uuid;

use super::config_options::{ConfigOptions, SERVER_PORT, host_name};
use super::daemon_files::{DaemonFiles, path_value};
use crate::cli::common::files::read_file;
use crate::cli::common::print::say;
use crate::daemon::block_on;

/// The flags with which `berth server` and `berth agent` join a cluster.
#[derive(Args)]
#[command(group = clap::ArgGroup::new("first-time").args(["address", "data_dir"]).multiple(true).requires("join"))]
pub(crate) struct Joining {
    /// First join the cluster and write the config, with a token from `berth cluster token`, or with @FILE
    /// for a file that has one
    #[arg(long, value_name = "TOKEN", env = "BERTH_JOIN", hide_env_values = true)]
    join: Option<String>,
    /// Exit after joining, so that a service manager can start the daemon
    #[arg(long, requires = "join")]
    pub(crate) join_only: bool,
    #[command(flatten)]
    config_options: ConfigOptions,
}

/// What an agent says about its node when it joins.
#[derive(Args)]
pub(crate) struct NodeOptions {
    /// The node's name [default: this host's]
    #[arg(long, requires = "join")]
    name: Option<String>,
    /// The node's rack, if the inventory lacks the node
    #[arg(long, requires = "join")]
    rack: Option<String>,
    /// Where the rack's SSD is mounted on this node
    #[arg(long, value_name = "DIR", requires = "join")]
    ssd_dir: Option<PathBuf>,
}

impl Joining {
    /// Whether `--join` was given.
    pub(crate) fn is_asked(&self) -> bool {
        self.join.is_some()
    }

    pub(crate) fn settings(&self) -> &[Setting] {
        &self.config_options.settings
    }

    /// Joins as a node's agent, or as a server if `node` is `None`, and writes the daemon's files. It does
    /// nothing for a daemon that is already a member, so the same command line works for every later start.
    pub(crate) fn run(&self, config: &Path, node: Option<&NodeOptions>) -> Result<()> {
        let Some(given) = &self.join else { return Ok(()) };
        let listed = match given.strip_prefix('@') {
            Some(path) if !Path::new(path).exists() && config.exists() => {
                say(format_args!("there is no {path}, so it goes by {}", config.display()));
                return Ok(());
            }
            Some(path) => berth_sched::text::decode(&read_file(path.as_ref(), 1)?)?,
            None => given.clone(),
        };
        let tokens = JoinToken::parse_all(&listed).map_err(anyhow::Error::msg)?;
        let token = &tokens[0];
        let files = DaemonFiles::new(config)?;
        let old = files.existing()?;
        if let Some(old) = &old
            && is_member(old, token)?
        {
            say(format_args!("it has joined before, and goes by {}", config.display()));
            return Ok(());
        }
        ensure!(!token.credentials.identity().has_expired(), "the token has expired; ask for a new one");
        let (address, mut keys) =
            self.config_options.keys(old.as_ref(), if node.is_some() { 0 } else { SERVER_PORT })?;
        let joiner = match node {
            None => Joiner::Server { address },
            Some(NodeOptions { name, rack, ssd_dir }) => {
                if old.as_ref().is_none_or(|old| old.socket.is_none()) {
                    keys.entry("socket").or_insert_with(|| files.socket());
                }
                if let Some(dir) = ssd_dir {
                    ensure!(dir.is_dir(), "{} is not a directory", dir.display());
                    keys.insert("ssd_dir".into(), path_value(&std::path::absolute(dir)?)?);
                }
                let short = || host_name().split('.').next().unwrap_or_default().to_owned();
                let set =
                    keys.get("nodes").and_then(|nodes| nodes.get("gpu_devices")?.clone().try_into().ok());
                let devices = set.or(old.as_ref().and_then(|old| old.nodes.gpu_devices.clone()));
                let name = name.clone().unwrap_or_else(short);
                let hardware = LocalHardware::find(devices).hardware();
                Joiner::Agent { name, rack: rack.clone(), hardware }
            }
        };
        let key = Key::generate()?;
        let call = Join { id: Uuid::new_v4(), key: key.public()?, joiner };
        let (JoinReply { certificate, authority, authorities }, servers) = block_on(join(&tokens, &call))?;
        let credentials = token.credentials.with(key, certificate, authorities)?;
        let config = files.write(&credentials, authority.as_ref(), &servers, keys)?;
        if let Some(socket) = config.socket
            && node.is_some()
        {
            let keys = Table::from_iter([("socket".into(), path_value(&socket)?)]);
            files.write_for_clients(&config.credentials, &servers, keys)?;
        }
        say(format_args!("joined as {}; the config is {}", credentials.role(), files.config.display()));
        Ok(())
    }
}

/// Tries each token in turn, since a server's token works only once. Returns the reply and the cluster's
/// servers.
async fn join(tokens: &[JoinToken], call: &Join) -> Result<(JoinReply, Vec<ServerAddress>)> {
    let mut untried = tokens;
    while let [token, rest @ ..] = untried {
        let client = Client::invited(token)?;
        match client.call(call).await {
            Err(error) if error.is_final() && !rest.is_empty() => untried = rest,
            reply => return Ok((reply.context("cannot join")?, client.servers())),
        }
    }
    bail!("there is no token")
}

/// Whether a daemon that already has a config can go on with its present certificate, without joining again.
fn is_member(config: &Config, token: &JoinToken) -> Result<bool> {
    if !config.credentials.exists() {
        return Ok(false);
    }
    let credentials = Credentials::load(&config.credentials)?;
    ensure!(
        credentials.cluster() == token.credentials.cluster(),
        "{} is of another cluster than the token; choose another --config",
        config.credentials.display()
    );
    let has_data = config.data_dir.as_deref().is_some_and(berth_raft::has_log);
    Ok(match credentials.role() {
        // A server that has had a Raft log and lost it must join again, as a new server.
        Role::Server(_) => has_data || !config.used_mark().exists(),
        Role::Admin => bail!("that config is the admin's; give the daemon its own file with --config"),
        // An agent joins again if its certificate has expired, or if a valid token offers something new. A
        // token with a later epoch may be its way back after a removal, and one with other uids changes its
        // users.
        _ => {
            let current = credentials.identity();
            let offered = token.credentials.identity();
            let offers_more = offered.epoch > current.epoch || offered.uids != current.uids;
            !current.has_expired() && (!offers_more || offered.has_expired())
        }
    })
}
