//! Gathers the heartbeats of the agents attached to this server, and passes them to the leader in one message.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::{Fault, lock};
use berth_sched::graph::VertexId;
use berth_sched::version::Version;
use tokio::time::Instant;

use crate::Context;
use crate::envelope::Heard;

pub(crate) const PERIOD: Duration = Duration::from_millis(100);
const TIMEOUT: Duration = Duration::from_millis(300);
/// Longer than an election, so that one does not send every agent to another server.
const MAX_CUT_OFF: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Heartbeats {
    /// With the format version of each one's call.
    heard: BTreeMap<VertexId, Version>,
    failing_since: Option<Instant>,
}

impl Heartbeats {
    pub(crate) fn heard(&mut self, node: VertexId, version: Version) -> Result<(), Fault> {
        self.heard.insert(node, version);
        match self.failing_since {
            Some(since) if since.elapsed() > MAX_CUT_OFF => {
                Err(Fault::unavailable("this server cannot reach a leader"))
            }
            _ => Ok(()),
        }
    }
}

pub(crate) async fn relay(context: &Context) {
    loop {
        tokio::time::sleep(PERIOD).await;
        let heard = std::mem::take(&mut lock(&context.heartbeats).heard);
        if heard.is_empty() {
            lock(&context.heartbeats).failing_since = None;
            continue;
        }
        let (nodes, versions) = heard.iter().unzip();
        let sent = match context.replica.standing().leader {
            Some(leader) => context.send(leader, Heard { nodes, versions }, TIMEOUT).await,
            None => Err(Fault::NotLeader),
        };
        let mut heartbeats = lock(&context.heartbeats);
        if sent.is_ok() {
            heartbeats.failing_since = None;
        } else {
            let later = std::mem::replace(&mut heartbeats.heard, heard);
            heartbeats.heard.extend(later);
            heartbeats.failing_since.get_or_insert_with(Instant::now);
        }
    }
}
