//! A cluster of real server and agent processes on this host's loopback interface.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use anyhow::{Context, Result, bail};
use berth_net::api::resources::ListNodes;
use berth_net::api::servers::CountJobs;
use berth_net::api::view::{Node, NodeState, ServerRole};
use berth_net::config::{Config, Setting};
use berth_net::{Client, ServerId};
use rustix::process::{Pid, Signal, kill_process};

use crate::layout::{CLIENT_CONFIG, SIMULATOR};
use crate::{ClusterSpec, layout};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// How often to ask whether nodes have been added.
const NODE_POLL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(10);

/// One process of a local cluster: a server by its id, or an agent by its node's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Daemon {
    Server(ServerId),
    Agent(String),
}

impl fmt::Display for Daemon {
    /// Writes the name that the daemon's files have, without an extension.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(id) => write!(f, "server-{id}"),
            Self::Agent(node) => f.write_str(node),
        }
    }
}

impl Daemon {
    /// The path of one of the daemon's files in the cluster's directory, such as its `toml`, `pid` or `log`.
    pub(crate) fn file(&self, dir: &Path, extension: &str) -> PathBuf {
        dir.join(format!("{self}.{extension}"))
    }
}

/// A cluster whose files are all in one directory. Dropping it stops its daemons and kills their jobs.
pub struct LocalCluster {
    dir: PathBuf,
    /// The `berth` binary that the daemons are started from.
    program: PathBuf,
    /// The admin's config, for clients.
    config: Config,
    /// A lock on the directory, which keeps a second cluster from using it.
    _lock: File,
    /// Deletes the directory on drop, if it is a temporary one.
    _scratch: Option<tempfile::TempDir>,
}

impl LocalCluster {
    /// Starts a cluster from the `berth` binary at `program`. It uses `dir`, and resumes any cluster that is
    /// there, or else a new temporary directory.
    ///
    /// The daemons exit when the calling thread ends, even if it is killed.
    pub fn start(program: &Path, dir: Option<&Path>, spec: &ClusterSpec) -> Result<Self> {
        let cluster = Self::lay_out(program, dir, spec)?;
        for daemon in &cluster.daemons() {
            cluster.spawn(daemon)?;
        }
        Ok(cluster)
    }

    /// Writes the cluster's files, but starts no daemon.
    pub(crate) fn lay_out(program: &Path, dir: Option<&Path>, spec: &ClusterSpec) -> Result<Self> {
        let mut scratch = None;
        let dir = match dir {
            Some(dir) => dir,
            None => scratch.insert(tempfile::Builder::new().prefix("berth-").tempdir()?).path(),
        };
        let dir = std::path::absolute(dir)?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let lock = File::open(&dir)?;
        if lock.try_lock().is_err() {
            bail!("a cluster is already running in {}; stop it or choose another --dir", dir.display());
        }
        let config = layout::prepare(&dir, spec)?;
        Ok(Self { dir, program: program.to_owned(), config, _lock: lock, _scratch: scratch })
    }

    pub(crate) fn program(&self) -> &Path {
        &self.program
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The path of the client config that has the admin's credentials.
    pub fn config_path(&self) -> PathBuf {
        self.dir.join(CLIENT_CONFIG)
    }

    pub fn daemons(&self) -> Vec<Daemon> {
        layout::daemons(&self.dir)
    }

    pub fn client(&self) -> Result<Client> {
        Ok(Client::new(&self.config)?)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.config
    }

    /// Sets the address that a daemon will listen on, which is also the source address of its calls.
    pub(crate) fn set_listen(&self, daemon: &Daemon, address: SocketAddr) -> Result<()> {
        let path = daemon.file(&self.dir, "toml");
        let mut config = layout::read_table(&path)?;
        config.insert("listen".into(), address.to_string().into());
        Ok(fs::write(path, config.to_string())?)
    }

    /// Starts one daemon, and returns once it has written its pid file.
    pub fn spawn(&self, daemon: &Daemon) -> Result<()> {
        self.spawn_with(daemon, &[])
    }

    /// Starts one daemon as [`Self::spawn`] does, with extra environment variables.
    pub fn spawn_with(&self, daemon: &Daemon, variables: &[(&str, &Path)]) -> Result<()> {
        self.spawn_from(&self.program, daemon, variables)
    }

    /// Starts one daemon as [`Self::spawn_with`] does, from the `berth` binary at `program`.
    pub(crate) fn spawn_from(
        &self,
        program: &Path,
        daemon: &Daemon,
        variables: &[(&str, &Path)],
    ) -> Result<()> {
        let log = File::options().create(true).append(true).open(daemon.file(&self.dir, "log"))?;
        let mut command = Command::new(program);
        // The daemon's config has all its settings, and the caller's environment must not override them.
        for (name, _) in Setting::variables() {
            command.env_remove(name);
        }
        let mut child = command
            .arg(if matches!(daemon, Daemon::Server(_)) { "server" } else { "agent" })
            .arg("--config")
            .arg(daemon.file(&self.dir, "toml"))
            .arg("--end-with-parent")
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            // In a process group of its own, the daemon does not get a Ctrl-C that is meant for the user's
            // command.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        let deadline = Instant::now() + START_TIMEOUT;
        while self.pid(daemon) != Some(Pid::from_child(&child)) {
            if child.try_wait()?.is_some() || Instant::now() > deadline {
                let _ = child.kill();
                let _ = child.wait();
                return Err(self.failure(daemon));
            }
            thread::sleep(Duration::from_millis(1));
        }
        // Reap the daemon as soon as it exits. As a zombie, it would still look alive to `kill -0`.
        thread::Builder::new().stack_size(64 << 10).spawn(move || child.wait())?;
        Ok(())
    }

    /// The error for a daemon that did not start, with the last line of its log.
    fn failure(&self, daemon: &Daemon) -> anyhow::Error {
        let log = fs::read_to_string(daemon.file(&self.dir, "log")).unwrap_or_default();
        anyhow::anyhow!("{daemon} did not start: {}", log.lines().last().unwrap_or("it left no message"))
    }

    /// The daemon's pid, or `None` if it is not running.
    ///
    /// A running daemon keeps its pid file locked, so a stale file is never taken to name another process.
    pub fn pid(&self, daemon: &Daemon) -> Option<Pid> {
        let path = daemon.file(&self.dir, "pid");
        let number: i32 = fs::read_to_string(&path).ok()?.trim().parse().ok()?;
        let pid = Pid::from_raw(number.max(0))?;
        let is_locked = File::open(&path).ok()?.try_lock_shared().is_err();
        if is_locked { Some(pid) } else { None }
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub fn kill(&self, daemon: &Daemon) -> Result<()> {
        kill_process(self.running(daemon)?, Signal::KILL)?;
        self.await_exit(std::slice::from_ref(daemon));
        Ok(())
    }

    /// The daemon's pid, or an error if it is not running.
    pub(crate) fn running(&self, daemon: &Daemon) -> Result<Pid> {
        self.pid(daemon).with_context(|| format!("{daemon} is not running"))
    }

    /// Waits up to [`STOP_TIMEOUT`] for these daemons to exit.
    fn await_exit(&self, daemons: &[Daemon]) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        while daemons.iter().any(|daemon| self.pid(daemon).is_some()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    /// The daemon that simulates every node's agent, if the cluster was created with one.
    fn simulator(&self) -> Option<Daemon> {
        let simulator = Daemon::Agent(SIMULATOR.into());
        if self.has_config(&simulator) { Some(simulator) } else { None }
    }

    fn has_config(&self, daemon: &Daemon) -> bool {
        daemon.file(&self.dir, "toml").exists()
    }

    /// Waits until there is a leader, every server answers and no node is down, and returns the nodes. It
    /// starts an agent for any node that has no config yet.
    pub async fn ready(&self) -> Result<Vec<Node>> {
        let client = self.client()?;
        let mut deadline = Instant::now() + START_TIMEOUT;
        let mut most_up = 0;
        let simulator = self.simulator();
        loop {
            let status = client.status().await?;
            let is_led = status.leader.is_some()
                && status.servers.iter().all(|server| server.role != ServerRole::Unreachable);
            let nodes = if is_led { with_agents(client.call(&ListNodes).await?) } else { Vec::new() };
            let agents = BTreeSet::from_iter(
                nodes.iter().map(|node| simulator.clone().unwrap_or(Daemon::Agent(node.name.clone()))),
            );
            if simulator.is_none() {
                let is_new = |node: &&Node| !self.has_config(&Daemon::Agent(node.name.clone()));
                self.start_agents(nodes.iter().filter(is_new))?;
            }
            // Only the agents of listed nodes are needed. The agent of a removed node is refused, and exits.
            let mut needed = status.servers.iter().map(|server| Daemon::Server(server.id)).chain(agents);
            if let Some(dead) = needed.find(|daemon| self.pid(daemon).is_none()) {
                return Err(self.failure(&dead));
            }
            let has_shards =
                status.servers.iter().any(|server| !server.shards.is_empty()) || nodes.len() <= 1;
            if is_led && has_shards && nodes.iter().all(|node| node.state != NodeState::Down) {
                return Ok(nodes);
            }
            // A very large cluster takes longer, so the time starts again whenever more nodes have come up.
            let up = nodes.iter().filter(|node| node.state != NodeState::Down).count();
            if up > most_up {
                most_up = up;
                deadline = Instant::now() + START_TIMEOUT;
            }
            if Instant::now() > deadline {
                bail!("the cluster did not come up within {} seconds", START_TIMEOUT.as_secs());
            }
            // Poll a large cluster less often, because listing its nodes slows down the agents that are
            // joining.
            tokio::time::sleep(POLL * (1 + nodes.len() as u32 / 256)).await;
        }
    }

    /// Starts an agent for each node that is added to the cluster, beyond the `known` nodes. It returns only
    /// on an error.
    pub async fn start_added_nodes(&self, mut known: Vec<Node>) -> Result<Infallible> {
        if self.simulator().is_some() {
            return std::future::pending().await;
        }
        let client = self.client()?;
        let mut known_size = None;
        loop {
            tokio::time::sleep(NODE_POLL).await;
            // Listing the nodes is slow, so it is done only when the counts of vertices or nodes have
            // changed.
            let size = Some(client.call_without_timeout(&CountJobs).await?.machine);
            if size == known_size {
                continue;
            }
            known_size = size;
            let nodes = with_agents(client.call_without_timeout(&ListNodes).await?);
            let old: BTreeSet<&str> = known.iter().map(|node| &*node.name).collect();
            let lacks_agent = |node: &&Node| self.pid(&Daemon::Agent(node.name.clone())).is_none();
            self.start_agents(nodes.iter().filter(|node| !old.contains(&*node.name)).filter(lacks_agent))?;
            known = nodes;
        }
    }

    fn start_agents<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Result<()> {
        for node in nodes {
            let agent = Daemon::Agent(node.name.clone());
            if !self.has_config(&agent) {
                layout::add_node(&self.dir, &node.name, node.rack.as_deref())?;
            }
            self.spawn(&agent)?;
        }
        Ok(())
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        let all = self.daemons();
        for signal in [Signal::TERM, Signal::KILL] {
            for pid in all.iter().filter_map(|daemon| self.pid(daemon)) {
                let _ = kill_process(pid, signal);
                // A drill may have frozen the daemon, which then acts on SIGTERM only once it is continued.
                let _ = kill_process(pid, Signal::CONT);
            }
            self.await_exit(&all);
        }
        // Jobs keep running after their agents stop. `berth agent --reap` finds them in an agent's records
        // and kills them.
        for agent in all.iter().filter(|daemon| matches!(daemon, Daemon::Agent(_))) {
            let has_records = |kind| {
                fs::read_dir(self.dir.join(format!("{agent}/{kind}")))
                    .is_ok_and(|mut records| records.next().is_some())
            };
            if has_records("attempts") || has_records("teardowns") {
                let mut reap = Command::new(&self.program);
                let _ =
                    reap.args(["agent", "--reap", "--config"]).arg(agent.file(&self.dir, "toml")).output();
            }
        }
    }
}

/// Leaves out the nodes of Kubernetes, which have no agents.
fn with_agents(mut nodes: Vec<Node>) -> Vec<Node> {
    nodes.retain(|node| !node.is_kubernetes());
    nodes
}
