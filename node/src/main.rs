//! The `berth` binary: the command line, which also starts the server and the agent.

mod cli;
mod daemon;
#[cfg(test)]
mod formats;

use std::io::ErrorKind;
use std::process::ExitCode;

/// With the C library's allocator, a busy server spent a fifth of its time there.
/// Its `no_thp` feature must stay off: jobs would inherit that, and get no huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        // A reader such as `head` has seen enough.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        cli::say(format_args!("{error:#}"));
        if error.is::<berth_net::daemon::PermanentError>() {
            daemon::LASTING_STATUS.into()
        } else {
            ExitCode::FAILURE
        }
    })
}
