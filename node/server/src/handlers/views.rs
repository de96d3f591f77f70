//! Turns the ledger's jobs, nodes and resources into what clients are shown. The types are in
//! `berth_net::api::view`.

use std::collections::BTreeMap;
use std::path::Path;

use berth_net::api::view;
use berth_net::api::view::{NodeState, Number};
use berth_sched::allocator::{Forecast, Shortage};
use berth_sched::graph::{Amounts, Graph, ResourceType, Usage, VertexId};
use berth_sched::job::{JobKind, Outcome, PathFields, Reason, State};
use berth_sched::ledger::{AttemptSummary, Fault, Job, Ledger, Refusal, SsdShareState};
use berth_sched::pods::{Host, Taint};
use berth_sched::policy::Unit;
use berth_sched::queue::adaptive_delay;
use berth_sched::request::Flags;
use berth_sched::text::units::GIB;

const HOUR_MILLIS: u128 = 3_600_000;

/// The most jobs that a listing names for one volume.
const MAX_VOLUME_JOBS: usize = 100;

/// Converts an amount from the graph's base units to the units that clients are shown. Anything measured in
/// bytes is shown in GiB.
pub(super) fn amount(graph: &Graph, kind: ResourceType, base_units: u64) -> Number {
    let whole = || base_units as f64 / graph.base_units_per_unit(kind) as f64;
    Number(
        graph
            .base_unit_bytes(kind)
            .map_or_else(whole, |bytes| base_units as f64 * (bytes as f64 / GIB as f64)),
    )
}

/// Converts each amount as [`amount`] does, under the name of its resource type.
pub(super) fn amounts(graph: &Graph, amounts: &Amounts) -> view::Amounts {
    amounts
        .iter()
        .map(|(kind, base_units)| (graph.type_name(kind).to_owned(), amount(graph, kind, base_units)))
        .collect()
}

pub(super) fn names(graph: &Graph, nodes: impl IntoIterator<Item = VertexId>) -> Vec<String> {
    nodes.into_iter().map(|node| graph[node].name()).collect()
}

/// The progress of an array's elements, or `None` if the job is not an array.
pub(super) fn array(job: &Job) -> Option<view::Array> {
    let array = job.array.as_ref()?;
    let size = array.size();
    let unstarted = array.unstarted_count();
    let running = array.running;
    let finished = size - array.active - if job.state < State::Completing { unstarted } else { 0 };
    Some(view::Array {
        size,
        throttle: array.throttle(),
        unstarted,
        running,
        finished,
        unstarted_indices: array.describe_unstarted(job.id),
    })
}

/// One job, with the reason that the ledger has for its waiting. `Server::explain_waits` adds the scheduler's
/// reasons.
pub(super) fn job(ledger: &Ledger, job: &Job) -> Result<view::Job, Refusal> {
    let graph = ledger.graph()?;
    let spec = &job.spec;
    // An array's outcome is not final until the whole array has finished.
    let shows_outcome = (job.array.is_none() && !job.is_restarting()) || job.state == State::Finished;
    let path = |pattern: Option<&str>| {
        let first_node = job.nodes.first().map(|&node| graph[node].name());
        let node = first_node.as_deref().map(|name| (name, 0));
        let fields = PathFields { node, ..PathFields::of_job(job.id, job.element) };
        let path = fields.expand(pattern.filter(|_| job.array.is_none())?);
        Some(Path::new(&spec.cwd).join(path).display().to_string())
    };
    let now = berth_net::now();
    let size = job.size(graph);
    let obstacle = ledger.pending_reason(job);
    let delay = if job.state == State::Pending { adaptive_delay(ledger, job.user, spec, now) } else { None };
    Ok(view::Job {
        id: job.id,
        name: spec.name.clone(),
        user: job.user.0,
        state: job.shown_state(),
        outcome: if shows_outcome { job.outcome } else { None },
        exit_code: if shows_outcome { job.exit_code } else { None },
        attempt: job.attempt().number,
        nodes: names(graph, job.nodes.iter().copied()),
        reason_code: obstacle.as_ref().map(|reason| reason.code),
        reason: job
            .reason
            .clone()
            .or(obstacle.map(|reason| reason.text))
            .or_else(|| ledger.describe_restart(job)),
        cause: if shows_outcome { job.cause() } else { None },
        comment: spec.comment.clone(),
        urgency: spec.urgency,
        time_limit: spec.limit.map(|limit| Number(limit.as_secs_f64())),
        submitted: Number::seconds(job.submitted),
        started: job.started.map(Number::seconds),
        ended: job.ended.map(Number::seconds),
        resources: amounts(graph, &ledger.allocated_amounts(job)),
        held_nodes: names(graph, job.allocated_nodes()),
        command: spec.tasks.first().map(|task| task.command.clone()).unwrap_or_default(),
        cwd: spec.cwd.clone(),
        output: path(spec.output.pattern()),
        peak_memory: job.used.and_then(|used| used.peak_memory).map(Number::gib),
        cpu_time: job.used.map(|used| Number(used.cpu.as_secs_f64())),
        queue: spec.queue.clone(),
        labels: spec.placement_rules.labels.clone(),
        size: amounts(graph, &size),
        begin: job.begin.map(Number::seconds),
        promised_start: None,
        array_id: job.element.map(|element| element.array),
        array_index: job.element.map(|element| element.index),
        array: array(job),
        key: spec.key().map(str::to_owned),
        pods: spec.gang().iter().flat_map(|gang| &gang.pods).map(|pod| pod.name.clone()).collect(),
        account: spec.account.clone(),
        qos: spec.qos.clone(),
        tasks: job.task_count(graph),
        dependency: ledger.describe_dependencies(job),
        canceled_by: job.canceled_by.map(|user| user.0),
        error: path(spec.error.as_deref()),
        requeue: spec.requeue,
        is_batch: matches!(spec.kind, JobKind::Script { .. }),
        requested: spec.flags.as_deref().map(requested),
        steps: Vec::new(),
        spares: names(graph, job.spares()),
        on_node_loss: spec.on_node_loss().to_string(),
        is_restarting: job.is_restarting(),
        is_interactive: spec.kind == JobKind::Client,
        target_nodes: job.target_nodes(),
        volumes: spec.storage.volumes.clone(),
        attempts: job.attempts(now).into_iter().map(attempt).collect(),
        run_fraction: job.run_fraction(now).map(Number),
        adaptive_delay: delay.map(|delay| Number(delay.as_secs_f64())),
        billing: spec.billing.as_ref().map(|billing| {
            Number(Unit::Billing.hours(graph, billing.rate(&size).saturating_mul(HOUR_MILLIS)))
        }),
    })
}

fn attempt(
    AttemptSummary { number, cause: (cause, reason), nodes, started, ended, ran }: AttemptSummary,
) -> view::JobAttempt {
    view::JobAttempt {
        number,
        cause: cause.to_string(),
        reason,
        nodes,
        started: Number::seconds(started),
        ended: ended.map(Number::seconds),
        ran: Number(ran.as_secs_f64()),
    }
}

fn requested(flags: &Flags) -> view::Requested {
    view::Requested {
        tasks_per_node: flags.tasks_per_node.unwrap_or(0),
        cores_per_task: flags.cores.max(1),
        gpus_per_task: flags.gpus,
        gpus_per_node: flags.node_gpus,
        total_gpus: flags.total_gpus,
        gpu_type: flags.gpu_type.clone(),
        mem_per_node: Number::gib(flags.memory),
        mem_per_task: Number::gib(flags.task_memory),
        mem_per_core: Number::gib(flags.core_memory),
        mem_per_gpu: Number::gib(flags.gpu_memory),
        all_memory: flags.all_memory,
        exclusive: flags.exclusive,
    }
}

/// The finished steps of a job's latest attempt.
pub(super) fn steps(job: &Job) -> Vec<view::Step> {
    job.steps.iter().map(view::Step::from).collect()
}

/// Shows the allocator's forecast for a job. If `planned` is `None`, it shows what the ledger knows instead.
pub(super) fn forecast(
    ledger: &Ledger,
    job: &Job,
    planned: Option<Forecast>,
) -> Result<view::Forecast, Refusal> {
    let graph = ledger.graph()?;
    let Forecast {
        reason: wait,
        start,
        is_lower_bound: is_earliest,
        nodes,
        size,
        victims,
        shortages,
        allocated_jobs: holders,
        ahead,
        likely_start,
    } = planned.unwrap_or_else(|| forecast_from_ledger(ledger, graph, job));
    let shortage = |Shortage { kind, needed, free }| {
        let [needed, free] = [needed, free].map(|base_units| amount(graph, kind, base_units));
        view::Shortage { kind: graph.type_name(kind).to_owned(), needed, free }
    };
    let pending_reason =
        ledger.pending_reason(job).or(wait.map(|wait| Reason { code: wait.code(), text: wait.to_string() }));
    Ok(view::Forecast {
        state: if job.state > State::Pending { job.shown_state() } else { job.state },
        reason_code: pending_reason.as_ref().map(|reason| reason.code),
        reason: job
            .reason
            .clone()
            .or(pending_reason.map(|reason| reason.text))
            .or_else(|| ledger.describe_restart(job)),
        shortages: shortages.into_iter().map(shortage).collect(),
        blocked_by: holders,
        ahead,
        victims,
        start: start.map(Number::seconds),
        start_is_earliest: is_earliest,
        likely_start: likely_start.map(Number::seconds),
        nodes: names(graph, nodes),
        resources: amounts(graph, &size),
    })
}

/// What the ledger alone can say of a job's start and nodes.
fn forecast_from_ledger(ledger: &Ledger, graph: &Graph, job: &Job) -> Forecast {
    let mut forecast = Forecast { size: job.size(graph), ..Forecast::default() };
    let has_started = job.state > State::Pending;
    if let Some((nodes, victims, since)) = job.preemption(graph) {
        // The job has preempted others, and starts once their grace is over.
        forecast.nodes = nodes;
        forecast.victims = victims;
        forecast.start = Some(since.after(Some(ledger.settings().preempt_grace)));
    } else {
        forecast.nodes = job.nodes.clone();
        if has_started {
            forecast.start = job.started;
        }
    }
    if !has_started && forecast.nodes.is_empty() {
        forecast.allocated_jobs = ledger.jobs_under_same_limit(job);
    }
    forecast
}

/// The archived record of an array, as the one folded row that stands for its elements that never started.
pub(super) fn unstarted_elements(array: view::Job) -> view::Job {
    let first = array
        .array
        .as_ref()
        .and_then(|array| array.unstarted_indices.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
    view::Job {
        array_id: Some(array.id),
        array_index: first,
        outcome: Some(Outcome::Canceled),
        started: None,
        exit_code: None,
        ..array
    }
}

/// A job's events, in order of time.
pub(super) fn events(record: &Job) -> Vec<view::JobEvent> {
    let submitted = [(record.submitted, "submitted".to_owned())];
    let finished = record.ended.map(|at| (at, "finished".to_owned()));
    let mut events: Vec<_> = submitted.iter().chain(&record.events).chain(&finished).collect();
    events.sort_by_key(|(at, _)| *at);
    events
        .into_iter()
        .map(|(at, event)| view::JobEvent { time: Number::seconds(*at), event: event.clone() })
        .collect()
}

/// One job, with its events, and the address of the agent on each of its nodes.
pub(super) fn job_detail(ledger: &Ledger, record: &Job) -> Result<view::JobDetail, Refusal> {
    Ok(view::JobDetail {
        job: job(ledger, record)?,
        events: events(record),
        slots: record.slots(),
        shares: ledger.node_shares(record),
        slurm_variables: ledger.slurm_variables(record),
        agents: record.nodes.iter().map(|node| ledger.nodes().get(node)?.address.clone()).collect(),
    })
}

/// The use of each type of resource, in the whole machine and in each rack.
pub(super) fn resources(ledger: &Ledger) -> Result<view::Resources, Refusal> {
    let graph = ledger.graph()?;
    let pool = |kind: ResourceType, usage: Usage| {
        let [total, free, allocated, foreign, unavailable, overcommit] =
            [usage.total, usage.free(), usage.allocated, usage.foreign, usage.unavailable, usage.overcommit]
                .map(|base_units| amount(graph, kind, base_units));
        let unit = graph.base_unit_bytes(kind).map(|_| "GiB".to_owned());
        (
            graph.type_name(kind).to_owned(),
            view::Pool { total, free, allocated, foreign, unavailable, unit, overcommit },
        )
    };
    let mut totals = BTreeMap::<ResourceType, Usage>::new();
    let mut racks = BTreeMap::<VertexId, BTreeMap<_, _>>::new();
    for ((rack, kind), usage) in ledger.usage()? {
        *totals.entry(kind).or_default() += usage;
        if let Some(rack) = rack {
            let (name, pool) = pool(kind, usage);
            racks.entry(rack).or_default().insert(name, pool);
        }
    }
    Ok(view::Resources {
        totals: totals.into_iter().map(|(kind, usage)| pool(kind, usage)).collect(),
        racks: racks
            .into_iter()
            .map(|(rack, totals)| view::Rack { name: graph[rack].name(), totals })
            .collect(),
    })
}

/// Every node, with its state and the reason for that. `suspects`, which must be sorted, are the silent nodes
/// that the ledger does not mark, as in format version 1.
pub(super) fn nodes(ledger: &Ledger, suspects: &[VertexId]) -> Result<Vec<view::Node>, Refusal> {
    let graph = ledger.graph()?;
    let nodes = ledger.nodes().iter().map(|(&id, node)| {
        let (state, why) = match node.lost_at {
            _ if let Some(host) = ledger.host(id) => host_state(host, node.drained.is_some()),
            None if !node.is_up() => (NodeState::Down, Some("its agent has not reported yet")),
            Some(_) if !node.is_up() => (NodeState::Down, Some("its agent stopped answering")),
            _ if node.is_suspect || suspects.binary_search(&id).is_ok() => {
                (NodeState::Suspect, Some("its agent is silent"))
            }
            _ if node.drained.is_some() => (NodeState::Drained, None),
            _ => (NodeState::Up, None),
        };
        view::Node {
            name: graph[id].name(),
            rack: graph.rack_of(id).map(|rack| graph[rack].name()),
            state,
            drained: node.drained.is_some() || state == NodeState::Drained,
            reason: node.drained.clone().or(why.map(str::to_owned)),
            jobs: node
                .attempts()
                .iter()
                .map(|attempt| attempt.job)
                .chain(node.spare_for.iter().copied())
                .collect(),
            faults: node.faults.iter().map(fault).collect(),
            foreign: amounts(graph, &node.foreign),
            overcommit: amounts(graph, &ledger.overcommit(id)),
            total: amounts(graph, &Amounts::beneath(graph, id)),
            allocated: amounts(graph, &ledger.allocated_on(id)),
            properties: graph[id].properties.iter().map(|(name, _)| name.clone()).collect(),
        }
    });
    Ok(nodes.collect())
}

fn fault(fault: &Fault) -> view::Fault {
    view::Fault { time: Number::seconds(fault.at), fault: fault.what.clone() }
}

/// Every volume, in order of name.
pub(super) fn volumes(ledger: &Ledger) -> Result<Vec<view::Volume>, Refusal> {
    let graph = ledger.graph()?;
    let volumes = ledger.volumes().iter().map(|(name, volume)| view::Volume {
        name: name.clone(),
        rack: graph[volume.share.rack].name(),
        size: Number::gib(
            ledger.ssd_shares().get(&volume.share).map_or(0, |share| ledger.ssd_share_bytes(share)),
        ),
        owner: volume.owner.0,
        group: volume.group.map(|group| group.0),
        queue: volume.queue.clone(),
        account: volume.account.clone(),
        created: Number::seconds(volume.created),
        expires: volume.expires.map(Number::seconds),
        jobs: ledger.volume_users(name).take(MAX_VOLUME_JOBS).collect(),
    });
    Ok(volumes.collect())
}

/// The state of a Kubernetes node, which follows from its taints, and the reason for that state.
fn host_state(host: &Host, is_drained: bool) -> (NodeState, Option<&'static str>) {
    if host.has_taint(Taint::NOT_READY) || host.has_taint(Taint::UNREACHABLE) {
        (NodeState::Down, Some("not ready in Kubernetes"))
    } else if host.has_taint(Taint::CORDON) {
        (NodeState::Drained, Some("cordoned in Kubernetes"))
    } else {
        (if is_drained { NodeState::Drained } else { NodeState::Up }, None)
    }
}

/// The SSD shares that are in quarantine.
pub(super) fn quarantine(ledger: &Ledger) -> Result<Vec<view::Quarantined>, Refusal> {
    let graph = ledger.graph()?;
    let shares = ledger.ssd_shares().iter().filter_map(|(id, share)| {
        let SsdShareState::Quarantined(reason) = &share.state else { return None };
        let rack = graph[id.rack].name();
        let ssd = Number(ledger.ssd_share_bytes(share) as f64 / GIB as f64);
        Some(view::Quarantined {
            job: id.attempt.job,
            attempt: id.attempt.number,
            rack,
            ssd,
            reason: reason.clone(),
        })
    });
    Ok(shares.collect())
}
