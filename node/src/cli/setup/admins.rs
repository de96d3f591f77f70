//! `berth cluster admin` and `berth cluster authority`: admins' certificates, and the key that signs all certificates.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_net::api::joining::{IssueAdmin, MemberRef, RemoveMember, ReplaceAuthority, RetireAuthorities};
use berth_net::config::Config;
use berth_net::{Authority, CertIdentity, Client, Credentials, Endpoint, Key, Role};
use clap::Subcommand;
use uuid::Uuid;

use crate::cli::common::certificate::{own_credentials, renew, replace_own};
use crate::cli::say;

/// Of the certificate that `--authority` makes for one call.
const BRIEF_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub(crate) enum AdminCommand {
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
pub(crate) enum AuthorityCommand {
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
    pub(crate) async fn run(self, config: &Config) -> Result<()> {
        match self {
            Self::Issue { name, file, authority } => issue(config, name, &file, authority.as_deref()).await,
            Self::Renew => renew(&Client::new(config)?, config).await,
            Self::Revoke { name } => {
                let own = own_credentials(config)?;
                ensure!(
                    own.identity().admin_name() != name,
                    "your own certificate is `{name}`'s; issue yourself one under another name, and revoke with that"
                );
                let call = RemoveMember { id: Uuid::new_v4(), member: MemberRef::Admin(name) };
                Ok(Client::new(config)?.call(&call).await?)
            }
        }
    }
}

impl AuthorityCommand {
    pub(crate) async fn run(self, config: &Config) -> Result<()> {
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
            let identity = CertIdentity { label: Uuid::new_v4().to_string(), ..Role::Admin.into() };
            Authority::load(path)?.credentials(&identity.lasting(BRIEF_LIFETIME))?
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

fn forget_old_authorities(config: &Config) -> Result<()> {
    replace_own(config, &own_credentials(config)?.trusting_only_its_issuer())
}
