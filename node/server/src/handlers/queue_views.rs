//! What clients are shown of queues, accounts, reservations and foreign use.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_net::api::view;
use berth_net::api::view::Number;
use berth_sched::job::State;
use berth_sched::ledger::{Ledger, Refusal};
use berth_sched::text::hostlist;
use berth_sched::time::Timestamp;

use super::views::{amount, amounts, names, seconds};

const HOUR_MILLIS: f64 = 3_600_000.0;

pub(super) fn queues(ledger: &Ledger) -> Result<Vec<view::Queue>, Refusal> {
    let graph = ledger.graph()?;
    let queues = ledger.queues();
    let waiting = ledger.waiting_by_queue();
    let time = |time: Option<Duration>| time.map(|time| Number(time.as_secs_f64()));
    let views = queues.rules.iter().map(|(name, rules)| {
        let tally = ledger.running_totals().tally(name, None);
        view::Queue {
            name: name.clone(),
            default: *name == queues.default,
            enabled: !rules.disabled,
            started: !rules.stopped,
            running: tally.jobs,
            waiting: waiting.get(&**name).copied().unwrap_or(0),
            used: amounts(graph, &tally.amounts),
            guaranteed: amounts(graph, &rules.guaranteed),
            max: amounts(graph, &rules.max.amounts),
            max_jobs: rules.max.jobs,
            max_per_user: amounts(graph, &rules.max_per_user.amounts),
            max_jobs_per_user: rules.max_per_user.jobs,
            max_per_job: amounts(graph, &rules.max_per_job),
            max_time: time(rules.max_time),
            default_time: time(rules.default_time),
            default_urgency: rules.default_urgency,
            max_urgency: rules.max_urgency,
            weight: rules.weight.unwrap_or(1),
            requires: rules.requires.as_ref().map(|(text, _)| text.clone()),
            nodes: queues.nodes(graph, name).map(|nodes| hostlist::compress(&names(graph, nodes))),
            users: rules.users.as_ref().map(|users| users.iter().map(|user| user.0).collect()),
        }
    });
    Ok(views.collect())
}

pub(super) fn settings(ledger: &Ledger) -> Result<Vec<(String, String)>, Refusal> {
    Ok(ledger.settings().entries().map(|(key, value)| (key.to_owned(), value)).into())
}

pub(super) fn accounts(ledger: &Ledger) -> Result<Vec<view::UserUsage>, Refusal> {
    let graph = ledger.graph()?;
    let views = ledger.accounts(berth_net::now()).map(|(queue, user, account)| {
        let hours = account.used.iter().map(|(&kind, &used)| {
            (graph.kind_name(kind).to_owned(), Number(amount(graph, kind, 1).0 * used as f64 / HOUR_MILLIS))
        });
        view::UserUsage {
            user: user.0,
            queue: queue.to_owned(),
            runs: account.runs,
            hours: hours.collect(),
            held: amounts(graph, &account.held),
            recent: Number(account.recent()),
        }
    });
    Ok(views.collect())
}

pub(super) fn reservations(ledger: &Ledger) -> Result<Vec<view::Reservation>, Refusal> {
    let graph = ledger.graph()?;
    let views = ledger.reservations().map(|own| {
        let nodes = || own.nodes.iter().map(|units| units.vertex);
        let there = nodes().filter_map(|node| ledger.nodes().get(&node)).flat_map(|node| node.attempts());
        let in_the_way = there.filter_map(|attempt| ledger.job(attempt.job).ok()).filter(|job| {
            let outlasts = job.started.is_some_and(|started| started.after(job.spec.limit) > own.from);
            outlasts && job.state == State::Running && !own.users.contains(&job.user)
        });
        view::Reservation {
            name: own.name.clone(),
            nodes: names(graph, nodes()),
            start: seconds(own.from),
            end: (own.until != Timestamp::NEVER).then(|| seconds(own.until)),
            users: own.users.iter().map(|user| user.0).collect(),
            reason: own.reason.clone(),
            overlapping_jobs: BTreeSet::from_iter(in_the_way.map(|job| job.id)).into_iter().collect(),
        }
    });
    Ok(views.collect())
}

/// The first of those whose keys come after one.
pub(super) fn foreign(
    ledger: &Ledger,
    after: Option<&str>,
    most: usize,
) -> Result<Vec<view::Foreign>, Refusal> {
    let graph = ledger.graph()?;
    let views = ledger.foreign(after).take(most).map(|(key, foreign)| view::Foreign {
        key: key.clone(),
        node: graph[foreign.node].name(),
        kind: if foreign.is_static { view::ForeignKind::Static } else { view::ForeignKind::Default },
        resources: amounts(graph, &foreign.amounts),
        overcommit: amounts(graph, &ledger.overcommit(foreign.node)),
    });
    Ok(views.collect())
}
