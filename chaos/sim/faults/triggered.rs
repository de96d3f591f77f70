//! Faults that lie in wait for one step of a job's or the group's life. Random times would rarely meet these.

use std::sync::Arc;
use std::time::Duration;

use berth_net::{ServerId, lock};
use berth_sched::graph::VertexId;

use super::Fault;
use crate::dice::{any_scale, number, one_in, pick};
use crate::setup::Plan;
use crate::trace;
use crate::world::World;

/// How many milliseconds past the storm an ambush still waits.
const AFTERMATH: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TriggerPoint {
    Submit,
    Grant,
    Launch,
    PartialRelease,
    Teardown,
    Preemption,
    Snapshot,
    Membership,
    Upgrade,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    Server,
    Agent,
    Network,
}

pub(crate) struct TriggeredFault {
    step: TriggerPoint,
    target: Target,
    /// In virtual milliseconds.
    not_before: u64,
}

impl TriggerPoint {
    pub(crate) const ALL: [Self; 9] = [
        Self::Submit,
        Self::Grant,
        Self::Launch,
        Self::PartialRelease,
        Self::Teardown,
        Self::Preemption,
        Self::Snapshot,
        Self::Membership,
        Self::Upgrade,
    ];
}

impl Target {
    pub(crate) const ALL: [Self; 3] = [Self::Server, Self::Agent, Self::Network];

    /// The name under which its hits are counted.
    pub(crate) fn at(self, step: TriggerPoint) -> String {
        let blow = ["server crashes", "agent crashes", "partitions"][self as usize];
        format!("{blow} at the step {step:?}")
    }
}

pub(super) fn lay(world: &World) {
    // These steps come seldom, if at all.
    let regroups = world.setup.faults.contains(&Fault::Membership).then_some(TriggerPoint::Membership);
    let upgrades = (world.setup.plan == Plan::Upgrade).then_some(TriggerPoint::Upgrade);
    let steps = (0..number(1..=4)).map(|_| pick(TriggerPoint::ALL));
    let steps = steps.chain(regroups).chain(upgrades).chain([TriggerPoint::Preemption]);
    let triggered = |step| TriggeredFault {
        step,
        target: if world.setup.harms_nodes {
            pick(Target::ALL)
        } else {
            pick([Target::Server, Target::Network])
        },
        not_before: number(0..=world.setup.storm.as_millis() as u64 / 2),
    };
    *lock(&world.ambushes) = steps.map(triggered).collect();
}

impl World {
    /// A step is under way, on a server or a node or both. An ambush strikes at once, or within a few messages.
    pub(crate) fn reach(
        self: &Arc<Self>,
        step: TriggerPoint,
        server: Option<ServerId>,
        node: Option<VertexId>,
    ) {
        if trace::millis() > self.setup.storm.as_millis() as u64 + AFTERMATH {
            return;
        }
        let is_due = |triggered: &mut TriggeredFault| {
            triggered.step == step && triggered.not_before <= trace::millis()
        };
        let Some(TriggeredFault { target, .. }) = lock(&self.ambushes).extract_if(.., is_due).next() else {
            return;
        };
        let strike = move |world: &Arc<Self>| {
            if world.spring(target, server, node) {
                trace::event(format!("that was an ambush at {step:?}"));
                trace::count(target.at(step));
            }
        };
        match (one_in(2), server) {
            (true, Some(_)) => strike(self),
            // An agent cannot be killed in the middle of its own task.
            (true, None) => self.after(Duration::ZERO, strike),
            (false, _) => self.after(any_scale(1..=15), strike),
        }
    }

    fn spring(self: &Arc<Self>, target: Target, server: Option<ServerId>, node: Option<VertexId>) -> bool {
        let server =
            server.unwrap_or_else(|| self.leader().map_or_else(|| self.any_server(), |own| own.id()));
        let involved = self.nodes.iter().find(|own| Some(own.id) == node);
        match (target, involved) {
            (Target::Server, _) if one_in(5) => return self.fell_all_servers(),
            (Target::Server, _) => return self.fell_server(server),
            (Target::Agent, _) => return self.fell_node(involved.unwrap_or_else(|| self.any_node())),
            (Target::Network, Some(node)) if self.setup.harms_nodes && one_in(2) => self.cut_off_node(node),
            (Target::Network, _) => self.cut_off_server(server),
        }
        true
    }
}
