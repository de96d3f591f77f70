//! `berth drill`.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

use super::{block_on, exit_code, success_if};
use crate::daemon::StopSignals;

/// Kill a local cluster's leader under running jobs, and check that nothing was lost
#[derive(Args)]
pub(super) struct Drill {}

impl Drill {
    pub(super) fn run(self, _config: Option<&Path>) -> Result<ExitCode> {
        block_on(async {
            let (program, mut out, mut signals) =
                (std::env::current_exe()?, std::io::stdout(), StopSignals::listen()?);
            tokio::select! {
                held = berth_chaos::leader_kill(&program, &mut out) => Ok(success_if(held?)),
                signal = signals.next() => Ok(exit_code(128 + signal.as_raw())),
            }
        })
    }
}
