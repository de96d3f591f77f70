//! The files that berth reads and writes: graphs, jobspecs, job logs and Fluxion's output formats.

pub mod graph;
pub mod jobspec;
pub mod swf;
pub mod write;
