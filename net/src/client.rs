//! Calls the leader, whichever server that is, through elections and restarts.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use crate::api::Probe;
use crate::config::Config;
use crate::view::{ServerRole, ServerStatus, Status};
use crate::{Call, Credentials, Dialer, Endpoint, Fault, Peer, ServerId};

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
    servers: Arc<BTreeMap<ServerId, Peer>>,
    seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
struct Seen {
    /// With its term.
    leader: Option<(ServerId, u64)>,
    /// What each server last said or did, to explain a failure.
    servers: BTreeMap<ServerId, Fault>,
}

impl Client {
    pub fn new(config: &Config) -> io::Result<Self> {
        Ok(Self::over(Endpoint::outgoing(&Credentials::load(&config.credentials)?)?, config))
    }

    pub fn over(dialer: impl Dialer + 'static, config: &Config) -> Self {
        let servers =
            config.servers.iter().map(|server| (server.id, dialer.server(&server.address))).collect();
        Self { dialer: Arc::new(dialer), servers: Arc::new(servers), seen: Arc::default() }
    }

    pub fn dialer(&self) -> &dyn Dialer {
        &*self.dialer
    }

    fn seen(&self) -> std::sync::MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Retries until the leader answers or patience runs out. The call must be safe to repeat.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, Fault> {
        timeout(PATIENCE, self.call_patiently(call)).await.unwrap_or_else(|_| Err(self.no_leader()))
    }

    /// The same, for as long as it takes.
    pub async fn call_patiently<C: Call>(&self, call: &C) -> Result<C::Reply, Fault> {
        let mut pause = FIRST_PAUSE;
        loop {
            let known = self.seen().leader;
            let (id, term) = match known {
                Some(leader) => leader,
                None => self.find_leader(None).await?,
            };
            let successor = async {
                sleep(SUSPICION).await;
                match self.find_leader(Some((id, term))).await {
                    Ok(_) => {}
                    Err(_) => std::future::pending().await,
                }
            };
            let fault = tokio::select! {
                reply = self.servers[&id].call(call, CALL_TIMEOUT) => match reply {
                    Ok(_) | Err(Fault::Refused(_)) => return reply,
                    Err(fault) => fault,
                },
                () = successor => continue,
            };
            self.seen().leader = None;
            self.seen().servers.insert(id, fault);
            sleep(pause).await;
            pause = longer(pause);
        }
    }

    /// Waits for a server to say that it leads: any, or one that has deposed `old`.
    async fn find_leader(&self, old: Option<(ServerId, u64)>) -> Result<(ServerId, u64), Fault> {
        let others = self.servers.iter().filter(|(id, _)| old.is_none_or(|(old, _)| old != **id));
        let mut watches: FuturesUnordered<_> =
            others.map(|(&id, peer)| self.await_claim(id, peer, old)).collect();
        let mut refusal = Fault::NotLeader;
        while let Some(claim) = watches.next().await {
            match claim {
                Ok(leader) => return Ok(*self.seen().leader.insert(leader)),
                Err(fault) => refusal = fault,
            }
        }
        Err(refusal)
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
            let probe = Probe { await_term_after: Some(after) };
            let fault = match peer.call(&probe, Probe::HOLD + PROBE_TIMEOUT).await {
                Ok(standing) if standing.leads && standing.term > after => return Ok((id, standing.term)),
                Ok(_) => Fault::NotLeader,
                Err(fault) => fault,
            };
            self.seen().servers.insert(id, fault.clone());
            match fault {
                Fault::Refused(_) => return Err(fault),
                Fault::NotLeader => {}
                Fault::Unavailable(_) => sleep(SUSPICION).await,
            }
        }
    }

    fn no_leader(&self) -> Fault {
        let seen = self.seen();
        let account = |id: &ServerId| match seen.servers.get(id) {
            Some(Fault::NotLeader) => format!("server {id} is up but does not lead"),
            Some(fault) => format!("server {id}: {fault}"),
            None => format!("server {id} has not answered"),
        };
        let accounts: Vec<String> = self.servers.keys().map(account).collect();
        let (seconds, quorum) = (PATIENCE.as_secs(), self.servers.len() / 2 + 1);
        Fault::Unavailable(format!(
            "no leader answered within {seconds} seconds ({}); a quorum of {quorum} must be running: see `berth status`",
            accounts.join("; ")
        ))
    }

    /// Asks every server where it stands. This needs no quorum.
    pub async fn status(&self) -> Result<Status, Fault> {
        let probe = Probe { await_term_after: None };
        let probes = self.servers.values().map(|peer| peer.call(&probe, 2 * PROBE_TIMEOUT));
        let standings = futures_util::future::join_all(probes).await;
        if let Some(Err(refusal)) =
            standings.first().filter(|_| standings.iter().all(|s| matches!(s, Err(Fault::Refused(_)))))
        {
            return Err(refusal.clone());
        }
        let answers = || {
            self.servers
                .keys()
                .zip(&standings)
                .filter_map(|(&id, standing)| Some((id, standing.as_ref().ok()?)))
        };
        let leader =
            answers().filter(|(_, standing)| standing.leads).max_by_key(|(_, standing)| standing.term);
        let servers = self.servers.iter().zip(&standings).map(|((&id, peer), standing)| ServerStatus {
            id,
            role: match standing {
                Err(_) => ServerRole::Unreachable,
                Ok(_) if leader.is_some_and(|(leader, _)| leader == id) => ServerRole::Leader,
                Ok(standing) if standing.votes => ServerRole::Follower,
                Ok(_) => ServerRole::Learner,
            },
            shards: leader.and_then(|(_, standing)| standing.shards.get(&id).cloned()).unwrap_or_default(),
            address: peer.address().to_owned(),
            applied: standing.as_ref().ok().map(|standing| standing.applied),
        });
        let servers = servers.collect();
        Ok(Status {
            leader: leader.map(|(id, _)| id),
            term: answers().map(|(_, standing)| standing.term).max(),
            servers,
        })
    }
}

fn longer(pause: Duration) -> Duration {
    (pause * 3 / 2).min(LONGEST_PAUSE)
}
