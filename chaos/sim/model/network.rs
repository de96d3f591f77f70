//! Carries calls, and drops, delays, repeats and partitions them.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use berth_net::codec::Format;
use berth_net::{Dialer, Incoming, Peer, Role, RpcError, ServerId, Transport, lock};
use berth_sched::graph::VertexId;
use berth_sched::version::Version;
use futures_util::future::BoxFuture;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use super::process_run::ProcessRun;
use crate::dice::{any_scale, millis, one_in};
use crate::faults::TriggerPoint;
use crate::trace;
use crate::world::World;

/// The longest that QUIC takes to give up on a silent peer, in milliseconds.
pub(crate) const IDLE: u64 = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Host {
    Server(ServerId),
    Node(VertexId),
    Client,
}

#[derive(Default)]
pub(crate) struct Network {
    cuts: Vec<Cut>,
    /// One message in this many is lost, late or repeated.
    pub(crate) dropping: Option<u64>,
    pub(crate) delaying: Option<u64>,
    pub(crate) repeating: Option<u64>,
}

struct Cut {
    from: BTreeSet<Host>,
    to: BTreeSet<Host>,
    until: Instant,
}

impl Network {
    /// In one direction.
    pub(crate) fn cut(&mut self, from: BTreeSet<Host>, to: BTreeSet<Host>, span: Duration) {
        self.cuts.push(Cut { from, to, until: Instant::now() + span });
    }

    pub(crate) fn mend(&mut self) {
        self.cuts.clear();
    }

    /// How long a message sent now takes, if it arrives.
    fn fate(&mut self, from: Host, to: Host) -> Option<Duration> {
        let now = Instant::now();
        self.cuts.retain(|cut| cut.until > now);
        let cuts = self.cuts.iter().filter(|cut| cut.from.contains(&from) && cut.to.contains(&to));
        if let Some(mended) = cuts.map(|cut| cut.until).max() {
            trace::count("messages stopped by a partition");
            // QUIC may still be trying when the cut is mended.
            return one_in(3).then(|| mended - now + any_scale(1..=200));
        }
        if self.dropping.is_some_and(one_in) {
            trace::count("messages dropped");
            return None;
        }
        if self.delaying.is_some_and(one_in) {
            trace::count("messages delayed");
            return Some(any_scale(4..=1500));
        }
        Some(millis(1..=2))
    }
}

/// One process's way out.
#[derive(Clone)]
pub(super) struct Socket {
    pub(super) world: Arc<World>,
    pub(super) host: Host,
    pub(super) life: ProcessRun,
    /// The newest format version that the process's release knows.
    pub(super) newest: Version,
}

impl Socket {
    /// For a process that starts now, from the release that its host has.
    pub(super) fn new(world: &Arc<World>, host: Host, process_run: ProcessRun) -> Self {
        let is_older = lock(&world.older_hosts).contains(&host);
        Self {
            world: world.clone(),
            host,
            life: process_run,
            newest: if is_older { Version::FIRST } else { Version::NEWEST },
        }
    }
}

/// What a release that knows no version after `newest` says to a later one, if the frame has such.
fn refuse_unknown(frame: &[u8], newest: Version) -> Option<Vec<u8>> {
    let format = Format::new("message").at(newest);
    let unknown = format.open(frame).err()?;
    format.encode(&Err::<(), _>(RpcError::from(unknown))).ok()
}

impl Dialer for Socket {
    fn server(&self, address: &str) -> Peer {
        let id = address.strip_prefix("server:").and_then(|id| id.parse().ok());
        Peer::new(
            address,
            Wire {
                from: self.clone(),
                to: Host::Server(id.expect("a server's address")),
                address: address.into(),
            },
        )
    }

    fn agent(&self, address: &str) -> Peer {
        let name = address.split(':').next().unwrap_or_default();
        let node = self.world.setup.graph.node(name).expect("an agent's address");
        Peer::new(address, Wire { from: self.clone(), to: Host::Node(node), address: address.into() })
    }
}

#[derive(Clone)]
struct Wire {
    from: Socket,
    to: Host,
    address: String,
}

impl Transport for Wire {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        Box::pin(async move {
            // Raft's and ractor's own tasks outlast a crash for a moment.
            if self.from.life.is_over() {
                return std::future::pending().await;
            }
            // This makes a process of an older release call in its own version.
            if let Some(refusal) = refuse_unknown(frame, self.from.newest) {
                return Ok(refusal);
            }
            let Ok((delay, reply)) = self.send(frame).await else {
                sleep(any_scale(8..=if one_in(10) { IDLE } else { 1000 })).await;
                return Err(RpcError::unavailable("the connection was lost"));
            };
            sleep(delay).await;
            trace::message(&reply, format_args!("{:?} hears from {:?}", self.from.host, self.to));
            Ok(reply)
        })
    }
}

impl Wire {
    fn send(&self, frame: &[u8]) -> oneshot::Receiver<(Duration, Vec<u8>)> {
        let (back, reply) = oneshot::channel();
        let mut network = lock(&self.from.world.network);
        if let Some(delay) = network.fate(self.from.host, self.to) {
            tokio::spawn(self.clone().deliver(frame.to_vec(), delay, back));
            if network.repeating.is_some_and(one_in) {
                trace::count("messages repeated");
                let again = delay + any_scale(1..=1500);
                tokio::spawn(self.clone().deliver(frame.to_vec(), again, oneshot::channel().0));
            }
        }
        reply
    }

    async fn deliver(self, frame: Vec<u8>, delay: Duration, back: oneshot::Sender<(Duration, Vec<u8>)>) {
        sleep(delay).await;
        let reply = match self.to {
            Host::Server(id) => self.ask_server(id, &frame).await,
            Host::Node(id) => self.ask_agent(id, &frame).await,
            Host::Client => None,
        };
        let Some(reply) = reply else { return };
        if let Some(delay) = lock(&self.from.world.network).fate(self.to, self.from.host) {
            let _ = back.send((delay, reply));
        }
    }

    /// The call, or what a release that knows no version after `newest` says to it.
    fn receive(&self, frame: &[u8], newest: Version) -> Result<Incoming, Vec<u8>> {
        let incoming = Incoming::parse(self.caller(), frame.to_vec()).expect("a frame as it was sent");
        trace::message(
            frame,
            format_args!("{:?} calls {:?}: {}", self.from.host, self.to, incoming.method()),
        );
        let Some(refusal) = refuse_unknown(frame, newest) else { return Ok(incoming) };
        trace::count("calls refused by an older release");
        Err(refusal)
    }

    async fn ask_server(&self, id: ServerId, frame: &[u8]) -> Option<Vec<u8>> {
        let world = &self.from.world;
        let (process_run, front) = lock(&world.servers).listener(id)?;
        let incoming = match self.receive(frame, front.replica.newest_version()) {
            Ok(incoming) => incoming,
            Err(refusal) => return Some(refusal),
        };
        if incoming.method() == "raft.snapshot" {
            trace::count("snapshots sent");
            world.reach(TriggerPoint::Snapshot, Some(id), None);
        }
        Some(process_run.run(front.answer(incoming)).await?.0)
    }

    async fn ask_agent(&self, id: VertexId, frame: &[u8]) -> Option<Vec<u8>> {
        let listener = self.from.world.node(id).listener(&self.address)?;
        match self.receive(frame, listener.socket.newest) {
            Ok(incoming) => Some(listener.answer(incoming).await.0),
            Err(refusal) => Some(refusal),
        }
    }

    fn caller(&self) -> Role {
        match self.from.host {
            Host::Server(id) => Role::Server(id),
            Host::Node(id) => Role::Agent(self.from.world.setup.graph[id].name()),
            Host::Client => Role::Admin,
        }
    }
}
