//! Work such as a sync, of which one run serves all who asked before it began.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Mutex;

pub struct SharedRun<T> {
    asked: AtomicU64,
    /// How many of those have been served, and what the last run gave.
    served: Mutex<Option<(u64, T)>>,
}

impl<T> Default for SharedRun<T> {
    fn default() -> Self {
        Self { asked: AtomicU64::new(0), served: Mutex::new(None) }
    }
}

impl<T: Clone> SharedRun<T> {
    /// Returns the result of a run that began after this call did.
    pub async fn join(&self, run: impl Future<Output = T>) -> T {
        let ticket = self.asked.fetch_add(1, Ordering::SeqCst);
        let mut served = self.served.lock().await;
        if let Some((_, result)) = served.as_ref().filter(|(count, _)| *count > ticket) {
            return result.clone();
        }
        let asked = self.asked.load(Ordering::SeqCst);
        served.insert((asked, run.await)).1.clone()
    }
}

#[tokio::test]
async fn those_who_ask_during_a_run_share_the_next() {
    let turns = SharedRun::default();
    let runs = AtomicU64::new(0);
    let ask = |_| {
        turns.join(async {
            tokio::task::yield_now().await;
            runs.fetch_add(1, Ordering::SeqCst)
        })
    };
    assert_eq!(futures_util::future::join_all((0..4).map(ask)).await, [0, 1, 1, 1]);
}
