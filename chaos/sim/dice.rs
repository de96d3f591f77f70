//! Every chance that a run takes. A run has a thread to itself.

use std::cell::RefCell;
use std::ops::RangeInclusive;
use std::time::Duration;

use fastrand::Rng;
use uuid::Uuid;

thread_local! {
    static DICE: RefCell<Rng> = const { RefCell::new(Rng::with_seed(0)) };
}

pub(crate) fn seed(seed: u64) {
    DICE.set(Rng::with_seed(seed));
}

pub(crate) fn number(range: RangeInclusive<u64>) -> u64 {
    DICE.with_borrow_mut(|dice| dice.u64(range))
}

pub(crate) fn any() -> u64 {
    number(0..=u64::MAX)
}

pub(crate) fn one_in(count: u64) -> bool {
    number(1..=count) == 1
}

pub(crate) fn among<T>(choices: impl IntoIterator<Item = T>) -> Option<T> {
    let mut choices = Vec::from_iter(choices);
    let last = choices.len().checked_sub(1)?;
    Some(choices.swap_remove(number(0..=last as u64) as usize))
}

pub(crate) fn pick<T, const N: usize>(choices: [T; N]) -> T {
    among(choices).expect("there is a choice")
}

pub(crate) fn millis(range: RangeInclusive<u64>) -> Duration {
    Duration::from_millis(number(range))
}

/// With each order of magnitude about as likely as any other.
pub(crate) fn any_scale(range: RangeInclusive<u64>) -> Duration {
    let (least, most) = range.into_inner();
    let bits = number(least.max(1).ilog2().into()..=most.ilog2().into());
    millis(least.max(1 << bits)..=most.min(2 << bits))
}

pub(crate) fn uuid() -> Uuid {
    Uuid::from_u64_pair(any(), any())
}
