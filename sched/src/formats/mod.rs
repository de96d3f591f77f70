//! The files that berth reads and writes.
//!
//! [`graph`] reads descriptions of a cluster's hardware. [`jobspec`] reads Flux jobspecs and one-line shapes.
//! [`swf`] reads and writes job logs in the Standard Workload Format. [`mod@write`] prints allocations in
//! Fluxion's output formats, and draws a whole graph.

pub mod graph;
pub mod jobspec;
pub mod swf;
pub mod write;
