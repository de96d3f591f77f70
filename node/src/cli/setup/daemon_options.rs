//! How `berth server` and `berth agent` find their config, and join a cluster before they first start.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use clap::Args;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::daemon_files::SYSTEM_DIR;
use super::joining::{Joining, NodeOptions};
use crate::cli::common::client::config_path;
use crate::daemon::Daemon;

/// The flags that `berth server` and `berth agent` share.
#[derive(Args)]
pub(crate) struct DaemonOptions {
    #[command(flatten)]
    joining: Joining,
    /// Stop when the parent process ends
    #[arg(long, hide = true)]
    pub(crate) end_with_parent: bool,
}

impl DaemonOptions {
    /// Joins the cluster if asked to, and then opens the daemon's config and data directory. `node` is `None`
    /// for a server. After a join this does not return: the process exits, or replaces itself.
    pub(crate) fn start(&self, named: Option<&Path>, node: Option<&NodeOptions>) -> Result<Daemon> {
        set_parent_process_death_signal(if self.end_with_parent { Some(Signal::TERM) } else { None })?;
        let daemon = if node.is_some() { "agent" } else { "server" };
        let default = Path::new(SYSTEM_DIR).join(format!("{daemon}.toml"));
        let config = if named.is_none() && (default.exists() || self.joining.is_asked()) {
            &default
        } else {
            config_path(named)?
        };
        if !self.joining.is_asked() {
            return Daemon::start(config, self.joining.settings());
        }
        self.joining.run(config, node)?;
        if self.joining.join_only {
            std::process::exit(0);
        }
        // Every user of the host can read a process's arguments, so the daemon starts again without the join
        // token.
        let mut restart = Command::new(std::env::current_exe()?);
        restart.arg(daemon).arg("--config").arg(config).env_remove("BERTH_JOIN");
        for setting in self.joining.settings() {
            restart.arg(format!("--set={setting}"));
        }
        if self.end_with_parent {
            restart.arg("--end-with-parent");
        }
        Err(restart.exec()).context("cannot start the daemon")
    }
}
