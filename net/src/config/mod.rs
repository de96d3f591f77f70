//! The config file. Servers, agents and clients share one format, and each reads the keys it needs.

mod setting;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_sched::agent::lease::USUAL_GRACE;
use berth_sched::policy::Settings;
use berth_sched::text;
use berth_sched::text::{ParseError, units};
use serde::{Deserialize, Serialize};

pub use self::setting::Setting;
use crate::ServerId;

/// Where an agent listens unless it is on loopback, so that a firewall can name the port.
pub const AGENT_PORT: u16 = 7463;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The certificate in this file also says who the process is: which server, or which node's agent.
    pub credentials: PathBuf,
    /// The key with which a server issues and renews certificates.
    pub authority: Option<PathBuf>,
    /// Where an agent answers users, who have no certificate.
    pub socket: Option<PathBuf>,
    pub servers: Vec<ServerAddress>,
    /// Keeps the list of servers as it changes.
    pub known_servers: Option<PathBuf>,
    /// How others reach a server that `servers` does not list, or an agent's host.
    pub address: Option<String>,
    /// A server's log and snapshots, or an agent's records and output.
    pub data_dir: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    /// By default a server listens on its address in `servers`, and an agent on a free loopback port, or with an
    /// `address` beyond loopback on [`AGENT_PORT`].
    pub listen: Option<String>,
    /// The graph file, which the first leader puts in the ledger.
    pub resources: Option<PathBuf>,
    /// Where an agent's rack-local storage is mounted.
    pub ssd_dir: Option<PathBuf>,
    /// The cgroup, from the root of the hierarchy, for an agent's jobs. By default they go beneath the agent's own.
    pub job_cgroup: Option<String>,
    #[serde(default, deserialize_with = "Settings::queue_table")]
    queue: Vec<(String, String)>,
    #[serde(default, rename = "match", deserialize_with = "Settings::match_table")]
    matching: Vec<(String, String)>,
    #[serde(default)]
    pub nodes: Nodes,
    #[serde(default)]
    pub jobs: Jobs,
    #[serde(default)]
    pub hooks: Hooks,
    #[serde(default)]
    pub raft: Raft,
    #[serde(default)]
    pub certificates: Certificates,
    #[serde(default)]
    pub http: Http,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerAddress {
    #[serde(deserialize_with = "id")]
    pub id: ServerId,
    pub address: String,
}

/// A file may quote it, which a message cannot.
fn id<'de, D: serde::Deserializer<'de>>(from: D) -> Result<ServerId, D::Error> {
    if from.is_human_readable() { units::whole(from) } else { ServerId::deserialize(from) }
}

pub fn has_port(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nodes {
    /// How long a node may be silent before it is lost.
    #[serde(deserialize_with = "units::duration")]
    pub grace: Duration,
    /// Whether an agent has its node drained if its machine has less than the inventory says.
    pub check_hardware: bool,
    /// The device file of each GPU, in place of those that the agent finds.
    pub gpu_devices: Option<Vec<PathBuf>>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Certificates {
    /// Of those that a server issues to members, and so how long an agent may be away.
    #[serde(deserialize_with = "units::duration")]
    pub lifetime: Duration,
    /// Of an admin's, which the command line renews.
    #[serde(deserialize_with = "units::duration")]
    pub admin_lifetime: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    /// The time between SIGTERM and SIGKILL.
    #[serde(deserialize_with = "units::duration")]
    pub kill_wait: Duration,
    /// How long processes may outlast SIGKILL before their node is drained.
    #[serde(deserialize_with = "units::duration")]
    pub kill_timeout: Duration,
    /// How long a finished job and its output are kept, and how many such jobs at most.
    #[serde(deserialize_with = "units::duration")]
    pub keep_for: Duration,
    #[serde(deserialize_with = "units::whole")]
    pub keep: u64,
    /// Submissions and other writes a second from one user, who may save up ten seconds' worth.
    #[serde(deserialize_with = "units::whole")]
    pub user_rate: u64,
    /// How many jobs that have not finished one user may have, and how many bytes those may take on a server.
    #[serde(deserialize_with = "units::whole")]
    pub user_jobs: u64,
    #[serde(deserialize_with = "units::size")]
    pub user_bytes: u64,
    /// Whether an agent confines jobs where it can, and to how many processes and threads on its node.
    pub cgroups: bool,
    #[serde(deserialize_with = "units::whole")]
    pub max_processes: u64,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
    pub ssd_setup: Option<PathBuf>,
    pub ssd_teardown: Option<PathBuf>,
    /// Whether a successful `ssd_teardown` means that even a lost node can no longer write to the share.
    pub ssd_teardown_revokes: bool,
    #[serde(deserialize_with = "units::duration")]
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Raft {
    /// Elections start after three to five of these pass in silence, once the leader's lease is over.
    #[serde(deserialize_with = "units::duration")]
    pub heartbeat: Duration,
    /// Log entries between snapshots, and commands too while the ledger is small.
    #[serde(deserialize_with = "units::whole")]
    pub snapshot_every: u64,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    /// `HOST:PORT`, or [`Self::OFF`]. By default a server takes its own port's number on loopback.
    pub listen: Option<String>,
    /// PEM files. With them it speaks TLS.
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Without those, it makes a certificate at each start.
    pub self_signed: bool,
}

impl Http {
    pub const OFF: &str = "off";
}

impl Default for Nodes {
    fn default() -> Self {
        Self { grace: USUAL_GRACE, check_hardware: true, gpu_devices: None }
    }
}

impl Default for Certificates {
    fn default() -> Self {
        Self { lifetime: Duration::from_secs(90 * 86_400), admin_lifetime: Duration::from_secs(365 * 86_400) }
    }
}

impl Default for Jobs {
    fn default() -> Self {
        Self {
            kill_wait: Duration::from_secs(5),
            kill_timeout: Duration::from_secs(60),
            keep_for: Duration::from_secs(7 * 86_400),
            keep: 100_000,
            user_rate: 5000,
            user_jobs: 500_000,
            user_bytes: 256 * units::MIB,
            cgroups: true,
            max_processes: 32_768,
        }
    }
}

impl Default for Hooks {
    fn default() -> Self {
        let (prolog, epilog, ssd_setup, ssd_teardown) = Default::default();
        Self {
            prolog,
            epilog,
            ssd_setup,
            ssd_teardown,
            ssd_teardown_revokes: false,
            timeout: Duration::from_secs(600),
        }
    }
}

impl Default for Raft {
    fn default() -> Self {
        Self { heartbeat: Duration::from_millis(50), snapshot_every: 20_000 }
    }
}

impl Config {
    pub fn load(path: &Path) -> io::Result<Self> {
        Self::load_with(path, &[])
    }

    /// The environment overrides the file, and `flags` override both.
    pub fn load_with(path: &Path, flags: &[Setting]) -> io::Result<Self> {
        let problem = |why: &dyn std::fmt::Display| io::Error::other(format!("{}: {why}", path.display()));
        let bytes = std::fs::read(path).map_err(|error| problem(&error))?;
        let file = std::path::absolute(path)?;
        let text = text::decode(&bytes).map_err(|error| problem(&error))?;
        let base = file.parent().unwrap_or(&file);
        let variables = Setting::of_environment().map_err(io::Error::other)?;
        let alone = Self::parse(&text, base).map_err(|error| problem(&error));
        if variables.is_empty() && flags.is_empty() {
            return alone;
        }
        let mut table = text::from_toml(&text).map_err(|error| problem(&error))?;
        for setting in variables.iter().chain(flags) {
            setting.apply(&mut table);
        }
        // Only the file's own error knows the line.
        Self::parse(&table.to_string(), base)
            .map_err(|error| alone.err().unwrap_or_else(|| problem(&error.message)))
    }

    /// Relative paths are taken from `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, ParseError> {
        let mut config: Self = text::from_toml(text)?;
        config.check().map_err(str::to_owned)?;
        let Hooks { prolog, epilog, ssd_setup, ssd_teardown, .. } = &mut config.hooks;
        let own = [&mut config.data_dir, &mut config.pid_file, &mut config.resources, &mut config.ssd_dir];
        for path in own
            .into_iter()
            .chain([&mut config.authority, &mut config.socket, &mut config.known_servers])
            .chain([prolog, epilog, ssd_setup, ssd_teardown])
            .chain([&mut config.http.certificate, &mut config.http.key])
            .flatten()
            .chain([&mut config.credentials])
        {
            *path = base.join(&path);
        }
        Ok(config)
    }

    /// A file that says that these credentials' server has held the log. It is kept apart from the data.
    pub fn used_mark(&self) -> PathBuf {
        self.credentials.with_extension("used")
    }

    /// The `queue` and `match` keys, which the first leader puts in the ledger.
    pub fn settings(&self) -> Vec<(String, String)> {
        [&*self.queue, &self.matching].concat()
    }

    fn check(&self) -> Result<(), &'static str> {
        let ids: std::collections::BTreeSet<_> = self.servers.iter().map(|server| server.id).collect();
        let heartbeats = Duration::from_millis(10)..=Duration::from_secs(10);
        let rules = [
            (
                !ids.is_empty() && ids.len() == self.servers.len(),
                "`servers` needs at least one entry, each with its own `id`",
            ),
            (
                self.servers.iter().all(|server| has_port(&server.address)),
                "a server's `address` must be HOST:PORT",
            ),
            (self.nodes.grace >= Duration::from_millis(500), "`nodes.grace` must be at least 500ms"),
            (!self.jobs.kill_timeout.is_zero(), "`jobs.kill_timeout` must be more than zero"),
            (self.jobs.user_rate > 0, "`jobs.user_rate` must be at least 1"),
            (self.certificates.lifetime.as_secs() >= 5, "`certificates.lifetime` must be at least 5s"),
            (
                self.certificates.admin_lifetime.as_secs() >= 5,
                "`certificates.admin_lifetime` must be at least 5s",
            ),
            (!self.hooks.timeout.is_zero(), "`hooks.timeout` must be more than zero"),
            (
                !self.hooks.ssd_teardown_revokes || self.hooks.ssd_teardown.is_some(),
                "`hooks.ssd_teardown_revokes` needs `hooks.ssd_teardown`",
            ),
            (heartbeats.contains(&self.raft.heartbeat), "`raft.heartbeat` must be between 10ms and 10s"),
            (
                (1..=1 << 22).contains(&self.jobs.max_processes),
                "`jobs.max_processes` must be between 1 and 4194304",
            ),
            (
                self.http.listen.as_ref().is_none_or(|listen| listen == Http::OFF || has_port(listen)),
                "`http.listen` must be HOST:PORT, or \"off\"",
            ),
            (self.raft.snapshot_every > 0, "`raft.snapshot_every` must be at least 1"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(rule))
    }
}
