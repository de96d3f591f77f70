//! A whole cluster in one thread, on a virtual clock, network and disk. `docs/promises.md` says how to run it.

mod campaign;
mod checks;
mod dice;
mod faults;
mod model;
mod run;
mod scenes;
mod setup;
mod trace;
mod trials;
mod world;

use self::campaign::Campaign;
use self::faults::{Target, TriggerPoint};

/// Short ones that between them reach all of [`coverage`], about twice.
const FIXED_SEEDS: [u64; 17] = [0, 7, 18, 39, 43, 47, 71, 84, 85, 94, 112, 119, 126, 129, 135, 136, 150];
/// Any change to the code changes what a seed does, so a few more may be needed to reach everything.
const SPARE_SEEDS: std::ops::Range<u64> = 200..400;

/// What the seeds must have done between them for their passing to mean anything.
fn coverage() -> Vec<String> {
    let ambushes = TriggerPoint::ALL.into_iter().flat_map(|step| Target::ALL.map(|target| target.at(step)));
    let others = [
        "messages delayed",
        "messages dropped",
        "messages repeated",
        "messages stopped by a partition",
        "unsynced writes lost",
        "ledgers restored from a snapshot",
        "snapshots sent",
        "servers added",
        "servers removed",
        "nodes lost",
        "shares quarantined",
        "attempts preempted",
        "attempts after the first",
        "tasks taken over by a new agent",
        "tasks that ended with no server running",
        "retries that reached the log",
        "commands that shared an entry",
        "placements made again without shards",
        "attempts prepared again by a new agent",
        "calls refused by an older release",
        "rollbacks",
        "upgrades refused",
        "upgrades",
        "commits in version 2",
        "logs damaged",
        "snapshots damaged",
        "tasks frozen",
        "tasks thawed",
        "renewals by witnesses",
        "changes of witnesses",
        "leases that ran out",
        "attempts that ran beside a frozen one",
        "clones refused",
        "nodes declared dead",
        "clients lost",
        "large jobs started past a stream",
        "large jobs under a limit started past a stream",
        "jobs that avoid others started past a stream",
    ];
    ambushes.chain(others.map(String::from)).collect()
}

#[test]
fn the_promises_hold() {
    let mut campaign = Campaign::default();
    if let Some(seeds) = campaign::chosen_seeds() {
        campaign.run(seeds);
        return campaign.conclude();
    }
    let missed = |campaign: &Campaign| Vec::from_iter(coverage().into_iter().filter(|it| !campaign.saw(it)));
    campaign.run(FIXED_SEEDS.into_iter());
    for first in SPARE_SEEDS.step_by(4) {
        if !missed(&campaign).is_empty() && !campaign.has_failed() {
            campaign.run(first..first + 4);
        }
    }
    campaign.conclude();
    assert_eq!(missed(&campaign), [""; 0], "no seed got there");
}

#[test]
fn a_seed_replays_exactly() {
    let digests = || [7, 18, 135].map(|seed| run::seed(seed).digest);
    let first @ [a, b, c] = digests();
    assert_eq!(first, std::thread::scope(|scope| scope.spawn(digests).join().unwrap()));
    assert!(a != b && b != c, "different seeds left the same trace");
}
