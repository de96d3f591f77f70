//! The `berth` binary. `cli/` has every command, and `daemon.rs` turns the process into a server or an agent.

mod cli;
mod daemon;
#[cfg(test)]
mod formats;

use std::io::ErrorKind;
use std::process::ExitCode;

/// mimalloc, because a busy server spends a fifth of its time allocating with the C library's allocator.
///
/// The crate's `no_thp` feature must stay off: jobs would inherit that setting, and get no huge pages.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        // A broken pipe means that a reader such as `head` has read all it wants, which is not a failure.
        if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe) {
            return ExitCode::SUCCESS;
        }
        cli::say(format_args!("{error:#}"));
        if error.is::<berth_net::daemon::PermanentError>() {
            daemon::PERMANENT_ERROR_STATUS.into()
        } else {
            ExitCode::FAILURE
        }
    })
}
