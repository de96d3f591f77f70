//! `berth cluster`: the commands that operate the group of servers.

mod backup;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use berth_net::api::cluster::{StepDown, WhoLeads};
use berth_net::{Client, ServerId};
use clap::Subcommand;

use crate::cli::common::client::with_client;
use crate::cli::common::{print, upgrade};
use crate::daemon::block_on;

#[derive(Subcommand)]
pub(crate) enum ServersCommand {
    /// Hand the lead to another server
    StepDown {
        /// The successor [default: the most up-to-date voter]
        #[arg(long, value_name = "ID")]
        to: Option<ServerId>,
    },
    /// Raise the cluster's format version, once every server and agent runs the new release
    ///
    /// Until then, any of them can go back to the old release. Afterwards the only way back is an earlier backup.
    Upgrade,
    /// Write a copy of the ledger to a file, while the cluster runs
    Backup { file: PathBuf },
    /// Start the cluster anew from a backup, on a stopped server with an empty data directory
    ///
    /// Name that server's config with --config. It prints the ids of the jobs that it holds.
    Restore {
        file: PathBuf,
        #[command(flatten)]
        choices: backup::Choices,
    },
    /// Start the cluster anew from one stopped server's data, when most servers are lost for good
    ///
    /// Name that server's config with --config. It prints the ids of the jobs that it holds.
    Recover {
        #[command(flatten)]
        choices: backup::Choices,
        /// Do it; without this, only say what the server has
        #[arg(long)]
        yes: bool,
    },
}

impl ServersCommand {
    pub(crate) fn run(self, config: &Path) -> Result<ExitCode> {
        let done = |result: Result<()>| result.map(|()| ExitCode::SUCCESS);
        match self {
            Self::StepDown { to } => with_client(config, async |client| done(step_down(client, to).await)),
            Self::Upgrade => with_client(config, async |client| done(upgrade::run(client).await)),
            Self::Backup { file } => {
                with_client(config, async |client| done(backup::back_up(client, &file).await))
            }
            Self::Restore { file, choices } => done(block_on(backup::restore(config, &file, choices))),
            Self::Recover { choices, yes } => done(block_on(backup::recover(config, choices, yes))),
        }
    }
}

async fn step_down(client: &Client, to: Option<ServerId>) -> Result<()> {
    // Naming the leader keeps a retry from deposing its successor too.
    let wish = match to {
        Some(to) => StepDown::To(to),
        None => StepDown::From(client.call(&WhoLeads).await?),
    };
    Ok(print::line(format!("server {} leads", client.call(&wish).await?))?)
}
