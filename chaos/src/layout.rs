//! Writes a local cluster's directory: certificates, configs and the inventory.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_net::config::Config;
use berth_net::{Authority, Role};
use berth_sched::graph::{Graph, Inventory};
use toml::{Table, Value};

use crate::Daemon;

pub(crate) const CLIENT_CONFIG: &str = "berth.toml";
const INVENTORY: &str = "resources";
/// Each agent is a process.
const MAX_AGENTS: usize = 1024;
/// Below the ports that the kernel hands out, so that none is taken while its server is down.
const PORTS: std::ops::Range<u128> = 10_000..30_000;

/// What a new local cluster is made of.
pub struct Blueprint {
    pub servers: u64,
    /// The contents of a graph file.
    pub resources: Vec<u8>,
    pub settings: Vec<Setting>,
}

/// One `section.key=value` override of the config.
#[derive(Clone, Debug)]
pub struct Setting {
    section: String,
    key: String,
    value: Value,
}

impl std::str::FromStr for Setting {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.split_once('=').and_then(|(key, value)| Some((key.trim().split_once('.')?, value)));
        let ((section, key), text) =
            parts.context("write it as SECTION.KEY=VALUE, as in queue.policy=fcfs")?;
        let value = match text.parse() {
            Ok(flag) => Value::Boolean(flag),
            // A hook is named from where the user stands, not from the cluster's directory.
            Err(_)
                if section == "hooks" && ["prolog", "epilog", "ssd_setup", "ssd_teardown"].contains(&key) =>
            {
                let path = std::path::absolute(text)?;
                let runnable = path
                    .metadata()
                    .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0);
                ensure!(runnable, "{} is not an executable file", path.display());
                path.to_str().context("the path is not UTF-8")?.into()
            }
            Err(_) => text.into(),
        };
        let setting = Self { section: section.to_owned(), key: key.to_owned(), value };
        let mut trial: Table =
            "credentials = ''\nservers = [{ id = 1, address = 'a:1' }]\nhooks.ssd_teardown = ''".parse()?;
        setting.apply(&mut trial);
        Config::parse(&trial.to_string(), Path::new("")).map_err(|error| anyhow!(error.message))?;
        Ok(setting)
    }
}

impl Setting {
    fn apply(&self, config: &mut Table) {
        let mut section = config
            .remove(&self.section)
            .and_then(|section| section.try_into::<Table>().ok())
            .unwrap_or_default();
        section.insert(self.key.clone(), self.value.clone());
        config.insert(self.section.clone(), section.into());
    }
}

/// Creates the cluster in `dir`, or applies the settings to the one that is there.
pub(crate) fn prepare(dir: &Path, blueprint: &Blueprint) -> Result<(Config, Graph)> {
    let resuming = dir.join(CLIENT_CONFIG).exists();
    let graph = match resuming {
        true => read_graph(
            &fs::read(dir.join(INVENTORY)).with_context(|| format!("cannot resume {}", dir.display()))?,
        )?,
        false => read_graph(&blueprint.resources)?,
    };
    if !resuming {
        create(dir, blueprint, &graph)
            .with_context(|| format!("cannot set up a cluster in {}", dir.display()))?;
    }
    let config = Config::load(&dir.join(CLIENT_CONFIG))?;
    for daemon in Daemon::all(&config, &graph).iter().filter(|_| !blueprint.settings.is_empty()) {
        let path = daemon.file(dir, "toml");
        let mut table: Table =
            fs::read_to_string(&path)?.parse().with_context(|| path.display().to_string())?;
        blueprint.settings.iter().for_each(|setting| setting.apply(&mut table));
        Config::parse(&table.to_string(), dir).map_err(|error| anyhow!(error.message))?;
        fs::write(path, table.to_string())?;
    }
    Ok((config, graph))
}

fn read_graph(bytes: &[u8]) -> Result<Graph> {
    let graph = Graph::new(Inventory::parse(bytes)?).map_err(anyhow::Error::msg)?;
    graph.check_node_names().map_err(anyhow::Error::msg)?;
    let nodes = graph.nodes().count();
    ensure!(
        nodes <= MAX_AGENTS,
        "{nodes} nodes would need as many agent processes; a local cluster may have {MAX_AGENTS}"
    );
    for name in graph.nodes().map(|node| graph[node].name()) {
        let taken =
            ["berth", INVENTORY, "bin", "ssd", "tls"].contains(&&*name) || name.starts_with("server-");
        ensure!(!taken, "a local cluster uses the name `{name}` for its own files; rename that node");
    }
    Ok(graph)
}

fn create(dir: &Path, blueprint: &Blueprint, graph: &Graph) -> Result<()> {
    fs::create_dir_all(dir.join("tls"))?;
    fs::write(dir.join(INVENTORY), &blueprint.resources)?;
    let authority = Authority::generate()?;
    let sockets = (1..=blueprint.servers).map(|id| Ok((id, free_port()?))).collect::<Result<Vec<_>>>()?;
    let mut servers = String::new();
    for (id, socket) in &sockets {
        servers += &format!("\n[[servers]]\nid = {id}\naddress = \"{}\"\n", socket.local_addr()?);
    }
    let write = |name: &str, role: Role, keys: String| -> Result<()> {
        authority.issue(&role, &dir.join(format!("tls/{name}.pem")))?;
        Ok(fs::write(
            dir.join(format!("{name}.toml")),
            format!("credentials = \"tls/{name}.pem\"\n{keys}{servers}"),
        )?)
    };
    let daemon_keys = |name: &str| format!("data_dir = \"{name}\"\npid_file = \"{name}.pid\"\n");
    for &(id, _) in &sockets {
        let name = Daemon::Server(id).to_string();
        write(&name, Role::Server(id), format!("{}resources = \"{INVENTORY}\"\n", daemon_keys(&name)))?;
    }
    for node in graph.nodes() {
        let name = graph[node].name();
        let mut keys = daemon_keys(&name);
        if let Some(rack) = graph.rack_of(node) {
            let plain = |c: char| if c.is_ascii_alphanumeric() || "-_".contains(c) { c } else { '_' };
            let mut storage: String = graph.shard_name(graph.shard_of(rack)).chars().map(plain).collect();
            // A rack that is the root of its graph is not a shard, and so has no such name.
            storage.extend(storage.is_empty().then_some('_'));
            let storage = PathBuf::from("ssd").join(storage);
            fs::create_dir_all(dir.join(&storage))?;
            keys += &format!("ssd_dir = \"{}\"\n", storage.display());
        }
        write(&name, Role::Agent(name.clone()), keys)?;
    }
    // Last, because its presence marks a complete cluster.
    write("berth", Role::Admin, String::new())
}

fn free_port() -> Result<UdpSocket> {
    for _ in 0..100 {
        let port = PORTS.start + uuid::Uuid::new_v4().as_u128() % (PORTS.end - PORTS.start);
        if let Ok(socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port as u16)) {
            return Ok(socket);
        }
    }
    bail!("no UDP port on 127.0.0.1 is free")
}
