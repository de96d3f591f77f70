//! The state that all parts of one seed share. They run on one thread; the locks are there only because
//! tokio's tasks must be `Send`.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::graph::VertexId;
use berth_sched::time::Timestamp;

use crate::checks::Checker;
use crate::executor::{ProcessRun, now_millis};
use crate::faults::TriggeredFault;
use crate::model::{GroundTruth, Host, Network, Node, Servers};
use crate::setup::{ReleasePlan, Setup};
use crate::trace;

/// The true time at which every seed begins.
const START_TIME: Timestamp = Timestamp(1_800_000_000_000);

pub(crate) struct World {
    pub(crate) setup: Setup,
    /// Runs all that is neither a server nor an agent: people, faults, messages in flight and the jobs'
    /// tasks. It is never killed or frozen.
    pub(crate) environment: ProcessRun,
    pub(crate) network: Mutex<Network>,
    pub(crate) servers: Mutex<Servers>,
    pub(crate) nodes: Vec<Node>,
    /// The hosts that have the first release. Their processes run the current code, but refuse every later
    /// format version.
    pub(crate) older_hosts: Mutex<BTreeSet<Host>>,
    pub(crate) ground_truth: Mutex<GroundTruth>,
    pub(crate) checker: Mutex<Checker>,
    /// The faults that still wait for their trigger.
    pub(crate) triggered_faults: Mutex<Vec<TriggeredFault>>,
    /// How far the wall clock is ahead of the true time. Only a leader reads that clock, so all hosts share
    /// one.
    pub(crate) skew_millis: AtomicI64,
    is_calm: AtomicBool,
}

impl World {
    pub(crate) fn new(setup: Setup) -> Self {
        let mut older_hosts = BTreeSet::new();
        if setup.release_plan != ReleasePlan::Newest {
            older_hosts.extend(setup.client_config.servers.iter().map(|server| Host::Server(server.id)));
            older_hosts.extend(setup.graph.nodes().map(Host::Node));
        }
        Self {
            environment: ProcessRun::start(),
            network: Mutex::default(),
            servers: Mutex::default(),
            nodes: setup.graph.nodes().map(|id| Node::new(&setup.graph, id)).collect(),
            older_hosts: Mutex::new(older_hosts),
            ground_truth: Mutex::default(),
            checker: Mutex::new(Checker::new(&setup)),
            triggered_faults: Mutex::default(),
            skew_millis: AtomicI64::new(0),
            is_calm: AtomicBool::new(false),
            setup,
        }
    }

    pub(crate) fn node(&self, id: VertexId) -> &Node {
        self.nodes.iter().find(|node| node.id == id).expect("it is a node")
    }

    pub(crate) fn node_names(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.name.clone()).collect()
    }

    /// Does something after `span` of virtual time, even if the calling process has been killed by then.
    pub(crate) fn after(self: &Arc<Self>, span: Duration, action: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let world = self.clone();
        self.environment.spawn(async move {
            tokio::time::sleep(span).await;
            action(&world);
        });
    }

    /// Whether the storm is over. Its last faults may still last for a few seconds.
    pub(crate) fn is_calm(&self) -> bool {
        self.is_calm.load(Ordering::Relaxed)
    }

    /// Ends the storm, and sets the wall clock right.
    pub(crate) fn end_storm(&self) {
        trace::event("the storm is over".into());
        self.is_calm.store(true, Ordering::Relaxed);
        self.skew_millis.store(0, Ordering::Relaxed);
    }

    /// The time that the servers' wall clocks show, which a fault may have set wrong.
    pub(crate) fn wall_clock(&self) -> Timestamp {
        Timestamp(true_time().0.saturating_add_signed(self.skew_millis.load(Ordering::Relaxed)))
    }
}

/// The time that a correct wall clock would show.
pub(crate) fn true_time() -> Timestamp {
    Timestamp(START_TIME.0 + now_millis())
}
