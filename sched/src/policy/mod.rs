//! The rules that a site sets: named queues, their limits, and the cluster's scheduling settings.
//!
//! | File | Subject |
//! | --- | --- |
//! | `queues` | each queue's configuration, edits to it, and the checks at submission |
//! | `limits` | what each queue and user has running, and the checks before a job starts |
//! | `settings` | the cluster-wide settings of `berth queue config` |
//!
//! # Adding a limit
//!
//! 1. In `queues.rs`, add a field at the end of [`QueueConfig`], and parse its key in `QueueConfig::set`. The
//!    ledger stores this type, so the field needs a format version (see [`crate::version`]), and
//!    [`QueueEdit::version`] must know the key. Guard the key's arm with that version, as `max_urgency` does.
//! 2. If the limit refuses a job for what the job itself asks, check it in `Queues::accept`. If it refuses a
//!    job because of other jobs, check it in `Ledger::draft`, in `ledger/pending.rs`, and for moves between
//!    queues in `validate_update`, in `ledger/control.rs`. Keep any count as derived state, as
//!    `ledger/backlog.rs` does, and check it in `ledger/audit.rs`. Give the limit a marked `Refusal` variant,
//!    and map that to its kind in `net/src/transport/error.rs`.
//! 3. If it makes a job wait, check it in `RunningTotals::obstacle`, in `limits.rs`, and count anything new
//!    in [`Totals`]. The queue manager, the allocator and the ledger's check of each grant all call
//!    `obstacle`, for batch jobs and for pods. If small jobs could starve a large job under the limit, also
//!    extend `RunningTotals::is_short_for_both`, and `check_limits` in `queue/walk.rs`.
//! 4. Add the flag and its output to `node/src/cli/admin/queue.rs`. Add the field to the view in
//!    `net/src/api/view/queues.rs`, marked with `ShownSince`, and fill it in
//!    `node/server/src/handlers/queue_views.rs`.
//! 5. Add a scenario to `sched/tests/scenarios/limits/`, and a row to `docs/queues.md`.

mod limits;
mod queues;
mod settings;

pub use self::limits::{RunningTotals, Totals};
pub use self::queues::{Limit, QueueConfig, QueueEdit, Queues};
pub(crate) use self::queues::{ancestors, is_within, parent};
pub use self::settings::{QueuePolicy, Settings};
