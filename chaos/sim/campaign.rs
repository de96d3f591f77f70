//! Runs many seeds on all cores, and sums them up.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Mutex;
use std::time::Instant;

use berth_net::{codec, lock};

use crate::trace::Story;

/// After this many failures, further seeds would only repeat them.
const ENOUGH: usize = 10;

/// `BERTH_SIM_SEEDS`, as `7` or `0..10000`.
pub(crate) fn chosen_seeds() -> Option<Range<u64>> {
    let text = std::env::var("BERTH_SIM_SEEDS").ok()?;
    let seeds = || match text.split_once("..") {
        Some((first, end)) => Some(first.parse().ok()?..end.parse().ok()?),
        None => text.parse().ok().map(|seed: u64| seed..seed.saturating_add(1)),
    };
    let seeds = seeds().filter(|seeds| !seeds.is_empty());
    Some(seeds.expect("BERTH_SIM_SEEDS must be a seed such as 7, or a range such as 0..10000"))
}

#[derive(Default)]
pub(crate) struct Campaign {
    digests: BTreeMap<u64, u64>,
    tally: BTreeMap<String, u64>,
    failures: BTreeMap<u64, String>,
    seconds: f64,
}

impl Campaign {
    pub(crate) fn run(&mut self, seeds: impl Iterator<Item = u64> + Send) {
        let began = Instant::now();
        let shared = Mutex::new((seeds, &mut *self));
        let next = || {
            let (seeds, campaign) = &mut *lock(&shared);
            seeds.next().filter(|_| campaign.failures.len() < ENOUGH)
        };
        let work = || {
            while let Some(seed) = next() {
                let story = crate::run::seed(seed);
                lock(&shared).1.add(seed, story);
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|scope| (0..threads).for_each(|_| _ = scope.spawn(work)));
        self.seconds += began.elapsed().as_secs_f64();
    }

    fn add(&mut self, seed: u64, story: Story) {
        self.digests.insert(seed, story.digest);
        self.failures.extend(story.failure.map(|failure| (seed, failure)));
        for (what, count) in story.tally {
            *self.tally.entry(what.into()).or_default() += count;
        }
    }

    pub(crate) fn saw(&self, what: &str) -> bool {
        self.tally.contains_key(what)
    }

    pub(crate) fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    /// Prints what happened, and fails if any seed did.
    pub(crate) fn conclude(&self) {
        for (what, count) in self.tally.iter() {
            println!("{count:>12} {what}");
        }
        let digests = Vec::from_iter(self.digests.values().flat_map(|digest| digest.to_le_bytes()));
        let seeds = self.digests.len();
        let digest = u128::from_le_bytes(codec::digest(&digests)) as u64;
        println!("{seeds} seeds in {:.1} s, with the digest {digest:016x}", self.seconds);
        let report = self.failures.iter().map(|(seed, failure)| {
            format!(
                "\nseed {seed} {failure}\n  replay: BERTH_SIM_SEEDS={seed} BERTH_SIM_TRACE=events \
                 cargo test --workspace --test sim promises -- --nocapture"
            )
        });
        assert!(!self.has_failed(), "{}", String::from_iter(report));
    }
}
