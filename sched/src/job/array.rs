//! The indices of a job array.

use serde::{Deserialize, Serialize};

const MAX_ELEMENTS: u64 = 100_000_000;
const MAX_RUNS: usize = 10_000;

/// Such as `0-99:2,200%10`: runs with an optional step, and how many elements may run at once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indices {
    /// In order, and apart.
    runs: Vec<IndexRange>,
    pub(crate) throttle: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct IndexRange {
    first: u32,
    last: u32,
    step: u32,
    /// How many elements the runs before it have.
    before: u64,
}

impl IndexRange {
    fn parse(text: &str) -> Option<Self> {
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let [first, last, step] = [first, last, step].map(|number| number.trim().parse::<u32>().ok());
        let first = first?;
        let step = step.filter(|&step| step > 0)?;
        Some(Self { first, last: first + last?.checked_sub(first)? / step * step, step, before: 0 })
    }

    fn len(self) -> u64 {
        u64::from((self.last - self.first) / self.step) + 1
    }
}

impl std::str::FromStr for Indices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let malformed =
            || format!("`{text}` is not an array; write it like 0-99, 1,5,7-9, 0-99:2 or 0-99%10");
        let (list, throttle) = match text.split_once('%') {
            Some((list, most)) => {
                (list, Some(most.trim().parse().ok().filter(|&most| most > 0).ok_or_else(malformed)?))
            }
            None => (text, None),
        };
        let mut runs: Vec<IndexRange> =
            list.split(',').map(IndexRange::parse).collect::<Option<_>>().ok_or_else(malformed)?;
        runs.sort_unstable();
        if let Some(pair) = runs.windows(2).find(|pair| pair[0].last >= pair[1].first) {
            return Err(format!("the array's ranges overlap at {}; name each index once", pair[1].first));
        }
        let mut count = 0;
        for run in &mut runs {
            run.before = count;
            count += run.len();
        }
        if count > MAX_ELEMENTS || runs.len() > MAX_RUNS {
            return Err(format!("an array may have {MAX_ELEMENTS} elements, in {MAX_RUNS} ranges"));
        }
        Ok(Self { runs, throttle })
    }
}

impl Indices {
    pub(crate) fn len(&self) -> u64 {
        self.runs.last().map_or(0, |run| run.before + run.len())
    }

    /// The index of the element at a position from 0.
    pub(crate) fn at(&self, position: u64) -> u32 {
        let run = self.runs[self.runs.partition_point(|run| run.before <= position) - 1];
        run.first + (position - run.before) as u32 * run.step
    }

    pub(crate) fn position(&self, index: u32) -> Option<u64> {
        let run = self.runs.get(self.runs.partition_point(|run| run.last < index))?;
        let offset = index.checked_sub(run.first).filter(|offset| offset % run.step == 0)?;
        Some(run.before + u64::from(offset / run.step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn indices_and_positions_map_to_each_other() {
        let indices: Indices = "20, 1-8:3,4294967295%2".parse().unwrap();
        let all: Vec<u32> = (0..indices.len()).map(|position| indices.at(position)).collect();
        assert_eq!((all, indices.throttle), (vec![1, 4, 7, 20, u32::MAX], Some(2)));
        assert_eq!(
            [0, 2, 7, 8, 20].map(|index| indices.position(index)),
            [None, None, Some(2), None, Some(3)]
        );
        for text in ["", "5-1", "1-5:0", "1%0", "1,1", "1-9,4", "-1", "a", "0-4294967295", "1%"] {
            assert!(text.parse::<Indices>().is_err(), "{text}");
        }
    }
}
