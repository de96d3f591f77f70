//! What every actor needs: messages, the ractor wrapper, supervision and waiting for changes.

pub(crate) mod envelope;
mod message;
mod runner;
pub(crate) mod supervisor;
mod waiters;

pub(crate) use self::message::{ActorKind, Message};
pub(crate) use self::runner::Worker;
pub(crate) use self::waiters::{Topic, Waiters};
