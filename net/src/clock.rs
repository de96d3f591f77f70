//! The wall clock, which drills can skew and the simulation replaces.

use std::cell::RefCell;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::SystemTime;

use berth_sched::time::Timestamp;

type Clock = Box<dyn Fn() -> Timestamp>;

/// The path of a file with a signed number of milliseconds to add to the clock. The file is read at every
/// call, so that a drill can change the skew of a running process.
static SKEW_FILE: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("BERTH_CLOCK_SKEW_FILE").map(PathBuf::from));

thread_local! {
    /// The clock that replaces the real one on this thread, if any.
    static SIMULATED: RefCell<Option<Clock>> = const { RefCell::new(None) };
}

/// The current wall-clock time, or the simulated time if this thread has a simulated clock.
pub fn now() -> Timestamp {
    if let Some(simulated) = SIMULATED.with_borrow(|clock| clock.as_ref().map(|now| now())) {
        return simulated;
    }
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let real = Timestamp(0).after(Some(since_epoch));
    Timestamp(real.0.saturating_add_signed(skew_millis().unwrap_or(0)))
}

/// `None` if no skew file is named, or if it cannot be read as a number.
fn skew_millis() -> Option<i64> {
    let text = std::fs::read_to_string(SKEW_FILE.as_ref()?).ok()?;
    text.trim().parse().ok()
}

/// Makes [`now`] read `clock` on the calling thread from here on.
pub fn simulate_clock(clock: impl Fn() -> Timestamp + 'static) {
    SIMULATED.set(Some(Box::new(clock)));
}
