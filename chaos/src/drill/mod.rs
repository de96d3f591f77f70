//! Drills: faults that are injected into real processes under a running workload, and judged by the checker.
//!
//! | File | Contents |
//! | --- | --- |
//! | `catalog.rs`, `definition.rs` | The list of drills, and the [`Drill`] type. |
//! | `local.rs` | Runs a drill on a new local cluster. Start reading here. |
//! | `live.rs` | The one drill that is safe on a cluster in production. |
//! | `faults/` | What each drill breaks, and what it expects to happen. |
//! | `cluster.rs`, `waiting.rs` | Sets up a drill's cluster, and waits for its servers and nodes. |
//! | `submitter.rs`, `task.sh` | Submits and remembers every job, and the script that all jobs run. |
//! | `workload.rs`, `canary.rs` | The background jobs, and the jobs that test a fault's effects. |
//! | `timeline.rs`, `report/` | Records what happened, and presents it as text, JSON or HTML. |
//!
//! This file has a drill's options, and the functions that limit how long a drill waits.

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
pub use self::live::LiveDrill;
pub use self::report::{Report, page};

/// How long a drill waits for anything. Only a cluster that is stuck takes this long, however busy its host
/// is.
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(25);

/// A function that is called with each line of a drill's timeline, as the event happens.
pub type Listener = fn(&dyn Display);

/// How to run a drill on a local cluster.
#[derive(Clone)]
pub struct Options {
    /// The `berth` binary.
    pub program: PathBuf,
    /// The binary of an earlier release, for the drill that upgrades from one. The path must contain no
    /// symbolic links, because it is compared with the paths of running programs.
    pub older_program: Option<PathBuf>,
    /// The seed of all the drill's random choices.
    pub seed: u64,
    /// How many times to inject and repair the fault.
    pub rounds: u32,
    /// Whether to drop packets with the UDP relay, even if a network namespace with a firewall is available.
    pub relay: bool,
    /// Extra config settings for every daemon.
    pub settings: Vec<Setting>,
    pub listener: Listener,
}

/// Waits for `work`, but no longer than [`WAIT_TIMEOUT`]. `what` completes the error's "while waiting until".
async fn within<T, E: Into<anyhow::Error>>(
    what: &str,
    work: impl Future<Output = Result<T, E>>,
) -> Result<T> {
    let result = tokio::time::timeout(WAIT_TIMEOUT, work).await;
    let late = |_| anyhow!("waited {} seconds in vain until {what}", WAIT_TIMEOUT.as_secs());
    result.map_err(late)?.map_err(Into::into).with_context(|| format!("while waiting until {what}"))
}

/// Calls `look` again and again until it returns `Some`, but for no longer than [`WAIT_TIMEOUT`].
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

/// Calls `condition` again and again until it returns true, but for no longer than [`WAIT_TIMEOUT`].
async fn until_true(what: &str, mut condition: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    until(what, async || Ok(if condition().await? { Some(()) } else { None })).await
}
