//! The wall clock, which drills can skew and the simulation replaces.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::SystemTime;

use berth_sched::time::Timestamp;

type Clock = Box<dyn Fn() -> Timestamp>;

/// A file that holds milliseconds to add, read anew each time.
static SKEW: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("BERTH_CLOCK_SKEW_FILE").map(PathBuf::from));

thread_local! {
    static SIMULATED: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

pub fn now() -> Timestamp {
    SIMULATED.with_borrow(|clock| clock.as_ref().map(|now| now())).unwrap_or_else(|| {
        let real = Timestamp(0).after(Some(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));
        let skew = SKEW.as_ref().and_then(|path| std::fs::read_to_string(path).ok()?.trim().parse().ok());
        Timestamp(real.0.saturating_add_signed(skew.unwrap_or(0)))
    })
}

/// Replaces the clock on this thread.
pub fn simulate_clock(clock: impl Fn() -> Timestamp + 'static) {
    SIMULATED.set(Some(Box::new(clock)));
}
