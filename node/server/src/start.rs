//! Starts a server, and runs it until it is told to stop.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use berth_actors::Actors;
use berth_net::api::joining::Renew;
use berth_net::config::ServerAddress;
use berth_net::daemon::{DaemonContext, permanent};
use berth_net::{Authority, Client, Dialer, Endpoint, KnownServers, Role, Throttle, renewal};
use berth_raft::Replica;
use tokio::runtime::{Builder, Runtime};

use crate::graph_file::read_cluster_graph;
use crate::handlers::{Issuer, Server, bridge};
use crate::http;

/// How long a server that has a vote may take to hear so.
const FIRST_NEWS: Duration = Duration::from_secs(30);

/// A server's three sets of threads. A thread that matches, or waits for the ledger, could delay Raft's heartbeats
/// and cause an election, so Raft shares no thread with either.
pub struct Runtimes {
    network: Runtime,
    calls: Runtime,
    actors: Runtime,
}

impl Runtimes {
    pub fn new() -> std::io::Result<Self> {
        let runtime = |name, threads| {
            Builder::new_multi_thread().thread_name(name).worker_threads(threads).enable_all().build()
        };
        // Idle threads still wake one another, so there are few. The actors get twice as many, so that one long
        // match stops no other actor.
        let half = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8));
        Ok(Self {
            network: runtime("network", half)?,
            calls: runtime("calls", half)?,
            actors: runtime("actors", 2 * half)?,
        })
    }

    /// Runs a future, such as [`serve`], beside Raft and the network.
    pub fn block_on<T>(&self, future: impl Future<Output = T>) -> T {
        self.network.block_on(future)
    }

    /// Returns without waiting for tasks that are blocked.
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
    let config = daemon.config.clone();
    let calls = runtimes.calls.handle();
    let mut stop = std::pin::pin!(stop);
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
    let own = ServerAddress { id, address };
    let mark = config.used_mark();
    let lost = || {
        let dir = daemon.dir.display();
        permanent(anyhow!(
            "{dir} has no log or an old copy, but server {id} has held the log before; put its data back, or run `berth cluster remove {id}` and join again"
        ))
    };
    // With nobody to ask, a founder would otherwise found its cluster a second time.
    if mark.exists() && !berth_raft::has_log(&daemon.dir) {
        return Err(lost());
    }
    let issuer = config.authority.clone().map(Issuer::load).transpose().map_err(permanent)?;
    let graph = config.resources.as_deref().map(read_cluster_graph).transpose().map_err(permanent)?;
    graph.iter().try_for_each(|graph| graph.check_node_names()).map_err(|why| permanent(anyhow!(why)))?;
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address(&own.address)?)?;
    let listener = http::Listener::bind(&config.http, &own.address, endpoint.address()?.port())?;
    let url = listener.as_ref().map(|listener| listener.url.clone());
    // A repair may take a while.
    let opened = tokio::select! {
        opened = Replica::open(id, &daemon.dir, &config, endpoint.clone()) => opened,
        () = &mut stop => return Ok(()),
    };
    let replica = opened.with_context(|| format!("cannot open {}", daemon.dir.display()))?;
    let inventory = graph.map(|graph| graph.inventory().clone());
    let actors = runtimes.actors.spawn(Actors::start(replica.clone(), config.clone(), inventory)).await??;
    tracing::info!(id, address = own.address, url, "server started");

    let server = Arc::new(Server {
        replica,
        actors,
        endpoint,
        issuer,
        jobs: config.jobs,
        certificates: config.certificates,
        admission: Mutex::default(),
        lease: bridge::Lease::default(),
        throttle: Throttle::new(config.jobs.user_rate),
        calls: calls.clone(),
        url,
    });
    let answering = server.clone();
    tokio::spawn(
        server
            .endpoint
            .clone()
            .serve_apart(calls.clone(), move |incoming| answering.clone().answer(incoming)),
    );
    calls.spawn(server.actors.clone().relay());
    if let Some(issuer) = &server.issuer {
        let issuing = server.clone();
        let issue = move |identity, key| std::future::ready(issuing.renew(identity, Renew(key)));
        let changes = issuer.authority.subscribe();
        tokio::spawn(renewal::keep_fresh(
            daemon.credentials.clone(),
            daemon.config.credentials.clone(),
            server.endpoint.clone(),
            issue,
            changes,
            Authority::trusted,
        ));
        calls.spawn(server.clone().follow_authorities());
    }
    let known = KnownServers::of(&config);
    if let Some(listener) = listener {
        let client = Client::among(server.endpoint.clone(), known.clone());
        calls.spawn(listener.serve(http::router(client, server.replica.clone(), config.credentials.clone())));
    }
    tokio::spawn(server.replica.clone().report_isolation());
    (daemon.on_ready)();
    let belong = async {
        if !server.replica.status().votes {
            server.become_voter(own, known.clone()).await?;
            let seated = tokio::time::timeout(FIRST_NEWS, server.replica.wait_for(|own| own.votes)).await;
            seated.map_err(|_| lost())?;
        }
        if !mark.exists()
            && let Err(error) = berth_net::replace_file(&mark, "", 0o644)
        {
            tracing::warn!(%error, "a loss of this server's data may go unnoticed");
        }
        // Every tick of Raft's polls it, which here would wake one more thread.
        tokio::spawn(server.clone().follow_membership(known));
        std::future::pending().await
    };
    let result = tokio::select! {
        Err::<Infallible, _>(error) = belong => Err(error),
        why = server.replica.stopped() => Err(anyhow!("Raft has stopped: {why}")),
        true = server.replica.has_lost_its_log() => Err(lost()),
        () = &mut stop => Ok(()),
    };
    server.replica.shut_down().await;
    server.endpoint.close();
    result
}
