//! Starts a server, and runs it until it is told to stop.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use berth_actors::Actors;
use berth_net::api::joining::{AddServer, Renew};
use berth_net::config::ServerAddress;
use berth_net::daemon::{DaemonContext, permanent};
use berth_net::{Authority, Client, Dialer, Endpoint, KnownServers, Role, RpcError, ServerId, renewal};
use berth_raft::Replica;
use rustix::process::{getpriority_process, setpriority_process};
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use crate::archive::Archive;
use crate::graph_file::read_cluster_graph;
use crate::handlers::{Issuer, Server, ServerParts};
use crate::http;

/// How long a server waits for its log to show it as a voter, once the leader has said that it is one. After
/// that, the server concludes that it has lost its log.
const VOTER_TIMEOUT: Duration = Duration::from_secs(30);

/// How much nicer than the rest of the server the threads for calls are. When thousands of agents report at once,
/// Raft and the scheduler then get a processor first.
const CALLS_NICENESS: i32 = 5;

/// A server's three tokio runtimes. A thread that matches jobs, or waits for the ledger's lock, could delay
/// Raft's heartbeats and cause an election, so Raft shares no thread with either kind of work.
pub struct Runtimes {
    /// Runs QUIC and Raft.
    network: Runtime,
    /// Runs the handlers and the HTTP API.
    calls: Runtime,
    /// Runs the queue manager, the allocator, the rack shards and the other actors.
    actors: Runtime,
}

impl Runtimes {
    pub fn new() -> std::io::Result<Self> {
        let builder = |name, threads| {
            let mut builder = Builder::new_multi_thread();
            builder.thread_name(name).worker_threads(threads).enable_all();
            builder
        };
        let calls_niceness = getpriority_process(None)? + CALLS_NICENESS;
        // On Linux this changes only the calling thread.
        let lower_priority = move || _ = setpriority_process(None, calls_niceness);
        // Idle threads still wake one another, so a runtime gets a thread for every two cores, and at most 8.
        // The actors get twice as many, so that one long match stops no other actor.
        let half = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8));
        Ok(Self {
            network: builder("network", half).build()?,
            calls: builder("calls", half).on_thread_start(lower_priority).build()?,
            actors: builder("actors", 2 * half).build()?,
        })
    }

    /// Runs a future, such as [`serve`], on the runtime of Raft and the network.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.network.block_on(future)
    }

    /// Stops all three runtimes, without waiting for tasks that are blocked.
    pub fn shut_down(self) {
        self.actors.shutdown_background();
        self.calls.shutdown_background();
        self.network.shutdown_background();
    }
}

/// Runs a server until it fails or `stop` completes.
pub async fn serve(
    daemon: &DaemonContext,
    runtimes: &Runtimes,
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let config = &daemon.config;
    let calls_runtime = runtimes.calls.handle();
    let mut stop = std::pin::pin!(stop);
    let this_server = identify(daemon)?;
    let id = this_server.id;
    // A founder that has lost its data may find no peer to tell it so, and would found its cluster a second
    // time.
    if config.used_mark().exists() && !berth_raft::has_log(&daemon.dir) {
        return Err(lost_log(daemon, id));
    }
    let issuer = config.authority.clone().map(Issuer::load).transpose().map_err(permanent)?;
    let graph = config.resources.as_deref().map(read_cluster_graph).transpose().map_err(permanent)?;
    if let Some(graph) = &graph {
        graph.check_node_names().map_err(|why| permanent(anyhow!(why)))?;
    }
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address(&this_server.address)?)?;
    let listener = http::Listener::bind(&config.http, &this_server.address, endpoint.address()?.port())?;
    let url = listener.as_ref().map(|listener| listener.url.clone());
    // Opening may have to repair damaged data from a peer, which takes a while, so a stop signal interrupts
    // it.
    let opened = tokio::select! {
        opened = Replica::open(id, &daemon.dir, config, endpoint.clone()) => opened,
        () = &mut stop => return Ok(()),
    };
    let replica = opened.with_context(|| format!("cannot open {}", daemon.dir.display()))?;
    let archive = Archive::open(&daemon.dir)?;
    let inventory = graph.map(|graph| graph.inventory().clone());
    let actors = runtimes.actors.spawn(Actors::start(replica.clone(), config.clone(), inventory)).await??;
    tracing::info!(id, address = this_server.address, url, "server started");

    let authority_changes = issuer.as_ref().map(Issuer::subscribe);
    let tls_endpoint = endpoint.clone();
    let parts = ServerParts {
        replica: replica.clone(),
        actors: actors.clone(),
        dialer: Box::new(endpoint.clone()),
        issuer,
        signed_by: Box::new(move || tls_endpoint.issuer()),
        calls_runtime: calls_runtime.clone(),
        url,
        archive: Arc::new(archive.into()),
    };
    let server = Arc::new(Server::new(config, parts));
    let answering = server.clone();
    let answer = move |incoming| answering.clone().answer(incoming);
    tokio::spawn(endpoint.clone().serve_apart(calls_runtime.clone(), answer));
    calls_runtime.spawn(actors.relay());
    calls_runtime.spawn(server.clone().archive_records());
    calls_runtime.spawn(server.clone().send_mail());
    if let Some(changes) = authority_changes {
        let issuing = server.clone();
        let issue = move |identity, key| std::future::ready(issuing.renew(identity, Renew(key)));
        tokio::spawn(renewal::keep_fresh(
            daemon.credentials.clone(),
            config.credentials.clone(),
            endpoint.clone(),
            issue,
            changes,
            Authority::trusted,
        ));
        calls_runtime.spawn(server.clone().follow_authorities());
    }
    let known_servers = KnownServers::of(config);
    if let Some(listener) = listener {
        let client = Client::among(endpoint.clone(), known_servers.clone());
        let router = http::router(client, replica.clone(), config.credentials.clone());
        calls_runtime.spawn(listener.serve(router));
    }
    tokio::spawn(replica.clone().report_isolation());
    (daemon.on_ready)();
    let join_cluster = async {
        if !replica.status().votes {
            let client = Client::among(endpoint.clone(), known_servers.clone());
            ask_to_vote(&client, &replica, this_server).await?;
            let became_voter = timeout(VOTER_TIMEOUT, replica.wait_for(|status| status.votes)).await;
            became_voter.map_err(|_| lost_log(daemon, id))?;
        }
        let used_mark = config.used_mark();
        if !used_mark.exists()
            && let Err(error) = berth_net::replace_file(&used_mark, "", 0o644)
        {
            tracing::warn!(%error, "a loss of this server's data may go unnoticed");
        }
        // Every Raft tick polls this future. As a task it runs on Raft's threads; awaited here, it would wake
        // the main thread each time.
        tokio::spawn(follow_membership(server, replica.clone(), known_servers));
        std::future::pending().await
    };
    let result = tokio::select! {
        Err::<Infallible, _>(error) = join_cluster => Err(error),
        why = replica.stopped() => Err(anyhow!("Raft has stopped: {why}")),
        true = replica.has_lost_its_log() => Err(lost_log(daemon, id)),
        () = &mut stop => Ok(()),
    };
    replica.shut_down().await;
    endpoint.close();
    result
}

/// Returns this server's id, which is in its certificate, and its address, which is in its config.
fn identify(daemon: &DaemonContext) -> Result<ServerAddress> {
    let config = &daemon.config;
    let &Role::Server(id) = daemon.credentials.role() else {
        bail!(
            "{} belongs to {}; a server needs a server's",
            config.credentials.display(),
            daemon.credentials.role()
        );
    };
    let listed = config.servers.iter().find(|server| server.id == id).map(|server| server.address.clone());
    let address = listed.or(config.address.clone()).with_context(|| {
        format!("the certificate is for server {id}, which `servers` does not list; give its `address`")
    })?;
    Ok(ServerAddress { id, address })
}

/// The error of a server that lacks log entries which it once had. A restart cannot fix that.
fn lost_log(daemon: &DaemonContext, id: ServerId) -> anyhow::Error {
    let dir = daemon.dir.display();
    permanent(anyhow!(
        "{dir} has no log or an old copy, but server {id} has held the log before; put its data back, or run `berth cluster remove {id}` and join again"
    ))
}

/// Asks the leader to make this server a voter, as a server that has just joined must. It returns early if
/// the server gets its vote without that, as a founder does within moments.
async fn ask_to_vote(client: &Client, replica: &Replica, this_server: ServerAddress) -> Result<(), RpcError> {
    let call = AddServer(this_server);
    tokio::select! {
        added = client.call_without_timeout(&call) => added,
        _ = replica.wait_for(|status| status.votes) => Ok(()),
    }
}

/// Keeps `known_servers` equal to Raft's membership. It never returns.
async fn follow_membership(server: Arc<Server>, replica: Replica, known_servers: KnownServers) {
    loop {
        let membership_changed = replica.membership_changed();
        known_servers.replace(server.servers());
        membership_changed.await;
    }
}
