//! Making a step from the options of `berth run` or `srun`.

use anyhow::{Result, bail, ensure};
use berth_net::api::job_options::JobOptions;

use super::{Step, enclosing_job};
use crate::cli::common::print::say;
use crate::cli::common::sink::Sink;
use crate::cli::jobs::environment::{environment, slurm_variables};
use crate::cli::jobs::submit::current_dir;

impl Step {
    /// Refuses the options that only a whole job can have.
    pub(crate) fn check_options(options: &JobOptions) -> Result<()> {
        if options.client.slurm_comment.is_some() {
            say("--comment has no effect on a step");
        }
        // Each row has what to call some options, and then each option's key and whether it was given.
        let job_only: &[(&str, &[(&str, bool)])] = &[
            (
                "--jobspec or --shape",
                &[("jobspec", options.jobspec.is_some()), ("shape", options.shape.is_some())],
            ),
            ("--time or --signal", &[("time", options.time.is_some()), ("signal", options.signal.is_some())]),
            (
                "--mem or --ssd",
                &[
                    ("mem", options.mem.is_some()),
                    ("mem_per_task", options.mem_per_task.is_some()),
                    ("slurm_mem_per_cpu", options.slurm_mem_per_cpu.is_some()),
                    ("ssd", options.ssd.is_some()),
                ],
            ),
            (
                "--exclusive or --same-rack",
                &[("exclusive", options.exclusive), ("same_rack", options.same_rack)],
            ),
            (
                "a choice of nodes",
                &[("requires", options.requires.is_some()), ("reservation", options.reservation.is_some())],
            ),
            (
                "--queue or --urgency",
                &[("queue", options.queue.is_some()), ("urgency", options.urgency.is_some())],
            ),
            (
                "--hold, --dependency or --begin",
                &[
                    ("hold", options.hold),
                    ("dependency", !options.dependency.is_empty()),
                    ("begin", options.begin.is_some()),
                ],
            ),
            ("--array", &[("array", options.array.is_some())]),
            ("--comment", &[("comment", options.comment.is_some())]),
            (
                "--spread, --near or --avoid",
                &[
                    ("spread", options.spread),
                    ("near", !options.near.is_empty()),
                    ("avoid", !options.avoid.is_empty()),
                ],
            ),
        ];
        for &(description, keys) in job_only {
            if let Some((key, _)) = keys.iter().find(|(_, is_given)| *is_given) {
                // A user of `srun` typed Slurm's flag, and would not know berth's.
                let what = options.names.get(key).map_or(description, |typed| &typed.flag);
                bail!(
                    "inside a job this runs a step, which cannot have {what}; use `berth submit` for a new job"
                );
            }
        }
        Ok(())
    }

    pub(crate) fn from_options(options: &JobOptions) -> Result<Self> {
        ensure!(!options.command.is_empty(), "name a command");
        let cwd = options.directory(Some(&current_dir()?), None)?;
        // A step unsets none of its job's variables, and keeps the directory that the job was submitted from.
        let mut variables = slurm_variables(options);
        variables.retain(|_, value| value.is_some());
        if enclosing_job().is_some() {
            variables.remove("SLURM_SUBMIT_DIR");
        }
        Ok(Self {
            command: options.command.clone(),
            environment: environment(options.client.export.as_deref(), &variables),
            has_terminal: options.client.pty,
            nodes: options.nodes,
            tasks: options.tasks,
            cores: options.cores.unwrap_or(1),
            gpus: options.gpus.max(options.gpus_per_node).unwrap_or(0),
            sink: Sink {
                dir: cwd.clone().into(),
                output: options.output.clone(),
                error: options.error.clone(),
                append: options.append,
                labelled: options.client.rank_lines,
            },
            cwd,
        })
    }
}
