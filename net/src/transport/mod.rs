//! How calls travel between processes. Nothing here knows any particular call, or imports `api/`, `client/`
//! or `config/`.
//!
//! | File | Holds |
//! | --- | --- |
//! | `call` | the [`Call`] trait, the `call!` macro, and the layout of a call's frame |
//! | `codec` | bincode with a leading format version, for messages and stored data alike |
//! | `error` | [`RpcError`], and which errors are worth a retry |
//! | `peer` | [`Peer`], on which calls are made, and the traits by which a simulation replaces QUIC |
//! | `endpoint` | the QUIC socket |
//! | `quic` | the calling side of a connection |
//! | `serving`, `handoff` | the answering side of a connection, and its move to other threads |
//! | `tls`, `ack_delay` | the settings of QUIC and mutual TLS |
//! | `certificates`, `pem_file` | keys, certificates and the cluster's authority, and their files |
//! | `cert_identity` | the role and identity that a certificate states |

mod ack_delay;
mod call;
mod cert_identity;
mod certificates;
pub mod codec;
mod endpoint;
mod error;
mod handoff;
mod peer;
mod pem_file;
mod quic;
mod serving;
mod tls;

pub use self::call::{Call, EncodedReply, Incoming, OnBehalf};
pub(crate) use self::call::{RELAY_HEADER, WIRE, encode_call, too_large, wrap_for_user};
pub use self::cert_identity::{CertIdentity, Invitation, Role, Uids};
pub use self::certificates::{Authority, Certificate, Credentials, Key, PublicKey};
pub use self::endpoint::Endpoint;
pub use self::error::{RefusalKind, RpcError};
pub(crate) use self::peer::no_answer;
pub use self::peer::{Dialer, Peer, Transport};
