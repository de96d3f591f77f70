//! Faults at random times. Each mends by itself.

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
use crate::model::{Host, IDLE, Network, Node};
use crate::setup::Plan;
use crate::trace;
use crate::world::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    ServerCrash,
    AllServersCrash,
    ServerRestart,
    ServerPartition,
    SlowDisk,
    FullDisk,
    Damage,
    ClockJump,
    Repeats,
    Drops,
    Delays,
    AgentCrash,
    NodePartition,
    ClonedAgent,
    /// These two last for the whole storm.
    Hooks,
    Membership,
}

impl Fault {
    pub(crate) const ALL: [Self; 16] = [
        Self::ServerCrash,
        Self::AllServersCrash,
        Self::ServerRestart,
        Self::ServerPartition,
        Self::SlowDisk,
        Self::FullDisk,
        Self::Damage,
        Self::ClockJump,
        Self::Repeats,
        Self::Drops,
        Self::Delays,
        Self::AgentCrash,
        Self::NodePartition,
        Self::ClonedAgent,
        Self::Hooks,
        Self::Membership,
    ];

    pub(crate) fn harms_nodes(self) -> bool {
        matches!(
            self,
            Self::Drops
                | Self::Delays
                | Self::AgentCrash
                | Self::NodePartition
                | Self::ClonedAgent
                | Self::Hooks
        )
    }
}

/// For ever.
pub(crate) async fn storm(world: &Arc<World>) {
    triggered::lay(world);
    let pace = pick([300, 600, 1200]);
    loop {
        sleep(millis(0..=pace)).await;
        if let Some(&fault) = among(&world.setup.faults) {
            world.strike(fault);
        }
        // It can seldom strike, so it gets more chances.
        if world.setup.faults.contains(&Fault::Damage) {
            world.strike(Fault::Damage);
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

    /// The leader, as often as not.
    fn any_server(&self) -> ServerId {
        let leader = self.leader().filter(|_| one_in(2)).map(|leader| leader.id());
        leader.or_else(|| among(self.server_ids())).expect("there are servers")
    }

    pub(crate) fn after(self: &Arc<Self>, span: Duration, mend: impl FnOnce(&Arc<Self>) + Send + 'static) {
        let world = self.clone();
        tokio::spawn(async move {
            sleep(span).await;
            mend(&world);
        });
    }

    /// Brief, or about as long as a node's grace.
    fn outage(&self) -> Duration {
        if one_in(3) { self.setup.config.nodes.grace + millis(0..=700) } else { any_scale(4..=800) }
    }

    fn strike(self: &Arc<Self>, fault: Fault) {
        let id = self.any_server();
        let span = any_scale(100..=1500);
        match fault {
            Fault::ServerCrash => _ = self.fell_server(id),
            Fault::AllServersCrash => _ = self.fell_all_servers(),
            Fault::ServerRestart => {
                let world = self.clone();
                tokio::spawn(async move { world.stop_server(id).await });
            }
            Fault::ServerPartition => self.cut_off_server(id),
            Fault::SlowDisk | Fault::FullDisk => {
                trace::event(format!("server {id} has a {fault:?} for {span:?}"));
                lock(&self.servers).disk(id).inspect(|disk| match fault {
                    Fault::SlowDisk => disk.set_delay(any_scale(20..=500)),
                    _ => disk.set_failing(true),
                });
                self.after(span, move |world| world.mend_disk(id));
            }
            Fault::Damage => self.damage(id),
            Fault::ClockJump => {
                let skew = pick([-1, 1]) * any_scale(1000..=3_600_000).as_millis() as i64;
                trace::event(format!("the wall clock is off by {skew} ms"));
                self.skew.store(skew, Ordering::Relaxed);
            }
            Fault::Repeats => self.spoil(fault, span, |network| &mut network.repeating),
            Fault::Drops => self.spoil(fault, span, |network| &mut network.dropping),
            Fault::Delays => self.spoil(fault, span, |network| &mut network.delaying),
            Fault::AgentCrash => _ = self.fell_node(self.any_node()),
            Fault::NodePartition => self.cut_off_node(self.any_node()),
            Fault::ClonedAgent => self.any_node().start_clone(self),
            Fault::Hooks | Fault::Membership => {}
        }
    }

    /// Damages a server's snapshot or log, and then perhaps cuts its power.
    ///
    /// A repair needs peers of the new release that are whole and have a quorum, so it waits for those.
    fn damage(self: &Arc<Self>, id: ServerId) {
        let has_peers =
            self.setup.config.servers.len() >= 3 && !self.setup.faults.contains(&Fault::Membership);
        let is_rolled_out = self.setup.plan == Plan::Found || lock(&self.checker).history.is_upgrade_asked;
        if !has_peers || !is_rolled_out || self.leader().is_none() || !lock(&self.servers).are_whole() {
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
            self.fell_server(id);
        }
    }

    fn mend_disk(&self, id: ServerId) {
        lock(&self.servers).disk(id).inspect(|disk| {
            disk.set_failing(false);
            disk.set_delay(any_scale(1..=12));
        });
    }

    fn spoil(self: &Arc<Self>, fault: Fault, span: Duration, rate: fn(&mut Network) -> &mut Option<u64>) {
        let one_in = number(3..=30);
        trace::event(format!("the network {fault:?} one message in {one_in}, for {span:?}"));
        *rate(&mut lock(&self.network)) = Some(one_in);

        self.after(span, move |world| *rate(&mut lock(&world.network)) = None);
    }

    /// These three tell whether anything was running.
    fn fell_server(self: &Arc<Self>, id: ServerId) -> bool {
        self.after(self.outage(), move |world| world.start_server(id));
        self.crash_server(id)
    }

    pub(crate) fn fell_all_servers(self: &Arc<Self>) -> bool {
        self.server_ids().into_iter().filter(|&id| self.fell_server(id)).count() > 0
    }

    /// Its agent alone, or the whole node.
    fn fell_node(self: &Arc<Self>, node: &Node) -> bool {
        let id = node.id;
        self.after(self.outage(), move |world| world.node(id).start_agent(world));
        if one_in(3) { node.cut_power(self) } else { node.kill_agent() }
    }

    /// From some or all of the other servers, with another or alone. Agents and clients still reach everyone.
    fn cut_off_server(&self, id: ServerId) {
        let mut others = BTreeSet::from_iter(self.server_ids().into_iter().map(Host::Server));
        let mut side = BTreeSet::from_iter(others.take(&Host::Server(id)));
        if let Some(other) = among(others.iter().copied()).filter(|_| one_in(3)) {
            side.extend(others.take(&other).filter(|_| one_in(2)));
        }
        self.cut(side, others, self.outage().max(millis(50..=1000)));
    }

    /// Alone or with its rack, from the servers and perhaps from the other nodes, and at times for longer than a lease.
    fn cut_off_node(&self, node: &Node) {
        let rack_of = |id| self.setup.graph.rack_of(id);
        let whole_rack = one_in(4);
        let is_cut = |id: &_| *id == node.id || (whole_rack && rack_of(*id) == rack_of(node.id));
        let nodes = Vec::from_iter(self.nodes.iter().map(|node| node.id).filter(is_cut));
        let span =
            if one_in(3) { 2 * self.setup.config.nodes.grace + millis(0..=1500) } else { self.outage() };
        self.cut_off_nodes(&nodes, one_in(2), span);
    }

    pub(crate) fn cut_off_nodes(&self, nodes: &[VertexId], from_other_nodes: bool, span: Duration) {
        let mut others =
            BTreeSet::from_iter(self.setup.outside.servers.iter().map(|server| Host::Server(server.id)));
        if from_other_nodes {
            others.extend(
                self.nodes.iter().filter(|node| !nodes.contains(&node.id)).map(|node| Host::Node(node.id)),
            );
        }
        self.cut(nodes.iter().copied().map(Host::Node).collect(), others, span);
    }

    /// In one direction or both. QUIC gives a connection up that works one way only, so a long cut is in both.
    fn cut(&self, one: BTreeSet<Host>, other: BTreeSet<Host>, span: Duration) {
        let mut ways = pick([[true, true], [true, true], [true, false], [false, true]]);
        if span > Duration::from_millis(IDLE) {
            ways = [true, true];
        }
        for ((from, to), is_cut) in [(one.clone(), other.clone()), (other, one)].into_iter().zip(ways) {
            if is_cut {
                trace::event(format!("nothing gets from {from:?} to {to:?} for {span:?}"));
                lock(&self.network).cut(from, to, span);
            }
        }
        trace::count("partitions");
    }
}
