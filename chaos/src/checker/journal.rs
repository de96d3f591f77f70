//! The journal: the lines that a drill's tasks write about themselves (see `drill/task.sh`).
//!
//! On a local cluster all tasks append to one file, so the order of its lines is the order in time, and no
//! clock has to be trusted.

use std::collections::BTreeMap;
use std::path::PathBuf;

use berth_sched::job::{Attempt, JobId};

/// What the journal says about one task. A task that was killed lived a little beyond its last line, but
/// never ended before it.
#[derive(Debug)]
pub(crate) struct TaskHistory {
    pub(crate) attempt: Attempt,
    pub(crate) node: String,
    pub(crate) rank: u32,
    /// The entries of the task's `CUDA_VISIBLE_DEVICES`.
    pub(crate) gpus: Vec<String>,
    /// The directory of the job's SSD share, if it has one.
    pub(crate) ssd_dir: Option<PathBuf>,
    /// The number of the task's first line in the journal, which serves as the time of its start.
    pub(crate) first_line: usize,
    /// The number of the task's latest line in the journal.
    pub(crate) last_line: usize,
    /// The number of `start` lines, which should be 1.
    pub(crate) starts: u32,
    /// Whether the task wrote its `end` line, and so was not killed.
    pub(crate) ended: bool,
    /// Whether the task ever found that the file it had put in its SSD share was gone.
    pub(crate) lost_its_ssd: bool,
}

/// The lines that have been read so far, gathered by task.
#[derive(Default)]
pub(crate) struct Journal {
    /// The key is a task's attempt, node and rank.
    tasks: BTreeMap<(Attempt, String, u32), TaskHistory>,
    lines: usize,
    /// The lines that could not be parsed.
    pub(super) garbled: Vec<String>,
}

impl Journal {
    /// Adds a line of the form `EVENT JOB.ATTEMPT NODE RANK GPUS SSD_DIR`. The last two fields are `-` if the
    /// task has no GPUs or no SSD share.
    pub(crate) fn add(&mut self, line: &str) {
        self.lines += 1;
        if self.parse(line).is_none() {
            self.garbled.push(line.to_owned());
        }
    }

    /// Updates a task from one line, or returns `None` if the line is malformed.
    fn parse(&mut self, line: &str) -> Option<()> {
        let fields: Vec<&str> = line.splitn(6, ' ').collect();
        let &[event, attempt, node, rank, gpus, ssd_dir] = &fields[..] else { return None };
        let attempt = attempt.parse().ok()?;
        let rank = rank.parse().ok()?;
        let task = self.tasks.entry((attempt, node.to_owned(), rank)).or_insert_with(|| TaskHistory {
            attempt,
            node: node.to_owned(),
            rank,
            gpus: gpus.split(',').filter(|&gpu| gpu != "-").map(str::to_owned).collect(),
            ssd_dir: if ssd_dir == "-" { None } else { Some(ssd_dir.into()) },
            first_line: self.lines,
            last_line: self.lines,
            starts: 0,
            ended: false,
            lost_its_ssd: false,
        });
        task.last_line = self.lines;
        match event {
            "start" => task.starts += 1,
            "alive" => {}
            "no-share" => task.lost_its_ssd = true,
            "end" => task.ended = true,
            _ => return None,
        }
        Some(())
    }

    /// The number of lines that have been added.
    pub(crate) fn len(&self) -> usize {
        self.lines
    }

    pub(crate) fn tasks(&self) -> impl Iterator<Item = &TaskHistory> {
        self.tasks.values()
    }

    /// The tasks of all attempts of one job.
    pub(crate) fn of(&self, job: JobId) -> impl Iterator<Item = &TaskHistory> {
        let from = (Attempt { job, number: 0 }, String::new(), 0);
        self.tasks.range(from..).map(|(_, task)| task).take_while(move |task| task.attempt.job == job)
    }
}
