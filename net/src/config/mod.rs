//! The config file. Servers, agents and clients share one format, and each reads the keys that it needs.
//!
//! This file has the keys, their defaults and their checks. `setting` has the overrides from `--set` and from
//! the environment. `docs/reference.md` describes every key for users.

mod setting;

use std::io;

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_sched::agent::lease::DEFAULT_GRACE;
use berth_sched::policy::Settings;
use berth_sched::text;
use berth_sched::text::{ParseError, units};
use serde::{Deserialize, Serialize};

pub use self::setting::Setting;
use crate::ServerId;

/// The default port of an agent that other hosts must reach. It is fixed so that a firewall rule can name it.
pub const AGENT_PORT: u16 = 7463;

/// The contents of a config file. Once it is parsed, relative paths start from the file's directory.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// The PEM file with this process's key and certificate. The certificate also says who the process is:
    /// which server, or which node's agent.
    pub credentials: PathBuf,
    /// The PEM file with the authority's key, with which a server issues and renews certificates.
    pub authority: Option<PathBuf>,
    /// The Unix socket at which an agent takes calls from local users, who have no certificate.
    pub socket: Option<PathBuf>,
    /// The servers to contact first. Servers without data that find themselves in this list found a cluster
    /// together.
    pub servers: Vec<ServerAddress>,
    /// A file in which the process keeps the list of servers up to date as servers join and leave.
    pub known_servers: Option<PathBuf>,
    /// The address at which others reach an agent's host, or a server that `servers` does not list.
    pub address: Option<String>,
    /// The directory for a server's log and snapshot, or for an agent's records and job output.
    pub data_dir: Option<PathBuf>,
    pub pid_file: Option<PathBuf>,
    /// The address to listen on. By default a server uses its address in `servers`. An agent uses a free
    /// loopback port, or [`AGENT_PORT`] if its `address` is not on loopback.
    pub listen: Option<String>,
    /// The resource graph file, which a new cluster's first leader installs in the ledger.
    pub resources: Option<PathBuf>,
    /// Where the rack's SSD storage is mounted on an agent's host.
    pub ssd_dir: Option<PathBuf>,
    /// The cgroup beneath which an agent makes its jobs' cgroups, as a path from the root of the hierarchy.
    /// The default is the agent's own cgroup.
    pub job_cgroup: Option<String>,
    /// The keys and values of the `[queue]` section; see [`Self::settings`].
    #[serde(default, deserialize_with = "Settings::queue_table")]
    queue: Vec<(String, String)>,
    /// The keys and values of the `[match]` section; see [`Self::settings`].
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
    #[serde(default)]
    pub records: Records,
    #[serde(default)]
    pub mail: Mail,
}

/// A server's id, and the `HOST:PORT` at which members reach it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ServerAddress {
    #[serde(deserialize_with = "id")]
    pub id: ServerId,
    pub address: String,
}

/// Reads a server id. A config file may write the number in quotes, but a binary message always has a plain
/// integer.
fn id<'de, D: serde::Deserializer<'de>>(from: D) -> Result<ServerId, D::Error> {
    if from.is_human_readable() { units::whole(from) } else { ServerId::deserialize(from) }
}

/// Whether an address has the form `HOST:PORT`.
pub fn has_port(address: &str) -> bool {
    address.rsplit_once(':').is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok())
}

/// The `[nodes]` section.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Nodes {
    /// How long a node may be silent before it counts as lost.
    #[serde(deserialize_with = "units::duration")]
    pub grace: Duration,
    /// Whether an agent has its node drained if the node has less hardware than the inventory says.
    pub check_hardware: bool,
    /// The device file of each GPU, in order. With `None`, the agent finds the devices itself.
    pub gpu_devices: Option<Vec<PathBuf>>,
    /// The time between two runs of `hooks.health`.
    #[serde(deserialize_with = "units::duration")]
    pub health_interval: Duration,
    /// How many simulated agents share their connections.
    #[serde(deserialize_with = "units::whole")]
    pub simulated_per_connection: u64,
}

/// The `[certificates]` section.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Certificates {
    /// How long the certificates that a server issues to members last. An agent that is away for longer
    /// cannot renew its certificate.
    #[serde(deserialize_with = "units::duration")]
    pub lifetime: Duration,
    /// How long an admin's certificate lasts. The command line renews it when it is used.
    #[serde(deserialize_with = "units::duration")]
    pub admin_lifetime: Duration,
}

/// The `[jobs]` section.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Jobs {
    /// The time between SIGTERM and SIGKILL.
    #[serde(deserialize_with = "units::duration")]
    pub kill_wait: Duration,
    /// How long processes may outlast SIGKILL before their node is drained.
    #[serde(deserialize_with = "units::duration")]
    pub kill_timeout: Duration,
    /// How long a finished job and its output are kept.
    #[serde(deserialize_with = "units::duration")]
    pub keep_for: Duration,
    /// The most finished jobs that are kept.
    #[serde(deserialize_with = "units::whole")]
    pub keep: u64,
    /// How many submissions and other writes one user may make each second. A burst of ten seconds' worth is
    /// allowed.
    #[serde(deserialize_with = "units::whole")]
    pub user_rate: u64,
    /// The most unfinished jobs that one user may have.
    #[serde(deserialize_with = "units::whole")]
    pub user_jobs: u64,
    /// The most bytes that the commands, scripts and environments of one user's unfinished jobs may take
    /// together.
    #[serde(deserialize_with = "units::size")]
    pub user_bytes: u64,
    /// Whether an agent confines jobs in cgroups, where its host allows that.
    pub cgroups: bool,
    /// The most processes and threads that a confined job may have on one node.
    #[serde(deserialize_with = "units::whole")]
    pub max_processes: u64,
}

/// The `[hooks]` section: the site's programs that berth runs. The leader runs `submit`, and agents the others.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Hooks {
    /// Runs on each of a job's nodes before any task starts.
    pub prolog: Option<PathBuf>,
    /// Runs on each of a job's nodes after the job's tasks are gone.
    pub epilog: Option<PathBuf>,
    /// Prepares a job's SSD share. It runs on the job's first node in each rack, before the prolog.
    pub ssd_setup: Option<PathBuf>,
    /// Cleans up a job's SSD share. It runs on any live node of the rack, once every node is released.
    pub ssd_teardown: Option<PathBuf>,
    /// Whether a successful `ssd_teardown` means that even a lost node can no longer write to the SSD share.
    pub ssd_teardown_revokes: bool,
    /// Checks a node: when its agent starts, every `nodes.health_interval`, and after a job has failed.
    pub health: Option<PathBuf>,
    /// Reboots a node, for `berth node reboot`.
    pub reboot: Option<PathBuf>,
    /// May refuse or amend each submission and update.
    pub submit: Option<PathBuf>,
    /// How long a hook may run before it is killed and counts as failed.
    #[serde(deserialize_with = "units::duration")]
    pub timeout: Duration,
}

/// The `[records]` section, for a server's accounting records.
#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Records {
    /// How long a record is kept. Zero, the default, keeps it for ever.
    #[serde(deserialize_with = "units::duration")]
    pub keep_for: Duration,
}

/// The `[mail]` section.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mail {
    /// The program to which the leader gives each message, as to `sendmail -t`.
    pub program: Option<PathBuf>,
}

/// The `[raft]` section.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Raft {
    /// The interval between the leader's heartbeats. A follower starts an election after three to five
    /// intervals of silence, counted from the end of the leader's lease.
    #[serde(deserialize_with = "units::duration")]
    pub heartbeat: Duration,
    /// The most log entries between two snapshots. While the ledger is small, this many commands cause a
    /// snapshot too.
    #[serde(deserialize_with = "units::whole")]
    pub snapshot_every: u64,
}

/// The `[http]` section, for a server's HTTP API.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Http {
    /// The `HOST:PORT` to listen on, or [`Self::OFF`]. The default is loopback, with the same port number as
    /// the server's QUIC port.
    pub listen: Option<String>,
    /// The PEM file with the TLS certificate. With this and `key`, the server speaks HTTPS.
    pub certificate: Option<PathBuf>,
    /// The PEM file with the private key for `certificate`.
    pub key: Option<PathBuf>,
    /// Whether a server without `certificate` and `key` makes a self-signed certificate each time that it
    /// starts.
    pub self_signed: bool,
}

impl Http {
    /// The value of `http.listen` that turns the HTTP API off.
    pub const OFF: &str = "off";
}

impl Default for Nodes {
    fn default() -> Self {
        Self {
            grace: DEFAULT_GRACE,
            check_hardware: true,
            simulated_per_connection: 1,
            gpu_devices: None,
            health_interval: Duration::from_secs(300),
        }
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
        Self {
            prolog: None,
            epilog: None,
            ssd_setup: None,
            ssd_teardown: None,
            ssd_teardown_revokes: false,
            health: None,
            reboot: None,
            submit: None,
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
    /// Reads a config file, with any overrides from the environment.
    pub fn load(path: &Path) -> io::Result<Self> {
        Self::load_with(path, &[])
    }

    /// Reads a config file. Settings in the environment override the file, and `flags` override both.
    pub fn load_with(path: &Path, flags: &[Setting]) -> io::Result<Self> {
        let problem = |why: &dyn std::fmt::Display| io::Error::other(format!("{}: {why}", path.display()));
        let bytes = std::fs::read(path).map_err(|error| problem(&error))?;
        let file = std::path::absolute(path)?;
        let text = text::decode(&bytes).map_err(|error| problem(&error))?;
        let base = file.parent().unwrap_or(&file);
        let variables = Setting::of_environment().map_err(io::Error::other)?;
        let file_alone = Self::parse(&text, base).map_err(|error| problem(&error));
        if variables.is_empty() && flags.is_empty() {
            return file_alone;
        }
        let mut table = text::from_toml(&text).map_err(|error| problem(&error))?;
        for setting in variables.iter().chain(flags) {
            setting.apply(&mut table);
        }
        // If the file is wrong by itself, report that error, because only its line number refers to the file.
        Self::parse(&table.to_string(), base)
            .map_err(|error| file_alone.err().unwrap_or_else(|| problem(&error.message)))
    }

    /// Parses and checks a config. Relative paths in it are taken to start from the directory `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, ParseError> {
        let mut config: Self = text::from_toml(text)?;
        config.check().map_err(str::to_owned)?;
        config.credentials = base.join(&config.credentials);
        let optional_paths = [
            &mut config.authority,
            &mut config.socket,
            &mut config.known_servers,
            &mut config.data_dir,
            &mut config.pid_file,
            &mut config.resources,
            &mut config.ssd_dir,
            &mut config.hooks.prolog,
            &mut config.hooks.epilog,
            &mut config.hooks.ssd_setup,
            &mut config.hooks.ssd_teardown,
            &mut config.hooks.health,
            &mut config.hooks.reboot,
            &mut config.hooks.submit,
            &mut config.mail.program,
            &mut config.http.certificate,
            &mut config.http.key,
        ];
        for path in optional_paths.into_iter().flatten() {
            *path = base.join(&path);
        }
        Ok(config)
    }

    /// The path of a marker file which says that the server with these credentials has had a log. It lies
    /// beside the credentials, not in the data directory, so that a server can tell when it has lost its
    /// data.
    pub fn used_mark(&self) -> PathBuf {
        self.credentials.with_extension("used")
    }

    /// The keys and values of the `[queue]` and `[match]` sections, which a new cluster's first leader puts
    /// in the ledger.
    pub fn settings(&self) -> Vec<(String, String)> {
        [&*self.queue, &self.matching].concat()
    }

    /// Checks the values of the keys, and returns the message of the first rule that is broken.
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
            (!self.nodes.health_interval.is_zero(), "`nodes.health_interval` must be more than zero"),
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
            (self.nodes.simulated_per_connection > 0, "`nodes.simulated_per_connection` must be at least 1"),
            (self.raft.snapshot_every > 0, "`raft.snapshot_every` must be at least 1"),
        ];
        for (is_met, message) in rules {
            if !is_met {
                return Err(message);
            }
        }
        Ok(())
    }
}
