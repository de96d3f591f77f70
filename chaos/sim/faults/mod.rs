//! The faults that inject at random times during the storm. Each fault ends by itself after a few seconds at
//! most, except for a wrong clock, which lasts until the storm ends, and damage, which the server must
//! repair.
//!
//! `triggered.rs` has the faults that wait for a particular step of a job or of the cluster.

mod triggered;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use berth_net::{ServerId, lock};
use berth_sched::graph::VertexId;
use tokio::time::sleep;

pub(crate) use self::triggered::{Target, TriggerPoint, TriggeredFault};
use crate::dice::{among, any_scale, millis, number, one_in, pick};
use crate::model::{Host, IDLE_TIMEOUT_MILLIS, Network, Node};
use crate::setup::ReleasePlan;
use crate::trace;
use crate::world::World;

/// A kind of fault. Each seed has about half of the kinds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// A server loses power.
    ServerCrash,
    AllServersCrash,
    /// A server gets SIGTERM.
    ServerRestart,
    /// One server, or every server, is stopped for a while as by SIGSTOP.
    ServerFreeze,
    ServerPartition,
    SlowDisk,
    FullDisk,
    /// A server's log or snapshot is corrupted on its disk.
    Damage,
    /// The wall clock is set wrong, by up to an hour in either direction.
    ClockJump,
    /// The network delivers some calls twice.
    Repeats,
    /// The network loses some messages.
    Drops,
    /// The network delivers some messages late, and so out of order.
    Delays,
    /// An agent is killed, or its whole node loses power.
    AgentCrash,
    /// An agent is stopped for a while as by SIGSTOP. Its node's tasks run on.
    AgentFreeze,
    NodePartition,
    /// A second agent starts under the name of a node.
    ClonedAgent,
    /// Throughout the storm, some hooks hang or fail, and some launches fail. See `model/attempt.rs`.
    Hooks,
    /// Throughout the storm, servers join and leave. See `model/membership.rs`.
    Membership,
}

impl Fault {
    pub(crate) const ALL: [Self; 18] = [
        Self::ServerCrash,
        Self::AllServersCrash,
        Self::ServerRestart,
        Self::ServerFreeze,
        Self::ServerPartition,
        Self::SlowDisk,
        Self::FullDisk,
        Self::Damage,
        Self::ClockJump,
        Self::Repeats,
        Self::Drops,
        Self::Delays,
        Self::AgentCrash,
        Self::AgentFreeze,
        Self::NodePartition,
        Self::ClonedAgent,
        Self::Hooks,
        Self::Membership,
    ];

    /// Whether this fault may cost a node or a job, even if berth does everything right.
    pub(crate) fn harms_nodes(self) -> bool {
        matches!(
            self,
            Self::Drops
                | Self::Delays
                | Self::AgentCrash
                | Self::AgentFreeze
                | Self::NodePartition
                | Self::ClonedAgent
                | Self::Hooks
        )
    }
}

/// Injects one random fault after another. It never returns, so the caller ends it with a timeout.
pub(crate) async fn storm(world: &Arc<World>) {
    triggered::choose(world);
    let longest_gap_millis = pick([300, 600, 1200]);
    loop {
        sleep(millis(0..=longest_gap_millis)).await;
        if let Some(&fault) = among(&world.setup.faults) {
            world.inject(fault);
        }
        // The conditions for damage are seldom met, so it gets an extra try in every round.
        if world.setup.faults.contains(&Fault::Damage) {
            world.inject(Fault::Damage);
        }
    }
}

impl World {
    fn server_ids(&self) -> Vec<ServerId> {
        lock(&self.servers).ids()
    }

    fn any_node(&self) -> &Node {
        among(&self.nodes).expect("there are nodes")
    }

    /// A random server. Half of the time it is the leader, if there is one.
    fn any_server(&self) -> ServerId {
        match self.leader() {
            Some(leader) if one_in(2) => leader.id(),
            _ => among(self.server_ids()).expect("there are servers"),
        }
    }

    /// How long a process stays away: usually under a second, and at times a little longer than
    /// `nodes.grace`.
    fn outage(&self) -> Duration {
        if one_in(3) { self.setup.config.nodes.grace + millis(0..=700) } else { any_scale(4..=800) }
    }

    /// How long a node is cut off or frozen: an [`Self::outage`], or at times long enough for a lease to run
    /// out and for another attempt to start.
    fn node_outage(&self) -> Duration {
        if one_in(3) { 2 * self.setup.config.nodes.grace + millis(0..=1500) } else { self.outage() }
    }

    fn inject(self: &Arc<Self>, fault: Fault) {
        let id = self.any_server();
        let span = any_scale(100..=1500);
        match fault {
            Fault::ServerCrash => _ = self.crash_and_restart_server(id),
            Fault::AllServersCrash => _ = self.crash_and_restart_all_servers(),
            Fault::ServerRestart => self.stop_server(id),
            Fault::ServerFreeze => {
                // All at once, as when the hypervisor that they share is paused.
                let frozen = if one_in(3) { self.server_ids() } else { vec![id] };
                let span = self.outage().max(span);
                for id in frozen {
                    self.freeze_server(id, span);
                }
            }
            Fault::ServerPartition => self.cut_off_server(id),
            Fault::SlowDisk | Fault::FullDisk => {
                trace::event(format!("server {id} has a {fault:?} for {span:?}"));
                if let Some(disk) = lock(&self.servers).disk(id) {
                    match fault {
                        Fault::SlowDisk => disk.set_delay(any_scale(20..=500)),
                        _ => disk.set_failing(true),
                    }
                }
                self.after(span, move |world| world.restore_disk(id));
            }
            Fault::Damage => self.damage(id),
            Fault::ClockJump => {
                let skew = pick([-1, 1]) * any_scale(1000..=3_600_000).as_millis() as i64;
                trace::event(format!("the wall clock is off by {skew} ms"));
                self.skew_millis.store(skew, Ordering::Relaxed);
            }
            Fault::Repeats => self.disturb_messages(fault, span, |network| &mut network.repeat_one_in),
            Fault::Drops => self.disturb_messages(fault, span, |network| &mut network.drop_one_in),
            Fault::Delays => self.disturb_messages(fault, span, |network| &mut network.delay_one_in),
            Fault::AgentCrash => _ = self.crash_and_restart_node(self.any_node()),
            Fault::AgentFreeze => self.any_node().freeze_agent(self.node_outage()),
            Fault::NodePartition => self.cut_off_node(self.any_node()),
            Fault::ClonedAgent => self.any_node().start_clone(self),
            Fault::Hooks | Fault::Membership => {}
        }
    }

    /// Damages a server's snapshot or log, and then perhaps cuts its power.
    ///
    /// A repair needs undamaged peers that run the new release and form a quorum. Without those, this does
    /// nothing.
    fn damage(self: &Arc<Self>, id: ServerId) {
        let has_peers =
            self.setup.config.servers.len() >= 3 && !self.setup.faults.contains(&Fault::Membership);
        let is_rolled_out =
            self.setup.release_plan == ReleasePlan::Newest || lock(&self.checker).history.is_upgrade_asked;
        if !has_peers || !is_rolled_out || self.leader().is_none() || !lock(&self.servers).are_healthy() {
            return;
        }
        let Some(disk) = lock(&self.servers).disk(id).cloned() else { return };
        let (what, is_damaged) = if one_in(2) {
            ("logs", disk.damage_log())
        } else {
            ("snapshots", disk.damage_snapshot(one_in(2)))
        };
        if !is_damaged {
            return;
        }
        trace::event(format!("one of the {what} is damaged, on server {id}"));
        trace::count(format!("{what} damaged"));
        if one_in(2) {
            self.crash_and_restart_server(id);
        }
    }

    /// Gives a slow or full disk its normal behaviour back.
    fn restore_disk(&self, id: ServerId) {
        if let Some(disk) = lock(&self.servers).disk(id) {
            disk.set_failing(false);
            disk.set_delay(any_scale(1..=12));
        }
    }

    /// Makes the network drop, delay or repeat some messages for `span`. `rate` selects the field of
    /// [`Network`] to set.
    fn disturb_messages(
        self: &Arc<Self>,
        fault: Fault,
        span: Duration,
        rate: fn(&mut Network) -> &mut Option<u64>,
    ) {
        let one_in = number(3..=30);
        trace::event(format!("the network {fault:?} one message in {one_in}, for {span:?}"));
        *rate(&mut lock(&self.network)) = Some(one_in);

        self.after(span, move |world| *rate(&mut lock(&world.network)) = None);
    }

    /// Cuts a server's power, and starts it again after an outage. Returns whether it was running.
    fn crash_and_restart_server(self: &Arc<Self>, id: ServerId) -> bool {
        self.after(self.outage(), move |world| world.start_server(id));
        self.crash_server(id)
    }

    /// Cuts the power of every server, and starts each again after an outage of its own. Returns whether any
    /// was running.
    pub(crate) fn crash_and_restart_all_servers(self: &Arc<Self>) -> bool {
        let mut was_any_running = false;
        for id in self.server_ids() {
            was_any_running |= self.crash_and_restart_server(id);
        }
        was_any_running
    }

    /// Kills a node's agent, or at times cuts the whole node's power, and starts the agent again after an
    /// outage. Returns whether the agent was running.
    fn crash_and_restart_node(self: &Arc<Self>, node: &Node) -> bool {
        let id = node.id;
        self.after(self.outage(), move |world| world.node(id).start_agent(world));
        if one_in(3) { node.cut_power(self) } else { node.kill_agent() }
    }

    /// Cuts a server off from the other servers. At times one of the others is cut off along with it, or
    /// still reaches both sides. Agents and clients still reach every server.
    fn cut_off_server(&self, id: ServerId) {
        let mut others = BTreeSet::from_iter(self.server_ids().into_iter().map(Host::Server));
        others.remove(&Host::Server(id));
        let mut side = BTreeSet::from([Host::Server(id)]);
        if one_in(3)
            && let Some(other) = among(others.iter().copied())
        {
            others.remove(&other);
            if one_in(2) {
                side.insert(other);
            }
        }
        self.partition(side, others, self.outage().max(millis(50..=1000)));
    }

    /// Cuts a node, or at times its whole rack, off from the servers and perhaps from the other nodes.
    fn cut_off_node(&self, node: &Node) {
        let graph = &self.setup.graph;
        let nodes = if one_in(4) {
            graph.nodes().filter(|&other| graph.rack_of(other) == graph.rack_of(node.id)).collect()
        } else {
            vec![node.id]
        };
        self.cut_off_nodes(&nodes, one_in(2), self.node_outage());
    }

    /// Cuts nodes off from all servers for `span`, and with `from_other_nodes` from all other nodes too.
    pub(crate) fn cut_off_nodes(&self, nodes: &[VertexId], from_other_nodes: bool, span: Duration) {
        let servers = &self.setup.client_config.servers;
        let mut others = BTreeSet::from_iter(servers.iter().map(|server| Host::Server(server.id)));
        if from_other_nodes {
            others.extend(self.setup.graph.nodes().filter(|node| !nodes.contains(node)).map(Host::Node));
        }
        self.partition(nodes.iter().copied().map(Host::Node).collect(), others, span);
    }

    /// Stops the messages between two sets of hosts, in one direction or both. QUIC gives up a connection
    /// that works in only one direction, so a partition that outlasts its idle timeout is always in both.
    fn partition(&self, one: BTreeSet<Host>, other: BTreeSet<Host>, span: Duration) {
        let is_long = span > Duration::from_millis(IDLE_TIMEOUT_MILLIS);
        let mut directions = vec![(one.clone(), other.clone()), (other, one)];
        if !is_long && one_in(2) {
            directions.remove(pick([0, 1]));
        }
        for (from, to) in directions {
            trace::event(format!("nothing gets from {from:?} to {to:?} for {span:?}"));
            lock(&self.network).partition(from, to, span);
        }
        trace::count("partitions");
    }
}
