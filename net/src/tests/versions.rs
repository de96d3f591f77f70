//! Tests of calls between different releases, and of the version markers on fields that make them possible.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use berth_sched::job::Uid;
use berth_sched::version::{ShownSince, Since, Version};
use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use crate::transport::codec::CodecError;
use crate::transport::{WIRE, encode_call, wrap_for_user};
use crate::{CertIdentity, Incoming, Peer, Role, RpcError, Transport, call, lock};

const TIMEOUT: Duration = Duration::from_secs(60);

/// A call whose second field was added in version 2. Version 1 can express only its default.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Question(u8, #[serde(with = "Since::<2>")] Option<u8>);

/// A reply whose second field was added in version 2, and is dropped for an older caller.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Answer(u8, #[serde(with = "ShownSince::<2>")] u8);

call!(Question, "question" -> Answer, by _);

/// A mock peer that knows no format version after `newest`.
struct MockPeer {
    newest: Version,
    /// The version of each frame that the peer has received.
    seen: Arc<Mutex<Vec<u8>>>,
    answer: fn() -> Result<Answer, RpcError>,
}

impl Transport for MockPeer {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        lock(&self.seen).push(frame[0]);
        Box::pin(async move {
            if let Err(unknown) = WIRE.at(self.newest).open(frame) {
                return Ok(WIRE.at(self.newest).encode(&Err::<(), _>(RpcError::from(unknown)))?);
            }
            let incoming = Incoming::parse(Role::Admin, frame.into()).unwrap();
            Ok(incoming.answer(async |_: Question| (self.answer)()).await.0)
        })
    }
}

/// Calls a peer whose newest version is `newest`. Returns the reply, and the version of each frame that was
/// sent.
async fn ask(
    newest: u8,
    question: Question,
    answer: fn() -> Result<Answer, RpcError>,
) -> (Result<Answer, RpcError>, Vec<u8>) {
    let seen = Arc::default();
    let peer = Peer::new("peer", MockPeer { newest: Version(newest), seen: Arc::clone(&seen), answer });
    let reply = peer.call(&question, TIMEOUT).await;
    (reply, lock(&seen).clone())
}

#[test]
fn a_new_field_takes_no_bytes_in_an_older_version_and_must_then_have_its_default() {
    let first = WIRE.at(Version::FIRST);
    assert_eq!(first.encode(&Question(7, None)), Ok(vec![1, 7]));
    assert_eq!(first.encode(&Answer(7, 8)), Ok(vec![1, 7]));
    assert_eq!(WIRE.decode(&[1, 7]), Ok(Question(7, None)));
    let too_new = CodecError::NeedsVersion { name: "message", needed: Version(2) };
    assert_eq!(first.encode(&Question(7, Some(8))), Err(too_new));
    assert_eq!(WIRE.encode_lowest(&Question(7, None)), Ok(vec![1, 7]));
    assert_eq!(WIRE.encode_lowest(&Question(7, Some(8))), Ok(vec![2, 7, 1, 8]));
    assert_eq!(serde_json::to_string(&Answer(7, 8)).unwrap(), "[7,8]");
}

#[test]
fn an_unknown_version_is_refused_by_name() {
    let unknown = CodecError::Version { name: "message", found: Version(99), known: Version::NEWEST };
    assert_eq!(WIRE.decode::<u8>(&[99, 0]), Err(unknown));
}

#[tokio::test]
async fn a_call_is_repeated_in_an_older_peers_version_unless_it_needs_a_later_one() {
    let answer = || Ok(Answer(1, 2));
    assert_eq!(ask(2, Question(0, Some(1)), answer).await, (Ok(Answer(1, 2)), vec![2]));
    assert_eq!(ask(1, Question(0, None), answer).await, (Ok(Answer(1, 0)), vec![2, 1]));
    assert_eq!(
        ask(1, Question(0, Some(1)), answer).await,
        (Err(RpcError::NeedsUpgrade(Version(2))), vec![2])
    );
}

#[tokio::test]
async fn a_refusal_is_not_repeated_and_a_removal_keeps_its_type_in_every_version() {
    let refused = || Err(RpcError::Refused("no".into()));
    assert_eq!(ask(2, Question(0, None), refused).await, (refused(), vec![2]));
    assert_eq!(ask(1, Question(0, None), refused).await, (refused(), vec![2, 1]));
    let removed = || Err(RpcError::Removed("a".into()));
    for newest in [1, 2] {
        assert_eq!(ask(newest, Question(0, None), removed).await.0, removed());
    }
    let lookalike = || Err(RpcError::Refused(RpcError::Removed("a".into()).to_string()));
    assert_eq!(ask(2, Question(0, None), lookalike).await.0, lookalike());
}

#[test]
fn the_words_that_the_first_release_acts_on_never_change() {
    let in_first_version = |error: RpcError| error.written_in(Version::FIRST);
    let removed = "a has been removed from the cluster; it can come back only with a new token";
    assert_eq!(in_first_version(RpcError::Removed("a".into())), RpcError::Refused(removed.into()));
    let untrusted = "a; use `credentials` that this cluster issued";
    assert_eq!(in_first_version(RpcError::Untrusted("a".into())), RpcError::Refused(untrusted.into()));
}

#[test]
fn a_relayed_call_keeps_the_users_format_version() {
    let identity = CertIdentity { uids: "7".parse().unwrap(), ..Role::Login("a".into()).into() };
    for version in [Version::FIRST, Version::NEWEST] {
        let frame = wrap_for_user(Uid(7), &encode_call(&Question(0, None), version).unwrap()).unwrap();
        assert_eq!(Incoming::parse(identity.clone(), frame).unwrap().version(), version);
    }
    let refusal = Incoming::parse(identity, wrap_for_user(Uid(7), &[99]).unwrap()).unwrap_err();
    assert_eq!(refusal.0[0], Version::NEWEST.0);
}
