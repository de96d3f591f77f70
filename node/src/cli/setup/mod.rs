//! The commands that found a cluster, change its members and check its hosts. This folder imports only
//! `common/` and `jobs/`.
//!
//! - `cluster.rs` lists the subcommands of `berth cluster`. They are in `init.rs`, `members.rs`, `admins.rs`
//!   and `servers/`.
//! - `daemon_options.rs` starts a server or an agent, after `joining.rs` has got it into the cluster.
//!   `config_options.rs` and `daemon_files.rs` make its config, for both `init` and a join.
//! - `start.rs`, `doctor/` and `kube.rs` hold the commands of the same names.

pub(crate) mod admins;
pub(crate) mod cluster;
pub(crate) mod config_options;
pub(crate) mod daemon_files;
pub(crate) mod daemon_options;
pub(crate) mod doctor;
pub(crate) mod init;
pub(crate) mod joining;
pub(crate) mod kube;
pub(crate) mod members;
pub(crate) mod servers;
pub(crate) mod start;
