//! The helping side of a repair: a server that gives a copy of its ledger to a damaged one.

use berth_net::RpcError;
use berth_sched::ledger::Command;
use futures_util::future::try_join_all;

use super::{BeginCopy, ShowVote};
use crate::replica::QUORUM_TIMEOUT;
use crate::{Replica, Vote};

impl Replica {
    /// Answers [`BeginCopy`]: starts a copy of the ledger, and returns this server's vote.
    ///
    /// A caller that has lost its log adopts that vote as its own. This is safe only if no other server has a
    /// later vote, because every vote that the caller ever gave went to one of them.
    ///
    /// Such a caller must also get back every entry that it has confirmed, committed or not. So the leader
    /// first commits one more entry, without the caller's help, which brings all those entries into the copy.
    pub(crate) async fn begin_copy_for_repair(&self, call: BeginCopy) -> Result<Vote, RpcError> {
        let mut others = self.members();
        if !others.contains(&call.caller) {
            return Err(RpcError::Refused(format!("server {} is not in its group", call.caller)));
        }
        let vote = self.own_vote().await?;
        if call.has_lost_its_log {
            self.catch_up().await?;
            others.retain(|id| ![self.id, call.caller].contains(id));
            let ask = async |id| self.peer(id)?.call(&ShowVote(()), QUORUM_TIMEOUT).await;
            let votes = try_join_all(others.into_iter().map(ask)).await?;
            self.propose(None, Command::Tick).await?;
            let is_latest = votes.iter().all(|other| *other <= vote) && self.own_vote().await? == vote;
            if !is_latest {
                return Err(RpcError::unavailable("an election is under way"));
            }
        }
        self.begin_copy(call.id)?;
        Ok(vote)
    }
}
