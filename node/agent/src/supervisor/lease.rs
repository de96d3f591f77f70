//! Keeps time for one attempt's [lease](berth_sched::agent::lease). The supervisor freezes the attempt's
//! processes whenever the lease is not valid, because the job may then be started elsewhere.

use std::time::Duration;

use berth_sched::agent::lease::{Lease, Renewal, Uptime};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;

/// How often to check a lease when no timer can be created, as when the process is out of file descriptors.
const POLL: Duration = Duration::from_millis(100);

/// The time since the host booted, including any time that it was suspended.
pub(crate) fn uptime() -> Uptime {
    Uptime(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
}

/// Sleeps until `time`, or for [`POLL`] if no timer can be created. It uses a timer on the boot clock,
/// because tokio's timers stand still while the host is suspended.
async fn sleep_until(time: Uptime) {
    let timer = || {
        let timer =
            timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK).ok()?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value: time.0.try_into().ok()? };
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &once).ok()?;
        // A timer descriptor becomes readable when it fires, so tokio's pipe type can wait for it. Nothing
        // reads it.
        Receiver::from_owned_fd_unchecked(timer).ok()
    };
    match timer() {
        Some(timer) => _ = timer.readable().await,
        None => tokio::time::sleep(POLL).await,
    }
}

/// An attempt's lease, with ways to wait for it to change. It contains `None` for an attempt that needs no
/// lease, which always counts as valid.
pub(super) struct AttemptLease(watch::Sender<Option<Lease>>);

impl AttemptLease {
    pub(super) fn new(lease: Option<Lease>) -> Self {
        Self(watch::Sender::new(lease))
    }

    pub(super) fn renew(&self, renewal: Renewal) {
        self.0.send_modify(|lease| {
            if let Some(lease) = lease {
                lease.renew(renewal, uptime());
            }
        });
    }

    pub(super) fn is_valid(&self) -> bool {
        self.0.borrow().is_none_or(|lease| lease.is_valid(uptime()))
    }

    /// Waits until the lease is valid.
    pub(super) async fn wait_until_valid(&self) {
        let _ = self.0.subscribe().wait_for(|lease| lease.is_none_or(|lease| lease.is_valid(uptime()))).await;
    }

    /// Waits until the lease has expired. Never returns for an attempt that needs no lease.
    pub(super) async fn wait_until_expired(&self) {
        while self.is_valid() {
            let lease = *self.0.borrow();
            let Some(lease) = lease else { return std::future::pending().await };
            sleep_until(lease.until()).await;
        }
    }
}
