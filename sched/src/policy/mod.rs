//! The rules that a site sets: queues, accounts and QOS, their limits, and the cluster's scheduling settings.
//!
//! | File | Subject |
//! | --- | --- |
//! | `queues`, `accounts`, `qos` | the configuration of each, and edits to it |
//! | `rules` | what those three share: [`Limits`], [`Access`], and the parsing of values |
//! | `stored_queue` | the order in which a queue's rules are encoded |
//! | `budget` | what jobs cost |
//! | `acceptance` | a job's defaults, and the checks at submission |
//! | `limits` | what is running and spent, and the checks before a job starts |
//! | `settings` | the cluster-wide settings of `berth queue config` |
//!
//! # Adding a limit
//!
//! 1. In `rules.rs`, add a field at the end of [`Limits`], and parse its key in `Limits::set`. Add the field to
//!    `stored_queue.rs` too. The ledger stores both types, so the field needs a format version (see
//!    [`crate::version`]), and [`RulesEdit::version`], in `queues.rs`, must know the key.
//! 2. If the limit refuses a job for what the job itself asks, check it in `Queues::accept`, in
//!    `acceptance.rs`. If it refuses a job because of other jobs, check it in `Ledger::check_room`, in
//!    `ledger/accounts.rs`.
//! 3. If it makes a job wait, check it in `RunningTotals::allows`, in `limits.rs`, word it in `obstacle`, and
//!    count anything new in [`Totals`]. The queue manager, the allocator and the ledger's check of each grant all
//!    call those, for batch jobs and for pods. If small jobs could starve a large job under the limit, also
//!    extend `RunningTotals::is_short_for_both`, and `check_limits` in `queue/walk.rs`.
//! 4. Add the flag and its output to `node/src/cli/admin/rules.rs`. Add the field to the views in
//!    `net/src/api/view/`, marked with `ShownSince`, and fill it in `queue_views.rs` and `account_views.rs`,
//!    in `node/server/src/handlers/`.
//! 5. Add a scenario to `sched/tests/scenarios/limits/`, and a row to `docs/queues.md`.

mod acceptance;
mod accounts;
mod budget;
mod limits;
mod qos;
mod queues;
mod rules;
mod settings;
mod stored_queue;

pub use self::accounts::{AccountConfig, Accounts};
pub use self::budget::{Cost, Unit, Weights};
pub use self::limits::{RunningTotals, Totals};
pub use self::qos::{QosConfig, QosTable};
pub(crate) use self::queues::ancestors;
pub use self::queues::{QueueConfig, Queues, is_within, parent};
pub use self::rules::{Access, Limit, LimitOwner, Limits, RulesEdit, Scope};
pub use self::settings::{QueuePolicy, Settings};
