//! How much of one type of resource is allocated, in foreign use, unavailable and free.

/// The use of one resource type, in its base units.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    pub allocated: u64,
    /// The amount in use by work that berth did not place.
    pub foreign: u64,
    /// The amount that is idle but cannot be granted: drained, down, quarantined or kept for a preempting
    /// job.
    pub unavailable: u64,
    /// The foreign use that exceeds the capacity. It is not part of `total`.
    pub overcommit: u64,
}

impl Usage {
    pub fn free(self) -> u64 {
        self.total - self.allocated - self.foreign - self.unavailable
    }
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, other: Self) {
        self.total += other.total;
        self.allocated += other.allocated;
        self.foreign += other.foreign;
        self.unavailable += other.unavailable;
        self.overcommit = self.overcommit.saturating_add(other.overcommit);
    }
}
