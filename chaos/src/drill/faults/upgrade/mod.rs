//! The `upgrade` drill: a rolling upgrade from an earlier release, with a rollback in the middle and a leader
//! that is killed at the end. `commands.rs` runs the command lines that it needs.
//!
//! Job comments stand for any new feature: they must not be stored until `berth cluster upgrade` has raised
//! the format version.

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

use crate::drill::canary::CanaryJob;
use crate::drill::cluster::{DrillCluster, SERVERS, SNAPSHOT_EVERY, servers};
use crate::drill::{until, until_true, within};
use crate::{Daemon, processes};

const UPGRADE: [&str; 2] = ["cluster", "upgrade"];
const COMMENT: [&str; 3] = ["--comment", "tagged", "true"];
/// The leader is killed up to this many milliseconds after `berth cluster upgrade` starts. That command takes
/// about two thirds of this time.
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

/// Mixes the two releases, rolls back, replaces every daemon, and raises the format version. The canary and
/// one of its steps run throughout.
pub(in crate::drill) async fn upgrade(cluster: &DrillCluster<'_>, canary: &CanaryJob) -> Result<()> {
    let version = cluster.find_in_status("a server answers", |status| status.format_version).await?;
    ensure!(version < Version::NEWEST, "--from names a release that has format version {version} already");
    let step = cluster.begin_step(canary).await?;
    let mut agents = Vec::from_iter(cluster.nodes.iter().map(|node| Daemon::Agent(node.name.clone())));
    cluster.rng().shuffle(&mut agents);

    let first_new = mix_releases(cluster, canary, &agents).await?;
    cluster.hand_over(first_new).await?;
    cluster.install(&Daemon::Server(first_new), Release::Old).await?;
    for agent in &agents {
        cluster.install(agent, Release::Old).await?;
    }
    cluster.check_service(canary).await?;
    cluster.timeline.seen("every daemon is back on the old release");

    roll_out(cluster, canary, &agents).await?;
    upgrade_through_a_takeover(cluster).await?;
    cluster.check_service(canary).await?;
    let kept = [
        cluster.kept_comment(Release::New, "submit", &COMMENT).await?,
        cluster.kept_slurm_comment(Release::New).await?,
    ];
    ensure!(
        kept.iter().all(|comment| comment.as_deref() == Some("tagged")),
        "a comment was not kept: {kept:?}"
    );
    cluster.kept_slurm_comment(Release::Old).await?;
    cluster.expect_success(Release::Old, &["jobs"]).await?;
    cluster.timeline.seen("comments are kept, and the old release's commands still work");
    cluster.end_step(canary, step).await?;
    await_old_supervisors(cluster, canary, &agents).await
}

/// Gives one server and every agent the new release, and makes a server of each release lead in turn. Returns
/// the server that has the new release.
async fn mix_releases(cluster: &DrillCluster<'_>, canary: &CanaryJob, agents: &[Daemon]) -> Result<ServerId> {
    let leader = cluster.leader().await?;
    let mut followers = Vec::from_iter(SERVERS.into_iter().filter(|&id| id != leader));
    cluster.rng().shuffle(&mut followers);
    let new = followers[0];
    let old = followers[1];
    let (early_agents, late_agents) = agents.split_at(cluster.rng().usize(..=agents.len()));
    for (server, release, agents) in [(new, Release::New, early_agents), (old, Release::Old, late_agents)] {
        cluster.lead_from_a_snapshot(server, release).await?;
        for agent in agents {
            cluster.install(agent, Release::New).await?;
        }
        cluster.expect_refusal(&UPGRADE, &format!("server {old}")).await?;
        cluster.check_comments_are_not_stored().await?;
        cluster.check_service(canary).await?;
    }
    Ok(new)
}

/// Gives every server the new release, and then every agent. The upgrade must be refused while the last agent
/// is old.
async fn roll_out(cluster: &DrillCluster<'_>, canary: &CanaryJob, agents: &[Daemon]) -> Result<()> {
    let mut servers = servers();
    cluster.rng().shuffle(&mut servers);
    let (last, others) = agents.split_last().context("there are no agents")?;
    for daemon in servers.iter().chain(others) {
        cluster.install(daemon, Release::New).await?;
    }
    cluster.expect_refusal(&UPGRADE, &last.to_string()).await?;
    let names_it =
        |status: &Status| status.upgrade_pending && status.outdated_nodes == Some(last.to_string());
    cluster.await_status("the status names the last old agent", names_it).await?;
    cluster.install(last, Release::New).await?;
    cluster.check_comments_are_not_stored().await?;
    cluster.check_service(canary).await
}

/// Runs `berth cluster upgrade`, kills the leader at a random moment, and runs the command again. An upgrade
/// that was acknowledged must not be lost.
async fn upgrade_through_a_takeover(cluster: &DrillCluster<'_>) -> Result<()> {
    let leader = cluster.leader().await?;
    let command = cluster.command(Release::New, &UPGRADE)?.spawn()?;
    let delay = cluster.rng().u64(..LATEST_KILL);
    tokio::time::sleep(Duration::from_millis(delay)).await;
    let killed = Instant::now();
    cluster
        .kill(&Daemon::Server(leader), &format!("the leader, {delay} ms into `berth cluster upgrade`"))
        .await?;
    cluster.await_successor(leader).await?;
    cluster.timeline.mark_takeover(killed..Instant::now());
    let output = within("the command ends", command.wait_with_output()).await?;
    let said = if output.status.success() { output.stdout } else { output.stderr };
    cluster.timeline.seen(format!("it says: {}", String::from_utf8_lossy(&said).trim()));
    let is_upgraded = |status: &Status| status.format_version == Some(Version::NEWEST);
    if output.status.success() {
        cluster.await_status("the upgrade has outlasted its leader", is_upgraded).await?;
    }
    cluster.restart(&Daemon::Server(leader))?;
    cluster.await_servers().await?;
    let said = cluster.expect_success(Release::New, &UPGRADE).await?;
    cluster.timeline.seen(format!("run again, it says: {said}"));
    cluster
        .await_status("no upgrade is pending", |status| is_upgraded(status) && !status.upgrade_pending)
        .await
}

/// Checks that the canary still runs under the old release's supervisors, ends it, and waits for all old
/// supervisors to exit.
async fn await_old_supervisors(
    cluster: &DrillCluster<'_>,
    canary: &CanaryJob,
    agents: &[Daemon],
) -> Result<()> {
    let program = cluster.program(Release::Old)?;
    let has_old_supervisor = |agent: &Daemon| {
        cluster.agent_and_supervisors(agent).into_iter().any(|pid| processes::runs_program(pid, program))
    };
    let hosts = canary.nodes.each_ref().map(|node| Daemon::Agent(node.name.clone()));
    ensure!(
        hosts.iter().all(has_old_supervisor),
        "job {} is not under the old release's supervisors",
        canary.id
    );
    cluster.dismiss(canary)?;
    until_true("the old supervisors have exited", async || Ok(!agents.iter().any(has_old_supervisor)))
        .await?;
    cluster.timeline.seen("the old release's supervisors have exited, after their last jobs");
    Ok(())
}

impl DrillCluster<'_> {
    /// Sets the release that a daemon is started from next time.
    fn choose_release(&self, daemon: &Daemon, release: Release) {
        match release {
            Release::Old => self.older_daemons.borrow_mut().insert(daemon.clone()),
            Release::New => self.older_daemons.borrow_mut().remove(daemon),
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

    /// Makes a server the leader, and waits until all servers have caught up.
    async fn hand_over(&self, to: ServerId) -> Result<()> {
        within(&format!("server {to} leads"), self.client().call_without_timeout(&StepDown::To(to))).await?;
        self.await_servers().await
    }

    /// Keeps a follower down until it needs a snapshot from a leader of the other release, restarts it from
    /// `release`, and makes it the leader.
    async fn lead_from_a_snapshot(&self, id: ServerId, release: Release) -> Result<()> {
        let server = Daemon::Server(id);
        let leader = self.leader().await?;
        // A leader does not discard the log entries that it is trying to send, so the follower may have to
        // stay down for longer.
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

    /// Stops a follower, and waits until the log has grown by more than `entries`. Returns the log index at
    /// which the follower stopped.
    async fn keep_away(&self, server: &Daemon, entries: u64) -> Result<u64> {
        self.timeline.fault(format!("SIGTERM to {server}, a follower, which stays away"));
        self.stop(std::slice::from_ref(server), Signal::TERM).await?;
        let applied = |status: &Status| status.servers.iter().filter_map(|server| server.applied).max();
        let left_at = self.find_in_status("a server answers", applied).await?;
        let is_far = |&index: &u64| index > left_at + entries;
        self.find_in_status("the log has moved on", |status| applied(status).filter(is_far)).await?;
        Ok(left_at)
    }

    /// Whether the leader lacks the events after log index `index`. A server has events only for the entries
    /// that it applied itself, so this shows that it caught up from a snapshot.
    async fn leader_lacks_events_after(&self, index: u64) -> Result<bool> {
        let missed = ListEvents { start: Start::After(Position::end_of(index)), waits: false };
        let read = async { anyhow::Ok(self.client().call_without_timeout(&missed).await) };
        Ok(matches!(within("its events are read", read).await?, Err(RpcError::Refused(_))))
    }

    /// Checks that no comment is stored before the upgrade: `berth submit --comment` is refused, and `#SBATCH
    /// --comment` is ignored.
    async fn check_comments_are_not_stored(&self) -> Result<()> {
        self.expect_refusal(&[&["submit"], &COMMENT[..]].concat(), "`berth cluster upgrade`").await?;
        ensure!(
            self.kept_slurm_comment(Release::New).await?.is_none(),
            "a comment was kept before the upgrade"
        );
        Ok(())
    }

    /// Checks that the canary is running, that a retry of its request gets the same job, that a new job runs,
    /// and that the audit is clean.
    async fn check_service(&self, canary: &CanaryJob) -> Result<()> {
        let retried = within("a request is retried", self.submitter.send(&canary.request)).await?;
        ensure!(retried == canary.id, "the request of job {} has made job {retried} too", canary.id);
        let state = self.await_canary(canary, State::Running).await?.state;
        ensure!(state == State::Running, "job {} is {state}", canary.id);
        self.run_job(None).await?;
        let complete_audit = async || {
            let audit = self.client().call_without_timeout(&Audit).await?;
            Ok(if audit.skipped.is_empty() { Some(audit) } else { None })
        };
        let audit = until("every daemon is audited", complete_audit).await?;
        ensure!(audit.mismatches.is_empty(), "the audit is not clean: {}", audit.mismatches.join("; "));
        self.timeline.seen(format!("job {} runs on, a retry gets its id, and the audit is clean", canary.id));
        Ok(())
    }
}
