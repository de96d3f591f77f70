//! Writes a local cluster's directory: certificates, configs and the inventory.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_net::config::{Config, Setting};
use berth_net::{Authority, CertIdentity, Role, Uids};
use berth_sched::graph::{Graph, Inventory};
use toml::Table;

use crate::Daemon;

/// The file name of the admin's config.
pub(crate) const CLIENT_CONFIG: &str = "berth.toml";
/// The name of the daemon that simulates every node's agent.
pub(crate) const SIMULATOR: &str = "simulated-agents";
const INVENTORY: &str = "resources";
const AUTHORITY: &str = "tls/authority.key";
/// The entries of the cluster's directory that belong to no daemon. No node may have one of these names.
const CLUSTER_FILES: [&str; 3] = [INVENTORY, "ssd", "tls"];
/// The most nodes of a cluster that is not simulated, where each node's agent is a process.
const MAX_AGENTS: usize = 1024;
/// The ports for servers. They are below the range that the kernel assigns automatically, so that a server's
/// port is not taken while it is down.
const PORTS: std::ops::Range<u128> = 10_000..30_000;

/// What a new local cluster is made of.
#[derive(Default)]
pub struct ClusterSpec {
    pub servers: u64,
    /// The contents of a graph file.
    pub resources: Vec<u8>,
    /// Config settings for every daemon.
    pub settings: Vec<Setting>,
    /// Whether one process simulates every node's agent, in which case no task really runs.
    pub is_simulated: bool,
}

/// Creates the cluster's files in `dir` unless they exist, applies the spec's settings to every daemon, and
/// returns the admin's config.
pub(crate) fn prepare(dir: &Path, spec: &ClusterSpec) -> Result<Config> {
    if let Some(setting) = spec.settings.iter().find(|setting| !setting.is_shared()) {
        bail!("{setting} cannot hold for every daemon; set only keys like SECTION.KEY=VALUE here");
    }
    if !dir.join(CLIENT_CONFIG).exists() {
        create(dir, spec).with_context(|| format!("cannot set up a cluster in {}", dir.display()))?;
    }
    let config = Config::load(&dir.join(CLIENT_CONFIG))?;
    if spec.settings.is_empty() {
        return Ok(config);
    }
    for daemon in daemons(dir) {
        let path = daemon.file(dir, "toml");
        let mut table = read_table(&path)?;
        for setting in &spec.settings {
            setting.apply(&mut table);
        }
        Config::parse(&table.to_string(), dir).map_err(|error| anyhow!(error.message))?;
        fs::write(path, table.to_string())?;
    }
    Ok(config)
}

pub(crate) fn read_table(path: &Path) -> Result<Table> {
    fs::read_to_string(path)?.parse().with_context(|| path.display().to_string())
}

/// Every daemon that has a certificate, servers first.
pub(crate) fn daemons(dir: &Path) -> Vec<Daemon> {
    let files = fs::read_dir(dir.join("tls")).into_iter().flatten().flatten();
    let names = files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".pem")?.to_owned()));
    let daemon = |name: String| {
        name.strip_prefix("server-")
            .and_then(|id| id.parse().ok())
            .map_or(Daemon::Agent(name), Daemon::Server)
    };
    let mut daemons: Vec<Daemon> = names.filter(|name| name != "berth").map(daemon).collect();
    daemons.sort();
    daemons
}

/// Writes the files of a new cluster. It first checks that their names are free.
fn create(dir: &Path, spec: &ClusterSpec) -> Result<()> {
    let graph = Graph::new(Inventory::parse(&spec.resources)?).map_err(anyhow::Error::msg)?;
    graph.check_node_names().map_err(anyhow::Error::msg)?;
    // The name and the rack of each node that gets an agent process.
    let mut nodes = Vec::new();
    if !spec.is_simulated {
        for node in graph.nodes() {
            nodes.push((graph[node].name(), graph.rack_of(node).map(|rack| graph[rack].name())));
        }
    }
    ensure!(
        nodes.len() <= MAX_AGENTS,
        "{} nodes would need as many agent processes; the limit is {MAX_AGENTS}, or use --simulated",
        nodes.len()
    );
    let daemons = (1..=spec.servers)
        .map(Daemon::Server)
        .chain(nodes.iter().map(|(name, _)| Daemon::Agent(name.clone())));
    for daemon in daemons {
        check_name_is_free(dir, &daemon)?;
    }
    for name in CLUSTER_FILES {
        check_absent(&dir.join(name))?;
    }

    fs::DirBuilder::new().mode(0o700).create(dir.join("tls"))?;
    fs::write(dir.join(INVENTORY), &spec.resources)?;
    let authority = Authority::generate()?;
    authority.save(&dir.join(AUTHORITY))?;
    let sockets = (1..=spec.servers).map(|id| Ok((id, free_port()?))).collect::<Result<Vec<_>>>()?;
    let mut servers = String::new();
    for (id, socket) in &sockets {
        servers += &format!("[[servers]]\nid = {id}\naddress = \"{}\"\n", socket.local_addr()?);
    }
    let mut common: Table = servers.parse()?;
    for &(id, _) in &sockets {
        let mut config = common.clone();
        config.insert("resources".into(), INVENTORY.into());
        config.insert("authority".into(), AUTHORITY.into());
        write_config(dir, &authority, Role::Server(id), config)?;
    }
    for (name, rack) in &nodes {
        add_node(dir, name, rack.as_deref())?;
    }
    if spec.is_simulated {
        check_absent(&Daemon::Agent(SIMULATOR.into()).file(dir, "toml"))?;
        write_config(dir, &authority, Role::Simulator, common.clone())?;
    }
    // Other users of this host cannot read the admin's key, so they call through the first agent's socket.
    if let Some((name, _)) = nodes.first() {
        common.insert("socket".into(), format!("{name}.sock").into());
    }
    // The admin's config is written last, because its presence marks a complete cluster.
    write_config(dir, &authority, Role::Admin, common)
}

/// Writes a node's certificate and config, with the settings that the servers have.
pub(crate) fn add_node(dir: &Path, name: &str, rack: Option<&str>) -> Result<()> {
    check_name_is_free(dir, &Daemon::Agent(name.to_owned()))?;
    let mut config = read_table(&Daemon::Server(1).file(dir, "toml"))?;
    config.retain(|key, _| !["resources", "authority", "listen"].contains(&key));
    config.insert("socket".into(), format!("{name}.sock").into());
    // The nodes of a local cluster are made up, so their hardware need not match this host's.
    "nodes.check_hardware=false".parse::<Setting>().map_err(anyhow::Error::msg)?.apply(&mut config);
    if let Some(rack) = rack {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' };
        let storage = format!("ssd/{}", rack.chars().map(plain).collect::<String>());
        fs::DirBuilder::new().recursive(true).mode(0o755).create(dir.join(&storage))?;
        config.insert("ssd_dir".into(), storage.into());
    }
    write_config(dir, &Authority::load(&dir.join(AUTHORITY))?, Role::Agent(name.to_owned()), config)
}

/// Issues a certificate for `role`, and writes it together with a config that refers to it.
fn write_config(dir: &Path, authority: &Authority, role: Role, mut config: Table) -> Result<()> {
    let name = match &role {
        Role::Server(id) => Daemon::Server(*id).to_string(),
        Role::Agent(node) => node.clone(),
        Role::Simulator => SIMULATOR.into(),
        _ => "berth".into(),
    };
    config.insert("credentials".into(), format!("tls/{name}.pem").into());
    if role != Role::Admin {
        config.extend([
            ("data_dir".into(), name.clone().into()),
            ("pid_file".into(), format!("{name}.pid").into()),
        ]);
    }
    let identity = CertIdentity { uids: Uids::everyone(), ..role.into() };
    authority.credentials(&identity)?.save(&dir.join(format!("tls/{name}.pem")))?;
    Ok(fs::write(dir.join(format!("{name}.toml")), config.to_string())?)
}

/// Checks that a new daemon's name is not reserved, and that none of its files exists.
fn check_name_is_free(dir: &Path, daemon: &Daemon) -> Result<()> {
    if let Daemon::Agent(name) = daemon {
        let taken = CLUSTER_FILES.contains(&&**name)
            || ["berth", SIMULATOR].contains(&&**name)
            || name.starts_with("server-");
        ensure!(!taken, "a local cluster uses the name `{name}` for its own files; rename that node");
    }
    for extension in ["toml", "pid", "log", "sock"] {
        check_absent(&daemon.file(dir, extension))?;
    }
    check_absent(&dir.join(daemon.to_string()))
}

fn check_absent(path: &Path) -> Result<()> {
    ensure!(path.symlink_metadata().is_err(), "{} is in the way; choose an empty directory", path.display());
    Ok(())
}

/// Binds a random port in [`PORTS`]. The port stays reserved until the socket is dropped.
fn free_port() -> Result<UdpSocket> {
    for _ in 0..100 {
        let port = PORTS.start + uuid::Uuid::new_v4().as_u128() % (PORTS.end - PORTS.start);
        if let Ok(socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port as u16)) {
            return Ok(socket);
        }
    }
    bail!("no UDP port on 127.0.0.1 is free")
}
