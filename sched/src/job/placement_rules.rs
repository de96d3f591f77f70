//! A job's labels, and the rules that place it near to or away from other jobs.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_RULES: usize = 32;
const MAX_LABEL: usize = 255;

/// A job's `--label`, `--spread`, `--near` and `--avoid` options. Plugins enforce them.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlacementRules {
    /// The labels by which other jobs' `--near` and `--avoid` refer to this job.
    pub labels: Vec<String>,
    /// Whether to prefer the racks and nodes that have the least of this job, its array and jobs with its
    /// labels.
    pub spread: bool,
    /// The job runs only in a rack, or on a node, where jobs with these labels run.
    pub near: Vec<LabelTarget>,
    /// The job keeps off the nodes, or the racks, where jobs with these labels run.
    pub avoid: Vec<LabelTarget>,
}

/// The argument of `--near` or `--avoid`, which names the running jobs that have a label. It is written `db`,
/// `node:db` or `rack:db`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LabelTarget {
    pub(crate) label: String,
    /// The level that the user insists on, or `None` if the label has no prefix.
    pub(crate) scope: Option<Scope>,
}

/// Whether a [`LabelTarget`] is about sharing a node or sharing a rack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Scope {
    Node,
    Rack,
}

/// Checks the length and the characters of a label, and returns the label.
pub fn parse_label(text: &str) -> Result<String, String> {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "-_./=".contains(c));
    if plain && (1..=MAX_LABEL).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(format!("a label has 1 to {MAX_LABEL} letters, digits and `-_./=`, as in db or app=web"))
    }
}

impl PlacementRules {
    /// Whether either job's `--avoid` names one of the other job's labels.
    pub(crate) fn clash(&self, other: &Self) -> bool {
        let avoids =
            |one: &Self, other: &Self| one.avoid.iter().any(|target| other.labels.contains(&target.label));
        avoids(self, other) || avoids(other, self)
    }

    /// Checks that there are not too many rules, and that every label is valid.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.labels.len() + self.near.len() + self.avoid.len() > MAX_RULES {
            return Err(format!("a job may have {MAX_RULES} labels, --near and --avoid in all"));
        }
        let named = self.near.iter().chain(&self.avoid).map(|target| &target.label);
        for label in self.labels.iter().chain(named) {
            parse_label(label)?;
        }
        Ok(())
    }
}

impl std::str::FromStr for LabelTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scope, label) = match text.split_once(':') {
            Some(("node", label)) => (Some(Scope::Node), label),
            Some(("rack", label)) => (Some(Scope::Rack), label),
            Some(_) => return Err("write it as LABEL, node:LABEL or rack:LABEL".into()),
            None => (None, text),
        };
        Ok(Self { label: parse_label(label)?, scope })
    }
}

impl fmt::Display for LabelTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scope = match self.scope {
            Some(Scope::Node) => "node:",
            Some(Scope::Rack) => "rack:",
            None => "",
        };
        write!(f, "{scope}{}", self.label)
    }
}
