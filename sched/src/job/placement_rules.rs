//! A job's labels, and where it wants to be relative to other jobs.

use std::fmt;

use serde::{Deserialize, Serialize};

const MAX_WISHES: usize = 32;
const MAX_LABEL: usize = 255;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PlacementRules {
    pub labels: Vec<String>,
    pub spread: bool,
    pub near: Vec<LabelTarget>,
    pub avoid: Vec<LabelTarget>,
}

/// The running jobs that have a label, as `db`, `node:db` or `rack:db`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct LabelTarget {
    pub(crate) label: String,
    pub(crate) scope: Option<Scope>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Scope {
    Node,
    Rack,
}

pub fn parse_label(text: &str) -> Result<String, String> {
    let plain = text.chars().all(|c| c.is_alphanumeric() || "-_./=".contains(c));
    if plain && (1..=MAX_LABEL).contains(&text.len()) {
        Ok(text.to_owned())
    } else {
        Err(format!("a label has 1 to {MAX_LABEL} letters, digits and `-_./=`, as in db or app=web"))
    }
}

impl PlacementRules {
    /// Whether either avoids the other.
    pub(crate) fn clash(&self, other: &Self) -> bool {
        let avoids =
            |one: &Self, other: &Self| one.avoid.iter().any(|company| other.labels.contains(&company.label));
        avoids(self, other) || avoids(other, self)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        if self.labels.len() + self.near.len() + self.avoid.len() > MAX_WISHES {
            return Err(format!("a job may have {MAX_WISHES} labels, --near and --avoid in all"));
        }
        let named = self.near.iter().chain(&self.avoid).map(|company| &company.label);
        self.labels.iter().chain(named).try_for_each(|label| parse_label(label).map(drop))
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
        let scope = self.scope.map_or("", |scope| if scope == Scope::Node { "node:" } else { "rack:" });
        write!(f, "{scope}{}", self.label)
    }
}
