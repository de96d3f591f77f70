//! API tokens, which authenticate HTTP requests, and the calls that manage them. Calls carry only a token's
//! hash, never its secret text.

use std::time::Duration;

use berth_sched::job::Uid;
use berth_sched::ledger::{ApiToken, TokenHash};
use berth_sched::version::NewIn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::view;
use crate::Role::{Admin, Server, User};
use crate::call;
use crate::transport::codec;

/// The default lifetime of an admin's API token and of a renewal: one year.
pub const DEFAULT_LIFETIME: Duration = Duration::from_secs(365 * 86_400);

/// The start of every API token, so that people and secret scanners can recognize one.
const PREFIX: &str = "berth_";

/// Makes a new API token, and returns its text and its hash. The text has 244 random bits, so an unsalted
/// hash is enough to protect it.
pub fn generate() -> (String, TokenHash) {
    let token = format!("{PREFIX}{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let hash = codec::digest(token.as_bytes());
    (token, hash)
}

/// Returns the hash of an API token, or `None` if the text lacks the prefix and so cannot be one.
pub fn hash(token: &str) -> Option<TokenHash> {
    token.starts_with(PREFIX).then(|| codec::digest(token.as_bytes()))
}

/// Registers an API token that the caller has generated. The reply is the token's id.
#[derive(Debug, Serialize, Deserialize)]
pub struct CreateApiToken {
    pub hash: TokenHash,
    pub name: String,
    /// The user that the token acts as.
    pub user: Uid,
    /// Whether the token has an admin's rights. Only an admin may ask for that.
    pub is_admin: bool,
    /// How long the token lasts. With `None`, an admin's token lasts for a year and a user's token never
    /// expires.
    pub lifetime: Option<Duration>,
}

call!(CreateApiToken, "create-token" -> u64, by Admin | User(_));

/// Revokes an API token.
#[derive(Debug, Serialize, Deserialize)]
pub struct RevokeApiToken {
    /// The request id, by which the ledger recognizes a retry.
    pub id: Uuid,
    pub user: Uid,
    /// The id of the token to revoke.
    pub token: u64,
}

call!(RevokeApiToken, "revoke-token" -> (), by Admin | User(_));

/// Makes an API token expire after `lifetime`, counted from now.
#[derive(Debug, Serialize, Deserialize)]
pub struct RenewApiToken {
    /// The id of the token to renew.
    #[serde(with = "NewIn::<2>")]
    pub token: u64,
    pub lifetime: Duration,
}

call!(RenewApiToken, "renew-token" -> (), by Admin | User(_));

/// Lists the API tokens that have not expired: a user's own, or for an admin everyone's.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListApiTokens;

call!(ListApiTokens, "tokens" -> Vec<view::Token>, by Admin | User(_));

/// Looks up an API token by its hash. The reply is `None` unless the token is valid. A server asks the
/// leader, because its own ledger may not have applied a revocation yet.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckApiToken(pub TokenHash);

call!(CheckApiToken, "check-token" -> Option<ApiToken>, by Server(_));
