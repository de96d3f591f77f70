//! One run of a process, from its start to its crash.

use tokio::sync::watch;

#[derive(Clone, Default)]
pub(super) struct ProcessRun(watch::Sender<bool>);

impl ProcessRun {
    pub(super) fn end(&self) {
        self.0.send_replace(true);
    }

    pub(super) fn is_over(&self) -> bool {
        *self.0.borrow()
    }

    /// Does some work, unless the process ends first.
    pub(super) async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut over = self.0.subscribe();
        tokio::select! {
            biased;
            _ = over.wait_for(|over| *over) => None,
            done = work => Some(done).filter(|_| !self.is_over()),
        }
    }

    pub(super) fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let process_run = self.clone();
        tokio::spawn(async move { process_run.run(work).await });
    }
}
