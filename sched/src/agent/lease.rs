//! Leases, which keep two attempts of one job from running at once.
//!
//! A node that hears no leader cannot tell whether it is cut off or all servers are down. So an attempt that may run
//! again elsewhere runs only while it has a lease. A leader renews that, and so do the witnesses while they hear no
//! leader either. `docs/promises.md` says what this assumes.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How long a node may be silent before it is lost, unless the config says otherwise.
pub const USUAL_GRACE: Duration = Duration::from_secs(300);

/// Covers the time that a freeze takes.
const LEAST_MARGIN: Duration = Duration::from_millis(500);

/// A time on a node's own clock, which counts from its boot and through any suspension.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub Duration);

/// A reason to go on, with the time at which the node sent the call that brought it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Renewal {
    /// A leader with a quorum has heard the node, and does not count it as lost.
    Leader(Uptime),
    /// More than half of the witnesses hear no leader.
    Witnesses(Uptime),
}

/// One attempt's right to run on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    grace: Duration,
    until: Uptime,
}

/// The agents that a node asks when it hears no leader.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Witnesses {
    /// Of the shortest lease on the node.
    pub grace: Duration,
    /// Each one's node and, unless that is down, its address. A node without leases is given none.
    pub members: Vec<(String, Option<String>)>,
}

impl Lease {
    /// One that has yet to be renewed for the first time.
    pub fn new(grace: Duration) -> Self {
        Self { grace, until: Uptime::default() }
    }

    pub fn until(&self) -> Uptime {
        self.until
    }

    pub fn is_valid(&self, now: Uptime) -> bool {
        now < self.until
    }

    /// Witnesses cannot revive a lease that has run out, since a successor may have started meanwhile.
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
    /// Whether so many of them are enough to renew a lease.
    pub fn is_majority(&self, count: usize) -> bool {
        2 * count > self.members.len()
    }
}

/// How long the leader must see no renewal before it is sure that a lease has run out.
///
/// It allows for clocks whose rates differ by 1%, and for a deposed leader that answers for `raft_lease` longer.
pub fn with_margin(grace: Duration, raft_lease: Duration) -> Duration {
    grace.saturating_add(grace / 100).saturating_add(raft_lease).saturating_add(LEAST_MARGIN)
}

/// Whether a lease has run out, given three things that all end at one moment.
///
/// `wait` is the grace with its margin. `silence` is the time since a leader last renewed the node's leases. `sets` has,
/// for each set of witnesses that the node may know, the time since each member last helped to renew any lease.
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
