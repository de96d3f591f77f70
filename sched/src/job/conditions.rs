//! What a job waits for before it joins the queue, and how jobs name one another.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::JobId;
use crate::text::spelling;
use crate::time::Timestamp;

/// A job or a whole array, as `7`, or one element, as `7_3`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobRef {
    pub id: JobId,
    pub index: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Conditions {
    pub hold: bool,
    pub dependencies: Dependencies,
    pub begin: Option<Timestamp>,
    /// The text of its [`Indices`](super::Indices).
    pub array: Option<String>,
}

/// Such as `afterok:3:4,afterany:7_1`. All must be met.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dependencies(pub Vec<(DependencyKind, JobRef)>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DependencyKind {
    Start,
    Success,
    Failure,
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
            let known =
                DependencyKind::NAMES.iter().position(|known| known.eq_ignore_ascii_case(name.trim()));
            let after = DependencyKind::ALL
                [known.ok_or_else(|| spelling::unknown("dependency", name, &DependencyKind::NAMES))?];
            for job in jobs.split(':') {
                all.push((after, job.trim().parse()?));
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
