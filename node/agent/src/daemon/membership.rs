//! What every agent does, with or without resources: serve its host's users, and stay a member.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use berth_net::api::agents::IsAgent;
use berth_net::api::joining::{Renew, Roster, ShowRoster};
use berth_net::config::ServerAddress;
use berth_net::daemon::DaemonContext;
use berth_net::{AgentLink, Directory, Endpoint, KnownServers, Relay, renewal};
use berth_sched::job::Uid;
use berth_sched::ledger::Revocations;
use futures_util::future::BoxFuture;
use tokio::sync::watch;

/// The longest that an agent takes to hear of a removal or a revocation.
const LONGEST_BETWEEN_ROSTERS: Duration = Duration::from_secs(30);

/// The members that a user's call may be relayed to.
struct Cluster {
    link: Arc<AgentLink>,
    /// The agent's config may name a server otherwise than the cluster does.
    configured: Vec<ServerAddress>,
}

impl Directory for Cluster {
    fn is_server(&self, address: &str) -> bool {
        self.link.has_server(address) || self.configured.iter().any(|server| server.address == address)
    }

    fn is_agent<'a>(&'a self, address: &'a str) -> BoxFuture<'a, bool> {
        // A server of the first release cannot be asked, and refuses.
        Box::pin(async { self.link.call(&IsAgent(address.to_owned())).await.unwrap_or(true) })
    }
}

/// Returns only if the cluster refuses this agent.
pub(super) async fn keep(
    daemon: &DaemonContext,
    endpoint: &Endpoint,
    link: &Arc<AgentLink>,
    members: &watch::Sender<Revocations>,
) -> Result<Infallible> {
    if let Some(path) = &daemon.config.socket {
        let own = Some(rustix::process::geteuid()).filter(|own| !own.is_root()).map(|own| Uid(own.as_raw()));
        let cluster = Cluster { link: link.clone(), configured: daemon.config.servers.clone() };
        let relay = Relay::listen(path, endpoint.clone(), cluster, own);
        tokio::spawn(relay.with_context(|| format!("cannot listen on {}", path.display()))?);
    }
    let issue = |_, key| async { link.call(&Renew(key)).await };
    let renewal = renewal::keep_fresh(
        daemon.credentials.clone(),
        daemon.config.credentials.clone(),
        endpoint.clone(),
        issue,
        members.subscribe(),
        renewal::authorities_of,
    );
    let renewal = async {
        renewal.await;
        std::future::pending().await
    };
    let known = KnownServers::of(&daemon.config);
    let roll_call = async {
        loop {
            let mut group = link.group();
            let Roster { servers, revocations: latest } = link.call(&ShowRoster).await?;
            link.redial(endpoint, &servers);
            known.replace(servers);
            // The next server that it asks may be further behind.
            members.send_if_modified(|own| {
                own.epoch() < latest.epoch() && std::mem::replace(own, latest) != *own
            });
            let _ =
                tokio::time::timeout(daemon.config.nodes.grace.min(LONGEST_BETWEEN_ROSTERS), group.changed())
                    .await;
        }
    };
    tokio::select! {
        never = renewal => never,
        refused = roll_call => refused,
    }
}
