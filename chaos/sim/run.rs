//! The script of one seed. First comes the *storm*, in which users work and faults strike. Then comes the
//! *calm*, in which no new faults come and all work must finish.

use std::sync::Arc;
use std::time::Duration;

use berth_net::lock;
use berth_sched::job::Uid;
use berth_sched::version::Version;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use crate::checks::Check;
use crate::model::{Admin, USERS, User, change_membership, restrict_jobs, roll_out};
use crate::setup::Setup;
use crate::trace::SeedReport;
use crate::world::World;
use crate::{checks, dice, executor, faults, trace, trials};

/// How long after the storm everything must have finished. The jobs left over take a few seconds, a lost call
/// up to ten, and a trial up to thirty.
const CALM_TIMEOUT: Duration = Duration::from_secs(120);
/// How often the calm looks whether everything has finished.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs one seed from start to end.
pub(crate) fn seed(seed: u64) -> SeedReport {
    run_script(seed, Setup::draw, storm_and_calm)
}

/// Starts the servers and agents, and runs a script until it ends or a check fails.
pub(crate) fn run_script<F: Future<Output = ()> + Send + 'static>(
    seed: u64,
    setup: impl FnOnce() -> Setup,
    script: impl FnOnce(Arc<World>) -> F,
) -> SeedReport {
    dice::seed(seed);
    executor::reset_clock();
    trace::begin();
    let world = Arc::new(World::new(setup()));
    let clock = world.clone();
    berth_net::simulate_clock(move || clock.wall_clock());
    for founder in &world.setup.config.servers {
        world.add_server(founder.id);
    }
    for node in &world.nodes {
        node.start_agent(&world);
    }
    let script = world.environment.spawn(script(world.clone()));
    executor::run_until(|| script.is_finished() || trace::has_failed());

    if let Some(folder) = std::env::var_os("BERTH_LOGS") {
        let log = serde_json::to_vec(&lock(&world.checker).history.entries()).unwrap();
        std::fs::write(format!("{}/seed-{seed}.json", folder.display()), log).unwrap();
    }
    trace::add("virtual milliseconds", executor::now_millis());
    let report = trace::end();
    // The servers and agents refer back to the world, which would otherwise never be freed.
    drop(std::mem::take(&mut *lock(&world.servers)));
    for node in &world.nodes {
        node.kill_agent();
    }
    report
}

async fn storm_and_calm(world: Arc<World>) {
    let mut people = Vec::new();
    for uid in USERS {
        people.push(tokio::spawn(User::new(&world, uid).work()));
    }
    people.push(tokio::spawn(change_membership(world.clone())));
    people.push(tokio::spawn(roll_out(world.clone())));
    people.push(tokio::spawn(restrict_jobs(world.clone())));

    let _ = timeout(world.setup.storm, faults::storm(&world)).await;
    world.end_storm();

    let user = User::new(&world, Uid(1));
    let admin = Admin::new(&world);
    // What the calm is waiting for, which becomes the failure's message if it takes too long.
    let mut awaited = "a client has no answer".to_owned();
    let calm = async {
        join_all(people).await;
        await_idle(&world, &admin, &mut awaited).await;
        if lock(&world.checker).history.version >= Version(2) {
            awaited = "a trial has not ended".into();
            trials::run_one(&world, &user).await;
            await_idle(&world, &admin, &mut awaited).await;
        }
        // Whatever the ledger's records say, this job can run only if nothing has leaked anywhere.
        if dice::one_in(4) {
            awaited = "a job for the whole machine was not taken".into();
            user.submit_whole_machine().await;
            await_idle(&world, &admin, &mut awaited).await;
        }
        awaited = "no audit has found the agents to agree with the ledger".into();
        while !checks::on_audit(admin.audit().await) {
            sleep(POLL_INTERVAL).await;
        }
        // The audit commits a checkpoint, which every server must apply.
        await_idle(&world, &admin, &mut awaited).await;
    };
    match timeout(CALM_TIMEOUT, calm).await {
        Ok(()) => checks::at_the_end(&world),
        Err(_) => trace::fail(Check::Progress, format!("{CALM_TIMEOUT:?} after the last fault, {awaited}")),
    }
}

/// Waits until the cluster has nothing left to do, and keeps `awaited` saying what is still unfinished. The
/// admin meanwhile lifts whatever would never end by itself, such as a hold.
async fn await_idle(world: &World, admin: &Admin, awaited: &mut String) {
    while let Some(unfinished) = checks::unfinished(world) {
        *awaited = unfinished;
        admin.lift_obstacles().await;
        sleep(POLL_INTERVAL).await;
    }
}
