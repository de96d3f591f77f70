//! The `berth` binary: the server, the agent and the command line.

mod agent;
mod cli;
mod daemon;
mod renewal;
mod server;
mod supervisor;

use std::io::ErrorKind;
use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        cli::say(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}
