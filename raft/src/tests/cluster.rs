//! A cluster of replicas in this process, whose calls to each other are plain function calls.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use berth_net::config::Config;
use berth_net::{Authority, Dialer, Incoming, Peer, Role, RpcError, ServerId, Transport, lock};
use berth_sched::ledger::{Reply, RequestKey};
use berth_sched::version::Version;
use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::*;

/// The network between the replicas of a test.
#[derive(Default)]
pub(super) struct Wires {
    running: BTreeMap<ServerId, Replica>,
    /// The servers whose calls all fail, in both directions.
    pub(super) cut_off: BTreeSet<ServerId>,
    /// Samples of the frames that were sent: the last for each method and each length modulo 64.
    pub(super) frames: BTreeMap<(String, usize), Vec<u8>>,
}

/// One server's way to call another.
#[derive(Clone)]
struct Wire {
    wires: Arc<Mutex<Wires>>,
    /// The ids of the calling server and of the called one.
    ends: [ServerId; 2],
}

impl Dialer for Wire {
    fn server(&self, address: &str) -> Peer {
        let to = address.trim_start_matches("server:").parse().unwrap();
        Peer::new(address, Self { ends: [self.ends[0], to], ..self.clone() })
    }

    fn agent(&self, _: &str) -> Peer {
        self.server("server:0")
    }
}

impl Transport for Wire {
    fn exchange<'a>(&'a self, frame: &'a [u8]) -> BoxFuture<'a, Result<Vec<u8>, RpcError>> {
        Box::pin(async move {
            let incoming = Incoming::parse(Role::Server(self.ends[0]), frame.into()).unwrap();
            let callee = {
                let mut wires = lock(&self.wires);
                wires.frames.insert((incoming.method().into(), frame.len() % 64), frame.into());
                let is_connected = self.ends.iter().all(|end| !wires.cut_off.contains(end));
                if is_connected { wires.running.get(&self.ends[1]).cloned() } else { None }
            };
            Ok(callee.ok_or_else(|| RpcError::unavailable("no answer"))?.answer(incoming).await.0)
        })
    }
}

/// A cluster of servers numbered from 1. Each server runs only once the test has started it.
pub(super) struct TestCluster {
    dir: TempDir,
    authority: Authority,
    pub(super) config: Config,
    pub(super) wires: Arc<Mutex<Wires>>,
}

impl TestCluster {
    pub(super) fn new(servers: ServerId) -> Self {
        let dir = TempDir::new().unwrap();
        let authority = Authority::generate().unwrap();
        let listed: String =
            (1..=servers).map(|id| format!("{{ id = {id}, address = 'server:{id}' }},")).collect();
        let text = format!("credentials = ''\nraft.snapshot_every = 20\nservers = [{listed}]");
        Self { config: Config::parse(&text, dir.path()).unwrap(), dir, authority, wires: Arc::default() }
    }

    pub(super) fn dir(&self, id: ServerId) -> PathBuf {
        self.dir.path().join(id.to_string())
    }

    /// The config of one server, with new credentials for it.
    pub(super) fn config_of(&self, id: ServerId) -> Config {
        let mut config = self.config.clone();
        config.credentials = self.dir(id).with_extension("pem");
        self.authority.issue(&Role::Server(id), &config.credentials).unwrap();
        config
    }

    fn wire(&self, id: ServerId) -> Wire {
        Wire { wires: self.wires.clone(), ends: [id, 0] }
    }

    /// Makes a replica reachable by the other servers.
    fn plug_in(&self, replica: Replica) -> Replica {
        lock(&self.wires).running.insert(replica.id(), replica.clone());
        replica
    }

    pub(super) async fn try_start(&self, id: ServerId, dir: &Path) -> std::io::Result<Replica> {
        Replica::open(id, dir, &self.config_of(id), self.wire(id)).await.map(|replica| self.plug_in(replica))
    }

    /// Starts a server on real files.
    pub(super) async fn start(&self, id: ServerId) -> Replica {
        self.try_start(id, &self.dir(id)).await.unwrap()
    }

    /// Starts a server on a modelled disk.
    pub(super) async fn start_on(&self, id: ServerId, disk: &ModelDisk) -> Replica {
        self.start_watched(id, disk, |_| {}).await
    }

    /// Starts a server on a modelled disk, and calls `observer` for each command that it applies.
    pub(super) async fn start_watched(
        &self,
        id: ServerId,
        disk: &ModelDisk,
        observer: fn(Applied<'_>),
    ) -> Replica {
        self.try_start_on(id, disk, observer).await.unwrap()
    }

    pub(super) async fn try_start_on(
        &self,
        id: ServerId,
        disk: &ModelDisk,
        observer: fn(Applied<'_>),
    ) -> std::io::Result<Replica> {
        let started = Replica::simulate(id, disk, &self.config, self.wire(id), id, Version::NEWEST, observer);
        started.await.map(|replica| self.plug_in(replica))
    }

    /// Takes a server off the network at once and stops it. Returns its disk as a power cut would have left
    /// it.
    pub(super) async fn crash(&self, id: ServerId, disk: &ModelDisk) -> ModelDisk {
        let replica = lock(&self.wires).running.remove(&id).unwrap();
        let left = disk.after_power_cut(0);
        lock(&self.wires).cut_off.insert(id);
        replica.shut_down().await;
        lock(&self.wires).cut_off.remove(&id);
        left
    }

    pub(super) fn replica(&self, id: ServerId) -> Replica {
        lock(&self.wires).running[&id].clone()
    }

    /// Shuts a server down, and waits until its directory is free. That happens only if the test keeps no
    /// handle to the replica.
    pub(super) async fn stop(&self, id: ServerId) {
        let replica = lock(&self.wires).running.remove(&id).unwrap();
        replica.shut_down().await;
        drop(replica);
        until(|| is_free(&self.dir(id))).await;
    }

    /// Waits until some running server leads, and returns its id.
    pub(super) async fn leader(&self) -> ServerId {
        let mut leader = None;
        until(|| {
            leader =
                lock(&self.wires).running.values().find(|replica| replica.status().leads).map(Replica::id);
            leader.is_some()
        })
        .await;
        leader.unwrap()
    }

    /// Commits a command with this request id, retrying at whichever server leads, as a client would. Returns
    /// the log index and the reply.
    pub(super) async fn commit(&self, request: u128, command: Command) -> (u64, Reply) {
        let key = RequestKey { user: Uid(1), id: uuid::Uuid::from_u128(request), digest: [0; 16] };
        let retry = async {
            loop {
                match self.replica(self.leader().await).propose_at(Some(key), command.clone()).await {
                    Err(RpcError::NotLeader | RpcError::Unavailable(_)) => {
                        sleep(Duration::from_millis(10)).await
                    }
                    result => return result.unwrap(),
                }
            }
        };
        timeout(TIMEOUT, retry).await.unwrap()
    }

    /// Waits until every running server has caught up and has the same ledger. Returns the number of active
    /// jobs in it.
    pub(super) async fn agreed_jobs(&self) -> usize {
        let replicas = Vec::from_iter(lock(&self.wires).running.values().cloned());
        let (index, _) = self.commit(uuid::Uuid::new_v4().as_u128(), Command::Tick).await;
        let records = |replica: &Replica| replica.read(|ledger| Vec::from_iter(ledger.records()));
        let is_same = |replica: &Replica| {
            *replica.applied().borrow() >= index && records(replica) == records(&replicas[0])
        };
        until(|| replicas.iter().all(is_same)).await;
        replicas[0].read(|ledger| ledger.active_jobs(None).count())
    }
}

impl Drop for TestCluster {
    /// The replicas and the network refer to each other, so neither would be freed without this.
    fn drop(&mut self) {
        lock(&self.wires).running.clear();
    }
}

/// Polls a condition until it is true, and panics if that takes longer than `TIMEOUT`.
pub(super) async fn until(mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(TIMEOUT, poll).await.unwrap()
}
