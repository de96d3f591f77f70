//! Faults of agents, nodes, racks and their SSD storage.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_net::api::jobs::ShowJob;
use berth_net::api::resources::ListQuarantine;
use berth_net::api::view::{Node, NodeState, Quarantined};
use berth_sched::job::{Outcome, State};
use berth_sched::text::hostlist;

use crate::Daemon;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, servers};
use crate::drill::{until_true, within};
use crate::network::NetworkFault;

/// Kills the agent under the canary. The canary's task must keep running, and the restarted agent must take
/// new jobs.
pub(in crate::drill) async fn agent_kill(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let node = &canary.nodes[0];
    let agent = Daemon::Agent(node.name.clone());
    cluster.kill(&agent, "the agent only").await?;
    cluster.await_sign_of_life(canary, node).await?;
    cluster.timeline.seen(format!("job {} runs on there without it", canary.id));
    cluster.restart(&agent)?;
    cluster.run_job(Some(node)).await
}

/// Cuts off one of the canary's nodes. The job must end as lost, and its SSD share must stay in quarantine
/// until the node is back.
pub(in crate::drill) async fn node_loss(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let node = &canary.nodes[0];
    let network = cluster.network()?;
    cluster.timeline.fault(format!("cut {} off from the servers", node.name));
    network.set(&NetworkFault::isolating(&Daemon::Agent(node.name.clone()), servers()))?;
    await_loss(cluster, canary, &[&node.name]).await?;
    cluster.await_sign_of_life(canary, node).await?;
    ensure!(ssd_dir_on(cluster, canary, node)?.is_dir(), "a share was removed under a task that still runs");
    cluster.timeline.seen(format!("its task on {} still runs, and still has the share", node.name));
    cluster.run_job(None).await?;
    cluster.timeline.repair(format!("reconnected {}", node.name));
    network.set(&NetworkFault::default())?;
    await_release(cluster, canary).await
}

/// Kills every process of one of the canary's racks. The rest of the cluster must keep scheduling, and the
/// rack must recover.
pub(in crate::drill) async fn rack_loss(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let rack = &canary.nodes[0].rack;
    let nodes: Vec<_> =
        cluster.nodes.iter().filter(|node| node.rack == *rack).map(|node| &node.name).collect();
    for node in &nodes {
        cluster.power_off(node).await?;
    }
    await_loss(cluster, canary, &nodes).await?;
    cluster.run_job(None).await?;
    for &node in &nodes {
        cluster.restart(&Daemon::Agent(node.clone()))?;
    }
    await_release(cluster, canary).await?;
    cluster.run_job(Some(&canary.nodes[0])).await
}

/// Makes the teardown of the canary's SSD shares hang. Its nodes must be released anyway, and its SSD shares
/// put in quarantine.
pub(in crate::drill) async fn hung_teardown(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let id = canary.id;
    let hang = cluster.work.join(format!("hang-{}", canary.id));
    cluster.timeline.fault(format!("job {id} is told to end, and its teardown hook to hang"));
    fs::write(&hang, "")?;
    cluster.dismiss(canary)?;
    until_true("its nodes are released", async || {
        let job =
            cluster.client().call_without_timeout(&ShowJob { id: id.into(), awaiting: None }).await?.job;
        Ok(job.held_nodes.is_empty())
    })
    .await?;
    cluster.timeline.seen("its nodes are released");
    cluster.run_job(Some(&canary.nodes[0])).await?;
    cluster.await_canary(canary, State::Finished).await?;
    for node in &canary.nodes {
        expect_quarantine(cluster, canary, node).await?;
    }
    cluster.timeline.repair("the hook works again");
    fs::remove_file(hang)?;
    await_release(cluster, canary).await
}

/// Waits until these nodes are down, and checks that the canary ended as lost, with the SSD share of its
/// first node in quarantine.
async fn await_loss(cluster: &DrillCluster<'_>, canary: &CanaryJob, nodes: &[&String]) -> Result<()> {
    cluster.await_nodes(nodes, NodeState::Down).await?;
    let outcome = cluster.await_canary(canary, State::Finished).await?.outcome;
    ensure!(outcome == Some(Outcome::NodeLost), "job {} did not end as node-lost", canary.id);
    cluster.timeline.seen(format!(
        "{} is down, and job {} has finished",
        hostlist::compress(nodes),
        canary.id
    ));
    expect_quarantine(cluster, canary, &canary.nodes[0]).await
}

/// The directory of the canary's SSD share, as its task on `node` wrote it in the journal.
fn ssd_dir_on(cluster: &DrillCluster<'_>, canary: &CanaryJob, node: &Node) -> Result<PathBuf> {
    let journal = cluster.journal()?;
    let task = journal.of(canary.id).find(|task| task.node == node.name);
    task.and_then(|task| task.ssd_dir.clone()).context("the task had no SSD share")
}

/// The canary's SSD shares that are in quarantine.
async fn quarantined(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<Vec<Quarantined>> {
    let all =
        within("the quarantine is listed", cluster.client().call_without_timeout(&ListQuarantine)).await?;
    Ok(all.into_iter().filter(|share| share.job == canary.id).collect())
}

/// Checks that the canary's SSD share in the rack of `node` is in quarantine.
async fn expect_quarantine(cluster: &DrillCluster<'_>, canary: &CanaryJob, node: &Node) -> Result<()> {
    let share =
        quarantined(cluster, canary).await?.into_iter().find(|share| Some(&share.rack) == node.rack.as_ref());
    let Quarantined { rack, reason, .. } =
        share.with_context(|| format!("job {}'s share by {} is not in quarantine", canary.id, node.name))?;
    cluster.timeline.seen(format!("its share on {rack} is in quarantine: {reason}"));
    Ok(())
}

/// Waits until the canary's SSD shares have left quarantine, and checks that their directories are gone.
async fn await_release(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    until_true("the quarantine ends", async || Ok(quarantined(cluster, canary).await?.is_empty())).await?;
    for node in &canary.nodes {
        let dir = ssd_dir_on(cluster, canary, node)?;
        ensure!(!dir.exists(), "{} was freed, but is still there", dir.display());
    }
    cluster.timeline.seen(format!("job {}'s shares are removed, and out of quarantine", canary.id));
    Ok(())
}
