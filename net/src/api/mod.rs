//! The calls that clients and agents make. Raft and the actors declare their own.

pub mod agents;
pub mod allocations;
pub mod bridge;
pub mod cluster;
pub mod control;
pub mod events;
pub mod jobs;
pub mod joining;
pub mod overview;
pub mod permissions;
pub mod queues;
pub mod resources;
pub mod servers;
pub mod steps;
pub mod time_spec;
pub mod tokens;
pub mod view;
