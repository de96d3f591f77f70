//! Gathers the heartbeats of the agents attached to this server, and passes them to the leader in one message.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::{RpcError, lock};
use berth_sched::agent::lease::Uptime;
use berth_sched::graph::VertexId;
use berth_sched::version::Version;
use tokio::time::{Instant, timeout};
use uuid::Uuid;

use crate::Context;
use crate::runtime::envelope::{Confirmed, Heartbeats};

pub(crate) const PERIOD: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_millis(300);
/// Longer than an election, so that one does not send every agent to another server.
const MAX_CUT_OFF: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(crate) struct Heartbeat {
    /// Of its call.
    pub(crate) version: Version,
    pub(crate) process: Uuid,
    /// The log index of the orders that its agent has, or zero.
    pub(crate) index: u64,
    pub(crate) sent: Uptime,
}

#[derive(Default)]
pub(crate) struct HeartbeatBuffer {
    heard: BTreeMap<VertexId, Heartbeat>,
    /// Each node's last that the leader has taken as a renewal of its leases.
    confirmed: BTreeMap<VertexId, Heartbeat>,
    failing_since: Option<Instant>,
}

impl HeartbeatBuffer {
    pub(crate) fn confirmed(&self, node: VertexId, process: Uuid) -> Option<Uptime> {
        self.confirmed.get(&node).filter(|own| own.process == process).map(|own| own.sent)
    }

    pub(crate) fn heard(&mut self, node: VertexId, heartbeat: Heartbeat) -> Result<(), RpcError> {
        self.heard.insert(node, heartbeat);
        match self.failing_since {
            Some(since) if since.elapsed() > MAX_CUT_OFF => {
                Err(RpcError::unavailable("this server cannot reach a leader"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) async fn relay(context: &Context) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let heard = std::mem::take(&mut lock(&context.heartbeats).heard);
        if heard.is_empty() {
            lock(&context.heartbeats).failing_since = None;
            continue;
        }
        let call = Heartbeats {
            nodes: heard.keys().copied().collect(),
            versions: heard.values().map(|own| own.version).collect(),
            agents: heard.values().map(|own| (own.process, own.index)).collect(),
        };
        let sent = match context.replica.status().leader {
            // A leader that has lost its quorum may be stuck in a proposal, and then does not answer even itself.
            Some(leader) => timeout(TIMEOUT, context.send(leader, call, TIMEOUT))
                .await
                .unwrap_or(Err(RpcError::NotLeader)),
            None => Err(RpcError::NotLeader),
        };
        let mut heartbeats = lock(&context.heartbeats);
        if let Ok(Confirmed(decisions)) = sent {
            let confirmed = heard.into_iter().zip(decisions).filter(|(_, is_confirmed)| *is_confirmed);
            heartbeats.confirmed.extend(confirmed.map(|(heartbeat, _)| heartbeat));
            heartbeats.failing_since = None;
        } else {
            let later = std::mem::replace(&mut heartbeats.heard, heard);
            heartbeats.heard.extend(later);
            heartbeats.failing_since.get_or_insert_with(Instant::now);
        }
    }
}
