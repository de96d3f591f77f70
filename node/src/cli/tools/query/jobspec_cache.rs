//! A cache of compiled jobspecs for `berth query`. An entry is used for as long as its file's contents stay
//! the same.

use std::collections::HashMap;
use std::path::Path;

use anyhow::Result;
use berth_sched::formats::jobspec::Jobspec;
use berth_sched::query::{CompiledJobspec, Session};
use berth_sched::text::ParseError;

use crate::cli::common::files::{MAX_JOBSPEC_MIB, read_file};

const CAPACITY: usize = 1024;

#[derive(Default)]
pub(super) struct JobspecCache {
    by_path: HashMap<String, Cached>,
    /// How many times `berth query` has read more input. A cached file is checked for changes once in each
    /// such turn.
    turn: u64,
}

struct Cached {
    contents: Vec<u8>,
    jobspec: Result<CompiledJobspec, ParseError>,
    /// The turn in which the file was last read.
    checked: u64,
}

impl JobspecCache {
    /// Starts a new turn. A user who changes a jobspec does so before sending the command that uses it, so it
    /// is enough to read each file once after each read of input.
    pub(super) fn next_turn(&mut self) {
        self.turn += 1;
    }

    /// Forgets every jobspec. Call it when the graph has changed, since they are compiled for one graph.
    pub(super) fn clear(&mut self) {
        self.by_path.clear();
    }

    /// The compiled jobspec in a file. The outer error means that the file cannot be read, and the inner one
    /// that it is not a valid jobspec.
    pub(super) fn get(
        &mut self,
        session: &mut Session,
        path: &str,
    ) -> Result<Result<CompiledJobspec, ParseError>> {
        let cached = self.by_path.get_mut(path);
        if let Some(cached) = cached.as_ref().filter(|cached| cached.checked == self.turn) {
            return Ok(cached.jobspec.clone());
        }
        let contents = read_file(Path::new(path), MAX_JOBSPEC_MIB)?;
        if let Some(cached) = cached.filter(|cached| cached.contents == contents) {
            cached.checked = self.turn;
            return Ok(cached.jobspec.clone());
        }
        let jobspec = Jobspec::parse(&contents).and_then(|jobspec| Ok(session.compile(jobspec, path)?));
        if self.by_path.len() == CAPACITY {
            self.clear();
        }
        self.by_path
            .insert(path.to_owned(), Cached { contents, jobspec: jobspec.clone(), checked: self.turn });
        Ok(jobspec)
    }
}
