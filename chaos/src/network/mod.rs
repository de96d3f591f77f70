//! A network for a local cluster that drops packets on demand.
//!
//! `firewall.rs` does that with nftables, which needs root. `relay.rs` does it without privileges, by
//! forwarding the servers' traffic through this process.

mod firewall;
mod relay;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

pub(crate) use self::firewall::Firewall;
use self::relay::Relay;
use crate::{Daemon, LocalCluster};

/// Which packets to drop. `End` identifies a sender or a receiver: a daemon, or its address.
#[derive(Clone, Debug)]
pub(crate) struct NetworkFault<End = Daemon> {
    /// For each pair, every packet from the first to the second is dropped.
    pub(crate) cuts: Vec<(End, End)>,
    /// The percentage of all other packets to drop at random.
    pub(crate) loss: u8,
}

impl<End> Default for NetworkFault<End> {
    fn default() -> Self {
        Self { cuts: Vec::new(), loss: 0 }
    }
}

impl NetworkFault {
    /// Cuts a daemon off from each of `others`, in both directions.
    pub(crate) fn isolating(daemon: &Daemon, others: impl IntoIterator<Item = Daemon>) -> Self {
        let both_ways = |other: Daemon| [(daemon.clone(), other.clone()), (other, daemon.clone())];
        Self {
            cuts: others.into_iter().filter(|other| other != daemon).flat_map(both_ways).collect(),
            loss: 0,
        }
    }
}

/// The mechanism that drops the packets.
enum Backend {
    Relay(Relay),
    Firewall(Firewall),
}

pub(crate) struct Network {
    backend: Backend,
    /// The address that each daemon listens on, which is also the source of its calls. Port 0 stands for any
    /// port.
    addresses: BTreeMap<Daemon, SocketAddr>,
}

impl Network {
    /// Gives each daemon of a cluster that has not started an address by which its packets can be recognized.
    /// Without a firewall, all calls to the servers go through a relay.
    pub(crate) async fn wire(cluster: &LocalCluster, firewall: Option<Firewall>, seed: u64) -> Result<Self> {
        let mut backend = firewall.map_or_else(|| Backend::Relay(Relay::new(seed)), Backend::Firewall);
        let mut addresses = BTreeMap::new();
        for (number, daemon) in (2..).zip(cluster.daemons()) {
            let mut address = SocketAddr::from((Ipv4Addr::new(127, 0, 0, number), 0));
            if let Daemon::Server(id) = daemon {
                let server = cluster.config().servers.iter().find(|server| server.id == id);
                let public: SocketAddr = server.context("a server is not in the config")?.address.parse()?;
                match &mut backend {
                    Backend::Firewall(_) => address = public,
                    // The server uses the same port number on its private address. No other cluster picks
                    // that number while the relay is bound to it.
                    Backend::Relay(relay) => {
                        address.set_port(public.port());
                        relay.forward(public, address).await.context("cannot start the relay")?;
                    }
                }
            }
            cluster.set_listen(&daemon, address)?;
            addresses.insert(daemon, address);
        }
        Ok(Self { backend, addresses })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.backend {
            Backend::Relay(_) => "a UDP relay",
            Backend::Firewall(_) => "nftables in a network namespace",
        }
    }

    /// Replaces the current fault. The default value heals the network.
    pub(crate) fn set(&self, NetworkFault { cuts, loss }: &NetworkFault) -> Result<()> {
        let cuts = cuts.iter().map(|(from, to)| (self.addresses[from], self.addresses[to])).collect();
        let network_fault = NetworkFault { cuts, loss: *loss };
        match &self.backend {
            Backend::Relay(relay) => relay.set(network_fault),
            Backend::Firewall(firewall) => firewall.set(&network_fault)?,
        }
        Ok(())
    }

    /// The number of packets that have been dropped since the network was set up.
    pub(crate) fn dropped(&self) -> Result<u64> {
        match &self.backend {
            Backend::Relay(relay) => Ok(relay.dropped()),
            Backend::Firewall(firewall) => firewall.dropped(),
        }
    }
}
