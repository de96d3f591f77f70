//! How many of a resource are acceptable.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Count {
    pub(crate) min: u64,
    pub(crate) max: u64,
    pub(crate) step: Step,
}

/// Leads from one acceptable count to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Step {
    Add(u64),
    Multiply(u64),
    Power(u32),
}

impl Count {
    pub(crate) fn exactly(count: u64) -> Self {
        Self { min: count, max: count, step: Step::Add(1) }
    }

    pub(crate) fn is_fixed(&self) -> bool {
        self.min == self.max
    }

    pub(crate) fn check(self) -> Result<Self, String> {
        match self.step {
            _ if self.min == 0 => Err("a count must be at least 1".into()),
            _ if self.max < self.min => Err(format!("`max` is {}, less than `min`, {}", self.max, self.min)),
            Step::Add(0) => Err("`operand` must be at least 1".into()),
            Step::Multiply(..2) | Step::Power(..2) => {
                Err("`operand` must be at least 2 with `*` or `^`".into())
            }
            Step::Power(_) if self.min < 2 => Err("`min` must be at least 2 with `^`".into()),
            _ => Ok(self),
        }
    }

    /// The same count in another unit.
    pub(crate) fn converted(&self, convert: impl Fn(u64) -> u64) -> Self {
        let step = match self.step {
            Step::Add(operand) => Step::Add(convert(operand)),
            step => step,
        };
        Self { min: convert(self.min), max: convert(self.max), step }
    }

    /// The largest acceptable count that `available` covers.
    pub(crate) fn largest_within(&self, available: u64) -> Option<u64> {
        let limit = available.min(self.max);
        let spare = limit.checked_sub(self.min)?;
        let climb = |next: &dyn Fn(u64) -> Option<u64>| {
            std::iter::successors(Some(self.min), |&count| next(count).filter(|&count| count <= limit)).last()
        };
        match self.step {
            Step::Add(1) => Some(limit),
            Step::Add(operand) => Some(limit - spare % operand),
            Step::Multiply(operand) => climb(&|count| count.checked_mul(operand)),
            Step::Power(operand) => climb(&|count| count.checked_pow(operand)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_takes_the_largest_count_on_its_ladder() {
        let largest = |step, available| Count { min: 2, max: 100, step }.largest_within(available);
        assert_eq!(largest(Step::Add(3), 10), Some(8));
        assert_eq!(largest(Step::Multiply(2), 500), Some(64));
        assert_eq!(largest(Step::Power(2), 99), Some(16));
        assert_eq!(largest(Step::Add(1), 1), None);
    }
}
