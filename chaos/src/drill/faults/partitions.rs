//! Networks that split, flap and lose packets.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_net::ServerId;
use tokio::time::sleep;

use crate::Daemon;
use crate::checker::Order;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, servers};
use crate::drill::{until, within};
use crate::network::Damage;

const FLAPS: usize = 8;
const LOSS: u8 = 20;
/// Longer than a leader waits for a quorum.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

impl DrillCluster<'_> {
    /// Keeps up some damage until the work is done and the damage has cost a packet. Returns how many it cost.
    async fn with_damage(&self, damage: &Damage, work: impl Future<Output = Result<()>>) -> Result<u64> {
        let network = self.network()?;
        let before = network.dropped()?;
        network.set(damage)?;
        work.await?;
        let dropped = async || Ok(Some(network.dropped()? - before).filter(|&count| count > 0));
        let dropped = until("a packet is dropped", dropped).await?;
        network.set(&Damage::default())?;
        Ok(dropped)
    }

    fn note_healed(&self, dropped: u64) {
        self.timeline.repair(format!("healed the network, which had dropped {dropped} packets"));
    }
}

pub(in crate::drill) async fn leader(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = stage.leader().await?;
    stage.timeline.fault(format!("cut server {leader}, the leader, off from the other servers"));
    depose(stage, leader, &Damage::isolating(&Daemon::Server(leader), servers())).await
}

pub(in crate::drill) async fn one_way(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    for (is_deaf, what) in [(true, "hear"), (false, "be heard by")] {
        let leader = stage.leader().await?;
        let mut damage = Damage::isolating(&Daemon::Server(leader), servers());
        damage.cuts.retain(|(_, to)| (*to == Daemon::Server(leader)) == is_deaf);
        stage.timeline.fault(format!("server {leader}, the leader, cannot {what} the other servers"));
        depose(stage, leader, &damage).await?;
        stage.await_servers().await?;
    }
    Ok(())
}

/// A write goes to the leader as soon as it is cut off, while it still believes that it leads.
async fn depose(stage: &DrillCluster<'_>, leader: ServerId, damage: &Damage) -> Result<()> {
    let ticket = stage.urgent(Order::default(), 0);
    let write = async {
        match stage.peers[&leader].call(&ticket.call, WRITE_TIMEOUT).await {
            Ok(id) => bail!("server {leader} acknowledged job {id} without a quorum"),
            Err(fault) => stage.timeline.seen(format!("server {leader} did not take a write: {fault}")),
        }
        Ok(())
    };
    let takeover = async {
        stage.await_successor(leader).await?;
        stage.run_job(None).await
    };
    stage
        .note_healed(stage.with_damage(damage, async { tokio::try_join!(write, takeover).map(drop) }).await?);
    let job = within("the write is retried", stage.submitter.see_through(&ticket)).await?;
    stage.timeline.seen(format!("the same write became job {}, which has run", job.id));
    Ok(())
}

/// Some cuts are too short for an election, and some end in the middle of one.
pub(in crate::drill) async fn flapping(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let mut rng = stage.rng();
    for _ in 0..FLAPS {
        let leader = stage.leader().await?;
        let [down, up] = [rng.u64(50..800), rng.u64(50..300)];
        stage.timeline.fault(format!("cut server {leader}, the leader, off for {down} ms"));
        let wait = async {
            sleep(Duration::from_millis(down)).await;
            Ok(())
        };
        stage.note_healed(
            stage.with_damage(&Damage::isolating(&Daemon::Server(leader), servers()), wait).await?,
        );
        sleep(Duration::from_millis(up)).await;
    }
    stage.run_job(None).await
}

pub(in crate::drill) async fn packet_loss(stage: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    stage.timeline.fault(format!("the network drops {LOSS}% of all packets"));
    let run_jobs = async {
        for node in &stage.nodes {
            stage.run_job(Some(node)).await?;
        }
        Ok(())
    };
    stage.note_healed(stage.with_damage(&Damage { cuts: Vec::new(), loss: LOSS }, run_jobs).await?);
    Ok(())
}
