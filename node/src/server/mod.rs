//! A server: one replica of the ledger, its actors, and the calls that it answers.

mod audit;
mod census;
mod clients;
mod members;
mod queue_views;
pub(crate) mod rights;
mod submit;
mod views;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use berth_actors::Actors;
use berth_net::api::*;
use berth_net::config::{Certificates, Member};
use berth_net::joining::{Declare, Expel, Invite, Join, Renew, Seat, ShowRoster};
use berth_net::{
    Authority, Badge, Call, Client, Dialer, Endpoint, Fault, Incoming, KnownServers, Responded, Role,
};
use berth_raft::Replica;
use berth_sched::machine::Machine;
use rustix::process::Signal;
use tokio::runtime::{Builder, Handle};
use tokio::signal::unix::{SignalKind, signal};

use self::audit::ShowCheckpoint;
use self::clients::PAGE;
use crate::cli::read_graph;
use crate::daemon::{Daemon, StopSignals};
use crate::renewal;

/// How long a server that has a vote may take to hear so.
const FIRST_NEWS: Duration = Duration::from_secs(30);

struct Server {
    replica: Replica,
    actors: Actors,
    endpoint: Endpoint,
    authority: Option<Authority>,
    certificates: Certificates,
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
    let (own, mark) = (Member { id, address }, config.credentials.with_extension("used"));
    let lost = || {
        let dir = daemon.dir.display();
        anyhow!(
            "{dir} is empty, but server {id} has held the log before; put its data back, or run `berth cluster remove {id}` and join again"
        )
    };
    // With nobody to ask, a founder would otherwise found its cluster a second time.
    if mark.exists() && daemon.dir.read_dir()?.next().is_none() {
        return Err(lost());
    }
    let authority = config.authority.as_deref().map(Authority::load).transpose()?;
    let graph = config.resources.as_deref().map(|path| read_graph(path, &Default::default())).transpose()?;
    graph.iter().try_for_each(|graph| graph.check_node_names()).map_err(anyhow::Error::msg)?;
    let endpoint = Endpoint::listen(&daemon.credentials, daemon.listen_address(&own.address)?)?;
    let opened = Replica::open(id, &daemon.dir, &config, endpoint.clone()).await;
    let replica = opened.with_context(|| format!("cannot open {}", daemon.dir.display()))?;
    let inventory = graph.map(|graph| graph.inventory().clone());
    let actors = matching.spawn(Actors::start(replica.clone(), config.clone(), inventory)).await??;
    tracing::info!(id, address = own.address, "server started");

    let server = Arc::new(Server {
        replica,
        actors,
        endpoint,
        authority,
        certificates: config.certificates,
        empty_machine: Mutex::default(),
    });
    let answering = server.clone();
    tokio::spawn(server.endpoint.clone().serve(move |incoming| answering.clone().answer(incoming)));
    tokio::spawn(server.actors.clone().relay());
    if let Some(authority) = server.authority.clone() {
        let lifetime = config.certificates.lifetime;
        let issue = move |badge: Badge, key| {
            std::future::ready(authority.sign(&badge.lasting(lifetime), &key).map_err(Into::into))
        };
        tokio::spawn(renewal::keep_fresh(daemon, server.endpoint.clone(), issue));
    }
    let known = KnownServers::of(&config);
    let belong = async {
        if !server.replica.standing().votes {
            server.take_seat(own, known.clone()).await?;
            let seated = tokio::time::timeout(FIRST_NEWS, server.replica.wait_for(|own| own.votes)).await;
            seated.map_err(|_| lost())?;
        }
        let _ = std::fs::write(&mark, "");
        loop {
            server.replica.wait_for(|own| own.votes && server.servers() != known.get()).await;
            known.replace(server.servers());
        }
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
    /// A server that has joined asks for its vote itself. A founder has it within moments.
    async fn take_seat(&self, own: Member, known: KnownServers) -> Result<(), Fault> {
        let (client, seat) = (Client::among(self.endpoint.clone(), known), Seat(own));
        tokio::select! {
            seated = client.call_patiently(&seat) => seated,
            _ = self.replica.wait_for(|own| own.votes) => Ok(()),
        }
    }

    /// This server may be behind the one that let a node in, so only the leader's refusal of a node is final.
    async fn admit_caller(&self, incoming: &Incoming) -> Result<(), Fault> {
        let (badge, method) = (incoming.badge(), incoming.method());
        match badge.role {
            Role::Admin => return Ok(()),
            // This is how a server learns that it has been removed.
            Role::Server(_) if method == "raft.locate" => return Ok(()),
            _ => self.replica.read(|ledger| rights::check_member(ledger.members(), badge))?,
        }
        let check = || self.replica.read(|ledger| rights::check_caller(ledger, badge));
        if method == Probe::METHOD || check().is_ok() {
            return Ok(());
        }
        self.replica.catch_up().await.and_then(|()| check())
    }

    async fn answer(self: Arc<Self>, incoming: Incoming) -> Responded {
        if let Err(fault) = self.admit_caller(&incoming).await {
            return fault.into();
        }
        let asker = incoming.user();
        match incoming.method() {
            Probe::METHOD => incoming.answer(|call| self.probe(call)).await,
            Submit::METHOD => incoming.answer(|call| self.submit(asker, call)).await,
            DryRun::METHOD => incoming.answer(|call| self.dry_run(asker, call)).await,
            Why::METHOD => incoming.answer(|call| self.why(call)).await,
            Control::METHOD => incoming.answer(|call| self.control(asker, call)).await,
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
            TakeCensus::METHOD => {
                incoming.answer(async |TakeCensus| Ok(self.replica.read(census::take))).await
            }
            ShowCost::METHOD => incoming.answer(async |ShowCost| Ok(census::cost())).await,
            Audit::METHOD => incoming.answer(|Audit| self.audit()).await,
            ShowCheckpoint::METHOD => incoming.answer(|call| self.show_checkpoint(call)).await,
            Invite::METHOD => incoming.answer(|call| self.invite(call)).await,
            Join::METHOD => {
                let token = incoming.badge().clone();
                incoming.answer(|call| self.join(token, call)).await
            }
            Renew::METHOD => {
                let badge = incoming.badge().clone();
                incoming.answer(async |call| self.renew(badge, call)).await
            }
            Declare::METHOD => incoming.answer(|call| self.declare(call)).await,
            Seat::METHOD => incoming.answer(|call| self.seat(call)).await,
            Expel::METHOD => incoming.answer(|call| self.expel(call)).await,
            ShowRoster::METHOD => incoming.answer(async |ShowRoster| Ok(self.roster())).await,
            _ => self.actors.answer(incoming).await,
        }
    }
}
