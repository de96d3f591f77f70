//! The network. It carries encoded calls and replies, and drops, delays, repeats and partitions them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_net::codec::Format;
use berth_net::{CertIdentity, Dialer, Incoming, Peer, RpcError, ServerId, Transport, lock};
use berth_sched::graph::VertexId;
use berth_sched::version::Version;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::sleep;

use super::server::Serving;
use crate::dice::{any_scale, millis, one_in};
use crate::executor::{ProcessRun, millis_after, now_millis};
use crate::faults::TriggerPoint;
use crate::trace;
use crate::world::World;

/// The longest that QUIC takes to give up on a silent peer.
pub(crate) const IDLE_TIMEOUT_MILLIS: u64 = 10_000;

/// One end of a message. All users and admins share one host, which is never cut off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Host {
    Server(ServerId),
    Node(VertexId),
    Client,
}

/// The faults that the network has at the moment.
#[derive(Default)]
pub(crate) struct Network {
    partitions: Vec<Partition>,
    /// With `Some(n)`, one message in `n` is lost.
    pub(crate) drop_one_in: Option<u64>,
    /// With `Some(n)`, one message in `n` is up to 1.5 seconds late.
    pub(crate) delay_one_in: Option<u64>,
    /// With `Some(n)`, one call in `n` arrives a second time, up to 1.5 seconds later.
    pub(crate) repeat_one_in: Option<u64>,
}

/// A partition in one direction.
struct Partition {
    from: BTreeSet<Host>,
    to: BTreeSet<Host>,
    until_millis: u64,
}

impl Network {
    /// Stops the messages from some hosts to others for `span`. Messages in the other direction still arrive.
    pub(crate) fn partition(&mut self, from: BTreeSet<Host>, to: BTreeSet<Host>, span: Duration) {
        self.partitions.push(Partition { from, to, until_millis: millis_after(span) });
    }

    pub(crate) fn end_partitions(&mut self) {
        self.partitions.clear();
    }

    /// Decides how long a message that is sent now takes to arrive. `None` means that it is lost.
    fn draw_delay(&mut self, from: Host, to: Host) -> Option<Duration> {
        let now = now_millis();
        self.partitions.retain(|partition| partition.until_millis > now);
        let is_in_the_way = |cut: &&Partition| cut.from.contains(&from) && cut.to.contains(&to);
        let blocked_until = self.partitions.iter().filter(is_in_the_way).map(|cut| cut.until_millis).max();
        if let Some(until) = blocked_until {
            trace::count("messages stopped by a partition");
            // QUIC may still be resending the message when the partition ends.
            if one_in(3) {
                return Some(Duration::from_millis(until - now) + any_scale(1..=200));
            }
            return None;
        }
        if self.drop_one_in.is_some_and(one_in) {
            trace::count("messages dropped");
            return None;
        }
        if self.delay_one_in.is_some_and(one_in) {
            trace::count("messages delayed");
            return Some(any_scale(4..=1500));
        }
        Some(millis(1..=2))
    }
}

/// One process's access to the network, in place of a QUIC endpoint.
#[derive(Clone)]
pub(super) struct Socket {
    pub(super) world: Arc<World>,
    host: Host,
    /// What the process's certificate would say.
    pub(super) identity: CertIdentity,
    pub(super) process: ProcessRun,
    /// The newest format version that the process's release knows.
    pub(super) newest_version: Version,
}

impl Socket {
    /// Makes the socket of a process that starts now. It keeps the release that its host has at this moment.
    pub(super) fn new(world: &Arc<World>, host: Host, identity: CertIdentity, process: ProcessRun) -> Self {
        let is_older = lock(&world.older_hosts).contains(&host);
        let newest_version = if is_older { Version::FIRST } else { Version::NEWEST };
        Self { world: world.clone(), host, identity, process, newest_version }
    }

    fn peer(&self, to: Host, address: &str) -> Peer {
        Peer::new(address, Connection { from: self.clone(), to, address: address.into() })
    }
}

impl Dialer for Socket {
    fn server(&self, address: &str) -> Peer {
        let id = address.strip_prefix("server:").and_then(|id| id.parse().ok());
        self.peer(Host::Server(id.expect("a server's address")), address)
    }

    fn agent(&self, address: &str) -> Peer {
        let name = address.split(':').next().unwrap_or_default();
        let node = self.world.setup.graph.node(name).expect("an agent's address");
        self.peer(Host::Node(node), address)
    }
}

/// Returns the encoded refusal that a release gives to a frame in a version after its `newest_version`, or
/// `None` if the release can read the frame.
fn refuse_unknown_version(frame: &[u8], newest_version: Version) -> Option<Vec<u8>> {
    let format = Format::new("message").at(newest_version);
    let unknown = format.open(frame).err()?;
    format.encode(&Err::<(), _>(RpcError::from(unknown))).ok()
}

/// An encoded reply, and how long it takes to get back to the caller.
type ReplyInFlight = (Duration, Vec<u8>);

/// The way from one process to one address.
#[derive(Clone)]
struct Connection {
    from: Socket,
    to: Host,
    address: String,
}

impl Transport for Connection {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        Box::pin(async move {
            // The tasks of a killed process may run until the end of the millisecond, but nobody may hear
            // them.
            if self.from.process.is_killed() {
                return std::future::pending().await;
            }
            // A process of an older release must call in its own version. This refusal makes its `Peer` do
            // so.
            if let Some(refusal) = refuse_unknown_version(frame, self.from.newest_version) {
                return Ok(refusal);
            }
            let Ok((delay, reply)) = self.send(frame).await else {
                let longest_wait = if one_in(10) { IDLE_TIMEOUT_MILLIS } else { 1000 };
                sleep(any_scale(8..=longest_wait)).await;
                return Err(RpcError::unavailable("the connection was lost"));
            };
            sleep(delay).await;
            trace::message(&reply, format_args!("{:?} hears from {:?}", self.from.host, self.to));
            Ok(reply)
        })
    }
}

impl Connection {
    /// Sends a call. The receiver fails if the call or its reply is lost, or if nobody listens at the
    /// address.
    fn send(&self, frame: &[u8]) -> oneshot::Receiver<ReplyInFlight> {
        let (reply_tx, reply_rx) = oneshot::channel();
        let world = &self.from.world;
        let mut network = lock(&world.network);
        if let Some(delay) = network.draw_delay(self.from.host, self.to) {
            world.environment.spawn(self.clone().deliver(frame.to_vec(), delay, reply_tx));
            if network.repeat_one_in.is_some_and(one_in) {
                trace::count("messages repeated");
                let later = delay + any_scale(1..=1500);
                let (unheard_tx, _) = oneshot::channel();
                world.environment.spawn(self.clone().deliver(frame.to_vec(), later, unheard_tx));
            }
        }
        reply_rx
    }

    /// Hands a call to its receiver after `delay`, and sends the reply back.
    async fn deliver(self, frame: Vec<u8>, delay: Duration, reply_tx: oneshot::Sender<ReplyInFlight>) {
        sleep(delay).await;
        let reply = match self.to {
            Host::Server(id) => self.call_server(id, &frame).await,
            Host::Node(id) => self.call_agent(id, &frame).await,
            Host::Client => None,
        };
        let Some(reply) = reply else { return };
        if let Some(delay) = lock(&self.from.world.network).draw_delay(self.to, self.from.host) {
            let _ = reply_tx.send((delay, reply));
        }
    }

    /// Returns the server's encoded reply, or `None` if the server is down or crashes before it answers.
    async fn call_server(&self, id: ServerId, frame: &[u8]) -> Option<Vec<u8>> {
        let world = &self.from.world;
        let Serving { process, replica, handlers } = lock(&world.servers).serving(id)?;
        let incoming = match self.receive(frame, &process, replica.newest_version()) {
            Ok(incoming) => incoming,
            Err(refusal) => return process.run(async { refusal }).await,
        };
        if incoming.method() == "raft.snapshot" {
            trace::count("snapshots sent");
            world.trigger(TriggerPoint::Snapshot, Some(id), None);
        }
        Some(process.run(handlers.answer(incoming)).await?.0)
    }

    /// Returns the agent's encoded reply, or `None` if no agent is at the address or it is killed before it
    /// answers.
    async fn call_agent(&self, id: VertexId, frame: &[u8]) -> Option<Vec<u8>> {
        let listener = self.from.world.node(id).listener(&self.address)?;
        let process = listener.socket.process.clone();
        match self.receive(frame, &process, listener.socket.newest_version) {
            Ok(incoming) => process.run(async move { listener.answer(incoming).await.0 }).await,
            Err(refusal) => process.run(async { refusal }).await,
        }
    }

    /// Records that a call has reached a process, and parses it. The error is the encoded refusal of a
    /// process whose release does not know the call's format version.
    fn receive(&self, frame: &[u8], receiver: &ProcessRun, newest: Version) -> Result<Incoming, Vec<u8>> {
        let identity = self.from.identity.clone();
        let incoming = Incoming::parse(identity, frame.to_vec()).expect("a frame as it was sent");
        trace::message(
            frame,
            format_args!("{:?} calls {:?}: {}", self.from.host, self.to, incoming.method()),
        );
        if receiver.is_frozen() {
            trace::count("calls that waited for a frozen process");
        }
        let Some(refusal) = refuse_unknown_version(frame, newest) else { return Ok(incoming) };
        trace::count("calls refused by an older release");
        Err(refusal)
    }
}
