//! Compares the ledger on every live server, every shard, and what the agents really run.

use std::collections::BTreeMap;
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

const CATCH_UP: Duration = Duration::from_secs(5);
const AGENT_TIMEOUT: Duration = Duration::from_secs(1);
const AGENTS_AT_ONCE: usize = 256;
/// An agent is a moment behind or ahead of the ledger, so a mismatch counts only if it lasts this many looks.
const LOOKS: usize = 8;
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
pub struct ShowCheckpoint(u64);

call!(ShowCheckpoint, "checkpoint" -> Checkpoint, by ServerRole(_));

impl Server {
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

    pub(super) async fn show_checkpoint(
        &self,
        ShowCheckpoint(index): ShowCheckpoint,
    ) -> Result<Checkpoint, RpcError> {
        let behind = |_| RpcError::Refused("it answers, but has not kept up with the log".into());
        self.replica.reach(index, CATCH_UP).await.map_err(behind)?;
        self.replica
            .checkpoint(index)
            .ok_or_else(|| RpcError::unavailable("it passed that point by snapshot"))
    }

    /// Replicas run ahead of one another, so they compare their states at one logged point.
    async fn audit_servers(&self, audit: &mut view::Audit) -> Result<(), RpcError> {
        // Followers may miss heartbeats while they work out the checkpoint.
        let live = self.replica.live_members();
        let (index, _) = self.replica.propose_at(None, Command::Checkpoint).await?;
        let own = self.show_checkpoint(ShowCheckpoint(index)).await?;
        let ask = async |id: ServerId| {
            if live.contains(&id) {
                self.replica.peer(id)?.call(&ShowCheckpoint(index), CATCH_UP + AGENT_TIMEOUT).await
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
                    if checkpoint.digest != own.digest {
                        audit.mismatches.push(format!(
                            "server {id}: its ledger differs from the leader's at log index {index}"
                        ));
                    }
                }
            }
        }
        Ok(())
    }

    async fn audit_agents(&self, audit: &mut view::Audit) {
        // Simulated agents share an address.
        let mut peers = BTreeMap::new();
        let mut dial =
            |address| peers.entry(address).or_insert_with_key(|at: &String| self.dialer.agent(at)).clone();
        let agents: Vec<(VertexId, Option<Peer>)> = self.replica.read(|ledger| {
            let nodes = ledger.nodes().iter().filter(|(id, _)| ledger.host(**id).is_none());
            nodes.map(|(&id, node)| (id, node.address.clone().map(&mut dial))).collect()
        });
        drop(peers);
        let looks =
            agents.into_iter().map(|(id, peer)| async move { (id, self.audit_agent(id, peer).await) });
        let results: BTreeMap<_, _> =
            futures_util::stream::iter(looks).buffer_unordered(AGENTS_AT_ONCE).collect().await;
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
        // Each agent of a rack sees the same stray directory.
        let mut seen = std::collections::BTreeSet::new();
        audit.mismatches.retain(|mismatch| seen.insert(mismatch.clone()));
    }

    async fn audit_agent(&self, id: VertexId, peer: Option<Peer>) -> Result<Vec<String>, RpcError> {
        let peer = peer.ok_or_else(|| RpcError::unavailable("it is down"))?;
        let call =
            Inspect { node: self.replica.read(|ledger| ledger.graph().map(|graph| graph[id].name()))? };
        let look = async || {
            let seen = peer.call(&call, AGENT_TIMEOUT).await?;
            Ok::<_, RpcError>(self.replica.read(|ledger| ledger.audit_node(id, &seen)))
        };
        let mut lasting = look().await?;
        for _ in 1..LOOKS {
            if lasting.is_empty() {
                break;
            }
            tokio::time::sleep(BETWEEN_LOOKS).await;
            let again = look().await?;
            lasting.retain(|mismatch| again.contains(mismatch));
        }
        Ok(lasting)
    }
}
