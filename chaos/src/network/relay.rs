//! A UDP relay that listens at the servers' public addresses, and forwards every datagram that it has not
//! been told to drop.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use berth_net::lock;
use fastrand::Rng;
use tokio::net::UdpSocket;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::NetworkFault;

const MAX_DATAGRAM: usize = 1 << 16;
/// How long a caller's socket stays open without a reply. It is longer than a silent QUIC connection
/// survives.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);

/// Dropping it stops all forwarding.
pub(super) struct Relay {
    filter: PacketFilter,
    tasks: JoinSet<()>,
}

/// Decides which datagrams to drop. Its clones use the same state.
#[derive(Clone)]
struct PacketFilter(Arc<Mutex<FilterState>>);

struct FilterState {
    network_fault: NetworkFault<SocketAddr>,
    rng: Rng,
    dropped: u64,
}

impl Relay {
    pub(super) fn new(seed: u64) -> Self {
        let state =
            FilterState { network_fault: NetworkFault::default(), rng: Rng::with_seed(seed), dropped: 0 };
        Self { filter: PacketFilter(Arc::new(Mutex::new(state))), tasks: JoinSet::new() }
    }

    /// Starts to forward between the `public` address and the address that a server really listens on.
    pub(super) async fn forward(&mut self, public: SocketAddr, server: SocketAddr) -> io::Result<()> {
        let public_socket = Arc::new(UdpSocket::bind(public).await?);
        self.tasks.spawn(Route { public_socket, server, filter: self.filter.clone() }.forward_calls());
        Ok(())
    }

    pub(super) fn set(&self, network_fault: NetworkFault<SocketAddr>) {
        self.filter.state().network_fault = network_fault;
    }

    pub(super) fn dropped(&self) -> u64 {
        self.filter.state().dropped
    }
}

impl PacketFilter {
    fn state(&self) -> MutexGuard<'_, FilterState> {
        lock(&self.0)
    }

    /// Whether to forward a datagram. If not, it is counted as dropped.
    fn passes(&self, from: SocketAddr, to: SocketAddr) -> bool {
        let FilterState { network_fault, rng, dropped } = &mut *self.state();
        let covers = |end: SocketAddr, seen: SocketAddr| {
            end.ip() == seen.ip() && [0, seen.port()].contains(&end.port())
        };
        let is_cut =
            network_fault.cuts.iter().any(|&(source, target)| covers(source, from) && covers(target, to));
        let drops = is_cut || rng.u8(..100) < network_fault.loss;
        *dropped += u64::from(drops);
        !drops
    }
}

/// The forwarding for one server. Errors in sending are ignored, and count as ordinary packet loss.
#[derive(Clone)]
struct Route {
    /// The socket at the server's public address.
    public_socket: Arc<UdpSocket>,
    server: SocketAddr,
    filter: PacketFilter,
}

impl Route {
    /// Forwards callers' datagrams to the server. Each caller gets its own socket towards the server, so that
    /// the server's replies can be returned to the right caller.
    async fn forward_calls(self) {
        let mut caller_sockets = HashMap::<SocketAddr, Weak<UdpSocket>>::new();
        let mut replies = JoinSet::new();
        let mut buffer = vec![0; MAX_DATAGRAM];
        while let Ok((length, caller)) = self.public_socket.recv_from(&mut buffer).await {
            if !self.filter.passes(caller, self.server) {
                continue;
            }
            let caller_socket = match caller_sockets.get(&caller).and_then(Weak::upgrade) {
                Some(caller_socket) => caller_socket,
                None => {
                    let Ok(caller_socket) = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.map(Arc::new)
                    else {
                        continue;
                    };
                    caller_sockets.insert(caller, Arc::downgrade(&caller_socket));
                    replies.spawn(self.clone().forward_replies(caller_socket.clone(), caller));
                    caller_socket
                }
            };
            let _ = caller_socket.send_to(&buffer[..length], self.server).await;
        }
    }

    /// Forwards the server's replies to one caller, until there has been none for [`IDLE_TIMEOUT`].
    async fn forward_replies(self, caller_socket: Arc<UdpSocket>, caller: SocketAddr) {
        let mut buffer = vec![0; MAX_DATAGRAM];
        while let Ok(Ok((length, from))) = timeout(IDLE_TIMEOUT, caller_socket.recv_from(&mut buffer)).await {
            if from == self.server && self.filter.passes(from, caller) {
                let _ = self.public_socket.send_to(&buffer[..length], caller).await;
            }
        }
    }
}
