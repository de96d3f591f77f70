//! berth's decisions, as plain functions of their inputs: no runtime, clock, socket or disk.
//!
//! A [`graph::Graph`] describes the machine and a [`request::Shape`] what a job wants of it. The
//! [`matcher`] pairs the two, [`queue`] decides whose turn it is, and the [`ledger`] records the
//! result. [`agent`] is what a node does about it.

pub mod agent;
pub mod allocator;
pub mod formats;
pub mod graph;
pub mod job;
pub mod ledger;
pub mod matcher;
pub mod plugin;
pub mod pods;
pub mod policy;
pub mod query;
pub mod queue;
pub mod rack;
pub mod request;
pub mod sim;
#[cfg(test)]
mod testing;
pub mod text;
pub mod time;
pub mod version;
