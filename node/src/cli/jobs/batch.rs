//! `berth batch`: a script, with options in its first comments.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use berth_net::Client;
use berth_net::api::jobs::Submit;
use berth_sched::job::JobKind;
use berth_sched::text;
use clap::{CommandFactory, FromArgMatches, Parser};

use super::submit::JobOptions;
use crate::cli::common::files::read_file;
use crate::cli::{say, slurm};

const MAX_SCRIPT_MIB: u64 = 1;

pub(crate) struct Script {
    name: String,
    bytes: Vec<u8>,
}

/// A job's options, of which the last given wins.
#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct Merged {
    #[arg(long)]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: JobOptions,
}

/// The first line of one of clap's messages, which says what is wrong.
pub(crate) fn complaint(error: clap::Error) -> anyhow::Error {
    let message = error.to_string();
    anyhow!("{}", message.lines().next().unwrap_or_default().trim_start_matches("error: "))
}

pub(crate) fn parse_options(
    words: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> Result<JobOptions> {
    Merged::try_parse_from(words).map(|merged| merged.options).map_err(complaint)
}

/// Options that say one thing in different ways.
const ALTERNATIVES: [&[&str]; 3] =
    [&["mem", "mem_per_task", "slurm_mem_per_cpu"], &["gpus", "gpus_per_node"], &["spread", "same_rack"]];

/// Parses a script's options and then the command line's. A later option also replaces its alternatives.
fn parse_in_order(words: impl Iterator<Item = OsString>) -> Result<JobOptions> {
    let mut command = Merged::command();
    for names in ALTERNATIVES {
        for name in names {
            command = command.mut_arg(name, |option| option.overrides_with_all(names));
        }
    }
    let matches = command.try_get_matches_from(words).map_err(complaint)?;
    Ok(Merged::from_arg_matches(&matches).map_err(complaint)?.options)
}

/// A script saved on Windows runs like any other, in whatever code page. One with an archive on its end is left alone.
fn with_unix_line_ends(bytes: Vec<u8>) -> Vec<u8> {
    if let Ok(text) = text::decode(&bytes) {
        return text.replace("\r\n", "\n").into_bytes();
    }
    let lines = || bytes.split_inclusive(|&byte| byte == b'\n');
    if lines().any(|line| line.ends_with(b"\n") && !line.ends_with(b"\r\n")) {
        return bytes;
    }
    let mut converted = Vec::new();
    for line in lines() {
        match line.strip_suffix(b"\r\n") {
            Some(content) => converted.extend([content, b"\n"].concat()),
            None => converted.extend(line),
        }
    }
    converted
}

impl Script {
    pub(crate) fn new(name: &str, bytes: Vec<u8>) -> Result<Self> {
        let mut bytes = with_unix_line_ends(bytes);
        // With only the classic Mac's line ends, all of it would be one comment.
        if !bytes.contains(&b'\n') {
            for byte in bytes.iter_mut().filter(|byte| **byte == b'\r') {
                *byte = b'\n';
            }
        }
        ensure!(!bytes.trim_ascii().is_empty(), "{name} is empty");
        ensure!(
            !bytes.starts_with(b"\x7fELF"),
            "{name} is a program, not a script; use `berth submit` for it"
        );
        Ok(Self { name: name.to_owned(), bytes })
    }

    pub(crate) fn read(name: &str) -> Result<Self> {
        Self::new(name, read_file(Path::new(name), MAX_SCRIPT_MIB)?)
    }

    /// The words after a marker such as `#SBATCH`, once `check` has passed each line's.
    pub(crate) fn directives(
        &self,
        marker: &str,
        check: impl Fn(&[String]) -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut all = Vec::new();
        let mut in_header = true;
        for (number, line) in (1..).zip(String::from_utf8_lossy(&self.bytes).lines().map(str::trim)) {
            in_header &= line.is_empty() || line.starts_with('#');
            let Some(rest) = line.strip_prefix(marker).filter(|rest| rest.starts_with(char::is_whitespace))
            else {
                continue;
            };
            let place = format!("{}, line {number}", self.name);
            if !in_header {
                say(format_args!("{place}: this {marker} comes after the first command, and has no effect"));
                continue;
            }
            let words = shlex::split(rest).context("a quotation mark is not closed");
            all.extend(words.and_then(|words| check(&words).map(|()| words)).context(place)?);
        }
        Ok(all)
    }

    /// Makes a job run this once, on its first node.
    pub(crate) fn lead(self, call: &mut Submit) {
        let first =
            String::from_utf8_lossy(self.bytes.split(|&byte| byte == b'\n').next().unwrap_or_default());
        // As for the kernel, all that follows the program is one argument.
        let line = first.strip_prefix("#!").unwrap_or("/bin/sh").trim();
        let interpreter = line.splitn(2, [' ', '\t']).map(|word| word.trim().to_owned()).collect();
        (call.job.kind, call.job.script) = (JobKind::Script { interpreter }, self.bytes);
    }
}

pub(crate) async fn run(client: &Client, given: JobOptions) -> Result<()> {
    let script = Script::read(given.command.first().context("name a script")?)?;
    let theirs = script.directives("#SBATCH", slurm::check_directive)?;
    let ours = script.directives("#BERTH", |words| {
        let options = parse_options(words.iter().map(String::as_str).chain(["--", "script"]))?;
        ensure!(options.command == ["script"], "`{}` is not an option", options.command[0]);
        Ok(())
    })?;
    let theirs = slurm::translate(&theirs)?;
    // Within one kind of line, alternatives are a mistake.
    for words in [&theirs, &ours] {
        parse_options(words.iter().map(String::as_str).chain(["--", "script"]))?;
    }
    let directives = theirs.into_iter().chain(ours).map(OsString::from);
    let typed = std::env::args_os().skip_while(|word| word != "batch").skip(1);
    let options = parse_in_order(directives.chain(typed))?;
    let dry_run = options.dry_run_format();
    let mut call = options.into_detached_call()?;
    script.lead(&mut call.submit);
    call.queue_or_try(client, dry_run).await
}
