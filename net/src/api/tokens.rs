//! The tokens of the HTTP API, and the calls about them. No call carries more than a token's hash.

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

/// Of an admin's token that names none, and of a renewal.
pub const USUAL_LIFETIME: Duration = Duration::from_secs(365 * 86_400);

/// Lets people and scanners know a token when they see one.
const PREFIX: &str = "berth_";

/// It has 244 random bits, so a plain hash hides it.
pub fn generate() -> (String, TokenHash) {
    let token = format!("{PREFIX}{}{}", Uuid::new_v4().simple(), Uuid::new_v4().simple());
    let hash = codec::digest(token.as_bytes());
    (token, hash)
}

/// `None` if it cannot be a token.
pub fn hash(token: &str) -> Option<TokenHash> {
    token.starts_with(PREFIX).then(|| codec::digest(token.as_bytes()))
}

/// The reply is its id.
#[derive(Debug, Serialize, Deserialize)]
pub struct CreateToken {
    pub hash: TokenHash,
    pub name: String,
    pub user: Uid,
    pub is_admin: bool,
    pub lifetime: Option<Duration>,
}

call!(CreateToken, "create-token" -> u64, by Admin | User(_));

#[derive(Debug, Serialize, Deserialize)]
pub struct RevokeToken {
    pub id: Uuid,
    pub user: Uid,
    pub token: u64,
}

call!(RevokeToken, "revoke-token" -> (), by Admin | User(_));

/// Makes a token last for this long from now.
#[derive(Debug, Serialize, Deserialize)]
pub struct RenewToken {
    #[serde(with = "NewIn::<2>")]
    pub token: u64,
    pub lifetime: Duration,
}

call!(RenewToken, "renew-token" -> (), by Admin | User(_));

/// A user's own, or for an admin all.
#[derive(Debug, Serialize, Deserialize)]
pub struct ListTokens;

call!(ListTokens, "tokens" -> Vec<view::Token>, by Admin | User(_));

/// A server asks the leader, since its own ledger may not have heard of a revocation.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckToken(pub TokenHash);

call!(CheckToken, "check-token" -> Option<ApiToken>, by Server(_));
