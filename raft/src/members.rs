//! Who is in the group, and who leads it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_net::api::cluster::StepDown;
use berth_net::{Peer, RpcError, ServerId};
use openraft::errors::{ClientWriteError, RaftError};
use openraft::{BasicNode, ChangeMembers, Instant, Precondition};
use tokio::time::timeout;

use crate::replica::{QUORUM_TIMEOUT, no_quorum};
use crate::{Members, Metrics, Replica};

/// How long one call waits for a learner.
const CATCH_UP: Duration = Duration::from_secs(5);

/// The last index that a server has confirmed to this one, while this one leads.
pub(crate) fn confirmed(metrics: &Metrics, id: ServerId) -> Option<u64> {
    Some(metrics.replication.as_ref()?.get(&id)?.as_ref()?.index)
}

impl Replica {
    pub(crate) fn group(&self) -> Members {
        self.metrics(|metrics| Members::clone(&metrics.membership_config))
    }

    /// The log index at which the servers last changed.
    pub fn group_index(&self) -> u64 {
        self.metrics(|metrics| metrics.membership_config.log_id().map_or(0, |id| id.index))
    }

    /// Every server of the group, in order.
    pub fn members(&self) -> Vec<ServerId> {
        self.metrics(|metrics| metrics.membership_config.nodes().map(|(&id, _)| id).collect())
    }

    pub fn addresses(&self) -> BTreeMap<ServerId, String> {
        self.group().nodes().map(|(&id, node)| (id, node.addr.clone())).collect()
    }

    /// On the leader: itself, and the servers that have answered it lately.
    pub fn live_members(&self) -> Vec<ServerId> {
        let mut members = self.members();
        self.metrics(|metrics| {
            let heard = |id: &ServerId| metrics.heartbeat.as_ref().and_then(|heard| *heard.get(id)?);
            members.retain(|id| *id == self.id || heard(id).is_some_and(|at| at.elapsed() < 2 * self.lease));
        });
        members
    }

    pub fn peer(&self, id: ServerId) -> Result<Peer, RpcError> {
        let address = self.metrics(|metrics| Some(metrics.membership_config.get_node(&id)?.addr.clone()));
        Ok(self.peers.get(&address.ok_or_else(|| RpcError::unavailable(format!("there is no server {id}")))?))
    }

    /// Each is a connection of its own.
    pub fn agent(&self, address: &str) -> Peer {
        self.peers.agent(address)
    }

    /// On the leader: the last index that a server has confirmed to it.
    pub(crate) fn confirmed(&self, id: ServerId) -> Option<u64> {
        self.metrics(|metrics| confirmed(metrics, id))
    }

    /// Adds a learner, and gives it a vote once it has caught up. Until then the result is
    /// `Unavailable`, and a repeat goes on from there.
    pub async fn add_server(&self, id: ServerId, address: &str) -> Result<(), RpcError> {
        let mut group = self.settled_group().await?;
        let clashes = |(other, node): &(&ServerId, &BasicNode)| (**other == id) != (node.addr == address);
        if let Some((other, node)) = group.nodes().find(clashes) {
            return Err(RpcError::Refused(format!(
                "server {other} is in the group at {node}; remove it first"
            )));
        }
        if group.voter_ids().any(|voter| voter == id) {
            return Ok(());
        }
        if group.get_node(&id).is_none() {
            let learner = ChangeMembers::AddNodes([(id, BasicNode::new(address))].into());
            group = self.change(&group, learner).await?;
        }
        let goal = Some(self.last_applied());
        let caught_up = || self.confirmed(id) >= goal && self.live_members().contains(&id);
        timeout(CATCH_UP, self.wait_for(|status| !status.leads || caught_up())).await.map_err(|_| {
            RpcError::unavailable(format!(
                "server {id} at {address} has not caught up yet, and so has no vote"
            ))
        })?;
        if !caught_up() {
            return Err(RpcError::NotLeader);
        }
        self.change(&group, ChangeMembers::AddVoterIds([id].into())).await.map(drop)
    }

    /// Asked to remove itself, a leader hands over and says `NotLeader`: its successor does the rest.
    pub async fn remove_server(&self, id: ServerId) -> Result<(), RpcError> {
        let group = self.settled_group().await?;
        let mut voters: BTreeSet<_> = group.voter_ids().collect();
        if !voters.remove(&id) {
            return match group.get_node(&id) {
                Some(_) => self.change(&group, ChangeMembers::RemoveNodes([id].into())).await.map(drop),
                None => Ok(()),
            };
        }
        if voters.is_empty() {
            return Err(RpcError::Refused(format!("server {id} is the only voter; add another first")));
        }
        let live = || self.live_members().into_iter().filter(|id| voters.contains(id)).count();
        // A new leader may not have heard from everyone yet.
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
        self.change(&group, ChangeMembers::RemoveVoters([id].into())).await.map(drop)
    }

    /// On the leader: the group, once it has finished any change that a crash cut short.
    pub(crate) async fn settled_group(&self) -> Result<Members, RpcError> {
        self.catch_up().await?;
        let group = self.group();
        if group.get_joint_config().len() > 1 {
            return self.change(&group, ChangeMembers::AddVoterIds(BTreeSet::new())).await;
        }
        let committed = group.log_id().map_or(0, |since| since.index);
        self.reach(committed, QUORUM_TIMEOUT).await.map(|()| group)
    }

    /// Changes the group, unless someone else has since `from` was read.
    async fn change(
        &self,
        from: &Members,
        how: ChangeMembers<ServerId, BasicNode>,
    ) -> Result<Members, RpcError> {
        let unchanged = Precondition::LastMembershipLogId { last_membership_log_id: *from.log_id() };
        let raft = self.raft();
        let change = timeout(QUORUM_TIMEOUT, raft.change_membership_if(how, false, [unchanged]));
        match change.await.map_err(|_| no_quorum())? {
            Ok(done) => {
                self.wait_for(|status| !status.leads || self.group().log_id() >= &Some(done.log_id)).await;
                Ok(Members::new(Some(done.log_id), done.membership.unwrap_or_default()))
            }
            Err(RaftError::APIError(ClientWriteError::ForwardToLeader(_))) => Err(RpcError::NotLeader),
            Err(error) => Err(RpcError::unavailable(error)),
        }
    }

    /// Hands the lead over, and says to whom.
    pub(crate) async fn step_down(&self, wish: StepDown) -> Result<ServerId, RpcError> {
        self.catch_up().await?;
        let (to, voters) = match wish {
            StepDown::From(old) if old != self.id => return Ok(self.id),
            StepDown::To(new) if new == self.id => return Ok(self.id),
            StepDown::From(_) => (None, self.group().voter_ids().filter(|&id| id != self.id).collect()),
            StepDown::To(new) => (Some(new), Vec::from_iter(self.group().voter_ids().find(|&id| id == new))),
        };
        let nobody = |why: &str| {
            let who = to.map_or("no other server".into(), |to| format!("no server {to}"));
            RpcError::Refused(format!("there is {who} that {why}; see `berth status`"))
        };
        if voters.is_empty() {
            return Err(nobody("votes"));
        }
        // Writes stop during a transfer, so it starts only when it can be quick.
        let goal = Some(self.last_applied());
        let heir = || {
            let live = self.live_members().into_iter().filter(|id| voters.contains(id));
            live.max_by_key(|&id| self.confirmed(id)).filter(|&id| self.confirmed(id) >= goal)
        };
        let _ = timeout(QUORUM_TIMEOUT, self.wait_for(|status| !status.leads || heir().is_some())).await;
        let Some(heir) = heir() else {
            return self.catch_up().await.and(Err(nobody("is running and up to date")));
        };
        self.raft().trigger().transfer_leader(heir).await.map_err(RpcError::unavailable)?;
        let handed = self.wait_for(|status| status.leader.is_some_and(|leader| leader != self.id));
        match timeout(QUORUM_TIMEOUT, handed).await.ok().and_then(|status| status.leader) {
            Some(leader) if to.is_none_or(|to| to == leader) => Ok(leader),
            _ => Err(RpcError::unavailable(format!("server {heir} has not taken over"))),
        }
    }
}
