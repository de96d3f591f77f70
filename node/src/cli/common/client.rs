//! Finding the config, and calling the cluster from a command.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use berth_net::Client;
use berth_net::api::control::{Action, Control};
use berth_net::config::Config;
use berth_sched::job::Uid;
use uuid::Uuid;

use crate::daemon::block_on;

const DEFAULT_CONFIG: &str = "/etc/berth/berth.toml";

/// The config that `--config` or `BERTH_CONFIG` named, or else the system's default one if it exists.
pub(crate) fn config_path(named: Option<&Path>) -> Result<&Path> {
    if let Some(named) = named {
        return Ok(named);
    }
    let default = Path::new(DEFAULT_CONFIG);
    ensure!(
        default.exists(),
        "no cluster is configured; run inside `berth start`, or name a config with --config or BERTH_CONFIG"
    );
    Ok(default)
}

/// Runs a command's work with a client of the cluster. If the work succeeds, this also renews an admin's
/// certificate that is due.
pub(crate) fn with_client(
    config: &Path,
    work: impl AsyncFnOnce(&Client) -> Result<ExitCode>,
) -> Result<ExitCode> {
    block_on(async {
        let config = Config::load(config)?;
        let client = Client::new(&config)?;
        let result = work(&client).await;
        if result.is_ok() {
            super::certificate::renew_if_due(&client, &config).await;
        }
        client.dialer().close();
        // Yielding lets the packets that close the connections be sent, so that the servers drop them at
        // once.
        tokio::task::yield_now().await;
        result
    })
}

/// This process's effective user.
pub(crate) fn user() -> Uid {
    Uid(rustix::process::geteuid().as_raw())
}

/// Asks the leader to carry out an action as this process's user.
pub(crate) async fn control(client: &Client, action: Action) -> Result<()> {
    Ok(client.call(&Control { id: Uuid::new_v4(), user: user(), action }).await?)
}
