//! What the dashboard, `berth top` and the metrics show.

use std::collections::HashMap;

use berth_net::RpcError;
use berth_net::api::overview::{Counts, JobSummary, Overview, RackSummary, Window};
use berth_net::api::view;
use berth_net::api::view::{NodeState, Number, Pool};
use berth_sched::job::State;
use berth_sched::ledger::{Job, Ledger, Listing, Refusal};
use berth_sched::text::hostlist;

use super::views::seconds;
use super::{Server, queue_views, views};

const MOST_JOBS: usize = 200;
const MOST_FINISHED: usize = 20;
const MOST_TEXT: usize = 200;

impl Server {
    pub(super) async fn overview(&self) -> Result<Overview, RpcError> {
        let mut overview = self.read(|ledger| Ok(with_jobs(ledger, of_machine(ledger)?))).await?;
        let pending =
            overview.waiting.iter_mut().filter(|job| job.state == State::Pending && job.reason.is_none());
        let pending = Vec::from_iter(pending);
        let waits = self.actors.reasons(pending.iter().map(|job| job.id).collect()).await.unwrap_or_default();
        for (job, wait) in pending.into_iter().zip(waits).filter_map(|(job, wait)| Some((job, wait?))) {
            (job.reason, job.start) = (Some(cut(&wait.to_string())), wait.start().map(seconds));
        }
        Ok(overview)
    }
}

fn cut(text: &str) -> String {
    let end = text.floor_char_boundary(MOST_TEXT);
    format!("{}{}", &text[..end], if end < text.len() { "…" } else { "" })
}

/// It lists no jobs.
pub(crate) fn of_machine(ledger: &Ledger) -> Result<Overview, Refusal> {
    let [.., running] = ledger.counts();
    let view::Resources { totals, racks } = views::resources(ledger)?;
    let quarantined = views::quarantine(ledger)?.len() as u64;
    let mut counts = Counts { running, waiting: ledger.waiting_count(), quarantined, ..Counts::default() };
    let mut letters = HashMap::<_, String>::new();
    for node in views::nodes(ledger, &[])? {
        let letter = match node.state {
            NodeState::Down => 'x',
            NodeState::Drained => 'd',
            _ if !node.jobs.is_empty() => 'b',
            _ if !node.foreign.is_empty() => 'f',
            _ => 'i',
        };
        counts.nodes += 1;
        counts.down += u64::from(letter == 'x');
        counts.drained += u64::from(letter == 'd');
        letters.entry(node.rack).or_default().push(letter);
    }
    let loose = letters.remove(&None).map(|nodes| RackSummary { nodes, ..RackSummary::default() });
    let glance = |view::Rack { name, totals }| RackSummary {
        nodes: letters.remove(&Some(name.clone())).unwrap_or_default(),
        used: totals.into_iter().map(|(kind, pool)| (kind, fractions(&pool))).collect(),
        name,
    };
    let window = |own: view::Reservation| Window {
        name: own.name,
        nodes: own.nodes.len() as u64,
        start: own.start,
        end: own.end,
    };
    let (running, waiting, finished) = Default::default();
    Ok(Overview {
        now: seconds(berth_net::now()),
        racks: racks.into_iter().map(glance).chain(loose).collect(),
        reservations: queue_views::reservations(ledger)?.into_iter().take(MOST_JOBS).map(window).collect(),
        counts,
        totals,
        running,
        waiting,
        finished,
    })
}

/// Rounded up, so that any use shows.
fn fractions(pool: &Pool) -> Vec<Number> {
    let fraction = |Number(part)| {
        Number(if part > 0.0 { (1000.0 * part / pool.total.0).ceil().min(1000.0) / 1000.0 } else { 0.0 })
    };
    [pool.allocated, pool.foreign, pool.unavailable].map(fraction).into()
}

fn with_jobs(ledger: &Ledger, machine: Overview) -> Overview {
    let glance = |job: &Job| JobSummary {
        id: job.id,
        name: cut(&job.spec.name),
        user: job.user.0,
        queue: job.spec.queue.clone(),
        state: job.shown_state(),
        outcome: job.outcome,
        reason: job.reason.clone().or_else(|| Some(ledger.obstacle(job)?.text)).as_deref().map(cut),
        nodes: ledger.graph().map_or_else(
            |_| String::new(),
            |graph| cut(&hostlist::compress(&views::names(graph, job.nodes.iter().copied()))),
        ),
        start: if job.state > State::Pending { job.started } else { job.begin }.map(seconds),
        ended: job.ended.map(seconds),
        time_limit: job.spec.limit.map(|limit| Number(limit.as_secs_f64())),
    };
    let waiting = Listing {
        folded: true,
        states: vec![State::Held, State::Waiting, State::Pending],
        ..Listing::default()
    };
    let mut running = Vec::from_iter(ledger.holding_jobs().take(MOST_JOBS).map(glance));
    running.sort_by_key(|job| job.id);
    Overview {
        running,
        waiting: ledger.page(&waiting, MOST_JOBS).0.iter().map(|job| glance(job)).collect(),
        finished: ledger.latest_jobs().take(MOST_FINISHED).map(glance).collect(),
        ..machine
    }
}
