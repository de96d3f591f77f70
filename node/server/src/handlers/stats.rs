//! What one server says about itself: its Raft status, its counts of jobs, and the memory and CPU time it
//! uses.

use std::time::Duration;

use berth_net::RpcError;
use berth_net::api::servers::{JobCounts, Probe, ProbeReply, ProcessStats};
use berth_sched::ledger::Ledger;
use rustix::time::{ClockId, clock_gettime};

use super::Server;

impl Server {
    /// Describes this server, whether or not it leads. Clients find the leader with this call.
    pub(super) async fn probe(&self, probe: Probe) -> Result<ProbeReply, RpcError> {
        if let Some(term) = probe.await_term_after {
            let elected = self.replica.wait_for(|status| status.leads && status.term > term);
            let _ = tokio::time::timeout(Probe::POLL_TIMEOUT, elected).await;
        }
        let berth_raft::RaftStatus { term, leads, votes, .. } = self.replica.status();
        // A client that is only looking for the leader has no use for the shards and the outdated nodes.
        let is_detailed = leads && probe.await_term_after.is_none();
        let shards = if is_detailed { self.actors.shards() } else { Default::default() };
        let applied = self.replica.last_applied();
        let version = env!("CARGO_PKG_VERSION").into();
        Ok(ProbeReply {
            term,
            leads,
            votes,
            applied,
            shards,
            servers: self.servers(),
            version,
            trouble: self.replica.trouble(),
            url: self.url.clone(),
            now: berth_net::now(),
            format_version: self.replica.version(),
            newest_format_version: self.replica.newest_version(),
            outdated_nodes: if is_detailed { self.actors.outdated_nodes() } else { None },
        })
    }
}

pub(super) fn job_counts(ledger: &Ledger) -> JobCounts {
    let [submitted, active, holding] = ledger.counts();
    // Vertices are only ever added, so any change to the set of nodes changes one of the two numbers in
    // `machine`.
    let vertices = ledger.graph().map_or(0, |graph| graph.vertices().len());
    JobCounts {
        submitted,
        active,
        allocated: holding,
        machine: (vertices as u64, ledger.nodes().len() as u64),
    }
}

/// The memory and CPU time that this process has used. A figure that cannot be read is 0.
pub(crate) fn process_stats() -> ProcessStats {
    let status = procfs::process::Process::myself().and_then(|process| process.status()).ok();
    // The kernel gives these sizes in KiB.
    let memory = status.as_ref().and_then(|status| status.vmrss).unwrap_or(0) << 10;
    let peak_memory = status.as_ref().and_then(|status| status.vmhwm).unwrap_or(0) << 10;
    ProcessStats {
        memory,
        peak_memory,
        cpu: Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default(),
    }
}
