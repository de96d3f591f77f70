//! Counts: how many of a resource a job accepts, as one number, a range or a list.

use serde::{Deserialize, Serialize};

use crate::text::idset;

/// The most numbers and ranges that a list of counts may have.
const MAX_RANGES: usize = 1024;

/// The acceptable amounts of a resource: `min`, and the amounts that `increment` leads to, up to `max`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Count {
    pub(crate) min: u64,
    /// `u64::MAX` means that there is no upper limit.
    pub(crate) max: u64,
    pub(crate) increment: Increment,
}

/// The rule that leads from one acceptable count to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Increment {
    Add(u64),
    Multiply(u64),
    Power(u32),
    /// The counts are listed, as in `4,9-12,16`. `ranges` has the first and last count of each range, in
    /// rising order. `stride` is the distance between counts within a range: 1, unless the count was
    /// converted to another unit.
    Listed {
        ranges: Vec<(u64, u64)>,
        stride: u64,
    },
}

impl Increment {
    /// Makes the increment for a jobspec's `operator` and `operand`.
    pub(crate) fn new(operator: &str, operand: u64) -> Result<Self, String> {
        match operator {
            "+" => Ok(Self::Add(operand)),
            "*" => Ok(Self::Multiply(operand)),
            // An exponent above `u32::MAX` overflows just as `u32::MAX` does, so clamping changes nothing.
            "^" => Ok(Self::Power(operand.try_into().unwrap_or(u32::MAX))),
            _ => Err(format!("`operator` must be `+`, `*` or `^`, not `{operator}`")),
        }
    }
}

impl Count {
    pub(crate) fn exactly(count: u64) -> Self {
        Self { min: count, max: count, increment: Increment::Add(1) }
    }

    /// Reads an idset (RFC 22) such as `4,9,16` or a range (RFC 45) such as `2-64:2:*` or `8+`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let inner = idset::unbracketed(text);
        if inner.contains(',') {
            let ranges = idset::ranges(text)?.into_iter().map(|range| range.into_inner()).collect();
            return Self::listed(ranges, 1).check();
        }
        let number = |digits| {
            idset::id(digits).ok_or_else(|| {
                format!("`{text}` is not a count; write it like 4, 2-8, 2+, 2-64:2:* or 4,9,16")
            })
        };
        let mut fields = inner.splitn(3, ':');
        let bounds = fields.next().unwrap_or_default();
        let (min, max) = match (bounds.strip_suffix('+'), bounds.split_once('-')) {
            (Some(min), _) => (number(min)?, u64::MAX),
            (None, Some((min, max))) => (number(min)?, number(max)?),
            (None, None) => return Self::exactly(number(inner)?).check(),
        };
        let operand = fields.next().map_or(Ok(1), number)?;
        Self { min, max, increment: Increment::new(fields.next().unwrap_or("+"), operand)? }.check()
    }

    fn listed(ranges: Vec<(u64, u64)>, stride: u64) -> Self {
        let min = ranges.first().map_or(0, |range| range.0);
        let max = ranges.last().map_or(0, |range| range.1);
        Self { min, max, increment: Increment::Listed { ranges, stride } }
    }

    pub(crate) fn is_fixed(&self) -> bool {
        self.min == self.max
    }

    /// Returns the count unchanged if it is valid, and otherwise says which rule it breaks.
    pub(crate) fn check(self) -> Result<Self, String> {
        match self.increment {
            _ if self.min == 0 => Err("a count must be at least 1".into()),
            _ if self.max < self.min => Err(format!("`max` is {}, less than `min`, {}", self.max, self.min)),
            Increment::Add(0) => Err("`operand` must be at least 1".into()),
            Increment::Multiply(..2) | Increment::Power(..2) => {
                Err("`operand` must be at least 2 with `*` or `^`".into())
            }
            Increment::Power(_) if self.min < 2 => Err("`min` must be at least 2 with `^`".into()),
            Increment::Listed { ref ranges, .. } if ranges.len() > MAX_RANGES => {
                Err(format!("a count may list {MAX_RANGES} numbers and ranges"))
            }
            Increment::Listed { ref ranges, stride } => {
                let bounds = ranges.iter().flat_map(|&(low, high)| [low, high]);
                let has_right_ends =
                    bounds.clone().next() == Some(self.min) && bounds.clone().next_back() == Some(self.max);
                let is_valid = stride > 0 && has_right_ends && bounds.is_sorted();
                if is_valid { Ok(self) } else { Err("the list of counts is malformed".into()) }
            }
            _ => Ok(self),
        }
    }

    /// Returns this count in another unit. `convert` converts one amount.
    pub(crate) fn converted(&self, convert: impl Fn(u64) -> u64) -> Self {
        let increment = match &self.increment {
            Increment::Add(operand) => Increment::Add(convert(*operand)),
            Increment::Listed { ranges, stride } => Increment::Listed {
                ranges: ranges.iter().map(|&(low, high)| (convert(low), convert(high))).collect(),
                stride: convert(*stride),
            },
            increment if convert(self.min) == self.min && convert(self.max) == self.max => increment.clone(),
            // Powers depend on the unit: the square of 2 GiB is 4 GiB, not 2048² MiB. So each acceptable
            // count is converted, and the results are listed.
            _ => {
                let counts = self.series(self.max).map(convert);
                return Self::listed(counts.map(|count| (count, count)).collect(), 1);
            }
        };
        Self { min: convert(self.min), max: convert(self.max), increment }
    }

    /// The largest acceptable count that is at most `available`, or `None` if `available` is below `min`.
    pub(crate) fn largest_within(&self, available: u64) -> Option<u64> {
        let limit = available.min(self.max);
        let spare = limit.checked_sub(self.min)?;
        match &self.increment {
            Increment::Add(1) => Some(limit),
            Increment::Add(operand) => Some(limit - spare % operand),
            Increment::Multiply(_) | Increment::Power(_) => self.series(limit).last(),
            Increment::Listed { ranges, stride } => {
                let &(low, high) = ranges[..ranges.partition_point(|range| range.0 <= limit)].last()?;
                Some(if high <= limit { high } else { limit - (limit - low) % stride })
            }
        }
    }

    /// The acceptable counts of a `*` or `^` range, from `min` up to `limit`. There are at most 64.
    fn series(&self, limit: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(self.min), move |count| {
            let next = match self.increment {
                Increment::Multiply(operand) => count.checked_mul(operand),
                Increment::Power(operand) => count.checked_pow(operand),
                Increment::Add(_) | Increment::Listed { .. } => None,
            };
            next.filter(|next| next > count && *next <= limit)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_range_takes_its_largest_count_that_is_available() {
        let largest = |increment, available| Count { min: 2, max: 100, increment }.largest_within(available);
        assert_eq!(largest(Increment::Add(3), 10), Some(8));
        assert_eq!(largest(Increment::Multiply(2), 500), Some(64));
        assert_eq!(largest(Increment::Power(2), 99), Some(16));
        assert_eq!(largest(Increment::Add(1), 1), None);
    }

    /// Every acceptable count up to `limit`.
    fn accepted(count: &Count, limit: u64) -> Vec<u64> {
        (0..=limit).filter(|&n| count.largest_within(n) == Some(n)).collect()
    }

    #[test]
    fn strings_are_idsets_or_ranges() {
        let cases: [(&str, &[u64]); 8] = [
            ("[7]", &[7]),
            ("3-5", &[3, 4, 5]),
            ("[18+]", &[18, 19, 20]),
            ("1-8:3", &[1, 4, 7]),
            ("5+:6:+", &[5, 11, 17]),
            ("3-100:2:*", &[3, 6, 12]),
            ("2+:2:^", &[2, 4, 16]),
            ("[2,5-7,19]", &[2, 5, 6, 7, 19]),
        ];
        for (text, counts) in cases {
            assert_eq!(accepted(&Count::parse(text).unwrap(), 20), counts, "{text}");
        }
        let wrong =
            "0 0,1 0+ 04 4-2 3,2 4:2 1-4: 1-4:0 1-4:02 1-4:1:* 1+:2:^ 1-4:2:/ 1-4:2:+: 1,2+ [2+ 1-2+ []";
        for text in wrong.split(' ') {
            assert!(Count::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_change_of_unit_keeps_the_same_amounts() {
        let tenfold = |text| accepted(&Count::parse(text).unwrap().converted(|n| n.saturating_mul(10)), 200);
        assert_eq!(tenfold("1,3-5"), [10, 30, 40, 50]);
        assert_eq!(tenfold("2+:2:^"), [20, 40, 160]);
        assert_eq!(tenfold("3-13:2:*"), [30, 60, 120]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(1024))]

        #[test]
        fn fuzzed_text_is_refused_or_usable(
            text in r"\[?[0-9]{1,2}(\+|[,-][0-9]{1,2}|[,-]1[0-9]{18,19}){0,3}(:[0-9]{1,11}(:[+*^é])?)?\]?",
            available in prop_oneof![0..200u64, any::<u64>()],
        ) {
            if let Ok(count) = Count::parse(&text) {
                for count in [count.converted(|n| n.div_ceil(7)), count.converted(|n| n.saturating_mul(7)), count] {
                    let largest = count.largest_within(available);
                    prop_assert_eq!(largest.is_some(), available >= count.min);
                    prop_assert!(largest.is_none_or(|n| (count.min..=count.max.min(available)).contains(&n)));
                    prop_assert!(count.check().is_ok());
                }
            }
        }
    }
}
