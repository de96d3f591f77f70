//! Tells this server's listeners what each log entry changed.

use std::sync::Arc;

use berth_sched::ledger::StateChange;
use tokio::sync::broadcast;
use tokio::sync::broadcast::error::TryRecvError;

/// A listener that falls further behind than this starts again from the ledger.
const FEED_CAPACITY: usize = 1 << 14;

/// The events of one log entry.
#[derive(Debug)]
pub struct Update {
    pub index: u64,
    pub events: Vec<StateChange>,
}

/// The sending end of every feed. Dropping it closes them.
pub(crate) struct Subscriptions(broadcast::Sender<Arc<Update>>);

impl Subscriptions {
    pub(crate) fn new() -> Self {
        Self(broadcast::Sender::new(FEED_CAPACITY))
    }

    pub(crate) fn open(&self) -> Subscription {
        Subscription { updates: self.0.subscribe(), peeked: None }
    }

    pub(crate) fn send(&self, update: Update) {
        if !update.events.is_empty() {
            // It fails only when nobody listens.
            let _ = self.0.send(Arc::new(update));
        }
    }
}

/// Every update after some state of the ledger, in order.
#[derive(Debug)]
pub struct Subscription {
    updates: broadcast::Receiver<Arc<Update>>,
    peeked: Option<Arc<Update>>,
}

impl Subscription {
    /// The updates applied so far, up to an index. `None` means that some are lost: start afresh.
    pub fn drain(&mut self, through: u64) -> Option<Vec<Arc<Update>>> {
        let mut updates = Vec::new();
        loop {
            match self.peeked.take().map_or_else(|| self.updates.try_recv(), Ok) {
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
