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

/// Makes one of clap's errors name its option as it is spelled in `words`, and not by its long form.
pub(crate) fn respell(mut error: clap::Error, command: &Command, words: &[String]) -> clap::Error {
    // clap describes the option as `--cpus-per-task <CPUS_PER_TASK>`.
    let Some(ContextValue::String(described)) = error.get(ContextKind::InvalidArg) else { return error };
    let long = described.trim_start_matches('-').split(' ').next();
    let typed = scan(command, words).into_iter().rfind(|(option, _)| option.get_long() == long);
    if let Some((_, flag)) = typed {
        error.insert(ContextKind::InvalidArg, ContextValue::String(flag));
    }
    error
}

/// The first line of one of clap's errors, which says what is wrong, without the usage that follows it.
pub(super) fn without_usage(error: clap::Error) -> anyhow::Error {
    let message = error.to_string();
    anyhow!("{}", message.lines().next().unwrap_or_default().trim_start_matches("error: "))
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
