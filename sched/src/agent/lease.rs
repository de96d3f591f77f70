//! Leases, which keep two attempts of one job from running at once.
//!
//! A node that cannot reach a leader does not know whether it is cut off or all servers are down. An attempt
//! that may be requeued elsewhere therefore runs only while it has a lease. A leader renews the lease. So do
//! the witnesses, a few agents that the ledger names, while they cannot reach a leader either.
//! `docs/promises.md` lists the assumptions.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The default of `nodes.grace`: how long a node may be silent before it is declared lost.
pub const DEFAULT_GRACE: Duration = Duration::from_secs(300);

/// The fixed part of the leader's safety margin. It covers the time that a node takes to freeze the tasks.
const MIN_MARGIN: Duration = Duration::from_millis(500);

/// A time on a node's own clock, which counts from the node's boot and keeps counting while it is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub Duration);

/// Permission to extend a node's leases. It carries the time at which the node sent the call that obtained
/// it, because a lease counts from the sending and not from the reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Renewal {
    /// A leader with a quorum has received the node's heartbeat, and does not count the node as lost.
    Leader(Uptime),
    /// More than half of the witnesses cannot reach a leader either.
    Witnesses(Uptime),
}

/// One attempt's right to run on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    /// How long each renewal lasts.
    grace: Duration,
    /// When the lease runs out.
    until: Uptime,
}

/// The agents that a node asks to renew its leases when it cannot reach a leader.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witnesses {
    /// The duration of the shortest lease on the node that gets this list.
    pub grace: Duration,
    /// Each witness's node name and its address, which is `None` while that node is down. The list is empty
    /// for a node that has no leases.
    pub nodes: Vec<(String, Option<String>)>,
}

impl Lease {
    /// Makes a lease that is not valid until a leader first renews it.
    pub fn new(grace: Duration) -> Self {
        Self { grace, until: Uptime::default() }
    }

    pub fn until(&self) -> Uptime {
        self.until
    }

    pub fn is_valid(&self, now: Uptime) -> bool {
        now < self.until
    }

    /// Extends the lease to `grace` after the renewal was requested. Only a leader can revive a lease that
    /// has run out, because the job's next attempt may have started elsewhere in the meantime.
    pub fn renew(&mut self, renewal: Renewal, now: Uptime) {
        let sent = match renewal {
            Renewal::Leader(sent) => sent,
            Renewal::Witnesses(sent) if self.is_valid(now) => sent,
            Renewal::Witnesses(_) => return,
        };
        self.until = self.until.max(Uptime(sent.0.saturating_add(self.grace)));
    }
}

impl Witnesses {
    /// Whether `count` witnesses are more than half of the set, and so enough to renew a lease.
    pub fn is_majority(&self, count: usize) -> bool {
        2 * count > self.nodes.len()
    }
}

/// Adds a safety margin to `grace`. The result is how long the leader must see no renewal before it can be
/// sure that a lease has run out.
///
/// The margin allows for clocks whose rates differ by 1%, and for a deposed leader that keeps answering for
/// `raft_lease`.
pub fn with_margin(grace: Duration, raft_lease: Duration) -> Duration {
    grace.saturating_add(grace / 100).saturating_add(raft_lease).saturating_add(MIN_MARGIN)
}

/// Whether the leader can be sure that a node's lease has run out. All durations end at the same moment.
///
/// - `wait` is the grace period with its margin, from [`with_margin`].
/// - `silence` is the time since a leader last renewed the node's leases.
/// - `sets` has a list for each set of witnesses that the node may know. The list gives the time since each
///   witness last helped to renew any lease.
pub fn has_expired(wait: Duration, silence: Duration, sets: &[Vec<Duration>]) -> bool {
    let has_no_majority = |set: &Vec<Duration>| {
        let refusing = set.iter().filter(|&&since| since >= wait).count();
        2 * refusing >= set.len()
    };
    silence >= wait && sets.iter().all(has_no_majority)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Uptime {
        Uptime(Duration::from_secs(seconds))
    }

    #[test]
    fn witnesses_extend_a_lease_and_only_a_leader_revives_one() {
        let mut lease = Lease::new(Duration::from_secs(10));
        lease.renew(Renewal::Witnesses(at(1)), at(1));
        assert!(!lease.is_valid(at(1)));
        lease.renew(Renewal::Leader(at(2)), at(5));
        assert_eq!(lease.until(), at(12));
        lease.renew(Renewal::Witnesses(at(9)), at(11));
        assert_eq!(lease.until(), at(19));
        lease.renew(Renewal::Witnesses(at(18)), at(19));
        assert!(!lease.is_valid(at(19)));
        lease.renew(Renewal::Leader(at(30)), at(30));
        assert!(lease.is_valid(at(39)));
    }

    #[test]
    fn a_lease_has_expired_once_no_set_of_witnesses_can_have_had_a_majority() {
        let wait = Duration::from_secs(10);
        let set = |seconds: &[u64]| Vec::from_iter(seconds.iter().copied().map(Duration::from_secs));
        assert!(has_expired(wait, wait, &[set(&[0, 10])]));
        assert!(has_expired(wait, wait, &[set(&[0, 0, 10, 20, 30])]));
        assert!(!has_expired(wait, wait, &[set(&[0, 0, 9, 20, 30])]));
        assert!(!has_expired(wait, wait, &[set(&[20, 20]), set(&[0])]));
        assert!(!has_expired(wait, wait / 2, &[set(&[20, 20])]));
    }
}
