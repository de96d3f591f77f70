//! berth's decisions, as plain functions of their inputs. This crate has no runtime, clock, socket or disk.
//!
//! A [`graph::Graph`] describes the cluster's hardware, and a [`request::Request`] what a job wants of it.
//! Once the [`ledger`] has a job, the [`queue`] manager orders it. The [`allocator`] then asks the [`rack`]
//! shards where it fits, and they run the [`matcher`]. The ledger books the resulting grant, and each node's
//! [`agent`] decides how to run it.
//!
//! | Module | Contents |
//! | --- | --- |
//! | [`text`], [`time`], [`version`] | hostlists, units and parse errors; timestamps; format versions |
//! | [`graph`] | the immutable resource graph, and amounts of resources |
//! | [`pods`] | Kubernetes nodes and pods, as data |
//! | [`request`] | what a job asks for: resources, constraints and tasks |
//! | [`job`] | job ids, specs, states, arrays and dependencies |
//! | [`matcher`] | what is booked when, and the search for free resources |
//! | [`formats`] | file formats: graphs, jobspecs and traces |
//! | [`policy`] | named queues, their limits, and the scheduling settings |
//! | [`plugin`] | filters and scores for nodes |
//! | [`agent`] | the state machine of a node's agent |
//! | [`rack`] | a rack shard, which answers placement queries for one rack |
//! | [`ledger`] | the replicated state, its commands and its snapshots |
//! | [`queue`] | the order of pending jobs, fair share, and why a job waits |
//! | [`allocator`] | a scheduling pass, with admission, backfill, preemption and forecasts |
//! | [`query`] | the offline matcher behind `berth query` |
//! | [`sim`] | trace replay, and the whole scheduler joined by plain calls |
//!
//! Outside its tests, a module never imports a module from a later row.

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
