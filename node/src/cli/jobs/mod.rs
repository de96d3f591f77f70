//! The commands that users run for their jobs.

pub(crate) mod allocation;
pub(crate) mod attached;
pub(crate) mod batch;
pub(crate) mod control;
pub(crate) mod job_call;
pub(crate) mod list;
pub(crate) mod logs;
pub(crate) mod slurm_options;
pub(crate) mod step;
pub(crate) mod submit;
pub(crate) mod why;
