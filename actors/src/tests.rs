//! Tests of the actors on three servers in one process. Every message goes over QUIC, even within a server.

use std::sync::Arc;
use std::time::Duration;

use berth_net::{Authority, Credentials, Dialer, Endpoint, Incoming, Role};
use berth_sched::agent::{Agent, Input};
use berth_sched::formats::graph::Uniform;
use berth_sched::job::{Spec, State, Uid};
use berth_sched::ledger::{Command, Reply};
use berth_sched::request::Flags;
use berth_sched::version::Version;
use futures_util::future::join_all;
use tempfile::TempDir;

use super::*;
use crate::agents::AgentMessage;
use crate::rack_shard::RackMessage;
use crate::runtime::envelope::{Batch, Heartbeats, PassId, TIMEOUT};

struct Cluster {
    servers: Vec<(Actors, Endpoint)>,
    _dir: TempDir,
}

/// Repeats a check until it returns a value.
async fn until<T>(check: impl AsyncFn() -> Option<T>) -> T {
    let wait = async {
        loop {
            match check().await {
                Some(value) => return value,
                None => tokio::time::sleep(Duration::from_millis(5)).await,
            }
        }
    };
    tokio::time::timeout(TIMEOUT, wait).await.expect("the condition never came")
}

impl Cluster {
    /// Starts a cluster with six racks of one single-core node each, all up.
    async fn start() -> Self {
        let dir = TempDir::new().unwrap();
        let authority = Authority::generate().unwrap();
        let mut text = "credentials = 'issued.pem'\nnodes.grace = '1h'\n".to_owned();
        let mut endpoints = Vec::new();
        for id in 1..=3 {
            let path = dir.path().join("issued.pem");
            authority.issue(&Role::Server(id), &path).unwrap();
            let endpoint =
                Endpoint::listen(&Credentials::load(&path).unwrap(), "127.0.0.1:0".parse().unwrap()).unwrap();
            text += &format!("[[servers]]\nid = {id}\naddress = '{}'\n", endpoint.address().unwrap());
            endpoints.push((id, endpoint));
        }
        let config = Config::parse(&text, dir.path()).unwrap();
        let machine = Uniform { racks: 6, nodes: 6, cores: 1, gpus: 0, memory: 0, ssd: 0 }.to_toml();
        let mut servers = Vec::new();
        for (id, endpoint) in endpoints {
            let replica =
                Replica::open(id, &dir.path().join(id.to_string()), &config, endpoint.clone()).await.unwrap();
            let actors =
                Actors::start_with(replica, config.clone(), Inventory::parse(machine.as_bytes()).ok(), true)
                    .await
                    .unwrap();
            servers.push((actors.clone(), endpoint.clone()));
            tokio::spawn(endpoint.serve(move |incoming: Incoming| {
                let actors = actors.clone();
                async move { actors.answer(incoming).await }
            }));
        }
        let cluster = Self { servers, _dir: dir };
        for node in (0..6).map(|id| format!("node{id}")) {
            let mut agent = Agent::new("nowhere".into(), false, 0, Default::default());
            agent.handle(Input::Orders(Default::default()));
            cluster.commit(Command::Report { node, report: agent.report().unwrap() }).await;
        }
        cluster
    }

    async fn leader(&self) -> Actors {
        until(async || {
            self.servers
                .iter()
                .map(|(actors, _)| actors.clone())
                .find(|actors| actors.0.replica.status().leads)
        })
        .await
    }

    async fn commit(&self, command: Command) -> Reply {
        let key = berth_sched::ledger::RequestKey { user: Uid(1), id: uuid::Uuid::new_v4(), digest: [0; 16] };
        until(async || self.leader().await.0.replica.propose(Some(key), command.clone()).await.ok()).await
    }

    async fn submit(&self, nodes: u32) -> JobId {
        let flags = Flags { nodes: Some(nodes), ..Flags::default() };
        let graph =
            until(async || self.leader().await.0.replica.read(|ledger| ledger.graph().cloned().ok())).await;
        let request = Arc::new(flags.request(&graph).unwrap());
        let tasks = vec![flags.task(vec!["true".into()])];
        let spec = Arc::new(Spec { request, tasks, queue: "default".into(), ..Spec::default() });
        let (conditions, environment) = Default::default();
        let Reply::Submitted(job) =
            self.commit(Command::Submit { user: Uid(1), spec, conditions, environment }).await
        else {
            panic!("not submitted")
        };
        job
    }

    /// Runs a job, and returns its nodes once the shards agree with the ledger.
    async fn run(&self, nodes: u32) -> Vec<String> {
        let id = self.submit(nodes).await;
        let running = |ledger: &berth_sched::ledger::Ledger| {
            let job = ledger.job(id).ok().filter(|job| job.state == State::Running)?;
            Some(job.nodes.iter().map(|&node| ledger.graph().unwrap()[node].name()).collect())
        };
        let nodes = until(async || self.leader().await.0.replica.read(running)).await;
        assert_eq!(until(async || self.leader().await.audit_shards().await.ok()).await, [""; 0]);
        nodes
    }

    /// Waits until the servers host these numbers of shards.
    async fn hosts(&self, expected: &[usize]) {
        until(async || {
            self.leader().await.shards().values().map(Vec::len).eq(expected.iter().copied()).then_some(())
        })
        .await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_message_travels_over_quic() {
    let cluster = Cluster::start().await;
    cluster.hosts(&[2, 2, 2]).await;
    assert_eq!(cluster.run(5).await, ["node0", "node1", "node2", "node3", "node4"]);
    let waiting = cluster.submit(2).await;
    assert_eq!(
        until(async || cluster.leader().await.reasons(vec![waiting]).await.ok()?.remove(0)).await,
        PendingReason::Resources
    );
    let queued = cluster.leader().await.0.replica.read(|ledger| ledger.job(waiting).unwrap().queued_job());
    let forecast =
        until(async || cluster.leader().await.forecast(queued.clone(), Timestamp(0)).await.ok()).await;
    assert_eq!((forecast.start, forecast.allocated_jobs), (None, vec![JobId(1)]));
    until(async || {
        cluster
            .leader()
            .await
            .0
            .send_here(Heartbeats { nodes: vec![VertexId::ROOT], versions: Vec::new(), agents: Vec::new() })
            .await
            .ok()
    })
    .await;
    assert_eq!(until(async || cluster.leader().await.suspects().await.ok()).await, []);

    let stale = |version| Batch {
        pass_id: PassId::default(),
        index: 0,
        assignment: ShardAssignment::default(),
        work: Vec::new(),
        version,
    };
    let refusal = cluster.leader().await.0.send_here(stale(Version::FIRST)).await.unwrap_err();
    assert_eq!(refusal.to_string(), "this server runs another release than the leader");
    let refusal = cluster.leader().await.0.send_here(stale(Version::NEWEST)).await.unwrap_err();
    assert_eq!(refusal.to_string(), "the batch belongs to an earlier pass");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_hosts_shards_are_rebuilt_on_the_others() {
    let mut cluster = Cluster::start().await;
    cluster.hosts(&[2, 2, 2]).await;
    assert_eq!(cluster.run(3).await, ["node0", "node1", "node2"]);
    let leader = cluster.leader().await.0.replica.id();
    let (follower, endpoint) = cluster.servers.remove(if leader == 1 { 1 } else { 0 });
    endpoint.close();
    follower.0.replica.shut_down().await;
    assert_eq!(cluster.run(3).await, ["node3", "node4", "node5"]);
    cluster.hosts(&[3, 3]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_panicked_actor_restarts_from_the_ledger() {
    let cluster = Cluster::start().await;
    let kinds = [
        ActorKind::QueueManager,
        ActorKind::Allocator,
        ActorKind::ShardHost,
        ActorKind::Liveness,
        ActorKind::Housekeeper,
    ];
    for (number, kind) in kinds.into_iter().enumerate() {
        let holder = async || lock(&cluster.leader().await.0.mailboxes).get(&kind).cloned();
        let old = until(holder).await;
        old.cast(Message::Panic).unwrap();
        until(async || holder().await.filter(|new| new.get_id() != old.get_id())).await;
        assert_eq!(cluster.run(1).await, [format!("node{number}")]);
    }

    let hosts = cluster
        .servers
        .iter()
        .filter_map(|(actors, _)| lock(&actors.0.mailboxes).get(&ActorKind::ShardHost).cloned());
    let shards: Vec<_> = hosts.flat_map(|host| host.get_children()).collect();
    assert!(shards.len() >= 6);
    for shard in shards {
        let _ = shard.send_message(RackMessage::Panic);
        shard.wait(Some(TIMEOUT)).await.unwrap();
    }
    assert_eq!(cluster.run(1).await, ["node5"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_without_a_quorum_takes_no_heartbeats() {
    let cluster = Cluster::start().await;
    let heard = async |actors: &Actors| {
        actors
            .0
            .send_here(Heartbeats { nodes: vec![VertexId::ROOT], versions: Vec::new(), agents: Vec::new() })
            .await
    };
    let leader = until(async || {
        let leader = cluster.leader().await;
        heard(&leader).await.ok().map(|_| leader)
    })
    .await;
    let others = cluster.servers.iter().filter(|(actors, _)| actors.0.replica.id() != leader.0.replica.id());
    for (actors, endpoint) in others {
        endpoint.close();
        actors.0.replica.shut_down().await;
    }
    until(async || (!leader.0.replica.status().leads).then_some(())).await;
    until(async || matches!(heard(&leader).await, Err(RpcError::NotLeader)).then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn messages_that_are_forwarded_together_each_get_their_own_answer() {
    let cluster = Cluster::start().await;
    let name = |number| if number % 3 == 0 { format!("stranger{number}") } else { "node1".into() };
    let answers = until(async || {
        let (follower, _) = cluster.servers.iter().find(|(actors, _)| !actors.0.replica.status().leads)?;
        // These are more messages than one call holds, and the last is so large that it goes in a call of its
        // own.
        let names = (0..1200).map(name).chain(["x".repeat(20_000)]);
        let all = join_all(names.map(|node| {
            follower.0.forward(AgentMessage { node, report: None, identity: Default::default() })
        }))
        .await;
        all.iter().all(|answer| matches!(answer, Ok(_) | Err(RpcError::Declined(..)))).then_some(all)
    })
    .await;
    for (number, answer) in answers.iter().enumerate() {
        match answer {
            Ok(_) => assert_ne!(number % 3, 0),
            Err(why) => assert!(number == 1200 || why.to_string().contains(&format!("stranger{number}"))),
        }
    }
}

#[test]
fn formats_match_the_recordings() {
    fn call<C: berth_net::Call>() -> [berth_formats::Root; 2] {
        berth_formats::Root::call::<C, C::Reply>(C::METHOD)
    }
    let calls = [call::<crate::runtime::envelope::Envelope>(), call::<crate::agents::Forward>()];
    berth_formats::check("actors", calls.into_iter().flatten());
}
