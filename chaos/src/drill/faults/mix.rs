//! Faults on top of one another, as a seed chooses them. Nothing is expected of the cluster until all are repaired.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use tokio::time::sleep;

use crate::Daemon;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, servers};
use crate::drill::until_true;
use crate::network::Damage;

const STRIKES: usize = 12;
const AT_ONCE: usize = 3;

/// A fault that is in force.
#[derive(Clone, Copy)]
enum ActiveFault {
    Killed,
    Frozen,
    Isolated,
    Skewed,
    FullDisk,
    PoweredOff,
    Lossy,
}

const TO_SERVERS: [ActiveFault; 6] = [
    ActiveFault::Killed,
    ActiveFault::Frozen,
    ActiveFault::Isolated,
    ActiveFault::Skewed,
    ActiveFault::FullDisk,
    ActiveFault::Lossy,
];
const TO_NODES: [ActiveFault; 4] =
    [ActiveFault::Killed, ActiveFault::Frozen, ActiveFault::Isolated, ActiveFault::PoweredOff];

struct Mix<'a> {
    stage: &'a DrillCluster<'a>,
    rng: Rng,
    /// A daemon suffers one at a time.
    harms: Vec<(Daemon, ActiveFault)>,
}

pub(in crate::drill) async fn random_mix(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let mut mix = Mix { stage, rng: stage.rng(), harms: Vec::new() };
    for _ in 0..STRIKES {
        mix.strike().await?;
        sleep(Duration::from_millis(mix.rng.u64(100..900))).await;
        while mix.harms.len() == AT_ONCE || (!mix.harms.is_empty() && mix.rng.bool()) {
            mix.repair()?;
        }
    }
    while !mix.harms.is_empty() {
        mix.repair()?;
    }
    stage.run_job(None).await
}

impl Mix<'_> {
    async fn strike(&mut self) -> Result<()> {
        let stage = self.stage;
        let hits_server = self.rng.u8(..3) > 0;
        let mut spared = stage.cluster.daemons();
        spared.retain(|daemon| matches!(daemon, Daemon::Server(_)) == hits_server);
        spared.retain(|daemon| self.harms.iter().all(|(harmed, _)| harmed != daemon));
        // With fewer harms in force than there are servers, one of each kind is spared.
        const { assert!(AT_ONCE <= SERVERS.len()) };
        let daemon = spared.swap_remove(self.rng.usize(..spared.len()));
        let (harms, role) =
            if hits_server { (&TO_SERVERS[..], "a server") } else { (&TO_NODES[..], "an agent") };
        let active = harms[self.rng.usize(..harms.len())];
        self.harms.push((daemon.clone(), active));
        match active {
            ActiveFault::Killed => stage.kill(&daemon, role).await,
            ActiveFault::Frozen => stage.freeze(&daemon, role).await,
            ActiveFault::Isolated => self.damage(format!("cut {daemon} off from the servers")).await,
            ActiveFault::Lossy => self.damage("the network drops 10% more of all packets".into()).await,
            ActiveFault::Skewed => {
                let minutes = self.rng.i64(-90..=90);
                stage.timeline.fault(format!("set the clock of {daemon} off by {minutes:+} minutes"));
                stage.set_clock(&daemon, minutes * 60)
            }
            ActiveFault::FullDisk => {
                // A server that is still starting would rightly exit.
                stage.await_answer(&daemon).await?;
                stage.timeline.fault(format!("every write to disk by {daemon} fails"));
                stage.set_disk(&daemon, false)
            }
            ActiveFault::PoweredOff => stage.power_off(&daemon.to_string()).await,
        }
    }

    fn repair(&mut self) -> Result<()> {
        let stage = self.stage;
        let (daemon, active) = self.harms.swap_remove(self.rng.usize(..self.harms.len()));
        let (text, done) = match active {
            ActiveFault::Killed | ActiveFault::PoweredOff => return stage.restart(&daemon),
            ActiveFault::Frozen => return stage.thaw(&daemon),
            ActiveFault::Isolated => (format!("reconnected {daemon}"), self.rewire()),
            ActiveFault::Lossy => ("the network drops 10% fewer packets".into(), self.rewire()),
            ActiveFault::Skewed => (format!("set the clock of {daemon} right"), stage.set_clock(&daemon, 0)),
            ActiveFault::FullDisk => (format!("{daemon} has room again"), stage.set_disk(&daemon, true)),
        };
        stage.timeline.repair(text);
        done
    }

    async fn damage(&self, text: String) -> Result<()> {
        let network = self.stage.network()?;
        let before = network.dropped()?;
        self.stage.timeline.fault(text);
        self.rewire()?;
        // A server whose peers are both down may have nothing to say.
        let may_be_quiet =
            self.harms.iter().filter(|(daemon, _)| matches!(daemon, Daemon::Server(_))).count()
                == SERVERS.len();
        until_true("a packet is dropped", async || Ok(may_be_quiet || network.dropped()? > before)).await
    }

    fn rewire(&self) -> Result<()> {
        let mut damage = Damage::default();
        for (daemon, active) in &self.harms {
            match active {
                ActiveFault::Isolated => damage.cuts.extend(Damage::isolating(daemon, servers()).cuts),
                ActiveFault::Lossy => damage.loss += 10,
                _ => {}
            }
        }
        self.stage.network()?.set(&damage)
    }
}
