//! Drills: faults on real processes under a running workload, judged by the checker.

mod canary;
mod catalog;
mod cluster;
mod definition;
mod faults;
mod live;
mod local;
mod report;
mod submitter;
mod timeline;
mod waiting;
mod workload;

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use berth_net::config::Setting;

pub use self::catalog::DRILLS;
pub use self::definition::Drill;
pub use self::live::Live;
pub use self::report::{Report, page};

/// Only a cluster that is stuck takes this long, however busy its machine.
const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(25);

/// Hears each line of a timeline as it happens.
pub type Listener = fn(&dyn Display);

#[derive(Clone)]
pub struct Options {
    /// The `berth` binary.
    pub program: PathBuf,
    /// The binary of an earlier release, for the drill that upgrades from one. Its path has no links.
    pub older_program: Option<PathBuf>,
    pub seed: u64,
    pub rounds: u32,
    /// Whether to use the relay even where a network namespace could be had.
    pub relay: bool,
    pub settings: Vec<Setting>,
    pub listener: Listener,
}

async fn within<T, E: Into<anyhow::Error>>(
    what: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let result = tokio::time::timeout(PATIENCE, work).await;
    let late = |_| anyhow!("waited {} seconds in vain until {what}", PATIENCE.as_secs());
    result.map_err(late)?.map_err(Into::into).with_context(|| format!("while waiting until {what}"))
}

/// Looks again and again, until it finds something.
async fn until<T>(what: &str, mut look: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    within(what, async {
        loop {
            match look().await? {
                Some(found) => return anyhow::Ok(found),
                None => tokio::time::sleep(POLL).await,
            }
        }
    })
    .await
}

async fn until_true(what: &str, mut holds: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    until(what, async || Ok(holds().await?.then_some(()))).await
}
