//! What one server has measured of its own work, for the metrics and for `berth bench`.

use std::time::Duration;

use berth_sched::version::NewIn;
use serde::{Deserialize, Serialize};

use crate::Role::{Admin, User};
use crate::call;

/// A histogram has this many buckets for each doubling of the time, which puts a percentile within a fifth.
pub const BUCKETS_PER_DOUBLING: usize = 4;
/// The upper bound of the first bucket, in seconds.
const SHORTEST: f64 = 0.000_25;
/// The number of buckets that have an upper bound. The last is about a minute.
const BOUNDED_BUCKETS: usize = 18 * BUCKETS_PER_DOUBLING + 1;

/// Asks any server for its [`Measurements`].
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowMeasurements(#[serde(with = "NewIn::<2>")] pub ());

call!(ShowMeasurements, "measurements" -> Measurements, by Admin | User(_));

/// One server's measurements since its process started. All but the last grow only while the server leads.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Measurements {
    /// From the arrival of a submission until it is committed.
    #[serde(with = "NewIn::<2>")]
    pub submission: Histogram,
    /// From proposing a log entry until it is applied.
    pub commit: Histogram,
    /// One scheduling pass, without committing its decisions.
    pub pass: Histogram,
    /// For each job that starts: from the first change that its pass took in, such as a release, until its
    /// grant is committed.
    pub start: Histogram,
    /// For each release whose pass starts a job: from that release until the pass's grants are committed.
    pub next_start: Histogram,
    /// From the last message of the previous leader until this server has a quorum and the whole log.
    pub takeover: Histogram,
    /// For how many started jobs the rack shards found the resources, and for how many the leader did.
    pub placed_by_shards: u64,
    pub placed_by_leader: u64,
    /// For how many agents this server stands by.
    pub standbys: u64,
}

/// Counts of times, in buckets whose bounds grow by a constant factor.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram {
    /// The count of each bucket, as far as the last that has any.
    counts: Vec<u64>,
    pub sum: Duration,
}

impl Histogram {
    /// Counts a time this often.
    pub fn observe(&mut self, time: Duration, count: u32) {
        let doublings = (time.as_secs_f64() / SHORTEST).log2();
        let bucket = ((doublings * BUCKETS_PER_DOUBLING as f64).ceil() as usize).min(BOUNDED_BUCKETS);
        self.counts.resize(self.counts.len().max(bucket + 1), 0);
        self.counts[bucket] += u64::from(count);
        self.sum = self.sum.saturating_add(time.saturating_mul(count));
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bucket's upper bound in seconds, with its count. The last bound is infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bound = |bucket| SHORTEST * (bucket as f64 / BUCKETS_PER_DOUBLING as f64).exp2();
        let bounds = (0..BOUNDED_BUCKETS).map(bound).chain([f64::INFINITY]);
        bounds.zip(self.counts.iter().copied().chain(std::iter::repeat(0)))
    }

    /// What has been counted since this histogram was equal to `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let counts =
            self.buckets().zip(earlier.buckets()).map(|((_, now), (_, then))| now.saturating_sub(then));
        Self { counts: counts.collect(), sum: self.sum.saturating_sub(earlier.sum) }
    }

    /// A time in seconds that this percentage of the counted times did not exceed. `None` if nothing is
    /// counted.
    pub fn percentile(&self, percent: u64) -> Option<f64> {
        let wanted = (self.count() * percent).div_ceil(100).max(1);
        let mut seen = 0;
        self.buckets().find_map(|(bound, count)| {
            seen += count;
            (seen >= wanted).then_some(bound)
        })
    }
}

#[test]
fn a_percentile_is_the_bound_of_its_bucket() {
    let mut histogram = Histogram::default();
    assert_eq!(histogram.percentile(50), None);
    histogram.observe(Duration::ZERO, 49);
    histogram.observe(Duration::from_micros(900), 50);
    let earlier = histogram.clone();
    histogram.observe(Duration::MAX, 1);
    let percentiles = [49, 50, 99, 100].map(|percent| histogram.percentile(percent).unwrap());
    assert_eq!(percentiles, [0.000_25, 0.001, 0.001, f64::INFINITY]);
    assert_eq!((histogram.count(), histogram.since(&earlier).count()), (100, 1));
}
