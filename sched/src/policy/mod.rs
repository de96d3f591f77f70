//! The rules that a site sets: named queues, their limits, and the cluster's scheduling settings.

mod limits;
mod queues;
mod settings;

pub use self::limits::{RunningTotals, Totals};
pub use self::queues::{Limit, QueueConfig, QueueEdit, Queues};
pub(crate) use self::queues::{ancestors, parent};
pub use self::settings::{QueuePolicy, Settings};
