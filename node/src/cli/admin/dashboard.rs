//! `berth dashboard`: prints a link that signs its user in to the dashboard, with a new API token.

use std::time::Duration;

use anyhow::{Context, Result};
use berth_net::Client;
use berth_net::api::tokens;
use berth_net::api::tokens::CreateApiToken;
use clap::Args;

use crate::cli::common::client::user;
use crate::cli::common::print;

#[derive(Args)]
pub(crate) struct Dashboard {
    /// Give the token an admin's rights
    #[arg(long)]
    admin: bool,
}

impl Dashboard {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let url = client.status().await?.servers.into_iter().find_map(|server| server.url);
        let url = url.context(
            "no server answers HTTP; see `berth status`, and `http.listen` in the servers' configs",
        )?;
        let (token, hash) = tokens::generate();
        let name = "dashboard".into();
        let lifetime = Some(Duration::from_secs(12 * 3600));
        client.call(&CreateApiToken { hash, name, user: user(), is_admin: self.admin, lifetime }).await?;
        // A browser does not send a URL's fragment to the server, so no proxy logs the token.
        Ok(print::line(format_args!("{url}/#token={token}"))?)
    }
}
