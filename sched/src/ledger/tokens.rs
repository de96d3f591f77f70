//! The tokens of the HTTP API. Only their hashes are stored, so neither the log nor a backup reveals a token.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Ledger, Reply, Response};
use crate::job::Uid;
use crate::time::Timestamp;
use crate::version::{NewIn, Since};

const MAX_PER_USER: usize = 100;
/// The most unexpired API tokens in the cluster. Admin tokens may exceed it, so that users cannot lock admins
/// out.
const MAX_TOKENS: usize = 50_000;
const MAX_NAME: usize = 64;

/// The hash of an API token's secret text, by which the token is looked up.
pub type TokenHash = [u8; 16];

/// What the ledger stores about one API token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiToken {
    pub name: String,
    /// The user whom requests with this token act as. An admin token has one too, to own the jobs that it
    /// submits.
    pub user: Uid,
    pub is_admin: bool,
    pub created: Timestamp,
    pub expires: Timestamp,
    /// The name in the certificate of the admin who made the token, or `None` if no admin's certificate did.
    #[serde(with = "Since::<2>")]
    pub maker: Option<String>,
}

/// A change to the API tokens. The log stores it, so add new variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenChange {
    Create(TokenHash, ApiToken),
    /// Deletes a token. `caller` is the user who asks, or `None` for an admin, who may revoke any token.
    Revoke {
        id: u64,
        caller: Option<Uid>,
    },
    /// Sets a new expiry time for a token that has not expired. `caller` is the user who asks, or `None` for
    /// an admin.
    Renew {
        #[serde(with = "NewIn::<2>")]
        id: u64,
        caller: Option<Uid>,
        expires: Timestamp,
    },
}

/// All API tokens of the cluster. Snapshots store this type.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiTokens {
    /// The highest token id that has been given out.
    last_id: u64,
    /// Each token with its id. Expired tokens stay until the next token is created.
    by_hash: BTreeMap<TokenHash, (u64, ApiToken)>,
}

impl ApiToken {
    /// Whether `caller` may see, renew and revoke this token. An admin, given as `None`, may for any token. A
    /// user may only for their own tokens that are not admin tokens.
    pub fn is_in_reach_of(&self, caller: Option<Uid>) -> bool {
        caller.is_none_or(|caller| caller == self.user && !self.is_admin)
    }
}

impl ApiTokens {
    /// The token with this hash, or `None` if there is none or it has expired.
    pub fn find(&self, hash: &TokenHash, now: Timestamp) -> Option<&ApiToken> {
        self.by_hash.get(hash).map(|(_, token)| token).filter(|token| now < token.expires)
    }

    /// The tokens that have not expired, each with its id.
    pub fn live(&self, now: Timestamp) -> impl Iterator<Item = &(u64, ApiToken)> {
        self.by_hash.values().filter(move |(_, token)| now < token.expires)
    }

    /// Whether no token has ever been created, so that a snapshot needs no record of tokens.
    pub(super) fn is_unused(&self) -> bool {
        self.last_id == 0
    }

    pub(super) fn revoke_all(&mut self) {
        self.by_hash.clear();
    }

    pub(super) fn revoke_made_by(&mut self, admin: &str) {
        self.by_hash.retain(|_, (_, token)| token.maker.as_deref() != Some(admin));
    }

    fn check_new(&self, hash: &TokenHash, new: &ApiToken, now: Timestamp) -> Result<(), String> {
        let is_alike = |(_, old): &&(u64, ApiToken)| (old.user, old.is_admin) == (new.user, new.is_admin);
        if new.name.len() > MAX_NAME {
            Err(format!("a token's name may have {MAX_NAME} bytes"))
        } else if self.by_hash.contains_key(hash) {
            Err("that token exists already".into())
        } else if self.live(now).filter(is_alike).count() >= MAX_PER_USER {
            Err(format!("user {} has {MAX_PER_USER} tokens; revoke one first", new.user.0))
        } else if !new.is_admin && self.live(now).count() >= MAX_TOKENS {
            Err(format!("the cluster has {MAX_TOKENS} tokens; ask an admin to revoke some"))
        } else {
            Ok(())
        }
    }
}

impl Ledger {
    pub fn tokens(&self) -> &ApiTokens {
        &self.tokens
    }

    pub(super) fn change_tokens(&mut self, change: &TokenChange) -> Response {
        let tokens = &mut self.tokens;
        let now = self.now;
        match *change {
            TokenChange::Create(hash, ref token) => {
                tokens.check_new(&hash, token, now)?;
                tokens.by_hash.retain(|_, (_, old)| now < old.expires);
                tokens.last_id += 1;
                tokens.by_hash.insert(hash, (tokens.last_id, token.clone()));
                Ok(Reply::Numbered(tokens.last_id))
            }
            TokenChange::Renew { id, caller, expires } => {
                let mut live = tokens.by_hash.values_mut().filter(|(_, token)| now < token.expires);
                let found = live.find(|(token_id, token)| *token_id == id && token.is_in_reach_of(caller));
                let (_, token) = found.ok_or_else(|| no_such_token(id))?;
                token.expires = expires;
                Ok(Reply::Done)
            }
            TokenChange::Revoke { id, caller } => {
                let count = tokens.by_hash.len();
                tokens
                    .by_hash
                    .retain(|_, (token_id, token)| *token_id != id || !token.is_in_reach_of(caller));
                if tokens.by_hash.len() < count { Ok(Reply::Done) } else { Err(no_such_token(id).into()) }
            }
        }
    }
}

fn no_such_token(id: u64) -> String {
    format!("you have no token {id}; `berth token list` lists them")
}
