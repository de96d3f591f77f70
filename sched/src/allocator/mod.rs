//! The allocator: decides which pending jobs start now, and on which resources.
//!
//! The queue manager ([`crate::queue`]) hands the next jobs to [`Allocator::begin_pass`]. The resulting
//! [`Pass`] takes them in order, and asks the rack shards ([`crate::rack`]) where each job fits. It ends with
//! grants for the ledger to commit, at most one preemption, and the reasons why other jobs must wait.
//!
//! | Files | Subject |
//! | --- | --- |
//! | `engine`, `pass`, `pass_state`, `decisions` | a pass: its set-up, main loop, input and output |
//! | `placer`, `remote` | searching for what starts now, and batching the queries to the rack shards |
//! | `backfill`, `head` | the `fcfs`, `easy` and `adaptive` policies |
//! | `backfill_reservations` | the `hybrid` and `conservative` policies |
//! | `advance_reservations` | nodes that an admin has reserved |
//! | `amendments` | replacements, spares and further nodes for running jobs |
//! | `feasibility` | jobs that could not start even if every running job ended |
//! | `preempt/` | choosing the jobs to evict |
//! | `plugins` | running filter and score plugins, such as `--avoid` |
//! | `budgets` | bounds on the time that one pass takes |
//! | `pods/` | placing Kubernetes pods |
//! | `admission` | the check at submission that a job could ever run |
//! | `queue_choice` | moving a job that names several queues to one in which it can start |
//! | `forecast` | the expected start of one job, for `berth why` and dry runs |
//!
//! The text scenarios in `sched/tests/scenarios/` show the scheduling rules by example.

mod admission;
mod advance_reservations;
mod amendments;
mod backfill;
mod backfill_reservations;
mod budgets;
mod decisions;
mod engine;
mod feasibility;
mod forecast;
mod head;
mod pass;
mod pass_state;
mod placer;
mod plugins;
mod pods;
mod preempt;
mod queue_choice;
mod remote;
#[cfg(test)]
mod tests;

pub use self::admission::Admission;
pub use self::budgets::Clock;
pub(crate) use self::decisions::Decisions;
pub use self::engine::Allocator;
pub use self::forecast::{DryRun, Forecast, Shortage};
pub use self::pass::Pass;
pub use self::queue_choice::QueueChoice;
