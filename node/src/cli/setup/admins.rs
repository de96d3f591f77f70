//! `berth cluster admin` and `berth cluster authority`: admins' certificates, and the key that signs all
//! certificates.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use berth_net::api::joining::{IssueAdmin, MemberRef, RemoveMember, ReplaceAuthority, RetireAuthorities};
use berth_net::config::Config;
use berth_net::{Authority, CertIdentity, Client, Credentials, Endpoint, Key, Role};
use clap::Subcommand;
use uuid::Uuid;

use crate::cli::common::certificate::{admin_credentials, renew, replace_credentials};
use crate::cli::common::print::say;

/// The lifetime of the certificate that `--authority` makes, which is used for a single call.
const BRIEF_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Subcommand)]
pub(crate) enum AdminCommand {
    /// Write a new key and certificate for an admin
    Issue {
        /// The admin's name, by which the certificate can be revoked
        name: String,
        /// The file to write, which a client's config names as `credentials`
        file: PathBuf,
        /// Sign in with a server's copy of the certificate authority, in place of your own certificate, as
        /// when yours has expired
        #[arg(long, value_name = "FILE")]
        authority: Option<PathBuf>,
    },
    /// Renew your own certificate now; any command does so once half of its life is over
    Renew,
    /// Revoke every certificate that has been issued under a name, and the HTTP tokens made with them; the
    /// cluster's first admin is named `admin`
    Revoke { name: String },
}

#[derive(Subcommand)]
pub(crate) enum AuthorityCommand {
    /// Give the authority a new key; servers and agents then renew their certificates by themselves
    Replace,
    /// Stop trusting the old key; first have every other admin run `berth cluster admin renew`
    Retire {
        /// Go ahead although some servers or nodes have not renewed their certificates; they must then join
        /// again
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
                let caller = admin_credentials(config)?;
                ensure!(
                    caller.identity().admin_name() != name,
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
        // The dry run fails until the leader has the new key. Once it passes, the renewal is sure to be signed
        // with that key, so this admin is not locked out when the old key is retired.
        client.call(&RetireAuthorities { force, is_dry_run: true }).await?;
        renew(&client, config).await?;
        Client::new(config)?.call(&RetireAuthorities { force, is_dry_run: false }).await?;
        forget_old_authorities(config)
    }
}

/// Makes a key, has the leader issue an admin's certificate for it, and writes both to `file`. That file may
/// replace only another admin's credentials.
async fn issue(config: &Config, name: String, file: &Path, authority: Option<&Path>) -> Result<()> {
    let caller = match authority {
        Some(path) => {
            let identity = CertIdentity { label: Uuid::new_v4().to_string(), ..Role::Admin.into() };
            Authority::load(path)?.credentials(&identity.lasting(BRIEF_LIFETIME))?
        }
        None => admin_credentials(config)?,
    };
    let has_admin_credentials = || Credentials::load(file).is_ok_and(|old| *old.role() == Role::Admin);
    ensure!(
        !file.exists() || has_admin_credentials(),
        "{} is in the way; choose another file",
        file.display()
    );
    let key = Key::generate()?;
    let client = Client::over(Endpoint::outgoing(&caller)?, config);
    let issued = client.call(&IssueAdmin { name, key: key.public()? }).await?;
    Ok(caller.with(key, issued.certificate, issued.authorities)?.save(file)?)
}

fn forget_old_authorities(config: &Config) -> Result<()> {
    replace_credentials(config, &admin_credentials(config)?.trusting_only_its_issuer())
}
