//! Who has been removed from the cluster, and so which certificates and join tokens are still valid. This
//! file also gives out server ids.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Ledger, Refusal, Reply, Response, Subject};
use crate::job::Outcome;
use crate::version::{NewIn, Since, Version};

/// The cluster's record of removed members and trusted certificate authorities.
///
/// Each removal begins a new membership epoch, and every certificate or join token names the epoch in which
/// it was issued. Comparing the two locks a member out without clocks or a list of certificates.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    /// The current membership epoch.
    epoch: u64,
    /// Each removed agent's name, with the first membership epoch whose certificates are valid for that name
    /// again.
    expelled: BTreeMap<String, u64>,
    /// The ids of removed servers, which are never given out again.
    retired: BTreeSet<u64>,
    /// The membership epoch that began when a server was last removed.
    last_retirement: u64,
    /// The highest server id that has been given out or set aside.
    last_server: u64,
    /// Each revoked admin's name, with the first membership epoch whose certificates are valid for that name
    /// again.
    #[serde(with = "Since::<2>")]
    revoked_admins: BTreeMap<String, u64>,
    /// The names under which admins have been issued certificates. The admin who founded the cluster is not
    /// listed.
    #[serde(with = "Since::<2>")]
    admins: BTreeSet<String>,
    /// Each server join token that has been used, with the id of the request that used it.
    #[serde(with = "Since::<2>")]
    used_tokens: BTreeMap<String, Uuid>,
    /// The certificates of the trusted authorities, newest first. It is empty until the original authority is
    /// replaced.
    #[serde(with = "Since::<2>")]
    authorities: Vec<Vec<u8>>,
}

/// A change to the cluster's members, or to the certificates that it trusts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    /// Removes the agent with this node name: its certificates stop being valid, and its node is lost.
    RemoveAgent(String),
    /// Removes the server with this id for good.
    RemoveServer(u64),
    /// Gives out a server id that is above this number, and above every id given out before.
    Number(u64),
    /// Makes sure that no server id up to this number is given out.
    Reserve(u64),
    /// Adds this text to the event log, to say who joined or who was turned away.
    Record(#[serde(with = "NewIn::<2>")] String),
    /// Marks a server join token as used by this request. It is refused if another request has used the
    /// token.
    UseToken(#[serde(with = "NewIn::<2>")] (String, Uuid)),
    /// Records that an admin certificate was issued under this name.
    NameAdmin(#[serde(with = "NewIn::<2>")] String),
    /// Revokes the admin certificates with this name, and the API tokens that were made with them.
    RevokeAdmin(#[serde(with = "NewIn::<2>")] String),
    /// Replaces the trusted authorities' certificates. It is refused unless the number is the current
    /// membership epoch.
    Trust(#[serde(with = "NewIn::<2>")] (u64, Vec<Vec<u8>>)),
}

impl Revocations {
    /// The current membership epoch, which new certificates and join tokens carry.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// Whether an agent's certificate or join token from membership epoch `epoch` is still valid for `name`.
    pub fn admits_agent(&self, name: &str, epoch: u64) -> bool {
        self.expelled.get(name).is_none_or(|&since| epoch >= since)
    }

    /// Whether an admin's certificate from membership epoch `epoch` is still valid for `name`.
    pub fn admits_admin(&self, name: &str, epoch: u64) -> bool {
        self.revoked_admins.get(name).is_none_or(|&since| epoch >= since)
    }

    pub fn admins(&self) -> &BTreeSet<String> {
        &self.admins
    }

    pub fn authorities(&self) -> &[Vec<u8>] {
        &self.authorities
    }

    /// A copy without the fields that format version `version` cannot store.
    pub fn limited_to(&self, version: Version) -> Self {
        let mut revocations = self.clone();
        if version < Version(2) {
            revocations.admins.clear();
            revocations.revoked_admins.clear();
            revocations.used_tokens.clear();
            revocations.authorities.clear();
        }
        revocations
    }

    pub fn admits_server(&self, id: u64) -> bool {
        !self.retired.contains(&id)
    }

    /// Whether a server join token from membership epoch `epoch` is still valid. Removing any server
    /// invalidates all earlier tokens, because the removed server may still have the one that it joined with.
    pub fn admits_new_server(&self, epoch: u64) -> bool {
        epoch >= self.last_retirement
    }

    /// Moves the membership epoch and the last server id forward after a restore, because later ones may have
    /// been issued since the backup was made.
    pub(super) fn skip_to(&mut self, epoch: u64, last_server: u64) {
        self.epoch = self.epoch.max(epoch);
        self.last_server = self.last_server.max(last_server);
    }

    /// Whether this server id has been given out or set aside.
    pub fn has_numbered(&self, id: u64) -> bool {
        (1..=self.last_server).contains(&id)
    }
}

impl Ledger {
    pub fn revocations(&self) -> &Revocations {
        &self.revocations
    }

    pub(super) fn change_members(&mut self, change: &MemberChange) -> Response {
        let revocations = &mut self.revocations;
        match *change {
            MemberChange::RemoveAgent(ref name) => {
                revocations.epoch += 1;
                revocations.expelled.insert(name.clone(), revocations.epoch);
                let Ok(node) = self.node_id(name) else { return Ok(Reply::Done) };
                for attempt in self.nodes.get(&node).map(|node| node.attempts.clone()).unwrap_or_default() {
                    let reason = format!("{name} was removed from the cluster");
                    self.set_outcome(attempt, Outcome::NodeLost, Some(reason));
                }
                self.lose_node(node);
            }
            MemberChange::RemoveServer(id) if revocations.retired.insert(id) => {
                revocations.epoch += 1;
                revocations.last_retirement = revocations.epoch;
                revocations.last_server = revocations.last_server.max(id);
            }
            MemberChange::RemoveServer(_) => {}
            MemberChange::Reserve(id) => revocations.last_server = revocations.last_server.max(id),
            MemberChange::Number(above) => {
                revocations.last_server = revocations.last_server.max(above).saturating_add(1);
                return Ok(Reply::Numbered(revocations.last_server));
            }
            MemberChange::Record(ref text) => self.event_log.record(Subject::Cluster, text.clone()),
            MemberChange::UseToken((ref token, request)) => {
                if *revocations.used_tokens.entry(token.clone()).or_insert(request) != request {
                    let why = "this token has been used; a server's works once, so ask for a new one";
                    return Err(Refusal::Invalid(why.into()));
                }
            }
            MemberChange::NameAdmin(ref name) => {
                revocations.admins.insert(name.clone());
                self.event_log.record(Subject::Cluster, format!("admin `{name}` was issued a certificate"));
            }
            MemberChange::RevokeAdmin(ref name) => {
                self.tokens.revoke_made_by(name);
                revocations.epoch += 1;
                revocations.revoked_admins.insert(name.clone(), revocations.epoch);
                self.event_log
                    .record(Subject::Cluster, format!("the certificates of admin `{name}` are revoked"));
            }
            MemberChange::Trust((epoch, ref authorities)) => {
                if epoch != revocations.epoch {
                    return Err(Refusal::Invalid(
                        "the cluster's members have just changed; try again".into(),
                    ));
                }
                revocations.epoch += 1;
                revocations.authorities.clone_from(authorities);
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
