//! The tools that need no cluster of the site's: queries, replays, benchmarks, drills and man pages.

pub(crate) mod bench;
pub(crate) mod drill;
pub(crate) mod manual;
pub(crate) mod query;
pub(crate) mod sim;
