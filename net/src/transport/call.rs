//! A call is one QUIC stream: the method's name and arguments one way, the reply the other.

use berth_sched::job::Uid;
use berth_sched::version::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec::{Format, MAX_FRAME};
use crate::{CertIdentity, RefusalKind, Role, RpcError};

pub(crate) const WIRE: Format = Format::new("message");
/// What a relay reads or adds. It stays in the first version, so that an agent can relay calls of any release.
pub(crate) const PREFIX: Format = WIRE.at(Version::FIRST);

/// Wraps a user's call.
const VOUCH: &str = "for-user";
const ON_BEHALF: &str = "on-behalf";

pub trait Call: Serialize + DeserializeOwned + Send + Sync {
    const METHOD: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;

    /// Whether the holder of a certificate may make this call.
    fn permits(&self, caller: &Role) -> bool;
}

/// Declares a [`Call`]: its method name, its reply, and a pattern for the roles that may make it.
#[macro_export]
macro_rules! call {
    ($call:ty, $method:literal -> $reply:ty, by $role:pat $(if $this:ident => $guard:expr)?) => {
        impl $crate::Call for $call {
            const METHOD: &'static str = $method;
            type Reply = $reply;

            fn permits(&self, caller: &$crate::Role) -> bool {
                $(let $this = self;)?
                matches!(caller, $role $(if $guard)?)
            }
        }
    };
}

/// A call that a server makes for a user, or else for an admin. It has exactly their rights.
#[derive(Serialize, Deserialize)]
pub struct OnBehalf<C>(Option<Uid>, String, C);

impl<C: Call> OnBehalf<C> {
    pub fn of(caller: Option<Uid>, call: C) -> Self {
        Self(caller, C::METHOD.into(), call)
    }
}

impl<C: Call> Call for OnBehalf<C> {
    const METHOD: &'static str = ON_BEHALF;
    type Reply = C::Reply;

    fn permits(&self, caller: &Role) -> bool {
        matches!(caller, Role::Server(_))
    }
}

pub(crate) fn encode_call<C: Call>(call: &C, version: Version) -> Result<Vec<u8>, RpcError> {
    within_limit(WIRE.at(version).encode(&(C::METHOD, call))?)
}

pub(crate) fn wrap_for_user(user: Uid, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
    within_limit([&PREFIX.encode(&(VOUCH, user))?, frame].concat())
}

fn within_limit(frame: Vec<u8>) -> Result<Vec<u8>, RpcError> {
    if frame.len() <= MAX_FRAME { Ok(frame) } else { Err(too_large()) }
}

pub(crate) fn too_large() -> RpcError {
    RpcError::Refused(format!("the message is larger than the limit of {} MiB", MAX_FRAME >> 20))
}

/// A call that has arrived, with its arguments still encoded.
#[derive(Debug)]
pub struct Incoming {
    identity: CertIdentity,
    caller: Role,
    method: String,
    /// Of the call, and so of its reply.
    format: Format,
    arguments: Vec<u8>,
}

/// An encoded reply.
#[derive(Debug)]
pub struct EncodedReply(pub Vec<u8>);

impl EncodedReply {
    /// The reply to a frame that may not be readable. It is in the frame's version, or else in the nearest known one.
    pub fn refusal(frame: &[u8], error: RpcError) -> Self {
        let version = frame.first().copied().map(Version).unwrap_or_default();
        Self::exactly(version.clamp(Version::FIRST, Version::NEWEST), error.without_kind())
    }

    fn exactly(version: Version, error: RpcError) -> Self {
        Self(WIRE.at(version).encode(&Err::<(), _>(error.written_in(version))).unwrap_or_default())
    }
}

impl Incoming {
    /// A call in an unknown version is refused in the newest known one, so that its caller can repeat it in that.
    pub fn parse(identity: impl Into<CertIdentity>, mut frame: Vec<u8>) -> Result<Self, EncodedReply> {
        let mut call = &frame[..];
        let (head, arguments) = match Self::read_head(identity.into(), &mut call) {
            Ok(read) => read,
            Err(error) => return Err(EncodedReply::refusal(call, error)),
        };
        frame.drain(..frame.len() - arguments);
        Ok(Self { arguments: frame, ..head })
    }

    /// Takes any user's prefix off a call. It returns all but the arguments, and how many bytes those have.
    fn read_head(identity: CertIdentity, call: &mut &[u8]) -> Result<(Self, usize), RpcError> {
        let (mut format, mut rest) = WIRE.open(call)?;
        let mut caller = identity.role.clone();
        let mut method: String = format.next(&mut rest)?;
        if method == VOUCH {
            let user: Uid = format.next(&mut rest)?;
            *call = rest;
            if caller.host().is_none() || !identity.uids.contains(user) {
                return Err(RpcError::Refused(format!(
                    "{caller} may not vouch for user {}; an admin chooses whom with `berth cluster token --uids`",
                    user.0
                )));
            }
            (format, rest) = WIRE.open(rest)?;
            caller = Role::User(user);
            method = format.next(&mut rest)?;
        } else if method == ON_BEHALF {
            if !matches!(caller, Role::Server(_)) {
                return Err(RpcError::Refused(format!("{caller} may not call on another's behalf")));
            }
            let user: Option<Uid> = format.next(&mut rest)?;
            caller = user.map_or(Role::Admin, Role::User);
            method = format.next(&mut rest)?;
        }
        Ok((Self { identity, caller, method, format, arguments: Vec::new() }, rest.len()))
    }

    /// The newest format version that both the caller and this process know.
    pub fn version(&self) -> Version {
        self.format.version()
    }

    /// Of the certificate that it came with.
    pub fn identity(&self) -> &CertIdentity {
        &self.identity
    }

    /// The user that it is for. An admin acts for anyone.
    pub fn user(&self) -> Option<Uid> {
        if let Role::User(user) = self.caller { Some(user) } else { None }
    }

    pub fn method(&self) -> &str {
        &self.method
    }

    /// Runs the handler, but only for a caller whose role permits the call.
    pub async fn answer<C: Call, F>(self, handler: impl FnOnce(C) -> F) -> EncodedReply
    where
        F: Future<Output = Result<C::Reply, RpcError>>,
    {
        let reply = async {
            let call: C = self.format.last(&self.arguments)?;
            if !call.permits(&self.caller) {
                let caller = &self.caller;
                let method = C::METHOD;
                let why = match caller {
                    Role::User(_) => {
                        format!("that needs the admin's certificate, which {caller} lacks")
                    }
                    _ => format!("the certificate of {caller} does not permit `{method}`"),
                };
                return Err(RpcError::Declined(RefusalKind::Forbidden, why));
            }
            within_limit(self.format.encode(&Ok::<_, RpcError>(handler(call).await?))?)
        };
        // Otherwise every call would be moved about at the size of the largest handler.
        let reply = Box::pin(reply).await;
        reply.map_or_else(|error| self.refuse(error), EncodedReply)
    }

    pub fn refuse(&self, error: RpcError) -> EncodedReply {
        let is_on_behalf = matches!(self.identity.role, Role::Server(_)) && self.caller != self.identity.role;
        EncodedReply::exactly(self.version(), if is_on_behalf { error } else { error.without_kind() })
    }

    pub fn unknown(self) -> EncodedReply {
        self.refuse(RpcError::Refused(format!(
            "unknown method {:?}; it may need a newer release",
            self.method
        )))
    }
}
