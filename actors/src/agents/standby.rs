//! Stands by for the agents of other servers, and tells them when their server has died.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::api::agents::StandBy;
use berth_net::{RpcError, ServerId};
use berth_sched::ledger::Ledger;
use tokio::time::{Instant, sleep, timeout};

use super::heartbeats;
use crate::Context;
use crate::runtime::Topic;
use crate::runtime::envelope::LiveServers;

/// Orders from up to twice this long before a server's death was noticed count as possibly undelivered.
const UNDELIVERED: Duration = Duration::from_secs(2);
/// How long the leader has to say which servers answer it.
const LEADER_TIMEOUT: Duration = Duration::from_millis(300);

/// The servers that do not answer the leader, by address. Each has a log index from before it fell silent.
pub(crate) type DeadServers = BTreeMap<String, u64>;

/// Counts one agent's poll for as long as it is open.
struct OpenPoll<'a>(&'a Context);

impl Drop for OpenPoll<'_> {
    fn drop(&mut self) {
        self.0.replica.measurements().standbys -= 1;
    }
}

impl Context {
    /// Answers an agent's poll. Once the agent's server has died, an agent with new orders is told at once.
    /// The others are told over a quarter of the heartbeat interval, so that they do not hold up those.
    pub(crate) async fn stand_by(
        &self,
        StandBy { node, server, poll_timeout }: StandBy,
    ) -> Result<bool, RpcError> {
        let (id, nodes) =
            self.replica.read(|ledger| ledger.node_id(&node).map(|id| (id, ledger.nodes().len())))?;
        self.replica.measurements().standbys += 1;
        let _open = OpenPoll(self);
        let mut dead_servers = self.dead_servers.subscribe();
        let death = async {
            dead_servers.wait_for(|dead| dead.contains_key(&server)).await.ok()?.get(&server).copied()
        };
        let Ok(Some(since)) = timeout(poll_timeout.min(StandBy::MAX_POLL_TIMEOUT), death).await else {
            return Ok(false);
        };

        let turn = (self.poll_timeout(nodes) / 4).mul_f64((id.index() % 997) as f64 / 997.0);
        let has_new_orders =
            |ledger: &Ledger| ledger.nodes().get(&id).is_some_and(|node| node.version() > since);
        self.waiters.wait(Topic::Node(id), turn, || self.replica.read(has_new_orders)).await;
        Ok(self.dead_servers.borrow().contains_key(&server))
    }

    /// Keeps `dead_servers` up to date for as long as any agent polls. It never returns.
    pub(crate) async fn follow_dead_servers(&self) {
        let mut indexes = [self.replica.last_applied(); 2];
        let mut noted = Instant::now();
        loop {
            sleep(heartbeats::PERIOD / 2).await;
            if noted.elapsed() >= UNDELIVERED {
                indexes = [indexes[1], self.replica.last_applied()];
                noted = Instant::now();
            }
            if self.replica.measurements().standbys == 0 {
                self.dead_servers.send_replace(DeadServers::new());
                sleep(UNDELIVERED / 4).await;
            } else if let Ok(live) = self.send_to_leader(LiveServers(()), LEADER_TIMEOUT).await {
                self.note_live_servers(&live.0, indexes[0]);
            }
        }
    }

    /// Takes every other server than these as dead. One that was alive until now gets the log index `since`.
    fn note_live_servers(&self, live: &[ServerId], since: u64) {
        let mut dead = DeadServers::new();
        for (_, address) in self.replica.addresses().into_iter().filter(|(id, _)| !live.contains(id)) {
            let since = self.dead_servers.borrow().get(&address).copied().unwrap_or(since);
            dead.insert(address, since);
        }
        if *self.dead_servers.borrow() != dead {
            self.dead_servers.send_replace(dead);
        }
    }
}
