//! The seeded simulation: a whole cluster in one thread, on a virtual clock, network and disk.
//!
//! A seed decides the cluster, its workload and its faults, and always replays in the same way. The servers
//! are berth's own Raft, actors and handlers, and the simulated users send them the calls that the command
//! line sends. `docs/promises.md` says what is checked, and how to run it.
//!
//! | Part | Holds |
//! | --- | --- |
//! | `run` | the script of one seed; **start here** |
//! | `setup`, `world` | what a seed decides before it starts, and the state that all parts share |
//! | `model/` | the servers, nodes, network, users and admins |
//! | `faults/` | crashes, freezes, partitions and the other faults |
//! | `checks/` | the promises, checked after every commit, every answer and every start of a task |
//! | `trials` | attempts to starve a job, after the faults have stopped |
//! | `scenes` | tests with a fixed order of faults |
//! | `executor`, `dice`, `trace` | the virtual clock, the random numbers, and the record of a seed |
//! | `campaign` | running many seeds, and summing them up |
//! | `plants/` | patches that plant a bug, to show that a check can fail |

mod campaign;
mod checks;
mod dice;
mod executor;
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

/// The seeds that every test run starts with. Between them they reach all of [`required_coverage`].
const FIXED_SEEDS: [u64; 26] = [
    85, 112, 126, 166, 171, 172, 173, 180, 205, 206, 207, 212, 217, 218, 219, 222, 226, 235, 242, 248, 249,
    250, 252, 255, 329, 832,
];
/// Any change to the code may send a seed another way. If the fixed seeds then miss some of the required
/// coverage, these seeds are run, four at a time, until nothing is missing.
const SPARE_SEEDS: std::ops::Range<u64> = 1000..1400;

/// The names of the counts in [`trace`] that must not stay zero. Seeds that passed without reaching these
/// cases would prove little.
fn required_coverage() -> Vec<String> {
    let mut names = Vec::new();
    for point in TriggerPoint::ALL {
        names.extend(Target::ALL.map(|target| target.count_name(point)));
    }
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
        "reads of the log index",
        "listings checked",
        "jobs shown",
        "forecasts",
        "audits",
        "servers frozen",
        "leaders replaced while frozen",
        "agents frozen",
        "nodes lost while their agent was frozen",
        "calls that waited for a frozen process",
        "grants beside foreign use",
        "commits with more foreign use than fits",
        "grants that kept off a reservation",
        "grants on nodes reserved for their user",
        "grants that filled a queue's limit",
        "grants that filled a user's limit",
    ];
    names.extend(others.map(String::from));
    names
}

fn missed_coverage(campaign: &Campaign) -> Vec<String> {
    required_coverage().into_iter().filter(|name| !campaign.has_counted(name)).collect()
}

#[test]
fn the_promises_hold() {
    let mut campaign = Campaign::default();
    if let Some(seeds) = campaign::chosen_seeds() {
        campaign.run(seeds);
        return campaign.report();
    }
    campaign.run(FIXED_SEEDS.into_iter());
    for first in SPARE_SEEDS.step_by(4) {
        if !missed_coverage(&campaign).is_empty() && !campaign.has_failed() {
            campaign.run(first..first + 4);
        }
    }
    campaign.report();
    assert_eq!(missed_coverage(&campaign), [""; 0], "no seed got there");
}

#[test]
fn a_seed_replays_exactly() {
    let digests = || [7, 18, 135].map(|seed| run::seed(seed).digest);
    let first @ [a, b, c] = digests();
    assert_eq!(first, std::thread::scope(|scope| scope.spawn(digests).join().unwrap()));
    assert!(a != b && b != c, "different seeds left the same trace");
}
