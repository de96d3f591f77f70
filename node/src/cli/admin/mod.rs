//! The commands that show and change a running cluster.

pub(crate) mod cluster;
pub(crate) mod events;
pub(crate) mod foreign;
pub(crate) mod queue;
pub(crate) mod reservation;
pub(crate) mod resources;
pub(crate) mod token;
pub(crate) mod top;
pub(crate) mod usage;
