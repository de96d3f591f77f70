//! `berth audit`: compares the servers' ledgers, the rack shards, and what the agents really run.

use std::process::ExitCode;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::servers::Audit;

use crate::cli::common::print::say;
use crate::cli::common::{Format, print, success_if};

/// Prints what the leader's audit found. The exit status is failure if there is any mismatch.
pub(crate) async fn run(client: &Client, format: Format) -> Result<ExitCode> {
    let audit = client.call(&Audit).await?;
    if format.json {
        print::json(&audit)?;
    } else {
        for skipped in &audit.skipped {
            say(format_args!("not checked: {skipped}"));
        }
        for mismatch in &audit.mismatches {
            print::line(print::plain(mismatch))?;
        }
        let verdict = match audit.mismatches.len() {
            0 => "clean".to_owned(),
            1 => "1 mismatch".to_owned(),
            count => format!("{count} mismatches"),
        };
        print::line(format_args!(
            "{verdict}: compared {} servers, {} shards and {} agents",
            audit.servers, audit.shards, audit.agents
        ))?;
    }
    Ok(success_if(audit.mismatches.is_empty()))
}
