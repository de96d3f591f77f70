//! Network faults: partitions, flapping links and packet loss.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_net::ServerId;
use tokio::time::sleep;

use crate::Daemon;
use crate::checker::DrillJob;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, servers};
use crate::drill::{until, within};
use crate::network::NetworkFault;

/// How many times the `partition-flapping` drill cuts the leader off.
const FLAPS: usize = 8;
/// The percentage of packets that the `packet-loss` drill drops.
const LOSS: u8 = 20;
/// How long to wait for the reply of a leader that is cut off. It is longer than a leader waits for a quorum.
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

impl DrillCluster<'_> {
    /// Keeps a network fault in force until `work` is done and at least one packet has been dropped. Returns
    /// the number of dropped packets.
    async fn with_network_fault(
        &self,
        network_fault: &NetworkFault,
        work: impl Future<Output = Result<()>>,
    ) -> Result<u64> {
        let network = self.network()?;
        let before = network.dropped()?;
        network.set(network_fault)?;
        work.await?;
        let dropped = async || Ok(Some(network.dropped()? - before).filter(|&count| count > 0));
        let dropped = until("a packet is dropped", dropped).await?;
        network.set(&NetworkFault::default())?;
        Ok(dropped)
    }

    fn note_healed(&self, dropped: u64) {
        self.timeline.repair(format!("healed the network, which had dropped {dropped} packets"));
    }
}

/// Cuts the leader off from the other servers, in both directions.
pub(in crate::drill) async fn leader(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let leader = cluster.leader().await?;
    cluster.timeline.fault(format!("cut server {leader}, the leader, off from the other servers"));
    depose(cluster, leader, &NetworkFault::isolating(&Daemon::Server(leader), servers())).await
}

/// Drops the packets from the other servers to the leader, and then the packets from the next leader to the
/// other servers.
pub(in crate::drill) async fn one_way(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    for (is_deaf, what) in [(true, "hear"), (false, "be heard by")] {
        let leader = cluster.leader().await?;
        let mut network_fault = NetworkFault::isolating(&Daemon::Server(leader), servers());
        network_fault.cuts.retain(|(_, to)| (*to == Daemon::Server(leader)) == is_deaf);
        cluster.timeline.fault(format!("server {leader}, the leader, cannot {what} the other servers"));
        depose(cluster, leader, &network_fault).await?;
        cluster.await_servers().await?;
    }
    Ok(())
}

/// Applies a fault that cuts the leader off, and checks that another server takes over.
///
/// A write is sent to the old leader at once, while it still believes that it leads. It must not acknowledge
/// the write, and a later retry must run as a job.
async fn depose(cluster: &DrillCluster<'_>, leader: ServerId, network_fault: &NetworkFault) -> Result<()> {
    let request = cluster.urgent_request(DrillJob::default(), 0);
    let write = async {
        match cluster.peers[&leader].call(&request.call, WRITE_TIMEOUT).await {
            Ok(id) => bail!("server {leader} acknowledged job {id} without a quorum"),
            Err(error) => cluster.timeline.seen(format!("server {leader} did not take a write: {error}")),
        }
        Ok(())
    };
    let takeover = async {
        cluster.await_successor(leader).await?;
        cluster.run_job(None).await
    };
    let both = async { tokio::try_join!(write, takeover).map(drop) };
    let dropped = cluster.with_network_fault(network_fault, both).await?;
    cluster.note_healed(dropped);
    let job = within("the write is retried", cluster.submitter.run_to_end(&request)).await?;
    cluster.timeline.seen(format!("the same write became job {}, which has run", job.id));
    Ok(())
}

/// Cuts the leader off again and again, for random times. Some cuts are too short for an election, and some
/// end in the middle of one.
pub(in crate::drill) async fn flapping(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    let mut rng = cluster.rng();
    for _ in 0..FLAPS {
        let leader = cluster.leader().await?;
        let down = rng.u64(50..800);
        let up = rng.u64(50..300);
        cluster.timeline.fault(format!("cut server {leader}, the leader, off for {down} ms"));
        let wait = async {
            sleep(Duration::from_millis(down)).await;
            Ok(())
        };
        let isolation = NetworkFault::isolating(&Daemon::Server(leader), servers());
        let dropped = cluster.with_network_fault(&isolation, wait).await?;
        cluster.note_healed(dropped);
        sleep(Duration::from_millis(up)).await;
    }
    cluster.run_job(None).await
}

/// Runs a job on each node while the network drops packets at random.
pub(in crate::drill) async fn packet_loss(cluster: &DrillCluster<'_>, _: &CanaryJob) -> Result<()> {
    cluster.timeline.fault(format!("the network drops {LOSS}% of all packets"));
    let run_jobs = async {
        for node in &cluster.nodes {
            cluster.run_job(Some(node)).await?;
        }
        Ok(())
    };
    let dropped =
        cluster.with_network_fault(&NetworkFault { cuts: Vec::new(), loss: LOSS }, run_jobs).await?;
    cluster.note_healed(dropped);
    Ok(())
}
