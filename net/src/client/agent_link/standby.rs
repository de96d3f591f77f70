//! An agent's standby: a second server that tells the agent when its own server has died.
//!
//! A dead server closes no connection, and in a large cluster an agent's next heartbeat is seconds away. If
//! all of that server's agents then made new connections at once, the handshakes alone would take seconds
//! more.

use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::sleep;

use super::{AgentLink, Wake};
use crate::api::agents::StandBy;
use crate::{Peer, lock};

/// With heartbeats at least this often, an agent notices a server's death soon enough by itself.
const SHORT_INTERVAL: Duration = Duration::from_millis(500);
/// A poll at the standby lasts for about this many heartbeat intervals, so that it adds little to the servers' load.
const HEARTBEATS_PER_POLL: u32 = 4;
const MIN_POLL_TIMEOUT: Duration = Duration::from_secs(45);
/// How often an agent without a standby looks whether it needs one.
const RECHECK: Duration = Duration::from_secs(5);

impl AgentLink {
    /// Keeps a poll open at a standby for as long as the cluster needs that, and moves there when it says so.
    pub(super) async fn keep_standby(&self) -> Infallible {
        let mut moved = self.current.subscribe();
        let mut failures = 0;
        let mut has_stood_by = false;
        loop {
            let interval = self.heartbeat_interval().0;
            if interval <= SHORT_INTERVAL || self.server_count() < 2 {
                sleep(RECHECK).await;
                continue;
            }
            // A server has probably died, and the others first have orders to deliver.
            if has_stood_by {
                sleep(interval).await;
            }
            has_stood_by = true;
            // Each agent waits for another part of the interval, so that the handshakes do not come all at
            // once.
            sleep(interval.mul_f64(f64::from(self.hash >> 16) / 65_536.0)).await;
            moved.mark_unchanged();
            let standby = self.choose_standby(failures);
            self.has_standby.store(true, Ordering::Relaxed);
            tokio::select! {
                biased;
                _ = moved.changed() => {}
                has_died = self.poll_standby(&standby) => {
                    if has_died {
                        // An open connection would send its last packets again and again.
                        self.current_server().disconnect();
                        self.last_wake.send_replace(Wake { index: u64::MAX, address: standby.address().to_owned() });
                    } else {
                        failures += 1;
                    }
                }
            }
            self.has_standby.store(false, Ordering::Relaxed);
        }
    }

    /// One of the other servers than the current one. Each failure moves the choice on to the next.
    fn choose_standby(&self, failures: usize) -> Peer {
        let servers = lock(&self.servers);
        let others = (servers.len() - 1).max(1);
        let offset = 1 + ((self.hash >> 8) as usize + failures) % others;
        servers[(*self.current.borrow() % servers.len() + offset) % servers.len()].clone()
    }

    /// Returns true once the standby says that the current server has died, or false if the standby fails.
    async fn poll_standby(&self, standby: &Peer) -> bool {
        loop {
            let interval = self.heartbeat_interval();
            let poll_timeout =
                (HEARTBEATS_PER_POLL * interval.0).clamp(MIN_POLL_TIMEOUT, StandBy::MAX_POLL_TIMEOUT);
            let server = self.current_server().address().to_owned();
            let call = StandBy { node: self.node.clone(), server, poll_timeout };
            match standby.call(&call, poll_timeout + interval.report_timeout()).await {
                Ok(false) => {}
                Ok(true) => {
                    tracing::debug!(
                        node = self.node,
                        server = call.server,
                        "the standby says that the server has died"
                    );
                    return true;
                }
                Err(error) => {
                    tracing::debug!(node = self.node, %error, "leaving a standby");
                    return false;
                }
            }
        }
    }
}
