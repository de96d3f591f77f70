//! A server: one replica of the ledger, its actors, and the calls that it answers.

mod audit;
mod clients;
mod queue_views;
mod submit;
mod views;

use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, anyhow, bail};
use berth_actors::Actors;
use berth_net::api::*;
use berth_net::{Call, Dialer, Endpoint, Incoming, Responded, Role};
use berth_raft::Replica;
use berth_sched::machine::Machine;
use tokio::runtime::{Builder, Handle};

use self::audit::ShowCheckpoint;
use self::clients::PAGE;
use crate::cli::read_graph;
use crate::daemon::{Daemon, StopSignals};

struct Server {
    replica: Replica,
    actors: Actors,
    endpoint: Endpoint,
    /// For telling whether a job could ever run.
    empty_machine: Mutex<Option<Arc<Machine>>>,
}

pub(crate) fn run(daemon: &Daemon) -> Result<()> {
    // Matching can keep a thread busy for long enough to cause an election, so Raft never shares one with it.
    let runtime = |name| Builder::new_multi_thread().thread_name(name).enable_all().build();
    let (network, matching) = (runtime("network")?, runtime("actors")?);
    let result = network.block_on(serve(daemon, matching.handle()));
    matching.shutdown_background();
    network.shutdown_background();
    result
}

async fn serve(daemon: &Daemon, matching: &Handle) -> Result<()> {
    let (config, mut signals) = (daemon.config.clone(), StopSignals::listen()?);
    let &Role::Server(id) = daemon.credentials.role() else {
        bail!(
            "{} belongs to {}; a server needs a server's",
            config.credentials.display(),
            daemon.credentials.role()
        );
    };
    let own = config.servers.iter().find(|server| server.id == id);
    let own =
        own.with_context(|| format!("the certificate is for server {id}, which `servers` does not list"))?;
    let graph = config.resources.as_deref().map(|path| read_graph(path, &Default::default())).transpose()?;
    graph.iter().try_for_each(|graph| graph.check_node_names()).map_err(anyhow::Error::msg)?;
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address(&own.address)?)?;
    let opened = Replica::open(id, &daemon.dir, &config, endpoint.clone()).await;
    let replica = opened.with_context(|| format!("cannot open {}", daemon.dir.display()))?;
    let inventory = graph.map(|graph| graph.inventory().clone());
    let actors = matching.spawn(Actors::start(replica.clone(), config.clone(), inventory)).await??;
    tracing::info!(id, address = own.address, "server started");

    let server = Arc::new(Server { replica, actors, endpoint, empty_machine: Mutex::default() });
    let answering = server.clone();
    tokio::spawn(server.endpoint.clone().serve(move |incoming| answering.clone().answer(incoming)));
    tokio::spawn(server.actors.clone().relay());
    let result = tokio::select! {
        why = server.replica.stopped() => Err(anyhow!("Raft has stopped: {why}")),
        true = server.replica.has_lost_its_log() => Err(anyhow!(
            "{} is empty, but server {id} has held the log before; put its data back", daemon.dir.display()
        )),
        _ = signals.next() => Ok(()),
    };
    server.replica.shut_down().await;
    server.endpoint.close();
    result
}

impl Server {
    async fn answer(self: Arc<Self>, incoming: Incoming) -> Responded {
        match incoming.method() {
            Probe::METHOD => incoming.answer(|call| self.probe(call)).await,
            Submit::METHOD => incoming.answer(|call| self.submit(call)).await,
            DryRun::METHOD => incoming.answer(|call| self.dry_run(call)).await,
            Why::METHOD => incoming.answer(|call| self.why(call)).await,
            Control::METHOD => incoming.answer(|call| self.control(call)).await,
            ListJobs::METHOD => incoming.answer(|call| self.list_jobs(call)).await,
            ShowJob::METHOD => incoming.answer(|call| self.show_job(call)).await,
            ListNodes::METHOD => incoming.answer(|ListNodes| self.list_nodes()).await,
            ListResources::METHOD => incoming.answer(|ListResources| self.read(views::resources)).await,
            ListQuarantine::METHOD => incoming.answer(|ListQuarantine| self.read(views::quarantine)).await,
            ListQueues::METHOD => incoming.answer(|ListQueues| self.read(queue_views::queues)).await,
            ShowSettings::METHOD => incoming.answer(|ShowSettings| self.read(queue_views::settings)).await,
            ListAccounts::METHOD => incoming.answer(|ListAccounts| self.read(queue_views::accounts)).await,
            ListReservations::METHOD => {
                incoming.answer(|ListReservations| self.read(queue_views::reservations)).await
            }
            ListForeign::METHOD => {
                let page = |after: Option<String>| {
                    move |ledger: &_| queue_views::foreign(ledger, after.as_deref(), PAGE)
                };
                incoming.answer(|ListForeign { after }| self.read(page(after))).await
            }
            Draw::METHOD => {
                incoming.answer(|Draw(drawing)| self.read(move |ledger| ledger.draw(drawing))).await
            }
            ShowGrant::METHOD => {
                incoming
                    .answer(|ShowGrant(job, format)| {
                        self.read(move |ledger| ledger.write_grant(ledger.resolve(job)?, format))
                    })
                    .await
            }
            Audit::METHOD => incoming.answer(|Audit| self.audit()).await,
            ShowCheckpoint::METHOD => incoming.answer(|call| self.show_checkpoint(call)).await,
            _ => self.actors.answer(incoming).await,
        }
    }
}
