//! Takes what agents say to the leader. What arrives together travels together, since each call costs Raft's threads time.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_net::Role::Server;
use berth_net::codec::Format;
use berth_net::{RpcError, call, lock};
use berth_sched::agent::{Identity, Report};
use berth_sched::ledger::Command;
use berth_sched::version::ShownSince;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::Context;

const ELECTION: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(4);
/// So many of this size fit a frame. A larger one travels alone, so that its refusal is no other's.
const MOST: usize = 512;
const SMALL: usize = 16 << 10;
const MEASURED: Format = Format::new("report");

/// An agent's report or, without one, its hello.
#[derive(Serialize, Deserialize)]
pub(crate) struct AgentMessage {
    pub(crate) node: String,
    pub(crate) report: Option<Report>,
    /// Of the agent that says hello.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) identity: Identity,
}

/// The leader's log index.
type Answer = Result<u64, RpcError>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Forward(Vec<AgentMessage>);

call!(Forward, "forward" -> Vec<Answer>, by Server(_));

#[derive(Default)]
pub(crate) struct Outbox(Mutex<Vec<(AgentMessage, oneshot::Sender<Answer>)>>);

impl Context {
    pub(crate) async fn forward(self: &Arc<Self>, word: AgentMessage) -> Answer {
        if *self.leader.borrow() == Some(self.replica.id()) {
            return self.take_in(word).await;
        }
        let (caller, answer) = oneshot::channel();
        if MEASURED.size(&word)? > SMALL {
            self.deliver_all(vec![word], vec![caller]).await;
        } else {
            let mut waiting = lock(&self.outbox.0);
            if waiting.is_empty() {
                tokio::spawn(self.clone().empty_outbox());
            }
            waiting.push((word, caller));
        }
        answer.await.map_err(RpcError::unavailable)?
    }

    async fn empty_outbox(self: Arc<Self>) {
        // The calls that are ready to run add theirs first.
        tokio::task::yield_now().await;
        let mut waiting = std::mem::take(&mut *lock(&self.outbox.0)).into_iter();
        let batches = std::iter::from_fn(|| {
            let (words, callers): (Vec<_>, _) = waiting.by_ref().take(MOST).unzip();
            (!words.is_empty()).then(|| self.deliver_all(words, callers))
        });
        join_all(Vec::from_iter(batches)).await;
    }

    async fn deliver_all(&self, words: Vec<AgentMessage>, callers: Vec<oneshot::Sender<Answer>>) {
        let answers =
            self.ask_leader(Forward(words)).await.unwrap_or_else(|error| vec![Err(error); callers.len()]);
        for (caller, answer) in callers.into_iter().zip(answers) {
            // An agent that has gone will ask again.
            let _ = caller.send(answer);
        }
    }

    async fn ask_leader(&self, call: Forward) -> Result<Vec<Answer>, RpcError> {
        let mut known = self.leader.subscribe();
        // Held through an election, the call goes on the moment that there is a leader, and causes no retries.
        let leader = async { *known.wait_for(Option::is_some).await.ok()? };
        let leader = timeout(ELECTION, leader).await.ok().flatten().ok_or(RpcError::NotLeader)?;
        if leader == self.replica.id() {
            return self.forwarded(call).await;
        }
        let peer = self.replica.peer(leader)?;
        tokio::select! {
            reply = peer.call(&call, TIMEOUT) => reply,
            _ = known.wait_for(|known| *known != Some(leader)) => Err(RpcError::NotLeader),
        }
    }

    pub(crate) async fn forwarded(&self, Forward(words): Forward) -> Result<Vec<Answer>, RpcError> {
        Ok(join_all(words.into_iter().map(|word| self.take_in(word))).await)
    }

    async fn take_in(&self, AgentMessage { node, report, identity }: AgentMessage) -> Answer {
        if let Some(report) = report {
            return Ok(self.replica.propose_at(None, Command::Report { node, report }).await?.0);
        }
        self.replica.catch_up().await?;
        self.admit(node, identity).await
    }
}
