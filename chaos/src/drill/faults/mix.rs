//! The `random-mix` drill: overlapping faults that the seed chooses. Nothing is expected of the cluster until
//! all of them are repaired.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::sleep;

use crate::Daemon;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, servers};
use crate::drill::until_true;
use crate::network::NetworkFault;

/// The number of faults in one round.
const FAULTS_PER_ROUND: usize = 12;
/// The most faults that are in force at the same time.
const MAX_AT_ONCE: usize = 3;

/// A fault that is in force.
#[derive(Clone, Copy)]
enum ActiveFault {
    Killed,
    Frozen,
    /// Cut off from all servers.
    Isolated,
    /// With a wrong clock.
    Skewed,
    FullDisk,
    /// A node whose agent, supervisor and tasks have all been killed.
    PoweredOff,
    /// Adds 10% to the packet loss of the whole network.
    Lossy,
}

const SERVER_FAULTS: [ActiveFault; 6] = [
    ActiveFault::Killed,
    ActiveFault::Frozen,
    ActiveFault::Isolated,
    ActiveFault::Skewed,
    ActiveFault::FullDisk,
    ActiveFault::Lossy,
];
const NODE_FAULTS: [ActiveFault; 4] =
    [ActiveFault::Killed, ActiveFault::Frozen, ActiveFault::Isolated, ActiveFault::PoweredOff];

struct Mix<'a> {
    cluster: &'a DrillCluster<'a>,
    rng: Rng,
    /// The faults that are in force. Each daemon has at most one.
    faults: Vec<(Daemon, ActiveFault)>,
}

pub(in crate::drill) async fn random_mix(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let mut mix = Mix { cluster, rng: cluster.rng(), faults: Vec::new() };
    for _ in 0..FAULTS_PER_ROUND {
        mix.inject().await?;
        sleep(Duration::from_millis(mix.rng.u64(100..900))).await;
        while mix.faults.len() == MAX_AT_ONCE || (!mix.faults.is_empty() && mix.rng.bool()) {
            mix.repair()?;
        }
    }
    while !mix.faults.is_empty() {
        mix.repair()?;
    }
    cluster.run_job(None).await
}

impl Mix<'_> {
    /// Injects a random fault into a daemon that has none. It picks a server two times out of three.
    async fn inject(&mut self) -> Result<()> {
        let cluster = self.cluster;
        let hits_server = self.rng.u8(..3) > 0;
        let mut candidates = cluster.local.daemons();
        candidates.retain(|daemon| matches!(daemon, Daemon::Server(_)) == hits_server);
        candidates.retain(|daemon| self.faults.iter().all(|(faulty, _)| faulty != daemon));
        // Fewer faults are in force than there are servers, so there is always a candidate.
        const { assert!(MAX_AT_ONCE <= SERVERS.len()) };
        let daemon = candidates.swap_remove(self.rng.usize(..candidates.len()));
        let possible = if hits_server { &SERVER_FAULTS[..] } else { &NODE_FAULTS[..] };
        let role = if hits_server { "a server" } else { "an agent" };
        let fault = possible[self.rng.usize(..possible.len())];
        self.faults.push((daemon.clone(), fault));
        match fault {
            ActiveFault::Killed => cluster.kill(&daemon, role).await,
            ActiveFault::Frozen => cluster.freeze(&daemon, role).await,
            ActiveFault::Isolated => self.start_dropping(format!("cut {daemon} off from the servers")).await,
            ActiveFault::Lossy => {
                self.start_dropping("the network drops 10% more of all packets".into()).await
            }
            ActiveFault::Skewed => {
                let minutes = self.rng.i64(-90..=90);
                cluster.timeline.fault(format!("set the clock of {daemon} off by {minutes:+} minutes"));
                cluster.set_clock(&daemon, minutes * 60)
            }
            ActiveFault::FullDisk => {
                // A server whose disk is full while it starts exits, as it should, so let it finish starting.
                cluster.await_answer(&daemon).await?;
                cluster.timeline.fault(format!("every write to disk by {daemon} fails"));
                cluster.set_disk(&daemon, false)
            }
            ActiveFault::PoweredOff => cluster.power_off(&daemon.to_string()).await,
        }
    }

    /// Repairs one of the faults in force, chosen at random.
    fn repair(&mut self) -> Result<()> {
        let cluster = self.cluster;
        let (daemon, fault) = self.faults.swap_remove(self.rng.usize(..self.faults.len()));
        let (text, done) = match fault {
            ActiveFault::Killed | ActiveFault::PoweredOff => return cluster.restart(&daemon),
            ActiveFault::Frozen => return cluster.thaw(&daemon),
            ActiveFault::Isolated => (format!("reconnected {daemon}"), self.update_network()),
            ActiveFault::Lossy => ("the network drops 10% fewer packets".into(), self.update_network()),
            ActiveFault::Skewed => {
                (format!("set the clock of {daemon} right"), cluster.set_clock(&daemon, 0))
            }
            ActiveFault::FullDisk => (format!("{daemon} has room again"), cluster.set_disk(&daemon, true)),
        };
        cluster.timeline.repair(text);
        done
    }

    /// Puts a new network fault into effect, and waits until it has dropped a packet.
    async fn start_dropping(&self, text: String) -> Result<()> {
        let network = self.cluster.network()?;
        let before = network.dropped()?;
        self.cluster.timeline.fault(text);
        self.update_network()?;
        // If every server has a fault, there may be no traffic to drop.
        let faulty_servers =
            self.faults.iter().filter(|(daemon, _)| matches!(daemon, Daemon::Server(_))).count();
        let may_be_quiet = faulty_servers == SERVERS.len();
        until_true("a packet is dropped", async || Ok(may_be_quiet || network.dropped()? > before)).await
    }

    /// Makes the network drop exactly the packets that the faults in force call for.
    fn update_network(&self) -> Result<()> {
        let mut network_fault = NetworkFault::default();
        for (daemon, fault) in &self.faults {
            match fault {
                ActiveFault::Isolated => {
                    network_fault.cuts.extend(NetworkFault::isolating(daemon, servers()).cuts)
                }
                ActiveFault::Lossy => network_fault.loss += 10,
                _ => {}
            }
        }
        self.cluster.network()?.set(&network_fault)
    }
}
