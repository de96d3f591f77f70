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

pub use self::agent_link::AgentLink;
pub use self::known_servers::KnownServers;
pub use self::leases::{LeaseHolder, Leases};
use self::relay::Relayed;
pub(crate) use self::relay::Target;
pub use self::relay::{Directory, Relay, short_socket_path};
use crate::api::servers::{Probe, ProbeReply};
use crate::config::{Config, ServerAddress};
use crate::{Call, Credentials, Dialer, Endpoint, Peer, Role, RpcError, ServerId, lock};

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
    servers: BTreeMap<ServerId, RpcError>,
}

impl Client {
    /// With the admin's certificate if it can read that, and otherwise as a user, through the local agent.
    pub fn new(config: &Config) -> io::Result<Self> {
        match (Credentials::load(&config.credentials), &config.socket) {
            (Ok(credentials), socket) if socket.is_none() || *credentials.role() == Role::Admin => {
                if *credentials.role() == Role::Admin && credentials.identity().has_expired() {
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

    pub fn invited(token: &crate::api::joining::JoinToken) -> io::Result<Self> {
        Ok(Self::among(Endpoint::outgoing(&token.credentials)?, KnownServers::new(token.servers.clone())))
    }

    pub fn servers(&self) -> Vec<ServerAddress> {
        self.servers.get()
    }

    pub fn dialer(&self) -> &dyn Dialer {
        &*self.dialer
    }

    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        lock(&self.seen)
    }

    fn dial(&self, ServerAddress { address, .. }: &ServerAddress) -> Peer {
        let known = self.seen().peers.get(address).cloned();
        known.unwrap_or_else(|| {
            self.seen().peers.entry(address.clone()).or_insert(self.dialer.server(address)).clone()
        })
    }

    fn peers(&self) -> BTreeMap<ServerId, Peer> {
        self.servers.list.borrow().iter().map(|server| (server.id, self.dial(server))).collect()
    }

    async fn probe(&self, peer: &Peer, probe: &Probe) -> Result<ProbeReply, RpcError> {
        let status = peer.call(probe, Probe::POLL_TIMEOUT + PROBE_TIMEOUT).await?;
        if status.leads {
            self.servers.replace(status.servers.clone())
        } else {
            self.servers.add(&status.servers)
        }
        Ok(status)
    }

    /// Retries until the leader answers or patience runs out. The call must be safe to repeat.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        timeout(PATIENCE, self.call_patiently(call)).await.unwrap_or_else(|_| Err(self.no_leader()))
    }

    /// The same, for as long as it takes.
    pub async fn call_patiently<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut pause = FIRST_PAUSE;
        loop {
            let known = *self.leader.borrow();
            let (id, term) = match known {
                Some(leader) => leader,
                None => self.await_leader(None).await?,
            };
            let listed = self.servers.list.borrow().iter().find(|own| own.id == id).map(|own| self.dial(own));
            let answer = async { listed.ok_or(RpcError::NotLeader)?.call(call, CALL_TIMEOUT).await };
            let successor = async {
                sleep(SUSPICION).await;
                if self.await_leader(Some((id, term))).await.is_err() {
                    std::future::pending().await
                }
            };
            let error = tokio::select! {
                biased;
                reply = answer => match reply {
                    Ok(_) => return reply,
                    Err(error) if error.is_final() => return Err(error),
                    Err(RpcError::Busy(_)) if !self.waits_while_busy => return reply,
                    Err(error) => error,
                },
                () = successor => continue,
            };
            if !matches!(error, RpcError::Busy(_)) {
                self.leader.send_if_modified(|known| known.take_if(|known| *known == (id, term)).is_some());
            }
            self.seen().servers.insert(id, error);
            sleep(pause).await;
            pause = longer(pause);
        }
    }

    /// Returns once this call or another has found any leader, or one that has deposed `old`.
    async fn await_leader(&self, old: Option<(ServerId, u64)>) -> Result<(ServerId, u64), RpcError> {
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
    async fn find_leader(&self, old: Option<(ServerId, u64)>) -> Result<(ServerId, u64), RpcError> {
        let mut news = self.servers.list.subscribe();
        let mut refusal = RpcError::NotLeader;
        let mut watched = Vec::from_iter(old.map(|(old, _)| old));
        let mut watches = FuturesUnordered::new();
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
                    Some(Err(error)) => refusal = error,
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
    ) -> Result<(ServerId, u64), RpcError> {
        // openraft lets a higher id take over within a term.
        let after = old.map_or(0, |(old, term)| if id > old { term.saturating_sub(1) } else { term });
        loop {
            // The server answers as soon as it leads, so an election is noticed without polling.
            let error = match self.probe(peer, &Probe { await_term_after: Some(after) }).await {
                Ok(status) if status.leads && status.term > after => return Ok((id, status.term)),
                Ok(_) => RpcError::NotLeader,
                Err(error) => error,
            };
            self.seen().servers.insert(id, error.clone());
            match error {
                _ if error.is_final() => return Err(error),
                RpcError::NotLeader => {}
                _ => sleep(SUSPICION).await,
            }
        }
    }

    fn no_leader(&self) -> RpcError {
        let servers = self.peers();
        let seen = self.seen();
        let leaders = self.leader.borrow().and_then(|(id, _)| seen.servers.get(&id));
        let busy = leaders.filter(|error| matches!(error, RpcError::Busy(_)));
        if let Some(error) = seen.servers.values().find(|error| is_local(error)).or(busy) {
            return error.clone();
        }
        let account = |id: &ServerId| match seen.servers.get(id) {
            Some(RpcError::NotLeader) => format!("server {id} is up but does not lead"),
            Some(error) => format!("server {id}: {error}"),
            None => format!("server {id} has not answered"),
        };
        let accounts: Vec<String> = servers.keys().map(account).collect();
        let seconds = PATIENCE.as_secs();
        let quorum = servers.len() / 2 + 1;
        RpcError::Unavailable(format!(
            "no leader answered within {seconds} seconds ({}); a quorum of {quorum} must be running: see `berth status`",
            accounts.join("; ")
        ))
    }
}

fn is_local(error: &RpcError) -> bool {
    matches!(error, RpcError::NoAgent(_))
}

fn longer(pause: Duration) -> Duration {
    (pause * 3 / 2).min(LONGEST_PAUSE)
}
