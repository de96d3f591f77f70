//! An agent's side of [leases](berth_sched::agent::lease): it renews the leases of its own node, and acts as
//! a witness for other nodes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::agent::lease::{Renewal, Uptime, Witnesses};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::api::agents::{AskWitness, ShowWitness};
use crate::{Dialer, RpcError, lock};

/// The longest that a node waits for a witness to answer.
const MAX_WITNESS_TIMEOUT: Duration = Duration::from_secs(5);

/// What [`Leases`] needs of the node that it runs on.
pub trait LeaseHolder: Send + Sync + 'static {
    /// The time by the node's own clock, on which leases run out.
    fn now(&self) -> Uptime;

    /// Extends the leases of the node's attempts.
    fn renew(&self, renewal: Renewal);

    /// Saves the list of witnesses for the next agent, which may start while all servers are down.
    fn store(&self, witnesses: &Witnesses);
}

/// Tracks when this node last reached a leader, renews its leases, and answers other nodes as a witness.
pub struct Leases {
    node: String,
    holder: Arc<dyn LeaseHolder>,
    /// The agents to ask when no leader answers, as the latest orders named them.
    witnesses: watch::Sender<Witnesses>,
    state: Mutex<State>,
}

/// What this agent remembers of its contact with leaders and with other nodes.
struct State {
    /// The latest heartbeat that a leader has received, if there is one.
    confirmed: Option<Confirmed>,
    /// When this witness last helped to renew a lease. It starts as the time at which this agent started,
    /// because an earlier agent may have helped until then.
    last_help: Uptime,
}

/// A heartbeat that has reached a leader.
#[derive(Clone, Copy)]
struct Confirmed {
    /// When the agent sent the heartbeat.
    sent: Uptime,
    /// When the agent learned that the heartbeat had arrived.
    learned: Uptime,
}

impl Leases {
    /// `stored` is the list of witnesses that the previous agent saved.
    pub fn new(node: &str, holder: Arc<dyn LeaseHolder>, stored: Witnesses) -> Self {
        let state = Mutex::new(State { confirmed: None, last_help: holder.now() });
        Self { node: node.to_owned(), holder, witnesses: watch::Sender::new(stored), state }
    }

    pub(crate) fn now(&self) -> Uptime {
        self.holder.now()
    }

    /// The last renewal by a leader, if there has been one. A new attempt's lease starts from it.
    pub fn last_renewal(&self) -> Option<Renewal> {
        lock(&self.state).confirmed.map(|confirmed| Renewal::Leader(confirmed.sent))
    }

    /// Renews the leases because a leader has received the heartbeat that was sent at `sent`.
    pub(crate) fn confirm(&self, sent: Uptime) {
        let mut state = lock(&self.state);
        if state.confirmed.is_some_and(|known| known.sent >= sent) {
            return;
        }
        state.confirmed = Some(Confirmed { sent, learned: self.now() });
        drop(state);
        self.holder.renew(Renewal::Leader(sent));
    }

    /// Switches to the witnesses that new orders name. This must happen before the next heartbeat, from which
    /// the leader concludes that this node no longer uses any older witnesses.
    pub(crate) fn set_witnesses(&self, witnesses: &Witnesses) {
        if *self.witnesses.borrow() != *witnesses {
            self.holder.store(witnesses);
            self.witnesses.send_replace(witnesses.clone());
        }
    }

    /// Whether no heartbeat has been confirmed within the last `silence`.
    fn has_no_leader(&self, state: &State, silence: Duration) -> bool {
        state.confirmed.is_none_or(|confirmed| self.now().0.saturating_sub(confirmed.learned.0) >= silence)
    }

    /// Fails a call that is meant for another node, as when an address has passed to a new host.
    fn check_name(&self, node: &str) -> Result<(), RpcError> {
        if node == self.node { Ok(()) } else { Err(RpcError::unavailable(format!("this is not {node}"))) }
    }

    /// Answers [`AskWitness`]: agrees to help renew the caller's leases if this node has reached no leader
    /// either.
    pub fn ask(&self, call: &AskWitness) -> Result<bool, RpcError> {
        self.check_name(&call.node)?;
        let mut state = lock(&self.state);
        let helps = self.has_no_leader(&state, call.silence);
        if helps {
            state.last_help = self.now();
        }
        Ok(helps)
    }

    /// Answers [`ShowWitness`] with the time since this witness last helped to renew a lease.
    pub fn show(&self, call: &ShowWitness) -> Result<Duration, RpcError> {
        self.check_name(&call.node)?;
        Ok(self.now().0.saturating_sub(lock(&self.state).last_help.0))
    }

    /// Runs for ever. Whenever this node has leases, and has reached no leader for a third of a lease's
    /// length, it asks the witnesses, and renews the leases if a majority of them has reached no leader
    /// either.
    pub async fn renew_by_witnesses(self: Arc<Self>, dialer: impl Dialer) {
        let mut changes = self.witnesses.subscribe();
        loop {
            let sent = self.now();
            let witnesses = changes.borrow_and_update().clone();
            let is_silent = self.has_no_leader(&lock(&self.state), witnesses.grace / 3);
            let mut pause = witnesses.grace / 32;
            if is_silent && self.has_majority(&dialer, &witnesses).await {
                self.holder.renew(Renewal::Witnesses(sent));
                pause = witnesses.grace / 6;
            }
            tokio::select! {
                biased;
                _ = changes.changed() => {}
                () = sleep(pause), if !witnesses.nodes.is_empty() => {}
            }
        }
    }

    /// Asks all the witnesses at once, and returns whether a majority agrees to renew.
    async fn has_majority(&self, dialer: &impl Dialer, witnesses: &Witnesses) -> bool {
        let ask = async |(node, address): (String, Option<String>)| {
            let call = AskWitness { node, silence: witnesses.grace / 3 };
            match address {
                _ if call.node == self.node => self.ask(&call),
                Some(address) => {
                    dialer.agent(&address).call(&call, MAX_WITNESS_TIMEOUT.min(witnesses.grace / 8)).await
                }
                None => Ok(false),
            }
        };
        let mut answers = FuturesUnordered::from_iter(witnesses.nodes.clone().into_iter().map(ask));
        let mut agreeing = 0;
        while let Some(answer) = answers.next().await {
            if answer == Ok(true) {
                agreeing += 1;
            }
            if witnesses.is_majority(agreeing) {
                return true;
            }
        }
        false
    }
}
