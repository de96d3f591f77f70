//! `berth status`: shows the servers, the leader and the rack shards. It works without a quorum.

use std::process::ExitCode;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::view::ServerRole;
use berth_sched::text::hostlist::compress;

use crate::cli::common::print::{or_blank, say, word};
use crate::cli::common::{Format, print, success_if, upgrade_notice};

/// Prints the servers, and explains a missing leader. The exit status is success as long as any server
/// answers.
pub(crate) async fn run(client: &Client, format: Format) -> Result<ExitCode> {
    let status = client.status().await?;
    if format.json {
        print::json(&status)?;
    } else {
        let rows = status.servers.iter().map(|server| {
            [
                server.id.to_string(),
                word(server.role),
                server.address.clone(),
                or_blank(server.url.as_ref()),
                or_blank(server.applied),
                or_blank(server.version.as_ref()),
                compress(&server.shards),
            ]
        });
        print::table(["SERVER", "ROLE", "ADDRESS", "HTTP", "APPLIED", "VERSION", "SHARDS"], rows)?;
        match (upgrade_notice::pending(&status), status.format_version) {
            (Some((detail, next)), _) => say(format_args!("{detail}; {next}")),
            (None, Some(version)) => say(format_args!("the cluster has format version {version}")),
            (None, None) => {}
        }
        for server in &status.servers {
            if let Some(trouble) = &server.trouble {
                say(format_args!("server {}: {trouble}", server.id));
            }
        }
    }
    let voters = || status.servers.iter().filter(|server| server.role != ServerRole::Learner);
    let total = voters().count();
    let answering = voters().filter(|server| server.role != ServerRole::Unreachable).count();
    let quorum = total / 2 + 1;
    let writable = voters().filter(|server| server.trouble.is_none()).count();
    match status.leader {
        Some(_) => {}
        None if writable >= quorum => say("no leader just now; an election is under way"),
        None if answering >= quorum => {
            say(format_args!("no quorum: {writable} of {total} servers can write, and {quorum} are needed"))
        }
        None => say(format_args!(
            "no quorum: {answering} of {total} servers answer, and {quorum} are needed; start the others"
        )),
    }
    Ok(success_if(status.term.is_some()))
}
