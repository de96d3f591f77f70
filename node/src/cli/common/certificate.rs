//! Renewing the admin's certificate that a command uses.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_net::api::joining::Renew;
use berth_net::config::Config;
use berth_net::{Client, Credentials, Role};
use berth_sched::text::units::format_duration;
use rustix::fs::MetadataExt;
use uuid::Uuid;

use super::print::say;

/// How long a command that has finished its own work waits for its certificate to be renewed.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);

/// A failed renewal gets a warning only if the certificate expires within this time.
const WARNING_TIME: Duration = Duration::from_secs(30 * 86_400);

/// Loads the config's credentials, and fails unless they are an admin's.
pub(crate) fn admin_credentials(config: &Config) -> Result<Credentials> {
    let credentials = Credentials::load(&config.credentials).context("this needs an admin's certificate")?;
    ensure!(
        *credentials.role() == Role::Admin,
        "this needs an admin's certificate, and {} is not one",
        config.credentials.display()
    );
    Ok(credentials)
}

/// Has the leader issue a new certificate for the admin's present key, and saves it.
pub(crate) async fn renew(client: &Client, config: &Config) -> Result<()> {
    let old = admin_credentials(config)?;
    let issued = client.call(&Renew(old.key().public()?)).await?;
    let renewed = old.with(old.key().clone(), issued.certificate, issued.authorities)?;
    replace_credentials(config, &renewed)
}

/// Replaces the config's credentials file in one step. The file keeps its owner and mode, since a site may
/// have opened it to a Unix group of admins.
pub(crate) fn replace_credentials(config: &Config, renewed: &Credentials) -> Result<()> {
    let path = config.credentials.canonicalize()?;
    let old = path.metadata()?;
    let temporary = path.with_added_extension(Uuid::new_v4().simple().to_string());
    renewed.save(&temporary)?;
    let replaced = std::os::unix::fs::chown(&temporary, Some(old.uid()), Some(old.gid()))
        .and_then(|()| std::fs::set_permissions(&temporary, old.permissions()))
        .and_then(|()| std::fs::rename(&temporary, &path));
    if replaced.is_err() {
        let _ = std::fs::remove_file(&temporary);
    }
    replaced.with_context(|| format!("cannot replace {}", path.display()))
}

/// Renews an admin's certificate once half of its life is over.
pub(crate) async fn renew_if_due(client: &Client, config: &Config) {
    let left = admin_credentials(config).ok().and_then(|credentials| credentials.identity().time_left());
    let Some(left) = left.filter(|&left| left < config.certificates.admin_lifetime / 2) else { return };
    if let Ok(Err(error)) = tokio::time::timeout(RENEWAL_TIMEOUT, renew(client, config)).await
        && left < WARNING_TIME
    {
        let left = format_duration(Duration::from_secs(left.as_secs()));
        say(format_args!("your certificate expires in {left}, and was not renewed: {error:#}"));
    }
}
