//! Lets many callers share one run of some work, such as a disk sync or a check of the quorum.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Mutex;

/// Runs some work one call at a time. A run serves every caller who asked before it began, so the callers who
/// arrive during one run all share the next.
pub struct SharedRun<T> {
    /// How many calls to [`Self::join`] there have been.
    asked: AtomicU64,
    /// How many of those calls the last run served, and its result. The lock is held while the work runs.
    served: Mutex<Option<(u64, T)>>,
}

impl<T> Default for SharedRun<T> {
    fn default() -> Self {
        Self { asked: AtomicU64::new(0), served: Mutex::new(None) }
    }
}

impl<T: Clone> SharedRun<T> {
    /// Returns the result of a run that began after this call did. `work` is run only if no other caller's
    /// run qualifies.
    pub async fn join(&self, work: impl Future<Output = T>) -> T {
        let position = self.asked.fetch_add(1, Ordering::SeqCst);
        let mut served = self.served.lock().await;
        if let Some((count, result)) = &*served
            && *count > position
        {
            return result.clone();
        }
        let asked = self.asked.load(Ordering::SeqCst);
        let result = work.await;
        *served = Some((asked, result.clone()));
        result
    }
}

#[tokio::test]
async fn callers_who_ask_during_a_run_share_the_next_run() {
    let shared = SharedRun::default();
    let runs = AtomicU64::new(0);
    let ask = |_| {
        shared.join(async {
            tokio::task::yield_now().await;
            runs.fetch_add(1, Ordering::SeqCst)
        })
    };
    assert_eq!(futures_util::future::join_all((0..4).map(ask)).await, [0, 1, 1, 1]);
}
