//! Ways to keep one job waiting. A seed tries one of them after its storm, and the job must start all the same.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use berth_net::lock;
use berth_sched::graph::VertexId;
use berth_sched::job::{Attempt, JobId, PlacementRules, Spec};
use berth_sched::ledger::{Command, Ledger, NodeChange};
use berth_sched::policy::QueueEdit;
use berth_sched::request::Flags;
use tokio::time::{sleep, timeout};

use crate::checks::Check;
use crate::dice::{millis, number, one_in};
use crate::model::{NewJob, User};
use crate::trace;
use crate::world::{World, true_time};

/// A fair wait takes a few seconds, with an outage and a lost call.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
const LOOK: Duration = Duration::from_millis(20);

/// In milliseconds, longer than any run.
const FOR_EVER: u64 = 3_600_000;

/// The small jobs of a stream, in milliseconds.
const SMALL_JOB: u64 = 400;

const CAPPED: &str = "capped";

pub(crate) async fn run_one(world: &Arc<World>, user: &User) {
    // After a small step back of the wall clock, the ledger's stands still for up to a minute, and no job seems to age.
    if world.leader().is_none_or(|leader| leader.read(Ledger::now) > true_time()) {
        return;
    }
    match number(0..=23) {
        0 => abandon(user).await,
        1..=2 => outrun_with_small_jobs(world, user, Hurdle::Size).await,
        3..=4 => outrun_with_small_jobs(world, user, Hurdle::Limit).await,
        5..=6 => outrun_with_small_jobs(world, user, Hurdle::Avoid).await,
        7..=12 if world.setup.harms_nodes => cut_off(world, user).await,
        13..=14 if world.setup.harms_nodes => pause(world, user).await,
        _ => {}
    }
}

/// Submits a job that waits for its client, which never speaks again. The run cannot end until that job has.
async fn abandon(user: &User) {
    let spec = Spec { needs_client: true, ..Spec::default() };
    user.submit_job(NewJob { spec, millis: Some(FOR_EVER), ..NewJob::default() }).await;
}

/// Why a job needs many small ones to end at once.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Hurdle {
    Size,
    Limit,
    Avoid,
}

/// Keeps small jobs coming, more than can run, until a large one among them has started.
async fn outrun_with_small_jobs(world: &Arc<World>, user: &User, hurdle: Hurdle) {
    let nodes = world.setup.machine.nodes;
    let limit = Some(Duration::from_millis(2 * SMALL_JOB));
    let mut small = Spec { limit, ..Spec::default() };
    let mut large = small.clone();
    let mut flags = Flags { nodes: Some(nodes), ..Flags::default() };
    let what = match hurdle {
        Hurdle::Size => {
            flags.exclusive = true;
            "large jobs"
        }
        Hurdle::Limit => {
            create_capped_queue(world, user, nodes).await;
            small.queue = CAPPED.into();
            large.queue = CAPPED.into();
            "large jobs under a limit"
        }
        Hurdle::Avoid => {
            small.placement_rules =
                PlacementRules { labels: vec!["small".into()], ..PlacementRules::default() };
            large.placement_rules =
                PlacementRules { avoid: vec!["small".parse().unwrap()], ..PlacementRules::default() };
            "jobs that avoid others"
        }
    };
    let late_comer = async {
        sleep(Duration::from_millis(SMALL_JOB)).await;
        let job = user.submit_job(NewJob { flags, spec: large, millis: None }).await;
        disturb(world);
        await_start(world, job, 1).await;
        trace::count(format!("{what} started past a stream"));
    };
    tokio::select! {
        biased;
        () = late_comer => {}
        never = stream(world, user, small) => match never {},
    }
}

async fn create_capped_queue(world: &World, user: &User, cores: u32) {
    let edit = QueueEdit::Create(vec![("max".into(), format!("core={cores}"))]);
    user.ask(Command::EditQueue { name: CAPPED.into(), edit }).await;
    loop {
        let queues = world.leader().map(|leader| leader.read(|ledger| ledger.queues().clone()));
        if let Some(queues) = queues.filter(|queues| *queues != Arc::default()) {
            *lock(&world.queues) = queues;
            return;
        }
        sleep(LOOK).await;
    }
}

async fn stream(world: &World, user: &User, spec: Spec) -> Infallible {
    loop {
        sleep(millis(10..=50)).await;
        if world.leader().is_some_and(|leader| leader.read(|ledger| ledger.waiting_count() < 4)) {
            let millis = Some(number(SMALL_JOB / 2..=SMALL_JOB));
            user.submit_job(NewJob { spec: spec.clone(), millis, ..NewJob::default() }).await;
        }
    }
}

/// Perhaps brings all servers down for a while, or cuts a node off, which changes the witnesses.
fn disturb(world: &Arc<World>) {
    if one_in(3) {
        world.after(millis(0..=2000), |world| _ = world.fell_all_servers());
    }
    if world.setup.harms_nodes && one_in(4) {
        let span = world.setup.config.nodes.grace + millis(0..=1000);
        world.cut_off_nodes(&[world.nodes[0].id], one_in(2), span);
    }
}

async fn start_with_lease(world: &World, user: &User, millis: u64) -> Option<(JobId, VertexId)> {
    let spec = Spec { requeue: true, ..Spec::default() };
    let job = user.submit_job(NewJob { spec, millis: Some(millis), ..NewJob::default() }).await;
    await_start(world, job, 1).await;
    lock(&world.ground_truth)
        .running()
        .find(|(_, attempt, _)| attempt.job == job)
        .map(|(node, ..)| (job, node))
}

/// Keeps a running job's node from the witnesses while all servers are down, so that only the next leader can thaw it.
async fn pause(world: &Arc<World>, user: &User) {
    let outage = 2 * world.setup.config.nodes.grace;
    let Some((_, node)) = start_with_lease(world, user, outage.as_millis() as u64).await else { return };
    world.cut_off_nodes(&[node], true, outage);
    let servers = lock(&world.servers).ids();
    for id in servers {
        world.crash_server(id);
        world.after(outage, move |world| world.start_server(id));
    }
}

/// Cuts a running job's node off until its next attempt has started.
async fn cut_off(world: &Arc<World>, user: &User) {
    let Some((job, node)) = start_with_lease(world, user, FOR_EVER).await else { return };
    // With most witnesses on its side, the attempt runs on, and its successor must wait.
    if one_in(2) {
        let mut most = Vec::from_iter(world.nodes.iter().map(|other| other.id));
        most.sort_by_key(|&other| other != node);
        most.pop();
        world.cut_off_nodes(&most, one_in(2), 3 * world.setup.config.nodes.grace + millis(0..=1000));
    }
    world.cut_off_nodes(&[node], one_in(3), LONGEST_WAIT + LOOK);
    disturb(world);
    if one_in(5) {
        user.ask(Command::Nodes(NodeChange::Dead(vec![world.node(node).name.clone()]))).await;
    }
    await_start(world, job, 2).await;
    lock(&world.network).mend();
}

/// Waits until a job has run an attempt with this number, or a later one.
async fn await_start(world: &World, job: JobId, number: u32) {
    let has_started = || {
        let ground_truth = lock(&world.ground_truth);
        let mut started = ground_truth.tasks.iter().filter(|(_, task)| task.has_run);
        started.any(|((_, attempt), _)| attempt.job == job && attempt.number >= number)
    };
    // A node that is lost ends a job that is not to be requeued.
    let has_ended = || lock(&world.checker).book.has_finished(job);
    let started = async {
        while !has_started() && !has_ended() {
            sleep(LOOK).await;
        }
    };
    if timeout(LONGEST_WAIT, started).await.is_err() {
        trace::fail(
            Check::NoStarving,
            format!("{} has waited for {LONGEST_WAIT:?}", Attempt { job, number }),
        );
    }
}
