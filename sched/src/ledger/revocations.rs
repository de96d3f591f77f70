//! Who has joined the cluster or been removed from it, and so whose certificates count.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Ledger, Refusal, Reply, Response, Subject};
use crate::job::Outcome;
use crate::version::{NewIn, Since, Version};

/// Each removal begins an epoch. A certificate or token names the epoch in which it was issued.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    epoch: u64,
    /// Each removed agent's name, with the first epoch in which it may be a member again.
    expelled: BTreeMap<String, u64>,
    /// A server's id is never given out again.
    retired: BTreeSet<u64>,
    last_retirement: u64,
    last_server: u64,
    /// Each revoked admin's name, with the first epoch in which a certificate for it counts again.
    #[serde(with = "Since::<2>")]
    revoked_admins: BTreeMap<String, u64>,
    /// The names under which admins have been issued certificates. The founder's is not among them.
    #[serde(with = "Since::<2>")]
    admins: BTreeSet<String>,
    /// Each server's token that has been used, with the request that used it.
    #[serde(with = "Since::<2>")]
    used_tokens: BTreeMap<String, Uuid>,
    /// The certificates of the trusted authorities, newest first. It is empty until the first is replaced.
    #[serde(with = "Since::<2>")]
    authorities: Vec<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    Expel(String),
    Retire(u64),
    /// Gives out a server id, above this one and any given before.
    Number(u64),
    /// Gives out none up to this one.
    Reserve(u64),
    /// Leaves an event that says who joined, or who was turned away.
    Record(#[serde(with = "NewIn::<2>")] String),
    /// Spends a server's token, unless another request has.
    UseToken(#[serde(with = "NewIn::<2>")] (String, Uuid)),
    NameAdmin(#[serde(with = "NewIn::<2>")] String),
    /// Ends the certificates under a name, and the tokens that were made with them.
    RevokeAdmin(#[serde(with = "NewIn::<2>")] String),
    /// Replaces the trusted authorities, unless the epoch has moved on from this one.
    Trust(#[serde(with = "NewIn::<2>")] (u64, Vec<Vec<u8>>)),
}

impl Revocations {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn admits_agent(&self, name: &str, epoch: u64) -> bool {
        self.expelled.get(name).is_none_or(|&since| epoch >= since)
    }

    pub fn admits_admin(&self, name: &str, epoch: u64) -> bool {
        self.revoked_admins.get(name).is_none_or(|&since| epoch >= since)
    }

    pub fn admins(&self) -> &BTreeSet<String> {
        &self.admins
    }

    pub fn authorities(&self) -> &[Vec<u8>] {
        &self.authorities
    }

    /// Without what a version cannot hold.
    pub fn limited_to(&self, version: Version) -> Self {
        let mut members = self.clone();
        if version < Version(2) {
            members.admins.clear();
            members.revoked_admins.clear();
            members.used_tokens.clear();
            members.authorities.clear();
        }
        members
    }

    pub fn admits_server(&self, id: u64) -> bool {
        !self.retired.contains(&id)
    }

    /// A removed server may still have the token that it came with.
    pub fn admits_new_server(&self, epoch: u64) -> bool {
        epoch >= self.last_retirement
    }

    /// Certificates may have been issued in epochs that a restored ledger never saw.
    pub(super) fn skip_to(&mut self, epoch: u64, last_server: u64) {
        (self.epoch, self.last_server) = (self.epoch.max(epoch), self.last_server.max(last_server));
    }

    pub fn has_numbered(&self, id: u64) -> bool {
        (1..=self.last_server).contains(&id)
    }
}

impl Ledger {
    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    pub(super) fn change_members(&mut self, change: &MemberChange) -> Response {
        let members = &mut self.revocations;
        match *change {
            MemberChange::Expel(ref name) => {
                members.epoch += 1;
                members.expelled.insert(name.clone(), members.epoch);
                let Ok(node) = self.node_id(name) else { return Ok(Reply::Done) };
                for attempt in self.nodes.get(&node).map(|node| node.attempts.clone()).unwrap_or_default() {
                    self.set_outcome(
                        attempt,
                        Outcome::NodeLost,
                        Some(format!("{name} was removed from the cluster")),
                    );
                }
                self.lose(node);
            }
            MemberChange::Retire(id) if members.retired.insert(id) => {
                members.epoch += 1;
                (members.last_retirement, members.last_server) = (members.epoch, members.last_server.max(id));
            }
            MemberChange::Retire(_) => {}
            MemberChange::Reserve(id) => members.last_server = members.last_server.max(id),
            MemberChange::Number(above) => {
                members.last_server = members.last_server.max(above).saturating_add(1);
                return Ok(Reply::Numbered(members.last_server));
            }
            MemberChange::Record(ref text) => self.event_log.record(Subject::Cluster, text.clone()),
            MemberChange::UseToken((ref token, request)) => {
                if *members.used_tokens.entry(token.clone()).or_insert(request) != request {
                    let why = "this token has been used; a server's works once, so ask for a new one";
                    return Err(Refusal::Invalid(why.into()));
                }
            }
            MemberChange::NameAdmin(ref name) => {
                members.admins.insert(name.clone());
                self.event_log.record(Subject::Cluster, format!("admin `{name}` was issued a certificate"));
            }
            MemberChange::RevokeAdmin(ref name) => {
                self.tokens.revoke_made_by(name);
                members.epoch += 1;
                members.revoked_admins.insert(name.clone(), members.epoch);
                self.event_log
                    .record(Subject::Cluster, format!("the certificates of admin `{name}` are revoked"));
            }
            MemberChange::Trust((epoch, ref authorities)) => {
                if epoch != members.epoch {
                    return Err(Refusal::Invalid(
                        "the cluster's members have just changed; try again".into(),
                    ));
                }
                members.epoch += 1;
                members.authorities.clone_from(authorities);
                let has_older = authorities.len() > 1;
                let text = if has_older {
                    "the authority has a new key"
                } else {
                    "the authority's old keys are retired"
                };
                self.event_log.record(Subject::Cluster, text);
            }
        }
        Ok(Reply::Done)
    }
}
