//! The time between an agent's heartbeats, and the timeouts that follow from it.
//!
//! The interval grows with the cluster, and these grow with it. Thousands of agents that gave up and retried
//! quickly would keep the servers too busy to answer any.

use std::time::Duration;

/// The time between one agent's heartbeats. It is zero until a server has set it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeartbeatInterval(pub Duration);

impl HeartbeatInterval {
    /// The least time by which a server's reply may be late before the agent moves to another server.
    pub fn reply_slack(self) -> Duration {
        Duration::from_millis(250).max(self.0 / 4)
    }

    /// How long past the end of its poll an agent's orders may wait for their turn. It is well within the slack.
    pub fn turn_slack(self) -> Duration {
        self.0 / 8
    }

    /// How long an agent waits for a report to be committed, and how late its standby's reply may be.
    pub fn report_timeout(self) -> Duration {
        Duration::from_secs(5).max(self.0 / 2)
    }

    /// How long an agent keeps a connection on which nothing arrives, or waits for a handshake. If thousands of agents
    /// replaced theirs whenever a busy server was late, the handshakes would keep it late for good.
    pub fn silence_timeout(self) -> Duration {
        4 * self.0
    }

    /// The pause before an agent's next retry, given the pause before its last one.
    pub fn next_pause(self, pause: Duration) -> Duration {
        let longest = Duration::from_millis(100).max(self.0 / 4);
        (2 * pause).max(self.0 / 32).min(longest)
    }

    /// How long the leader has to answer the heartbeats that a server passes on. A message that timed out is sent
    /// again with those that came meanwhile, and would keep a slow leader slow.
    pub fn relay_timeout(self) -> Duration {
        Duration::from_millis(300).max(self.0 / 4)
    }

    /// How long a server may be without a leader's answer before it sends the agent to another server. With the
    /// default `raft.heartbeat` an election takes less than half as long, and so moves no agent. With one of over
    /// 100 ms, an election can outlast it.
    pub fn cut_off(self) -> Duration {
        Duration::from_millis(1200).max(self.0 / 2)
    }
}
