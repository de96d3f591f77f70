//! The commands of `berth query`. Scripts parse the answers, so their wording is Fluxion's.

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

pub(super) struct Shell {
    session: Session,
    reading: ReadOptions,
    jobspecs: JobspecCache,
    out: Printer,
}

fn number(word: &str) -> Result<u64> {
    word.parse().map_err(|_| anyhow!("`{word}` is not a whole number"))
}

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
    pub(super) fn new(session: Session, reading: ReadOptions, out: Printer) -> Self {
        Self {
            session,
            reading: ReadOptions { format: None, ..reading },
            jobspecs: JobspecCache::default(),
            out,
        }
    }

    /// Answers are written in bulk, but always before waiting for more input.
    pub(super) fn await_input(&mut self) -> io::Result<()> {
        self.jobspecs.next_turn();
        self.out.start()
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    fn complain(&mut self, message: impl std::fmt::Display) -> io::Result<()> {
        self.flush()?;
        writeln!(io::stderr(), "{message:#}")
    }

    /// Carries out one line, and tells whether to go on.
    pub(super) fn obey(&mut self, line: &str) -> io::Result<bool> {
        let words: Vec<&str> = line_reader::words(line).collect();
        if let ["quit" | "q"] = words[..] {
            return Ok(false);
        }
        if let Err(error) = self.execute(&words) {
            self.complain(format_args!("ERROR: {error:#}"))?;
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
            _ => return Err(senseless(words)),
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
                .attach(read_inventory(Path::new(file), &self.reading)?)
                .map_err(|why| anyhow!("{file}: {why}"))?,
            ["remove", path, "true"] => session.remove_path(path).map_err(Error::msg)?,
            ["remove", ranks, "false"] => session.remove_ranks(ranks).map_err(Error::msg)?,
            _ => return Err(senseless(words)),
        }
        Ok(())
    }

    /// Tells whether the jobspec matched.
    fn find_match(&mut self, how: &str, file: &str) -> Result<bool> {
        let (later_too, keep, explain) = match how {
            "allocate" => (false, true, false),
            "allocate_orelse_reserve" => (true, true, true),
            "allocate_with_satisfiability" => (false, true, true),
            "without_allocating" | "satisfiability" => (false, false, false),
            "without_allocating_future" => (true, false, true),
            _ => bail!("cannot match by `{how}`; `help` lists the ways"),
        };
        let wish = match self.jobspecs.get(&mut self.session, file)? {
            Ok(wish) => wish,
            Err(mistake) => {
                match how {
                    "satisfiability" => self.verdict(false)?,
                    _ => self.report(self.session.rejection(), keep, false)?,
                }
                bail!("{file}: {mistake}");
            }
        };
        let answer = (how != "satisfiability")
            .then(|| self.session.place(&wish, Mode { later_too, keep }, &mut self.out))
            .transpose()?;
        let never = answer
            .is_none_or(|answer| explain && answer.start.is_none())
            .then(|| self.session.satisfiable(&wish).err())
            .flatten();
        match answer {
            Some(answer) => {
                self.report(answer, keep, never.is_some() && !(later_too && self.session.lacks_nodes(&wish)))?
            }
            None => self.verdict(never.is_none())?,
        }
        for why in never.iter() {
            self.complain(format_args!("{file}: {why}"))?;
        }
        Ok(answer.map_or(never.is_none(), |answer| answer.start.is_some()))
    }

    fn verdict(&mut self, satisfiable: bool) -> io::Result<()> {
        let verdict = if satisfiable { "Satisfiable" } else { "Unsatisfiable" };
        writeln!(self.out, "{BANNER}\nINFO: {verdict} request\n{BANNER}")
    }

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

fn senseless(words: &[&str]) -> Error {
    anyhow!("cannot make sense of `{}`; `help` lists the commands", words.join(" "))
}
