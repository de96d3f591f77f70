//! The rules that a site sets: named queues, their limits, and the cluster's scheduling settings.

mod limits;
mod queues;
mod settings;

pub use self::limits::{Load, Tally};
pub use self::queues::{Cap, QueueEdit, Queues, Rules};
pub(crate) use self::queues::{lineage, parent};
pub use self::settings::{Policy, Settings};
