//! The commands that need no running cluster: `berth query`, `sim`, `bench`, `drill`, `manual` and
//! `completions`.

pub(crate) mod bench;
pub(crate) mod drill;
pub(crate) mod manual;
pub(crate) mod query;
pub(crate) mod sim;
