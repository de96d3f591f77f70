//! An upgrade from an earlier release, with a rollback in its middle and a leader that dies at its end.

mod commands;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_net::api::cluster::StepDown;
use berth_net::api::events::{ListEvents, Start};
use berth_net::api::servers::Audit;
use berth_net::api::view::Status;
use berth_net::{RpcError, ServerId};
use berth_sched::job::State;
use berth_sched::ledger::Position;
use berth_sched::version::Version;
use rustix::process::Signal;

use super::SKEW_FILE;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, SNAPSHOT_EVERY, servers};
use crate::drill::{until, until_true, within};
use crate::{Daemon, processes};

const UPGRADE: [&str; 2] = ["cluster", "upgrade"];
const COMMENT: [&str; 3] = ["--comment", "tagged", "true"];
/// The leader is killed up to this many milliseconds into `berth cluster upgrade`, which takes about two thirds of that.
const LATEST_KILL: u64 = 700;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Release {
    Old,
    New,
}

impl Release {
    fn name(self) -> &'static str {
        if self == Self::Old { "the old release" } else { "the new release" }
    }
}

pub(in crate::drill) async fn upgrade(stage: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let version = stage.status("a server answers", |status| status.format_version).await?;
    ensure!(version < Version::NEWEST, "--from names a release that has format version {version} already");
    let step = stage.begin_step(canary).await?;
    let mut agents = Vec::from_iter(stage.nodes.iter().map(|node| Daemon::Agent(node.name.clone())));
    stage.rng().shuffle(&mut agents);

    let first_new = mix_releases(stage, canary, &agents).await?;
    stage.hand_over(first_new).await?;
    stage.install(&Daemon::Server(first_new), Release::Old).await?;
    for agent in &agents {
        stage.install(agent, Release::Old).await?;
    }
    stage.check_service(canary).await?;
    stage.timeline.seen("every daemon is back on the old release");

    roll_out(stage, canary, &agents).await?;
    upgrade_through_a_takeover(stage).await?;
    stage.check_service(canary).await?;
    let kept = [
        stage.kept_comment(Release::New, "submit", &COMMENT).await?,
        stage.kept_slurm_comment(Release::New).await?,
    ];
    ensure!(
        kept.iter().all(|comment| comment.as_deref() == Some("tagged")),
        "a comment was not kept: {kept:?}"
    );
    stage.kept_slurm_comment(Release::Old).await?;
    stage.expect_success(Release::Old, &["jobs"]).await?;
    stage.timeline.seen("comments are kept, and the old release's commands still work");
    stage.end_step(canary, step).await?;
    await_old_supervisors(stage, canary, &agents).await
}

/// Gives one server and every agent the new release, and has each release lead. Returns that server.
async fn mix_releases(stage: &DrillCluster<'_>, canary: &CanaryJob, agents: &[Daemon]) -> Result<ServerId> {
    let leader = stage.leader().await?;
    let mut followers = Vec::from_iter(SERVERS.into_iter().filter(|&id| id != leader));
    stage.rng().shuffle(&mut followers);
    let new = followers[0];
    let old = followers[1];
    let (early_agents, late_agents) = agents.split_at(stage.rng().usize(..=agents.len()));
    for (server, release, agents) in [(new, Release::New, early_agents), (old, Release::Old, late_agents)] {
        stage.lead_from_a_snapshot(server, release).await?;
        for agent in agents {
            stage.install(agent, Release::New).await?;
        }
        stage.expect_refusal(&UPGRADE, &format!("server {old}")).await?;
        stage.check_comments_wait().await?;
        stage.check_service(canary).await?;
    }
    Ok(new)
}

/// Gives every server the new release, and then every agent.
async fn roll_out(stage: &DrillCluster<'_>, canary: &CanaryJob, agents: &[Daemon]) -> Result<()> {
    let mut servers = servers();
    stage.rng().shuffle(&mut servers);
    let (last, others) = agents.split_last().context("there are no agents")?;
    for daemon in servers.iter().chain(others) {
        stage.install(daemon, Release::New).await?;
    }
    stage.expect_refusal(&UPGRADE, &last.to_string()).await?;
    let names_it =
        |status: &Status| status.upgrade_pending && status.outdated_nodes == Some(last.to_string());
    stage.status("the status names the last old agent", |status| names_it(status).then_some(())).await?;
    stage.install(last, Release::New).await?;
    stage.check_comments_wait().await?;
    stage.check_service(canary).await
}

async fn upgrade_through_a_takeover(stage: &DrillCluster<'_>) -> Result<()> {
    let leader = stage.leader().await?;
    let command = stage.command(Release::New, &UPGRADE)?.spawn()?;
    let delay = stage.rng().u64(..LATEST_KILL);
    tokio::time::sleep(Duration::from_millis(delay)).await;
    let killed = Instant::now();
    stage
        .kill(&Daemon::Server(leader), &format!("the leader, {delay} ms into `berth cluster upgrade`"))
        .await?;
    stage.await_successor(leader).await?;
    stage.timeline.mark_takeover(killed..Instant::now());
    let output = within("the command ends", command.wait_with_output()).await?;
    let said = if output.status.success() { output.stdout } else { output.stderr };
    stage.timeline.seen(format!("it says: {}", String::from_utf8_lossy(&said).trim()));
    let is_upgraded = |status: &Status| status.format_version == Some(Version::NEWEST);
    if output.status.success() {
        stage
            .status("the upgrade has outlasted its leader", |status| is_upgraded(status).then_some(()))
            .await?;
    }
    stage.restart(&Daemon::Server(leader))?;
    stage.await_servers().await?;
    let said = stage.expect_success(Release::New, &UPGRADE).await?;
    stage.timeline.seen(format!("run again, it says: {said}"));
    stage
        .status("no upgrade is pending", |status| {
            (is_upgraded(status) && !status.upgrade_pending).then_some(())
        })
        .await
}

async fn await_old_supervisors(
    stage: &DrillCluster<'_>,
    canary: &CanaryJob,
    agents: &[Daemon],
) -> Result<()> {
    let program = stage.program(Release::Old)?;
    // A supervisor has its agent's environment, in which this file's name is unique.
    let has_one = |agent: &Daemon| {
        processes::with_variable(SKEW_FILE, &stage.skew_file(agent)).any(|pid| processes::runs(pid, program))
    };
    let hosts = canary.nodes.each_ref().map(|node| Daemon::Agent(node.name.clone()));
    ensure!(hosts.iter().all(has_one), "job {} is not under the old release's supervisors", canary.id);
    stage.dismiss(canary)?;
    until_true("the old supervisors have exited", async || Ok(!agents.iter().any(has_one))).await?;
    stage.timeline.seen("the old release's supervisors have exited, after their last jobs");
    Ok(())
}

impl DrillCluster<'_> {
    fn choose_release(&self, daemon: &Daemon, release: Release) {
        match release {
            Release::Old => self.older.borrow_mut().insert(daemon.clone()),
            Release::New => self.older.borrow_mut().remove(daemon),
        };
    }

    /// Stops a daemon, starts it from a release, and waits until it is in service.
    async fn install(&self, daemon: &Daemon, release: Release) -> Result<()> {
        self.timeline.fault(format!("SIGTERM to {daemon}, which starts again from {}", release.name()));
        self.stop(std::slice::from_ref(daemon), Signal::TERM).await?;
        self.choose_release(daemon, release);
        self.start(daemon)?;
        match daemon {
            Daemon::Server(_) => self.await_servers().await,
            Daemon::Agent(name) => self.run_job(self.nodes.iter().find(|node| node.name == *name)).await,
        }
    }

    async fn hand_over(&self, to: ServerId) -> Result<()> {
        within(&format!("server {to} leads"), self.client().call_patiently(&StepDown::To(to))).await?;
        self.await_servers().await
    }

    /// Keeps a follower away until it needs a snapshot from the other release, starts it from this one, and makes it lead.
    async fn lead_from_a_snapshot(&self, id: ServerId, release: Release) -> Result<()> {
        let server = Daemon::Server(id);
        let leader = self.leader().await?;
        // A leader keeps the entries that it is trying to send, so the follower may have to stay away longer.
        for snapshots in [3, 6, 12, 24] {
            let left_at = self.keep_away(&server, snapshots * SNAPSHOT_EVERY).await?;
            self.choose_release(&server, release);
            self.restart(&server)?;
            self.await_servers().await?;
            self.hand_over(id).await?;
            if self.leader_lacks_events_after(left_at).await? {
                let name = release.name();
                self.timeline.seen(format!("{server} leads, with {name} and a snapshot from the other"));
                return Ok(());
            }
            self.timeline.seen(format!("{server} has caught up from the log"));
            self.hand_over(leader).await?;
        }
        bail!("{server} does not lead from a snapshot")
    }

    /// Stops a follower until the log has grown by some entries. Returns the index at which it left.
    async fn keep_away(&self, server: &Daemon, entries: u64) -> Result<u64> {
        self.timeline.fault(format!("SIGTERM to {server}, a follower, which stays away"));
        self.stop(std::slice::from_ref(server), Signal::TERM).await?;
        let applied = |status: &Status| status.servers.iter().filter_map(|server| server.applied).max();
        let left_at = self.status("a server answers", applied).await?;
        let is_far = |&index: &u64| index > left_at + entries;
        self.status("the log has moved on", |status| applied(status).filter(is_far)).await?;
        Ok(left_at)
    }

    /// A server has the events of every entry that it has applied itself.
    async fn leader_lacks_events_after(&self, index: u64) -> Result<bool> {
        let missed = ListEvents { start: Start::After(Position::end_of(index)), waits: false };
        let read = async { anyhow::Ok(self.client().call_patiently(&missed).await) };
        Ok(matches!(within("its events are read", read).await?, Err(RpcError::Refused(_))))
    }

    async fn check_comments_wait(&self) -> Result<()> {
        self.expect_refusal(&[&["submit"], &COMMENT[..]].concat(), "`berth cluster upgrade`").await?;
        ensure!(
            self.kept_slurm_comment(Release::New).await?.is_none(),
            "a comment was kept before the upgrade"
        );
        Ok(())
    }

    /// The long job runs, its request is still known, a new job runs, and every server has the same ledger.
    async fn check_service(&self, canary: &CanaryJob) -> Result<()> {
        let retried = within("a request is retried", self.submitter.send(&canary.ticket)).await?;
        ensure!(retried == canary.id, "the request of job {} has made job {retried} too", canary.id);
        let state = self.job(canary, State::Running).await?.state;
        ensure!(state == State::Running, "job {} is {state}", canary.id);
        self.run_job(None).await?;
        let whole = async || {
            Ok(Some(self.client().call_patiently(&Audit).await?).filter(|audit| audit.skipped.is_empty()))
        };
        let audit = until("every daemon is audited", whole).await?;
        ensure!(audit.mismatches.is_empty(), "the audit is not clean: {}", audit.mismatches.join("; "));
        self.timeline.seen(format!("job {} runs on, a retry gets its id, and the audit is clean", canary.id));
        Ok(())
    }
}
