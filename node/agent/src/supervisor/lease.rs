//! One attempt's [lease](berth_sched::agent::lease). Its processes are frozen for as long as that is not valid.

use std::time::Duration;

use berth_sched::agent::lease::{Lease, Renewal, Uptime};
use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;

/// How often to look, if there is no descriptor to spare for a timer.
const POLL: Duration = Duration::from_millis(100);

pub(crate) fn uptime() -> Uptime {
    Uptime(Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default())
}

/// tokio's own timers stand still while the host is suspended.
async fn sleep_until(time: Uptime) {
    let timer = || {
        let timer =
            timerfd_create(TimerfdClockId::Boottime, TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK).ok()?;
        let once = Itimerspec { it_interval: Timespec::default(), it_value: time.0.try_into().ok()? };
        timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &once).ok()?;
        // It becomes readable as a pipe does, and is never read.
        Receiver::from_owned_fd_unchecked(timer).ok()
    };
    match timer() {
        Some(timer) => _ = timer.readable().await,
        None => tokio::time::sleep(POLL).await,
    }
}

/// `None` for an attempt that needs none.
pub(super) struct HeldLease(watch::Sender<Option<Lease>>);

impl HeldLease {
    pub(super) fn new(lease: Option<Lease>) -> Self {
        Self(watch::Sender::new(lease))
    }

    pub(super) fn renew(&self, renewal: Renewal) {
        self.0.send_modify(|lease| lease.iter_mut().for_each(|lease| lease.renew(renewal, uptime())));
    }

    pub(super) fn is_valid(&self) -> bool {
        self.0.borrow().is_none_or(|lease| lease.is_valid(uptime()))
    }

    pub(super) async fn valid(&self) {
        let _ = self.0.subscribe().wait_for(|lease| lease.is_none_or(|lease| lease.is_valid(uptime()))).await;
    }

    pub(super) async fn expired(&self) {
        while self.is_valid() {
            let lease = *self.0.borrow();
            let Some(lease) = lease else { return std::future::pending().await };
            sleep_until(lease.until()).await;
        }
    }
}
