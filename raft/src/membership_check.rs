//! What a server can learn of itself only by asking the leader: that it was removed, or has lost its log.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::ServerId;
use futures_util::future::join_all;
use openraft::RaftState;
use tokio::time::sleep;

use crate::messages::{GetMemberStatus, MemberStatus};
use crate::replica::QUORUM_TIMEOUT;
use crate::{Replica, Types};

const ROLL_CALL: Duration = Duration::from_secs(2);

impl Replica {
    /// A leader sends nothing more to a server that it has removed, so that server has to ask.
    pub(crate) async fn notice_removal(&self) -> String {
        self.wait_for(|status| status.votes).await;
        loop {
            sleep(ROLL_CALL).await;
            let status = self.status();
            let is_out = |place: &MemberStatus| !place.is_member && place.term >= status.term;
            if !status.leads && self.ask_around().await.iter().any(is_out) {
                return format!(
                    "server {} is no longer in the group; it may join again under a new id",
                    self.id
                );
            }
        }
    }

    /// What any server that leads knows of this one.
    async fn ask_around(&self) -> Vec<MemberStatus> {
        let founders = self.starter.founders.iter().map(|(&id, node)| (id, node.addr.clone()));
        let mut others: BTreeMap<_, _> = founders.chain(self.addresses()).collect();
        others.remove(&self.id);
        let ask = async |address: String| {
            let call = self.shared.incarnation.stamp(GetMemberStatus(self.id));
            self.peers.get(&address).call(&call, QUORUM_TIMEOUT).await.ok().flatten().flatten()
        };
        join_all(others.into_values().map(ask)).await.into_iter().flatten().collect()
    }

    pub(crate) fn locate(&self, id: ServerId) -> Option<MemberStatus> {
        let status = self.status();
        let is_member = self.members().contains(&id);
        status.leads.then(|| MemberStatus { term: status.term, is_member, confirmed: self.confirmed(id) })
    }

    /// Whether this server's log lacks entries that it has confirmed, because its data is gone or is an old copy.
    /// openraft would leave it so, silently. It returns once a leader has answered.
    pub async fn has_lost_its_log(&self) -> bool {
        while !self.status().leads {
            if let Some(place) = self.ask_around().await.into_iter().max_by_key(|place| place.term) {
                let own = |state: &RaftState<Types>| {
                    (state.vote_ref().leader_id().term, state.log_ids.last().map(|id| id.index))
                };
                // Only the leader of a later term may have cut confirmed entries off.
                let is_short = |(term, last)| term <= place.term && last < place.confirmed;
                return self.raft().with_raft_state(own).await.is_ok_and(is_short);
            }
            sleep(ROLL_CALL).await;
        }
        false
    }
}
