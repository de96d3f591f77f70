//! Tests with a fixed order of faults and calls. Most ask how soon the cluster recovers, which only a virtual
//! clock can measure reliably. All the checks of the seeded runs apply here too.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::control::{Action, Control};
use berth_net::{ServerId, lock};
use berth_sched::job::{JobId, Outcome, State, Uid};
use berth_sched::ledger::{Command, JobAction, Ledger, MemberChange, Selection};
use berth_sched::request::Flags;
use berth_sched::time::Timestamp;
use tokio::time::{sleep, timeout};

use crate::model::{Caller, Host, User, submission};
use crate::setup::{ReleasePlan, Setup};
use crate::trace::SeedReport;
use crate::world::World;
use crate::{dice, run};

/// The `nodes.grace` of every scene.
const GRACE: Duration = Duration::from_secs(3);
/// The longest time from an election until a silent node is declared lost: the grace, and a second for the
/// leader to notice the silence and commit the loss.
const LOSS_TIMEOUT: Duration = GRACE.saturating_add(Duration::from_secs(1));

/// Plays a scene with four seeds, and requires each to pass. The scene begins once all nodes are up, and no
/// fault comes but those that it injects.
fn play<F: Future<Output = ()> + Send + 'static>(scene: fn(Arc<World>) -> F) -> [SeedReport; 4] {
    play_with(|_| {}, scene)
}

/// Plays a scene as [`play`] does, after `adjust` has changed each seed's setup.
fn play_with<F: Future<Output = ()> + Send + 'static>(
    adjust: fn(&mut Setup),
    scene: fn(Arc<World>) -> F,
) -> [SeedReport; 4] {
    let setup = || {
        let mut setup = Setup {
            faults: Vec::new(),
            harms_nodes: true,
            release_plan: ReleasePlan::Newest,
            ..Setup::draw()
        };
        setup.config.nodes.grace = GRACE;
        setup.client_config.nodes.grace = GRACE;
        adjust(&mut setup);
        setup
    };
    let script = |world: Arc<World>| async move {
        let whole = async {
            let up = |ledger: &Ledger| ledger.nodes().values().filter(|node| node.is_up()).count();
            until_ledger(&world, |ledger| up(ledger) == world.nodes.len()).await;
            scene(world).await;
        };
        timeout(20 * GRACE, whole).await.expect("the scene ends");
    };
    [0, 1, 2, 3].map(|seed| {
        let report = run::run_script(seed, setup, script);
        assert_eq!(report.failure, None, "seed {seed}");
        report
    })
}

/// Waits until a condition is true, looking every virtual millisecond.
async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Waits until there is a leader whose ledger meets a condition.
async fn until_ledger(world: &World, condition: impl Fn(&Ledger) -> bool) {
    until(|| world.leader().is_some_and(|leader| leader.read(&condition))).await;
}

/// Crashes servers, and returns once there is a leader again. They restart only after longer than an election
/// takes.
async fn crash_until_new_leader(world: &Arc<World>, dead: Vec<ServerId>) {
    for id in dead {
        assert!(world.crash_server(id));
        world.after(2 * GRACE, move |world| world.start_server(id));
    }
    until(|| world.leader().is_some()).await;
}

/// The call by which user 1 cancels a job.
fn cancel_call(job: JobId) -> Control {
    let action = Action::Jobs(Selection::These(vec![job.into()]), JobAction::Cancel);
    Control { id: dice::uuid(), user: Uid(1), action }
}

#[test]
fn a_new_leader_loses_no_healthy_node_and_a_dead_one_within_the_grace() {
    let reports = play(|world| async move {
        let leader = || vec![world.leader().unwrap().id()];
        crash_until_new_leader(&world, leader()).await;
        sleep(3 * GRACE).await;

        let dead = &world.nodes[0];
        dead.kill_agent();
        crash_until_new_leader(&world, leader()).await;
        let is_lost =
            |ledger: &Ledger| ledger.nodes().get(&dead.id).is_some_and(|node| node.lost_at.is_some());
        let noticed = until_ledger(&world, is_lost);
        timeout(LOSS_TIMEOUT, noticed).await.expect("the dead node is lost in time");
        sleep(2 * GRACE).await;
    });
    assert_eq!(reports.map(|report| report.counts["nodes lost"]), [1; 4]);
}

#[test]
fn a_job_whose_nodes_lost_power_in_the_prolog_is_canceled_within_the_grace_of_a_restart() {
    play(|world| async move {
        let user = User::new(&world, Uid(1));
        let job = JobId(1);
        let cut = async {
            until(|| !lock(&world.ground_truth).records.is_empty()).await;
            for node in &world.nodes {
                node.cut_power(&world);
            }
        };
        tokio::join!(user.submit_whole_machine(), cut);
        assert!(lock(&world.ground_truth).tasks.is_empty());
        let servers = lock(&world.servers).ids();
        crash_until_new_leader(&world, servers).await;

        let cancel = async {
            Caller::user(&world, Uid(1)).write(&cancel_call(job)).await.unwrap();
            let ending = |ledger: &Ledger| ledger.job(job).ok().map(|job| (job.state, job.outcome));
            until_ledger(&world, |ledger| ending(ledger) == Some((State::Finished, Some(Outcome::Canceled))))
                .await;
        };
        timeout(LOSS_TIMEOUT, cancel).await.expect("the cancel finishes in time");
    });
}

#[test]
fn agents_leave_a_leader_that_is_cut_off_in_the_middle_of_losing_a_node() {
    let reports = play(|world| async move {
        let leader = world.leader().unwrap().id();
        let servers = lock(&world.servers).ids();
        let others = servers.into_iter().filter(|&id| id != leader).map(Host::Server);
        let others = BTreeSet::from_iter(others);
        world.nodes[0].kill_agent();
        // The leader is cut off just before it finds the node suspect, so it proposes that without a quorum.
        sleep(GRACE / 2 - Duration::from_millis(100)).await;
        let isolated = BTreeSet::from([Host::Server(leader)]);
        lock(&world.network).partition(isolated.clone(), others.clone(), 3 * GRACE);
        lock(&world.network).partition(others, isolated, 3 * GRACE);
        sleep(4 * GRACE).await;
    });
    assert_eq!(reports.map(|report| report.counts["nodes lost"]), [1; 4]);
}

#[test]
fn servers_that_are_all_frozen_for_longer_than_the_grace_lose_no_node() {
    let reports = play(|world| async move {
        let servers = lock(&world.servers).ids();
        for id in servers {
            world.freeze_server(id, 2 * GRACE);
        }
        let index_before = lock(&world.checker).history.committed();
        sleep(2 * GRACE - Duration::from_millis(1)).await;
        assert_eq!(lock(&world.checker).history.committed(), index_before);
        sleep(2 * GRACE).await;
    });
    assert_eq!(reports.map(|report| report.counts.contains_key("nodes lost")), [false; 4]);
}

/// A lone server still leads when it goes on, so only its own clock can tell it that the nodes were not
/// silent.
#[test]
fn a_lone_server_that_is_frozen_for_longer_than_the_grace_loses_no_node() {
    let keep_one_server = |setup: &mut Setup| {
        setup.config.servers.truncate(1);
        setup.client_config.servers.truncate(1);
    };
    let reports = play_with(keep_one_server, |world| async move {
        // The order in which its timers fire afterwards depends on the moment of the freeze.
        for _ in 0..4 {
            world.freeze_server(1, GRACE + Duration::from_millis(500));
            sleep(GRACE + dice::millis(1000..=1500)).await;
        }
    });
    assert_eq!(reports.map(|report| report.counts.contains_key("nodes lost")), [false; 4]);
}

#[test]
fn the_node_of_a_frozen_agent_is_lost_within_the_grace_and_returns_when_the_agent_goes_on() {
    let reports = play(|world| async move {
        let frozen = &world.nodes[0];
        let is_up = |ledger: &Ledger| ledger.nodes().get(&frozen.id).is_some_and(|node| node.is_up());
        frozen.freeze_agent(2 * GRACE);
        let lost = until_ledger(&world, |ledger| !is_up(ledger));
        timeout(LOSS_TIMEOUT, lost).await.expect("the frozen node is lost in time");
        until(|| !frozen.is_agent_frozen()).await;
        timeout(GRACE, until_ledger(&world, is_up)).await.expect("the node returns in time");
    });
    assert_eq!(reports.map(|report| report.counts["nodes lost"]), [1; 4]);
}

#[test]
fn the_retry_of_a_cancel_gets_the_first_answer_after_its_job_is_forgotten() {
    play(|world| async move {
        let job = User::new(&world, Uid(1)).submit_job(submission(Flags::default(), Some(60_000))).await;
        let caller = Caller::user(&world, Uid(1));
        let cancel = cancel_call(job);
        caller.write(&cancel).await.unwrap();
        until(|| lock(&world.checker).allocations.has_finished(job)).await;

        let forget =
            Command::Expire { requests_before: Timestamp(0), jobs_before: Timestamp(0), keep_jobs: 0 };
        assert!(world.propose_directly(forget).await);
        assert!(caller.write(&cancel_call(job)).await.is_err());
        assert_eq!(caller.write(&cancel).await, Ok(()));
    });
}

#[test]
fn agents_outlive_the_removal_of_the_server_that_they_talk_to() {
    play(|world| async move {
        let leader = world.leader().unwrap().id();
        let servers = lock(&world.servers).ids();
        let Some(follower) = servers.into_iter().find(|&id| id != leader) else { return };
        // This is the last step of a removal. The follower runs on, but the leader refuses all its calls.
        assert!(world.propose_directly(Command::Members(MemberChange::RemoveServer(follower))).await);
        for node in &world.nodes {
            node.kill_agent();
            node.start_agent(&world);
        }
        User::new(&world, Uid(1)).submit_whole_machine().await;
        until(|| lock(&world.checker).allocations.has_finished(JobId(1))).await;
    });
}
