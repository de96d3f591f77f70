//! A call is one QUIC stream: the method's name and arguments one way, the reply the other.

use berth_sched::job::Uid;
use berth_sched::ledger::Refusal;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::{CodecError, Format, MAX_FRAME};
use crate::{Badge, Role};

pub(crate) const WIRE: Format = Format { name: "message", version: 1 };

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
    pub fn of(asker: Option<Uid>, call: C) -> Self {
        Self(asker, C::METHOD.into(), call)
    }
}

impl<C: Call> Call for OnBehalf<C> {
    const METHOD: &'static str = ON_BEHALF;
    type Reply = C::Reply;

    fn permits(&self, caller: &Role) -> bool {
        matches!(caller, Role::Server(_))
    }
}

/// Why a call has no result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    /// Final: asking again gets the same answer.
    #[error("{0}")]
    Refused(String),
    #[error("this server is not the leader")]
    NotLeader,
    /// Worth a retry. A write may or may not have happened.
    #[error("{0}")]
    Unavailable(String),
    /// Nothing has happened. Worth a retry at the same server, after a pause.
    #[error("{0}; slow down")]
    Busy(String),
    /// Final too. Only a call [`OnBehalf`] of another is told the ground; any other gets `Refused`.
    #[error("{1}")]
    Declined(Ground, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ground {
    Forbidden,
    Unknown,
    Conflict,
    Full,
    Forgotten,
}

impl Fault {
    pub fn unavailable(why: impl ToString) -> Self {
        Self::Unavailable(why.to_string())
    }

    fn without_ground(self) -> Self {
        if let Self::Declined(_, why) = self { Self::Refused(why) } else { self }
    }

    /// Whether whoever is at that address belongs to another cluster.
    pub fn is_from_stranger(&self) -> bool {
        matches!(self, Self::Refused(why) if why.ends_with(crate::quic::DISTRUST))
    }
}

impl From<Refusal> for Fault {
    fn from(refusal: Refusal) -> Self {
        let why = refusal.to_string();
        match refusal {
            // A new cluster's first leader installs it within moments.
            Refusal::NoInventory => Self::Unavailable(why),
            Refusal::UnknownJob(_) | Refusal::UnknownElement(..) | Refusal::UnknownNode(_) => {
                Self::Declined(Ground::Unknown, why)
            }
            Refusal::RequestReused(_) => Self::Declined(Ground::Conflict, why),
            Refusal::QueueFull(_) => Self::Declined(Ground::Full, why),
            _ => Self::Refused(why),
        }
    }
}

impl From<CodecError> for Fault {
    fn from(error: CodecError) -> Self {
        Self::Refused(error.to_string())
    }
}

pub(crate) fn encode_call<C: Call>(call: &C) -> Result<Vec<u8>, Fault> {
    within_limit(WIRE.encode(&(C::METHOD, call))?)
}

pub(crate) fn vouch(user: Uid, frame: &[u8]) -> Result<Vec<u8>, Fault> {
    within_limit([&WIRE.encode(&(VOUCH, user))?, frame].concat())
}

fn within_limit(frame: Vec<u8>) -> Result<Vec<u8>, Fault> {
    if frame.len() <= MAX_FRAME { Ok(frame) } else { Err(too_large()) }
}

pub(crate) fn too_large() -> Fault {
    Fault::Refused(format!("the message is larger than the limit of {} MiB", MAX_FRAME >> 20))
}

/// A call that has arrived, with its arguments still encoded.
#[derive(Debug)]
pub struct Incoming {
    badge: Badge,
    caller: Role,
    method: String,
    arguments: Vec<u8>,
}

/// An encoded reply.
#[derive(Debug)]
pub struct Responded(pub Vec<u8>);

impl From<Fault> for Responded {
    fn from(fault: Fault) -> Self {
        Self::exactly(fault.without_ground())
    }
}

impl Responded {
    fn exactly(fault: Fault) -> Self {
        Self(WIRE.encode(&Err::<(), _>(fault)).unwrap_or_default())
    }
}

impl Incoming {
    pub fn parse(badge: impl Into<Badge>, mut frame: Vec<u8>) -> Result<Self, Fault> {
        let (badge, mut rest) = (badge.into(), WIRE.open(&frame)?);
        let (mut caller, mut method) = (badge.role.clone(), WIRE.next::<String>(&mut rest)?);
        if method == VOUCH {
            let user: Uid = WIRE.next(&mut rest)?;
            if caller.host().is_none() || !badge.uids.contains(user) {
                return Err(Fault::Refused(format!(
                    "{caller} may not vouch for user {}; an admin chooses whom with `berth cluster token --uids`",
                    user.0
                )));
            }
            rest = WIRE.open(rest)?;
            (caller, method) = (Role::User(user), WIRE.next(&mut rest)?);
        } else if method == ON_BEHALF {
            if !matches!(caller, Role::Server(_)) {
                return Err(Fault::Refused(format!("{caller} may not call on another's behalf")));
            }
            let asker: Option<Uid> = WIRE.next(&mut rest)?;
            (caller, method) = (asker.map_or(Role::Admin, Role::User), WIRE.next(&mut rest)?);
        }
        frame.drain(..frame.len() - rest.len());
        Ok(Self { badge, caller, method, arguments: frame })
    }

    /// Of the certificate that it came with.
    pub fn badge(&self) -> &Badge {
        &self.badge
    }

    /// The user that it is for. An admin acts for anyone.
    pub fn user(&self) -> Option<Uid> {
        if let Role::User(user) = self.caller { Some(user) } else { None }
    }

    pub fn method(&self) -> &str {
        &self.method
    }

    /// Runs the handler, but only for a caller whose role permits the call.
    pub async fn answer<C: Call, F>(self, handler: impl FnOnce(C) -> F) -> Responded
    where
        F: Future<Output = Result<C::Reply, Fault>>,
    {
        let is_on_behalf = matches!(self.badge.role, Role::Server(_)) && self.caller != self.badge.role;
        let reply = async {
            let call: C = WIRE.last(&self.arguments)?;
            if !call.permits(&self.caller) {
                let (caller, method) = (&self.caller, C::METHOD);
                let why = match caller {
                    Role::User(_) => {
                        format!("`{method}` needs the admin's certificate, which {caller} lacks")
                    }
                    _ => format!("the certificate of {caller} does not permit `{method}`"),
                };
                return Err(Fault::Declined(Ground::Forbidden, why));
            }
            within_limit(WIRE.encode(&Ok::<_, Fault>(handler(call).await?))?)
        };
        // Otherwise every call would be moved about at the size of the largest handler.
        Box::pin(reply)
            .await
            .map_or_else(if is_on_behalf { Responded::exactly } else { Responded::from }, Responded)
    }

    pub fn unknown(self) -> Responded {
        Fault::Refused(format!("unknown method {:?}; run the same release everywhere", self.method)).into()
    }
}
