//! A network for a local cluster that drops packets on demand.

mod firewall;
mod relay;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};

pub(crate) use self::firewall::Firewall;
use self::relay::Relay;
use crate::{Daemon, LocalCluster};

/// Which packets to drop.
#[derive(Clone, Debug)]
pub(crate) struct Damage<End = Daemon> {
    /// All that go from the first to the second.
    pub(crate) cuts: Vec<(End, End)>,
    /// And this many in a hundred of the rest.
    pub(crate) loss: u8,
}

impl<End> Default for Damage<End> {
    fn default() -> Self {
        Self { cuts: Vec::new(), loss: 0 }
    }
}

impl Damage {
    /// Cuts a daemon off from others, both ways.
    pub(crate) fn isolating(daemon: &Daemon, others: impl IntoIterator<Item = Daemon>) -> Self {
        let both_ways = |other: Daemon| [(daemon.clone(), other.clone()), (other, daemon.clone())];
        Self {
            cuts: others.into_iter().filter(|other| other != daemon).flat_map(both_ways).collect(),
            loss: 0,
        }
    }
}

enum Means {
    Relay(Relay),
    Firewall(Firewall),
}

pub(crate) struct Network {
    means: Means,
    /// Where each daemon listens, which is also where it calls from. Port 0 stands for any.
    addresses: BTreeMap<Daemon, SocketAddr>,
}

impl Network {
    /// Wires up a cluster that has not started. Without a firewall, all calls to its servers go through a relay.
    pub(crate) async fn wire(cluster: &LocalCluster, firewall: Option<Firewall>, seed: u64) -> Result<Self> {
        let mut means = firewall.map_or_else(|| Means::Relay(Relay::new(seed)), Means::Firewall);
        let mut addresses = BTreeMap::new();
        for (number, daemon) in (2..).zip(cluster.daemons()) {
            let mut own = SocketAddr::from((Ipv4Addr::new(127, 0, 0, number), 0));
            if let Daemon::Server(id) = daemon {
                let member = cluster.config().servers.iter().find(|member| member.id == id);
                let public: SocketAddr = member.context("a server is not in the config")?.address.parse()?;
                match &mut means {
                    Means::Firewall(_) => own = public,
                    // While the relay has the public port, no other cluster picks that number.
                    Means::Relay(relay) => {
                        own.set_port(public.port());
                        relay.forward(public, own).await.context("cannot start the relay")?;
                    }
                }
            }
            cluster.set_listen(&daemon, own)?;
            addresses.insert(daemon, own);
        }
        Ok(Self { means, addresses })
    }

    pub(crate) fn name(&self) -> &'static str {
        match self.means {
            Means::Relay(_) => "a UDP relay",
            Means::Firewall(_) => "nftables in a network namespace",
        }
    }

    /// Replaces whatever damage there was.
    pub(crate) fn set(&self, Damage { cuts, loss }: &Damage) -> Result<()> {
        let cuts = cuts.iter().map(|(from, to)| (self.addresses[from], self.addresses[to])).collect();
        let damage = Damage { cuts, loss: *loss };
        match &self.means {
            Means::Relay(relay) => relay.set(damage),
            Means::Firewall(firewall) => firewall.set(&damage)?,
        }
        Ok(())
    }

    /// How many packets it has dropped in all.
    pub(crate) fn dropped(&self) -> Result<u64> {
        match &self.means {
            Means::Relay(relay) => Ok(relay.dropped()),
            Means::Firewall(firewall) => firewall.dropped(),
        }
    }
}
