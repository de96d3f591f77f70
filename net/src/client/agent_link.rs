//! The agent's line to the cluster: one server at a time, and the next when that one fails it.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::agent::{Identity, Input, Report};
use berth_sched::job::Attempt;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use crate::api::agents::{Hello, SendReport, WakeAgent, Watch, Welcome};
use crate::config::{Config, ServerAddress};
use crate::transport::codec;
use crate::{Call, Dialer, KnownServers, Leases, Peer, RpcError, lock};

/// How much later than promised a server may answer before it is taken for dead.
const SLACK: Duration = Duration::from_millis(250);
/// How long its server has to bring orders that the leader says there are.
const NUDGED_SLACK: Duration = Duration::from_millis(20);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const FIRST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How long an agent that may not be its node's yet waits before it asks again.
const ADMISSION_PAUSE: Duration = Duration::from_secs(1);

pub struct AgentLink {
    node: String,
    servers: Mutex<Vec<Peer>>,
    current: watch::Sender<usize>,
    /// The time between heartbeats. It grows with the cluster, and so do patience and pauses: thousands of agents
    /// that gave up and retried quickly would keep the servers too busy to answer any.
    pace: Mutex<Duration>,
    grace: Duration,
    /// With the leader's address.
    nudged: watch::Sender<(u64, String)>,
    group: watch::Sender<u64>,
    inputs: mpsc::UnboundedSender<Input>,
}

impl AgentLink {
    /// Orders and acknowledgements go to `inputs`.
    pub fn new(
        dialer: &dyn Dialer,
        config: &Config,
        node: &str,
        inputs: mpsc::UnboundedSender<Input>,
    ) -> Self {
        let servers: Vec<Peer> =
            KnownServers::of(config).get().iter().map(|server| dialer.server(&server.address)).collect();
        let servers = Mutex::new(servers);
        let current = watch::Sender::new(0);
        let (pace, nudged, group) = Default::default();
        Self {
            node: node.to_owned(),
            servers,
            current,
            pace,
            grace: config.nodes.grace,
            nudged,
            group,
            inputs,
        }
        .placed_by(node)
    }

    /// Agents spread themselves over the servers by a name.
    pub fn placed_by(self, name: &str) -> Self {
        self.current.send_replace(u128::from_le_bytes(codec::digest(name.as_bytes())) as u32 as usize);
        self
    }

    fn send_report(&self, input: Input) {
        // It fails only while the agent exits.
        let _ = self.inputs.send(input);
    }

    /// Changes once a heartbeat's answer shows that the servers have.
    pub fn group(&self) -> watch::Receiver<u64> {
        self.group.subscribe()
    }

    /// Follows a change of the group.
    pub fn redial(&self, dialer: &dyn Dialer, members: &[ServerAddress]) {
        let mut servers = lock(&self.servers);
        let peer = |ServerAddress { address, .. }: &ServerAddress| {
            let known = servers.iter().find(|peer| peer.address() == address).cloned();
            known.unwrap_or_else(|| dialer.server(address))
        };
        if !members.is_empty() {
            *servers = members.iter().map(peer).collect();
        }
    }

    fn server(&self) -> Peer {
        let servers = lock(&self.servers);
        servers[*self.current.borrow() % servers.len()].clone()
    }

    fn count(&self) -> u32 {
        lock(&self.servers).len() as u32
    }

    fn move_on(&self) {
        self.current.send_modify(|current| *current = current.wrapping_add(1));
    }

    /// Waits for a leader to admit this agent and name a fresh log index. Fails only if the cluster refuses it.
    pub async fn hello(&self, identity: Identity) -> Result<Welcome, RpcError> {
        let call = Hello { node: self.node.clone(), identity };
        let mut has_warned = false;
        loop {
            match self.call(&call).await {
                Err(RpcError::NotAdmitted(why)) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{why}");
                    }
                    sleep(ADMISSION_PAUSE).await;
                }
                reply => return reply.inspect(|welcome| *lock(&self.pace) = welcome.poll_timeout),
            }
        }
    }

    /// Whether this is the address of one of the cluster's servers.
    pub fn has_server(&self, address: &str) -> bool {
        lock(&self.servers).iter().any(|server| server.address() == address)
    }

    pub fn nudge(&self, WakeAgent { index, leader, .. }: WakeAgent) {
        self.nudged.send_replace((index, leader));
    }

    /// Large messages on a busy network need longer, so patience grows with each round of failures. But one
    /// lost call must not use up the node's grace.
    fn slack(&self, failures: u32) -> Duration {
        let least = SLACK.max(*lock(&self.pace) / 4);
        (least * (1 + failures / self.count()).min(20)).min(self.grace / 4).max(least)
    }

    /// How long a call that a server must pass on to the leader may take, within the same bound.
    fn patience(&self, failures: u32) -> Duration {
        let slack = self.slack(failures);
        (4 * slack).min(CALL_TIMEOUT).min(slack.max(self.grace / 4))
    }

    async fn back_off(&self, pause: Duration) -> Duration {
        sleep(pause).await;
        let pace = *lock(&self.pace);
        (2 * pause).max(pace / 32).min(LONGEST_PAUSE.max(pace / 4))
    }

    /// Tries each server in turn until one answers.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut pause = FIRST_PAUSE;
        let mut strangers = 0;
        let mut failures = 0u32;
        loop {
            match self.server().call(call, self.patience(failures)).await {
                Err(RpcError::NotLeader | RpcError::Unavailable(_) | RpcError::Busy(_)) => strangers = 0,
                // The host of a former server may have gone to another cluster.
                Err(RpcError::Untrusted(_)) if strangers < self.count() => strangers += 1,
                reply => return reply,
            }
            failures = failures.saturating_add(1);
            self.move_on();
            pause = self.back_off(pause).await;
        }
    }

    /// Fetches orders until another agent has taken this one's place. Each call is also a heartbeat.
    ///
    /// The agent must set `attempts` after each input.
    pub async fn watch(
        self: Arc<Self>,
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
        let mut nudged = self.nudged.subscribe();
        loop {
            call.known.clone_from(&attempts.borrow());
            call.sent = leases.now();
            let server = self.server();
            let is_deaf = async {
                while nudged.changed().await.is_ok() && nudged.borrow().0 <= call.min_index {}
                sleep(NUDGED_SLACK).await;
            };
            let reply = tokio::select! {
                biased;
                reply = server.call(&call, call.poll_timeout + self.slack(failures)) => reply,
                () = is_deaf => {
                    // The next server in turn might be the dead one.
                    let leader = lock(&self.servers).iter().position(|own| own.address() == nudged.borrow().1);
                    leader.map_or_else(|| self.move_on(), |leader| _ = self.current.send_replace(leader));
                    // The orders are there already, so silence need not be borne for a whole heartbeat.
                    call.poll_timeout = Duration::ZERO;
                    continue;
                }
            };
            match reply {
                Ok(watched) => {
                    if failures > self.count() {
                        tracing::info!(server = self.server().address(), "in touch with the cluster again");
                    }
                    (failures, pause, call.poll_timeout) = (0, FIRST_PAUSE, watched.poll_timeout);
                    *lock(&self.pace) = watched.poll_timeout;
                    self.group.send_if_modified(|own| {
                        std::mem::replace(own, watched.membership_version) != watched.membership_version
                    });
                    if let Some(sent) = watched.confirmed {
                        leases.confirm(sent);
                    }
                    if let Some(orders) = watched.orders {
                        leases.follow(&orders.witnesses);
                        (call.min_index, call.current) = (call.min_index.max(orders.index), !orders.partial);
                        attempts.mark_unchanged();
                        self.send_report(Input::Orders(orders));
                        let _ = attempts.changed().await;
                    }
                }
                // The cluster has been upgraded or restored, or has admitted another agent.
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
                    if failures == self.count() {
                        tracing::warn!(%error, "no server can reach a leader; jobs run on, and their results are kept");
                    }
                    (failures, call.poll_timeout) = (failures.saturating_add(1), Duration::ZERO);
                    self.move_on();
                    pause = self.back_off(pause).await;
                }
            }
        }
    }

    /// Sends the latest report until it is acknowledged, for ever.
    pub async fn report(self: Arc<Self>, mut reports: watch::Receiver<Option<Report>>) {
        let mut moved = self.current.subscribe();
        let mut pause = FIRST_PAUSE;
        loop {
            let Some(report) = reports.wait_for(Option::is_some).await.ok().and_then(|report| report.clone())
            else {
                return;
            };
            let call = SendReport { node: self.node.clone(), report };
            moved.mark_unchanged();
            let server = self.server();
            let sent = tokio::select! {
                reply = server.call(&call, CALL_TIMEOUT) => reply.is_ok(),
                _ = moved.changed() => false,
            };
            if !sent {
                pause = self.back_off(pause).await;
                continue;
            }
            pause = FIRST_PAUSE;
            reports.mark_unchanged();
            self.send_report(Input::Acknowledged(call.report));
            // The report is out of date until the acknowledgement has been taken in.
            let _ = reports.changed().await;
        }
    }
}

#[tokio::test]
async fn after_a_long_outage_one_lost_call_does_not_use_up_the_grace() {
    let config = "credentials = ''\nservers = [{ id = 1, address = 'a:1' }]\nnodes.grace = '3s'";
    let config = Config::parse(config, "".as_ref()).unwrap();
    let nowhere = super::relay::Relayed::new("".into());
    let link = AgentLink::new(&nowhere, &config, "node0", mpsc::unbounded_channel().0);
    assert_eq!([0, 1, 1000].map(|failures| link.slack(failures).as_millis()), [250, 500, 750]);
    assert_eq!([0, 1000].map(|failures| link.patience(failures).as_millis()), [750, 750]);
}
