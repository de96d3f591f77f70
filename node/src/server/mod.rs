//! A server: one replica of the ledger, its actors, and the calls that it answers.

mod allocations;
mod audit;
mod authority;
mod bridge;
pub(crate) mod census;
mod clients;
mod control;
mod events;
mod members;
pub(crate) mod overview;
mod queue_views;
mod routes;
mod submit;
mod tokens;
mod views;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::daemon::lasting;
use anyhow::{Context, Result, anyhow, bail};
use berth_actors::Actors;
use berth_net::config::{Certificates, Jobs, Member};
use berth_net::joining::{Renew, Seat};
use berth_net::{Authority, Client, Dialer, Endpoint, Fault, KnownServers, Role, Throttle};
use berth_raft::Replica;
use berth_sched::queue::Admission;
use rustix::process::Signal;
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::signal::unix::{SignalKind, signal};

#[cfg(test)]
pub(crate) use self::audit::ShowCheckpoint;
use self::authority::Issuer;
pub(crate) use self::clients::PAGE;
use crate::cli::read_cluster_graph;
use crate::daemon::{Daemon, StopSignals, announce_readiness};
use crate::{http, renewal};

/// How long a server that has a vote may take to hear so.
const FIRST_NEWS: Duration = Duration::from_secs(30);

struct Server {
    replica: Replica,
    actors: Actors,
    endpoint: Endpoint,
    issuer: Option<Issuer>,
    jobs: Jobs,
    certificates: Certificates,
    /// For the ledger's current graph.
    admission: Mutex<Option<Arc<Admission>>>,
    throttle: Throttle,
    lease: bridge::Lease,
    calls: Handle,
    url: Option<String>,
}

pub(crate) fn run(daemon: &Daemon) -> Result<()> {
    // A thread that matches, or waits for the ledger, could cause an election. So Raft shares none with either.
    let runtime = |name, threads| {
        Builder::new_multi_thread().thread_name(name).worker_threads(threads).enable_all().build()
    };
    // Threads with nothing to do still wake one another. Actors get a second, so that a long match stops no other.
    let half = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(2).min(8));
    let (network, calls, matching) =
        (runtime("network", half)?, runtime("calls", half)?, runtime("actors", 2 * half)?);
    let result = network.block_on(serve(daemon, calls.handle(), matching.handle()));
    [matching, calls, network].into_iter().for_each(Runtime::shutdown_background);
    result
}

async fn serve(daemon: &Daemon, calls: &Handle, matching: &Handle) -> Result<()> {
    let (config, mut signals) = (daemon.config.clone(), StopSignals::listen()?);
    // Left alone, a limit on file sizes would kill the server. This makes it a failed write, like a full disk.
    let _too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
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
    let (own, mark) = (Member { id, address }, config.used_mark());
    let lost = || {
        let dir = daemon.dir.display();
        lasting(anyhow!(
            "{dir} has no log or an old copy, but server {id} has held the log before; put its data back, or run `berth cluster remove {id}` and join again"
        ))
    };
    // With nobody to ask, a founder would otherwise found its cluster a second time.
    if mark.exists() && !berth_raft::has_log(&daemon.dir) {
        return Err(lost());
    }
    let issuer = config.authority.clone().map(Issuer::load).transpose().map_err(lasting)?;
    let graph = config.resources.as_deref().map(read_cluster_graph).transpose().map_err(lasting)?;
    graph.iter().try_for_each(|graph| graph.check_node_names()).map_err(|why| lasting(anyhow!(why)))?;
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address(&own.address)?)?;
    let listener = http::Listener::bind(&config.http, &own.address, endpoint.address()?.port())?;
    let url = listener.as_ref().map(|listener| listener.url.clone());
    // A repair may take a while.
    let opened = tokio::select! {
        opened = Replica::open(id, &daemon.dir, &config, endpoint.clone()) => opened,
        _ = signals.next() => return Ok(()),
    };
    let replica = opened.with_context(|| format!("cannot open {}", daemon.dir.display()))?;
    let inventory = graph.map(|graph| graph.inventory().clone());
    let actors = matching.spawn(Actors::start(replica.clone(), config.clone(), inventory)).await??;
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
        let issue = move |badge, key| std::future::ready(issuing.renew(badge, Renew(key)));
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
    announce_readiness();
    let belong = async {
        if !server.replica.standing().votes {
            server.take_seat(own, known.clone()).await?;
            let seated = tokio::time::timeout(FIRST_NEWS, server.replica.wait_for(|own| own.votes)).await;
            seated.map_err(|_| lost())?;
        }
        if !mark.exists()
            && let Err(error) = berth_net::replace_file(&mark, "", 0o644)
        {
            tracing::warn!(%error, "a loss of this server's data may go unnoticed");
        }
        // Every tick of Raft's polls it, which here would wake one more thread.
        tokio::spawn(server.clone().follow_group(known));
        std::future::pending().await
    };
    let result = tokio::select! {
        Err::<Infallible, _>(error) = belong => Err(error),
        why = server.replica.stopped() => Err(anyhow!("Raft has stopped: {why}")),
        true = server.replica.has_lost_its_log() => Err(lost()),
        _ = signals.next() => Ok(()),
    };
    server.replica.shut_down().await;
    server.endpoint.close();
    result
}

impl Server {
    async fn follow_group(self: Arc<Self>, known: KnownServers) {
        loop {
            let regrouped = self.replica.regrouped();
            known.replace(self.servers());
            regrouped.await;
        }
    }

    /// A server that has joined asks for its vote itself. A founder has it within moments.
    async fn take_seat(&self, own: Member, known: KnownServers) -> Result<(), Fault> {
        let (client, seat) = (Client::among(self.endpoint.clone(), known), Seat(own));
        tokio::select! {
            seated = client.call_patiently(&seat) => seated,
            _ = self.replica.wait_for(|own| own.votes) => Ok(()),
        }
    }
}
