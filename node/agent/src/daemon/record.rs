//! What an agent keeps on disk of an attempt, for the next agent.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use berth_net::codec;
use berth_net::codec::{CodecError, Format};
use berth_sched::agent::{Progress, Started};
use berth_sched::version::Since;
use futures_util::future::{OptionFuture, join_all};
use serde::{Deserialize, Serialize};

use super::hooks::Variables;
use super::supervisor_client::SupervisorId;
use crate::supervisor::{ProcessGroupId, ProcessTracker};

const RECORD: Format = Format::new("attempt record");

/// Only its existence is synced. So after a reboot, any attempt that has one may have started.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Record {
    pub(super) variables: Variables,
    pub(super) progress: Progress,
    pub(super) groups: Vec<ProcessGroupId>,
    pub(super) tracker: Option<ProcessTracker>,
    /// Whether its tasks may have been handed to the supervisor.
    pub(super) is_supervised: bool,
    /// Whether some of its processes have outlasted SIGKILL.
    pub(super) is_stuck: bool,
    #[serde(with = "Since::<2>")]
    pub(super) supervisor: SupervisorId,
}

/// What an agent found in the file of an earlier one.
pub(super) struct Found {
    /// Why some of it could not be decoded. Such a file is left as it is.
    pub(super) unreadable: Option<String>,
    pub(super) is_from_earlier_boot: bool,
    pub(super) started: Started,
}

impl Record {
    /// Kills every process that it names.
    pub(super) async fn kill(&mut self, timeout: Duration) {
        let groups = std::mem::take(&mut self.groups);
        let tracker = self.tracker.take();
        let kill = async {
            join_all(groups.iter().map(ProcessGroupId::kill)).await;
            OptionFuture::from(tracker.as_ref().map(ProcessTracker::empty)).await;
        };
        self.is_stuck |= tokio::time::timeout(timeout, kill).await.is_err();
        OptionFuture::from(tracker.as_ref().map(ProcessTracker::remove)).await;
    }

    /// It has the lowest version that holds it, so that an agent can be rolled back until the cluster is upgraded.
    pub(super) fn encode(&self) -> Result<Vec<u8>, CodecError> {
        RECORD.encode_lowest(self).map(codec::with_checksum)
    }

    /// A file has every state that was saved, and the last whole one counts. It also says why any more is unreadable.
    pub(super) fn load(path: &Path) -> io::Result<(Option<Self>, Option<String>)> {
        let bytes = fs::read(path)?;
        let mut rest = &bytes[..];
        let mut last = None;
        while !rest.is_empty() {
            match RECORD.next_checked(&mut rest) {
                Ok(record) => last = Some(record),
                Err(error) => return Ok((last, Some(error.to_string()))),
            }
        }
        Ok((last, None))
    }
}
