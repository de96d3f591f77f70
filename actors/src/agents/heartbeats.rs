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

/// How often a server sends the heartbeats that it has gathered to the leader.
pub(crate) const PERIOD: Duration = Duration::from_millis(100);
pub(super) const TIMEOUT: Duration = Duration::from_millis(300);
/// How long a server may fail to reach a leader before it refuses heartbeats, so that its agents move to
/// another server. With the default `raft.heartbeat` an election takes about half as long, and so moves no
/// agent. With one of over 100 ms, an election can outlast it.
const MAX_CUT_OFF: Duration = Duration::from_secs(1);

/// One `Watch` call of an agent, which is its heartbeat.
#[derive(Clone, Copy)]
pub(crate) struct Heartbeat {
    /// The format version of the call, which tells what release the agent runs.
    pub(crate) version: Version,
    pub(crate) process: Uuid,
    /// The log index of the orders that the agent has, or zero if it has none.
    pub(crate) index: u64,
    pub(crate) sent: Uptime,
}

/// The heartbeats of this server's agents, on their way to the leader and back.
#[derive(Default)]
pub(crate) struct HeartbeatBuffer {
    heard: BTreeMap<VertexId, Heartbeat>,
    /// For each node, the last heartbeat that the leader accepted as a renewal of the node's leases.
    confirmed: BTreeMap<VertexId, Heartbeat>,
    failing_since: Option<Instant>,
}

impl HeartbeatBuffer {
    /// When this agent process sent its last heartbeat that renewed its leases, by the agent's own clock.
    pub(crate) fn confirmed(&self, node: VertexId, process: Uuid) -> Option<Uptime> {
        self.confirmed
            .get(&node)
            .filter(|heartbeat| heartbeat.process == process)
            .map(|heartbeat| heartbeat.sent)
    }

    /// Keeps a heartbeat for the next message to the leader. Fails if no leader has been reached for
    /// `MAX_CUT_OFF`.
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

/// Sends the gathered heartbeats to the leader every `PERIOD`, for ever. Those that fail to arrive are sent
/// again.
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
            versions: heard.values().map(|heartbeat| heartbeat.version).collect(),
            agents: heard.values().map(|heartbeat| (heartbeat.process, heartbeat.index)).collect(),
        };
        let sent = match context.replica.status().leader {
            // The outer timeout also covers a message to this server itself: a leader that has lost its
            // quorum may be stuck in a proposal, and then does not answer.
            Some(leader) => timeout(TIMEOUT, context.send(leader, call, TIMEOUT))
                .await
                .unwrap_or(Err(RpcError::NotLeader)),
            None => Err(RpcError::NotLeader),
        };
        let mut heartbeats = lock(&context.heartbeats);
        if let Ok(Confirmed(renewals)) = sent {
            let confirmed = heard.into_iter().zip(renewals).filter(|(_, is_confirmed)| *is_confirmed);
            heartbeats.confirmed.extend(confirmed.map(|(heartbeat, _)| heartbeat));
            heartbeats.failing_since = None;
        } else {
            let later = std::mem::replace(&mut heartbeats.heard, heard);
            heartbeats.heard.extend(later);
            heartbeats.failing_since.get_or_insert_with(Instant::now);
        }
    }
}
