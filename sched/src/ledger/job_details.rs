//! Keeps a job's [`Details`] out of memory for as long as they are all at their defaults.

use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;

use super::Job;
use super::records::Details;

static DEFAULTS: LazyLock<Details> = LazyLock::new(Details::default);

/// A job's details, or `None` for the defaults.
#[derive(Clone, Debug, Default, Eq)]
pub(super) struct OptionalDetails(Option<Box<Details>>);

impl OptionalDetails {
    fn get(&self) -> &Details {
        self.0.as_deref().unwrap_or_else(|| &DEFAULTS)
    }

    pub(super) fn get_mut(&mut self) -> &mut Details {
        self.0.get_or_insert_default()
    }

    pub(super) fn into_inner(self) -> Details {
        *self.0.unwrap_or_default()
    }

    /// Frees the details if they are all at their defaults.
    pub(super) fn shrink(&mut self) {
        self.0.take_if(|details| **details == *DEFAULTS);
    }
}

impl From<Details> for OptionalDetails {
    fn from(details: Details) -> Self {
        Self((details != *DEFAULTS).then(|| Box::new(details)))
    }
}

impl PartialEq for OptionalDetails {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Deref for Job {
    type Target = Details;

    fn deref(&self) -> &Details {
        self.details.get()
    }
}

impl DerefMut for Job {
    fn deref_mut(&mut self) -> &mut Details {
        self.details.get_mut()
    }
}
