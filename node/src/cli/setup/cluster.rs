//! `berth cluster`: lists its subcommands, and passes each to the file that carries it out.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use berth_net::config::Config;
use clap::Subcommand;

use super::admins::{AdminCommand, AuthorityCommand};
use super::init::Init;
use super::members::MemberCommand;
use super::servers::ServersCommand;
use crate::cli::common::client::{config_path, with_client};
use crate::daemon::block_on;

#[derive(Subcommand)]
pub(crate) enum ClusterCommand {
    Init(Init),
    /// Issue, renew and revoke admins' certificates
    #[command(subcommand)]
    Admin(AdminCommand),
    /// Replace the key of the certificate authority while the cluster runs
    #[command(subcommand)]
    Authority(AuthorityCommand),
    #[command(flatten)]
    Member(MemberCommand),
    #[command(flatten)]
    Servers(ServersCommand),
}

impl ClusterCommand {
    pub(crate) fn run(self, config: Option<&Path>) -> Result<ExitCode> {
        match self {
            Self::Init(init) => init.run().map(|()| ExitCode::SUCCESS),
            Self::Admin(command) => {
                block_on(command.run(&Config::load(config_path(config)?)?)).map(|()| ExitCode::SUCCESS)
            }
            Self::Authority(command) => {
                block_on(command.run(&Config::load(config_path(config)?)?)).map(|()| ExitCode::SUCCESS)
            }
            Self::Servers(command) => command.run(config_path(config)?),
            Self::Member(command) => with_client(config_path(config)?, async |client| {
                command.run(client).await.map(|()| ExitCode::SUCCESS)
            }),
        }
    }
}
