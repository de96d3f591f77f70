//! All the parts of one run. They share a thread; the locks are there because tokio's tasks must be `Send`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};

use berth_sched::graph::VertexId;
use berth_sched::policy::Queues;
use berth_sched::time::Timestamp;

use crate::checks::Checker;
use crate::faults::TriggeredFault;
use crate::model::{GroundTruth, Host, Network, Node, Servers};
use crate::setup::{Plan, Setup};
use crate::trace;

const EPOCH: Timestamp = Timestamp(1_800_000_000_000);

pub(crate) struct World {
    pub(crate) setup: Setup,
    pub(crate) network: Mutex<Network>,
    pub(crate) servers: Mutex<Servers>,
    pub(crate) nodes: Vec<Node>,
    /// The hosts that have the first release. Their processes run today's code, but know no later format version.
    pub(crate) older_hosts: Mutex<BTreeSet<Host>>,
    /// The queues that users know of.
    pub(crate) queues: Mutex<Arc<Queues>>,
    pub(crate) ground_truth: Mutex<GroundTruth>,
    pub(crate) checker: Mutex<Checker>,
    pub(crate) ambushes: Mutex<Vec<TriggeredFault>>,
    /// Of the wall clock, in milliseconds. Only a leader reads it, so one serves for all.
    pub(crate) skew: AtomicI64,
    calm: AtomicBool,
}

impl World {
    pub(crate) fn new(setup: Setup) -> Self {
        let (network, servers, ground_truth, ambushes, skew, calm) = Default::default();
        let nodes = setup.graph.nodes().map(|id| Node::new(&setup.graph, id)).collect();
        let checker = Mutex::new(Checker::new(&setup));
        let servers_hosts = setup.outside.servers.iter().map(|server| Host::Server(server.id));
        let hosts = servers_hosts.chain(setup.graph.nodes().map(Host::Node));
        let older_hosts = Mutex::new(hosts.filter(|_| setup.plan != Plan::Found).collect());
        Self {
            setup,
            network,
            servers,
            nodes,
            older_hosts,
            queues: Mutex::default(),
            ground_truth,
            checker,
            ambushes,
            skew,
            calm,
        }
    }

    pub(crate) fn node(&self, id: VertexId) -> &Node {
        self.nodes.iter().find(|node| node.id == id).expect("it is a node")
    }

    /// Whether the storm is over. Its last faults may have yet to mend.
    pub(crate) fn is_calm(&self) -> bool {
        self.calm.load(Ordering::Relaxed)
    }

    pub(crate) fn calm_down(&self) {
        trace::event("the storm is over".into());
        self.calm.store(true, Ordering::Relaxed);
        self.skew.store(0, Ordering::Relaxed);
    }

    pub(crate) fn wall_clock(&self) -> Timestamp {
        Timestamp(true_time().0.saturating_add_signed(self.skew.load(Ordering::Relaxed)))
    }
}

pub(crate) fn true_time() -> Timestamp {
    Timestamp(EPOCH.0 + trace::millis())
}
