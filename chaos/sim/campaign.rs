//! Runs many seeds on all cores, and sums up their counts and failures.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use berth_net::{codec, lock};

use crate::trace::SeedReport;

/// A campaign starts no more seeds after this many have failed, since further failures would only repeat
/// them.
const MAX_FAILURES: usize = 10;

/// The seeds that `BERTH_SIM_SEEDS` names, as `7` or `0..10000`, or `None` if it is not set.
pub(crate) fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("BERTH_SIM_SEEDS").ok()?;
    let seeds = parse_seeds(&text).filter(|seeds| !seeds.is_empty());
    Some(seeds.expect("BERTH_SIM_SEEDS must be a seed such as 7, or a range such as 0..10000"))
}

fn parse_seeds(text: &str) -> Option<Range<u64>> {
    match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().map(|seed: u64| seed..seed.saturating_add(1)),
    }
}

/// The results of all the seeds that have run so far.
#[derive(Default)]
pub(crate) struct Campaign {
    /// Each seed's digest.
    digests: BTreeMap<u64, u64>,
    /// The sum of each count over all seeds.
    counts: BTreeMap<String, u64>,
    /// The first failure of each seed that failed.
    failures: BTreeMap<u64, String>,
    /// The real time that the seeds took.
    seconds: f64,
}

impl Campaign {
    /// Runs the seeds on one thread for each core, and adds their results.
    pub(crate) fn run(&mut self, seeds: impl Iterator<Item = u64> + Send) {
        let began = Instant::now();
        let shared = Mutex::new((seeds, &mut *self));
        let next_seed = || {
            let (seeds, campaign) = &mut *lock(&shared);
            if campaign.failures.len() < MAX_FAILURES { seeds.next() } else { None }
        };
        let work = || {
            while let Some(seed) = next_seed() {
                let report = crate::run::seed(seed);
                lock(&shared).1.add(seed, report);
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(work);
            }
        });
        self.seconds += began.elapsed().as_secs_f64();
    }

    fn add(&mut self, seed: u64, report: SeedReport) {
        self.digests.insert(seed, report.digest);
        if let Some(failure) = report.failure {
            self.failures.insert(seed, failure);
        }
        for (name, count) in report.counts {
            *self.counts.entry(name.into()).or_default() += count;
        }
    }

    /// Whether any seed has raised the count with this name.
    pub(crate) fn has_counted(&self, name: &str) -> bool {
        self.counts.contains_key(name)
    }

    pub(crate) fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Prints the counts and one digest of all seeds, and panics if any seed failed.
    pub(crate) fn report(&self) {
        for (name, count) in &self.counts {
            println!("{count:>12} {name}");
        }
        let digests = Vec::from_iter(self.digests.values().flat_map(|digest| digest.to_le_bytes()));
        let seeds = self.digests.len();
        let digest = u128::from_le_bytes(codec::digest(&digests)) as u64;
        println!("{seeds} seeds in {:.1} s, with the digest {digest:016x}", self.seconds);
        let failures = self.failures.iter().map(|(seed, failure)| {
            format!(
                "\nseed {seed} {failure}\n  replay: BERTH_SIM_SEEDS={seed} BERTH_SIM_TRACE=events \
                 cargo test --workspace --test sim promises -- --nocapture"
            )
        });
        assert!(!self.has_failed(), "{}", String::from_iter(failures));
    }
}
