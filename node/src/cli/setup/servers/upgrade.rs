//! `berth cluster upgrade`: raises the cluster's format version, once every member runs the new release.

use std::time::Duration;

use anyhow::{Result, bail};
use berth_net::api::cluster::{Upgrade, Upgraded, WhoLeads};
use berth_net::{Client, RpcError};
use berth_sched::version::Version;

use crate::cli::common::print;
use crate::cli::common::upgrade_notice::describe_outdated;

/// How long to wait for the leader's answer. The leader first waits for a heartbeat from each node, and on a
/// large machine those are up to ten seconds apart.
const UPGRADE_TIMEOUT: Duration = Duration::from_secs(30);

pub(super) async fn run(client: &Client) -> Result<()> {
    // If no server leads, this call fails with the reason, where the next would only time out.
    client.call(&WhoLeads).await?;
    let Ok(reply) =
        tokio::time::timeout(UPGRADE_TIMEOUT, client.call_without_timeout(&Upgrade::default())).await
    else {
        bail!("no leader has answered; `berth status` shows the format version, and this is safe to repeat");
    };
    match reply {
        Ok(Upgraded { from, to }) if from == to => {
            Ok(print::line(format_args!("the cluster has format version {to} already"))?)
        }
        Ok(Upgraded { from, to }) => {
            Ok(print::line(format_args!("the cluster has gone from format version {from} to {to}"))?)
        }
        // The leader itself runs a release that is too old to know this call.
        Err(RpcError::NeedsUpgrade(needed)) => {
            let older = client.status().await?.servers_before(needed);
            bail!(
                "the cluster stays at format version {}: {}",
                Version::FIRST,
                describe_outdated(&older).join("; ")
            )
        }
        Err(error) => Err(error.into()),
    }
}
