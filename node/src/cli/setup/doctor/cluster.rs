//! The checks of the servers, as this host reaches them.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_net::api::overview::{Counts, ShowOverview};
use berth_net::api::servers::Probe;
use berth_net::api::view::Status;
use berth_net::config::{Config, ServerAddress};
use berth_net::{Client, Credentials, Endpoint, RpcError};

use super::Report;
use crate::cli::common::upgrade;

const IF_REFUSED: &str =
    "run this as a user of the cluster, and check the clocks; failing that, join again with a new token";
const PATIENCE: Duration = Duration::from_secs(3);
/// In milliseconds. Begin times and reservations go by whichever server leads.
const MOST_SKEW: u64 = 1000;

pub(super) async fn examine(config: &Config, report: &mut Report) {
    // An agent's own certificate is tried, which a client would pass over for the socket.
    let own = Credentials::load(&config.credentials).ok().filter(|_| config.data_dir.is_some());
    let client =
        own.map_or_else(|| Client::new(config), |own| Ok(Client::over(Endpoint::outgoing(&own)?, config)));
    let client = match client {
        Ok(client) => client,
        Err(error) => return report.fail("server", error, "check this host's network"),
    };
    // This learns of any servers that the config lacks.
    let status = match client.status().await {
        Err(refusal) if refusal.is_final() => return report.fail("server", refusal, IF_REFUSED),
        status => status.ok(),
    };
    let mut versions = BTreeSet::from([env!("CARGO_PKG_VERSION").to_owned()]);
    for server in client.servers() {
        versions.extend(probe(&client, &server, report).await);
    }
    if versions.len() > 1 {
        report.warn(
            "release",
            format_args!("there are several: {}", Vec::from_iter(versions).join(", ")),
            "install the same one everywhere; see docs/upgrading.md",
        );
    }
    if let Some(status) = &status {
        format_version(status, report);
    }
    if status.is_none_or(|status| status.leader.is_none()) {
        return report.fail(
            "quorum",
            "no server leads",
            "start more than half of the servers; docs/runbook.md says what to do if they are lost",
        );
    }
    report.ok("quorum", "a server leads");
    // A daemon's certificate does not permit this.
    let Ok(overview) = client.call(&ShowOverview).await else { return };
    let Counts { nodes, down, drained, quarantined, .. } = overview.counts;
    match down + drained {
        0 => report.ok("nodes", format_args!("all {nodes} are up")),
        _ => report.warn(
            "nodes",
            format_args!("of {nodes}, {down} are down and {drained} drained"),
            "`berth node list` gives the reasons",
        ),
    }
    if quarantined > 0 {
        report.warn(
            "ssd",
            format_args!("{quarantined} shares are in quarantine"),
            "see `berth quarantine list`",
        );
    }
}

fn format_version(status: &Status, report: &mut Report) {
    match (upgrade::pending(status), status.format_version) {
        (Some((detail, fix)), _) => report.warn("format", detail, fix),
        (None, Some(version)) => report.ok("format", format_args!("the cluster has version {version}")),
        (None, None) => {}
    }
}

/// Returns the server's release.
async fn probe(
    client: &Client,
    ServerAddress { id, address }: &ServerAddress,
    report: &mut Report,
) -> Option<String> {
    let peer = client.dialer().server(address);
    let probe = Probe { await_term_after: None };
    let timed = async {
        // The first call also shakes hands.
        peer.call(&probe, PATIENCE).await?;
        Ok::<_, RpcError>((berth_net::now().0, peer.call(&probe, PATIENCE).await?, berth_net::now().0))
    };
    let (sent, status, back) = match timed.await {
        Ok(answer) => answer,
        Err(error) => {
            let fix =
                if error.is_final() { IF_REFUSED } else { "start it, and let UDP through to that port" };
            report.fail("server", format_args!("{id}: {error}"), fix);
            return None;
        }
    };
    match status.trouble {
        Some(trouble) => report.fail("server", format_args!("{id}: {trouble}"), "see docs/runbook.md"),
        None => {
            report.ok("server", format_args!("{id} answers at {address} in {} ms", back.saturating_sub(sent)))
        }
    }
    // Its time was read between the two.
    let skew = sent.saturating_sub(status.now.0).max(status.now.0.saturating_sub(back));
    let detail = format!("server {id} differs from this host by {skew} ms");
    if skew > MOST_SKEW {
        report.warn("clock", detail, "run chrony or another NTP client on both")
    } else {
        report.ok("clock", detail)
    }
    Some(status.version)
}
