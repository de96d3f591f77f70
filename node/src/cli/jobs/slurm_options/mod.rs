//! The options of `sbatch`, `srun` and `#SBATCH` lines. An option that is not listed here is an error.
//!
//! This file declares and parses the options. `convert.rs` turns them into berth's `JobOptions`.
//!
//! To add one of Slurm's options, add a field to `SlurmOptions`, and set the matching field of `JobOptions`
//! in `convert.rs`. Then list the two fields in `job_option_names` there, so that errors name Slurm's flag.
//! If berth has no matching option yet, see `net/src/api/job_options/mod.rs`. An option that is safe to
//! ignore needs only a field in `IgnoredOptions`.
//!
//! When an ignored option starts to take effect, scripts that have it must still run on a cluster that is not
//! upgraded yet, so drop it there with a warning. `--comment` is the example: follow `slurm_comment` through
//! `ClientOptions`, `JobCall` in `cli/jobs/submit.rs`, and `recall` in the server's `handlers/submit.rs`.
//! Slurm's listings show a job's fields in `cli/slurm/job_fields.rs` and `cli/slurm/scontrol.rs`, and
//! `docs/slurm.md` lists the options.

mod convert;

use anyhow::{Context, Result, bail};
use berth_net::api::job_options::{JobOptions, OptionNames};
use berth_sched::text::units::parse_size;
use clap::{Args, CommandFactory, Parser};

use super::script::{Directive, Script};
use super::typed_flags;

/// The options that `sbatch` and `srun` share, with Slurm's names and Slurm's syntax for their values.
#[derive(Args)]
pub(crate) struct SlurmOptions {
    #[arg(short = 'J', long)]
    job_name: Option<String>,
    #[arg(short, long)]
    output: Option<String>,
    #[arg(short, long)]
    error: Option<String>,
    #[arg(long, value_parser = ["append", "truncate"])]
    open_mode: Option<String>,
    #[arg(short = 'D', long, alias = "workdir")]
    chdir: Option<String>,
    #[arg(short, long)]
    partition: Option<String>,
    #[arg(short, long)]
    time: Option<String>,
    #[arg(short = 'N', long)]
    nodes: Option<String>,
    #[arg(short, long)]
    ntasks: Option<u32>,
    #[arg(long, alias = "tasks-per-node", value_parser = clap::value_parser!(u32).range(1..))]
    ntasks_per_node: Option<u32>,
    #[arg(short, long)]
    cpus_per_task: Option<u32>,
    #[arg(long, value_parser = megabytes, overrides_with = "mem_per_cpu")]
    mem: Option<u64>,
    #[arg(long, value_parser = megabytes)]
    mem_per_cpu: Option<u64>,
    /// Only gpu:N
    #[arg(long, overrides_with_all = ["gpus", "gpus_per_node"])]
    gres: Option<String>,
    #[arg(short = 'G', long, overrides_with = "gpus_per_node")]
    gpus: Option<u32>,
    #[arg(long)]
    gpus_per_node: Option<u32>,
    #[arg(long)]
    gpus_per_task: Option<u32>,
    #[arg(long)]
    exclusive: bool,
    #[arg(short = 'w', long)]
    nodelist: Option<String>,
    #[arg(short = 'x', long)]
    exclude: Option<String>,
    #[arg(short = 'C', long)]
    constraint: Option<String>,
    #[arg(long)]
    reservation: Option<String>,
    #[arg(short, long)]
    dependency: Option<String>,
    #[arg(short, long)]
    begin: Option<String>,
    #[arg(short = 'H', long)]
    hold: bool,
    #[arg(short, long)]
    array: Option<String>,
    #[arg(long)]
    signal: Option<String>,
    #[arg(long, overrides_with = "no_requeue")]
    requeue: bool,
    #[arg(long)]
    no_requeue: bool,
    #[arg(long)]
    export: Option<String>,
    #[arg(long)]
    comment: Option<String>,
    #[command(flatten)]
    ignored: IgnoredOptions,

    /// How the user typed each option, by the name of its field. This is not itself an option.
    #[arg(skip)]
    pub(crate) names: OptionNames,
    /// What `%x` stands for in a path if there is no `--job-name`. This is not itself an option.
    #[arg(skip)]
    pub(crate) default_name: String,
}

/// Options that are accepted and ignored, because they change neither a job's placement nor its limits.
#[derive(Args)]
struct IgnoredOptions {
    #[arg(short = 'A', long)]
    account: Option<String>,
    #[arg(long)]
    wckey: Option<String>,
    #[arg(long)]
    mail_type: Option<String>,
    #[arg(long)]
    mail_user: Option<String>,
    #[arg(short = 'Q', long)]
    quiet: bool,
}

/// The command line of `sbatch`. An `#SBATCH` line may have any of its options.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
pub(crate) struct SbatchOptions {
    #[command(flatten)]
    options: SlurmOptions,
    /// Print only the job's id
    #[arg(long)]
    pub(crate) parsable: bool,
    /// Run this shell command in place of a script
    #[arg(long, value_name = "COMMAND", conflicts_with = "script")]
    pub(crate) wrap: Option<String>,
    /// Exit with the job's status, once it has finished
    #[arg(short = 'W', long)]
    pub(crate) wait: bool,
    /// The script and its arguments [default: standard input]
    #[arg(trailing_var_arg = true)]
    pub(crate) script: Vec<String>,
}

/// Parses a size into bytes. As in Slurm, a bare number is in MiB.
fn megabytes(text: &str) -> Result<u64, String> {
    if text.ends_with(|c: char| c.is_ascii_digit()) {
        parse_size(&format!("{text}M"))
    } else {
        parse_size(text)
    }
}

impl SbatchOptions {
    /// Parses a script's `#SBATCH` lines and then this process's command line, which overrides them.
    pub(crate) fn from_script_and_command_line(script: &Script) -> Result<Self> {
        Self::from_directives(&script.directives("#SBATCH")?, &typed_flags::command_line())
    }

    /// Parses `#SBATCH` lines and a command line as one list of words, in which the last value wins.
    /// They are combined before the conversion because Slurm's options depend on each other: a script's
    /// `--ntasks-per-node` multiplies the command line's `--nodes`.
    pub(super) fn from_directives(directives: &[Directive], command_line: &[String]) -> Result<Self> {
        let command = Self::command();
        let mut words = Vec::new();
        let mut names = OptionNames::flags();
        for directive in directives {
            Self::check_directive(&directive.words).with_context(|| directive.line.clone())?;
            words.extend_from_slice(&directive.words);
            names = names.extend(typed_flags::names(&command, &directive.words, Some(&directive.line)));
        }
        words.extend_from_slice(command_line);
        let mut sbatch = Self::parse_words(&words)?;
        sbatch.options.names = names.extend(typed_flags::names(&command, command_line, None));
        Ok(sbatch)
    }

    /// Parses one line alone, so that its mistakes can be reported with its number.
    fn check_directive(words: &[String]) -> Result<()> {
        match Self::parse_words(words)?.script.first() {
            Some(word) => bail!("`{word}` is not an option"),
            None => Ok(()),
        }
    }

    fn parse_words(words: &[String]) -> Result<Self> {
        Self::try_parse_from(words)
            .map_err(|error| typed_flags::without_usage(typed_flags::respell(error, &Self::command(), words)))
    }

    /// The options that `sbatch` gives a job unless the user says otherwise.
    pub(crate) fn defaults(&self, name: &str) -> JobOptions {
        let output = if self.options.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        JobOptions {
            name: Some(name.to_owned()),
            output: Some(output.to_owned()),
            requeue: !self.options.no_requeue,
            ..JobOptions::for_command_line()
        }
    }

    /// Converts the options of a batch job. `default_name` is what `%x` stands for if the job has no name.
    pub(crate) fn into_job_options(mut self, default_name: &str) -> Result<JobOptions> {
        self.options.default_name = default_name.to_owned();
        let mut job = JobOptions::try_from(self.options)?;
        // A script is a single task, so the task's rank, `%t`, is zero in its paths.
        job.output = job.output.map(|path| path.replace("%t", "0"));
        job.error = job.error.map(|path| path.replace("%t", "0"));
        Ok(job)
    }
}
