//! What every agent does, with or without resources: serve its host's users, and stay a member.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Context, Result};
use berth_net::joining::{Renew, Roster, ShowRoster};
use berth_net::{Endpoint, KnownServers, Link, Relay};
use berth_sched::job::Uid;
use berth_sched::ledger::Members;
use tokio::sync::watch;

use crate::daemon::Daemon;
use crate::renewal;

/// Returns only if the cluster refuses this agent.
pub(super) async fn keep(
    daemon: &Daemon,
    endpoint: &Endpoint,
    link: &Arc<Link>,
    members: &watch::Sender<Members>,
) -> Result<Infallible> {
    if let Some(path) = &daemon.config.socket {
        let own = Some(rustix::process::geteuid()).filter(|own| !own.is_root()).map(|own| Uid(own.as_raw()));
        let relay = Relay::listen(path, endpoint.clone(), own);
        tokio::spawn(relay.with_context(|| format!("cannot listen on {}", path.display()))?);
    }
    let renewal =
        renewal::keep_fresh(daemon, endpoint.clone(), |_, key| async { Ok(link.call(&Renew(key)).await?) });
    let renewal = async {
        renewal.await;
        std::future::pending().await
    };
    let known = KnownServers::of(&daemon.config);
    let roll_call = async {
        loop {
            let mut group = link.group();
            let Roster { servers, members: latest } = link.call(&ShowRoster).await?;
            link.redial(endpoint, &servers);
            known.replace(servers);
            // The next server that it asks may be further behind.
            members.send_if_modified(|own| {
                own.epoch() < latest.epoch() && std::mem::replace(own, latest) != *own
            });
            let _ = tokio::time::timeout(daemon.config.nodes.grace, group.changed()).await;
        }
    };
    tokio::select! {
        never = renewal => never,
        refused = roll_call => refused,
    }
}
