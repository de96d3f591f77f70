//! One seed: a storm of faults under load, and then a calm in which everything must finish.

use std::sync::Arc;
use std::time::Duration;

use berth_net::lock;
use berth_sched::job::{State, Uid};
use berth_sched::ledger::{Command, Job, JobAction, Ledger, Selection};
use berth_sched::version::Version;
use futures_util::future::join_all;
use tokio::runtime::{Builder, RngSeed};
use tokio::time::{sleep, timeout};

use crate::checks::Check;
use crate::model::{User, operator, rollout};
use crate::setup::Setup;
use crate::trace::Story;
use crate::world::World;
use crate::{checks, dice, faults, trace, trials};

/// The work in hand takes a few seconds, a lost call up to ten, and a trial up to thirty.
const PATIENCE: Duration = Duration::from_secs(120);
const LOOK: Duration = Duration::from_millis(100);
const USERS: u32 = 2;

pub(crate) fn seed(seed: u64) -> Story {
    play(seed, Setup::draw, live)
}

/// Starts the servers and agents, and follows a script until it ends or a check fails.
pub(crate) fn play<F: Future<Output = ()> + Send + 'static>(
    seed: u64,
    setup: impl FnOnce() -> Setup,
    script: impl FnOnce(Arc<World>) -> F,
) -> Story {
    dice::seed(seed);
    let choices = RngSeed::from_bytes(&seed.to_le_bytes());
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).rng_seed(choices).build();
    runtime.unwrap().block_on(async {
        let failed = trace::begin();
        let world = Arc::new(World::new(setup()));
        let clock = world.clone();
        berth_net::simulate_clock(move || clock.wall_clock());
        let started = world.clone();
        let script = script(world.clone());
        let whole = async move {
            for founder in started.setup.config.servers.iter() {
                started.add_server(founder.id);
            }
            for node in started.nodes.iter() {
                node.start_agent(&started);
            }
            script.await;
        };
        tokio::select! {
            biased;
            _ = failed => {}
            _ = tokio::spawn(whole) => {}
        }
        if let Some(folder) = std::env::var_os("BERTH_LOGS") {
            let log = serde_json::to_vec(&lock(&world.checker).history.entries()).unwrap();
            std::fs::write(format!("{}/seed-{seed}.json", folder.display()), log).unwrap();
        }
        // Each server holds on to the world.
        drop(std::mem::take(&mut *lock(&world.servers)));
        trace::add("virtual milliseconds", trace::millis());
        trace::end()
    })
}

async fn live(world: Arc<World>) {
    let users = Vec::from_iter((1..=USERS).map(|uid| User::new(&world, Uid(uid))));
    let mut working = Vec::from_iter(users.iter().map(|user| tokio::spawn(user.clone().work())));
    working.push(tokio::spawn(operator(world.clone())));
    working.push(tokio::spawn(rollout(world.clone())));

    let _ = timeout(world.setup.storm, faults::storm(&world)).await;
    world.calm_down();
    let mut awaited = "a client has no answer".to_owned();
    let finale = async {
        join_all(working).await;
        drain(&world, &users, &mut awaited).await;
        if lock(&world.checker).history.version >= Version(2) {
            awaited = "a trial has not ended".into();
            trials::run_one(&world, &users[0]).await;
            drain(&world, &users, &mut awaited).await;
        }
        // Whatever the books say, this can run only if nothing is left anywhere.
        if dice::one_in(4) {
            awaited = "a job for the whole machine was not taken".into();
            users[0].submit_whole_machine().await;
            drain(&world, &users, &mut awaited).await;
        }
        awaited = "the shards cannot be audited".into();
        users[0].audit_shards().await;
    };
    match timeout(PATIENCE, finale).await {
        Ok(()) => checks::at_the_end(&world),
        Err(_) => trace::fail(Check::Progress, format!("{PATIENCE:?} after the last fault, {awaited}")),
    }
}

/// Waits until nothing is left to do. It lifts holds and drains, which wait for people.
async fn drain(world: &World, users: &[User], awaited: &mut String) {
    let chores = |ledger: &Ledger| {
        let mut drained = ledger.nodes().values().filter(|node| node.drained.is_some());
        let undrain = |_| Command::Undrain(world.nodes.iter().map(|node| node.name.clone()).collect());
        let release = |job: &Job| {
            let jobs = Selection::These(vec![job.id.into()]);
            if ledger.version() == Version::FIRST {
                return Command::Control { user: job.user, jobs, verb: JobAction::Release };
            }
            Command::AdminControl { user: Uid(0), jobs, verb: JobAction::Release }
        };
        let held = ledger.active_jobs(None).filter(|job| job.state == State::Held);
        Vec::from_iter(held.map(release).chain(drained.next().map(undrain)))
    };
    while let Some(unfinished) = checks::unfinished(world) {
        *awaited = unfinished;
        for chore in world.leader().iter().flat_map(|leader| leader.read(chores)) {
            users[0].ask(chore).await;
        }
        sleep(LOOK).await;
    }
}
