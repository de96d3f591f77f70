//! The measure `busy`: a full machine under a deep, mixed queue of many users.
//!
//! Run times grow with the machine, so that about as many jobs end in a second whatever its size. The costs
//! for each start of two machines can then be compared.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_net::api::control::Action;
use berth_net::api::jobs::Submit;
use berth_net::api::measurements::{Measurements, ShowMeasurements};
use berth_net::api::resources::{ListNodes, ListResources};
use berth_net::api::servers::{ProcessStats, ShowProcessStats};
use berth_sched::job::Uid;
use berth_sched::policy::{QueuePolicy, RulesEdit};
use berth_sched::request::Flags;
use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::figures::{Busy, Figures, Percentiles};
use super::measures::{Benchmark, STALL, ServerStats};
use super::{Measure, workload};
use crate::cli::common::client::control;

const USERS: u32 = 100;
const FIRST_UID: u32 = 50_000;
/// How many different jobs each user submits, over and over.
const JOBS_PER_USER: u32 = 10;
/// About this many jobs end in a second.
const ENDS_PER_SECOND: f64 = 50.0;
const ARRAY_ELEMENTS: u32 = 20;
/// One user's running jobs may have this part of the machine's cores.
const USER_SHARE: f64 = 0.25;
/// How long the scheduler has to fill the machine before the measuring begins, and how much longer for each node.
/// Every agent then gets orders at once.
const WARM_UP: Duration = Duration::from_secs(3);
const WARM_UP_PER_NODE: Duration = Duration::from_micros(500);
/// How many times the utilisation is read. On a large machine, each reading costs the leader as much as many starts.
const SAMPLES: u32 = 15;

/// One of a user's jobs, before its times are scaled to the machine.
struct Draft {
    flags: Flags,
    /// How many nodes' worth of cores it takes.
    nodes: f64,
    /// How many times it runs for each submission.
    elements: u32,
    /// Its run time, in any unit.
    time: f64,
}

/// Of a hundred jobs, 50 take part of a node, 10 are arrays of such jobs, 25 take a few whole nodes, and 15
/// take up to 64. One job in five hundred takes an eighth of the machine instead.
fn draft(rng: &mut Rng, number: u32, nodes: u32, cores: u32) -> Draft {
    let time = 8f64.powf(rng.f64());
    let width = match number % 100 {
        _ if number % 501 == 250 => nodes / 8,
        0..15 => rng.u32(8..=64).min(nodes / 8),
        15..40 => rng.u32(1..8).min(nodes / 8),
        _ => 0,
    };
    if width > 0 {
        return Draft { flags: workload::whole_nodes(width), nodes: width.into(), elements: 1, time };
    }
    let taken = (cores >> rng.u32(1..=4)).max(1);
    let flags = Flags { nodes: Some(1), cores: taken, ..Flags::default() };
    let elements = if number % 100 < 50 { ARRAY_ELEMENTS } else { 1 };
    Draft { flags, nodes: f64::from(taken) / f64::from(cores), elements, time }
}

/// The submissions that first fill the machine, and those to make in rotation after them. The first ones are
/// partly done, as they would be at any moment of a busy day. Each user asks for between 1.2 and 6 times as
/// long as their jobs take.
fn submissions(nodes: u32, cores: u32) -> (Vec<Submit>, Vec<Submit>) {
    let mut rng = Rng::with_seed(1);
    let mut numbers = Vec::from_iter(0..USERS * JOBS_PER_USER);
    rng.shuffle(&mut numbers);
    let drafts = Vec::from_iter(numbers.into_iter().map(|number| draft(&mut rng, number, nodes, cores)));
    let runs: f64 = drafts.iter().map(|draft| f64::from(draft.elements)).sum();
    let node_time: f64 =
        drafts.iter().map(|draft| f64::from(draft.elements) * draft.nodes * draft.time).sum();
    let seconds_per_unit = f64::from(nodes) * runs / (ENDS_PER_SECOND * node_time);
    let submission = |number: u32, &Draft { ref flags, elements, time, .. }: &Draft, part_left: f64| {
        let user = Uid(FIRST_UID + number % USERS);
        let seconds = time * seconds_per_unit * part_left;
        let mut call = workload::job(flags.clone(), &["sleep", &format!("{seconds:.3}")], None);
        call.user = user;
        call.job.limit = Some(Duration::from_secs_f64(1.0 + seconds * (1.2 + f64::from(user.0 % 5) * 1.2)));
        call.job.array = (elements > 1).then(|| format!("1-{elements}"));
        call
    };
    let mut first = Vec::new();
    let mut free_nodes = f64::from(nodes);
    for (number, draft) in (0..).zip(drafts.iter().cycle()) {
        if free_nodes <= 0.0 {
            break;
        }
        free_nodes -= f64::from(draft.elements) * draft.nodes;
        first.push(submission(number, draft, rng.f64()));
    }
    (first, (0..).zip(&drafts).map(|(number, draft)| submission(number, draft, 1.0)).collect())
}

impl Benchmark<'_> {
    pub(super) async fn busy(&self, policy: QueuePolicy) -> Result<Figures> {
        let nodes = self.client.call(&ListNodes).await?.len() as u32;
        let (cores, _) = self.cores().await?;
        let (first_calls, calls) = submissions(nodes, cores as u32 / nodes);
        let max_per_user = ("max-per-user".into(), format!("core={}", (cores * USER_SHARE).ceil()));
        control(&self.client, Action::EditQueue("default".into(), RulesEdit::Set(vec![max_per_user])))
            .await?;
        control(&self.client, Action::Configure(vec![("queue.policy".into(), policy.to_string())])).await?;
        self.set_started(false).await?;
        self.fill(&first_calls, first_calls.len() as u64).await?;
        let submit_rate = Some(self.fill(&calls, self.sizes.pending).await?);
        let term = self.read().await?.term;
        self.set_started(true).await?;
        sleep((WARM_UP + WARM_UP_PER_NODE * nodes).min(self.sizes.duration)).await;

        self.start_progress("seconds", self.sizes.duration.as_secs());
        // An election while the machine was filled counts too.
        let before = ServerStats { term, ..self.read().await? };
        let (stats_before, measured_before) = self.read_leader().await?;
        let began = Instant::now();
        let mut allocated = Vec::new();
        while allocated.is_empty() || began.elapsed() < self.sizes.duration {
            sleep(self.sizes.duration / SAMPLES).await;
            allocated.push(self.cores().await?.1);
            self.bar.set_position(began.elapsed().as_secs());
        }
        let (stats, measured) = self.read_leader().await?;
        let seconds = began.elapsed().as_secs_f64();
        ensure!(self.count_jobs().await?.active > 0, "the queue has run empty; raise --pending");

        let start_times = measured.start.since(&measured_before.start);
        let starts = start_times.count();
        let per_start = |total: f64| (starts > 0).then(|| total / starts as f64);
        let busy = Busy {
            policy,
            leader_cpu_us_per_start: per_start(
                stats.cpu.saturating_sub(stats_before.cpu).as_secs_f64() * 1e6,
            ),
            utilisation: allocated.iter().sum::<f64>() / allocated.len() as f64 / cores,
            placed_by_shards: per_start(
                measured.placed_by_shards.saturating_sub(measured_before.placed_by_shards) as f64,
            ),
            each_start_ms: Percentiles::of_histogram(&start_times),
            pass_ms: Percentiles::of_histogram(&measured.pass.since(&measured_before.pass)),
        };
        Ok(Figures {
            rate: Some(starts as f64 / seconds),
            submit_rate,
            latency_ms: Percentiles::of_histogram(&measured.next_start.since(&measured_before.next_start)),
            busy: Some(busy),
            ..self.figures(Measure::Busy, starts, before).await?
        })
    }

    /// The machine's cores, and how many of them are allocated.
    async fn cores(&self) -> Result<(f64, f64)> {
        let call = self.client.call_without_timeout(&ListResources);
        let resources = timeout(STALL, call).await.context("the leader does not list the resources")??;
        let cores = resources.totals.get("core").context("the machine has no cores")?;
        Ok((cores.total.0, cores.allocated.0))
    }

    async fn read_leader(&self) -> Result<(ProcessStats, Measurements)> {
        let (_, leader) = self.await_status(|_| true).await?;
        let peer = self.client.dialer().server(&leader.address);
        Ok((peer.call(&ShowProcessStats, STALL).await?, peer.call(&ShowMeasurements(()), STALL).await?))
    }
}
