//! `berth cluster`: the commands that operate the group of servers.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use berth_net::ServerId;
use berth_net::group::{StepDown, WhoLeads};
use clap::Subcommand;

use super::with_client;

#[derive(Subcommand)]
pub(super) enum GroupCommand {
    /// Hand the lead to another server
    StepDown {
        /// The successor [default: the most up-to-date voter]
        #[arg(long, value_name = "ID")]
        to: Option<ServerId>,
    },
}

impl GroupCommand {
    pub(super) fn run(self, config: &Path) -> Result<ExitCode> {
        let Self::StepDown { to } = self;
        with_client(config, async |client| {
            // Naming the leader keeps a retry from deposing its successor too.
            let wish = match to {
                Some(to) => StepDown::To(to),
                None => StepDown::From(client.call(&WhoLeads).await?),
            };
            println!("server {} leads", client.call(&wish).await?);
            Ok(ExitCode::SUCCESS)
        })
    }
}
