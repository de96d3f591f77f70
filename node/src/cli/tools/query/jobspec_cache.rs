//! Compiled jobspecs, kept for as long as their files stay the same.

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
    by_path: HashMap<String, Known>,
    /// Counts the times that the program has read more input.
    turn: u64,
}

struct Known {
    contents: Vec<u8>,
    wish: Result<CompiledJobspec, ParseError>,
    /// The last turn in which the file was read.
    checked: u64,
}

impl JobspecCache {
    /// A change that must count for a command comes before that command is sent, so once a turn is enough to look.
    pub(super) fn next_turn(&mut self) {
        self.turn += 1;
    }

    /// For when the graph has changed.
    pub(super) fn clear(&mut self) {
        self.by_path.clear();
    }

    /// Fails if the file cannot be read. The inner result is what it holds.
    pub(super) fn get(
        &mut self,
        session: &mut Session,
        path: &str,
    ) -> Result<Result<CompiledJobspec, ParseError>> {
        let known = self.by_path.get_mut(path);
        if let Some(known) = known.as_ref().filter(|known| known.checked == self.turn) {
            return Ok(known.wish.clone());
        }
        let contents = read_file(Path::new(path), MAX_JOBSPEC_MIB)?;
        if let Some(known) = known.filter(|known| known.contents == contents) {
            known.checked = self.turn;
            return Ok(known.wish.clone());
        }
        let wish = Jobspec::parse(&contents).and_then(|jobspec| Ok(session.compile(jobspec, path)?));
        if self.by_path.len() == CAPACITY {
            self.clear();
        }
        self.by_path.insert(path.to_owned(), Known { contents, wish: wish.clone(), checked: self.turn });
        Ok(wish)
    }
}
