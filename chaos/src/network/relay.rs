//! Stands at the servers' public addresses, and passes on the datagrams that it is not told to drop.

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

use super::Damage;

const MAX_DATAGRAM: usize = 1 << 16;
/// Longer than a QUIC connection survives in silence.
const IDLE: Duration = Duration::from_secs(30);

pub(super) struct Relay {
    gate: Gate,
    tasks: JoinSet<()>,
}

#[derive(Clone)]
struct Gate(Arc<Mutex<Policy>>);

struct Policy {
    damage: Damage<SocketAddr>,
    rng: Rng,
    dropped: u64,
}

impl Relay {
    pub(super) fn new(seed: u64) -> Self {
        let policy = Policy { damage: Damage::default(), rng: Rng::with_seed(seed), dropped: 0 };
        Self { gate: Gate(Arc::new(Mutex::new(policy))), tasks: JoinSet::new() }
    }

    pub(super) async fn forward(&mut self, public: SocketAddr, server: SocketAddr) -> io::Result<()> {
        let front = Arc::new(UdpSocket::bind(public).await?);
        self.tasks.spawn(Route { front, server, gate: self.gate.clone() }.carry_calls());
        Ok(())
    }

    pub(super) fn set(&self, damage: Damage<SocketAddr>) {
        self.gate.policy().damage = damage;
    }

    pub(super) fn dropped(&self) -> u64 {
        self.gate.policy().dropped
    }
}

impl Gate {
    fn policy(&self) -> MutexGuard<'_, Policy> {
        lock(&self.0)
    }

    fn passes(&self, from: SocketAddr, to: SocketAddr) -> bool {
        let Policy { damage, rng, dropped } = &mut *self.policy();
        let covers = |end: SocketAddr, seen: SocketAddr| {
            end.ip() == seen.ip() && [0, seen.port()].contains(&end.port())
        };
        let is_cut = damage.cuts.iter().any(|&(source, target)| covers(source, from) && covers(target, to));
        let drops = is_cut || rng.u8(..100) < damage.loss;
        *dropped += u64::from(drops);
        !drops
    }
}

/// The way to one server. A datagram that cannot be sent is one more that the network lost.
#[derive(Clone)]
struct Route {
    front: Arc<UdpSocket>,
    server: SocketAddr,
    gate: Gate,
}

impl Route {
    /// Each caller gets a socket of its own towards the server, by which its replies are told apart.
    async fn carry_calls(self) {
        let mut backs = HashMap::<SocketAddr, Weak<UdpSocket>>::new();
        let mut replies = JoinSet::new();
        let mut buffer = vec![0; MAX_DATAGRAM];
        while let Ok((length, caller)) = self.front.recv_from(&mut buffer).await {
            if !self.gate.passes(caller, self.server) {
                continue;
            }
            let back = match backs.get(&caller).and_then(Weak::upgrade) {
                Some(back) => back,
                None => {
                    let Ok(back) = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).await.map(Arc::new) else {
                        continue;
                    };
                    backs.insert(caller, Arc::downgrade(&back));
                    replies.spawn(self.clone().carry_replies(back.clone(), caller));
                    back
                }
            };
            let _ = back.send_to(&buffer[..length], self.server).await;
        }
    }

    async fn carry_replies(self, back: Arc<UdpSocket>, caller: SocketAddr) {
        let mut buffer = vec![0; MAX_DATAGRAM];
        while let Ok(Ok((length, from))) = timeout(IDLE, back.recv_from(&mut buffer)).await {
            if from == self.server && self.gate.passes(from, caller) {
                let _ = self.front.send_to(&buffer[..length], caller).await;
            }
        }
    }
}
