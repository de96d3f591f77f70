//! openraft looks at its timers five times a heartbeat, which is most of what an idle server would do.
//! This lets it look only while an election may be due.

use std::time::Duration;

use openraft::Instant;
use tokio::time::timeout;

use crate::Replica;
use crate::start::ELECTION;

impl Replica {
    pub(crate) async fn spare_ticks(&self, heartbeat: Duration) -> String {
        let mut standings = self.standings();
        loop {
            let (raft, own) = (self.raft(), *standings.borrow_and_update());
            let calm = if own.leads {
                raft.trigger().heartbeat().await.ok().map(|()| heartbeat)
            } else if own.leader.is_some_and(|leader| leader != self.id) {
                let heard = raft.with_raft_state(|state| state.vote_last_modified()).await.ok().flatten();
                heard.and_then(|at| (heartbeat * ELECTION.start).checked_sub(at.elapsed()))
            } else {
                None
            };
            let calm = calm.filter(|calm| !calm.is_zero());
            raft.runtime_config().tick(calm.is_none());
            let _ = timeout(calm.unwrap_or(heartbeat), standings.changed()).await;
        }
    }
}
