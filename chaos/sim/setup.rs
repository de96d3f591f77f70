//! What a seed decides before it starts: the machine, the settings, and which kinds of fault there are.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use berth_net::ServerId;
use berth_net::config::Config;
use berth_sched::formats::graph::Uniform;
use berth_sched::graph::{Graph, Inventory};
use berth_sched::matcher;
use berth_sched::policy::QueuePolicy;
use berth_sched::text::units::GIB;

use crate::dice::{one_in, pick};
use crate::faults::Fault;
use crate::trace;

/// How many servers may join after the founders.
const SPARES: ServerId = 2;

pub(crate) struct Setup {
    /// How long new faults and new work keep coming. Many short runs meet more cases than a few long ones.
    pub(crate) storm: Duration,
    pub(crate) machine: Uniform,
    pub(crate) graph: Arc<Graph>,
    /// The servers', which lists the founders.
    pub(crate) config: Config,
    /// Agents' and clients', which lists the spares too.
    pub(crate) outside: Config,
    pub(crate) policy: QueuePolicy,
    pub(crate) matching: matcher::MatchPolicy,
    /// Leaving kinds out lets the others reach states that a full mix would always break up.
    pub(crate) faults: Vec<Fault>,
    /// If not, only servers have faults, and then no job may be any the worse.
    pub(crate) harms_nodes: bool,
    pub(crate) plan: Plan,
}

/// Which releases a run has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Plan {
    /// The newest, from the start.
    Found,
    /// Hosts go from the first release to the newest, and the cluster stays at the first version.
    Stay,
    /// They all do, and then the cluster is upgraded.
    Upgrade,
}

impl Setup {
    pub(crate) fn draw() -> Self {
        let storm = Duration::from_millis(if one_in(16) { 6000 } else { pick([1500, 1500, 2500]) });
        let founders = if one_in(6) { pick([1, 5]) } else { 3 };
        let harms_nodes = !one_in(8);
        let (racks, nodes) = pick([(2, 4), (2, 4), (3, 3)]);
        let machine = Uniform { racks, nodes, cores: 2, gpus: 1, memory: 4 * GIB, ssd: 100 * GIB };
        let policy = pick([
            QueuePolicy::Fcfs,
            QueuePolicy::Fcfs,
            QueuePolicy::Easy,
            QueuePolicy::Hybrid,
            QueuePolicy::Conservative,
        ]);
        let matching = pick(["lonode", "hinode", "low", "high", "first"]);
        let revokes = if one_in(3) { "ssd_teardown = 'hook', ssd_teardown_revokes = true" } else { "" };
        let settings = format!(
            "credentials = ''\nnodes.grace = '{}s'\njobs.keep = {}\nraft.snapshot_every = {}\n\
             hooks = {{ {revokes} }}\nmatch.policy = '{matching}'\n\
             queue = {{ policy = '{policy}', preempt = true, preempt_grace = '200ms', preempt_wait = '300ms' }}\n",
            if harms_nodes { 1 } else { 3 },
            pick([3, 1000]),
            pick([5, 15, 40, 10_000]),
        );
        let config = |servers| {
            let member = |id| format!("[[servers]]\nid = {id}\naddress = '{}'\n", address(id));
            Config::parse(&(settings.clone() + &String::from_iter((1..=servers).map(member))), Path::new(""))
        };

        let is_chosen = |fault: &Fault| one_in(2) && (harms_nodes || !fault.harms_nodes());
        let faults = Vec::from_iter(Fault::ALL.into_iter().filter(is_chosen));
        let plan = pick([Plan::Found, Plan::Found, Plan::Stay, Plan::Upgrade, Plan::Upgrade]);
        let spares = if faults.contains(&Fault::Membership) { SPARES } else { 0 };
        trace::event(format!(
            "{founders} servers, {nodes} nodes and {storm:?} of {faults:?}, with the plan {plan:?} and\n{settings}"
        ));
        Self {
            storm,
            machine,
            graph: Arc::new(Graph::new(Inventory::parse(machine.to_toml().as_bytes()).unwrap()).unwrap()),
            config: config(founders).unwrap(),
            outside: config(founders + spares).unwrap(),
            policy,
            matching: matching.parse().unwrap(),
            faults,
            harms_nodes,
            plan,
        }
    }

    /// Whether no call that was answered can arrive again later, and the founders stay the only servers.
    pub(crate) fn has_prompt_calls_and_fixed_members(&self) -> bool {
        ![Fault::Repeats, Fault::Delays, Fault::Membership].iter().any(|fault| self.faults.contains(fault))
    }
}

pub(crate) fn address(server: ServerId) -> String {
    format!("server:{server}")
}
