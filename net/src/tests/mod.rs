//! Tests of the transport, with real QUIC endpoints on loopback. `versions` tests calls between releases,
//! `formats` checks that encodings never change, and `config` tests the config file.

mod config;
mod formats;
mod versions;

use std::time::Duration;

use berth_sched::agent::Report;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use super::*;
use crate::api::agents::SendReport;
use crate::api::resources::ListResources;
use crate::transport::WIRE;
use crate::transport::codec::MAX_FRAME;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A call that only servers may make, whose reply is its own text.
#[derive(Serialize, Deserialize)]
struct Echo(String);

call!(Echo, "echo" -> String, by Role::Server(_));

/// A cluster's certificate authority, from which tests make servers and callers.
struct Site {
    authority: Authority,
    dir: TempDir,
}

impl Site {
    fn new() -> Self {
        Self { authority: Authority::generate().unwrap(), dir: TempDir::new().unwrap() }
    }

    fn credentials(&self, role: Role) -> Credentials {
        let path = self.dir.path().join("issued.pem");
        self.authority.issue(&role, &path).unwrap();
        Credentials::load(&path).unwrap()
    }

    /// Starts a listener with this role's certificate on a free port, and returns its address.
    fn serve(&self, role: Role) -> String {
        serve_at(&self.credentials(role), "127.0.0.1:0")
    }

    /// A peer that calls the server at `address` with this role's certificate.
    fn caller(&self, role: Role, address: &str) -> Peer {
        Endpoint::outgoing(&self.credentials(role)).unwrap().server(address)
    }
}

/// Starts a listener that answers `Echo` and `SendReport`, and returns its address.
fn serve_at(credentials: &Credentials, address: &str) -> String {
    let endpoint = Endpoint::listen(credentials, address.parse().unwrap()).unwrap();
    let address = endpoint.address().unwrap().to_string();
    tokio::spawn(endpoint.serve(|incoming: Incoming| async move {
        match incoming.method() {
            Echo::METHOD => incoming.answer(async |Echo(text)| Ok(text)).await,
            SendReport::METHOD => incoming.answer(async |_: SendReport| Ok(())).await,
            _ => incoming.unknown(),
        }
    }));
    address
}

/// Makes a call that must fail with a final error, and returns the error's text.
async fn refusal<C: Call>(peer: &Peer, call: C) -> String {
    match peer.call(&call, TIMEOUT).await.err() {
        Some(error) if error.is_final() => error.to_string(),
        other => panic!("expected a refusal, got {other:?}"),
    }
}

#[test]
fn a_restarted_server_resets_each_of_its_many_old_connections() {
    let site = Site::new();
    let credentials = site.credentials(Role::Server(1));
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let old = runtime();
    let callers = runtime();
    let address = old.block_on(async { serve_at(&credentials, "127.0.0.1:0") });
    let endpoint =
        callers.block_on(async { Endpoint::outgoing(&site.credentials(Role::Server(2))).unwrap() });
    let peers = Vec::from_iter((0..200).map(|_| endpoint.server(&address)));
    let echo = Echo("hi".into());
    for peer in &peers {
        callers.block_on(peer.call(&echo, TIMEOUT)).unwrap();
    }
    drop(old);
    let replies = callers.block_on(async {
        serve_at(&credentials, &address);
        futures_util::future::join_all(peers.iter().map(|peer| peer.call(&echo, TIMEOUT))).await
    });
    let errors = replies.into_iter().filter_map(Result::err).map(|error| error.to_string());
    assert_eq!(errors.filter(|error| error.ends_with("timed out")).count(), 0);
}

#[tokio::test]
async fn a_crowd_of_callers_that_have_gone_is_not_all_answered_and_keeps_no_other_out() {
    const CROWD: usize = 1500;
    let site = Site::new();
    let address = site.serve(Role::Server(1));
    let endpoint = Endpoint::outgoing(&site.credentials(Role::Server(2))).unwrap();
    let echo = Echo("hi".into());
    // This socket passes each caller's first packet on to the server, and no reply back.
    let middle = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut packet = [0; 2048];
    // In a handshake's packets, the id of the connection has its length in the sixth byte, and follows that.
    let connection_id = |packet: &[u8]| packet[6..][..packet[5].into()].to_vec();
    let mut first_packets = std::collections::BTreeMap::new();
    while first_packets.len() < CROWD {
        let peer = endpoint.polled_server(&middle.local_addr().unwrap().to_string());
        peer.call(&echo, Duration::ZERO).await.unwrap_err();
        let known = first_packets.len();
        while first_packets.len() == known {
            let length = middle.recv(&mut packet).await.unwrap();
            first_packets.entry(connection_id(&packet)).or_insert_with(|| packet[..length].to_vec());
        }
    }
    let sender = tokio::net::UdpSocket::bind("127.0.0.1:0").await.unwrap();
    let mut answered = std::collections::BTreeSet::new();
    let count_answers = async {
        while sender.recv(&mut packet).await.is_ok() {
            let is_of_handshake = packet[0] & 0x80 != 0;
            if is_of_handshake {
                answered.insert(connection_id(&packet));
            }
        }
    };
    let call_after_the_crowd = async {
        for packet in first_packets.values() {
            sender.send_to(packet, &address).await.unwrap();
            tokio::task::yield_now().await;
        }
        let peer = endpoint.server(&address);
        while peer.call(&echo, TIMEOUT).await.is_err() {}
    };
    tokio::select! {
        () = count_answers => panic!("the socket has failed"),
        called = tokio::time::timeout(10 * TIMEOUT, call_after_the_crowd) => called.unwrap(),
    }
    assert!((1..CROWD).contains(&answered.len()), "{} were answered", answered.len());
}

#[test]
fn a_patient_caller_keeps_a_silent_connection_that_another_replaces() {
    let site = Site::new();
    let runtime = || tokio::runtime::Runtime::new().unwrap();
    let old = runtime();
    let callers = runtime();
    let address = old.block_on(async { site.serve(Role::Server(1)) });
    let outgoing =
        || callers.block_on(async { Endpoint::outgoing(&site.credentials(Role::Server(2))).unwrap() });
    let endpoints = [outgoing(), outgoing()];
    let [patient, usual] = endpoints.each_ref().map(|endpoint| endpoint.polled_server(&address));
    patient.transport.set_silence_timeout(10 * TIMEOUT);
    let echo = Echo("hi".into());
    for peer in [&patient, &usual] {
        callers.block_on(peer.call(&echo, TIMEOUT)).unwrap();
    }
    drop(old);
    let silent = std::net::UdpSocket::bind(&address).unwrap();
    silent.set_nonblocking(true).unwrap();
    let mut packet = [0; 2048];
    let first_to_connect = loop {
        match silent.recv_from(&mut packet) {
            // These bits mark QUIC's Initial packet, which begins a handshake.
            Ok((_, from)) if packet[0] & 0xb0 == 0x80 => break from,
            Ok(_) => {}
            Err(_) => {
                for peer in [&patient, &usual] {
                    callers.block_on(peer.call(&echo, Duration::from_millis(100))).unwrap_err();
                }
            }
        }
    };
    assert_eq!(first_to_connect.port(), endpoints[1].address().unwrap().port());
}

#[tokio::test]
async fn a_role_may_make_only_its_own_calls() {
    let site = Site::new();
    let address = site.serve(Role::Server(1));
    assert_eq!(
        site.caller(Role::Server(2), &address).call(&Echo("hi".into()), TIMEOUT).await,
        Ok("hi".into())
    );
    let admin = site.caller(Role::Admin, &address);
    assert_eq!(
        refusal(&admin, Echo(String::new())).await,
        "the certificate of an admin does not permit `echo`"
    );

    let agent = site.caller(Role::Agent("node0".into()), &address);
    let report_for = |node: &str| SendReport { node: node.into(), report: Report::default() };
    assert_eq!(agent.call(&report_for("node0"), TIMEOUT).await, Ok(()));
    assert_eq!(
        refusal(&agent, report_for("node1")).await,
        "the certificate of agent node0 does not permit `tell`"
    );
}

#[tokio::test]
async fn only_a_server_calls_on_anothers_behalf_and_then_has_only_their_rights() {
    let site = Site::new();
    let address = site.serve(Role::Server(1));
    let echo = |caller| OnBehalf::of(caller, Echo(String::new()));
    for role in [Role::Admin, Role::Agent("node0".into()), Role::Simulator] {
        let why = refusal(&site.caller(role, &address), echo(None)).await;
        assert!(why.ends_with("may not call on another's behalf"), "{why}");
    }
    for caller in [None, Some(berth_sched::job::Uid(1))] {
        let reply = site.caller(Role::Server(2), &address).call(&echo(caller), TIMEOUT).await;
        assert!(matches!(reply, Err(RpcError::Declined(RefusalKind::Forbidden, _))), "{reply:?}");
    }
}

#[tokio::test]
async fn a_peer_without_this_clusters_certificate_is_refused() {
    let site = Site::new();
    let address = site.serve(Role::Server(1));
    let anonymous = Endpoint::anonymous(&site.credentials(Role::Admin)).server(&address);
    let from_another_cluster = Site::new().caller(Role::Server(1), &address);
    let to_an_agent_posing_as_a_server =
        site.caller(Role::Server(1), &site.serve(Role::Agent("node0".into())));
    for peer in [anonymous, from_another_cluster, to_an_agent_posing_as_a_server] {
        let why = refusal(&peer, Echo(String::new())).await;
        assert!(why.contains("use `credentials` that this cluster issued"), "{why}");
    }
}

#[tokio::test]
async fn bad_frames_are_refused_and_the_server_carries_on() {
    let site = Site::new();
    let peer = site.caller(Role::Server(2), &site.serve(Role::Server(1)));
    let good = WIRE.encode(&("echo", "hi")).unwrap();
    let frames = [
        (vec![], "it is empty"),
        (vec![9, 0], "format version 9"),
        ([&good[..], &[0]].concat(), "trailing bytes"),
        (vec![1, 253, 255, 255, 255, 255, 255, 255, 255, 127], "malformed"),
        (vec![1; MAX_FRAME + 1], "larger than the limit"),
    ];
    for (frame, expected) in frames {
        let reply: Result<String, RpcError> =
            WIRE.decode(&peer.transport.exchange(&frame).await.unwrap()).unwrap();
        assert!(matches!(&reply, Err(RpcError::Refused(why)) if why.contains(expected)), "{reply:?}");
    }
    assert!(refusal(&peer, ListResources).await.contains("unknown method"));
    assert!(refusal(&peer, Echo("x".repeat(MAX_FRAME))).await.contains("larger than the limit"));
    assert_eq!(peer.call(&Echo("hi".into()), TIMEOUT).await, Ok("hi".into()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_flood_of_large_calls_is_told_to_slow_down_and_small_ones_get_through() {
    /// A call that the server leaves unanswered until the test drops the sender that it is given.
    #[derive(Serialize, Deserialize)]
    struct Stall(serde_bytes::ByteBuf);
    call!(Stall, "hold" -> (), by _);

    let site = Site::new();
    let (arrived, mut arrivals) = tokio::sync::mpsc::unbounded_channel();
    let endpoint =
        Endpoint::listen(&site.credentials(Role::Server(1)), "127.0.0.1:0".parse().unwrap()).unwrap();
    let peer = site.caller(Role::Admin, &endpoint.address().unwrap().to_string());
    tokio::spawn(endpoint.serve(move |incoming: Incoming| {
        let arrived = arrived.clone();
        let (release, released) = tokio::sync::oneshot::channel::<()>();
        incoming.answer(async move |Stall(_)| {
            arrived.send(release).unwrap();
            released.await.or(Ok(()))
        })
    }));
    let mut stall = async |bytes| {
        let peer = peer.clone();
        let call = tokio::spawn(async move { peer.call(&Stall(vec![0; bytes].into()), 4 * TIMEOUT).await });
        tokio::select! {
            release = arrivals.recv() => Ok(release),
            reply = call => Err(reply.unwrap().unwrap_err()),
        }
    };
    let mut stalled = Vec::new();
    let refusal = loop {
        match stall(MAX_FRAME / 2).await {
            Ok(release) if stalled.len() < 16 => stalled.push(release),
            other => break other.unwrap_err(),
        }
    };
    assert_eq!(refusal.to_string(), "too many large requests are under way; slow down");
    assert!(stalled.len() >= 8 && stall(1000).await.is_ok());
}

#[tokio::test]
async fn only_servers_are_answered_on_the_listeners_own_threads() {
    let others = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let site = Site::new();
    let listener_runtime = tokio::runtime::Handle::current().id();
    let credentials = site.credentials(Role::Server(1));
    let endpoint = Endpoint::listen(&credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
    let address = endpoint.address().unwrap().to_string();
    tokio::spawn(endpoint.serve_apart(others.handle().clone(), move |_| async move {
        let place = if tokio::runtime::Handle::current().id() == listener_runtime { "here" } else { "apart" };
        super::EncodedReply::refusal(&[], RpcError::Refused(place.into()))
    }));
    for (role, place) in
        [(Role::Server(2), "here"), (Role::Admin, "apart"), (Role::Agent("a".into()), "apart")]
    {
        assert_eq!(refusal(&site.caller(role, &address), Echo(String::new())).await, place);
    }
    others.shutdown_background();
}
