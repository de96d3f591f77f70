//! `berth token`: creates, lists, renews and revokes the API tokens that HTTP clients send.

use std::time::Duration;

use anyhow::{Result, ensure};
use berth_net::Client;
use berth_net::api::tokens;
use berth_net::api::tokens::{CreateApiToken, ListApiTokens, RenewApiToken, RevokeApiToken};
use berth_sched::job::Uid;
use berth_sched::text::units::parse_duration;
use clap::{Args, Subcommand};
use serde_json::json;
use uuid::Uuid;

use crate::cli::common::client::user;
use crate::cli::common::print::local_second;
use crate::cli::common::{Format, print, words};

#[derive(Subcommand)]
pub(crate) enum TokenCommand {
    /// Make a token and print it; it cannot be shown again
    Create(Create),
    /// Show your tokens; an admin sees everyone's
    List(Format),
    /// Make a token last longer
    Renew {
        /// The token's id, as `berth token list` shows it
        id: u64,
        /// How long the token works from now on [default: a year]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        expires: Option<Duration>,
    },
    /// End a token at once, on every server
    Revoke {
        /// The token's id, as `berth token list` shows it
        id: u64,
    },
}

#[derive(Args)]
pub(crate) struct Create {
    /// The user that the token acts as, by name or uid; only an admin may name another user [default: you]
    #[arg(short, long, value_parser = words::user)]
    user: Option<Uid>,
    /// Give the token an admin's rights
    #[arg(long)]
    admin: bool,
    /// How long the token works, such as 12h or 90d [default: a year for an admin's token, and otherwise
    /// until it is revoked]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    expires: Option<Duration>,
    /// A name that says what the token is for
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    format: Format,
}

impl TokenCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        match self {
            Self::Create(create) => create.run(client).await,
            Self::List(format) => list(client, format).await,
            Self::Renew { id: token, expires } => {
                let lifetime = expires.unwrap_or(tokens::DEFAULT_LIFETIME);
                ensure!(!lifetime.is_zero(), "--expires must be more than zero, or be left out");
                Ok(client.call(&RenewApiToken { token, lifetime }).await?)
            }
            Self::Revoke { id: token } => {
                Ok(client.call(&RevokeApiToken { id: Uuid::new_v4(), user: user(), token }).await?)
            }
        }
    }
}

impl Create {
    async fn run(self, client: &Client) -> Result<()> {
        ensure!(self.expires != Some(Duration::ZERO), "--expires must be more than zero, or be left out");
        let (token, hash) = tokens::generate();
        let name = self.name.unwrap_or_default();
        let user = self.user.unwrap_or_else(user);
        let call = CreateApiToken { hash, name, user, is_admin: self.admin, lifetime: self.expires };
        let id = client.call(&call).await?;
        if self.format.json {
            return Ok(print::json(&json!({ "id": id, "token": token }))?);
        }
        Ok(print::line(token)?)
    }
}

async fn list(client: &Client, format: Format) -> Result<()> {
    let tokens = client.call(&ListApiTokens).await?;
    if format.json {
        return Ok(print::json(&tokens)?);
    }
    let rows = tokens.into_iter().map(|token| {
        let user = words::user_name(token.user);
        let rights = if token.admin { "admin" } else { "user" };
        let expires = token.expires.map_or("never".into(), local_second);
        [token.id.to_string(), token.name, user, rights.into(), local_second(token.created), expires]
    });
    Ok(print::table(["ID", "NAME", "USER", "RIGHTS", "CREATED", "EXPIRES"], rows)?)
}
