//! The virtual clock, and the loop that runs the simulated processes by it.
//!
//! Each process has a single-threaded tokio runtime of its own, whose clock is paused. For each virtual
//! millisecond, [`run_until`] lets every process in turn run until all its tasks wait. To kill a process, it
//! drops the runtime. To freeze a process, it skips the runtime, so that none of its tasks or timers runs,
//! not even openraft's or ractor's.
//!
//! Tokio's `Instant`s from different runtimes cannot be compared, so shared state uses [`now_millis`]
//! instead.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tokio::runtime::{Builder, EnterGuard, Handle, RngSeed, Runtime};
use tokio::sync::watch;
use tokio::task::JoinHandle;

use crate::dice;

thread_local! {
    static NOW_MILLIS: Cell<u64> = const { Cell::new(0) };
    /// The processes that have started since [`run_until`] last looked.
    static STARTED: RefCell<Vec<Scheduled>> = const { RefCell::new(Vec::new()) };
}

/// The virtual milliseconds since the seed began.
pub(crate) fn now_millis() -> u64 {
    NOW_MILLIS.get()
}

/// The value of [`now_millis`] once `span` has passed.
pub(crate) fn millis_after(span: Duration) -> u64 {
    now_millis() + span.as_millis() as u64
}

/// A handle on one run of a process, from its start until it is killed.
#[derive(Clone)]
pub(crate) struct ProcessRun {
    runtime: Handle,
    is_killed: watch::Sender<bool>,
    /// In virtual milliseconds. It is in the past unless the process is frozen.
    frozen_until: Arc<AtomicU64>,
}

impl ProcessRun {
    /// Starts a process that has no tasks yet.
    pub(crate) fn start() -> Self {
        let seed = RngSeed::from_bytes(&dice::any().to_le_bytes());
        let runtime = Builder::new_current_thread().enable_time().start_paused(true).rng_seed(seed).build();
        let runtime = runtime.expect("a runtime without I/O can be built");
        let process = Self {
            runtime: runtime.handle().clone(),
            is_killed: watch::Sender::new(false),
            frozen_until: Arc::default(),
        };
        let scheduled = Scheduled { runtime, process: process.clone(), clock_millis: now_millis() };
        STARTED.with_borrow_mut(|started| started.push(scheduled));
        process
    }

    /// Kills the process. If one of its own tasks calls this, its other tasks may still run until the end of
    /// the millisecond, so the network and the checks ignore a process that [`Self::is_killed`].
    pub(crate) fn kill(&self) {
        self.is_killed.send_replace(true);
    }

    pub(crate) fn is_killed(&self) -> bool {
        *self.is_killed.borrow()
    }

    /// Stops the process as SIGSTOP does, and continues it after `span`. Calls and replies to it wait
    /// meanwhile. It then finds that its clock has jumped forward.
    pub(crate) fn freeze(&self, span: Duration) {
        self.frozen_until.fetch_max(millis_after(span), Ordering::Relaxed);
    }

    pub(crate) fn is_frozen(&self) -> bool {
        now_millis() < self.frozen_until.load(Ordering::Relaxed)
    }

    /// Makes tokio's `Instant::now` read this process's clock, until the guard is dropped.
    pub(crate) fn enter(&self) -> EnterGuard<'_> {
        self.runtime.enter()
    }

    /// Starts a task in this process.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.spawn(work)
    }

    /// Runs a task in this process, and returns its result, or `None` if the process is killed first.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Option<T> {
        // Tokio cancels a runtime's tasks in an order that no seed decides, so the kill itself must wake this
        // task.
        let mut is_killed = self.is_killed.subscribe();
        tokio::select! {
            biased;
            _ = is_killed.wait_for(|&is_killed| is_killed) => None,
            result = self.spawn(work) => result.ok(),
        }
    }
}

/// A process, with the runtime that only [`run_until`] may drive or drop.
struct Scheduled {
    runtime: Runtime,
    process: ProcessRun,
    /// The virtual time that the runtime's clock shows. It falls behind while the process is frozen.
    clock_millis: u64,
}

impl Scheduled {
    fn run_one_millisecond(&mut self) {
        let missed = Duration::from_millis(now_millis() - self.clock_millis);
        self.runtime.block_on(async {
            if !missed.is_zero() {
                tokio::time::advance(missed).await;
            }
            // A paused clock moves on only when every task waits.
            tokio::time::sleep(Duration::from_millis(1)).await;
        });
        self.clock_millis = now_millis() + 1;
    }
}

/// Sets this thread's virtual clock back to 0, for a new seed.
pub(crate) fn reset_clock() {
    NOW_MILLIS.set(0);
}

/// Runs all processes, a virtual millisecond at a time, until `is_done` returns true. Then it drops them all.
pub(crate) fn run_until(is_done: impl Fn() -> bool) {
    let mut processes = Vec::new();
    while !is_done() {
        processes.extend(STARTED.take());
        for scheduled in &mut processes {
            if !scheduled.process.is_killed() && !scheduled.process.is_frozen() {
                scheduled.run_one_millisecond();
            }
        }
        processes.retain(|scheduled| !scheduled.process.is_killed());
        NOW_MILLIS.set(now_millis() + 1);
    }
    drop(STARTED.take());
}
