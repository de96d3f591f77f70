//! `berth cluster`: the commands that operate the group of servers.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use berth_net::ServerId;
use berth_net::group::StepDown;
use clap::Subcommand;

use super::with_client;

#[derive(Subcommand)]
pub(super) enum GroupCommand {
    /// Hand the lead to another server
    StepDown {
        #[arg(long, value_name = "ID")]
        to: ServerId,
    },
}

impl GroupCommand {
    pub(super) fn run(self, config: &Path) -> Result<ExitCode> {
        let Self::StepDown { to } = self;
        with_client(config, async |client| {
            Ok(client.call(&StepDown { to }).await.map(|()| ExitCode::SUCCESS)?)
        })
    }
}
