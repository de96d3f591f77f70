//! The tokens of the HTTP API. Only their hashes are kept, so that neither a log nor a backup gives one away.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Ledger, Reply, Response};
use crate::job::Uid;
use crate::time::Timestamp;
use crate::version::{NewIn, Since};

const MOST_PER_USER: usize = 100;
/// Admins may go beyond it, so that users cannot lock them out.
const MOST: usize = 50_000;
const MAX_NAME: usize = 64;

pub type TokenHash = [u8; 16];

/// Stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiToken {
    pub name: String,
    /// An admin's jobs need a user too.
    pub user: Uid,
    pub is_admin: bool,
    pub created: Timestamp,
    pub expires: Timestamp,
    /// The name in the certificate of the admin who made it, if one did.
    #[serde(with = "Since::<2>")]
    pub maker: Option<String>,
}

/// Stored: add variants at the end.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum TokenChange {
    Create(TokenHash, ApiToken),
    /// An admin asks as nobody in particular.
    Revoke {
        id: u64,
        caller: Option<Uid>,
    },
    /// Sets when one that has not expired will.
    Renew {
        #[serde(with = "NewIn::<2>")]
        id: u64,
        caller: Option<Uid>,
        expires: Timestamp,
    },
}

/// Stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ApiTokens {
    last_id: u64,
    by_hash: BTreeMap<TokenHash, (u64, ApiToken)>,
}

impl ApiToken {
    /// Whether someone may see and revoke it.
    pub fn is_in_reach_of(&self, caller: Option<Uid>) -> bool {
        caller.is_none_or(|caller| caller == self.user && !self.is_admin)
    }
}

impl ApiTokens {
    /// Unless it has expired.
    pub fn find(&self, hash: &TokenHash, now: Timestamp) -> Option<&ApiToken> {
        self.by_hash.get(hash).map(|(_, token)| token).filter(|token| now < token.expires)
    }

    /// Those that have not expired, with their ids.
    pub fn live(&self, now: Timestamp) -> impl Iterator<Item = &(u64, ApiToken)> {
        self.by_hash.values().filter(move |(_, token)| now < token.expires)
    }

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
        } else if self.live(now).filter(is_alike).count() >= MOST_PER_USER {
            Err(format!("user {} has {MOST_PER_USER} tokens; revoke one first", new.user.0))
        } else if !new.is_admin && self.live(now).count() >= MOST {
            Err(format!("the cluster has {MOST} tokens; ask an admin to revoke some"))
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
                let found = live.find(|(own, token)| *own == id && token.is_in_reach_of(caller));
                let (_, token) = found.ok_or_else(|| no_such_token(id))?;
                token.expires = expires;
                Ok(Reply::Done)
            }
            TokenChange::Revoke { id, caller } => {
                let count = tokens.by_hash.len();
                tokens.by_hash.retain(|_, (own, token)| *own != id || !token.is_in_reach_of(caller));
                if tokens.by_hash.len() < count { Ok(Reply::Done) } else { Err(no_such_token(id).into()) }
            }
        }
    }
}

fn no_such_token(id: u64) -> String {
    format!("you have no token {id}; `berth token list` lists them")
}
