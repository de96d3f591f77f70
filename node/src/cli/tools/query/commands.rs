//! The commands of `berth query`. Their answers are worded exactly as Fluxion's are, because scripts parse
//! them.

use std::io;
use std::io::Write;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use berth_sched::formats::graph::ReadOptions;
use berth_sched::query::{Answer, Listing, Mode, Session};
use berth_sched::time::Timestamp;
use berth_server::graph_file::read_inventory;

use super::jobspec_cache::JobspecCache;
use super::line_reader;
use super::printer::Printer;
use crate::cli::common::files::{MAX_GRAPH_MIB, read_file};

const BANNER: &str = "INFO: =============================";

pub(super) const HELP: &str = "\
match|m HOW JOBSPEC                  HOW: allocate, allocate_orelse_reserve, allocate_with_satisfiability,
multi-match|M HOW JOBSPEC...              satisfiability, without_allocating, without_allocating_future
cancel|c ID                          release all of a job
partial-cancel|pc ID rv1exec|jgf FILE    release the ranks or vertices in FILE
info|i ID                            a job's state and start
update|u allocate|reserve jgf|jgf_shorthand|rv1exec FILE ID START DURATION
                                     book the resources in FILE
find|f EXPRESSION                    status= sched-now= sched-future= names= property= jobid-alloc=,
                                     with and, or and brackets
set-status PATH up|down              get-status PATH
set-property PATH NAME=VALUE         get-property PATH
attach FILE                          add what a graph has that this one lacks
remove PATH true                     remove RANKS false
help|h                               quit|q
";

/// Carries out the commands of one run of `berth query`.
pub(super) struct Shell {
    session: Session,
    read_options: ReadOptions,
    jobspecs: JobspecCache,
    out: Printer,
}

fn number(word: &str) -> Result<u64> {
    word.parse().map_err(|_| anyhow!("`{word}` is not a whole number"))
}

/// Reads a file that lists resources, for `partial-cancel` or `update`.
fn listing(format: &str, file: &str) -> Result<Listing> {
    let bytes = read_file(Path::new(file), MAX_GRAPH_MIB)?;
    match format {
        "rv1exec" => Listing::from_rv1(&bytes),
        "jgf" | "jgf_shorthand" => Listing::from_jgf(&bytes, format != "jgf"),
        _ => bail!("cannot read `{format}` here; use rv1exec, jgf or jgf_shorthand"),
    }
    .with_context(|| file.to_owned())
}

impl Shell {
    pub(super) fn new(session: Session, read_options: ReadOptions, out: Printer) -> Self {
        Self {
            session,
            read_options: ReadOptions { format: None, ..read_options },
            jobspecs: JobspecCache::default(),
            out,
        }
    }

    /// Call this before waiting for more input. Answers are buffered, and this starts writing them, since the
    /// other side may be waiting for them.
    pub(super) fn await_input(&mut self) -> io::Result<()> {
        self.jobspecs.next_turn();
        self.out.start()
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn print_error(&mut self, message: impl std::fmt::Display) -> io::Result<()> {
        self.flush()?;
        writeln!(io::stderr(), "{message:#}")
    }

    /// Carries out one line of input. Returns false if it was `quit`.
    pub(super) fn run_line(&mut self, line: &str) -> io::Result<bool> {
        let words: Vec<&str> = line_reader::words(line).collect();
        if let ["quit" | "q"] = words[..] {
            return Ok(false);
        }
        if let Err(error) = self.execute(&words) {
            self.print_error(format_args!("ERROR: {error:#}"))?;
        }
        Ok(true)
    }

    fn execute(&mut self, words: &[&str]) -> Result<()> {
        let session = &mut self.session;
        let out = &mut self.out;
        let no_such =
            |out: &mut Printer, path| writeln!(out, "Could not find path {path} in resource graph.");
        match *words {
            [] => {}
            ["match" | "m", how, file] => _ = self.find_match(how, file)?,
            ["multi-match" | "M", how, ref files @ ..] if !files.is_empty() => {
                for file in files {
                    if !self.find_match(how, file)? {
                        break;
                    }
                }
            }
            ["cancel" | "c", job] => session.cancel(number(job)?).map_err(Error::msg)?,
            ["partial-cancel" | "pc", job, format, file] => {
                let job = number(job)?;
                let listing = listing(format, file)?;
                let is_active = session.job(job).is_ok_and(|job| job.state() == "ALLOCATED");
                if let Err(why) = session.release(job, &listing) {
                    if is_active {
                        writeln!(out, "remove: partial_cancel returned error.")?;
                    }
                    bail!("{file}: {why}");
                }
            }
            ["info" | "i", id] => {
                let job = session.job(number(id)?).map_err(Error::msg)?;
                writeln!(out, "INFO: {id}, {}, {}, {}, 0", job.state(), seconds(job.start()), job.source)?;
            }
            ["update" | "u", "allocate" | "reserve", format, file, job, start, duration] => {
                let start = Timestamp(0).after(Some(Duration::from_secs(number(start)?)));
                let limit = Duration::from_secs(number(duration)?);
                ensure!(!limit.is_zero(), "the duration must be more than zero");
                let job = number(job)?;
                let listing = listing(format, file)?;
                let mut text = Vec::new();
                let (answer, obstacle) =
                    session.update(job, &listing, file, start, limit, &mut text).map_err(Error::msg)?;
                out.write_all(&text)?;
                self.report(answer, true, false)?;
                obstacle.map_or(Ok(()), |why| Err(anyhow!("{file}: {why}")))?;
            }
            ["find" | "f", ref terms @ ..] => {
                let expression = terms.join(" ");
                let mut text = Vec::new();
                session.find(&expression, &mut text).map_err(Error::msg)?;
                out.write_all(&text)?;
                writeln!(out, "{BANNER}\nINFO: EXPRESSION=\"{expression}\"\n{BANNER}")?;
            }
            ["get-status", path] => match &session.statuses(path).map_err(Error::msg)?[..] {
                [] => no_such(out, path)?,
                each => each
                    .iter()
                    .try_for_each(|&up| writeln!(out, "{path} is {}", if up { "up" } else { "down" }))?,
            },
            ["set-status", path, status @ ("up" | "down")] => {
                if !session.set_up(path, status == "up").map_err(Error::msg)? {
                    no_such(out, path)?;
                }
            }
            ["get-property", path] => match &session.properties(path).map_err(Error::msg)?[..] {
                [] => no_such(out, path)?,
                each => each.iter().try_for_each(|properties| match properties {
                    [] => writeln!(out, "No properties were found for {path}."),
                    _ => properties.iter().try_for_each(|(name, value)| writeln!(out, "{name}={value}")),
                })?,
            },
            ["set-property" | "attach" | "remove", ..] => self.change_graph(words)?,
            ["help" | "h"] => out.write_all(HELP.as_bytes())?,
            _ => return Err(unknown_command(words)),
        }
        Ok(())
    }

    fn change_graph(&mut self, words: &[&str]) -> Result<()> {
        let session = &mut self.session;
        let out = &mut self.out;
        self.jobspecs.clear();
        match *words {
            ["set-property", path, setting] => {
                match setting.split_once('=').filter(|(name, value)| !name.is_empty() && !value.is_empty()) {
                    Some((name, value)) if session.set_property(path, name, value) => {}
                    Some(_) => writeln!(out, "Couldn't find path {path} in resource graph.")?,
                    None => writeln!(
                        out,
                        "Incorrect input format.\nPlease use `set-property <resource> PROPERTY=VALUE`."
                    )?,
                }
            }
            ["attach", file] => session
                .attach(read_inventory(Path::new(file), &self.read_options)?)
                .map_err(|why| anyhow!("{file}: {why}"))?,
            ["remove", path, "true"] => session.remove_path(path).map_err(Error::msg)?,
            ["remove", ranks, "false"] => session.remove_ranks(ranks).map_err(Error::msg)?,
            _ => return Err(unknown_command(words)),
        }
        Ok(())
    }

    /// Carries out a `match` command in the way that `how` names. Returns whether the jobspec matched.
    fn find_match(&mut self, how: &str, file: &str) -> Result<bool> {
        let (later_too, keep, explain) = match how {
            "allocate" => (false, true, false),
            "allocate_orelse_reserve" => (true, true, true),
            "allocate_with_satisfiability" => (false, true, true),
            "without_allocating" | "satisfiability" => (false, false, false),
            "without_allocating_future" => (true, false, true),
            _ => bail!("cannot match by `{how}`; `help` lists the ways"),
        };
        let jobspec = match self.jobspecs.get(&mut self.session, file)? {
            Ok(jobspec) => jobspec,
            Err(error) => {
                match how {
                    "satisfiability" => self.verdict(false)?,
                    _ => self.report(self.session.rejection(), keep, false)?,
                }
                bail!("{file}: {error}");
            }
        };
        let mut answer = None;
        if how != "satisfiability" {
            answer = Some(self.session.place(&jobspec, Mode { later_too, keep }, &mut self.out)?);
        }
        // Why the request can never fit, if it cannot and this way of matching asks.
        let mut never = None;
        if answer.is_none_or(|answer| explain && answer.start.is_none()) {
            never = self.session.satisfiable(&jobspec).err();
        }
        match answer {
            Some(answer) => self.report(
                answer,
                keep,
                never.is_some() && !(later_too && self.session.lacks_nodes(&jobspec)),
            )?,
            None => self.verdict(never.is_none())?,
        }
        if let Some(why) = &never {
            self.print_error(format_args!("{file}: {why}"))?;
        }
        Ok(answer.map_or(never.is_none(), |answer| answer.start.is_some()))
    }

    fn verdict(&mut self, satisfiable: bool) -> io::Result<()> {
        let verdict = if satisfiable { "Satisfiable" } else { "Unsatisfiable" };
        writeln!(self.out, "{BANNER}\nINFO: {verdict} request\n{BANNER}")
    }

    /// Prints the answer to a match. `kept` says whether its resources were booked, and `never` that the
    /// request is unsatisfiable.
    fn report(&mut self, Answer { job, start }: Answer, kept: bool, never: bool) -> io::Result<()> {
        let out = &mut self.out;
        let state = |otherwise| if kept { otherwise } else { "MATCHED" };
        match start.map(seconds) {
            Some(0) => writeln!(
                out,
                "{BANNER}\nINFO: JOBID={job}\nINFO: RESOURCES={}\nINFO: SCHEDULED AT=Now\n{BANNER}",
                state("ALLOCATED")
            ),
            Some(at) => writeln!(
                out,
                "{BANNER}\nINFO: JOBID={job}\nINFO: RESOURCES={}\nINFO: SCHEDULED AT={at}\n{BANNER}",
                state("RESERVED")
            ),
            None => {
                let unsatisfiable = if never { "INFO: Unsatisfiable request\n" } else { "" };
                writeln!(
                    out,
                    "{BANNER}\nINFO: No matching resources found\n{unsatisfiable}INFO: JOBID={job}\n{BANNER}"
                )
            }
        }
    }
}

fn seconds(time: Timestamp) -> u64 {
    time.0.div_ceil(1000)
}

fn unknown_command(words: &[&str]) -> Error {
    anyhow!("cannot make sense of `{}`; `help` lists the commands", words.join(" "))
}
