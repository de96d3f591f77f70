//! What runs on a node: the agent daemon, and the supervisor that is the parent of its tasks.

pub mod daemon;
pub mod supervisor;
