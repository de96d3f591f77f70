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
use crate::drill::canary::Witness;
use crate::drill::cluster::{Stage, servers};
use crate::drill::{until_true, within};
use crate::network::Damage;

pub(in crate::drill) async fn agent_kill(stage: &Stage<'_>, witness: &Witness) -> Result<()> {
    let node = &witness.nodes[0];
    let agent = Daemon::Agent(node.name.clone());
    stage.kill(&agent, "the agent only").await?;
    stage.hear_from(witness, node).await?;
    stage.timeline.seen(format!("job {} runs on there without it", witness.id));
    stage.restart(&agent)?;
    stage.run_job(Some(node)).await
}

pub(in crate::drill) async fn node_loss(stage: &Stage<'_>, witness: &Witness) -> Result<()> {
    let (node, network) = (&witness.nodes[0], stage.network()?);
    stage.timeline.fault(format!("cut {} off from the servers", node.name));
    network.set(&Damage::isolating(&Daemon::Agent(node.name.clone()), servers()))?;
    await_loss(stage, witness, &[&node.name]).await?;
    stage.hear_from(witness, node).await?;
    ensure!(share(stage, witness, node)?.is_dir(), "a share was removed under a task that still runs");
    stage.timeline.seen(format!("its task on {} still runs, and still has the share", node.name));
    stage.run_job(None).await?;
    stage.timeline.repair(format!("reconnected {}", node.name));
    network.set(&Damage::default())?;
    await_release(stage, witness).await
}

pub(in crate::drill) async fn rack_loss(stage: &Stage<'_>, witness: &Witness) -> Result<()> {
    let rack = &witness.nodes[0].rack;
    let nodes: Vec<_> = stage.nodes.iter().filter(|node| node.rack == *rack).map(|node| &node.name).collect();
    for node in &nodes {
        stage.power_off(node).await?;
    }
    await_loss(stage, witness, &nodes).await?;
    stage.run_job(None).await?;
    nodes.iter().try_for_each(|&node| stage.restart(&Daemon::Agent(node.clone())))?;
    await_release(stage, witness).await?;
    stage.run_job(Some(&witness.nodes[0])).await
}

pub(in crate::drill) async fn hung_teardown(stage: &Stage<'_>, witness: &Witness) -> Result<()> {
    let (id, hang) = (witness.id, stage.work.join(format!("hang-{}", witness.id)));
    stage.timeline.fault(format!("job {id} is told to end, and its teardown hook to hang"));
    fs::write(&hang, "")?;
    stage.dismiss(witness)?;
    until_true("its nodes are released", async || {
        let job = stage.client().call_patiently(&ShowJob { id: id.into(), awaiting: None }).await?.job;
        Ok(job.held_nodes.is_empty())
    })
    .await?;
    stage.timeline.seen("its nodes are released");
    stage.run_job(Some(&witness.nodes[0])).await?;
    stage.job(witness, State::Finished).await?;
    for node in &witness.nodes {
        expect_quarantine(stage, witness, node).await?;
    }
    stage.timeline.repair("the hook works again");
    fs::remove_file(hang)?;
    await_release(stage, witness).await
}

async fn await_loss(stage: &Stage<'_>, witness: &Witness, nodes: &[&String]) -> Result<()> {
    stage.await_nodes(nodes, NodeState::Down).await?;
    let outcome = stage.job(witness, State::Finished).await?.outcome;
    ensure!(outcome == Some(Outcome::NodeLost), "job {} did not end as node-lost", witness.id);
    stage.timeline.seen(format!(
        "{} is down, and job {} has finished",
        hostlist::compress(nodes),
        witness.id
    ));
    expect_quarantine(stage, witness, &witness.nodes[0]).await
}

fn share(stage: &Stage<'_>, witness: &Witness, node: &Node) -> Result<PathBuf> {
    let journal = stage.journal()?;
    let run = journal.of(witness.id).find(|run| run.node == node.name);
    run.and_then(|run| run.share.clone()).context("the task had no SSD share")
}

async fn quarantined(stage: &Stage<'_>, witness: &Witness) -> Result<Vec<Quarantined>> {
    let all = within("the quarantine is listed", stage.client().call_patiently(&ListQuarantine)).await?;
    Ok(all.into_iter().filter(|share| share.job == witness.id).collect())
}

async fn expect_quarantine(stage: &Stage<'_>, witness: &Witness, node: &Node) -> Result<()> {
    let share =
        quarantined(stage, witness).await?.into_iter().find(|share| Some(&share.rack) == node.rack.as_ref());
    let Quarantined { rack, reason, .. } =
        share.with_context(|| format!("job {}'s share by {} is not in quarantine", witness.id, node.name))?;
    stage.timeline.seen(format!("its share on {rack} is in quarantine: {reason}"));
    Ok(())
}

async fn await_release(stage: &Stage<'_>, witness: &Witness) -> Result<()> {
    until_true("the quarantine ends", async || Ok(quarantined(stage, witness).await?.is_empty())).await?;
    for node in &witness.nodes {
        let share = share(stage, witness, node)?;
        ensure!(!share.exists(), "{} was freed, but is still there", share.display());
    }
    stage.timeline.seen(format!("job {}'s shares are removed, and out of quarantine", witness.id));
    Ok(())
}
