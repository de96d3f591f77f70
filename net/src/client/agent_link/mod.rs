//! An agent's connection to the cluster. The agent talks to one server at a time, which need not be the
//! leader, and moves to the next server when a call fails.

mod standby;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::agent::{Identity, Input, Report};
use berth_sched::job::Attempt;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::{KnownServers, Leases};
use crate::api::agents::{Hello, SendReport, WakeAgent, Watch, Watched, Welcome};
use crate::config::{Config, ServerAddress};
use crate::transport::codec;
use crate::{Call, Dialer, HeartbeatInterval, Peer, RpcError, lock};

/// How long the current server has to deliver orders once the leader has said that there are some.
const WAKE_SLACK: Duration = Duration::from_millis(20);
/// The longest timeout of any call but a heartbeat or a report.
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
/// The pause before the first retry. Each later pause is twice as long.
const FIRST_PAUSE: Duration = Duration::from_millis(5);

/// How long an agent that the leader has not admitted waits before it asks again.
const ADMISSION_PAUSE: Duration = Duration::from_secs(1);

/// Sends one agent's heartbeats and reports to the cluster, and receives its orders.
pub struct AgentLink {
    node: String,
    /// A hash of the node's name, by which agents spread evenly over the servers and over time.
    hash: u32,
    servers: Mutex<Vec<Peer>>,
    /// The position in `servers` of the server in use, modulo their number.
    current: watch::Sender<usize>,
    /// The time between heartbeats, as the servers have set it.
    heartbeat_interval: Mutex<HeartbeatInterval>,
    /// The config's `nodes.grace`: how long the node may be silent before it counts as lost.
    grace: Duration,
    /// Whether a poll is open at a standby.
    has_standby: AtomicBool,
    last_wake: watch::Sender<Wake>,
    /// The latest [`Watched::membership_version`].
    membership_version: watch::Sender<u64>,
    inputs: mpsc::UnboundedSender<Input>,
}

/// A notice that the current server may have died: a [`WakeAgent`] call, or the reply of the standby.
#[derive(Default)]
struct Wake {
    /// The log index as of which the agent has new orders.
    index: u64,
    /// The address of the server that gave the notice.
    address: String,
}

impl AgentLink {
    /// Makes the link of a node's agent. Orders, and acknowledgements of reports, are sent to `inputs`.
    pub fn new(
        dialer: &dyn Dialer,
        config: &Config,
        node: &str,
        inputs: mpsc::UnboundedSender<Input>,
    ) -> Self {
        let known = KnownServers::of(config).get();
        let servers = known.iter().map(|server| dialer.polled_server(&server.address)).collect();
        let hash = u128::from_le_bytes(codec::digest(node.as_bytes())) as u32;
        Self {
            node: node.to_owned(),
            hash,
            servers: Mutex::new(servers),
            current: watch::Sender::new(hash as usize),
            heartbeat_interval: Mutex::default(),
            grace: config.nodes.grace,
            has_standby: AtomicBool::new(false),
            last_wake: watch::Sender::default(),
            membership_version: watch::Sender::new(0),
            inputs,
        }
    }

    fn send_input(&self, input: Input) {
        // Sending fails only while the agent is exiting.
        let _ = self.inputs.send(input);
    }

    /// A receiver whose value changes when the reply to a heartbeat shows that a server has joined or left.
    pub fn subscribe_membership(&self) -> watch::Receiver<u64> {
        self.membership_version.subscribe()
    }

    /// Replaces the list of servers, keeping the connections to those that remain. An empty list is ignored.
    pub fn redial(&self, dialer: &dyn Dialer, addresses: &[ServerAddress]) {
        let mut servers = lock(&self.servers);
        let peer = |ServerAddress { address, .. }: &ServerAddress| {
            let known = servers.iter().find(|peer| peer.address() == address).cloned();
            known.unwrap_or_else(|| dialer.polled_server(address))
        };
        if !addresses.is_empty() {
            *servers = addresses.iter().map(peer).collect();
            self.set_silence_timeouts(&servers);
        }
    }

    fn heartbeat_interval(&self) -> HeartbeatInterval {
        *lock(&self.heartbeat_interval)
    }

    fn set_heartbeat_interval(&self, interval: Duration) {
        if self.heartbeat_interval().0 != interval {
            *lock(&self.heartbeat_interval) = HeartbeatInterval(interval);
            self.set_silence_timeouts(&lock(&self.servers));
        }
    }

    fn set_silence_timeouts(&self, servers: &[Peer]) {
        for server in servers {
            server.transport.set_silence_timeout(self.heartbeat_interval().silence_timeout());
        }
    }

    fn current_server(&self) -> Peer {
        let servers = lock(&self.servers);
        servers[*self.current.borrow() % servers.len()].clone()
    }

    fn server_count(&self) -> u32 {
        lock(&self.servers).len() as u32
    }

    fn move_to_next_server(&self) {
        self.current.send_modify(|current| *current = current.wrapping_add(1));
    }

    /// Moves to the server that last woke this agent, which is known to be alive, or to the next server if
    /// that one is not in the list.
    fn move_to_waker(&self) {
        let is_waker = |server: &Peer| server.address() == self.last_wake.borrow().address;
        let position = lock(&self.servers).iter().position(is_waker);
        match position {
            Some(position) => _ = self.current.send_replace(position),
            None => self.move_to_next_server(),
        }
    }

    /// Sends [`Hello`] until a leader admits this agent. Fails only if the cluster refuses the agent for
    /// good.
    pub async fn hello(&self, identity: Identity) -> Result<Welcome, RpcError> {
        let call = Hello { node: self.node.clone(), identity };
        let mut has_warned = false;
        loop {
            match self.call(&call).await {
                Ok(welcome) => {
                    self.set_heartbeat_interval(welcome.poll_timeout);
                    return Ok(welcome);
                }
                Err(RpcError::NotAdmitted(why)) => {
                    if !has_warned {
                        tracing::warn!("{why}");
                        has_warned = true;
                    }
                    sleep(ADMISSION_PAUSE).await;
                }
                Err(refusal) => return Err(refusal),
            }
        }
    }

    /// Whether this is the address of one of the cluster's servers.
    pub fn has_server(&self, address: &str) -> bool {
        lock(&self.servers).iter().any(|server| server.address() == address)
    }

    /// Takes the leader's notice of new orders. Unless the current server delivers them promptly,
    /// [`Self::watch`] moves to the leader.
    pub fn wake(&self, WakeAgent { index, leader, .. }: WakeAgent) {
        self.last_wake.send_replace(Wake { index, address: leader });
    }

    /// How late a server's reply may be, after `failures` failed calls in a row.
    ///
    /// Large messages on a busy network need longer, so the slack doubles each time that every server has
    /// failed. It stops growing at a quarter of the grace, so that one lost call cannot make the node count
    /// as lost.
    fn slack(&self, failures: u32) -> Duration {
        let least = self.heartbeat_interval().reply_slack();
        let factor = 2_u32.saturating_pow(failures / self.server_count()).min(20);
        (least * factor).min(self.grace / 4).max(least)
    }

    /// How late the reply to a heartbeat may be. An agent with a standby is told if its server dies, so it waits a whole
    /// heartbeat interval at first. Leaving a server that is only busy would add to its load and to the others'.
    fn heartbeat_slack(&self, failures: u32) -> Duration {
        if failures == 0 && self.has_standby.load(Ordering::Relaxed) {
            return self.heartbeat_interval().0;
        }
        self.slack(failures)
    }

    /// The timeout of a call that the server may have to forward to the leader. It is four times the slack,
    /// but is also bounded by a quarter of the grace.
    fn call_timeout(&self, failures: u32) -> Duration {
        let slack = self.slack(failures);
        (4 * slack).min(CALL_TIMEOUT).min(slack.max(self.grace / 4))
    }

    /// Sleeps for `pause`, and returns the longer pause to use after the next failure.
    async fn back_off(&self, pause: Duration) -> Duration {
        sleep(pause).await;
        self.heartbeat_interval().next_pause(pause)
    }

    /// Tries each server in turn, again and again, until one replies or refuses the call.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut pause = FIRST_PAUSE;
        let mut untrusted_in_a_row = 0;
        let mut failures = 0u32;
        loop {
            match self.current_server().call(call, self.call_timeout(failures)).await {
                Err(RpcError::NotLeader | RpcError::Unavailable(_) | RpcError::Busy(_)) => {
                    untrusted_in_a_row = 0
                }
                // The host of a former server may have joined another cluster, so this is final only if every
                // server says it.
                Err(RpcError::Untrusted(_)) if untrusted_in_a_row < self.server_count() => {
                    untrusted_in_a_row += 1
                }
                reply => return reply,
            }
            failures = failures.saturating_add(1);
            self.move_to_next_server();
            pause = self.back_off(pause).await;
        }
    }

    /// Polls for orders, with each call serving as a heartbeat too. Returns only when the cluster refuses
    /// this agent for good, as when another agent has taken its place.
    ///
    /// The agent must set `attempts` after it has handled each input. The next poll waits for that, so that
    /// it lists the attempts that the last orders started.
    pub async fn watch(
        self: Arc<Self>,
        identity: Identity,
        leases: Arc<Leases>,
        min_index: u64,
        attempts: watch::Receiver<Vec<Attempt>>,
    ) -> RpcError {
        tokio::select! {
            biased;
            refusal = self.poll_orders(identity, leases, min_index, attempts) => refusal,
            never = self.keep_standby() => match never {},
        }
    }

    async fn poll_orders(
        &self,
        identity: Identity,
        leases: Arc<Leases>,
        min_index: u64,
        mut attempts: watch::Receiver<Vec<Attempt>>,
    ) -> RpcError {
        let mut call = Watch {
            node: self.node.clone(),
            min_index,
            current: false,
            known: Vec::new(),
            poll_timeout: Duration::ZERO,
            process: identity.process,
            sent: leases.now(),
        };
        let mut failures = 0;
        let mut pause = FIRST_PAUSE;
        let mut wakes = self.last_wake.subscribe();
        loop {
            call.known.clone_from(&attempts.borrow());
            call.sent = leases.now();
            let server = self.current_server();
            let orders_are_overdue = async {
                while wakes.changed().await.is_ok() && wakes.borrow().index <= call.min_index {}
                sleep(WAKE_SLACK).await;
            };
            let reply = tokio::select! {
                biased;
                reply = server.call(&call, call.poll_timeout + self.heartbeat_slack(failures)) => reply,
                () = orders_are_overdue => {
                    self.move_to_waker();
                    // Any orders exist already, so the next call need not wait for them, and can time out
                    // sooner.
                    call.poll_timeout = Duration::ZERO;
                    continue;
                }
            };
            match reply {
                Ok(Watched { orders, poll_timeout, membership_version, confirmed }) => {
                    if failures > self.server_count() {
                        let server = self.current_server();
                        tracing::info!(server = server.address(), "in touch with the cluster again");
                    }
                    failures = 0;
                    pause = FIRST_PAUSE;
                    call.poll_timeout = poll_timeout;
                    self.set_heartbeat_interval(poll_timeout);
                    self.membership_version.send_if_modified(|known| {
                        let has_changed = *known != membership_version;
                        *known = membership_version;
                        has_changed
                    });
                    if let Some(sent) = confirmed {
                        leases.confirm(sent);
                    }
                    if let Some(orders) = orders {
                        leases.set_witnesses(&orders.witnesses);
                        call.min_index = call.min_index.max(orders.index);
                        call.current = !orders.partial;
                        attempts.mark_unchanged();
                        self.send_input(Input::Orders(orders));
                        let _ = attempts.changed().await;
                    }
                }
                // The cluster has been upgraded or restored, or has admitted another agent, so ask to be
                // admitted again.
                Err(RpcError::NotAdmitted(_)) => {
                    match self.hello(Identity { is_new: false, ..identity }).await {
                        Ok(welcome) => {
                            call.min_index = call.min_index.max(welcome.min_index);
                            call.current = false;
                        }
                        Err(refusal) => return refusal,
                    }
                }
                Err(error) => {
                    tracing::debug!(node = self.node, %error, failures, "leaving a server");
                    if failures == self.server_count() {
                        tracing::warn!(%error, "no server can reach a leader; jobs run on, and their results are kept");
                    }
                    failures = failures.saturating_add(1);
                    call.poll_timeout = Duration::ZERO;
                    self.move_to_next_server();
                    pause = self.back_off(pause).await;
                }
            }
        }
    }

    /// Sends the latest report in `reports` until it is acknowledged, and then waits for the next. Returns
    /// only when the sender of `reports` is dropped.
    pub async fn report(self: Arc<Self>, mut reports: watch::Receiver<Option<Report>>) {
        let mut moved = self.current.subscribe();
        let mut pause = FIRST_PAUSE;
        loop {
            let latest = reports.wait_for(Option::is_some).await.ok().and_then(|report| report.clone());
            let Some(report) = latest else { return };
            let call = SendReport { node: self.node.clone(), report };
            moved.mark_unchanged();
            let server = self.current_server();
            let timeout = self.heartbeat_interval().report_timeout();
            let is_acknowledged = tokio::select! {
                reply = server.call(&call, timeout) => reply.is_ok(),
                // Another call has given up on this server, so do not wait for it here either.
                _ = moved.changed() => false,
            };
            if !is_acknowledged {
                pause = self.back_off(pause).await;
                continue;
            }
            pause = FIRST_PAUSE;
            reports.mark_unchanged();
            self.send_input(Input::Acknowledged(call.report));
            // `reports` still has the old report until the agent has handled the acknowledgement.
            let _ = reports.changed().await;
        }
    }
}

#[cfg(test)]
fn link_with_grace(grace: &str) -> AgentLink {
    let config =
        format!("credentials = ''\nservers = [{{ id = 1, address = 'a:1' }}]\nnodes.grace = '{grace}'");
    let config = Config::parse(&config, "".as_ref()).unwrap();
    let nowhere = crate::client::relay::Relayed::new("".into());
    AgentLink::new(&nowhere, &config, "node0", mpsc::unbounded_channel().0)
}

#[tokio::test]
async fn after_a_long_outage_one_lost_call_does_not_use_up_the_grace() {
    let link = link_with_grace("3s");
    assert_eq!([0, 1, 1000].map(|failures| link.slack(failures).as_millis()), [250, 500, 750]);
    assert_eq!([0, 1000].map(|failures| link.call_timeout(failures).as_millis()), [750, 750]);
}

#[tokio::test]
async fn only_an_agent_with_a_standby_waits_a_whole_interval_for_a_late_reply() {
    let link = link_with_grace("60s");
    link.set_heartbeat_interval(Duration::from_secs(10));
    let slacks = || [0, 1].map(|failures| link.heartbeat_slack(failures).as_millis());
    assert_eq!(slacks(), [2500, 5000]);
    link.has_standby.store(true, Ordering::Relaxed);
    assert_eq!(slacks(), [10_000, 5000]);
}
