//! The work of every agent, on compute nodes and login hosts alike: relaying the calls of the host's users,
//! renewing its certificate, and following the cluster's lists of servers and revoked members.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_net::api::agents::IsAgent;
use berth_net::api::joining::{Renew, Roster, ShowRoster};
use berth_net::config::ServerAddress;
use berth_net::daemon::DaemonContext;
use berth_net::{AgentLink, Endpoint, KnownServers, MemberDirectory, Relay, renewal};
use berth_sched::job::Uid;
use berth_sched::ledger::Revocations;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

/// The longest time between requests for the roster, and so the longest that an agent takes to learn of a
/// removal or a revocation.
const MAX_ROSTER_PERIOD: Duration = Duration::from_secs(30);

/// Tells the relay which addresses belong to the cluster. It forwards a user's call only to those addresses.
struct Cluster {
    link: Arc<AgentLink>,
    /// The servers in the agent's config, whose addresses may be written differently from the cluster's.
    configured: Vec<ServerAddress>,
}

impl MemberDirectory for Cluster {
    fn is_server(&self, address: &str) -> bool {
        self.link.has_server(address) || self.configured.iter().any(|server| server.address == address)
    }

    fn is_agent<'a>(&'a self, address: &'a str) -> BoxFuture<'a, bool> {
        // A server of the first release does not know this call and refuses it, so an error counts as yes.
        Box::pin(async { self.link.call(&IsAgent(address.to_owned())).await.unwrap_or(true) })
    }
}

/// Starts the relay, and then keeps the certificate and the roster up to date. It returns only if the relay
/// cannot listen or the cluster refuses this agent.
pub(super) async fn maintain(
    daemon: &DaemonContext,
    endpoint: &Endpoint,
    link: &Arc<AgentLink>,
    revocations: &watch::Sender<Revocations>,
) -> Result<Infallible> {
    if let Some(path) = &daemon.config.socket {
        // An agent that is not root serves only its own user.
        let uid = rustix::process::geteuid();
        let only_user = if uid.is_root() { None } else { Some(Uid(uid.as_raw())) };
        let cluster = Cluster { link: link.clone(), configured: daemon.config.servers.clone() };
        let relay = Relay::listen(path, endpoint.clone(), cluster, only_user);
        tokio::spawn(relay.with_context(|| format!("cannot listen on {}", path.display()))?);
    }
    let issue = |_, key| async { link.call(&Renew(key)).await };
    let renewal = renewal::keep_fresh(
        daemon.credentials.clone(),
        daemon.config.credentials.clone(),
        endpoint.clone(),
        issue,
        revocations.subscribe(),
        renewal::authorities_of,
    );
    let renewal = async {
        renewal.await;
        std::future::pending().await
    };
    let known = KnownServers::of(&daemon.config);
    let follow_roster = async {
        loop {
            let mut servers_changed = link.subscribe_membership();
            let Roster { servers, revocations: latest } = link.call(&ShowRoster).await?;
            link.redial(endpoint, &servers);
            known.replace(servers);
            revocations.send_if_modified(|current| {
                // This reply may come from a server that lags behind the one that answered last time.
                let is_newer = current.epoch() < latest.epoch();
                if is_newer {
                    *current = latest;
                }
                is_newer
            });
            let period = daemon.config.nodes.grace.min(MAX_ROSTER_PERIOD);
            let _ = tokio::time::timeout(period, servers_changed.changed()).await;
        }
    };
    tokio::select! {
        never = renewal => never,
        refused = follow_roster => refused,
    }
}
