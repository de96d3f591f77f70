//! The audit, which compares the leader's ledger with every rack shard, with the ledger of every live server,
//! and with what the agents really run.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_net::Role::Server as ServerRole;
use berth_net::api::agents::Inspect;
use berth_net::api::view;
use berth_net::{Peer, RpcError, ServerId, call};
use berth_raft::Checkpoint;
use berth_sched::graph::VertexId;
use berth_sched::ledger::Command;
use futures_util::StreamExt;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use super::Server;

/// How long a server may take to apply the log up to the audit's checkpoint.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);
const AGENT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_AGENTS_AT_ONCE: usize = 256;
/// An agent is always a moment behind or ahead of the ledger, so a mismatch counts only if this many
/// inspections in a row find it.
const MAX_INSPECTIONS: usize = 8;
const INSPECTION_INTERVAL: Duration = Duration::from_millis(200);

/// Asks a server what it found in its ledger when it applied the checkpoint at this log index.
#[derive(Serialize, Deserialize)]
pub struct ShowCheckpoint(u64);

call!(ShowCheckpoint, "checkpoint" -> Checkpoint, by ServerRole(_));

impl Server {
    /// Audits the whole cluster. A server or agent that cannot be asked is listed as skipped, and is no
    /// mismatch.
    pub(super) async fn audit(&self) -> Result<view::Audit, RpcError> {
        let mut audit = view::Audit { mismatches: self.actors.audit_shards().await?, ..Default::default() };
        audit.shards = self.replica.read(|ledger| ledger.graph().map(|graph| graph.shards().len()))?;
        self.audit_servers(&mut audit).await?;
        self.audit_agents(&mut audit).await;
        for node in self.actors.nodes_with_rivals() {
            audit.mismatches.push(format!("{node} has a second agent, which waits to be admitted"));
        }
        Ok(audit)
    }

    /// Waits for this server to apply the checkpoint at a log index, and returns the digest and problems
    /// found there.
    pub(super) async fn show_checkpoint(
        &self,
        ShowCheckpoint(index): ShowCheckpoint,
    ) -> Result<Checkpoint, RpcError> {
        let behind = |_| RpcError::Refused("it answers, but has not kept up with the log".into());
        self.replica.wait_until_applied(index, CATCH_UP_TIMEOUT).await.map_err(behind)?;
        self.replica
            .checkpoint(index)
            .ok_or_else(|| RpcError::unavailable("it passed that point by snapshot"))
    }

    /// Compares the servers' ledgers. They apply the log at different speeds, so the leader commits a
    /// checkpoint, and each server reports a digest of its ledger at that entry.
    async fn audit_servers(&self, audit: &mut view::Audit) -> Result<(), RpcError> {
        // Ask who is live first, since followers may miss heartbeats while they compute the digest.
        let live = self.replica.live_members();
        let (index, _) = self.replica.propose_at(None, Command::Checkpoint).await?;
        let leaders_checkpoint = self.show_checkpoint(ShowCheckpoint(index)).await?;
        let ask = async |id: ServerId| {
            if live.contains(&id) {
                self.replica.peer(id)?.call(&ShowCheckpoint(index), CATCH_UP_TIMEOUT + AGENT_TIMEOUT).await
            } else {
                Err(RpcError::unavailable("it does not answer"))
            }
        };
        let members = self.replica.members();
        for (id, checkpoint) in members.iter().zip(join_all(members.iter().copied().map(ask)).await) {
            match checkpoint {
                Err(RpcError::Refused(why)) => audit.mismatches.push(format!("server {id}: {why}")),
                Err(error) => audit.skipped.push(format!("server {id}: {error}")),
                Ok(checkpoint) => {
                    audit.servers += 1;
                    audit
                        .mismatches
                        .extend(checkpoint.problems.iter().map(|problem| format!("server {id}: {problem}")));
                    if checkpoint.digest != leaders_checkpoint.digest {
                        audit.mismatches.push(format!(
                            "server {id}: its ledger differs from the leader's at log index {index}"
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    /// Compares the ledger with what each agent runs. Kubernetes nodes have no agent, and are left out.
    async fn audit_agents(&self, audit: &mut view::Audit) {
        // The simulated agents of a local cluster share an address, so each address is dialled only once.
        let mut peers = BTreeMap::new();
        let mut dial =
            |address| peers.entry(address).or_insert_with_key(|at: &String| self.dialer.agent(at)).clone();
        let agents: Vec<(VertexId, Option<Peer>)> = self.replica.read(|ledger| {
            let nodes = ledger.nodes().iter().filter(|(id, _)| ledger.host(**id).is_none());
            nodes.map(|(&id, node)| (id, node.address.clone().map(&mut dial))).collect()
        });
        drop(peers);
        let audits =
            agents.into_iter().map(|(id, peer)| async move { (id, self.audit_agent(id, peer).await) });
        let results: BTreeMap<_, _> =
            futures_util::stream::iter(audits).buffer_unordered(MAX_AGENTS_AT_ONCE).collect().await;
        for (id, result) in results {
            match result {
                Ok(mismatches) => {
                    audit.agents += 1;
                    audit.mismatches.extend(mismatches);
                }
                Err(error) => {
                    let name = self
                        .replica
                        .read(|ledger| ledger.graph().map(|graph| graph[id].name()))
                        .unwrap_or_default();
                    audit.skipped.push(format!("{name}: {error}"));
                }
            }
        }
        // Every agent of a rack sees the same stray directory, which should be reported only once.
        let mut seen = BTreeSet::new();
        audit.mismatches.retain(|mismatch| seen.insert(mismatch.clone()));
    }

    /// Returns the lasting mismatches of one node, or an error if its agent cannot be asked. `peer` is `None`
    /// for a node that is down.
    async fn audit_agent(&self, id: VertexId, peer: Option<Peer>) -> Result<Vec<String>, RpcError> {
        let peer = peer.ok_or_else(|| RpcError::unavailable("it is down"))?;
        let call =
            Inspect { node: self.replica.read(|ledger| ledger.graph().map(|graph| graph[id].name()))? };
        let inspect = async || {
            let seen = peer.call(&call, AGENT_TIMEOUT).await?;
            Ok::<_, RpcError>(self.replica.read(|ledger| ledger.audit_node(id, &seen)))
        };
        let mut lasting = inspect().await?;
        for _ in 1..MAX_INSPECTIONS {
            if lasting.is_empty() {
                break;
            }
            tokio::time::sleep(INSPECTION_INTERVAL).await;
            let again = inspect().await?;
            lasting.retain(|mismatch| again.contains(mismatch));
        }
        Ok(lasting)
    }
}
