//! The admin's commands: `status`, `node`, `quarantine` and `audit`.

use std::process::ExitCode;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::resources::{ListNodes, ListQuarantine};
use berth_net::api::servers::Audit;
use berth_net::api::view::ServerRole;
use berth_sched::job::JobId;
use berth_sched::text::hostlist::compress;
use clap::Subcommand;

use crate::cli::common::client::control;
use crate::cli::common::print::{amounts, joined, number, or_blank, word};
use crate::cli::common::words::Hosts;
use crate::cli::common::{Format, print, success_if, upgrade};
use crate::cli::say;

#[derive(Subcommand)]
pub(crate) enum NodeCommand {
    /// Show each node's state and jobs
    List(Format),
    /// Give nodes no new work; their jobs run on
    Drain {
        #[arg(value_name = "HOSTLIST", required = true)]
        nodes: Vec<Hosts>,
        /// Shown in `berth node list`
        #[arg(long, default_value = "drained by an admin")]
        reason: String,
    },
    /// Vouch that silent nodes are off, so that their jobs may run elsewhere at once
    Dead {
        #[arg(value_name = "HOSTLIST", required = true)]
        nodes: Vec<Hosts>,
    },
    /// Take idle nodes out of the machine
    Remove {
        #[arg(value_name = "HOSTLIST", required = true)]
        nodes: Vec<Hosts>,
    },
    /// Let drained nodes take work again
    Undrain {
        #[arg(value_name = "HOSTLIST", required = true)]
        nodes: Vec<Hosts>,
    },
}

#[derive(Subcommand)]
pub(crate) enum QuarantineCommand {
    /// Show each quarantined share and why it is there
    List(Format),
    /// Free a job's quarantined shares; first make sure that nothing writes to them
    Free { job: JobId },
}

impl NodeCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let format = match self {
            Self::Drain { nodes, reason } => {
                return control(client, Action::Drain { nodes: Hosts::all(nodes), reason }).await;
            }
            Self::Dead { nodes } => return control(client, Action::DeclareDead(Hosts::all(nodes))).await,
            Self::Undrain { nodes } => return control(client, Action::Undrain(Hosts::all(nodes))).await,
            Self::Remove { nodes } => return control(client, Action::Remove(Hosts::all(nodes))).await,
            Self::List(format) => format,
        };
        let nodes = client.call(&ListNodes).await?;
        if format.json {
            return Ok(print::json(&nodes)?);
        }
        let rows = nodes.into_iter().map(|node| {
            let excess = (!node.overcommit.is_empty())
                .then(|| format!("overcommitted by {}", amounts(&node.overcommit)));
            [
                node.name,
                or_blank(node.rack),
                word(node.state),
                joined(&node.jobs),
                or_blank(node.reason.or(excess)),
            ]
        });
        Ok(print::table(["NODE", "RACK", "STATE", "JOBS", "REASON"], rows)?)
    }
}

impl QuarantineCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let format = match self {
            Self::Free { job } => return control(client, Action::FreeQuarantined(job)).await,
            Self::List(format) => format,
        };
        let shares = client.call(&ListQuarantine).await?;
        if format.json {
            return Ok(print::json(&shares)?);
        }
        let rows = shares
            .into_iter()
            .map(|share| [share.job.to_string(), share.rack, number(share.ssd), share.reason]);
        Ok(print::table(["JOB", "RACK", "SSD (GiB)", "REASON"], rows)?)
    }
}

/// Succeeds as long as some server answers.
pub(crate) async fn status(client: &Client, format: Format) -> Result<ExitCode> {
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
        match (upgrade::pending(&status), status.format_version) {
            (Some((detail, next)), _) => say(format_args!("{detail}; {next}")),
            (None, Some(version)) => say(format_args!("the cluster has format version {version}")),
            (None, None) => {}
        }
    }
    for server in status.servers.iter().filter(|_| !format.json) {
        for trouble in server.trouble.iter() {
            say(format_args!("server {}: {trouble}", server.id));
        }
    }
    let voters = || status.servers.iter().filter(|server| server.role != ServerRole::Learner);
    let total = voters().count();
    let answering = voters().filter(|server| server.role != ServerRole::Unreachable).count();
    let quorum = total / 2 + 1;
    let sound = voters().filter(|server| server.trouble.is_none()).count();
    match status.leader {
        Some(_) => {}
        None if sound >= quorum => say("no leader just now; an election is under way"),
        None if answering >= quorum => {
            say(format_args!("no quorum: {sound} of {total} servers can write, and {quorum} are needed"))
        }
        None => say(format_args!(
            "no quorum: {answering} of {total} servers answer, and {quorum} are needed; start the others"
        )),
    }
    Ok(success_if(status.term.is_some()))
}

pub(crate) async fn audit(client: &Client, format: Format) -> Result<ExitCode> {
    let audit = client.call(&Audit).await?;
    if format.json {
        print::json(&audit)?;
    } else {
        for skipped in audit.skipped.iter() {
            say(format_args!("not checked: {skipped}"));
        }
        audit.mismatches.iter().map(print::plain).try_for_each(print::line)?;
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
