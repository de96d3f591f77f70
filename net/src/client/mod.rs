//! Calls the leader, whichever server that is, through elections and restarts.

mod agent_link;
mod known_servers;
mod leases;
mod relay;
pub mod renewal;
mod status;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::agent_link::Link;
pub use self::known_servers::KnownServers;
pub use self::leases::{LeaseHolder, Leases};
use self::relay::Relayed;
pub(crate) use self::relay::Target;
pub use self::relay::{Directory, Relay, short_socket_path};
use crate::api::servers::{Probe, Standing};
use crate::config::{Config, Member};
use crate::{Call, Credentials, Dialer, Endpoint, Fault, Peer, Role, ServerId, lock};

/// How long a command waits for a leader.
const PATIENCE: Duration = Duration::from_secs(10);
/// Longer than a server holds any call.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A killed leader sends nothing, so a call this slow starts a search for its successor.
const SUSPICION: Duration = Duration::from_millis(100);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct Client {
    dialer: Arc<dyn Dialer>,
    servers: KnownServers,
    seen: Arc<Mutex<Seen>>,
    /// With its term.
    leader: watch::Sender<Option<(ServerId, u64)>>,
    /// One call looks for a leader on behalf of all.
    search: Arc<[tokio::sync::Mutex<()>; 2]>,
    waits_while_busy: bool,
}

#[derive(Default)]
struct Seen {
    peers: BTreeMap<String, Peer>,
    /// What each server last said or did, to explain a failure.
    servers: BTreeMap<ServerId, Fault>,
}

impl Client {
    /// With the admin's certificate if it can read that, and otherwise as a user, through the local agent.
    pub fn new(config: &Config) -> io::Result<Self> {
        match (Credentials::load(&config.credentials), &config.socket) {
            (Ok(credentials), socket) if socket.is_none() || *credentials.role() == Role::Admin => {
                if *credentials.role() == Role::Admin && credentials.badge().has_expired() {
                    return Err(io::Error::other(format!(
                        "the certificate in {} has expired; see `berth cluster admin issue --help`",
                        config.credentials.display()
                    )));
                }
                Ok(Self::over(Endpoint::outgoing(&credentials)?, config))
            }
            (Err(error), None) => Err(error),
            (_, socket) => Ok(Self::over(Relayed::new(socket.clone().unwrap_or_default()), config)),
        }
    }

    pub fn over(dialer: impl Dialer + 'static, config: &Config) -> Self {
        Self::among(dialer, KnownServers::of(config))
    }

    pub fn among(dialer: impl Dialer + 'static, servers: KnownServers) -> Self {
        let (seen, leader, search) = Default::default();
        Self { dialer: Arc::new(dialer), servers, seen, leader, search, waits_while_busy: true }
    }

    /// One that passes "slow down" on to its own caller at once.
    pub fn passing_on_busy(self) -> Self {
        Self { waits_while_busy: false, ..self }
    }

    pub fn invited(token: &crate::api::joining::Token) -> io::Result<Self> {
        Ok(Self::among(Endpoint::outgoing(&token.credentials)?, KnownServers::new(token.servers.clone())))
    }

    pub fn servers(&self) -> Vec<Member> {
        self.servers.get()
    }

    pub fn dialer(&self) -> &dyn Dialer {
        &*self.dialer
    }

    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        lock(&self.seen)
    }

    fn dial(&self, Member { address, .. }: &Member) -> Peer {
        let known = self.seen().peers.get(address).cloned();
        known.unwrap_or_else(|| {
            self.seen().peers.entry(address.clone()).or_insert(self.dialer.server(address)).clone()
        })
    }

    fn peers(&self) -> BTreeMap<ServerId, Peer> {
        self.servers.list.borrow().iter().map(|server| (server.id, self.dial(server))).collect()
    }

    async fn probe(&self, peer: &Peer, probe: &Probe) -> Result<Standing, Fault> {
        let standing = peer.call(probe, Probe::HOLD + PROBE_TIMEOUT).await?;
        match standing.leads {
            true => self.servers.replace(standing.servers.clone()),
            false => self.servers.add(&standing.servers),
        }
        Ok(standing)
    }

    /// Retries until the leader answers or patience runs out. The call must be safe to repeat.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, Fault> {
        timeout(PATIENCE, self.call_patiently(call)).await.unwrap_or_else(|_| Err(self.no_leader()))
    }

    /// The same, for as long as it takes.
    pub async fn call_patiently<C: Call>(&self, call: &C) -> Result<C::Reply, Fault> {
        let mut pause = FIRST_PAUSE;
        loop {
            let known = *self.leader.borrow();
            let (id, term) = match known {
                Some(leader) => leader,
                None => self.await_leader(None).await?,
            };
            let listed = self.servers.list.borrow().iter().find(|own| own.id == id).map(|own| self.dial(own));
            let answer = async { listed.ok_or(Fault::NotLeader)?.call(call, CALL_TIMEOUT).await };
            let successor = async {
                sleep(SUSPICION).await;
                if self.await_leader(Some((id, term))).await.is_err() {
                    std::future::pending().await
                }
            };
            let fault = tokio::select! {
                biased;
                reply = answer => match reply {
                    Ok(_) => return reply,
                    Err(fault) if fault.is_final() => return Err(fault),
                    Err(Fault::Busy(_)) if !self.waits_while_busy => return reply,
                    Err(fault) => fault,
                },
                () = successor => continue,
            };
            if !matches!(fault, Fault::Busy(_)) {
                self.leader.send_if_modified(|known| known.take_if(|known| *known == (id, term)).is_some());
            }
            self.seen().servers.insert(id, fault);
            sleep(pause).await;
            pause = longer(pause);
        }
    }

    /// Returns once this call or another has found any leader, or one that has deposed `old`.
    async fn await_leader(&self, old: Option<(ServerId, u64)>) -> Result<(ServerId, u64), Fault> {
        let mut known = self.leader.subscribe();
        let found = async { *known.wait_for(|known| known.is_some() && *known != old).await.ok()? };
        // A search for a successor would never find the old leader, so a search for any does not wait for one.
        let search = async {
            let _turn = self.search[usize::from(old.is_some())].lock().await;
            self.find_leader(old).await
        };
        tokio::select! {
            biased;
            Some(leader) = found => Ok(leader),
            found = search => found.inspect(|&leader| _ = self.leader.send_replace(Some(leader))),
        }
    }

    /// Waits for a server to say that it leads: any, or one that has deposed `old`.
    async fn find_leader(&self, old: Option<(ServerId, u64)>) -> Result<(ServerId, u64), Fault> {
        let (mut news, mut refusal) = (self.servers.list.subscribe(), Fault::NotLeader);
        let (mut watched, mut watches) = (Vec::from_iter(old.map(|(old, _)| old)), FuturesUnordered::new());
        loop {
            for (id, peer) in self.peers() {
                if !watched.contains(&id) {
                    watched.push(id);
                    watches.push(async move { self.await_claim(id, &peer, old).await });
                }
            }
            tokio::select! {
                biased;
                claim = watches.next() => match claim {
                    Some(Ok(leader)) => return Ok(leader),
                    Some(Err(fault)) => refusal = fault,
                    None => return Err(refusal),
                },
                _ = news.changed() => {}
            }
        }
    }

    async fn await_claim(
        &self,
        id: ServerId,
        peer: &Peer,
        old: Option<(ServerId, u64)>,
    ) -> Result<(ServerId, u64), Fault> {
        // openraft lets a higher id take over within a term.
        let after = old.map_or(0, |(old, term)| if id > old { term.saturating_sub(1) } else { term });
        loop {
            // The server answers as soon as it leads, so an election is noticed without polling.
            let fault = match self.probe(peer, &Probe { await_term_after: Some(after) }).await {
                Ok(standing) if standing.leads && standing.term > after => return Ok((id, standing.term)),
                Ok(_) => Fault::NotLeader,
                Err(fault) => fault,
            };
            self.seen().servers.insert(id, fault.clone());
            match fault {
                _ if fault.is_final() => return Err(fault),
                Fault::NotLeader => {}
                _ => sleep(SUSPICION).await,
            }
        }
    }

    fn no_leader(&self) -> Fault {
        let (servers, seen) = (self.peers(), self.seen());
        let leaders = self.leader.borrow().and_then(|(id, _)| seen.servers.get(&id));
        let busy = leaders.filter(|fault| matches!(fault, Fault::Busy(_)));
        if let Some(fault) = seen.servers.values().find(|fault| is_local(fault)).or(busy) {
            return fault.clone();
        }
        let account = |id: &ServerId| match seen.servers.get(id) {
            Some(Fault::NotLeader) => format!("server {id} is up but does not lead"),
            Some(fault) => format!("server {id}: {fault}"),
            None => format!("server {id} has not answered"),
        };
        let accounts: Vec<String> = servers.keys().map(account).collect();
        let (seconds, quorum) = (PATIENCE.as_secs(), servers.len() / 2 + 1);
        Fault::Unavailable(format!(
            "no leader answered within {seconds} seconds ({}); a quorum of {quorum} must be running: see `berth status`",
            accounts.join("; ")
        ))
    }
}

fn is_local(fault: &Fault) -> bool {
    matches!(fault, Fault::NoAgent(_))
}

fn longer(pause: Duration) -> Duration {
    (pause * 3 / 2).min(LONGEST_PAUSE)
}
