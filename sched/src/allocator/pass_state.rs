//! What a pass knows of the ledger. It is a copy, so whatever a pass tries leaves no trace.

use std::sync::Arc;
use std::time::Duration;

use super::advance_reservations::Windows;
use crate::graph::{Amounts, Graph, Hold};
use crate::job::{JobId, Ticket};
use crate::ledger::{Holder, Ledger, Refusal};
use crate::matcher::{Machine, Placement, Shape};
use crate::plugin::{Allocation, Judge, Plugins, Site};
use crate::policy::{Load, Queues, Settings};
use crate::queue::Wait;
use crate::time::{Term, Timestamp, When};
use crate::version::Version;

/// A job that has outlived its limit, or is still cleaning up, is planned to end this soon.
const SOON: Duration = Duration::from_secs(1);

/// How many nodes a preemptor compares at first, beyond four times its own.
const SAMPLED_NODES: usize = 64;

/// A job in a pass.
#[derive(Clone, Debug)]
pub(super) struct Wanted {
    pub(super) ticket: Ticket,
    pub(super) shape: Arc<Shape>,
    /// The nodes that plugins keep it from, once its turn has come.
    pub(super) barred: Arc<[Hold]>,
}

impl Wanted {
    pub(super) fn id(&self) -> JobId {
        self.ticket.attempt.job
    }

    pub(super) fn limit(&self) -> Option<Duration> {
        self.ticket.spec.limit
    }

    pub(super) fn starting(&self, now: Timestamp) -> When {
        When::Now { until: now.after(self.limit()) }
    }
}

pub(super) struct Scene {
    pub(super) now: Timestamp,
    /// The ledger's log index.
    pub(super) index: u64,
    pub(super) settings: Settings,
    pub(super) queues: Arc<Queues>,
    pub(super) load: Load,
    pub(super) windows: Windows,
    pub(super) plugins: Plugins,
    /// It lacks this pass's grants until [`Self::catch_up`], which most passes never need.
    pub(super) machine: Machine,
    unbooked: Vec<(Vec<Hold>, Term)>,
    /// The machine's, in all, before this pass.
    pub(super) gains: u64,
    /// The jobs that hold resources, if this pass has a use for them. The allocations are theirs.
    pub(super) holders: Vec<Holder>,
    pub(super) allocations: Arc<[Allocation]>,
    /// Whether those are only some of them, which is enough for most preemptions.
    pub(super) is_sample: bool,
    /// In this pass.
    pub(super) granted: Vec<Allocation>,
    pub(super) version: Version,
    /// Nodes where whatever comes free goes to foreign use.
    pub(super) overcommitted: Vec<Hold>,
}

impl Scene {
    pub(super) fn new(machine: Machine, settings: Settings, now: Timestamp) -> Self {
        let windows = Windows { graph: machine.graph().clone(), all: Arc::default() };
        Self {
            now,
            index: 0,
            gains: machine.gains.iter().sum(),
            settings,
            queues: Arc::default(),
            load: Load::default(),
            windows,
            plugins: Plugins::default(),
            machine,
            unbooked: Vec::new(),
            holders: Vec::new(),
            allocations: Arc::default(),
            is_sample: false,
            granted: Vec::new(),
            version: Version::NEWEST,
            overcommitted: Vec::new(),
        }
    }

    pub(super) fn of(ledger: &Ledger, plugins: Plugins, now: Timestamp) -> Result<Self, Refusal> {
        let mut scene = Self::new(ledger.machine()?.clone(), ledger.settings().clone(), now);
        scene.windows.all = ledger.reservations().cloned().collect();
        Ok(Self {
            queues: ledger.queues().clone(),
            load: ledger.load().clone(),
            plugins,
            version: ledger.version(),
            index: ledger.index(),
            ..scene
        })
    }

    /// Takes in every job that holds resources. It costs their number, so only plugins and trials ask for it.
    pub(super) fn survey(&mut self, ledger: &Ledger) {
        self.take_in(ledger, ledger.holders().collect());
    }

    /// Takes in only the jobs on some nodes that suit a preemptor, so that the other running jobs cost it nothing.
    pub(super) fn sample(&mut self, ledger: &Ledger, job: &Wanted) {
        let own = self.graph().kind("node").map_or(0, |kind| job.ticket.spec.size.get(kind) as usize);
        let nodes = SAMPLED_NODES.saturating_add(own.saturating_mul(4));
        if nodes >= ledger.nodes().len() {
            return self.survey(ledger);
        }
        self.is_sample = true;
        self.take_in(ledger, ledger.sample_holders(nodes, |node| job.shape.allows(node)));
    }

    fn take_in(&mut self, ledger: &Ledger, holders: Vec<Holder>) {
        let graph = self.graph().clone();
        self.holders = holders;
        self.allocations =
            self.holders.iter().map(|holder| allocation(&graph, &holder.ticket, &holder.holds)).collect();
        self.overcommitted = ledger.overcommitted().map(|node| graph.all_of(node)).collect();
    }

    pub(super) fn graph(&self) -> &Arc<Graph> {
        self.machine.graph()
    }

    /// The future times at which something ends, in order.
    pub(super) fn ends(&self) -> Vec<Timestamp> {
        let soon = self.now.after(Some(SOON));
        let ends = self.machine.ends.keys().map(|&end| if end <= self.now { soon } else { end });
        let mut ends: Vec<_> = ends.chain(self.windows.ends().filter(|&end| end > self.now)).collect();
        ends.retain(|&end| end < Timestamp::SOME_DAY);
        ends.sort();
        ends
    }

    pub(super) fn judge(&self, job: &Wanted) -> Judge<'_> {
        let own = allocation(self.graph(), &job.ticket, &[]);
        let mut judge = Judge::new(&self.plugins, self.graph(), own, &self.allocations);
        if judge.has_plugins() {
            self.granted.iter().cloned().for_each(|granted| judge.push(granted));
        }
        judge
    }

    /// Places a job on the copy of the machine, off its fence.
    pub(super) fn place(&self, job: &Wanted, when: When, avoid: &[Hold]) -> Option<Placement> {
        let avoid = self.windows.fence(job, when, avoid);
        self.machine.place_avoiding(&job.shape, self.settings.matching, when, &avoid)
    }

    /// The limit that a job of this size would pass.
    pub(super) fn limit(&self, Ticket { user, spec, .. }: &Ticket, size: &Amounts) -> Option<Wait> {
        self.load.obstacle(self.graph(), &self.queues, (&spec.queue, *user), size).map(Wait::Limit)
    }

    pub(super) fn term(&self, ticket: &Ticket) -> Term {
        Term::held_until(self.now.after(ticket.spec.limit))
    }

    pub(super) fn grant(&mut self, ticket: &Ticket, holds: &[Hold], size: &Amounts) {
        self.load.add(&ticket.spec.queue, ticket.user, size);
        self.granted.push(allocation(self.machine.graph(), ticket, holds));
        self.unbooked.push((holds.to_vec(), self.term(ticket)));
    }

    pub(super) fn catch_up(&mut self) {
        self.unbooked.drain(..).for_each(|(holds, term)| self.machine.book(&holds, term));
    }
}

pub(super) fn allocation(graph: &Graph, ticket: &Ticket, holds: &[Hold]) -> Allocation {
    let sites = graph.nodes_of(holds.iter().copied()).into_iter().map(|node| Site::of(graph, node));
    let family = ticket.array.unwrap_or(ticket.attempt.job);
    Allocation { user: Some(ticket.user), ..Allocation::new(family, ticket.spec.clone(), sites.collect()) }
}
