//! Forwards agents' hellos and reports to the leader. Messages that arrive together go in one call, because
//! each call takes time on the threads that Raft uses.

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

/// How long a message waits for an election to end before its agent is told to retry.
const ELECTION_WAIT: Duration = Duration::from_millis(500);
const TIMEOUT: Duration = Duration::from_secs(4);
/// The most messages in one call. This many of `MAX_BATCHED_BYTES` each fit in a frame.
const MAX_MESSAGES: usize = 512;
/// A message that is larger than this goes in a call of its own, so that it cannot get other messages
/// refused.
const MAX_BATCHED_BYTES: usize = 16 << 10;
/// Used only to measure a message's encoded size.
const MEASURED: Format = Format::new("report");

/// A report from an agent or, if `report` is `None`, its hello.
#[derive(Serialize, Deserialize)]
pub(crate) struct AgentMessage {
    pub(crate) node: String,
    pub(crate) report: Option<Report>,
    /// Who the agent is. Only a hello sets this.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) identity: Identity,
}

/// The leader's reply to one message: the log index at which the report was committed or the agent admitted.
type Answer = Result<u64, RpcError>;

/// The call by which a follower passes agents' messages to the leader. The reply has an answer for each, in
/// order.
#[derive(Serialize, Deserialize)]
pub(crate) struct Forward(Vec<AgentMessage>);

call!(Forward, "forward" -> Vec<Answer>, by Server(_));

/// The messages that wait to be forwarded, each with the channel for its answer.
#[derive(Default)]
pub(crate) struct Outbox(Mutex<Vec<(AgentMessage, oneshot::Sender<Answer>)>>);

impl Context {
    /// Gets an agent's message to the leader, which may be this server, and returns the leader's answer.
    pub(crate) async fn forward(self: &Arc<Self>, message: AgentMessage) -> Answer {
        if *self.leader.borrow() == Some(self.replica.id()) {
            return self.handle_agent_message(message).await;
        }
        let (caller, answer) = oneshot::channel();
        if MEASURED.size(&message)? > MAX_BATCHED_BYTES {
            self.deliver_all(vec![message], vec![caller]).await;
        } else {
            let mut waiting = lock(&self.outbox.0);
            if waiting.is_empty() {
                tokio::spawn(self.clone().empty_outbox());
            }
            waiting.push((message, caller));
        }
        answer.await.map_err(RpcError::unavailable)?
    }

    async fn empty_outbox(self: Arc<Self>) {
        // Yield first, so that other calls that are ready to run add their messages to this batch.
        tokio::task::yield_now().await;
        let mut waiting = std::mem::take(&mut *lock(&self.outbox.0)).into_iter();
        let mut batches = Vec::new();
        while waiting.len() > 0 {
            let (messages, callers) = waiting.by_ref().take(MAX_MESSAGES).unzip();
            batches.push(self.deliver_all(messages, callers));
        }
        join_all(batches).await;
    }

    async fn deliver_all(&self, messages: Vec<AgentMessage>, callers: Vec<oneshot::Sender<Answer>>) {
        let answers =
            self.ask_leader(Forward(messages)).await.unwrap_or_else(|error| vec![Err(error); callers.len()]);
        for (caller, answer) in callers.into_iter().zip(answers) {
            // The send fails only if the agent has given up on its call, and it then repeats the message.
            let _ = caller.send(answer);
        }
    }

    async fn ask_leader(&self, call: Forward) -> Result<Vec<Answer>, RpcError> {
        let mut known = self.leader.subscribe();
        // During an election the call waits here, and goes on as soon as there is a leader. Failing at once
        // would make every agent retry.
        let leader = async { *known.wait_for(Option::is_some).await.ok()? };
        let leader = timeout(ELECTION_WAIT, leader).await.ok().flatten().ok_or(RpcError::NotLeader)?;
        if leader == self.replica.id() {
            return self.forwarded(call).await;
        }
        let peer = self.replica.peer(leader)?;
        tokio::select! {
            reply = peer.call(&call, TIMEOUT) => match reply {
                // It is this server that has been removed. An agent that got this error would take it for its
                // own removal, and kill its jobs. It must try another server instead.
                Err(removed @ RpcError::Removed(_)) => Err(RpcError::unavailable(removed)),
                reply => reply,
            },
            _ = known.wait_for(|known| *known != Some(leader)) => Err(RpcError::NotLeader),
        }
    }

    pub(crate) async fn forwarded(&self, Forward(messages): Forward) -> Result<Vec<Answer>, RpcError> {
        Ok(join_all(messages.into_iter().map(|message| self.handle_agent_message(message))).await)
    }

    /// On the leader: commits a report, or admits the agent that says hello.
    async fn handle_agent_message(&self, AgentMessage { node, report, identity }: AgentMessage) -> Answer {
        if let Some(report) = report {
            return Ok(self.replica.propose_at(None, Command::Report { node, report }).await?.0);
        }
        self.replica.catch_up().await?;
        self.admit(node, identity).await
    }
}
