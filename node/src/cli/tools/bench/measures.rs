//! The main measures of `berth bench`, and what all measures share. Each checks that its jobs really ran.

use std::cell::{Cell, RefCell};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use berth_chaos::{Daemon, LocalCluster};
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::jobs::{ListJobs, ShowJob, Submit};
use berth_net::api::resources::ListNodes;
use berth_net::api::servers::{CountJobs, JobCounts, ProcessStats, ShowProcessStats};
use berth_net::api::view::{ServerStatus, Status};
use berth_sched::job::{JobId, OnNodeLoss, Outcome};
use berth_sched::ledger::Listing;
use berth_sched::policy::{QueuePolicy, RulesEdit};
use berth_sched::request::Flags;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use tokio::io::AsyncWriteExt;
use tokio::sync::Semaphore;
use tokio::time::sleep;
use uuid::Uuid;

use super::figures::{Figures, Memory, Percentiles};
use super::{Measure, Sizes, workload};
use crate::cli::common::client::control;
use crate::cli::jobs::{list, wait};

/// How many submissions are under way at once.
const SUBMITTERS: usize = 512;
pub(super) const POLL: Duration = Duration::from_millis(10);
pub(super) const COST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a measure waits without any progress before it fails.
pub(super) const STALL: Duration = Duration::from_secs(60);

/// The baseline: how many processes a second `xargs` starts, with no scheduler.
pub(super) async fn xargs(count: u64) -> Result<Figures> {
    let cores = std::thread::available_parallelism()?;
    let began = Instant::now();
    let mut command = tokio::process::Command::new("xargs");
    let command =
        command.args([&format!("-P{cores}"), "-n1", "/bin/true"]).stdin(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn().context("cannot run xargs")?;
    child
        .stdin
        .take()
        .context("xargs has no input")?
        .write_all("x\n".repeat(count as usize).as_bytes())
        .await?;
    ensure!(child.wait().await?.success(), "xargs failed");
    Ok(Figures { rate: Some(per_second(count, began)), ..Figures::new(Measure::Xargs, count) })
}

pub(super) fn per_second(count: u64, since: Instant) -> f64 {
    count as f64 / since.elapsed().as_secs_f64()
}

/// Runs measures against one cluster. `local` is `None` for a site's own cluster.
pub(super) struct Benchmark<'a> {
    pub(super) client: Client,
    pub(super) local: Option<&'a LocalCluster>,
    pub(super) bar: &'a ProgressBar,
    pub(super) sizes: Sizes,
    pub(super) queue: Option<String>,
}

/// The Raft term and each server's use of memory and processor time, at one moment.
pub(super) struct ServerStats {
    pub(super) term: u64,
    pub(super) stats: Vec<ProcessStats>,
}

impl Benchmark<'_> {
    pub(super) async fn measure(&self, measure: Measure, policy: QueuePolicy) -> Result<Figures> {
        match measure {
            Measure::Busy => self.busy(policy).await,
            Measure::Orders => self.orders().await,
            Measure::Xargs => xargs(self.sizes.jobs).await,
            Measure::Idle => self.idle().await,
            Measure::Array => self.array().await,
            Measure::Cycle => self.cycle().await,
            Measure::Failover => self.failover().await,
            Measure::Replace => self.replace().await,
            Measure::Pinned => self.pinned().await,
            Measure::Planning => self.planning().await,
        }
    }

    /// Starts the progress bar afresh, with a label and a length.
    pub(super) fn start_progress(&self, what: &'static str, length: u64) {
        self.bar.set_message(what);
        self.bar.set_length(length);
        self.bar.set_position(0);
    }

    pub(super) async fn read(&self) -> Result<ServerStats> {
        let (status, _) = self.await_status(|_| true).await?;
        let peers =
            Vec::from_iter(status.servers.iter().map(|server| self.client.dialer().server(&server.address)));
        let stats = join_all(peers.iter().map(|peer| peer.call(&ShowProcessStats, COST_TIMEOUT))).await;
        Ok(ServerStats { term: status.term.unwrap_or(0), stats: stats.into_iter().flatten().collect() })
    }

    /// The figures that every measure has: what the servers have used, and how many elections there were,
    /// since `before`.
    pub(super) async fn figures(&self, measure: Measure, jobs: u64, before: ServerStats) -> Result<Figures> {
        let after = self.read().await?;
        let cpu = |reading: &ServerStats| reading.stats.iter().map(|process| process.cpu).sum::<Duration>();
        let largest = |of: fn(&ProcessStats) -> u64| after.stats.iter().map(of).max().unwrap_or(0) >> 20;
        let spent = cpu(&after).saturating_sub(cpu(&before)).as_secs_f64() * 1e6;
        Ok(Figures {
            memory_mib: Some(Memory {
                last: largest(|process| process.memory),
                peak: largest(|process| process.peak_memory),
            }),
            server_cpu_us_per_job: (jobs > 0 && measure != Measure::Failover).then(|| spent / jobs as f64),
            elections: Some(after.term.saturating_sub(before.term)),
            ..Figures::new(measure, jobs)
        })
    }

    pub(super) fn trivial_job(&self) -> Submit {
        workload::job(Flags::default(), &["/bin/true"], self.queue.as_deref())
    }

    pub(super) async fn submit(&self, call: &Submit) -> Result<JobId> {
        Ok(self.client.call_without_timeout(&Submit { id: Uuid::new_v4(), ..call.clone() }).await?)
    }

    /// Waits for a job to finish, and fails unless it completed.
    pub(super) async fn complete(&self, id: JobId) -> Result<()> {
        let job = wait::finished(&self.client, id.into()).await?;
        ensure!(
            job.outcome == Some(Outcome::Completed),
            "job {id} did not complete: {}",
            job.reason.unwrap_or_default()
        );
        Ok(())
    }

    pub(super) async fn count_jobs(&self) -> Result<JobCounts> {
        Ok(self.client.call_without_timeout(&CountJobs).await?)
    }

    /// Waits until this many jobs have resources.
    pub(super) async fn await_allocated(&self, jobs: u64) -> Result<()> {
        self.start_progress("starting", jobs);
        let mut largest = 0;
        let mut since = Instant::now();
        while let holding = self.count_jobs().await?.allocated
            && holding < jobs
        {
            if holding > largest {
                largest = holding;
                since = Instant::now();
            }
            ensure!(since.elapsed() < STALL, "only {holding} of {jobs} jobs have started");
            self.bar.set_position(holding);
            sleep(POLL).await;
        }
        Ok(())
    }

    async fn idle(&self) -> Result<Figures> {
        let count = 20 * u64::from(self.sizes.rounds);
        let call = self.trivial_job();
        let mut times = Vec::new();
        self.start_progress("running jobs", count);
        let before = self.read().await?;
        for _ in self.bar.wrap_iter(0..count) {
            let began = Instant::now();
            self.complete(self.submit(&call).await?).await?;
            times.push(began.elapsed());
        }
        Ok(Figures {
            latency_ms: Percentiles::of(times),
            ..self.figures(Measure::Idle, count, before).await?
        })
    }

    async fn array(&self) -> Result<Figures> {
        let count = self.sizes.jobs;
        let mut call = self.trivial_job();
        call.job.array = Some(format!("1-{count}"));
        self.start_progress("running elements", count);
        let before = self.read().await?;
        let began = Instant::now();
        let id = self.submit(&call).await?;
        let show = async {
            loop {
                sleep(20 * POLL).await;
                let detail =
                    self.client.call_without_timeout(&ShowJob { id: id.into(), awaiting: None }).await?;
                self.bar.set_position(detail.job.array.map_or(0, |array| array.finished));
            }
        };
        tokio::select! {
            result = self.complete(id) => result?,
            Err::<(), anyhow::Error>(error) = show => return Err(error),
        }
        let rate = Some(per_second(count, began));
        Ok(Figures { rate, ..self.figures(Measure::Array, count, before).await? })
    }

    /// Submits `count` jobs, taking the calls in rotation, and returns how many were submitted per second.
    pub(super) async fn fill(&self, calls: &[Submit], count: u64) -> Result<f64> {
        self.start_progress("submitting", count);
        let began = Instant::now();
        let calls = stream::iter(calls.iter().cycle().take(count as usize));
        let submitted = calls.map(|call| self.submit(call)).buffer_unordered(SUBMITTERS);
        submitted
            .try_for_each(async |_| {
                self.bar.inc(1);
                Ok(())
            })
            .await?;
        Ok(per_second(count, began))
    }

    pub(super) async fn set_started(&self, started: bool) -> Result<()> {
        let edit = RulesEdit::Set(vec![("stopped".into(), (!started).to_string())]);
        control(&self.client, Action::EditQueue("default".into(), edit)).await
    }

    /// Keeps a constant backlog, by submitting a job for each one that finishes. On a site's own cluster,
    /// other users' jobs count as finished too.
    async fn cycle(&self) -> Result<Figures> {
        let mix = workload::mix(&self.client, self.queue.as_deref()).await?;
        let backlog = self.sizes.pending.max(1);
        let is_ours = self.local.is_some();
        if is_ours {
            self.set_started(false).await?;
        }
        let submit_rate = Some(self.fill(&mix, backlog).await?);
        if is_ours {
            self.set_started(true).await?;
        }
        self.start_progress("seconds", self.sizes.duration.as_secs());
        let room = Semaphore::new(0);
        let times = RefCell::new(Vec::new());
        let last = Cell::new(JobId(0));
        let submit = async |call| {
            room.acquire().await?.forget();
            let began = Instant::now();
            last.set(last.get().max(self.submit(call).await?));
            times.borrow_mut().push(began.elapsed());
            anyhow::Ok(())
        };
        let load =
            stream::iter(mix.iter().cycle()).map(submit).buffer_unordered(SUBMITTERS).try_collect::<()>();
        let finished = |counts: JobCounts| counts.submitted - counts.active;
        let before = self.read().await?;
        let first = finished(self.count_jobs().await?);
        let began = Instant::now();
        let count = async {
            let mut done = 0;
            while began.elapsed() < self.sizes.duration || times.borrow().is_empty() {
                ensure!(done > 0 || began.elapsed() < STALL, "no job has finished; see `berth why`");
                sleep(POLL).await;
                let more = finished(self.count_jobs().await?).saturating_sub(first + done);
                room.add_permits(more as usize);
                done += more;
                self.bar.set_position(began.elapsed().as_secs());
            }
            Ok(done)
        };
        let done = tokio::select! {
            done = count => done?,
            Err(error) = load => return Err(error),
        };
        let rate = Some(per_second(done, began));
        let figures = self.figures(Measure::Cycle, done, before).await?;
        self.check_outcomes(JobId(last.get().0.saturating_sub(backlog + done.min(1000)))).await?;
        Ok(Figures { rate, submit_rate, latency_ms: Percentiles::of(times.take()), ..figures })
    }

    /// Fails if a benchmark job after this id did not complete, since a rate of failing jobs would mean
    /// nothing.
    async fn check_outcomes(&self, after: JobId) -> Result<()> {
        let listing = Listing { finished_too: true, after: Some(after), ..list::active() };
        let page = self.client.call(&ListJobs(listing)).await?;
        match page.jobs.iter().find(|job| {
            job.name == "bench" && job.outcome.is_some_and(|outcome| outcome != Outcome::Completed)
        }) {
            Some(job) => {
                bail!("job {} did not complete: {}", job.id, job.reason.as_deref().unwrap_or_default())
            }
            None => Ok(()),
        }
    }

    /// Fills `--running` nodes with jobs that do not end, and queues `--pending` less urgent jobs that need
    /// some of those nodes.
    async fn occupy(&self) -> Result<()> {
        let nodes = self.client.call(&ListNodes).await?.len() as u32;
        let running = self.sizes.running;
        ensure!(running < nodes, "--running must leave one of the {nodes} nodes free");
        if running == 0 {
            return Ok(());
        }
        let mut long = workload::job(workload::whole_nodes(1), &["sleep", "86400"], None);
        long.job.limit = Some(Duration::from_secs(2 * 86_400));
        self.fill(std::slice::from_ref(&long), running.into()).await?;
        self.await_allocated(running.into()).await?;
        let mut wide = workload::job(workload::whole_nodes(nodes - running + 1), &["sleep", "86400"], None);
        wide.job.urgency = Some(1);
        wide.job.limit = long.job.limit;
        self.fill(&[wide], self.sizes.pending).await.map(drop)
    }

    async fn failover(&self) -> Result<Figures> {
        let cluster = self.local.context("no local cluster")?;
        let call = self.trivial_job();
        let mut times = Vec::new();
        self.occupy().await?;
        self.start_progress("killing leaders", self.sizes.rounds.into());
        let before = self.read().await?;
        for _ in self.bar.wrap_iter(0..self.sizes.rounds) {
            self.complete(self.submit(&call).await?).await?;
            let leader = Daemon::Server(self.await_settled_servers().await?);
            let began = Instant::now();
            cluster.kill(&leader)?;
            // Time the job until it has finished. A grant alone would not show that its agent has found the
            // new leader.
            self.complete(self.submit(&call).await?).await?;
            times.push(began.elapsed());
            cluster.spawn(&leader)?;
        }
        self.await_settled_servers().await?;
        let figures = self.figures(Measure::Failover, times.len() as u64, before).await?;
        Ok(Figures { latency_ms: Percentiles::of(times), ..figures })
    }

    /// Times restarts by their jobs' events. Each next attempt's tasks end at once, so its job has completed when every
    /// node has started them and has said so.
    async fn replace(&self) -> Result<Figures> {
        let mut call = workload::job(workload::whole_nodes(self.sizes.running), &["break-node"], None);
        call.job.recovery.on_node_loss = Some(OnNodeLoss::Replace);
        self.start_progress("replacing nodes", self.sizes.rounds.into());
        let before = self.read().await?;
        let mut times = Vec::new();
        for _ in self.bar.wrap_iter(0..self.sizes.rounds) {
            let id = self.submit(&call).await?;
            self.complete(id).await?;
            let detail = self.client.call(&ShowJob { id: id.into(), awaiting: None }).await?;
            let time_of = |text: &str| {
                let event = detail.events.iter().find(|event| event.event.contains(text));
                event.map(|event| event.time.0).with_context(|| format!("job {id} has no event `{text}`"))
            };
            time_of("in place of")?;
            times.push(Duration::try_from_secs_f64(time_of("completed")? - time_of("stopping attempt 1")?)?);
            let drained = self.client.call(&ListNodes).await?.into_iter().filter(|node| node.drained);
            control(&self.client, Action::Undrain(drained.map(|node| node.name).collect())).await?;
        }
        let figures = self.figures(Measure::Replace, times.len() as u64, before).await?;
        Ok(Figures { latency_ms: Percentiles::of(times), ..figures })
    }

    /// Waits until every server has applied the same log and hosts its shards, and returns the leader's id.
    pub(super) async fn await_settled_servers(&self) -> Result<u64> {
        let is_settled = |Status { servers, .. }: &Status| {
            let hosts = servers.iter().filter(|server| !server.shards.is_empty()).count();
            let shards: usize = servers.iter().map(|server| server.shards.len()).sum();
            let is_level = servers.iter().all(|server| server.applied == servers[0].applied);
            is_level && hosts >= shards.min(servers.len())
        };
        let (_, leader) = self.await_status(is_settled).await?;
        Ok(leader.id)
    }

    /// Waits for a status that has a leader and meets a condition, and returns it with that leader. A busy leader may
    /// answer too late, and the status then has none.
    pub(super) async fn await_status(
        &self,
        condition: impl Fn(&Status) -> bool,
    ) -> Result<(Status, ServerStatus)> {
        let began = Instant::now();
        loop {
            let status = self.client.status().await?;
            let leader = status.servers.iter().find(|server| Some(server.id) == status.leader).cloned();
            if let Some(leader) = leader.filter(|_| condition(&status)) {
                return Ok((status, leader));
            }
            ensure!(began.elapsed() < STALL, "no server leads, or the others have not caught up with it");
            sleep(10 * POLL).await;
        }
    }
}
