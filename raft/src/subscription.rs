//! Tells subscribers within this server, such as the actors, what each log entry has changed in the ledger.

use std::sync::Arc;

use berth_sched::ledger::StateChange;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::TryRecvError;
use tokio::time::Instant;

/// How many updates are buffered. A subscriber that falls further behind must start again from the ledger.
const CAPACITY: usize = 1 << 14;

/// The changes that one log entry made to the ledger.
#[derive(Debug)]
pub struct Update {
    pub index: u64,
    /// When this server began to apply the entry.
    pub applied: Instant,
    pub events: Vec<StateChange>,
}

/// The sending end of every [`Subscription`]. Dropping it ends them all.
pub(crate) struct Subscriptions(broadcast::Sender<Arc<Update>>);

impl Subscriptions {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(CAPACITY))
    }

    pub(crate) fn open(&self) -> Subscription {
        Subscription { updates: self.0.subscribe(), peeked: None }
    }

    /// Sends an update to every subscriber, unless it has no changes.
    pub(crate) fn send(&self, update: Update) {
        if !update.events.is_empty() {
            // Sending fails only when there is no subscriber.
            let _ = self.0.send(Arc::new(update));
        }
    }
}

/// Receives, in order, every update that follows some state of the ledger.
#[derive(Debug)]
pub struct Subscription {
    updates: broadcast::Receiver<Arc<Update>>,
    /// An update that the last drain received, but that lay beyond the index that it asked for.
    peeked: Option<Arc<Update>>,
}

impl Subscription {
    /// Takes the updates that have been applied so far, up to and including log index `through`. `None` means
    /// that some updates were lost, so the subscriber must read the ledger and subscribe again.
    pub fn drain(&mut self, through: u64) -> Option<Vec<Arc<Update>>> {
        let mut updates = Vec::new();
        loop {
            let next = match self.peeked.take() {
                Some(update) => Ok(update),
                None => self.updates.try_recv(),
            };
            match next {
                Ok(update) if update.index <= through => updates.push(update),
                Ok(update) => {
                    self.peeked = Some(update);
                    return Some(updates);
                }
                Err(TryRecvError::Empty) => return Some(updates),
                Err(TryRecvError::Closed | TryRecvError::Lagged(_)) => return None,
            }
        }
    }
}
