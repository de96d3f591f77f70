//! How long each user's jobs really take, and how long jobs have lately waited. The policy `adaptive` orders
//! jobs by these. They are recorded under every policy, so that they are there when an admin switches to it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Ledger;
use super::user_usage::{dominant_share, halved};
use crate::graph::Graph;
use crate::job::{JobId, Outcome, Spec, Uid};
use crate::time::Timestamp;
use crate::version::Version;

/// In a ratio, shorter times count as this long, because a job's start and end take about as much.
const SHORTEST: Duration = Duration::from_secs(10);
/// What a job without a time limit is taken to ask for.
const WITHOUT_LIMIT: Duration = Duration::from_secs(86_400);
/// Each time that past jobs have run for this part of a job's time limit, they may divide its likely run time
/// by one more. So brief jobs are no cheap way to make a long one look short.
const EVIDENCE: f64 = 0.003;
/// The weight of one millisecond of the whole machine.
const WEIGHT_UNIT: f64 = 65_536.0;
/// The time after which a job counts half as much toward the likely run time of later jobs.
const RUN_HALF_LIFE: Duration = Duration::from_secs(86_400);
/// The time after which a wait counts half as much toward the longest recent wait.
const WAIT_HALF_LIFE: Duration = Duration::from_secs(30 * 86_400);
/// The value of a stored logarithm that stands for 1.
const LOG_UNIT: f64 = 65_536.0;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct RunTimes {
    by_class: BTreeMap<JobClass, Average>,
    /// The same for all of each user's jobs together.
    by_user: BTreeMap<Uid, Average>,
    /// The longest recent wait of a job, and when that job started.
    longest_wait: (Duration, Timestamp),
}

/// One user's jobs whose sizes are within the same power of two, and whose time limits are too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct JobClass {
    user: Uid,
    size: u32,
    /// `None` for jobs without a time limit.
    limit: Option<u32>,
}

/// The mean logarithm of the ratio of some jobs' run times to their time limits. Each job counts by its size
/// and the time that it ran, so many tiny jobs do not outweigh one real job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Average {
    /// In units of [`LOG_UNIT`], to the base 2.
    log_ratio: i32,
    /// The decayed sum of the jobs' weights, as of `at`.
    weight: u64,
    at: Timestamp,
}

impl Average {
    fn ratio(&self) -> f64 {
        (f64::from(self.log_ratio) / LOG_UNIT).exp2()
    }

    /// The most by which these jobs may divide the likely run time of a job that has this weight at its time
    /// limit.
    fn max_divisor(&self, weight_at_limit: f64) -> f64 {
        1.0 + self.weight as f64 / (EVIDENCE * weight_at_limit)
    }

    fn add(&mut self, log_ratio: f64, new_weight: f64, now: Timestamp) {
        let old_weight = self.weight as f64 * halved(now.since(self.at).div_duration_f64(RUN_HALF_LIFE));
        let weight = old_weight + new_weight;
        let mean = (f64::from(self.log_ratio) * old_weight + log_ratio * new_weight) / weight;
        *self = Self { log_ratio: mean.round() as i32, weight: weight as u64, at: now };
    }
}

/// How much a job that runs for this long counts. It is never zero.
fn weight(graph: &Graph, spec: &Spec, time: Duration) -> f64 {
    (time.as_millis() as f64 * dominant_share(graph, &spec.size) * WEIGHT_UNIT).max(1.0)
}

impl JobClass {
    fn of(graph: &Graph, user: Uid, spec: &Spec) -> Self {
        let share = (dominant_share(graph, &spec.size) * (1u64 << 48) as f64) as u64;
        Self { user, size: share.max(1).ilog2(), limit: spec.limit_scale() }
    }
}

/// The time that a job's run time is compared with.
fn reference_time(spec: &Spec) -> Duration {
    spec.limit.unwrap_or(WITHOUT_LIMIT).max(SHORTEST)
}

/// The binary logarithm of a time's milliseconds, in units of [`LOG_UNIT`]. It uses only products, because
/// the standard library's `log2` may give different results on different servers' platforms.
fn log2(time: Duration) -> f64 {
    let millis = time.as_millis().max(1);
    let mut log = LOG_UNIT * f64::from(millis.ilog2());
    let mut rest = millis as f64 / (1u128 << millis.ilog2()) as f64;
    let mut bit = LOG_UNIT / 2.0;
    while bit >= 1.0 {
        rest *= rest;
        if rest >= 2.0 {
            rest /= 2.0;
            log += bit;
        }
        bit /= 2.0;
    }
    log
}

impl Ledger {
    /// How long a job is likely to run, which is never beyond its time limit. It goes by the jobs of its
    /// class, as far as those are evidence enough to depart from all of its user's jobs. Applying a command
    /// must not depend on this, since it may differ between platforms.
    pub(crate) fn likely_run_time(&self, user: Uid, spec: &Spec) -> Option<Duration> {
        let graph = self.graph().ok()?;
        let Some(of_user) = self.run_times.by_user.get(&user) else { return spec.limit };
        let at_limit = weight(graph, spec, reference_time(spec));
        let lowest = 1.0 / of_user.max_divisor(at_limit);
        let usual = of_user.ratio().max(lowest);
        let of_class = self.run_times.by_class.get(&JobClass::of(graph, user, spec));
        let ratio = of_class
            .map_or(usual, |class| class.ratio().max(usual / class.max_divisor(at_limit)).max(lowest));
        let likely = Duration::try_from_secs_f64(reference_time(spec).as_secs_f64() * ratio).ok();
        likely.into_iter().chain(spec.limit).min()
    }

    /// The longest time that a job has lately waited for its start.
    pub(crate) fn longest_recent_wait(&self, now: Timestamp) -> Duration {
        let (wait, at) = self.run_times.longest_wait;
        let decay = halved(now.since(at).div_duration_f64(WAIT_HALF_LIFE));
        Duration::from_millis((wait.as_millis() as f64 * decay) as u64)
    }

    /// Records the wait of a job whose first attempt starts now.
    pub(super) fn record_wait(&mut self, submitted: Timestamp) {
        let wait = self.now.since(submitted);
        if self.version >= Version(2) && wait > self.longest_recent_wait(self.now) {
            self.run_times.longest_wait = (wait, self.now);
        }
    }

    /// Forgets what has been learned of a running job's class if the job moves to another. The job's run time
    /// would otherwise escape the class that let it start early.
    pub(super) fn note_new_limit(&mut self, user: Uid, old: &Spec, new: &Spec) {
        let Ok(graph) = self.graph() else { return };
        let class = JobClass::of(graph, user, old);
        if class != JobClass::of(graph, user, new) {
            self.run_times.by_class.remove(&class);
        }
    }

    /// Records the run time of a job whose attempt was stopped at `stopped`. A preemption or a lost node says
    /// nothing of how long the job would have taken.
    pub(super) fn record_run_time(&mut self, id: JobId, stopped: Timestamp) {
        let (Ok(graph), Some(job)) = (self.graph(), self.active.get(&id)) else { return };
        let is_cut_short = matches!(job.outcome, Some(Outcome::Preempted | Outcome::NodeLost));
        if self.version < Version(2) || is_cut_short || job.spec.gang().is_some() {
            return;
        }
        let run_time = stopped.since(job.started.unwrap_or(stopped));
        let log_ratio = log2(run_time.max(SHORTEST)) - log2(reference_time(&job.spec));
        let class = JobClass::of(graph, job.user, &job.spec);
        let weight = weight(graph, &job.spec, run_time);
        self.run_times.by_user.entry(job.user).or_default().add(log_ratio, weight, self.now);
        self.run_times.by_class.entry(class).or_default().add(log_ratio, weight, self.now);
    }
}

#[test]
fn the_logarithm_agrees_with_the_standard_librarys() {
    for millis in [1, 2, 3, 10_000, 86_400_000, u64::MAX] {
        let expected = (millis as f64).log2() * LOG_UNIT;
        assert!((log2(Duration::from_millis(millis)) - expected).abs() <= 1.0, "{millis}");
    }
}
