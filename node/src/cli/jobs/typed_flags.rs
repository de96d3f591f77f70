//! Finds how a user spelled each flag, so that an error can say `-c` to a user who typed `-c`.
//!
//! clap reports which options were given, but not whether by their short form, their long form or an alias.

use anyhow::anyhow;
use berth_net::api::job_options::{OptionNames, TypedFlag};
use clap::error::{ContextKind, ContextValue};
use clap::{Arg, Command};

/// This process's arguments, without the program's name.
pub(crate) fn command_line() -> Vec<String> {
    std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned()).collect()
}

/// The spelling of each of `command`'s flags in `words`. If a flag is repeated, the last spelling counts.
/// `line` says where in a script the words are, and is `None` for the command line.
pub(crate) fn names(command: &Command, words: &[String], line: Option<&str>) -> OptionNames {
    let mut names = OptionNames::flags();
    for (option, flag) in scan(command, words) {
        names.insert(option.get_id().as_str(), TypedFlag { flag, line: line.map(str::to_owned) });
    }
    names
}

/// Makes one of clap's errors name its options as they are spelled in `words`, and not by their long forms.
pub(crate) fn respell(mut error: clap::Error, command: &Command, words: &[String]) -> clap::Error {
    let typed = scan(command, words);
    // clap describes an option as `--cpus-per-task <CPUS_PER_TASK>`.
    let as_typed = |described: &String| {
        let long = described.trim_start_matches('-').split(' ').next();
        let (_, flag) = typed.iter().rfind(|(option, _)| option.get_long() == long)?;
        Some(flag.clone())
    };
    for kind in [ContextKind::InvalidArg, ContextKind::PriorArg] {
        // For a conflict with a group, clap lists the whole group. Only the flags that were typed are kept.
        let flags = match error.get(kind) {
            Some(ContextValue::String(described)) => Vec::from_iter(as_typed(described)),
            Some(ContextValue::Strings(described)) if kind == ContextKind::PriorArg => {
                described.iter().filter_map(as_typed).collect()
            }
            _ => Vec::new(),
        };
        match &flags[..] {
            [] => {}
            [flag] => _ = error.insert(kind, ContextValue::String(flag.clone())),
            _ => _ = error.insert(kind, ContextValue::Strings(flags)),
        }
    }
    error
}

/// Applies [`respell`] to an error in the options of one of `berth`'s own commands that describe a job.
pub(crate) fn respell_job_command(error: clap::Error, berth: &Command) -> clap::Error {
    let words = command_line();
    let Some(position) = words.iter().position(|word| berth.find_subcommand(word).is_some()) else {
        return error;
    };
    match berth.find_subcommand(&words[position]) {
        Some(command) if ["submit", "run", "batch", "alloc"].contains(&command.get_name()) => {
            respell(error, command, &words[position + 1..])
        }
        _ => error,
    }
}

/// The first paragraph of one of clap's errors, which says what is wrong, on one line and without the usage.
pub(super) fn without_usage(error: clap::Error) -> anyhow::Error {
    let message = error.to_string();
    let lines = Vec::from_iter(message.lines().map(str::trim).take_while(|line| !line.is_empty()));
    anyhow!("{}", lines.join(" ").trim_start_matches("error: "))
}

/// Lists the options in `words`, each with its flag as typed. It stops at the first word that is no known
/// flag, because the words from there on belong to the job's own command.
fn scan<'a>(command: &'a Command, words: &[String]) -> Vec<(&'a Arg, String)> {
    let mut found = Vec::new();
    let mut words = words.iter();
    while let Some(word) = words.next() {
        let mut value_is_next = false;
        if let Some(rest) = word.strip_prefix("--") {
            let long = rest.split('=').next().unwrap_or_default();
            let Some(option) = find_long(command, long) else { break };
            found.push((option, format!("--{long}")));
            value_is_next = option.get_action().takes_values() && long == rest;
        } else if let Some(shorts) = word.strip_prefix('-') {
            // One word may hold several switches, and then one flag with its value, as in `-Hc4`.
            for (index, short) in shorts.char_indices() {
                let Some(option) = find_short(command, short) else { return found };
                found.push((option, format!("-{short}")));
                if option.get_action().takes_values() {
                    value_is_next = index + short.len_utf8() == shorts.len();
                    break;
                }
            }
        } else {
            break;
        }
        if value_is_next {
            words.next();
        }
    }
    found
}

fn find_long<'a>(command: &'a Command, long: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|option| {
        option.get_long() == Some(long) || option.get_all_aliases().unwrap_or_default().contains(&long)
    })
}

fn find_short(command: &Command, short: char) -> Option<&Arg> {
    command.get_arguments().find(|option| {
        option.get_short() == Some(short)
            || option.get_all_short_aliases().unwrap_or_default().contains(&short)
    })
}
