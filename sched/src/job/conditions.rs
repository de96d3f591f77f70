//! What a job waits for before it joins the queue (a hold, dependencies, a begin time), and [`JobRef`], by
//! which users name jobs.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::JobId;
use crate::text::spelling;
use crate::time::Timestamp;

/// A job as a user names it: `7` is a job or a whole array, and `7_3` is the element of array 7 with index 3.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRef {
    pub id: JobId,
    pub index: Option<u32>,
}

/// The options of a submission that decide when the job joins the queue, and whether it is an array.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions {
    /// Whether the job is submitted in the held state.
    pub hold: bool,
    pub dependencies: Dependencies,
    /// The earliest time at which the job may start.
    pub begin: Option<Timestamp>,
    /// The array's [`Indices`](super::Indices) as text, or `None` if the job is not an array.
    pub array: Option<String>,
}

/// A job's dependencies, parsed from text such as `afterok:3:4,afterany:7_1`. All of them must be met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependencies(pub Vec<(DependencyKind, JobRef)>);

/// What another job must have done for a dependency on it to be met.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DependencyKind {
    /// `after`: the other job has started. For an array, every element has.
    Start,
    /// `afterok`: the other job has finished with the outcome `completed`.
    Success,
    /// `afternotok`: the other job has finished with any outcome but `completed`.
    Failure,
    /// `afterany`: the other job has finished, whatever its outcome.
    End,
}

impl DependencyKind {
    const NAMES: [&str; 4] = ["after", "afterok", "afternotok", "afterany"];
    const ALL: [Self; 4] = [Self::Start, Self::Success, Self::Failure, Self::End];
}

impl fmt::Display for DependencyKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize])
    }
}

impl std::str::FromStr for Dependencies {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut all = Vec::new();
        for clause in text.split(',') {
            let (name, jobs) = clause.split_once(':').ok_or("write it like afterok:7 or afterany:7:8")?;
            let position =
                DependencyKind::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
            let position =
                position.ok_or_else(|| spelling::unknown_word("dependency", name, &DependencyKind::NAMES))?;
            let kind = DependencyKind::ALL[position];
            for job in jobs.split(':') {
                all.push((kind, job.trim().parse()?));
            }
        }
        Ok(Self(all))
    }
}

impl From<JobId> for JobRef {
    fn from(id: JobId) -> Self {
        Self { id, index: None }
    }
}

impl fmt::Display for JobRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.id.fmt(f)?;
        self.index.map_or(Ok(()), |index| write!(f, "_{index}"))
    }
}

impl std::str::FromStr for JobRef {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some((id, index)) = text.split_once('_') else { return text.parse().map(JobId::into) };
        let index = index.parse().map_err(|_| "an array element is named like 7_3")?;
        Ok(Self { id: id.parse()?, index: Some(index) })
    }
}
