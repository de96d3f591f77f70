//! What a seed decides before it starts: the machine, the settings, the kinds of fault and restriction, and
//! the releases.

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

/// How many servers may join after the founders, which are the servers that start the cluster.
const SPARE_SERVERS: ServerId = 2;

/// The choices that stay fixed for a whole seed.
pub(crate) struct Setup {
    /// How long new faults and new work keep coming. Many short seeds meet more cases than a few long ones.
    pub(crate) storm: Duration,
    pub(crate) machine: Uniform,
    pub(crate) graph: Arc<Graph>,
    /// The servers' config, which lists only the founders.
    pub(crate) config: Config,
    /// The agents' and clients' config, which also lists the servers that may join later.
    pub(crate) client_config: Config,
    pub(crate) policy: QueuePolicy,
    pub(crate) match_policy: matcher::MatchPolicy,
    /// The kinds of fault that this seed has. With every kind in every seed, the faults would interrupt one
    /// another, and some states would never be reached.
    pub(crate) faults: Vec<Fault>,
    /// Whether nodes and agents may have faults. If only servers have them, no job may be lost or frozen.
    pub(crate) harms_nodes: bool,
    /// The kinds of restriction that an admin sets during the storm.
    pub(crate) restrictions: Vec<Restriction>,
    pub(crate) release_plan: ReleasePlan,
}

/// Which releases the hosts have, and so which format versions the cluster goes through.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReleasePlan {
    /// Every host has the newest release, and the cluster starts at the newest format version.
    Newest,
    /// Hosts go from the first release to the newest, but the cluster stays at the first format version.
    StayAtFirst,
    /// Every host goes from the first release to the newest, and then the cluster is upgraded.
    Upgrade,
}

/// A way in which an admin limits where and when jobs may start.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Restriction {
    QueueLimits,
    Reservations,
    ForeignUse,
    Budgets,
}

impl Setup {
    /// Makes all the choices at random.
    pub(crate) fn draw() -> Self {
        let storm = Duration::from_millis(if one_in(16) { 6000 } else { pick([1500, 1500, 2500]) });
        let founders = if one_in(6) { pick([1, 5]) } else { 3 };
        let harms_nodes = !one_in(8);
        let (racks, nodes) = pick([(2, 4), (2, 4), (3, 3)]);
        let machine = Uniform { racks, nodes, cores: 2, gpus: 1, memory: 4 * GIB, ssd: 100 * GIB };
        let release_plan = pick([
            ReleasePlan::Newest,
            ReleasePlan::Newest,
            ReleasePlan::StayAtFirst,
            ReleasePlan::Upgrade,
            ReleasePlan::Upgrade,
        ]);
        let policy = match pick([QueuePolicy::Fcfs, pick(QueuePolicy::ALL), pick(QueuePolicy::ALL)]) {
            // The first format version cannot store this policy.
            QueuePolicy::Adaptive if release_plan != ReleasePlan::Newest => QueuePolicy::Easy,
            policy => policy,
        };
        let match_policy = pick(["lonode", "hinode", "low", "high", "first"]);
        let revokes = if one_in(3) { "ssd_teardown = 'hook', ssd_teardown_revokes = true" } else { "" };
        let settings = format!(
            "credentials = ''\nnodes.grace = '{}s'\njobs.keep = {}\nraft.snapshot_every = {}\n\
             hooks = {{ {revokes} }}\nmatch.policy = '{match_policy}'\n\
             queue = {{ policy = '{policy}', preempt = true, preempt_grace = '200ms', preempt_wait = '300ms' }}\n",
            if harms_nodes { 1 } else { 3 },
            pick([3, 1000]),
            pick([5, 15, 40, 10_000]),
        );
        let config = |servers| {
            let member = |id| format!("[[servers]]\nid = {id}\naddress = '{}'\n", server_address(id));
            let members = String::from_iter((1..=servers).map(member));
            Config::parse(&format!("{settings}{members}"), Path::new(""))
        };

        let is_chosen = |fault: &Fault| one_in(2) && (harms_nodes || !fault.harms_nodes());
        let faults = Vec::from_iter(Fault::ALL.into_iter().filter(is_chosen));
        let all_restrictions = [
            Restriction::QueueLimits,
            Restriction::Reservations,
            Restriction::ForeignUse,
            Restriction::Budgets,
        ];
        let restrictions = Vec::from_iter(all_restrictions.into_iter().filter(|_| one_in(3)));
        let spares = if faults.contains(&Fault::Membership) { SPARE_SERVERS } else { 0 };
        trace::event(format!(
            "{founders} servers, {nodes} nodes and {storm:?} of {faults:?}, with {restrictions:?}, \
             the plan {release_plan:?} and\n{settings}"
        ));
        Self {
            storm,
            machine,
            graph: Arc::new(Graph::new(Inventory::parse(machine.to_toml().as_bytes()).unwrap()).unwrap()),
            config: config(founders).unwrap(),
            client_config: config(founders + spares).unwrap(),
            policy,
            match_policy: match_policy.parse().unwrap(),
            faults,
            harms_nodes,
            restrictions,
            release_plan,
        }
    }

    /// Whether every call arrives promptly and only once, and the founders stay the only servers.
    pub(crate) fn has_prompt_calls_and_fixed_members(&self) -> bool {
        let ruled_out = [Fault::Repeats, Fault::Delays, Fault::ServerFreeze, Fault::Membership];
        !ruled_out.iter().any(|fault| self.faults.contains(fault))
    }
}

/// The address of a server on the simulated network.
pub(crate) fn server_address(server: ServerId) -> String {
    format!("server:{server}")
}
