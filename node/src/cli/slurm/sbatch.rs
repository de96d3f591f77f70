//! `sbatch`: queues a script, with the options of its `#SBATCH` lines and of the command line.

use std::process::ExitCode;

use anyhow::Result;
use berth_net::Client;

use crate::cli::common::{exit_code, print};
use crate::cli::jobs::script::Script;
use crate::cli::jobs::slurm_options::SbatchOptions;
use crate::cli::jobs::submit::JobCall;
use crate::cli::jobs::wait;

pub(super) async fn run(client: &Client, command_line: SbatchOptions) -> Result<ExitCode> {
    let (name, script) = match (&command_line.wrap, command_line.script.first()) {
        (Some(command), _) => ("wrap", Script::new("--wrap", format!("#!/bin/sh\n{command}\n").into())?),
        (None, Some(path)) => (path.rsplit('/').next().unwrap_or_default(), Script::read(path)?),
        (None, None) => ("sbatch", Script::read("/dev/stdin")?),
    };
    let sbatch = SbatchOptions::from_script_and_command_line(&script)?;
    let SbatchOptions { parsable, wait: waits, .. } = sbatch;

    let mut options = sbatch.defaults(name).merge(sbatch.into_job_options(name)?);
    options.command = vec![name.to_owned()];
    options.command.extend(command_line.script.iter().skip(1).cloned());
    let mut call = JobCall::new(options)?;
    script.attach_to(&mut call.submit.job);

    let id = call.queue(client).await?;
    print::line(if parsable { id.to_string() } else { format!("Submitted batch job {id}") })?;
    if !waits {
        return Ok(ExitCode::SUCCESS);
    }
    let job = wait::finished(client, id.into()).await?;
    Ok(exit_code(wait::exit_status(&job)))
}
