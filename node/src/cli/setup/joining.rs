//! Founding a cluster, and joining one with a token.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use berth_agent::daemon::LocalHardware;
use berth_net::api::joining::{Join, JoinReply, JoinToken, Joiner};
use berth_net::config::{AGENT_PORT, Certificates, Config, ServerAddress, Setting, has_port};
use berth_net::{Authority, CertIdentity, Client, Credentials, Key, Role};
use berth_sched::formats::graph::Uniform;
use berth_server::graph_file::read_cluster_graph;
use clap::Args;
use toml::Table;
use uuid::Uuid;

use super::daemon_files::{CLIENT_CONFIG, DaemonFiles, SYSTEM_DIR, text};
use crate::cli::common::files::{MAX_GRAPH_MIB, read_file};
use crate::cli::say;
use crate::daemon::block_on;

const PORT: u16 = 7464;

/// Make a new cluster's certificate authority, its admin's certificate and its first server's config
#[derive(Args)]
pub(crate) struct Init {
    /// Where to write them
    #[arg(long, default_value = SYSTEM_DIR)]
    dir: PathBuf,
    /// A graph file of the machine [default: none; each node is added as its agent joins]
    #[arg(long, value_name = "FILE")]
    resources: Option<PathBuf>,
    #[command(flatten)]
    placing: Placing,
}

/// What goes into a new daemon's config.
#[derive(Args)]
pub(crate) struct Placing {
    /// How others reach it: HOST:PORT for a server, and HOST for an agent [default: this host's name, with port 7464 for a server and 7463 for an agent]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<String>,
    /// Where to keep its state [default: beside its config, or in /var/lib/berth if that is under /etc]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Set a config key, as in nodes.grace=1m; a new config keeps it
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
}

#[derive(Args)]
#[command(group = clap::ArgGroup::new("first-time").args(["address", "data_dir"]).multiple(true).requires("join"))]
pub(crate) struct Joining {
    /// First join the cluster and write the config, with a token from `berth cluster token`, or @FILE that holds one
    #[arg(long, value_name = "TOKEN", env = "BERTH_JOIN", hide_env_values = true)]
    join: Option<String>,
    /// Exit once it has joined, so that a service manager can start it
    #[arg(long, requires = "join")]
    pub(crate) join_only: bool,
    #[command(flatten)]
    placing: Placing,
}

#[derive(Args)]
pub(crate) struct NodeOptions {
    /// The node's name [default: this host's]
    #[arg(long, requires = "join")]
    name: Option<String>,
    /// Its rack, if the inventory lacks the node
    #[arg(long, requires = "join")]
    rack: Option<String>,
    /// Where its rack's storage is mounted
    #[arg(long, value_name = "DIR", requires = "join")]
    ssd_dir: Option<PathBuf>,
}

fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// A name may resolve to loopback on its own host, so a daemon that has one listens on every interface.
fn listen_on(host: &str, port: u16) -> SocketAddr {
    match host.trim_matches(['[', ']']).parse() {
        Ok(ip) => SocketAddr::new(ip, port),
        Err(_) if host == "localhost" => (Ipv4Addr::LOCALHOST, port).into(),
        Err(_) if std::net::UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok() => {
            (Ipv6Addr::UNSPECIFIED, port).into()
        }
        Err(_) => (Ipv4Addr::UNSPECIFIED, port).into(),
    }
}

impl Placing {
    /// Its address, and its keys.
    fn keys(&self, old: Option<&Config>, usual_port: u16) -> Result<(String, Table)> {
        let given =
            self.address.clone().or(old.and_then(|old| old.address.clone())).unwrap_or_else(host_name);
        let (host, port) = match given.rsplit_once(':').filter(|_| has_port(&given)) {
            Some((host, port)) => (host, port.parse()?),
            None => (&*given, usual_port),
        };
        ensure!(
            !host.is_empty() && (!host.contains(':') || host.ends_with(']')),
            "`{given}` is not an address; write it like head1:{PORT}, 10.0.0.1:{PORT} or [fd00::1]:{PORT}"
        );
        let address = if usual_port == 0 { host.to_owned() } else { format!("{host}:{port}") };
        let mut keys = Table::from_iter([("address".into(), address.clone().into())]);
        if self.address.is_some() || old.is_none() {
            let mut listen = listen_on(host, port);
            // Several agents may share a loopback address.
            if port == 0 && !listen.ip().is_loopback() {
                listen.set_port(AGENT_PORT);
            }
            keys.insert("listen".into(), listen.to_string().into());
        }
        if let Some(dir) = &self.data_dir {
            keys.insert("data_dir".into(), text(&std::path::absolute(dir)?)?);
        }
        for setting in self.settings.iter() {
            setting.apply(&mut keys);
        }
        Ok((address, keys))
    }
}

impl Init {
    pub(crate) fn run(self) -> Result<()> {
        let home = DaemonFiles::new(&self.dir.join("server.toml"))?;
        let own =
            ["server.toml", "server.pem", "server-authority.pem", "admin.pem", "inventory", CLIENT_CONFIG];
        if let Some(taken) = own.map(|name| home.file(name)).iter().find(|path| path.exists()) {
            bail!("{} is in the way; to found another cluster, choose another --dir", taken.display());
        }
        let inventory = match &self.resources {
            Some(path) => {
                ensure!(!path.exists() || path.is_file(), "{} is not a regular file", path.display());
                read_cluster_graph(path)?.check_node_names().map_err(anyhow::Error::msg)?;
                read_file(path, MAX_GRAPH_MIB)?
            }
            None => Uniform { racks: 0, nodes: 0, cores: 1, gpus: 0, memory: 0, ssd: 0 }.to_toml().into(),
        };
        let (address, mut keys) = self.placing.keys(None, PORT)?;
        keys.insert("resources".into(), "inventory".into());
        let authority = Authority::generate()?;
        let servers = [ServerAddress { id: 1, address }];
        let identity = CertIdentity::from(Role::Server(1)).lasting(Certificates::default().lifetime);
        let config = home.write(&authority.credentials(&identity)?, Some(&authority), &servers, keys)?;
        std::fs::write(home.file("inventory"), inventory)?;
        let admin = CertIdentity::from(Role::Admin).lasting(config.certificates.admin_lifetime);
        authority.credentials(&admin)?.save(&home.file("admin.pem"))?;
        home.write_for_clients(Path::new("admin.pem"), &servers, Table::new())?;
        let server = home.config.display();
        let client = home.file(CLIENT_CONFIG);
        say(format_args!(
            "start the first server with `berth server --config {server}`; with {} you are its admin, and \
             `berth cluster token` lets others in",
            client.display()
        ));
        Ok(())
    }
}

impl Joining {
    pub(crate) fn is_asked(&self) -> bool {
        self.join.is_some()
    }

    pub(crate) fn settings(&self) -> &[Setting] {
        &self.placing.settings
    }

    /// Joins as a server, or as a node's agent. The same command line does for every later start.
    pub(crate) fn run(&self, config: &Path, node: Option<&NodeOptions>) -> Result<()> {
        let Some(given) = &self.join else { return Ok(()) };
        let listed = match given.strip_prefix('@') {
            Some(path) if !Path::new(path).exists() && config.exists() => {
                say(format_args!("there is no {path}, so it goes by {}", config.display()));
                return Ok(());
            }
            Some(path) => berth_sched::text::decode(&read_file(path.as_ref(), 1)?)?.into_owned(),
            None => given.clone(),
        };
        let tokens = JoinToken::parse_all(&listed).map_err(anyhow::Error::msg)?;
        let token = &tokens[0];
        let home = DaemonFiles::new(config)?;
        let old = home.existing()?;
        if let Some(old) = &old
            && is_member(old, token)?
        {
            say(format_args!("it has joined before, and goes by {}", config.display()));
            return Ok(());
        }
        ensure!(!token.credentials.identity().has_expired(), "the token has expired; ask for a new one");
        let (address, mut keys) = self.placing.keys(old.as_ref(), if node.is_some() { 0 } else { PORT })?;
        let joiner = match node {
            None => Joiner::Server { address },
            Some(NodeOptions { name, rack, ssd_dir }) => {
                if old.as_ref().is_none_or(|old| old.socket.is_none()) {
                    keys.entry("socket").or_insert_with(|| home.socket());
                }
                if let Some(dir) = ssd_dir {
                    ensure!(dir.is_dir(), "{} is not a directory", dir.display());
                    keys.insert("ssd_dir".into(), text(&std::path::absolute(dir)?)?);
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
        let config = home.write(&credentials, authority.as_ref(), &servers, keys)?;
        if let Some(socket) = config.socket.filter(|_| node.is_some()) {
            let keys = Table::from_iter([("socket".into(), text(&socket)?)]);
            home.write_for_clients(&config.credentials, &servers, keys)?;
        }
        say(format_args!("joined as {}; the config is {}", credentials.role(), home.config.display()));
        Ok(())
    }
}

/// Tries each token in turn, since a server's works only once.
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

/// Whether a daemon that has been here before can go on as it is.
fn is_member(config: &Config, token: &JoinToken) -> Result<bool> {
    if !config.credentials.exists() {
        return Ok(false);
    }
    let own = Credentials::load(&config.credentials)?;
    ensure!(
        own.cluster() == token.credentials.cluster(),
        "{} is of another cluster than the token; choose another --config",
        config.credentials.display()
    );
    let has_data = config.data_dir.as_deref().is_some_and(berth_raft::has_log);
    Ok(match own.role() {
        Role::Server(_) => has_data || !config.used_mark().exists(),
        Role::Admin => bail!("that config is the admin's; give the daemon its own file with --config"),
        // Another token may be the way back after a removal, or to other users.
        _ => {
            let own = own.identity();
            let offered = token.credentials.identity();
            let is_news = offered.epoch > own.epoch || offered.uids != own.uids;
            !own.has_expired() && (!is_news || offered.has_expired())
        }
    })
}
