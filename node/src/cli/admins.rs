//! `berth cluster admin` and `berth cluster authority`: admins' certificates, and the key that signs all certificates.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use berth_net::config::Config;
use berth_net::joining::{Expel, IssueAdmin, Leaver, Renew, ReplaceAuthority, RetireAuthorities};
use berth_net::{Authority, Badge, Client, Credentials, Endpoint, Key, Role};
use berth_sched::text::units::format_duration;
use clap::Subcommand;
use uuid::Uuid;

use super::say;

/// Of the certificate that `--authority` makes for one call.
const BRIEF_LIFETIME: Duration = Duration::from_secs(60);

/// How long a command that has done its own work waits for a renewal.
const RENEWAL_TIMEOUT: Duration = Duration::from_secs(1);

/// A certificate that cannot be renewed is worth a warning from this long before its end.
const WARNING_TIME: Duration = Duration::from_secs(30 * 86_400);

#[derive(Subcommand)]
pub(super) enum AdminCommand {
    /// Write a new key and certificate for an admin
    Issue {
        /// Whose it is; it is revoked by this name
        name: String,
        /// The file to write, which a client's config names as `credentials`
        file: PathBuf,
        /// Use a server's copy of the authority in place of your own certificate, as when that has expired
        #[arg(long, value_name = "FILE")]
        authority: Option<PathBuf>,
    },
    /// Renew your own certificate now; any command does so once half of its life is over
    Renew,
    /// End every certificate that has been issued under a name, and the HTTP tokens made with them; the founder's is `admin`
    Revoke { name: String },
}

#[derive(Subcommand)]
pub(super) enum AuthorityCommand {
    /// Give the authority a new key; servers and agents then renew their certificates by themselves
    Replace,
    /// Stop trusting the old key; first have every other admin run `berth cluster admin renew`
    Retire {
        /// Go ahead although some servers or nodes have not renewed; they must then join again
        #[arg(long)]
        force: bool,
    },
}

impl AdminCommand {
    pub(super) async fn run(self, config: &Config) -> Result<()> {
        match self {
            Self::Issue { name, file, authority } => issue(config, name, &file, authority.as_deref()).await,
            Self::Renew => renew(&Client::new(config)?, config).await,
            Self::Revoke { name } => {
                let own = own_credentials(config)?;
                ensure!(
                    own.badge().admin_name() != name,
                    "your own certificate is `{name}`'s; issue yourself one under another name, and revoke with that"
                );
                let call = Expel { id: Uuid::new_v4(), member: Leaver::Admin(name) };
                Ok(Client::new(config)?.call(&call).await?)
            }
        }
    }
}

impl AuthorityCommand {
    pub(super) async fn run(self, config: &Config) -> Result<()> {
        let client = Client::new(config)?;
        let Self::Retire { force } = self else {
            client.call(&ReplaceAuthority(())).await?;
            say("the old key is trusted until `berth cluster authority retire`");
            return Ok(());
        };
        // The first call fails until the leader has the new key, and so signs with it.
        client.call(&RetireAuthorities { force, is_trial: true }).await?;
        renew(&client, config).await?;
        Client::new(config)?.call(&RetireAuthorities { force, is_trial: false }).await?;
        forget_old_authorities(config)
    }
}

async fn issue(config: &Config, name: String, file: &Path, authority: Option<&Path>) -> Result<()> {
    let own = match authority {
        Some(path) => {
            let badge = Badge { label: Uuid::new_v4().to_string(), ..Role::Admin.into() };
            Authority::load(path)?.credentials(&badge.lasting(BRIEF_LIFETIME))?
        }
        None => own_credentials(config)?,
    };
    let is_admins = || Credentials::load(file).is_ok_and(|old| *old.role() == Role::Admin);
    ensure!(!file.exists() || is_admins(), "{} is in the way; choose another file", file.display());
    let key = Key::generate()?;
    let client = Client::over(Endpoint::outgoing(&own)?, config);
    let issued = client.call(&IssueAdmin { name, key: key.public()? }).await?;
    Ok(own.with(key, issued.certificate, issued.authorities)?.save(file)?)
}

fn own_credentials(config: &Config) -> Result<Credentials> {
    let own = Credentials::load(&config.credentials).context("this needs an admin's certificate")?;
    ensure!(
        *own.role() == Role::Admin,
        "this needs an admin's certificate, and {} is not one",
        config.credentials.display()
    );
    Ok(own)
}

async fn renew(client: &Client, config: &Config) -> Result<()> {
    let old = own_credentials(config)?;
    let issued = client.call(&Renew(old.key().public()?)).await?;
    let fresh = old.with(old.key().clone(), issued.certificate, issued.authorities)?;
    replace_own(config, &fresh)
}

fn forget_old_authorities(config: &Config) -> Result<()> {
    replace_own(config, &own_credentials(config)?.trusting_only_its_issuer())
}

/// The file keeps its owner and mode, since a site may have opened it to a group of admins.
fn replace_own(config: &Config, fresh: &Credentials) -> Result<()> {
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
pub(super) async fn renew_if_due(client: &Client, config: &Config) {
    let left = own_credentials(config).ok().and_then(|own| own.badge().time_left());
    let Some(left) = left.filter(|&left| left < config.certificates.admin_lifetime / 2) else { return };
    if let Ok(Err(error)) = tokio::time::timeout(RENEWAL_TIMEOUT, renew(client, config)).await
        && left < WARNING_TIME
    {
        let left = format_duration(Duration::from_secs(left.as_secs()));
        say(format_args!("your certificate expires in {left}, and was not renewed: {error:#}"));
    }
}
