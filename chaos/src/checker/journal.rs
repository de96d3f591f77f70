//! What the tasks wrote about themselves. They append to one file, so its order is time, and no clock is trusted.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_sched::job::{Attempt, JobId};

/// One task, from its first line to its last. A killed task lived a little longer than that, never less.
#[derive(Debug)]
pub(crate) struct Run {
    pub(crate) attempt: Attempt,
    pub(crate) node: String,
    pub(crate) rank: u32,
    pub(crate) gpus: Vec<String>,
    /// Its directory on the rack's storage.
    pub(crate) share: Option<PathBuf>,
    pub(crate) first: usize,
    pub(crate) last: usize,
    pub(crate) starts: u32,
    /// Whether it reached its own end.
    pub(crate) ended: bool,
    pub(crate) lost_its_share: bool,
}

#[derive(Default)]
pub(crate) struct Journal {
    runs: BTreeMap<(Attempt, String, u32), Run>,
    lines: usize,
    pub(super) garbled: Vec<String>,
}

impl Journal {
    /// Takes a line of the form `WHAT JOB.ATTEMPT NODE RANK GPUS SHARE`, with `-` for none.
    pub(crate) fn add(&mut self, line: &str) {
        self.lines += 1;
        if self.parse(line).is_none() {
            self.garbled.push(line.to_owned());
        }
    }

    fn parse(&mut self, line: &str) -> Option<()> {
        let fields: Vec<&str> = line.splitn(6, ' ').collect();
        let &[what, attempt, node, rank, gpus, share] = &fields[..] else { return None };
        let attempt = attempt.parse().ok()?;
        let rank = rank.parse().ok()?;
        let run = self.runs.entry((attempt, node.to_owned(), rank)).or_insert_with(|| Run {
            attempt,
            node: node.to_owned(),
            rank,
            gpus: gpus.split(',').filter(|&gpu| gpu != "-").map(str::to_owned).collect(),
            share: (share != "-").then(|| share.into()),
            first: self.lines,
            last: self.lines,
            starts: 0,
            ended: false,
            lost_its_share: false,
        });
        run.last = self.lines;
        match what {
            "start" => run.starts += 1,
            "alive" => {}
            "no-share" => run.lost_its_share = true,
            "end" => run.ended = true,
            _ => return None,
        }
        Some(())
    }

    pub(crate) fn len(&self) -> usize {
        self.lines
    }

    pub(crate) fn runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.values()
    }

    pub(crate) fn of(&self, job: JobId) -> impl Iterator<Item = &Run> {
        let from = (Attempt { job, number: 0 }, String::new(), 0);
        self.runs.range(from..).map(|(_, run)| run).take_while(move |run| run.attempt.job == job)
    }
}
