//! What a call is, and how it is encoded, parsed and answered.
//!
//! A call's frame is a format version, the method's name and the arguments. The reply is a format version and
//! a `Result`. Over QUIC, each call takes one stream.

use berth_sched::job::Uid;
use berth_sched::version::Version;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::codec::{Format, MAX_FRAME};
use super::{CertIdentity, RefusalKind, Role, RpcError};

/// The format of calls and replies.
pub(crate) const WIRE: Format = Format::new("message");
/// The format of what an agent reads from or adds to a user's call as it relays it. This stays in the first
/// version, so that an agent can relay the calls of any release.
pub(crate) const RELAY_HEADER: Format = WIRE.at(Version::FIRST);

/// The method name that marks a call as relayed by an agent. The user's uid and the user's own frame follow.
const FOR_USER: &str = "for-user";
/// The method name of [`OnBehalf`].
const ON_BEHALF: &str = "on-behalf";

/// The arguments of a remote call. The `call!` macro implements this trait.
pub trait Call: Serialize + DeserializeOwned + Send + Sync {
    /// The name that identifies the call on the wire. It never changes once it is released.
    const METHOD: &'static str;
    type Reply: Serialize + DeserializeOwned + Send;

    /// Whether a caller with this role may make this call.
    fn permits(&self, caller: &Role) -> bool;
}

/// Implements [`Call`] for a type, given its method name, its reply type, and a pattern for the roles that
/// may make it, as in `call!(Why, "why" -> Forecast, by Admin | User(_))`.
///
/// A guard can compare the role with the call's arguments: `by Agent(node) if call => *node == call.node`.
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

/// A call that a server makes for a user or an admin, as it does for an HTTP request. The call is checked
/// against the rights of that user or admin, not those of the server.
///
/// The fields are the user (`None` for an admin), the inner call's method name, and the inner call.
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

/// Encodes a call as a frame in the given format version.
pub(crate) fn encode_call<C: Call>(call: &C, version: Version) -> Result<Vec<u8>, RpcError> {
    within_limit(WIRE.at(version).encode(&(C::METHOD, call))?)
}

/// Prefixes a user's frame with the uid that the relaying agent has read from its socket.
pub(crate) fn wrap_for_user(user: Uid, frame: &[u8]) -> Result<Vec<u8>, RpcError> {
    within_limit([&RELAY_HEADER.encode(&(FOR_USER, user))?, frame].concat())
}

fn within_limit(frame: Vec<u8>) -> Result<Vec<u8>, RpcError> {
    if frame.len() <= MAX_FRAME { Ok(frame) } else { Err(too_large()) }
}

/// The refusal of a frame that is larger than [`MAX_FRAME`].
pub(crate) fn too_large() -> RpcError {
    RpcError::Refused(format!("the message is larger than the limit of {} MiB", MAX_FRAME >> 20))
}

/// A call that has arrived, with its arguments still encoded.
#[derive(Debug)]
pub struct Incoming {
    /// The identity in the certificate of the connection that the call came on.
    identity: CertIdentity,
    /// The role whose rights the call has. It differs from the certificate's role if the call is relayed for
    /// a user, or made [`OnBehalf`] of someone.
    caller: Role,
    method: String,
    /// The format version of the call, which is also the version of its reply.
    format: Format,
    arguments: Vec<u8>,
}

/// The frame that answers a call, with either a result or an error.
#[derive(Debug)]
pub struct EncodedReply(pub Vec<u8>);

impl EncodedReply {
    /// An error reply to a frame that may not be readable. The reply is in the frame's format version, or
    /// else in the nearest version that this release knows.
    pub fn refusal(frame: &[u8], error: RpcError) -> Self {
        let version = frame.first().copied().map(Version).unwrap_or_default();
        Self::error_in(version.clamp(Version::FIRST, Version::NEWEST), error.without_kind())
    }

    fn error_in(version: Version, error: RpcError) -> Self {
        let reply = Err::<(), _>(error.written_in(version));
        Self(WIRE.at(version).encode(&reply).unwrap_or_default())
    }
}

impl Incoming {
    /// Parses a frame up to its arguments. The error is the reply to send. A call in an unknown format
    /// version is refused in the newest known one, so that its caller can repeat it in that version.
    pub fn parse(identity: impl Into<CertIdentity>, mut frame: Vec<u8>) -> Result<Self, EncodedReply> {
        let mut call = &frame[..];
        let (head, argument_bytes) = match Self::read_head(identity.into(), &mut call) {
            Ok(read) => read,
            Err(error) => return Err(EncodedReply::refusal(call, error)),
        };
        frame.drain(..frame.len() - argument_bytes);
        Ok(Self { arguments: frame, ..head })
    }

    /// Reads who the caller is and which method is called. Returns the call without its arguments, and the
    /// length of the arguments in bytes. If the call was relayed, `call` is advanced to the user's own frame,
    /// so that a refusal can be written in that frame's version.
    fn read_head(identity: CertIdentity, call: &mut &[u8]) -> Result<(Self, usize), RpcError> {
        let (mut format, mut rest) = WIRE.open(call)?;
        let mut caller = identity.role.clone();
        let mut method: String = format.next(&mut rest)?;
        if method == FOR_USER {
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

    /// The identity in the certificate of the connection that the call came on.
    pub fn identity(&self) -> &CertIdentity {
        &self.identity
    }

    /// The user whose rights the call has. `None` for any other caller, such as an admin, who may act for
    /// anyone.
    pub fn user(&self) -> Option<Uid> {
        if let Role::User(user) = self.caller { Some(user) } else { None }
    }

    pub fn method(&self) -> &str {
        &self.method
    }

    /// Decodes the arguments, checks that the caller's role permits the call, runs the handler, and encodes
    /// its result.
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
            let result = handler(call).await?;
            within_limit(self.format.encode(&Ok::<_, RpcError>(result))?)
        };
        // Boxing keeps this future small. Otherwise every call would be moved about at the size of the
        // largest handler's future.
        let reply = Box::pin(reply).await;
        reply.map_or_else(|error| self.refuse(error), EncodedReply)
    }

    /// Answers with an error. Only a server that calls [`OnBehalf`] of someone is told the [`RefusalKind`].
    pub fn refuse(&self, error: RpcError) -> EncodedReply {
        let is_on_behalf = matches!(self.identity.role, Role::Server(_)) && self.caller != self.identity.role;
        let error = if is_on_behalf { error } else { error.without_kind() };
        EncodedReply::error_in(self.version(), error)
    }

    /// Refuses a call whose method this process does not serve.
    pub fn unknown(self) -> EncodedReply {
        self.refuse(RpcError::Refused(format!(
            "unknown method {:?}; it may need a newer release",
            self.method
        )))
    }
}
