//! Readers of graph files.

mod jgf;
mod racks;

use std::io::Read;

pub use self::racks::Uniform;
use super::Inventory;
use crate::text::{self, ParseError};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Grug,
    Jgf,
    /// The `execution` key of an R document.
    Rv1,
    Hwloc,
    Toml,
}

/// How to read a graph. The default tells the format from the content, and keeps all of its containment.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub format: Option<Format>,
    /// Take the tree from this subsystem's edges, such as `power`, instead.
    pub subsystem: Option<String>,
    /// Keep only these types of an hwloc file.
    pub allowlist: Vec<String>,
}

impl Inventory {
    pub fn read(mut input: impl Read, _: &Reading) -> Result<Self, ParseError> {
        let mut bytes = Vec::new();
        input.read_to_end(&mut bytes).map_err(|error| error.to_string())?;
        let text = text::decode(&bytes)?;
        match text.trim_start().chars().next() {
            Some('{') => jgf::parse(&text),
            Some('<') => Err("this is XML; berth reads JGF and its own TOML inventory".to_owned().into()),
            _ => racks::parse(&text),
        }
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        Self::read(bytes, &Reading::default())
    }
}
