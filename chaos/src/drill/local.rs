//! Runs one drill on a new local cluster: sets the cluster up, injects the fault in each round, and runs the
//! checker.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread::JoinHandle;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use berth_net::api::jobs::ListJobs;
use berth_net::api::resources::ListResources;
use berth_net::api::servers::Audit;
use berth_net::api::view::Resources;
use berth_sched::job::Outcome;
use berth_sched::ledger::Listing;
use tokio::sync::oneshot;

use super::cluster::{DrillCluster, MACHINE};
use super::definition::Need;
use super::timeline::Timeline;
use super::workload::Workload;
use super::{Drill, Options, Report, until_true, within};
use crate::checker::{History, LedgerJob, Leftovers};
use crate::network::Firewall;
use crate::{checker, processes};

/// Waits for a thread to end when it is dropped.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

impl Drill {
    /// Runs the drill. A drill that fails still gives a report, so an error means that it could not be set
    /// up.
    ///
    /// Dropping the future stops the drill's cluster, and blocks until that is done.
    pub async fn run(&'static self, options: Options) -> Result<Report> {
        // Declared before `report` so that it is dropped after it. The thread stops when `report` is dropped,
        // and only then can it be joined.
        let mut thread = Joined(None);
        let (mut done, report) = oneshot::channel();
        // The drill gets a thread of its own, because it may move that thread into a new network namespace.
        thread.0 = Some(thread::Builder::new().name(self.name.into()).spawn(move || {
            let report = self.run_here(&options, done.closed());
            let _ = done.send(report);
        })?);
        report.await.context("the drill crashed")?
    }

    fn run_here(&self, options: &Options, stop: impl Future<Output = ()>) -> Result<Report> {
        let timeline = Timeline::new(
            Report::new(self.name, self.summary, self.outage_name, Some(options.seed)),
            options.listener,
        );
        let firewall = self.firewall(options, &timeline)?;
        // One worker thread keeps the clients and the relay running while this thread blocks on a process.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let dir = tempfile::Builder::new()
            .prefix("berth-drill-")
            .tempdir()
            .context("cannot make a directory for the drill")?;
        let result = runtime.block_on(async {
            tokio::select! {
                result = self.set_up_and_drill(dir.path(), options, firewall, &timeline) => result,
                () = stop => anyhow::bail!("interrupted"),
            }
        })?;
        let mut report = timeline.close(result);
        if !report.passed {
            report.kept = Some(dir.keep().display().to_string());
        }
        Ok(report)
    }

    /// Moves this thread into a network namespace with a firewall, if the drill needs to drop packets and
    /// this host allows that. With `None`, such a drill uses the relay.
    fn firewall(&self, options: &Options, timeline: &Timeline) -> Result<Option<Firewall>> {
        if options.relay || !self.needs.contains(&Need::Network) {
            return Ok(None);
        }
        if let Err(why) = Firewall::try_out() {
            timeline.note(format!("using the relay: {why:#}"));
            return Ok(None);
        }
        Firewall::enter_namespace().map(Some)
    }

    /// An outer error means that the cluster could not be set up. An inner error means that the drill began,
    /// and failed.
    async fn set_up_and_drill(
        &self,
        dir: &Path,
        options: &Options,
        firewall: Option<Firewall>,
        timeline: &Timeline,
    ) -> Result<Result<()>> {
        let cluster = DrillCluster::set_up(dir, self.needs, options, firewall, timeline).await?;
        let idle =
            within("the ledger can be read", cluster.client().call_without_timeout(&ListResources)).await?;
        let mut workload = Workload::start(&cluster.submitter);
        workload.add_users(&cluster.submitter, &mut cluster.rng());
        let drill = async {
            for round in 1..=options.rounds {
                if options.rounds > 1 {
                    timeline.note(format!("round {round} of {}", options.rounds));
                }
                self.round(&cluster, &workload).await?;
            }
            // Run the checker even if a client has failed, because it explains best what became of a job.
            let finished = workload.finish().await;
            let checked = run_checker(&cluster, idle).await;
            finished.and(checked)
        };
        Ok(drill.await)
    }

    /// Injects and repairs the fault once, with a canary job that starts before it and is dismissed after it.
    async fn round(&self, cluster: &DrillCluster<'_>, workload: &Workload) -> Result<()> {
        let canary = cluster.start_canary().await?;
        let inject_and_repair = async {
            (self.fault)(cluster, &canary).await?;
            cluster.await_healthy().await
        };
        cluster.timeline.measure(workload, inject_and_repair).await?;
        cluster.dismiss(&canary)?;
        let id = canary.id;
        let job =
            within(&format!("job {id} has finished"), cluster.submitter.run_to_end(&canary.request)).await?;
        let outcome = job.outcome.context("a finished job has no outcome")?;
        let message = match (outcome, job.exit_code) {
            (Outcome::Failed, Some(code)) => {
                format!("job {id} has finished, with its own exit code of {code}")
            }
            _ => format!("job {id} ended as {outcome}"),
        };
        ensure!(outcome == Outcome::Failed || self.needs.contains(&Need::ShortGrace), message);
        cluster.timeline.seen(message);
        Ok(())
    }
}

/// Gathers the facts from a cluster whose clients have finished, and runs the checker. `idle` has the
/// resource counts from before the first job.
async fn run_checker(cluster: &DrillCluster<'_>, idle: Resources) -> Result<()> {
    // Give the cluster time to settle: an SSD share can stay in quarantine after its job, and a busy server
    // can miss an audit. A timeout is ignored here, because the checks report whatever is still wrong.
    let counts =
        async || within("the counts are read", cluster.client().call_without_timeout(&ListResources)).await;
    let _ = until_true("all is released", async || Ok(counts().await? == idle)).await;
    let after = counts().await?;
    let storage = fs::read_dir(cluster.local.dir().join("ssd"))?.flatten();
    let ssd_dirs = storage.flat_map(|rack| fs::read_dir(rack.path())).flatten().flatten();
    let ssd_dirs = ssd_dirs.map(|entry| entry.path()).filter(|entry| entry.is_dir()).collect();
    let processes = processes::working_in(&cluster.work).map(processes::describe).collect();
    let leftovers = Leftovers { before: idle, after, ssd_dirs, processes };
    let mut audit = None;
    let _ = until_true("every daemon is audited", async || {
        let audit = audit.insert(cluster.client().call_without_timeout(&Audit).await?);
        Ok(audit.skipped.is_empty() || !audit.mismatches.is_empty())
    })
    .await;
    let audit = audit.context("the cluster cannot be audited")?;

    let mut ledger = BTreeMap::new();
    let mut list = ListJobs(Listing { finished_too: true, ..Listing::default() });
    until_true("the jobs are listed", async || {
        let page = cluster.client().call_without_timeout(&list).await?;
        ledger.extend(page.jobs.into_iter().map(LedgerJob::of));
        list.0.after = page.next;
        Ok(page.next.is_none())
    })
    .await?;
    let journal = std::mem::take(&mut *cluster.journal()?);
    let history = History {
        requests: cluster.submitter.requests(),
        journal,
        ledger,
        losable_nodes: cluster.losable_nodes.take(),
    };
    cluster.timeline.note(format!("checked {}; {}", history.summary(), checker::audited(&audit)));
    cluster.timeline.add_checks(history.checks());
    cluster.timeline.add_checks([history.check_capacity(MACHINE)]);
    cluster.timeline.add_checks(leftovers.checks());
    cluster.timeline.add_checks([checker::audit(&audit, true)]);
    Ok(())
}
