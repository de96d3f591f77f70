//! `berth query`: the flags, commands and answers of Fluxion's `resource-query`.

mod commands;
mod jobspec_cache;
mod line_reader;
mod printer;

use std::fs::File;
use std::io;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use berth_sched::formats::graph::{Format, ReadOptions};
use berth_sched::formats::write;
use berth_sched::formats::write::Writer;
use berth_sched::matcher::MatchPolicy;
use berth_sched::query::Session;
use berth_server::graph_file::read_graph;
use clap::Args;
use rustyline::error::ReadlineError;

use self::commands::{HELP, Shell};
use self::line_reader::LineReader;
use self::printer::Printer;
use crate::cli::common::words::named;

const FORMATS: [(&str, Format); 7] = [
    ("grug", Format::Grug),
    ("jgf", Format::Jgf),
    ("jgf_shorthand", Format::Jgf),
    ("rv1exec", Format::Rv1),
    ("rv1exec_force", Format::Rv1),
    ("hwloc", Format::Hwloc),
    ("toml", Format::Toml),
];

#[derive(Args)]
#[command(after_help = format!("Commands, from standard input:\n{HELP}"), args_override_self = true)]
pub(crate) struct Query {
    /// The graph file to load
    #[arg(short = 'L', long, value_name = "FILE")]
    load_file: PathBuf,
    /// The graph's format [default: recognised from its content]
    #[arg(short = 'f', long, value_name = "FORMAT", value_parser = named(&FORMATS))]
    load_format: Option<Format>,
    /// Keep only these types of an hwloc graph
    #[arg(short = 'W', long, value_name = "TYPES", value_delimiter = ',')]
    load_allowlist: Vec<String>,
    /// Match in the containment tree (CA, C+PA) or the power tree (PA)
    #[arg(short = 'S', long, value_name = "NAME", default_value = "CA", ignore_case = true, value_parser = ["CA", "PA", "C+PA"])]
    match_subsystems: String,
    /// first, firstnodex, low, high, lonode, hinode, lonodex, hinodex, locality, variation, or
    /// options such as 'policy=low node_centric=true node_exclusive=true'
    #[arg(short = 'P', long, value_name = "POLICY", default_value = "first")]
    match_policy: MatchPolicy,
    /// How to print resources
    #[arg(short = 'F', long, value_name = "FORMAT", default_value = "simple", value_parser = named(&write::Format::NAMES))]
    match_format: write::Format,
    /// With `flexible`, sibling slots in a jobspec are alternatives to one another
    #[arg(short = 'T', long, value_name = "NAME", default_value = "simple", value_parser = ["simple", "flexible"])]
    traverser_policy: String,
    /// Ignored: berth always prunes by every type
    #[arg(short = 'p', long, value_name = "FILTERS")]
    prune_filters: Option<String>,
    /// Ignored: berth needs no hint of the graph's size
    #[arg(short = 'r', long, value_name = "COUNT")]
    reserve_vtx_vec: Option<u64>,
    /// No prompt and no line editing
    #[arg(short = 'd', long)]
    disable_prompt: bool,
    /// Write the answers to this file
    #[arg(short = 't', long, value_name = "FILE")]
    test_output: Option<PathBuf>,
}

impl Query {
    pub(crate) fn run(self) -> Result<()> {
        let subsystem = self.match_subsystems.eq_ignore_ascii_case("PA").then(|| "power".to_owned());
        let read_options = ReadOptions {
            format: self.load_format,
            subsystem: subsystem.clone(),
            allowlist: self.load_allowlist,
            is_for_cluster: false,
        };
        let graph = read_graph(&self.load_file, &read_options)?;
        let writer = Writer::new(self.match_format, subsystem);
        let mut session = Session::new(graph, self.match_policy, self.traverser_policy == "flexible", writer);
        if self.match_subsystems.eq_ignore_ascii_case("C+PA") {
            // Requests may name the power subsystem's types, but nothing is matched there. Fluxion's policies
            // also match nothing in the second subsystem of a pair.
            session.allow_types_of(&read_graph(
                &self.load_file,
                &ReadOptions { subsystem: Some("power".into()), ..read_options.clone() },
            )?);
        }
        let out = match &self.test_output {
            Some(path) => File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
            // Write to the file descriptor directly. `Stdout` would scan every answer for line ends, to flush
            // each line.
            None => File::from(io::stdout().as_fd().try_clone_to_owned()?),
        };
        let mut shell = Shell::new(session, read_options, Printer::new(out)?);
        if !self.disable_prompt && io::stdin().is_terminal() {
            run_interactive(&mut shell)
        } else {
            run_script(&mut shell)
        }?;
        Ok(shell.flush()?)
    }
}

fn run_interactive(shell: &mut Shell) -> Result<()> {
    let mut editor = rustyline::DefaultEditor::new()?;
    crate::cli::common::print::say("`help` lists the commands");
    loop {
        match editor.readline("berth-query> ") {
            Ok(line) => {
                editor.add_history_entry(&line)?;
                if !shell.run_line(&line)? {
                    return Ok(());
                }
                shell.await_input()?;
                shell.flush()?;
            }
            Err(ReadlineError::Interrupted) => {}
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
    }
}

fn run_script(shell: &mut Shell) -> Result<()> {
    let mut script = LineReader::new(io::stdin().lock());
    while let Some(lines) = script.next_lines()? {
        for line in lines.lines() {
            if !shell.run_line(line)? {
                return Ok(());
            }
        }
        shell.await_input()?;
    }
    Ok(())
}
