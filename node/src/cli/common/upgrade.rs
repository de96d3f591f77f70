//! `berth cluster upgrade`, and what other commands say of a pending one.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_net::api::cluster::{Upgrade, Upgraded, WhoLeads};
use berth_net::api::view::Status;
use berth_net::{Client, RpcError, ServerId};
use berth_sched::version::Version;

use super::print;

/// The leader waits for a heartbeat from each node, and on a large machine those are up to ten seconds apart.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) async fn run(client: &Client) -> Result<()> {
    // This says what is wrong if no server leads.
    client.call(&WhoLeads).await?;
    let Ok(reply) = tokio::time::timeout(PATIENCE, client.call_patiently(&Upgrade::default())).await else {
        bail!("no leader has answered; `berth status` shows the format version, and this is safe to repeat");
    };
    match reply {
        Ok(Upgraded { from, to }) if from == to => {
            Ok(print::line(format_args!("the cluster has format version {to} already"))?)
        }
        Ok(Upgraded { from, to }) => {
            Ok(print::line(format_args!("the cluster has gone from format version {from} to {to}"))?)
        }
        // The leader's own release is too old to be asked.
        Err(RpcError::NeedsUpgrade(needed)) => {
            let older = client.status().await?.servers_before(needed);
            bail!("the cluster stays at format version {}: {}", Version::FIRST, run_older(&older).join("; "))
        }
        Err(error) => Err(error.into()),
    }
}

fn run_older(servers: &[ServerId]) -> Vec<String> {
    servers.iter().map(|id| format!("server {id} runs an older release")).collect()
}

/// How far a pending upgrade has got, and what to do next.
pub(crate) fn pending(status: &Status) -> Option<(String, &'static str)> {
    let current = status.format_version.filter(|_| status.upgrade_pending)?;
    let newest = status.servers.iter().filter_map(|server| server.newest_format_version).max()?;
    let mut obstacles = run_older(&status.servers_before(newest));
    if let Some(nodes) = &status.outdated_nodes {
        obstacles.push(format!("an older release runs on {nodes}"));
    }
    let detail = format!("an upgrade from format version {current} to {newest} is pending");
    if obstacles.is_empty() {
        return Some((detail, "run `berth cluster upgrade`"));
    }
    let next = "install the new release there, and then run `berth cluster upgrade`";
    Some((format!("{detail}: {}", obstacles.join("; ")), next))
}
