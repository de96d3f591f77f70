//! The commands of `berth query`. Scripts parse the answers, so their wording is Fluxion's.

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use berth_sched::graph::Reading;
use berth_sched::query::{Answer, Listing, Mode, Session};
use berth_sched::time::Timestamp;

use super::printer::Printer;
use super::wishes::Wishes;
use crate::cli::{MAX_GRAPH_MIB, read_file, read_inventory};

const BULK_BYTES: usize = 1 << 18;
const BANNER: &[u8] = b"INFO: =============================\n";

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
    reading: Reading,
    wishes: Wishes,
    answers: Vec<u8>,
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
    pub(super) fn new(session: Session, reading: Reading, out: Printer) -> Self {
        Self {
            session,
            reading: Reading { format: None, ..reading },
            wishes: Wishes::default(),
            answers: Vec::new(),
            out,
        }
    }

    /// Answers are written in bulk, but always before waiting for more input.
    pub(super) fn await_input(&mut self) -> io::Result<()> {
        self.wishes.next_turn();
        self.out.start(&mut self.answers)
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.out.start(&mut self.answers)?;
        self.out.finish()
    }

    fn complain(&mut self, message: impl std::fmt::Display) -> io::Result<()> {
        self.flush()?;
        writeln!(io::stderr(), "{message:#}")
    }

    /// Carries out one line, and tells whether to go on.
    pub(super) fn obey(&mut self, line: &str) -> io::Result<bool> {
        let words = line.trim_start_matches('\u{feff}').split_ascii_whitespace();
        let words: Vec<&str> = words.take_while(|word| !word.starts_with('#')).collect();
        if let ["quit" | "q"] = words[..] {
            return Ok(false);
        }
        if let Err(error) = self.execute(&words) {
            self.complain(format_args!("ERROR: {error:#}"))?;
        }
        if self.answers.len() >= BULK_BYTES {
            self.out.start(&mut self.answers)?;
        }
        Ok(true)
    }

    fn execute(&mut self, words: &[&str]) -> Result<()> {
        let (session, out) = (&mut self.session, &mut self.answers);
        let no_such =
            |out: &mut Vec<u8>, path| writeln!(out, "Could not find path {path} in resource graph.");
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
                let (job, listing) = (number(job)?, listing(format, file)?);
                let is_active = session.job(job).is_ok_and(|job| job.state() == "ALLOCATED");
                if let Err(why) = session.release(job, &listing) {
                    out.extend(b"remove: partial_cancel returned error.\n".iter().filter(|_| is_active));
                    bail!("{file}: {why}");
                }
            }
            ["info" | "i", id] => {
                let job = session.job(number(id)?).map_err(Error::msg)?;
                writeln!(out, "INFO: {id}, {}, {}, {}, 0", job.state(), seconds(job.start()), job.source)?;
            }
            ["update" | "u", "allocate" | "reserve", format, file, job, start, duration] => {
                let (start, limit) = (
                    Timestamp(0).after(Some(Duration::from_secs(number(start)?))),
                    Duration::from_secs(number(duration)?),
                );
                ensure!(!limit.is_zero(), "the duration must be more than zero");
                let booked = session.update(number(job)?, &listing(format, file)?, file, start, limit, out);
                let (answer, obstacle) = booked.map_err(Error::msg)?;
                self.report(answer, true, false)?;
                obstacle.map_or(Ok(()), |why| Err(anyhow!("{file}: {why}")))?;
            }
            ["find" | "f", ref terms @ ..] => {
                let expression = terms.join(" ");
                session.find(&expression, out).map_err(Error::msg)?;
                out.extend(
                    [BANNER, format!("INFO: EXPRESSION=\"{expression}\"\n").as_bytes(), BANNER].concat(),
                );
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
            ["help" | "h"] => out.extend(HELP.as_bytes()),
            _ => return Err(senseless(words)),
        }
        Ok(())
    }

    fn change_graph(&mut self, words: &[&str]) -> Result<()> {
        let (session, out) = (&mut self.session, &mut self.answers);
        self.wishes.clear();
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
        let wish = match self.wishes.get(&mut self.session, file)? {
            Ok(wish) => wish,
            Err(mistake) => {
                match how {
                    "satisfiability" => self.verdict(false),
                    _ => self.report(self.session.rejection(), keep, false)?,
                }
                bail!("{file}: {mistake}");
            }
        };
        let answer = (how != "satisfiability")
            .then(|| self.session.place(&wish, Mode { later_too, keep }, &mut self.answers));
        let never = answer
            .is_none_or(|answer| explain && answer.start.is_none())
            .then(|| self.session.satisfiable(&wish).err())
            .flatten();
        match answer {
            Some(answer) => {
                self.report(answer, keep, never.is_some() && !(later_too && self.session.lacks_nodes(&wish)))?
            }
            None => self.verdict(never.is_none()),
        }
        never.iter().try_for_each(|why| self.complain(format_args!("{file}: {why}")))?;
        Ok(answer.map_or(never.is_none(), |answer| answer.start.is_some()))
    }

    fn verdict(&mut self, satisfiable: bool) {
        let verdict =
            if satisfiable { "INFO: Satisfiable request\n" } else { "INFO: Unsatisfiable request\n" };
        self.answers.extend([BANNER, verdict.as_bytes(), BANNER].concat());
    }

    fn report(&mut self, Answer { job, start }: Answer, kept: bool, never: bool) -> io::Result<()> {
        let out = &mut self.answers;
        out.extend_from_slice(BANNER);
        let state = |otherwise| if kept { otherwise } else { "MATCHED" };
        match start.map(seconds) {
            Some(0) => writeln!(
                out,
                "INFO: JOBID={job}\nINFO: RESOURCES={}\nINFO: SCHEDULED AT=Now",
                state("ALLOCATED")
            )?,
            Some(at) => writeln!(
                out,
                "INFO: JOBID={job}\nINFO: RESOURCES={}\nINFO: SCHEDULED AT={at}",
                state("RESERVED")
            )?,
            None => {
                let unsatisfiable = if never { "INFO: Unsatisfiable request\n" } else { "" };
                writeln!(out, "INFO: No matching resources found\n{unsatisfiable}INFO: JOBID={job}")?;
            }
        }
        out.write_all(BANNER)
    }
}

fn seconds(time: Timestamp) -> u64 {
    time.0.div_ceil(1000)
}

fn senseless(words: &[&str]) -> Error {
    anyhow!("cannot make sense of `{}`; `help` lists the commands", words.join(" "))
}
