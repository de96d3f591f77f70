//! The flags that `berth cluster init` and `--join` share, and the keys that they put in a daemon's config.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use berth_net::config::{AGENT_PORT, Config, Setting, has_port};
use clap::Args;
use toml::Table;

use super::daemon_files::path_value;

pub(super) const SERVER_PORT: u16 = 7464;

/// The flags that go into a new daemon's config.
#[derive(Args)]
pub(crate) struct ConfigOptions {
    /// How other hosts reach the daemon: HOST:PORT for a server, and HOST for an agent [default: this host's
    /// name, with port 7464 for a server and 7463 for an agent]
    #[arg(long, value_name = "ADDRESS")]
    address: Option<String>,
    /// Where the daemon keeps its state [default: beside its config, or in /var/lib/berth if the config is
    /// under /etc]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// Set a config key, as in nodes.grace=1m; if a config is being written, the key is saved in it
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub(super) settings: Vec<Setting>,
}

pub(super) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The address that a daemon reached at `host` listens on. A host's name may resolve to loopback on that host
/// itself, so for any name but `localhost` this is every interface.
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

impl ConfigOptions {
    /// Returns the address at which others reach the daemon, and the keys to set in its config. `old` is its
    /// config so far. `default_port` is 0 for an agent, whose address has no port.
    pub(super) fn keys(&self, old: Option<&Config>, default_port: u16) -> Result<(String, Table)> {
        let given =
            self.address.clone().or(old.and_then(|old| old.address.clone())).unwrap_or_else(host_name);
        let (host, port) = match given.rsplit_once(':') {
            Some((host, port)) if has_port(&given) => (host, port.parse()?),
            _ => (&*given, default_port),
        };
        ensure!(
            !host.is_empty() && (!host.contains(':') || host.ends_with(']')),
            "`{given}` is not an address; write it like head1:{SERVER_PORT}, 10.0.0.1:{SERVER_PORT} or [fd00::1]:{SERVER_PORT}"
        );
        let address = if default_port == 0 { host.to_owned() } else { format!("{host}:{port}") };
        let mut keys = Table::from_iter([("address".into(), address.clone().into())]);
        if self.address.is_some() || old.is_none() {
            let mut listen = listen_on(host, port);
            // On loopback an agent keeps port 0, and so gets any free port, because several agents may share
            // that address.
            if port == 0 && !listen.ip().is_loopback() {
                listen.set_port(AGENT_PORT);
            }
            keys.insert("listen".into(), listen.to_string().into());
        }
        if let Some(dir) = &self.data_dir {
            keys.insert("data_dir".into(), path_value(&std::path::absolute(dir)?)?);
        }
        for setting in &self.settings {
            setting.apply(&mut keys);
        }
        Ok((address, keys))
    }
}
