//! How many of a resource are acceptable.

use serde::{Deserialize, Serialize};

use crate::text::idset;

const MAX_RUNS: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Count {
    pub(crate) min: u64,
    pub(crate) max: u64,
    pub(crate) step: Increment,
}

/// Leads from one acceptable count to the next.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Increment {
    Add(u64),
    Multiply(u64),
    Power(u32),
    /// An idset: rising runs from `min` to `max`. The stride within a run is 1 until units change.
    Listed {
        runs: Vec<(u64, u64)>,
        stride: u64,
    },
}

impl Increment {
    pub(crate) fn new(operator: &str, operand: u64) -> Result<Self, String> {
        match operator {
            "+" => Ok(Self::Add(operand)),
            "*" => Ok(Self::Multiply(operand)),
            // Any larger power overflows just the same.
            "^" => Ok(Self::Power(operand.try_into().unwrap_or(u32::MAX))),
            _ => Err(format!("`operator` must be `+`, `*` or `^`, not `{operator}`")),
        }
    }
}

impl Count {
    pub(crate) fn exactly(count: u64) -> Self {
        Self { min: count, max: count, step: Increment::Add(1) }
    }

    /// Reads an idset (RFC 22) such as `4,9,16` or a range (RFC 45) such as `2-64:2:*` or `8+`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let inner = idset::unbracketed(text);
        if inner.contains(',') {
            let runs = idset::ranges(text)?.into_iter().map(|run| run.into_inner()).collect();
            return Self::listed(runs, 1).check();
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
        Self { min, max, step: Increment::new(fields.next().unwrap_or("+"), operand)? }.check()
    }

    fn listed(runs: Vec<(u64, u64)>, stride: u64) -> Self {
        let min = runs.first().map_or(0, |run| run.0);
        let max = runs.last().map_or(0, |run| run.1);
        Self { min, max, step: Increment::Listed { runs, stride } }
    }

    pub(crate) fn is_fixed(&self) -> bool {
        self.min == self.max
    }

    pub(crate) fn check(self) -> Result<Self, String> {
        match self.step {
            _ if self.min == 0 => Err("a count must be at least 1".into()),
            _ if self.max < self.min => Err(format!("`max` is {}, less than `min`, {}", self.max, self.min)),
            Increment::Add(0) => Err("`operand` must be at least 1".into()),
            Increment::Multiply(..2) | Increment::Power(..2) => {
                Err("`operand` must be at least 2 with `*` or `^`".into())
            }
            Increment::Power(_) if self.min < 2 => Err("`min` must be at least 2 with `^`".into()),
            Increment::Listed { ref runs, .. } if runs.len() > MAX_RUNS => {
                Err(format!("a count may list {MAX_RUNS} numbers and ranges"))
            }
            Increment::Listed { ref runs, stride } => {
                let bounds = runs.iter().flat_map(|&(low, high)| [low, high]);
                let ends = (bounds.clone().next(), bounds.clone().next_back());
                let sound = stride > 0 && ends == (Some(self.min), Some(self.max)) && bounds.is_sorted();
                if sound { Ok(self) } else { Err("the list of counts is malformed".into()) }
            }
            _ => Ok(self),
        }
    }

    /// The same count in another unit.
    pub(crate) fn converted(&self, convert: impl Fn(u64) -> u64) -> Self {
        let step = match &self.step {
            Increment::Add(operand) => Increment::Add(convert(*operand)),
            Increment::Listed { runs, stride } => Increment::Listed {
                runs: runs.iter().map(|&(low, high)| (convert(low), convert(high))).collect(),
                stride: convert(*stride),
            },
            step if convert(self.min) == self.min && convert(self.max) == self.max => step.clone(),
            // The square of 2 GiB is 4 GiB, not 2048² MiB, so the rungs are converted one by one.
            _ => {
                return Self::listed(self.rungs(self.max).map(convert).map(|rung| (rung, rung)).collect(), 1);
            }
        };
        Self { min: convert(self.min), max: convert(self.max), step }
    }

    /// The largest acceptable count that `available` covers.
    pub(crate) fn largest_within(&self, available: u64) -> Option<u64> {
        let limit = available.min(self.max);
        let spare = limit.checked_sub(self.min)?;
        match &self.step {
            Increment::Add(1) => Some(limit),
            Increment::Add(operand) => Some(limit - spare % operand),
            Increment::Multiply(_) | Increment::Power(_) => self.rungs(limit).last(),
            Increment::Listed { runs, stride } => {
                let &(low, high) = runs[..runs.partition_point(|run| run.0 <= limit)].last()?;
                Some(if high <= limit { high } else { limit - (limit - low) % stride })
            }
        }
    }

    /// The counts of a `*` or `^` range, of which there are at most 64.
    fn rungs(&self, limit: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(Some(self.min), move |count| {
            let next = match self.step {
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
    fn a_range_takes_the_largest_count_on_its_ladder() {
        let largest = |step, available| Count { min: 2, max: 100, step }.largest_within(available);
        assert_eq!(largest(Increment::Add(3), 10), Some(8));
        assert_eq!(largest(Increment::Multiply(2), 500), Some(64));
        assert_eq!(largest(Increment::Power(2), 99), Some(16));
        assert_eq!(largest(Increment::Add(1), 1), None);
    }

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
