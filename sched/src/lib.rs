//! berth's decisions, as plain functions of their inputs: no runtime, clock, socket or disk.
//!
//! A [`graph::Graph`] describes the machine and a [`request::Shape`] what a job wants of it. The
//! [`matcher`] pairs the two, [`queue`] decides whose turn it is, and the [`ledger`] records the
//! result. [`agent`] is what a node does about it.

pub mod agent;
pub mod amounts;
pub mod graph;
pub mod job;
pub mod lease;
pub mod ledger;
pub mod machine;
pub mod matcher;
pub mod plugin;
pub mod pods;
pub mod query;
pub mod queue;
pub mod request;
pub mod shard;
pub mod sim;
pub mod text;
pub mod time;
pub mod version;
pub mod write;

#[cfg(test)]
mod testing;
