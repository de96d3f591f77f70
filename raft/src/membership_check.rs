//! Two things that a server can learn about itself only by asking the leader: that it has been removed, and
//! that it has lost part of its log.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_net::ServerId;
use futures_util::future::join_all;
use openraft::RaftState;
use tokio::time::sleep;

use crate::messages::{GetMemberStatus, MemberStatus};
use crate::replica::QUORUM_TIMEOUT;
use crate::{Replica, Types};

/// The pause between two rounds of asking.
const CHECK_PERIOD: Duration = Duration::from_secs(2);

impl Replica {
    /// Waits until this server learns that it has been removed, and returns the reason to stop. A leader
    /// sends nothing more to a server that it has removed, so each follower has to ask from time to time.
    pub(crate) async fn notice_removal(&self) -> String {
        self.wait_for(|status| status.votes).await;
        loop {
            sleep(CHECK_PERIOD).await;
            let status = self.status();
            let is_removed = |answer: &MemberStatus| !answer.is_member && answer.term >= status.term;
            if !status.leads && self.ask_leaders().await.iter().any(is_removed) {
                return format!(
                    "server {} is no longer in the group; it may join again under a new id",
                    self.id
                );
            }
        }
    }

    /// Asks every other server about this one, and returns the answers of those that say that they lead.
    async fn ask_leaders(&self) -> Vec<MemberStatus> {
        let founders = self.starter.founders.iter().map(|(&id, node)| (id, node.addr.clone()));
        let mut others: BTreeMap<_, _> = founders.chain(self.addresses()).collect();
        others.remove(&self.id);
        let ask = async |address: String| {
            let call = self.shared.incarnation.stamp(GetMemberStatus(self.id));
            self.peers.get(&address).call(&call, QUORUM_TIMEOUT).await.ok().flatten().flatten()
        };
        join_all(others.into_values().map(ask)).await.into_iter().flatten().collect()
    }

    /// Answers [`GetMemberStatus`]. Returns `None` unless this server leads.
    pub(crate) fn member_status(&self, id: ServerId) -> Option<MemberStatus> {
        let status = self.status();
        let is_member = self.members().contains(&id);
        status.leads.then(|| MemberStatus { term: status.term, is_member, confirmed: self.confirmed(id) })
    }

    /// Whether this server's log lacks entries that it has confirmed to the leader, because its data is gone
    /// or is an old copy. openraft would neither repair nor report that. This waits until a leader answers,
    /// or until this server leads.
    pub async fn has_lost_its_log(&self) -> bool {
        while !self.status().leads {
            if let Some(answer) = self.ask_leaders().await.into_iter().max_by_key(|answer| answer.term) {
                let term_and_last_index = |state: &RaftState<Types>| {
                    (state.vote_ref().leader_id().term, state.log_ids.last().map(|id| id.index))
                };
                // A shorter log is no loss if this server is in a later term, whose leader may have truncated
                // it.
                let is_short = |(term, last)| term <= answer.term && last < answer.confirmed;
                return self.raft().with_raft_state(term_and_last_index).await.is_ok_and(is_short);
            }
            sleep(CHECK_PERIOD).await;
        }
        false
    }
}
