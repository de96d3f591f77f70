//! `berth cluster init`: writes the files with which the first server founds a new cluster.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use berth_net::config::{Certificates, ServerAddress};
use berth_net::{Authority, CertIdentity, Role};
use berth_sched::formats::graph::Uniform;
use berth_server::graph_file::read_cluster_graph;
use clap::Args;
use toml::Table;

use super::config_options::{ConfigOptions, SERVER_PORT};
use super::daemon_files::{CLIENT_CONFIG, DaemonFiles, SYSTEM_DIR};
use crate::cli::common::files::{MAX_GRAPH_MIB, read_file};
use crate::cli::common::print::say;

/// Make a new cluster's certificate authority, its admin's certificate and its first server's config
#[derive(Args)]
pub(crate) struct Init {
    /// The directory to write the files to
    #[arg(long, default_value = SYSTEM_DIR)]
    dir: PathBuf,
    /// A graph file of the machine [default: none; each node is added as its agent joins]
    #[arg(long, value_name = "FILE")]
    resources: Option<PathBuf>,
    #[command(flatten)]
    config_options: ConfigOptions,
}

impl Init {
    pub(crate) fn run(self) -> Result<()> {
        let files = DaemonFiles::new(&self.dir.join("server.toml"))?;
        let names =
            ["server.toml", "server.pem", "server-authority.pem", "admin.pem", "inventory", CLIENT_CONFIG];
        if let Some(taken) = names.map(|name| files.file(name)).iter().find(|path| path.exists()) {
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
        let (address, mut keys) = self.config_options.keys(None, SERVER_PORT)?;
        keys.insert("resources".into(), "inventory".into());
        let authority = Authority::generate()?;
        let servers = [ServerAddress { id: 1, address }];
        let identity = CertIdentity::from(Role::Server(1)).lasting(Certificates::default().lifetime);
        let config = files.write(&authority.credentials(&identity)?, Some(&authority), &servers, keys)?;
        std::fs::write(files.file("inventory"), inventory)?;
        let admin = CertIdentity::from(Role::Admin).lasting(config.certificates.admin_lifetime);
        authority.credentials(&admin)?.save(&files.file("admin.pem"))?;
        files.write_for_clients(Path::new("admin.pem"), &servers, Table::new())?;
        let server = files.config.display();
        let client = files.file(CLIENT_CONFIG);
        say(format_args!(
            "start the first server with `berth server --config {server}`; with {} you are its admin, and \
             `berth cluster token` lets others in",
            client.display()
        ));
        Ok(())
    }
}
