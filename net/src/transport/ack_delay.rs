//! Tells a peer to wait longer than quinn's 25 ms for an acknowledgement before it sends its packets again.
//!
//! When thousands of agents get orders at once, a server takes longer than that to answer them all. Each agent
//! would then send two probes, and two more after twice the time, which multiplies the load that delayed the
//! answers. QUIC's transport parameter `max_ack_delay` says how long to wait, but quinn has no setting for it, so
//! it is added here, on the parameters' way to TLS.

use std::sync::Arc;
use std::time::Duration;

use quinn::crypto::{ClientConfig, Keys, ServerConfig, Session, UnsupportedVersion};
use quinn::{AckFrequencyConfig, ConnectError, ConnectionId, Side};
use quinn_proto::transport_parameters::TransportParameters;

/// The parameter as RFC 9000 encodes it: its id, its length, and 200 ms as a two-byte integer. That is less than an
/// agent waits for a late reply, so one lost packet does not make it move to another server.
const MAX_ACK_DELAY: [u8; 4] = [0x0b, 2, 0x40, 200];
/// QUIC's default.
const SHORT_ACK_DELAY: Duration = Duration::from_millis(25);

/// TLS settings whose connections announce the long delay.
pub(super) struct LongAckDelay<T>(pub(super) Arc<T>);

/// The setting by which a caller asks a server for the short delay again, so that its lost packets are soon noticed.
pub(super) fn ask_for_short_delay() -> AckFrequencyConfig {
    let mut config = AckFrequencyConfig::default();
    config.max_ack_delay(Some(SHORT_ACK_DELAY));
    config
}

fn with_long_delay(parameters: &TransportParameters) -> TransportParameters {
    let mut bytes = Vec::new();
    parameters.write(&mut bytes);
    bytes.extend(MAX_ACK_DELAY);
    // A client accepts the parameters of either side.
    TransportParameters::read(Side::Client, &mut &bytes[..]).unwrap_or(*parameters)
}

impl<T: ClientConfig> ClientConfig for LongAckDelay<T> {
    fn start_session(
        self: Arc<Self>,
        version: u32,
        server_name: &str,
        parameters: &TransportParameters,
    ) -> Result<Box<dyn Session>, ConnectError> {
        self.0.clone().start_session(version, server_name, &with_long_delay(parameters))
    }
}

impl<T: ServerConfig> ServerConfig for LongAckDelay<T> {
    fn initial_keys(&self, version: u32, id: &ConnectionId) -> Result<Keys, UnsupportedVersion> {
        self.0.initial_keys(version, id)
    }

    fn retry_tag(&self, version: u32, id: &ConnectionId, packet: &[u8]) -> [u8; 16] {
        self.0.retry_tag(version, id, packet)
    }

    fn start_session(self: Arc<Self>, version: u32, parameters: &TransportParameters) -> Box<dyn Session> {
        self.0.clone().start_session(version, &with_long_delay(parameters))
    }
}

#[test]
fn quinn_reads_the_added_parameter() {
    let defaults = TransportParameters::read(Side::Client, &mut &[][..]).unwrap();
    assert!(format!("{defaults:?}").contains("max_ack_delay: 25,"));
    assert!(format!("{:?}", with_long_delay(&defaults)).contains("max_ack_delay: 200,"));
}
