//! Every call that clients and agents make, with one file for each subject. A call is a struct of arguments
//! and a `call!` line that gives its method name, its reply type and the roles that may make it. The crates
//! `berth-raft` and `berth-actors` declare the calls between servers themselves.
//!
//! | Module | Subject |
//! | --- | --- |
//! | [`jobs`] | submitting and listing jobs, and asking why one waits |
//! | [`accounting`] | accounts, QOS, past use, the log of admins' actions, and mail |
//! | [`control`] | changing jobs, nodes, queues and reservations |
//! | [`allocations`] | allocations without processes, for outside orchestrators |
//! | [`steps`] | calls to an agent: output, job steps and MPI barriers |
//! | [`queues`], [`resources`] | listings of queues, usage, reservations, resources and nodes |
//! | [`overview`], [`events`] | the summary that the dashboard draws, and recent events |
//! | [`agents`] | orders, reports, heartbeats and leases |
//! | [`bridge`] | the Kubernetes bridge's one call |
//! | [`servers`], [`measurements`] | asking one server about itself, and the audit |
//! | [`cluster`] | leadership transfer, upgrades and backups |
//! | [`joining`] | join tokens, certificates, and adding or removing members |
//! | [`tokens`] | API tokens for HTTP |
//!
//! Four modules declare no call. [`view`] has the types that replies show to users, `job_options` has the
//! options with which a job is submitted, [`permissions`] has the checks that handlers share, and
//! [`time_spec`] parses times.
//!
//! # Adding a call
//!
//! 1. Write its struct and its `call!` line in the file of its subject. A method name never changes once it
//!    is released. Mark one field with `NewIn`, so that the call is never sent in an older format version.
//! 2. Write its handler in `node/server/src/handlers`, and add a match arm for it in `routes.rs` there. A
//!    call to an agent is routed in `node/agent/src/daemon` instead.
//! 3. Make the call safe to repeat, because [`Client::call`](crate::Client::call) retries it. A write usually
//!    carries a request id for this, by which the ledger recognizes a retry.
//! 4. List the call in `net/src/tests/formats.rs`, which checks that its encoding never changes.
//!
//! `docs/contributing.md` has the rules for changing a call that has been released.

pub mod accounting;
pub mod agents;
pub mod allocations;
pub mod bridge;
pub mod cluster;
pub mod control;
pub mod events;
pub mod job_options;
pub mod jobs;
pub mod joining;
pub mod measurements;
pub mod overview;
pub mod permissions;
pub mod queues;
pub mod resources;
pub mod servers;
pub mod steps;
pub mod time_spec;
pub mod tokens;
pub mod view;
