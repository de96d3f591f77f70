//! Agents, nodes, racks and their storage.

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
use crate::network::Damage;

pub(in crate::drill) async fn agent_kill(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let node = &canary.nodes[0];
    let agent = Daemon::Agent(node.name.clone());
    stage.kill(&agent, "the agent only").await?;
    stage.hear_from(canary, node).await?;
    stage.timeline.seen(format!("job {} runs on there without it", canary.id));
    stage.restart(&agent)?;
    stage.run_job(Some(node)).await
}

pub(in crate::drill) async fn node_loss(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let node = &canary.nodes[0];
    let network = stage.network()?;
    stage.timeline.fault(format!("cut {} off from the servers", node.name));
    network.set(&Damage::isolating(&Daemon::Agent(node.name.clone()), servers()))?;
    await_loss(stage, canary, &[&node.name]).await?;
    stage.hear_from(canary, node).await?;
    ensure!(share(stage, canary, node)?.is_dir(), "a share was removed under a task that still runs");
    stage.timeline.seen(format!("its task on {} still runs, and still has the share", node.name));
    stage.run_job(None).await?;
    stage.timeline.repair(format!("reconnected {}", node.name));
    network.set(&Damage::default())?;
    await_release(stage, canary).await
}

pub(in crate::drill) async fn rack_loss(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let rack = &canary.nodes[0].rack;
    let nodes: Vec<_> = stage.nodes.iter().filter(|node| node.rack == *rack).map(|node| &node.name).collect();
    for node in &nodes {
        stage.power_off(node).await?;
    }
    await_loss(stage, canary, &nodes).await?;
    stage.run_job(None).await?;
    for &node in nodes.iter() {
        stage.restart(&Daemon::Agent(node.clone()))?;
    }
    await_release(stage, canary).await?;
    stage.run_job(Some(&canary.nodes[0])).await
}

pub(in crate::drill) async fn hung_teardown(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let id = canary.id;
    let hang = stage.work.join(format!("hang-{}", canary.id));
    stage.timeline.fault(format!("job {id} is told to end, and its teardown hook to hang"));
    fs::write(&hang, "")?;
    stage.dismiss(canary)?;
    until_true("its nodes are released", async || {
        let job = stage.client().call_patiently(&ShowJob { id: id.into(), awaiting: None }).await?.job;
        Ok(job.held_nodes.is_empty())
    })
    .await?;
    stage.timeline.seen("its nodes are released");
    stage.run_job(Some(&canary.nodes[0])).await?;
    stage.job(canary, State::Finished).await?;
    for node in &canary.nodes {
        expect_quarantine(stage, canary, node).await?;
    }
    stage.timeline.repair("the hook works again");
    fs::remove_file(hang)?;
    await_release(stage, canary).await
}

async fn await_loss(stage: &DrillCluster<'_>, canary: &CanaryJob, nodes: &[&String]) -> Result<()> {
    stage.await_nodes(nodes, NodeState::Down).await?;
    let outcome = stage.job(canary, State::Finished).await?.outcome;
    ensure!(outcome == Some(Outcome::NodeLost), "job {} did not end as node-lost", canary.id);
    stage.timeline.seen(format!("{} is down, and job {} has finished", hostlist::compress(nodes), canary.id));
    expect_quarantine(stage, canary, &canary.nodes[0]).await
}

fn share(stage: &DrillCluster<'_>, canary: &CanaryJob, node: &Node) -> Result<PathBuf> {
    let journal = stage.journal()?;
    let run = journal.of(canary.id).find(|run| run.node == node.name);
    run.and_then(|run| run.share.clone()).context("the task had no SSD share")
}

async fn quarantined(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<Vec<Quarantined>> {
    let all = within("the quarantine is listed", stage.client().call_patiently(&ListQuarantine)).await?;
    Ok(all.into_iter().filter(|share| share.job == canary.id).collect())
}

async fn expect_quarantine(stage: &DrillCluster<'_>, canary: &CanaryJob, node: &Node) -> Result<()> {
    let share =
        quarantined(stage, canary).await?.into_iter().find(|share| Some(&share.rack) == node.rack.as_ref());
    let Quarantined { rack, reason, .. } =
        share.with_context(|| format!("job {}'s share by {} is not in quarantine", canary.id, node.name))?;
    stage.timeline.seen(format!("its share on {rack} is in quarantine: {reason}"));
    Ok(())
}

async fn await_release(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    until_true("the quarantine ends", async || Ok(quarantined(stage, canary).await?.is_empty())).await?;
    for node in &canary.nodes {
        let share = share(stage, canary, node)?;
        ensure!(!share.exists(), "{} was freed, but is still there", share.display());
    }
    stage.timeline.seen(format!("job {}'s shares are removed, and out of quarantine", canary.id));
    Ok(())
}
