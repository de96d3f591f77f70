//! A server: one replica of the ledger, its actors, the calls that it answers, and the HTTP API.

pub mod graph_file;
mod handlers;
pub mod http;
mod start;

pub use self::handlers::ShowCheckpoint;
pub use self::start::{Runtimes, serve};
