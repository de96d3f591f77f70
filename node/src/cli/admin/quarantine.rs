//! `berth quarantine`: lists and frees the SSD shares that could not be torn down after their jobs ended.

use anyhow::Result;
use berth_net::Client;
use berth_net::api::control::Action;
use berth_net::api::resources::ListQuarantine;
use berth_sched::job::JobId;
use clap::Subcommand;

use crate::cli::common::client::control;
use crate::cli::common::print::number;
use crate::cli::common::{Format, print};

#[derive(Subcommand)]
pub(crate) enum QuarantineCommand {
    /// Show each quarantined SSD share and why it is in quarantine
    List(Format),
    /// Free a job's quarantined SSD shares; first make sure that nothing writes to them
    Free { job: JobId },
}

impl QuarantineCommand {
    pub(crate) async fn run(self, client: &Client) -> Result<()> {
        let format = match self {
            Self::Free { job } => return control(client, Action::FreeQuarantined(job)).await,
            Self::List(format) => format,
        };
        let ssd_shares = client.call(&ListQuarantine).await?;
        if format.json {
            return Ok(print::json(&ssd_shares)?);
        }
        let rows = ssd_shares
            .into_iter()
            .map(|share| [share.job.to_string(), share.rack, number(share.ssd), share.reason]);
        Ok(print::table(["JOB", "RACK", "SSD (GiB)", "REASON"], rows)?)
    }
}
