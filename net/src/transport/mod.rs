//! How calls travel: the codec, QUIC, mutual TLS and certificates.

mod call;
mod cert_identity;
mod certificates;
pub mod codec;
mod endpoint;
mod error;
mod handoff;
mod peer;
mod quic;
mod serving;
mod tls;

pub use self::call::{Call, EncodedReply, Incoming, OnBehalf};
pub(crate) use self::call::{PREFIX, WIRE, encode_call, too_large, wrap_for_user};
pub use self::cert_identity::{CertIdentity, Invitation, Role, Uids};
pub use self::certificates::{Authority, Certificate, Credentials, Key, PublicKey, replace_file};
pub use self::endpoint::Endpoint;
pub use self::error::{RefusalKind, RpcError};
pub(crate) use self::peer::silent;
pub use self::peer::{Dialer, Peer, Transport};
