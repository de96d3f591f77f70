//! `srun`: runs tasks attached to this process, as a step of the enclosing job or else as a new job.

use std::process::ExitCode;

use anyhow::Result;
use berth_net::Client;
use berth_net::api::job_options::JobOptions;
use clap::{Args, Command};

use crate::cli::jobs::slurm_options::SlurmOptions;
use crate::cli::jobs::{attached, typed_flags};

#[derive(Args)]
#[command(args_override_self = true)]
pub(crate) struct Srun {
    #[command(flatten)]
    options: SlurmOptions,
    /// Put each line's rank before it
    #[arg(short, long)]
    label: bool,
    /// Give the first task a terminal
    #[arg(long)]
    pty: bool,
    /// Output is never held back
    #[arg(short, long)]
    unbuffered: bool,
    /// Steps always share all that their job holds
    #[arg(long)]
    overlap: bool,
    /// Tasks may use all of their job's cores
    #[arg(long, alias = "cpu_bind", value_parser = ["q", "quiet", "none", "no"])]
    cpu_bind: Option<String>,
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<String>,
}

impl Srun {
    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        let mut slurm = self.options;
        let command = Self::augment_args(Command::new("srun"));
        slurm.names = typed_flags::names(&command, &typed_flags::command_line(), None);
        slurm.default_name = self.command[0].rsplit('/').next().unwrap_or_default().to_owned();

        let mut options = JobOptions::try_from(slurm)?;
        options.command = self.command;
        options.client.pipe = !self.pty;
        options.client.pty = self.pty;
        options.client.rank_lines = self.label;
        // `--pty` conflicts with `--label`, and with files for the output.
        options.check()?;
        attached::run(client, options).await
    }
}
