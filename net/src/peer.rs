//! One remote process, whatever carries the calls to it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::call::{WIRE, encode_call};
use crate::{Call, Fault};

/// Carries one encoded call, and brings back its encoded reply.
pub trait Line: Send + Sync {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, Fault>>;
}

/// Reaches servers and agents by their addresses.
pub trait Dialer: Send + Sync {
    fn server(&self, address: &str) -> Peer;

    fn agent(&self, address: &str) -> Peer;

    /// Tells every peer that this end is gone, so that none waits for a timeout.
    fn close(&self) {}
}

#[derive(Clone)]
pub struct Peer {
    address: Arc<str>,
    pub(crate) line: Arc<dyn Line>,
}

impl Peer {
    pub fn new(address: &str, line: impl Line + 'static) -> Self {
        Self { address: address.into(), line: Arc::new(line) }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub async fn call<C: Call>(&self, call: &C, timeout: Duration) -> Result<C::Reply, Fault> {
        let reply = tokio::time::timeout(timeout, self.line.exchange(&encode_call(call)?)).await;
        WIRE.decode(&reply.unwrap_or_else(|_| Err(silent(&self.address)))?)?
    }
}

pub(crate) fn silent(address: &str) -> Fault {
    Fault::Unavailable(format!("{address} does not answer"))
}
