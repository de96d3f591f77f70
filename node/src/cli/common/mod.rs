//! What all commands share: printing, reading files and arguments, and reaching the cluster.

pub(crate) mod certificate;
pub(crate) mod client;
pub(crate) mod files;
pub(crate) mod input;
pub(crate) mod print;
pub(crate) mod sink;
pub(crate) mod upgrade;
pub(crate) mod words;

use std::process::ExitCode;

use clap::Args;

#[derive(Args, Clone, Copy)]
pub(crate) struct Format {
    /// Print JSON
    #[arg(long)]
    pub(crate) json: bool,
}

pub(crate) fn success_if(success: bool) -> ExitCode {
    if success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

pub(crate) fn exit_code(code: i32) -> ExitCode {
    u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)
}
