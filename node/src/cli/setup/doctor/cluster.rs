//! The checks that `berth doctor` makes of the servers, as this host reaches them.

use std::collections::BTreeSet;
use std::time::Duration;

use berth_net::api::overview::{Counts, ShowOverview};
use berth_net::api::servers::Probe;
use berth_net::api::view::Status;
use berth_net::config::{Config, ServerAddress};
use berth_net::{Client, Credentials, Endpoint, RpcError};

use super::Report;
use crate::cli::common::upgrade_notice;

/// The fix to suggest when a server refuses a call.
const IF_REFUSED: &str =
    "run this as a user of the cluster, and check the clocks; failing that, join again with a new token";
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
/// The largest clock difference that gets no warning, in milliseconds. It matters because begin times and
/// reservations follow the clock of whichever server leads.
const MAX_SKEW_MS: u64 = 1000;

/// Checks each server, their releases, the quorum and the nodes.
pub(super) async fn examine(config: &Config, report: &mut Report) {
    // For a daemon's config, this tries the daemon's own certificate. An ordinary client would use an agent's
    // socket instead, and so leave the certificate untested.
    let client = match Credentials::load(&config.credentials) {
        Ok(credentials) if config.data_dir.is_some() => {
            Endpoint::outgoing(&credentials).map(|endpoint| Client::over(endpoint, config))
        }
        _ => Client::new(config),
    };
    let client = match client {
        Ok(client) => client,
        Err(error) => return report.fail("server", error, "check this host's network"),
    };
    // Asking for the status also teaches the client any servers that the config lacks.
    let status = match client.status().await {
        Err(refusal) if refusal.is_final() => return report.fail("server", refusal, IF_REFUSED),
        status => status.ok(),
    };
    let mut versions = BTreeSet::from([env!("CARGO_PKG_VERSION").to_owned()]);
    for server in client.servers() {
        if let Some(version) = probe(&client, &server, report).await {
            versions.insert(version);
        }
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
    // A daemon's certificate may not ask for the overview. The remaining checks are then skipped.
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
    match (upgrade_notice::pending(status), status.format_version) {
        (Some((detail, fix)), _) => report.warn("format", detail, fix),
        (None, Some(version)) => report.ok("format", format_args!("the cluster has version {version}")),
        (None, None) => {}
    }
}

/// Checks one server's health and clock. Returns the release that it runs, or `None` if it does not answer.
async fn probe(
    client: &Client,
    ServerAddress { id, address }: &ServerAddress,
    report: &mut Report,
) -> Option<String> {
    let peer = client.dialer().server(address);
    let probe = Probe { await_term_after: None };
    let timed = async {
        // The first call includes the TLS handshake, so only the second is timed.
        peer.call(&probe, PROBE_TIMEOUT).await?;
        let sent = berth_net::now().0;
        let status = peer.call(&probe, PROBE_TIMEOUT).await?;
        Ok::<_, RpcError>((sent, status, berth_net::now().0))
    };
    let (sent, status, received) = match timed.await {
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
        None => report
            .ok("server", format_args!("{id} answers at {address} in {} ms", received.saturating_sub(sent))),
    }
    // The server read its clock between `sent` and `received`, so only a time outside that range is skew.
    let skew = sent.saturating_sub(status.now.0).max(status.now.0.saturating_sub(received));
    let detail = format!("server {id} differs from this host by {skew} ms");
    if skew > MAX_SKEW_MS {
        report.warn("clock", detail, "run chrony or another NTP client on both")
    } else {
        report.ok("clock", detail)
    }
    Some(status.version)
}
