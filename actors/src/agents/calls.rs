//! Answers the calls that agents make. An agent stays with one server, which passes its reports and
//! heartbeats on to the leader, so an election makes no agent reconnect.

use std::time::Duration;

use berth_net::api::agents::{Hello, SendReport, StandBy, Watch, Watched, Welcome};
use berth_net::api::cluster::Upgrade;
use berth_net::{Call, EncodedReply, HeartbeatInterval, Incoming, RpcError, lock};
use berth_sched::agent::Identity;
use berth_sched::graph::VertexId;
use berth_sched::ledger::Ledger;
use berth_sched::version::Version;
use tokio::time::Instant;

use super::admission::check_admitted;
use super::heartbeats::Heartbeat;
use super::{AgentMessage, Forward};
use crate::runtime::Topic;
use crate::runtime::envelope::Envelope;
use crate::{Actors, Context};

/// The shortest and the longest time that a server holds an agent's `Watch` call open when it has no new
/// orders.
pub(crate) const MIN_POLL_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_POLL_TIMEOUT: Duration = Duration::from_secs(30);

/// An agent sends at least this many heartbeats in each grace period, including a job's own.
const HEARTBEATS_PER_GRACE: u32 = 6;

/// Orders that only say that a node's last attempt is over wait this long, or a tenth of the heartbeat interval if
/// that is less. On a full machine the node's next job comes meanwhile, and one reply then serves for both.
const IDLE_ORDERS_DELAY: Duration = Duration::from_secs(1);

impl Actors {
    /// Answers a call from an agent, or from another server's actors or Raft, or one that operates the group.
    pub async fn answer(&self, incoming: Incoming) -> EncodedReply {
        match incoming.method() {
            _ if Self::is_from_agent(&incoming) => self.answer_agent(incoming).await,
            Envelope::METHOD => self.answer_for_actor(incoming).await,
            Forward::METHOD => incoming.answer(|call| self.0.forwarded(call)).await,
            Upgrade::METHOD => incoming.answer(|_: Upgrade| self.0.upgrade()).await,
            _ => self.0.replica.answer(incoming).await,
        }
    }

    /// Whether a call is for one of this server's actors, such as a batch for its rack shards.
    pub fn is_for_actor(incoming: &Incoming) -> bool {
        incoming.method() == Envelope::METHOD
    }

    /// Answers a call for which [`Self::is_for_actor`] is true. It only waits, so any thread may run it.
    pub async fn answer_for_actor(&self, incoming: Incoming) -> EncodedReply {
        incoming.answer(|envelope| self.0.deliver(envelope)).await
    }

    /// Whether a call is a hello, a poll or a report of an agent.
    pub fn is_from_agent(incoming: &Incoming) -> bool {
        [Hello::METHOD, Watch::METHOD, SendReport::METHOD, StandBy::METHOD].contains(&incoming.method())
    }

    /// Answers a call for which [`Self::is_from_agent`] is true.
    pub async fn answer_agent(&self, incoming: Incoming) -> EncodedReply {
        let version = incoming.version();
        // An agent of an older release could not carry out its orders. Older clients, and agents that only
        // relay users' calls, are still served.
        if [Hello::METHOD, Watch::METHOD, SendReport::METHOD].contains(&incoming.method())
            && let Err(error) = self.0.replica.check_release("agent", version)
        {
            return incoming.refuse(error);
        }
        match incoming.method() {
            Watch::METHOD => incoming.answer(|call| self.watch(call, version)).await,
            SendReport::METHOD => incoming.answer(|call| self.send_report(call)).await,
            StandBy::METHOD => incoming.answer(|call| self.0.stand_by(call)).await,
            Hello::METHOD => incoming.answer(|call| self.hello(call)).await,
            _ => incoming.unknown(),
        }
    }

    async fn hello(&self, Hello { node, identity }: Hello) -> Result<Welcome, RpcError> {
        let min_index = self.0.forward(AgentMessage { node, report: None, identity }).await?;
        let poll_timeout = self.0.poll_timeout(self.0.replica.read(|ledger| ledger.nodes().len()));
        Ok(Welcome { min_index, poll_timeout, version: self.0.replica.version() })
    }

    async fn send_report(&self, SendReport { node, report }: SendReport) -> Result<(), RpcError> {
        self.0
            .forward(AgentMessage { node, report: Some(report), identity: Identity::default() })
            .await
            .map(drop)
    }

    /// Counts the call as a heartbeat, and waits until the node has new orders or the poll times out.
    async fn watch(&self, watch: Watch, version: Version) -> Result<Watched, RpcError> {
        let poll_timeout = watch.poll_timeout.min(MAX_POLL_TIMEOUT);
        let poll_end = Instant::now() + poll_timeout;
        if self.0.replica.last_applied() < watch.min_index {
            // Boxed, it takes no memory during the long wait below.
            Box::pin(self.0.replica.wait_until_applied(watch.min_index, MIN_POLL_TIMEOUT)).await?;
        }
        let (id, interval) = self.0.replica.read(|ledger| {
            let id = ledger.node_id(&watch.node)?;
            check_admitted(ledger, id, watch.process)?;
            Ok::<_, RpcError>((id, self.0.heartbeat_interval(ledger, id)))
        })?;
        self.0.deliveries.end(id);
        let index = if watch.current { watch.min_index } else { 0 };
        let heartbeat = Heartbeat { version, process: watch.process, index, sent: watch.sent };
        // A server that cannot reach the leader sends the agent away to another server, unless it has new
        // orders to give it first.
        let changed = |ledger: &Ledger| {
            !watch.current || ledger.nodes().get(&id).is_some_and(|node| node.version() > watch.min_index)
        };
        let noted = lock(&self.0.heartbeats).heard(id, heartbeat, interval);
        if noted.is_err() && !self.0.replica.read(changed) {
            noted?;
        }
        let changed =
            self.0.waiters.wait(Topic::Node(id), poll_timeout, || self.0.replica.read(changed)).await;
        let sends_orders = changed && self.await_turn(&watch, id, poll_end, interval).await;
        let (orders, next_interval) = self.0.replica.read(|ledger| {
            let mut orders = None;
            if sends_orders {
                check_admitted(ledger, id, watch.process)?;
                orders = ledger.orders(id, &watch.known);
            }
            // New orders may have a job with a short grace.
            Ok::<_, RpcError>((
                orders,
                if changed { self.0.heartbeat_interval(ledger, id) } else { interval },
            ))
        })?;
        let confirmed = lock(&self.0.heartbeats).confirmed(id, watch.process);
        Ok(Watched {
            orders,
            poll_timeout: next_interval.0,
            membership_version: self.0.replica.membership_index(),
            confirmed,
        })
    }

    /// Waits until a node's new orders may be sent. Returns false if they must wait for the agent's next poll.
    ///
    /// The orders are built only after this, since thousands of large ones would take much memory.
    async fn await_turn(
        &self,
        watch: &Watch,
        id: VertexId,
        poll_end: Instant,
        interval: HeartbeatInterval,
    ) -> bool {
        let has_work = || !self.0.replica.read(|ledger| ledger.is_left_idle(id));
        if watch.current && !watch.known.is_empty() {
            let delay = IDLE_ORDERS_DELAY.min(watch.poll_timeout / 10);
            self.0.waiters.wait(Topic::Node(id), delay, has_work).await;
        }
        let (bytes, nodes) =
            self.0.replica.read(|ledger| (ledger.orders_bytes(id, &watch.known), ledger.nodes().len()));
        let has_turn = self.0.deliveries.begin(id, bytes, poll_end + interval.turn_slack()).await;
        // With shorter polls than the others, a node would never come first.
        has_turn || interval.0 < self.0.poll_timeout(nodes)
    }
}

impl Context {
    /// The interval between an agent's heartbeats. It is 1 ms for each node, so that the cluster sends about
    /// a thousand a second in all, and short enough for six in every grace period.
    pub(crate) fn poll_timeout(&self, nodes: usize) -> Duration {
        Duration::from_millis(nodes as u64)
            .clamp(MIN_POLL_TIMEOUT, MAX_POLL_TIMEOUT)
            .min(self.config.nodes.grace / HEARTBEATS_PER_GRACE)
    }

    /// The interval between one node's heartbeats. It is shorter than the others' while its jobs have a short grace.
    fn heartbeat_interval(&self, ledger: &Ledger, id: VertexId) -> HeartbeatInterval {
        let lease = ledger.nodes().get(&id).and_then(|node| ledger.shortest_lease(node));
        let own_grace = lease.into_iter().chain(ledger.short_grace(id)).min();
        let own_interval = own_grace.map_or(MAX_POLL_TIMEOUT, |grace| grace / HEARTBEATS_PER_GRACE);
        HeartbeatInterval(self.poll_timeout(ledger.nodes().len()).min(own_interval))
    }
}
