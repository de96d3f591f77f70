//! Who has been removed from the cluster, and so whose certificates no longer count.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Ledger, Reply};
use crate::job::Outcome;

/// Each removal begins an epoch. A certificate or token names the epoch in which it was issued.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Members {
    epoch: u64,
    /// Each removed agent's name, with the first epoch in which it may be a member again.
    expelled: BTreeMap<String, u64>,
    /// A server's id is never given out again.
    retired: BTreeSet<u64>,
    last_retirement: u64,
    last_server: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MemberChange {
    Expel(String),
    Retire(u64),
    /// Gives out a server id, above this one and any given before.
    Number(u64),
    /// Gives out none up to this one.
    Reserve(u64),
}

impl Members {
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn admits_agent(&self, name: &str, epoch: u64) -> bool {
        self.expelled.get(name).is_none_or(|&since| epoch >= since)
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
    pub fn members(&self) -> &Members {
        &self.members
    }

    pub(super) fn change_members(&mut self, change: &MemberChange) -> Reply {
        let members = &mut self.members;
        match *change {
            MemberChange::Expel(ref name) => {
                members.epoch += 1;
                members.expelled.insert(name.clone(), members.epoch);
                let Ok(node) = self.node_id(name) else { return Reply::Done };
                for attempt in self.nodes.get(&node).map(|node| node.attempts.clone()).unwrap_or_default() {
                    self.conclude(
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
                return Reply::Numbered(members.last_server);
            }
        }
        Reply::Done
    }
}
