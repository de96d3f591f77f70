//! Lets tests and the simulation look at a [`ModelDisk`] in Raft's terms. The disk itself knows only bytes.

use std::collections::BTreeSet;

use berth_net::ServerId;
use berth_sched::ledger::Entry;
use openraft::EntryPayload;

use crate::disk::{Disk, Watcher};
use crate::proposer::Proposal;
use crate::{LogEntry, ModelDisk, snapshot, stored};

impl ModelDisk {
    /// Whether the snapshot, if there is one, and every synced entry can be read.
    pub fn is_intact(&self) -> bool {
        if let Ok(Some(file)) = self.snapshot()
            && snapshot::read(file.at(0)).is_err()
        {
            return false;
        }
        self.read_durable(|records| records.values().all(|record| stored::decode_entry(record).is_ok()))
    }

    /// Sets two callbacks. `on_append` gets each command once it is written to the log and before it is
    /// synced. `on_keep` is called just before a draft becomes the snapshot.
    pub fn watch(
        &self,
        on_append: impl Fn(&Entry) + Send + Sync + 'static,
        on_keep: impl Fn() + Send + Sync + 'static,
    ) {
        let on_record = move |record: &[u8]| {
            if let Ok(LogEntry { payload: EntryPayload::Normal(Proposal(entries)), .. }) =
                stored::decode_entry(record)
            {
                for entry in entries.iter() {
                    on_append(entry);
                }
            }
        };
        self.set_watcher(Watcher { on_append: Box::new(on_record), on_keep: Box::new(on_keep) });
    }

    /// Whether the entry with this index and term would survive a power cut, in the log or in the snapshot. A
    /// record or a snapshot that has been damaged since it was written counts as having the entry.
    pub fn has_durable_entry(&self, index: u64, term: u64) -> bool {
        let logged =
            self.read_durable(|records| records.get(&index).map(|record| stored::decode_entry(record)));
        let is_logged = match logged {
            None => false,
            Some(Ok(entry)) => entry.log_id.leader_id.term == term,
            Some(Err(_)) => true,
        };
        if is_logged {
            return true;
        }
        let Ok(Some(file)) = self.snapshot() else { return false };
        match snapshot::read_meta(file.at(0)) {
            Ok(meta) => snapshot::next_index(&meta) > index,
            Err(_) => true,
        }
    }

    /// The new set of voters from each change of membership after a log index, whether or not the change is
    /// synced or committed.
    pub fn voters_after(&self, index: u64) -> Vec<BTreeSet<ServerId>> {
        self.read_visible(|records| {
            let mut voter_sets = Vec::new();
            for (_, record) in records.range(index + 1..) {
                if let Ok(LogEntry { payload: EntryPayload::Membership(membership), .. }) =
                    stored::decode_entry(record)
                    && let Some(voters) = membership.get_joint_config().last()
                {
                    voter_sets.push(voters.clone());
                }
            }
            voter_sets
        })
    }
}
