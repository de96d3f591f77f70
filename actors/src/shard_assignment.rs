//! Which server hosts which shard.

use berth_net::ServerId;
use berth_sched::graph::ShardId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct ShardAssignment {
    pub(crate) members: Vec<ServerId>,
    pub(crate) live: Vec<ServerId>,
}

impl ShardAssignment {
    /// Each shard has a home. Only those of a server that is gone move, evenly over the rest.
    pub(crate) fn host(&self, shard: ShardId) -> Option<ServerId> {
        let number = shard.index().checked_sub(1)?;
        let home = self.members[number.checked_rem(self.members.len())?];
        let refuge =
            (number / self.members.len() + number % self.members.len()).checked_rem(self.live.len())?;
        Some(if self.live.contains(&home) { home } else { self.live[refuge] })
    }
}
