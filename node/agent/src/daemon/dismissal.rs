//! What happens when the cluster no longer accepts this agent, because its node was removed or has another
//! agent: the node's jobs are killed.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use berth_net::RpcError;
use berth_net::daemon::DaemonContext;
use tokio::sync::watch;

use super::spool::Spool;
use super::supervisor_client;
use super::supervisor_client::SupervisorClient;
use crate::supervisor::wire::{Control, FirstMessage};

/// Marks the error of an agent that the cluster admitted, and later refused.
#[derive(Debug)]
pub(super) struct Replaced;

impl fmt::Display for Replaced {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("this agent is no longer its node's")
    }
}

/// Whether an agent ended because its node was removed or has another agent.
///
/// The ledger has then given up the node's jobs, and no later agent will end them, so the caller must call
/// [`reap`].
pub fn is_dismissal(error: &anyhow::Error) -> bool {
    error.is::<Replaced>() || matches!(error.downcast_ref(), Some(RpcError::Removed(_)))
}

/// Kills the jobs of an agent that will not be started again.
pub async fn reap(daemon: &DaemonContext) -> Result<()> {
    let kill_timeout = daemon.config.jobs.kill_timeout;
    let supervisors = SupervisorClient::of(&daemon.dir);
    let kill_now = watch::Sender::new(Control { stop: Some(Some(Duration::ZERO)), ..Control::default() });
    let recovered = Spool::open(&daemon.dir)?.recover(kill_timeout).await?;
    for (attempt, mut record, _) in recovered {
        for id in supervisors.all() {
            let Ok(connection) = supervisors.connect(&id).await else { continue };
            let take_over = FirstMessage::Attach(attempt, None);
            let _ = supervisor_client::attach(connection, take_over, kill_now.subscribe(), |_| {}).await;
        }
        record.kill(kill_timeout).await;
    }
    Ok(())
}
