//! Real server and agent processes on loopback.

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
const NODE_POLL: Duration = Duration::from_millis(250);
const POLL: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Daemon {
    Server(ServerId),
    Agent(String),
}

impl fmt::Display for Daemon {
    /// The name of its files.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Server(id) => write!(f, "server-{id}"),
            Self::Agent(node) => f.write_str(node),
        }
    }
}

impl Daemon {
    pub(crate) fn file(&self, dir: &Path, extension: &str) -> PathBuf {
        dir.join(format!("{self}.{extension}"))
    }
}

/// Dropping it stops every process that its pid files name.
pub struct LocalCluster {
    dir: PathBuf,
    program: PathBuf,
    config: Config,
    /// Keeps a second cluster out of the directory.
    _lock: File,
    _scratch: Option<tempfile::TempDir>,
}

impl LocalCluster {
    /// Starts `program`'s daemons in `dir`, resuming what is there, or else in a temporary directory.
    /// They end with the calling thread, however that ends.
    pub fn start(program: &Path, dir: Option<&Path>, spec: &ClusterSpec) -> Result<Self> {
        let cluster = Self::lay_out(program, dir, spec)?;
        for daemon in cluster.daemons().iter() {
            cluster.spawn(daemon)?;
        }
        Ok(cluster)
    }

    /// Writes its files, and starts nothing.
    pub(crate) fn lay_out(program: &Path, dir: Option<&Path>, spec: &ClusterSpec) -> Result<Self> {
        let scratch =
            dir.is_none().then(|| tempfile::Builder::new().prefix("berth-").tempdir()).transpose()?;
        let dir = std::path::absolute(
            dir.or(scratch.as_ref().map(|scratch| scratch.path())).unwrap_or(Path::new(".")),
        )?;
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

    /// The config that makes its holder admin.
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

    /// Sets where a daemon will listen, and so the address that it calls from.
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

    /// The same, with more in its environment.
    pub fn spawn_with(&self, daemon: &Daemon, variables: &[(&str, &Path)]) -> Result<()> {
        self.spawn_from(&self.program, daemon, variables)
    }

    /// The same, from another build of berth.
    pub(crate) fn spawn_from(
        &self,
        program: &Path,
        daemon: &Daemon,
        variables: &[(&str, &Path)],
    ) -> Result<()> {
        let log = File::options().create(true).append(true).open(daemon.file(&self.dir, "log"))?;
        let mut command = Command::new(program);
        // Its config has all its settings.
        Setting::variables().for_each(|(name, _)| _ = command.env_remove(name));
        let mut child = command
            .arg(if matches!(daemon, Daemon::Server(_)) { "server" } else { "agent" })
            .arg("--config")
            .arg(daemon.file(&self.dir, "toml"))
            .arg("--end-with-parent")
            .envs(variables.iter().copied())
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log)
            // Ctrl-C is for the user's command.
            .process_group(0)
            .spawn()
            .with_context(|| format!("cannot start {}", program.display()))?;
        let deadline = Instant::now() + START_TIMEOUT;
        while self.pid(daemon) != Some(Pid::from_child(&child)) {
            if child.try_wait()?.is_some() || Instant::now() > deadline {
                let _ = (child.kill(), child.wait());
                return Err(self.failure(daemon));
            }
            thread::sleep(Duration::from_millis(1));
        }
        // Reaped at once, a killed daemon is gone for `kill -0` too.
        thread::Builder::new().stack_size(64 << 10).spawn(move || child.wait())?;
        Ok(())
    }

    fn failure(&self, daemon: &Daemon) -> anyhow::Error {
        let log = fs::read_to_string(daemon.file(&self.dir, "log")).unwrap_or_default();
        anyhow::anyhow!("{daemon} did not start: {}", log.lines().last().unwrap_or("it left no message"))
    }

    /// A daemon locks its pid file, so a stale one never names some other process.
    pub fn pid(&self, daemon: &Daemon) -> Option<Pid> {
        let path = daemon.file(&self.dir, "pid");
        let pid = Pid::from_raw(fs::read_to_string(&path).ok()?.trim().parse::<i32>().ok()?.max(0))?;
        File::open(&path).ok()?.try_lock_shared().is_err().then_some(pid)
    }

    /// Sends SIGKILL, and returns once the process is gone.
    pub fn kill(&self, daemon: &Daemon) -> Result<()> {
        kill_process(self.running(daemon)?, Signal::KILL)?;
        self.await_exit(std::slice::from_ref(daemon));
        Ok(())
    }

    pub(crate) fn running(&self, daemon: &Daemon) -> Result<Pid> {
        self.pid(daemon).with_context(|| format!("{daemon} is not running"))
    }

    fn await_exit(&self, daemons: &[Daemon]) {
        let deadline = Instant::now() + STOP_TIMEOUT;
        while daemons.iter().any(|daemon| self.pid(daemon).is_some()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn simulator(&self) -> Option<Daemon> {
        Some(Daemon::Agent(SIMULATOR.into())).filter(|daemon| daemon.file(&self.dir, "toml").exists())
    }

    /// Waits for a leader, every server and every node, and returns the nodes.
    pub async fn ready(&self) -> Result<Vec<Node>> {
        let client = self.client()?;
        let deadline = Instant::now() + START_TIMEOUT;
        let simulator = self.simulator();
        loop {
            let status = client.status().await?;
            let led = status.leader.is_some()
                && status.servers.iter().all(|server| server.role != ServerRole::Unreachable);
            let nodes = if led { client.call(&ListNodes).await? } else { Vec::new() };
            let agents = BTreeSet::from_iter(
                nodes.iter().map(|node| simulator.clone().unwrap_or(Daemon::Agent(node.name.clone()))),
            );
            let lacks_config =
                |node: &&Node| !Daemon::Agent(node.name.clone()).file(&self.dir, "toml").exists();
            self.start_agents(nodes.iter().filter(|_| simulator.is_none()).filter(lacks_config))?;
            // The agent of a node that has been removed is refused, and rightly exits.
            let mut needed = status.servers.iter().map(|server| Daemon::Server(server.id)).chain(agents);
            if let Some(dead) = needed.find(|daemon| self.pid(daemon).is_none()) {
                return Err(self.failure(&dead));
            }
            let placed = status.servers.iter().any(|server| !server.shards.is_empty()) || nodes.len() <= 1;
            if led && placed && nodes.iter().all(|node| node.state != NodeState::Down) {
                return Ok(nodes);
            }
            if Instant::now() > deadline {
                bail!("the cluster did not come up within {} seconds", START_TIMEOUT.as_secs());
            }
            // A long listing takes the servers' time from the agents that are joining.
            tokio::time::sleep(POLL * (1 + nodes.len() as u32 / 256)).await;
        }
    }

    /// Starts an agent for each node that the machine gains over `known`. Returns only if it cannot.
    pub async fn start_added_nodes(&self, mut known: Vec<Node>) -> Result<Infallible> {
        if self.simulator().is_some() {
            return std::future::pending().await;
        }
        let client = self.client()?;
        let mut machine = None;
        loop {
            tokio::time::sleep(NODE_POLL).await;
            let now = Some(client.call_patiently(&CountJobs).await?.machine);
            if std::mem::replace(&mut machine, now) == now {
                continue;
            }
            let nodes = client.call_patiently(&ListNodes).await?;
            let old: BTreeSet<&str> = known.iter().map(|node| &*node.name).collect();
            let lacks_agent = |node: &&Node| self.pid(&Daemon::Agent(node.name.clone())).is_none();
            self.start_agents(nodes.iter().filter(|node| !old.contains(&*node.name)).filter(lacks_agent))?;
            known = nodes;
        }
    }

    fn start_agents<'a>(&self, nodes: impl Iterator<Item = &'a Node>) -> Result<()> {
        for node in nodes {
            let agent = Daemon::Agent(node.name.clone());
            if !agent.file(&self.dir, "toml").exists() {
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
                let _ = (kill_process(pid, signal), kill_process(pid, Signal::CONT));
            }
            self.await_exit(&all);
        }
        // Jobs outlive their agents, and only the agents' records name them.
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
