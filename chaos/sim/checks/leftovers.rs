//! What must be true some time after the last fault.

use berth_net::lock;
use berth_sched::ledger::Ledger;
use berth_sched::version::Version;

use super::require;
use crate::setup::Plan;
use crate::world::World;

/// Something that has yet to happen, if anything has.
pub(crate) fn unfinished(world: &World) -> Option<String> {
    let Some(leader) = world.leader().filter(|leader| leader.status().leads) else {
        return Some("there is no leader".into());
    };
    let history = &lock(&world.checker).history;
    let ground_truth = lock(&world.ground_truth);
    let servers = lock(&world.servers);
    let [voters] = &history.voters[..] else { return Some("the group is between two sets of voters".into()) };
    let is_abreast = |id: &&_| {
        servers.running().any(|own| own.id() == **id && own.read(Ledger::index) == history.committed())
    };
    let in_ledger = |ledger: &Ledger| {
        let Ok(graph) = ledger.graph() else { return Some("there is no inventory".into()) };
        let is_out =
            |node: &berth_sched::ledger::Node| !node.is_up() || node.is_suspect || node.drained.is_some();
        let node = ledger.nodes().iter().find(|(_, node)| is_out(node));
        let job = ledger.active_jobs(None).max_by_key(|job| job.state);
        (node.map(|(&id, _)| format!("{} is down or drained", graph[id].name())))
            .or(job.map(|job| format!("{} is {}", job.attempt(), job.state)))
            .or(ledger
                .ssd_shares()
                .iter()
                .next()
                .map(|(id, share)| format!("the SSD of {} is {:?}", id.attempt, share.state)))
    };
    (leader.read(in_ledger))
        .or(ground_truth
            .records
            .keys()
            .next()
            .map(|(_, attempt)| format!("an agent has a record of {attempt}")))
        .or(voters.iter().find(|id| !is_abreast(id)).map(|id| format!("server {id} is behind")))
}

pub(crate) fn at_the_end(world: &World) {
    let checker = lock(&world.checker);
    let ground_truth = lock(&world.ground_truth);
    let unfinished = Vec::from_iter(checker.history.submitted.difference(&checker.book.outcomes.finished));
    require!(Durable, unfinished.is_empty(), "the jobs {unfinished:?} were submitted, and never finished");
    require!(
        NoLeak,
        ground_truth.directories.is_empty(),
        "directories are left: {:?}",
        ground_truth.directories
    );
    for (_, attempt, _) in ground_truth.running() {
        require!(NoLeak, false, "{attempt} is still running");
    }
    let expected = if world.setup.plan == Plan::Stay { Version::FIRST } else { Version::NEWEST };
    require!(Versions, checker.history.version == expected, "the cluster is not at version {expected}");
    for replica in lock(&world.servers).running() {
        replica.read(|ledger| checker.history.compare(replica.id(), ledger, usize::MAX));
    }
}
