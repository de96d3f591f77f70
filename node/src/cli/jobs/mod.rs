//! The commands that users run for their jobs. This folder imports only `common/`.
//!
//! - Queueing a job: `submit.rs` makes the call from `JobOptions`, with the variables of `environment.rs`.
//! - Batch scripts: `batch.rs` merges the options that `script.rs` finds. `slurm_options/` converts Slurm's
//!   options, and `typed_flags.rs` finds how each flag was spelled, for error messages.
//! - Staying with a job: `attached.rs` is `berth run` and `berth alloc`, and `step/` runs tasks in a job.
//! - Looking at jobs and changing them: `list.rs`, `show.rs`, `logs.rs`, `wait.rs`, `why.rs` and
//!   `control.rs`.
//! - `allocation.rs` takes resources without running anything in them.

pub(crate) mod allocation;
pub(crate) mod attached;
pub(crate) mod batch;
pub(crate) mod control;
pub(crate) mod environment;
pub(crate) mod list;
pub(crate) mod logs;
pub(crate) mod script;
pub(crate) mod show;
pub(crate) mod slurm_options;
pub(crate) mod step;
pub(crate) mod submit;
pub(crate) mod typed_flags;
pub(crate) mod wait;
pub(crate) mod why;
