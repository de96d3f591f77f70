//! Renewing the admin's certificate that a command uses.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_net::api::joining::Renew;
use berth_net::config::Config;
use berth_net::{Client, Credentials, Role};
use berth_sched::text::units::format_duration;
use rustix::fs::MetadataExt;
use uuid::Uuid;

use crate::cli::say;

/// How long a command that has done its own work waits for a renewal.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);

/// A certificate that cannot be renewed is worth a warning from this long before its end.
const WARNING_TIME: Duration = Duration::from_secs(30 * 86_400);

pub(crate) fn own_credentials(config: &Config) -> Result<Credentials> {
    let own = Credentials::load(&config.credentials).context("this needs an admin's certificate")?;
    ensure!(
        *own.role() == Role::Admin,
        "this needs an admin's certificate, and {} is not one",
        config.credentials.display()
    );
    Ok(own)
}

pub(crate) async fn renew(client: &Client, config: &Config) -> Result<()> {
    let old = own_credentials(config)?;
    let issued = client.call(&Renew(old.key().public()?)).await?;
    let fresh = old.with(old.key().clone(), issued.certificate, issued.authorities)?;
    replace_own(config, &fresh)
}

/// The file keeps its owner and mode, since a site may have opened it to a group of admins.
pub(crate) fn replace_own(config: &Config, fresh: &Credentials) -> Result<()> {
    let path = config.credentials.canonicalize()?;
    let old = path.metadata()?;
    let draft = path.with_added_extension(Uuid::new_v4().simple().to_string());
    fresh.save(&draft)?;
    let replaced = std::os::unix::fs::chown(&draft, Some(old.uid()), Some(old.gid()))
        .and_then(|()| std::fs::set_permissions(&draft, old.permissions()))
        .and_then(|()| std::fs::rename(&draft, &path));
    if replaced.is_err() {
        let _ = std::fs::remove_file(&draft);
    }
    replaced.with_context(|| format!("cannot replace {}", path.display()))
}

/// Renews an admin's certificate once half of its life is over.
pub(crate) async fn renew_if_due(client: &Client, config: &Config) {
    let left = own_credentials(config).ok().and_then(|own| own.identity().time_left());
    let Some(left) = left.filter(|&left| left < config.certificates.admin_lifetime / 2) else { return };
    if let Ok(Err(error)) = tokio::time::timeout(RENEWAL_TIMEOUT, renew(client, config)).await
        && left < WARNING_TIME
    {
        let left = format_duration(Duration::from_secs(left.as_secs()));
        say(format_args!("your certificate expires in {left}, and was not renewed: {error:#}"));
    }
}
