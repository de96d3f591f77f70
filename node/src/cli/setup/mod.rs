//! The commands that found a cluster, change its members and check its hosts.

pub(crate) mod admins;
pub(crate) mod daemon_files;
pub(crate) mod doctor;
pub(crate) mod joining;
pub(crate) mod kube;
pub(crate) mod members;
pub(crate) mod servers;
pub(crate) mod start;
