//! Decides which server hosts which rack shard.

use berth_net::ServerId;
use berth_sched::graph::ShardId;
use serde::{Deserialize, Serialize};

/// All the servers, and those of them that can host shards now.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShardAssignment {
    pub(crate) members: Vec<ServerId>,
    pub(crate) live: Vec<ServerId>,
}

impl ShardAssignment {
    /// The server that hosts a shard, or `None` for shard 0, which is above the racks and stays with the
    /// allocator. Each shard has a home server, and only the shards of a dead server move, spread evenly over
    /// the live ones.
    pub(crate) fn host(&self, shard: ShardId) -> Option<ServerId> {
        let number = shard.index().checked_sub(1)?;
        let home = self.members[number.checked_rem(self.members.len())?];
        let fallback =
            (number / self.members.len() + number % self.members.len()).checked_rem(self.live.len())?;
        Some(if self.live.contains(&home) { home } else { self.live[fallback] })
    }
}
