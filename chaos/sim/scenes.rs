//! Faults in a set order, where the question is how soon the cluster recovers. Only a virtual clock can say.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_net::{ServerId, lock};
use berth_sched::job::{JobId, Outcome, State, Uid};
use berth_sched::ledger::{Command, JobAction, Ledger, Selection};
use tokio::time::{sleep, timeout};

use crate::model::{Host, User};
use crate::run;
use crate::setup::{Plan, Setup};
use crate::trace::Story;
use crate::world::World;

const GRACE: Duration = Duration::from_secs(3);
/// From an election until a silent node is lost: the grace, a survey and a commit.
const BOUND: Duration = GRACE.saturating_add(Duration::from_secs(1));

/// Plays a scene on a few clusters whose nodes are all up, with no faults but its own.
fn play<F: Future<Output = ()> + Send + 'static>(scene: fn(Arc<World>) -> F) -> [Story; 4] {
    let setup = || {
        let mut setup = Setup { faults: Vec::new(), harms_nodes: true, plan: Plan::Found, ..Setup::draw() };
        (setup.config.nodes.grace, setup.outside.nodes.grace) = (GRACE, GRACE);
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
        let story = run::play(seed, setup, script);
        assert_eq!(story.failure, None, "seed {seed}");
        story
    })
}

async fn until(condition: impl Fn() -> bool) {
    while !condition() {
        sleep(Duration::from_millis(1)).await;
    }
}

async fn until_ledger(world: &World, condition: impl Fn(&Ledger) -> bool) {
    until(|| world.leader().is_some_and(|leader| leader.read(&condition))).await;
}

/// Returns once there is a leader again. The dead stay away for longer than an election takes.
async fn outlast(world: &Arc<World>, dead: Vec<ServerId>) {
    for id in dead {
        assert!(world.crash_server(id));
        world.after(2 * GRACE, move |world| world.start_server(id));
    }
    until(|| world.leader().is_some()).await;
}

#[test]
fn a_new_leader_loses_no_healthy_node_and_a_dead_one_within_the_grace() {
    let stories = play(|world| async move {
        let leader = || vec![world.leader().unwrap().id()];
        outlast(&world, leader()).await;
        sleep(3 * GRACE).await;

        let dead = &world.nodes[0];
        dead.kill_agent();
        outlast(&world, leader()).await;
        let is_lost =
            |ledger: &Ledger| ledger.nodes().get(&dead.id).is_some_and(|node| node.lost_at.is_some());
        let noticed = until_ledger(&world, is_lost);
        timeout(BOUND, noticed).await.expect("the dead node is lost in time");
        sleep(2 * GRACE).await;
    });
    assert_eq!(stories.map(|story| story.tally["nodes lost"]), [1; 4]);
}

#[test]
fn a_job_whose_nodes_lost_power_in_the_prolog_is_canceled_within_the_grace_of_a_restart() {
    play(|world| async move {
        let user = User::new(&world, Uid(1));
        let job = JobId(1);
        let cut = async {
            until(|| !lock(&world.ground_truth).records.is_empty()).await;
            world.nodes.iter().for_each(|node| _ = node.cut_power(&world));
        };
        tokio::join!(user.submit_whole_machine(), cut);
        assert!(lock(&world.ground_truth).tasks.is_empty());
        let servers = lock(&world.servers).ids();
        outlast(&world, servers).await;

        let cancel = async {
            let jobs = Selection::These(vec![job.into()]);
            user.ask(Command::Control { user: Uid(1), jobs, verb: JobAction::Cancel }).await.unwrap();
            let ending = |ledger: &Ledger| ledger.job(job).ok().map(|job| (job.state, job.outcome));
            until_ledger(&world, |ledger| ending(ledger) == Some((State::Finished, Some(Outcome::Canceled))))
                .await;
        };
        timeout(BOUND, cancel).await.expect("the cancel finishes in time");
    });
}

#[test]
fn agents_leave_a_leader_that_is_cut_off_in_the_middle_of_losing_a_node() {
    let stories = play(|world| async move {
        let leader = world.leader().unwrap().id();
        let servers = lock(&world.servers).ids();
        let others = servers.into_iter().filter(|&id| id != leader).map(Host::Server);
        let others = BTreeSet::from_iter(others);
        world.nodes[0].kill_agent();
        // The leader's next survey finds the node suspect, and proposes that.
        sleep(GRACE / 2 - Duration::from_millis(100)).await;
        let own = BTreeSet::from([Host::Server(leader)]);
        lock(&world.network).cut(own.clone(), others.clone(), 3 * GRACE);
        lock(&world.network).cut(others, own, 3 * GRACE);
        sleep(4 * GRACE).await;
    });
    assert_eq!(stories.map(|story| story.tally["nodes lost"]), [1; 4]);
}
