//! The calling side of the API. This file has the [`Client`], which finds the leader and retries calls
//! through elections and restarts.
//!
//! | File | Holds |
//! | --- | --- |
//! | `known_servers` | the list of servers, kept up to date as they join and leave |
//! | `status` | `berth status`, which asks every server |
//! | `agent_link` | an agent's heartbeats, orders and reports, which go to any server |
//! | `leases` | an agent's renewal of its node's leases, and its part as a witness |
//! | `relay/` | how users, who have no certificate, call through their host's agent |
//! | [`renewal`] | how a daemon keeps its certificate fresh |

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
#[cfg(test)]
pub(crate) use self::relay::Target;
pub use self::relay::{MemberDirectory, Relay, short_socket_path};
use crate::api::joining::JoinToken;
use crate::api::servers::{Probe, ProbeReply};
use crate::config::{Config, ServerAddress};
use crate::{Call, Credentials, Dialer, Endpoint, Peer, Role, RpcError, ServerId, lock};

/// How long [`Client::call`] keeps trying before it gives up.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
/// The timeout of one try of a call. It is longer than any server makes a call wait.
const CALL_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a probe may take, beyond the time for which the server may delay its reply.
const PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A call that takes this long starts a search for a new leader, because a killed leader sends no error.
const SUSPECT_AFTER: Duration = Duration::from_millis(100);
/// The pause before the first retry. Each later pause is half as long again, up to [`MAX_PAUSE`].
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const MAX_PAUSE: Duration = Duration::from_millis(500);

/// Makes calls to the leader, whichever server that is. Clones share their connections, and what they know of
/// the leader.
#[derive(Clone)]
pub struct Client {
    dialer: Arc<dyn Dialer>,
    servers: KnownServers,
    contacts: Arc<Mutex<Contacts>>,
    /// The server that last said that it leads, or `None` if a search is needed.
    leader: watch::Sender<Option<Leader>>,
    searches: Arc<Searches>,
    /// Whether a call is retried after [`RpcError::Busy`], rather than failed.
    waits_while_busy: bool,
}

/// A server that has said that it leads, and the term in which it did.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Leader {
    id: ServerId,
    term: u64,
}

/// Locks that let one call search for a leader on behalf of all the others.
///
/// A search for a successor would never accept the old leader, so a search for any leader must not wait
/// behind it. Each kind therefore has its own lock.
#[derive(Default)]
struct Searches {
    for_any: tokio::sync::Mutex<()>,
    for_successor: tokio::sync::Mutex<()>,
}

/// What a client keeps about the servers that it has called.
#[derive(Default)]
struct Contacts {
    /// The connection to each server, by its address.
    peers: BTreeMap<String, Peer>,
    /// The last error from each server, with which a call that gives up explains why.
    errors: BTreeMap<ServerId, RpcError>,
}

impl Client {
    /// Makes the client of a command. It connects directly if it can read an admin's credentials, or if the
    /// config names no `socket`. Otherwise it calls as a user, through the local agent.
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

    /// Makes a client that calls the servers in a config through `dialer`.
    pub fn over(dialer: impl Dialer + 'static, config: &Config) -> Self {
        Self::among(dialer, KnownServers::of(config))
    }

    /// Makes a client that calls the servers in a shared list through `dialer`.
    pub fn among(dialer: impl Dialer + 'static, servers: KnownServers) -> Self {
        Self {
            dialer: Arc::new(dialer),
            servers,
            contacts: Arc::default(),
            leader: watch::Sender::new(None),
            searches: Arc::default(),
            waits_while_busy: true,
        }
    }

    /// Makes this client return [`RpcError::Busy`] at once rather than retry, so that its own caller is the
    /// one to slow down.
    pub fn passing_on_busy(self) -> Self {
        Self { waits_while_busy: false, ..self }
    }

    /// Makes a client that connects with a join token's certificate, to the servers that the token lists.
    pub fn invited(token: &JoinToken) -> io::Result<Self> {
        Ok(Self::among(Endpoint::outgoing(&token.credentials)?, KnownServers::new(token.servers.clone())))
    }

    pub fn servers(&self) -> Vec<ServerAddress> {
        self.servers.get()
    }

    pub fn dialer(&self) -> &dyn Dialer {
        &*self.dialer
    }

    /// The peer for a server, which is made on first use and then kept.
    fn dial(&self, ServerAddress { address, .. }: &ServerAddress) -> Peer {
        if let Some(known) = lock(&self.contacts).peers.get(address) {
            return known.clone();
        }
        let peer = self.dialer.server(address);
        lock(&self.contacts).peers.entry(address.clone()).or_insert(peer).clone()
    }

    fn peers(&self) -> BTreeMap<ServerId, Peer> {
        self.servers.list.borrow().iter().map(|server| (server.id, self.dial(server))).collect()
    }

    /// The peer for a server, or `None` if that server is no longer in the list.
    fn peer(&self, id: ServerId) -> Option<Peer> {
        self.servers.list.borrow().iter().find(|server| server.id == id).map(|server| self.dial(server))
    }

    /// Probes one server, and updates the list of servers from its reply.
    async fn probe(&self, peer: &Peer, probe: &Probe) -> Result<ProbeReply, RpcError> {
        let reply = peer.call(probe, Probe::POLL_TIMEOUT + PROBE_TIMEOUT).await?;
        if reply.leads {
            self.servers.replace(reply.servers.clone());
        } else {
            self.servers.add(&reply.servers);
        }
        Ok(reply)
    }

    /// Calls the leader, and retries for up to ten seconds unless the error is final. The call must be safe
    /// to repeat.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        timeout(RETRY_TIMEOUT, self.call_without_timeout(call))
            .await
            .unwrap_or_else(|_| Err(self.no_leader()))
    }

    /// Calls the leader, and retries until there is a reply or a final error, however long that takes. The
    /// call must be safe to repeat.
    pub async fn call_without_timeout<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        let mut pause = FIRST_PAUSE;
        loop {
            let known = *self.leader.borrow();
            let leader = match known {
                Some(leader) => leader,
                None => Box::pin(self.await_leader(None)).await?,
            };
            let peer = self.peer(leader.id);
            let answer = async { peer.ok_or(RpcError::NotLeader)?.call(call, CALL_TIMEOUT).await };
            let successor = async {
                sleep(SUSPECT_AFTER).await;
                if Box::pin(self.await_leader(Some(leader))).await.is_err() {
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
                // Forget this leader, unless another call has found a new one meanwhile.
                self.leader.send_if_modified(|known| known.take_if(|known| *known == leader).is_some());
            }
            lock(&self.contacts).errors.insert(leader.id, error);
            sleep(pause).await;
            pause = (pause * 3 / 2).min(MAX_PAUSE);
        }
    }

    /// Waits until this call or another has found a leader. If `old` is given, it must be one that has
    /// deposed `old`.
    async fn await_leader(&self, old: Option<Leader>) -> Result<Leader, RpcError> {
        let mut known = self.leader.subscribe();
        let found_by_another =
            async { *known.wait_for(|known| known.is_some() && *known != old).await.ok()? };
        let search = async {
            let searches = &self.searches;
            let search_lock = if old.is_some() { &searches.for_successor } else { &searches.for_any };
            let _searching = search_lock.lock().await;
            self.find_leader(old).await
        };
        let leader = tokio::select! {
            biased;
            Some(leader) = found_by_another => return Ok(leader),
            found = search => found?,
        };
        self.leader.send_replace(Some(leader));
        Ok(leader)
    }

    /// Probes every server but `old`, including any that are added to the list meanwhile, until one says that
    /// it leads. Fails only if all of them give final errors.
    async fn find_leader(&self, old: Option<Leader>) -> Result<Leader, RpcError> {
        let mut list = self.servers.list.subscribe();
        let mut refusal = RpcError::NotLeader;
        let mut probed = Vec::new();
        let mut probes = FuturesUnordered::new();
        loop {
            for (id, peer) in self.peers() {
                let is_old = old.is_some_and(|old| old.id == id);
                if !is_old && !probed.contains(&id) {
                    probed.push(id);
                    probes.push(async move { self.probe_until_it_leads(id, &peer, old).await });
                }
            }
            tokio::select! {
                biased;
                result = probes.next() => match result {
                    Some(Ok(leader)) => return Ok(leader),
                    Some(Err(error)) => refusal = error,
                    None => return Err(refusal),
                },
                _ = list.changed() => {}
            }
        }
    }

    /// Probes one server again and again, until it says that it leads and has deposed `old`, or gives a final
    /// error.
    async fn probe_until_it_leads(
        &self,
        id: ServerId,
        peer: &Peer,
        old: Option<Leader>,
    ) -> Result<Leader, RpcError> {
        let after_term = match old {
            None => 0,
            // openraft lets a server with a higher id take over within the same term.
            Some(old) if id > old.id => old.term.saturating_sub(1),
            Some(old) => old.term,
        };
        loop {
            // The server delays its reply until it leads, so this loop notices an election at once.
            let error = match self.probe(peer, &Probe { await_term_after: Some(after_term) }).await {
                Ok(reply) if reply.leads && reply.term > after_term => {
                    return Ok(Leader { id, term: reply.term });
                }
                Ok(_) => RpcError::NotLeader,
                Err(error) => error,
            };
            lock(&self.contacts).errors.insert(id, error.clone());
            match error {
                _ if error.is_final() => return Err(error),
                RpcError::NotLeader => {}
                _ => sleep(SUSPECT_AFTER).await,
            }
        }
    }

    /// The error for a call that has run out of time. It blames the local agent or a busy leader if either is
    /// the cause, and otherwise says how each server last answered.
    fn no_leader(&self) -> RpcError {
        let servers = self.peers();
        let contacts = lock(&self.contacts);
        if let Some(error) = contacts.errors.values().find(|error| is_local(error)) {
            return error.clone();
        }
        if let Some(leader) = *self.leader.borrow()
            && let Some(busy @ RpcError::Busy(_)) = contacts.errors.get(&leader.id)
        {
            return busy.clone();
        }
        let describe = |id: &ServerId| match contacts.errors.get(id) {
            Some(RpcError::NotLeader) => format!("server {id} is up but does not lead"),
            Some(error) => format!("server {id}: {error}"),
            None => format!("server {id} has not answered"),
        };
        let descriptions: Vec<String> = servers.keys().map(describe).collect();
        let seconds = RETRY_TIMEOUT.as_secs();
        let quorum = servers.len() / 2 + 1;
        RpcError::Unavailable(format!(
            "no leader answered within {seconds} seconds ({}); a quorum of {quorum} must be running: see `berth status`",
            descriptions.join("; ")
        ))
    }
}

/// Whether an error arose on the caller's own host, before the call could go to any server.
fn is_local(error: &RpcError) -> bool {
    matches!(error, RpcError::NoAgent(_))
}
