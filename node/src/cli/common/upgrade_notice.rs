//! What `berth status` and `berth doctor` say about an upgrade that has been begun and not finished.

use berth_net::ServerId;
use berth_net::api::view::Status;

/// A phrase for each of these servers, saying that it has not been upgraded.
pub(crate) fn describe_outdated(servers: &[ServerId]) -> Vec<String> {
    servers.iter().map(|id| format!("server {id} runs an older release")).collect()
}

/// If an upgrade is pending, returns a description of what it waits for, and the next step for the admin.
pub(crate) fn pending(status: &Status) -> Option<(String, &'static str)> {
    if !status.upgrade_pending {
        return None;
    }
    let current = status.format_version?;
    let newest = status.servers.iter().filter_map(|server| server.newest_format_version).max()?;
    let mut obstacles = describe_outdated(&status.servers_before(newest));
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
