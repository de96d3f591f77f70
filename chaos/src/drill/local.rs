//! One drill from start to verdict, on a cluster of its own.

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
use crate::checker::{History, Leftovers, Record};
use crate::network::Firewall;
use crate::{checker, processes};

/// Dropping it waits for the thread.
struct Joined(Option<JoinHandle<()>>);

impl Drop for Joined {
    fn drop(&mut self) {
        let _ = self.0.take().map(JoinHandle::join);
    }
}

impl Drill {
    /// Fails only if the drill cannot be set up. If the future is dropped, its cluster is stopped first.
    pub async fn run(&'static self, options: Options) -> Result<Report> {
        // Declared first, so that it is dropped once the thread can see that nobody waits for it.
        let mut thread = Joined(None);
        let (mut done, report) = oneshot::channel();
        // A network namespace belongs to a thread.
        thread.0 = Some(thread::Builder::new().name(self.name.into()).spawn(move || {
            let report = self.run_here(&options, done.closed());
            let _ = done.send(report);
        })?);
        report.await.context("the drill crashed")?
    }

    fn run_here(&self, options: &Options, stop: impl Future<Output = ()>) -> Result<Report> {
        let timeline = Timeline::new(
            Report::new(self.name, self.summary, self.gap, Some(options.seed)),
            options.listener,
        );
        let firewall = self.firewall(options, &timeline)?;
        // The clients and the relay go on while this thread waits for a process.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let dir = tempfile::Builder::new()
            .prefix("berth-drill-")
            .tempdir()
            .context("cannot make a directory for the drill")?;
        let played = runtime.block_on(async {
            tokio::select! {
                played = self.set_up_and_play(dir.path(), options, firewall, &timeline) => played,
                () = stop => anyhow::bail!("interrupted"),
            }
        })?;
        let mut report = timeline.close(played);
        report.kept = (!report.passed).then(|| dir.keep().display().to_string());
        Ok(report)
    }

    fn firewall(&self, options: &Options, timeline: &Timeline) -> Result<Option<Firewall>> {
        if options.relay || !self.needs.contains(&Need::Network) {
            return Ok(None);
        }
        let trial = Firewall::try_out().inspect_err(|why| timeline.note(format!("using the relay: {why:#}")));
        trial.is_ok().then(Firewall::enter_namespace).transpose()
    }

    async fn set_up_and_play(
        &self,
        dir: &Path,
        options: &Options,
        firewall: Option<Firewall>,
        timeline: &Timeline,
    ) -> Result<Result<()>> {
        let stage = DrillCluster::set_up(dir, self.needs, options, firewall, timeline).await?;
        let idle = within("the ledger can be read", stage.client().call_patiently(&ListResources)).await?;
        let mut workload = Workload::start(&stage.submitter);
        workload.add_users(&stage.submitter, &mut stage.rng());
        Ok(async {
            for round in 1..=options.rounds {
                if options.rounds > 1 {
                    timeline.note(format!("round {round} of {}", options.rounds));
                }
                self.round(&stage, &workload).await?;
            }
            // The checker says best what became of a job that is stuck or gone.
            let finished = workload.finish().await;
            finished.and(judge(&stage, idle).await)
        }
        .await)
    }

    /// One fault, with a job that runs from before it to after.
    async fn round(&self, stage: &DrillCluster<'_>, workload: &Workload) -> Result<()> {
        let canary = stage.start_witness().await?;
        let strike = async {
            (self.fault)(stage, &canary).await?;
            stage.await_whole().await
        };
        stage.timeline.measure(workload, strike).await?;
        stage.dismiss(&canary)?;
        let id = canary.id;
        let job =
            within(&format!("job {id} has finished"), stage.submitter.see_through(&canary.ticket)).await?;
        let outcome = job.outcome.context("a finished job has no outcome")?;
        let story = match (outcome, job.exit_code) {
            (Outcome::Failed, Some(code)) => {
                format!("job {id} has finished, with its own exit code of {code}")
            }
            _ => format!("job {id} ended as {outcome}"),
        };
        ensure!(outcome == Outcome::Failed || self.needs.contains(&Need::ShortGrace), story);
        stage.timeline.seen(story);
        Ok(())
    }
}

async fn judge(stage: &DrillCluster<'_>, idle: Resources) -> Result<()> {
    // A quarantined share outlasts its job, and a busy server may miss an audit. What lasts is reported below.
    let counts = async || within("the counts are read", stage.client().call_patiently(&ListResources)).await;
    let _ = until_true("all is released", async || Ok(counts().await? == idle)).await;
    let after = counts().await?;
    let storage = fs::read_dir(stage.cluster.dir().join("ssd"))?.flatten();
    let shares = storage.flat_map(|rack| fs::read_dir(rack.path())).flatten().flatten();
    let shares = shares.map(|share| share.path()).filter(|share| share.is_dir()).collect();
    let processes = processes::working_in(&stage.work).map(processes::describe).collect();
    let leftovers = Leftovers { before: idle, after, shares, processes };
    let mut audit = None;
    let _ = until_true("every daemon is audited", async || {
        let audit = audit.insert(stage.client().call_patiently(&Audit).await?);
        Ok(audit.skipped.is_empty() || !audit.mismatches.is_empty())
    })
    .await;
    let audit = audit.context("the cluster cannot be audited")?;

    let mut ledger = BTreeMap::new();
    let mut list = ListJobs(Listing { finished_too: true, ..Listing::default() });
    until_true("the jobs are listed", async || {
        let page = stage.client().call_patiently(&list).await?;
        ledger.extend(page.jobs.into_iter().map(Record::of));
        list.0.after = page.next;
        Ok(page.next.is_none())
    })
    .await?;
    let journal = std::mem::take(&mut *stage.journal()?);
    let history =
        History { requests: stage.submitter.requests(), journal, ledger, losable: stage.losable.take() };
    stage.timeline.note(format!("checked {}; {}", history.size(), checker::audited(&audit)));
    stage.timeline.judge(history.checks());
    stage.timeline.judge([history.check_capacity(MACHINE)]);
    stage.timeline.judge(leftovers.checks());
    stage.timeline.judge([checker::audit(&audit, true)]);
    Ok(())
}
