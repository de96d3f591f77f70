//! The seeded random numbers, from which every choice of the simulation comes. The generator is thread-local,
//! since a seed has a thread to itself.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use uuid::Uuid;

thread_local! {
    static DICE: RefCell<Rng> = const { RefCell::new(Rng::with_seed(0)) };
}

/// Starts this thread's random numbers afresh.
pub(crate) fn seed(seed: u64) {
    DICE.set(Rng::with_seed(seed));
}

pub(crate) fn number(range: RangeInclusive<u64>) -> u64 {
    DICE.with_borrow_mut(|dice| dice.u64(range))
}

/// Any 64-bit number.
pub(crate) fn any() -> u64 {
    number(0..=u64::MAX)
}

/// Returns true with a chance of one in `count`.
pub(crate) fn one_in(count: u64) -> bool {
    number(1..=count) == 1
}

/// One of the choices, or `None` if there are none.
pub(crate) fn among<T>(choices: impl IntoIterator<Item = T>) -> Option<T> {
    let mut choices = Vec::from_iter(choices);
    let last = choices.len().checked_sub(1)?;
    Some(choices.swap_remove(number(0..=last as u64) as usize))
}

/// One of the choices. Repeat a choice to make it more likely.
pub(crate) fn pick<T, const N: usize>(choices: [T; N]) -> T {
    among(choices).expect("there is a choice")
}

/// A duration from a range of milliseconds, with each value as likely as any other.
pub(crate) fn millis(range: RangeInclusive<u64>) -> Duration {
    Duration::from_millis(number(range))
}

/// A duration from a range of milliseconds, with each order of magnitude about as likely as any other.
pub(crate) fn any_scale(range: RangeInclusive<u64>) -> Duration {
    let (min, max) = range.into_inner();
    let bits = number(min.max(1).ilog2().into()..=max.ilog2().into());
    millis(min.max(1 << bits)..=max.min(2 << bits))
}

pub(crate) fn uuid() -> Uuid {
    Uuid::from_u64_pair(any(), any())
}
