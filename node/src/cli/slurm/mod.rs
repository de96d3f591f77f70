//! Slurm's commands. This program acts as one of them when it is started under that command's name, through
//! the links that `berth slurm install` makes. They send the same calls as berth's own commands.
//!
//! Each command has a file of its name. The options that `sbatch` and `srun` share are in
//! `jobs/slurm_options/`, because `berth batch` reads `#SBATCH` lines too. The listings choose jobs with
//! `job_filter.rs`, get their values from `job_fields.rs`, and lay them out with `columns.rs`.
//! This folder imports only `common/` and `jobs/`.

mod columns;
mod job_fields;
mod job_filter;
mod sacct;
mod sbatch;
mod scancel;
mod scontrol;
mod sinfo;
mod squeue;
mod srun;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berth_net::Client;
use clap::{CommandFactory, Parser, Subcommand};

use super::jobs::slurm_options::SbatchOptions;
use super::jobs::typed_flags;

/// Slurm's commands. clap picks the variant by the name that the program was started under.
#[derive(Parser)]
#[command(multicall = true)]
pub(crate) enum Slurm {
    /// Queue a script
    Sbatch(Box<SbatchOptions>),
    /// Run tasks, in the enclosing job if there is one
    Srun(Box<srun::Srun>),
    /// List active jobs
    Squeue(squeue::Squeue),
    /// List jobs, finished ones too
    Sacct(sacct::Sacct),
    /// Cancel or signal jobs
    Scancel(scancel::Scancel),
    /// List queues and nodes
    Sinfo(sinfo::Sinfo),
    /// Show settings and jobs; hold, release and requeue
    Scontrol(scontrol::Scontrol),
}

#[derive(Subcommand)]
pub(super) enum SlurmCommand {
    /// Put sbatch, srun, squeue, sacct, scancel, sinfo and scontrol in a directory, as links to this program
    Install { dir: PathBuf },
}

impl SlurmCommand {
    pub(super) fn run(self) -> Result<()> {
        let Self::Install { dir } = self;
        let program = std::env::current_exe()?;
        let links: Vec<_> =
            Slurm::command().get_subcommands().map(|command| dir.join(command.get_name())).collect();
        let links_to_berth =
            |link: &Path| link.read_link().is_ok_and(|target| target.file_name() == program.file_name());
        for link in &links {
            ensure!(
                link.symlink_metadata().is_err() || links_to_berth(link),
                "{} is in the way; choose another directory",
                link.display()
            );
        }
        std::fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        for link in &links {
            let _ = std::fs::remove_file(link);
            std::os::unix::fs::symlink(&program, link)
                .with_context(|| format!("cannot create {}", link.display()))?;
        }
        Ok(())
    }
}

impl Slurm {
    /// Parses the command line if this program was started under the name of one of Slurm's commands, and
    /// otherwise returns `None`. A usage error ends the process.
    pub(super) fn parse_if_called() -> Option<Self> {
        let program = PathBuf::from(std::env::args_os().next()?);
        let commands = Self::command();
        let command = commands.find_subcommand(program.file_name()?)?;
        match Self::try_parse() {
            Ok(parsed) => Some(parsed),
            Err(error) if ["sbatch", "srun"].contains(&command.get_name()) => {
                typed_flags::respell(error, command, &typed_flags::command_line()).exit()
            }
            Err(error) => error.exit(),
        }
    }

    pub(super) async fn run(self, client: &Client) -> Result<ExitCode> {
        match self {
            Self::Sbatch(options) => return sbatch::run(client, *options).await,
            Self::Srun(srun) => return srun.run(client).await,
            Self::Squeue(squeue) => squeue.run(client).await?,
            Self::Sacct(sacct) => sacct.run(client).await?,
            Self::Scancel(scancel) => scancel.run(client).await?,
            Self::Sinfo(sinfo) => sinfo.run(client).await?,
            Self::Scontrol(scontrol) => scontrol.run(client).await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
