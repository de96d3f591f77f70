//! Finding the config, and calling the cluster from a command.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use berth_net::Client;
use berth_net::api::control::{Action, Control};
use berth_net::config::Config;
use berth_sched::job::Uid;
use uuid::Uuid;

use crate::daemon::block_on;

const DEFAULT_CONFIG: &str = "/etc/berth/berth.toml";

pub(crate) fn config_path(named: Option<&Path>) -> Result<&Path> {
    let default = Path::new(DEFAULT_CONFIG);
    let missing =
        "no cluster is configured; run inside `berth start`, or name a config with --config or BERTH_CONFIG";
    named.or(default.exists().then_some(default)).context(missing)
}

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
        // Lets the goodbye leave, so that the servers drop these connections now.
        tokio::task::yield_now().await;
        result
    })
}

pub(crate) fn user() -> Uid {
    Uid(rustix::process::geteuid().as_raw())
}

pub(crate) async fn control(client: &Client, action: Action) -> Result<()> {
    Ok(client.call(&Control { id: Uuid::new_v4(), user: user(), action }).await?)
}
