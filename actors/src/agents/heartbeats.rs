//! Gathers the heartbeats of the agents attached to this server, and passes them to the leader in one message.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::{HeartbeatInterval, RpcError, lock};
use berth_sched::agent::lease::Uptime;
use berth_sched::graph::VertexId;
use berth_sched::version::Version;
use tokio::time::Instant;
use uuid::Uuid;

use crate::Context;
use crate::runtime::envelope::{Confirmed, Heartbeats};

/// How often a server sends the heartbeats that it has gathered to the leader.
pub(crate) const PERIOD: Duration = Duration::from_millis(100);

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
    /// When this server first sent the heartbeats that no leader has answered yet.
    unanswered_since: Option<Instant>,
}

impl HeartbeatBuffer {
    /// When this agent process sent its last heartbeat that renewed its leases, by the agent's own clock.
    pub(crate) fn confirmed(&self, node: VertexId, process: Uuid) -> Option<Uptime> {
        self.confirmed
            .get(&node)
            .filter(|heartbeat| heartbeat.process == process)
            .map(|heartbeat| heartbeat.sent)
    }

    /// Keeps a heartbeat for the next message to the leader. Fails if no leader has answered within the cut-off of the
    /// node's heartbeat `interval`.
    pub(crate) fn heard(
        &mut self,
        node: VertexId,
        heartbeat: Heartbeat,
        interval: HeartbeatInterval,
    ) -> Result<(), RpcError> {
        self.heard.insert(node, heartbeat);
        match self.unanswered_since {
            Some(since) if since.elapsed() > interval.cut_off() => {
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
            lock(&context.heartbeats).unanswered_since = None;
            continue;
        }
        lock(&context.heartbeats).unanswered_since.get_or_insert_with(Instant::now);
        let call = Heartbeats {
            nodes: heard.keys().copied().collect(),
            versions: heard.values().map(|heartbeat| heartbeat.version).collect(),
            agents: heard.values().map(|heartbeat| (heartbeat.process, heartbeat.index)).collect(),
        };
        let interval = context.replica.read(|ledger| context.poll_timeout(ledger.nodes().len()));
        let sent = context.send_to_leader(call, HeartbeatInterval(interval).relay_timeout()).await;
        let mut heartbeats = lock(&context.heartbeats);
        if let Ok(Confirmed(renewals)) = sent {
            let confirmed = heard.into_iter().zip(renewals).filter(|(_, is_confirmed)| *is_confirmed);
            heartbeats.confirmed.extend(confirmed.map(|(heartbeat, _)| heartbeat));
            heartbeats.unanswered_since = None;
        } else {
            let later = std::mem::replace(&mut heartbeats.heard, heard);
            heartbeats.heard.extend(later);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_silent_leader_first_sends_away_the_agents_with_short_intervals() {
    let heartbeat =
        Heartbeat { version: Version::NEWEST, process: Uuid::nil(), index: 0, sent: Uptime(Duration::ZERO) };
    let mut buffer = HeartbeatBuffer { unanswered_since: Some(Instant::now()), ..HeartbeatBuffer::default() };
    for (seconds, expected) in [(1, [true, true]), (1, [false, true]), (4, [false, false])] {
        tokio::time::advance(Duration::from_secs(seconds)).await;
        let intervals = [200, 10_000].map(Duration::from_millis).map(HeartbeatInterval);
        assert_eq!(
            intervals.map(|interval| buffer.heard(VertexId::ROOT, heartbeat, interval).is_ok()),
            expected
        );
    }
}
