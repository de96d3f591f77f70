//! End-to-end tests of the `berth` binary, with real processes on loopback.

mod allocations;
mod bad_input;
mod bench;
mod drills;
mod failover;
mod harness;
mod hooks;
mod http;
mod jobs;
mod kube;
mod manual;
mod members;
mod mpi;
mod nodes;
mod query;
mod queue;
mod recovery;
mod resources;
mod site;
mod slurm;
mod start;
mod steps;
mod supervision;
mod upgrade;
mod users;
mod watching;
