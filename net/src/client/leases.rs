//! An agent's side of [leases](berth_sched::agent::lease): it renews its node's, and is a witness for other nodes.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::agent::lease::{Renewal, Uptime, Witnesses};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::sleep;

use crate::api::agents::{AskWitness, ShowWitness};
use crate::{Dialer, RpcError, lock};

/// The longest that a node waits for a witness.
const LONGEST_CALL: Duration = Duration::from_secs(5);

/// The node that has the leases.
pub trait LeaseHolder: Send + Sync + 'static {
    fn now(&self) -> Uptime;

    fn renew(&self, renewal: Renewal);

    /// Keeps the witnesses for the next agent, which may start while all servers are down.
    fn store(&self, witnesses: &Witnesses);
}

pub struct Leases {
    node: String,
    holder: Arc<dyn LeaseHolder>,
    witnesses: watch::Sender<Witnesses>,
    state: Mutex<State>,
}

struct State {
    /// When the agent sent the last heartbeat that a leader took, and when it learned of that.
    confirmed: Option<(Uptime, Uptime)>,
    /// When it last told a node that it hears no leader. An earlier agent may have done so until this one started.
    last_help: Uptime,
}

impl Leases {
    pub fn new(node: &str, holder: Arc<dyn LeaseHolder>, stored: Witnesses) -> Self {
        let state = Mutex::new(State { confirmed: None, last_help: holder.now() });
        Self { node: node.to_owned(), holder, witnesses: watch::Sender::new(stored), state }
    }

    pub(crate) fn now(&self) -> Uptime {
        self.holder.now()
    }

    /// The last renewal by a leader. A new attempt's lease begins with it.
    pub fn last_renewal(&self) -> Option<Renewal> {
        lock(&self.state).confirmed.map(|(sent, _)| Renewal::Leader(sent))
    }

    pub(crate) fn confirm(&self, sent: Uptime) {
        let mut state = lock(&self.state);
        if state.confirmed.is_some_and(|(known, _)| known >= sent) {
            return;
        }
        state.confirmed = Some((sent, self.now()));
        drop(state);
        self.holder.renew(Renewal::Leader(sent));
    }

    /// It must come before the next heartbeat, which tells the leader that this node knows no older witnesses.
    pub(crate) fn follow(&self, witnesses: &Witnesses) {
        if *self.witnesses.borrow() != *witnesses {
            self.holder.store(witnesses);
            self.witnesses.send_replace(witnesses.clone());
        }
    }

    fn hears_no_leader(&self, state: &State, silence: Duration) -> bool {
        state.confirmed.is_none_or(|(_, learned)| self.now().0.saturating_sub(learned.0) >= silence)
    }

    fn check_name(&self, node: &str) -> Result<(), RpcError> {
        if node == self.node { Ok(()) } else { Err(RpcError::unavailable(format!("this is not {node}"))) }
    }

    pub fn ask(&self, call: &AskWitness) -> Result<bool, RpcError> {
        self.check_name(&call.node)?;
        let mut state = lock(&self.state);
        let helps = self.hears_no_leader(&state, call.silence);
        if helps {
            state.last_help = self.now();
        }
        Ok(helps)
    }

    pub fn show(&self, call: &ShowWitness) -> Result<Duration, RpcError> {
        self.check_name(&call.node)?;
        Ok(self.now().0.saturating_sub(lock(&self.state).last_help.0))
    }

    /// For ever: asks the witnesses whenever this node has leases, and has heard no leader for a third of one.
    pub async fn renew_by_witnesses(self: Arc<Self>, dialer: impl Dialer) {
        let mut news = self.witnesses.subscribe();
        loop {
            let sent = self.now();
            let witnesses = news.borrow_and_update().clone();
            let is_silent = self.hears_no_leader(&lock(&self.state), witnesses.grace / 3);
            let mut pause = witnesses.grace / 32;
            if is_silent && self.has_majority(&dialer, &witnesses).await {
                self.holder.renew(Renewal::Witnesses(sent));
                pause = witnesses.grace / 6;
            }
            tokio::select! {
                biased;
                _ = news.changed() => {}
                () = sleep(pause), if !witnesses.members.is_empty() => {}
            }
        }
    }

    async fn has_majority(&self, dialer: &impl Dialer, witnesses: &Witnesses) -> bool {
        let ask = async |(node, address): (String, Option<String>)| {
            let call = AskWitness { node, silence: witnesses.grace / 3 };
            match address {
                _ if call.node == self.node => self.ask(&call),
                Some(address) => {
                    dialer.agent(&address).call(&call, LONGEST_CALL.min(witnesses.grace / 8)).await
                }
                None => Ok(false),
            }
        };
        let mut answers = FuturesUnordered::from_iter(witnesses.members.clone().into_iter().map(ask));
        let mut agreeing = 0;
        while let Some(answer) = answers.next().await {
            agreeing += usize::from(answer == Ok(true));
            if witnesses.is_majority(agreeing) {
                return true;
            }
        }
        false
    }
}
