//! How much of one type of resource is allocated, in foreign use, unavailable and free.

/// Amounts of one kind, in the graph's steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub total: u64,
    pub allocated: u64,
    pub foreign: u64,
    /// Idle, but drained, down, quarantined or kept for a preemptor.
    pub unavailable: u64,
    /// Foreign use that there is no room for. It is no part of the total.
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
