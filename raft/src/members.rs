//! The Raft membership: which servers there are, adding and removing them, and transferring leadership.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_net::api::cluster::StepDown;
use berth_net::{Peer, RpcError, ServerId};
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{BasicNode, ChangeMembers, Instant, Precondition};
use tokio::time::{sleep, timeout};

use crate::replica::{QUORUM_TIMEOUT, no_quorum};
use crate::{Members, Metrics, Replica};

/// How long one call to add a server waits for that server to catch up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(5);

/// The last log index that a server has confirmed to this one, which Raft calls its match index. It is `None`
/// unless this server leads and the other has confirmed something.
pub(crate) fn confirmed(metrics: &Metrics, id: ServerId) -> Option<u64> {
    Some(metrics.replication.as_ref()?.get(&id)?.as_ref()?.index)
}

impl Replica {
    /// The latest membership in this server's log, which may not be committed yet.
    pub(crate) fn membership(&self) -> Members {
        self.metrics(|metrics| Members::clone(&metrics.membership_config))
    }

    /// The log index at which the membership last changed.
    pub fn membership_index(&self) -> u64 {
        self.metrics(|metrics| metrics.membership_config.log_id().map_or(0, |id| id.index))
    }

    /// The ids of all the servers, voters and learners alike, in ascending order.
    pub fn members(&self) -> Vec<ServerId> {
        self.metrics(|metrics| metrics.membership_config.nodes().map(|(&id, _)| id).collect())
    }

    pub fn addresses(&self) -> BTreeMap<ServerId, String> {
        self.membership().nodes().map(|(&id, node)| (id, node.addr.clone())).collect()
    }

    /// This server, and the servers that have answered its heartbeats within two leases. Only the leader
    /// sends heartbeats, so this is meaningful only there.
    pub fn live_members(&self) -> Vec<ServerId> {
        let mut members = self.members();
        self.metrics(|metrics| {
            let last_answer = |id: &ServerId| metrics.heartbeat.as_ref().and_then(|times| *times.get(id)?);
            let is_recent = |id: &ServerId| last_answer(id).is_some_and(|at| at.elapsed() < 2 * self.lease);
            members.retain(|id| *id == self.id || is_recent(id));
        });
        members
    }

    /// The peer for a server, on the connection that Raft uses too.
    pub fn peer(&self, id: ServerId) -> Result<Peer, RpcError> {
        let address = self.metrics(|metrics| Some(metrics.membership_config.get_node(&id)?.addr.clone()));
        let address = address.ok_or_else(|| RpcError::unavailable(format!("there is no server {id}")))?;
        Ok(self.peers.get(&address))
    }

    /// A peer for the agent at an address. Each peer that this returns makes a connection of its own.
    pub fn agent(&self, address: &str) -> Peer {
        self.peers.agent(address)
    }

    /// The last log index that a server has confirmed to this one, while this one leads.
    pub(crate) fn confirmed(&self, id: ServerId) -> Option<u64> {
        self.metrics(|metrics| confirmed(metrics, id))
    }

    /// Adds a server as a learner, and makes it a voter once it has caught up. If that takes too long, the
    /// error is [`RpcError::Unavailable`], and a retry goes on from where this call stopped.
    pub async fn add_server(&self, id: ServerId, address: &str) -> Result<(), RpcError> {
        let mut membership = self.settled_membership().await?;
        // A clash is a member with the same id at another address, or with another id at the same address.
        let clashes = |(other, node): &(&ServerId, &BasicNode)| (**other == id) != (node.addr == address);
        if let Some((other, node)) = membership.nodes().find(clashes) {
            return Err(RpcError::Refused(format!(
                "server {other} is in the group at {node}; remove it first"
            )));
        }
        if membership.voter_ids().any(|voter| voter == id) {
            return Ok(());
        }
        if membership.get_node(&id).is_none() {
            let learner = ChangeMembers::AddNodes([(id, BasicNode::new(address))].into());
            membership = self.change_membership(&membership, learner).await?;
        }
        let goal = Some(self.last_applied());
        let caught_up = || self.confirmed(id) >= goal && self.live_members().contains(&id);
        let waiting = self.wait_for(|status| !status.leads || caught_up());
        if timeout(CATCH_UP_TIMEOUT, waiting).await.is_err() {
            let why = format!("server {id} at {address} has not caught up yet, and so has no vote");
            return Err(RpcError::Unavailable(why));
        }
        if !caught_up() {
            return Err(RpcError::NotLeader);
        }
        self.change_membership(&membership, ChangeMembers::AddVoterIds([id].into())).await.map(drop)
    }

    /// Removes a server, unless that would leave too few running voters for a quorum. A leader that is asked
    /// to remove itself transfers leadership and returns [`RpcError::NotLeader`], so that the caller's retry
    /// reaches its successor.
    pub async fn remove_server(&self, id: ServerId) -> Result<(), RpcError> {
        let membership = self.settled_membership().await?;
        let mut voters: BTreeSet<_> = membership.voter_ids().collect();
        if !voters.remove(&id) {
            let is_learner = membership.get_node(&id).is_some();
            if is_learner {
                self.change_membership(&membership, ChangeMembers::RemoveNodes([id].into())).await?;
            }
            return Ok(());
        }
        if voters.is_empty() {
            return Err(RpcError::Refused(format!("server {id} is the only voter; add another first")));
        }
        let live = || self.live_members().into_iter().filter(|id| voters.contains(id)).count();
        // Wait a little before refusing, because a new leader may not have had an answer from every server
        // yet.
        if timeout(2 * self.lease, self.wait_for(|_| live() > voters.len() / 2)).await.is_err() {
            self.catch_up().await?;
            return Err(RpcError::Refused(format!(
                "without server {id}, {} of {} voters would be running, which is no quorum; \
                 start or remove the silent ones first",
                live(),
                voters.len()
            )));
        }
        if id == self.id {
            return self.step_down(StepDown::From(id)).await.and(Err(RpcError::NotLeader));
        }
        self.change_membership(&membership, ChangeMembers::RemoveVoters([id].into())).await.map(drop)
    }

    /// Returns the committed membership, on the leader only. If a crash has left the cluster in joint
    /// consensus, this first finishes that change.
    pub(crate) async fn settled_membership(&self) -> Result<Members, RpcError> {
        self.catch_up().await?;
        let membership = self.membership();
        if membership.get_joint_config().len() > 1 {
            return self.change_membership(&membership, ChangeMembers::AddVoterIds(BTreeSet::new())).await;
        }
        let committed = membership.log_id().map_or(0, |since| since.index);
        self.wait_until_applied(committed, QUORUM_TIMEOUT).await?;
        Ok(membership)
    }

    /// Runs for ever, and on the leader finishes any change of membership that is stuck in joint consensus.
    /// Release 0.1 changes voters in two steps; a crash can leave the cluster between them, and openraft
    /// would not go on by itself.
    pub(crate) async fn finish_membership_changes(&self) -> String {
        let is_joint = || self.metrics(|metrics| metrics.membership_config.get_joint_config().len() > 1);
        loop {
            self.wait_for(|status| status.leads && is_joint()).await;
            // Give a change that is still under way the time to finish by itself.
            sleep(self.lease).await;
            let _ = self.settled_membership().await;
        }
    }

    /// Commits a change of membership and returns the new one. It fails if the membership is no longer
    /// `from`.
    async fn change_membership(
        &self,
        from: &Members,
        how: ChangeMembers<ServerId, BasicNode>,
    ) -> Result<Members, RpcError> {
        let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: *from.log_id() };
        let raft = self.raft();
        let change = timeout(QUORUM_TIMEOUT, raft.change_membership_if(how, false, [unchanged]));
        match change.await.map_err(|_| no_quorum())? {
            Ok(done) => {
                self.wait_for(|status| !status.leads || self.membership().log_id() >= &Some(done.log_id))
                    .await;
                Ok(Members::new(Some(done.log_id), done.membership.unwrap_or_default()))
            }
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(RpcError::NotLeader),
            Err(error) => Err(RpcError::unavailable(error)),
        }
    }

    /// Transfers leadership as a [`StepDown`] call asks, and returns the id of the server that leads
    /// afterwards.
    pub(crate) async fn step_down(&self, request: StepDown) -> Result<ServerId, RpcError> {
        self.catch_up().await?;
        let to = match request {
            StepDown::From(old) if old != self.id => return Ok(self.id),
            StepDown::To(new) if new == self.id => return Ok(self.id),
            StepDown::From(_) => None,
            StepDown::To(new) => Some(new),
        };
        let is_candidate = |id: &ServerId| *id != self.id && to.is_none_or(|to| to == *id);
        let candidates = Vec::from_iter(self.membership().voter_ids().filter(is_candidate));
        let nobody = |why: &str| {
            let who = to.map_or("no other server".into(), |to| format!("no server {to}"));
            RpcError::Refused(format!("there is {who} that {why}; see `berth status`"))
        };
        if candidates.is_empty() {
            return Err(nobody("votes"));
        }
        // Writes stop during a transfer, so wait for a candidate that is up to date and can take over at
        // once.
        let goal = Some(self.last_applied());
        let successor = || {
            let live = self.live_members().into_iter().filter(|id| candidates.contains(id));
            live.max_by_key(|&id| self.confirmed(id)).filter(|&id| self.confirmed(id) >= goal)
        };
        let _ = timeout(QUORUM_TIMEOUT, self.wait_for(|status| !status.leads || successor().is_some())).await;
        let Some(successor) = successor() else {
            return self.catch_up().await.and(Err(nobody("is running and up to date")));
        };
        self.raft().trigger().transfer_leader(successor).await.map_err(RpcError::unavailable)?;
        let transferred = self.wait_for(|status| status.leader.is_some_and(|leader| leader != self.id));
        match timeout(QUORUM_TIMEOUT, transferred).await.ok().and_then(|status| status.leader) {
            Some(leader) if to.is_none_or(|to| to == leader) => Ok(leader),
            _ => Err(RpcError::unavailable(format!("server {successor} has not taken over"))),
        }
    }
}
