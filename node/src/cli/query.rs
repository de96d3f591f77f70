//! `berth query`: the flags, commands and answers of Fluxion's `resource-query`.

use std::collections::HashMap;
use std::fmt::Write as _;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use berth_sched::matcher::Policy;
use berth_sched::query::{Match, Mode, Session, Wish, write_simple};
use berth_sched::request::Jobspec;
use clap::Args;

use super::{MAX_GRAPH_MIB, MAX_JOBSPEC_MIB, read_file, read_graph};

const BANNER: &str = "INFO: =============================\n";
const MAX_CACHED: usize = 4096;
const HELP: &str = "\
match HOW JOBSPEC                    HOW: allocate, allocate_orelse_reserve,
                                     allocate_with_satisfiability or satisfiability
cancel ID                            release all of a job
partial-cancel ID rv1exec|jgf FILE   release the ranks or vertices in FILE
get-status PATH                      whether a resource is up
set-status PATH up|down
quit
";

#[derive(Args)]
#[command(after_help = format!("Commands, from standard input:\n{HELP}"), args_override_self = true)]
pub(super) struct Query {
    /// The graph: JGF, bare or in an R document, or berth's TOML
    #[arg(short = 'L', long, value_name = "FILE")]
    load_file: PathBuf,
    /// The graph's format, which berth also tells from its content
    #[arg(short = 'f', long, value_name = "FORMAT", value_parser = ["jgf", "toml"])]
    load_format: Option<String>,
    /// How to choose among resources that fit
    #[arg(short = 'P', long, value_name = "POLICY", default_value = "first", value_parser = ["first", "lonode"])]
    match_policy: String,
    /// How to print a match
    #[arg(short = 'F', long, value_name = "FORMAT", value_parser = ["simple"])]
    match_format: Option<String>,
    /// The subsystems to match in
    #[arg(short = 'S', long, value_name = "NAME", value_parser = ["CA"])]
    match_subsystems: Option<String>,
    /// Ignored: berth always prunes by every type
    #[arg(short = 'p', long, value_name = "FILTERS")]
    prune_filters: Option<String>,
    /// Ignored: a hint at the graph's size
    #[arg(short = 'r', long, value_name = "COUNT")]
    reserve_vtx_vec: Option<u64>,
    /// Print no prompt
    #[arg(short = 'd', long)]
    disable_prompt: bool,
    /// Write the answers to this file
    #[arg(short = 't', long, value_name = "FILE")]
    test_output: Option<PathBuf>,
}

impl Query {
    pub(super) fn run(self) -> Result<()> {
        let policy = if self.match_policy == "first" { Policy::First } else { Policy::Lonode };
        let session = Session::new(read_graph(&self.load_file)?, policy);
        let mut shell = Shell { session, wishes: HashMap::new(), answers: String::new() };
        let mut out: Box<dyn Write> = match &self.test_output {
            Some(path) => Box::new(
                std::fs::File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
            ),
            None => Box::new(io::stdout().lock()),
        };
        let prompt = !self.disable_prompt && io::stdin().is_terminal();
        let (mut input, mut line) = (BufReader::with_capacity(1 << 16, io::stdin().lock()), Vec::new());
        loop {
            // Answers are written in bulk, but always before waiting for more input.
            if !input.buffer().contains(&b'\n') || shell.answers.len() > 1 << 16 {
                shell.flush(&mut out)?;
            }
            if prompt {
                write!(io::stderr(), "berth-query> ")?;
            }
            line.clear();
            let ended = input.read_until(b'\n', &mut line)? == 0;
            let text = String::from_utf8_lossy(&line);
            let words: Vec<&str> = text
                .trim_start_matches('\u{feff}')
                .split_whitespace()
                .take_while(|word| !word.starts_with('#'))
                .collect();
            if ended || matches!(words[..], ["quit" | "q"]) {
                return Ok(shell.flush(&mut out)?);
            }
            if let Err(error) = shell.execute(&words) {
                shell.flush(&mut out)?;
                writeln!(io::stderr(), "ERROR: {error:#}")?;
            }
        }
    }
}

struct Shell {
    session: Session,
    /// Keyed by a jobspec's contents, so that a changed file is never mistaken for the old one.
    wishes: HashMap<Vec<u8>, Wish>,
    answers: String,
}

impl Shell {
    fn flush(&mut self, out: &mut impl Write) -> io::Result<()> {
        out.write_all(self.answers.as_bytes())?;
        self.answers.clear();
        out.flush()
    }

    fn execute(&mut self, words: &[&str]) -> Result<()> {
        let id = |word: &str| word.parse::<u64>().map_err(|_| anyhow!("`{word}` is not a job id"));
        match *words {
            [] => {}
            ["match" | "m", how, jobspec] => self.find(how, jobspec)?,
            ["cancel" | "c", job] => self.session.cancel(id(job)?).map_err(anyhow::Error::msg)?,
            ["partial-cancel" | "pc", job, format @ ("rv1exec" | "jgf"), file] => {
                let release =
                    if format == "jgf" { Session::release_vertices } else { Session::release_ranks };
                release(&mut self.session, id(job)?, &read_file(Path::new(file), MAX_GRAPH_MIB)?)
                    .context(file.to_owned())?;
            }
            ["get-status", path] => match self.session.is_up(path) {
                Some(up) => writeln!(self.answers, "{path} is {}", if up { "up" } else { "down" })?,
                None => self.no_such(path)?,
            },
            ["set-status", path, status @ ("up" | "down")] => match self.session.set_up(path, status == "up")
            {
                Some(()) => {}
                None => self.no_such(path)?,
            },
            ["help" | "h"] => self.answers += HELP,
            _ => bail!("cannot make sense of `{}`; `help` lists the commands", words.join(" ")),
        }
        Ok(())
    }

    fn no_such(&mut self, path: &str) -> std::fmt::Result {
        writeln!(self.answers, "Could not find path {path} in resource graph.")
    }

    fn wish(&mut self, file: &str) -> Result<Wish> {
        let bytes = read_file(Path::new(file), MAX_JOBSPEC_MIB)?;
        if let Some(wish) = self.wishes.get(&bytes) {
            return Ok(wish.clone());
        }
        let wish = Jobspec::parse(&bytes)
            .and_then(|jobspec| Ok(self.session.compile(jobspec)?))
            .context(file.to_owned())?;
        if self.wishes.len() == MAX_CACHED {
            self.wishes.clear();
        }
        self.wishes.insert(bytes, wish.clone());
        Ok(wish)
    }

    fn find(&mut self, how: &str, file: &str) -> Result<()> {
        let (mode, explain) = match how {
            "allocate" => (Some(Mode::Allocate), false),
            "allocate_orelse_reserve" => (Some(Mode::OrReserve), false),
            "allocate_with_satisfiability" => (Some(Mode::Allocate), true),
            "satisfiability" => (None, true),
            _ => bail!("cannot match by `{how}`; `help` lists the ways"),
        };
        let wish = self.wish(file)?;
        let mut lines = String::new();
        match mode.map(|mode| self.session.allocate(&wish, mode)) {
            Some(Match { job, found: Some((holds, start)), graph }) => {
                write_simple(graph, holds, &mut self.answers);
                let (state, at) = start
                    .map_or(("ALLOCATED", "Now".into()), |at| ("RESERVED", at.0.div_ceil(1000).to_string()));
                write!(lines, "INFO: JOBID={job}\nINFO: RESOURCES={state}\nINFO: SCHEDULED AT={at}\n")?;
            }
            failed => {
                let job = failed.map(|failed| failed.job);
                let never = if explain { self.session.satisfiable(&wish).err() } else { None };
                lines += if job.is_some() { "INFO: No matching resources found\n" } else { "" };
                match never {
                    Some(why) => {
                        lines += "INFO: Unsatisfiable request\n";
                        writeln!(io::stderr(), "{file}: {why}")?;
                    }
                    None if job.is_none() => lines += "INFO: Satisfiable request\n",
                    None => {}
                }
                job.into_iter().try_for_each(|job| writeln!(lines, "INFO: JOBID={job}"))?;
            }
        }
        Ok(write!(self.answers, "{BANNER}{lines}{BANNER}")?)
    }
}
