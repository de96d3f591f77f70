//! The allocator: one scheduling pass, with admission, backfill, preemption and forecasts.

mod admission;
mod advance_reservations;
mod backfill;
mod backfill_reservations;
mod budgets;
mod decisions;
mod engine;
mod forecast;
mod pass;
mod pass_state;
mod plugins;
mod pods;
mod preempt;
mod preemption_budget;
mod remote;
#[cfg(test)]
mod tests;

pub use self::admission::Admission;
pub use self::budgets::Clock;
pub(crate) use self::decisions::Decisions;
pub use self::engine::Allocator;
pub use self::forecast::{Forecast, Shortage};
pub use self::pass::Pass;
