//! What the allocator remembers from one pass to the next, and how it sets a pass up.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::advance_reservations::Barring;
use super::backfill_reservations::Promises;
use super::budgets::Budgets;
use super::pass_state::{Scene, Wanted};
use super::pods::Yard;
use super::preemption_budget::Trials;
use super::remote::Dry;
use super::{Clock, Plan};
use crate::graph::{Graph, Hold};
use crate::job::Ticket;
use crate::ledger::{Ledger, Refusal, Reservation};
use crate::matcher::{Policy, Shape, Shapes};
use crate::plugin::Plugins;
use crate::queue::{Round, Wait};
use crate::time::{Timestamp, When};

/// Nothing here is needed after a failover, though promises are then made afresh.
#[derive(Default)]
pub struct Allocator {
    plugins: Plugins,
    clock: Option<Clock>,
    shapes: Option<(Arc<Graph>, Shapes)>,
    pub(super) memory: Memory,
}

#[derive(Default)]
pub(super) struct Memory {
    pub(super) dry: Dry,
    pub(super) viable: Viable,
    pub(super) promises: Promises,
    pub(super) trials: Trials,
    pub(super) budgets: Budgets,
}

impl Allocator {
    pub fn new(plugins: Plugins) -> Self {
        Self { plugins, ..Self::default() }
    }

    /// One whose passes spend only a few milliseconds on any one user's jobs that cannot start.
    pub fn with_clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Starts a pass. It copies what it needs, so the ledger is free again afterwards.
    pub fn plan(&mut self, ledger: &Ledger, round: &Round, now: Timestamp) -> Result<Plan, Refusal> {
        let began = self.clock.map(|clock| clock());
        let tickets = round.jobs.iter().filter_map(|&attempt| ledger.ticket(attempt));
        let (gangs, tickets): (Vec<_>, Vec<_>) = tickets.partition(|ticket| ticket.spec.gang().is_some());
        let mut scene = self.scene(ledger, now)?;
        let may_preempt = |ticket: &Ticket| {
            let spec = &ticket.spec;
            ledger.lowest_urgency().is_some_and(|lowest| {
                lowest < spec.urgency
                    || scene.load.owed(&scene.queues, &spec.queue, &spec.size).next().is_some()
            })
        };
        let jobs = self.compile(&scene, tickets);
        let mut compiled = jobs.iter().flatten();
        let concerns_plugins = compiled.clone().any(|job| self.plugins.concern(&job.ticket.spec));
        let preemptor = compiled.find(|job| scene.settings.preempt && may_preempt(&job.ticket));
        self.memory.trials.need_all_holders &= preemptor.is_some();
        if concerns_plugins || self.memory.trials.need_all_holders {
            scene.survey(ledger);
        } else if let Some(job) = preemptor {
            scene.sample(ledger, job);
        }
        let yard = Yard::survey(ledger, scene.graph(), &gangs);
        self.memory.budgets.begin_pass(self.clock, began, scene.index);
        let mut plan = Plan::new(scene, jobs, std::mem::take(&mut self.memory)).with_pods(yard, gangs);
        let in_depth = ledger.settings().depth.saturating_sub(round.held_back.len());
        plan.past_depth = round.jobs.iter().skip(in_depth).map(|attempt| attempt.job).collect();
        plan.verdicts.waits.reasons.extend_from_slice(&round.held_back);
        Ok(plan)
    }

    /// Another that has made the same promises, so that a forecast holds this one up no longer than that takes.
    pub fn fork(&self) -> Self {
        let memory = Memory { promises: self.memory.promises.clone(), ..Memory::default() };
        let shapes = self.shapes.as_ref().map(|(graph, _)| (graph.clone(), Shapes::new(graph.clone())));
        Self { plugins: self.plugins.clone(), clock: None, shapes, memory }
    }

    pub(super) fn scene(&self, ledger: &Ledger, now: Timestamp) -> Result<Scene, Refusal> {
        Scene::of(ledger, self.plugins.clone(), now.max(ledger.now()))
    }

    /// A request that the machine's graph no longer allows comes back as it was.
    pub(super) fn compile(&mut self, scene: &Scene, tickets: Vec<Ticket>) -> Vec<Result<Wanted, Ticket>> {
        if self.shapes.take_if(|(graph, _)| !Arc::ptr_eq(graph, scene.graph())).is_some() {
            self.memory = Memory::default();
        }
        let (_, shapes) =
            self.shapes.get_or_insert_with(|| (scene.graph().clone(), Shapes::new(scene.graph().clone())));
        // Like jobs share their spec, and its address is far cheaper to look up than a request.
        let (mut seen, barred) = (BTreeMap::new(), Arc::<[Hold]>::default());
        let compile = |ticket: Ticket| {
            let fresh = || (ticket.spec.clone(), shapes.get(&scene.queues.request(&ticket.spec)).ok());
            match seen.entry(Arc::as_ptr(&ticket.spec).addr()).or_insert_with(fresh).1.clone() {
                Some(shape) => Ok(Wanted { ticket, shape, barred: barred.clone() }),
                None => Err(ticket),
            }
        };
        tickets.into_iter().map(compile).collect()
    }

    /// Takes back what a plan learned. Call it before proposing, so that the ledger has its racks to itself again.
    pub fn learn(&mut self, plan: Plan) {
        self.memory = plan.into_memory();
    }

    /// Some of the last plan's grants were not committed, so racks that it found full may not be.
    pub fn doubt(&mut self) {
        self.memory.dry = Dry::default();
    }
}

/// Tells a job that waits for other jobs to end from one that would wait even then.
#[derive(Default)]
pub(super) struct Viable {
    /// The machine's losses, and the advance reservations, that `known` holds for.
    basis: (u64, Arc<[Arc<Reservation>]>),
    /// By the address of the shape, which the value keeps from being reused.
    known: BTreeMap<(usize, Barring), Arc<Shape>>,
}

impl Viable {
    const CAPACITY: usize = 4096;

    pub(super) fn refresh(&mut self, scene: &Scene) {
        let basis = (scene.machine.losses, scene.windows.all.clone());
        if std::mem::replace(&mut self.basis, basis) != self.basis || self.known.len() > Self::CAPACITY {
            self.known.clear();
        }
    }

    /// The job's own reason not to start, if it has one.
    pub(super) fn reason(&mut self, scene: &Scene, job: &Wanted) -> Option<Wait> {
        let when = job.starting(scene.now);
        let key = (Arc::as_ptr(&job.shape).addr(), scene.windows.barring(job, when));
        if job.barred.is_empty() && self.known.contains_key(&key) {
            return None;
        }
        let some_day = When::later(Timestamp::SOME_DAY, None);
        let fits =
            |avoid: &[_]| scene.machine.place_avoiding(&job.shape, Policy::FIRST, some_day, avoid).is_some();
        if fits(&scene.windows.fence(job, when, &[])) {
            self.known.insert(key, job.shape.clone());
            return None;
        }
        let windows = || key.1.iter().map(|&position| &scene.windows.all[position]);
        Some(match windows().find(|window| !fits(&window.nodes)).or(windows().next()) {
            _ if !job.barred.is_empty() => Wait::Plugin(scene.judge(job).objection(&job.barred)),
            Some(window) if fits(&[]) => Wait::Reserved(window.name.clone()),
            _ => Wait::Unavailable,
        })
    }
}
