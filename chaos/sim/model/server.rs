//! Servers: the real replica and actors, on a modelled disk.
//!
//! Their tasks cannot be killed from outside. A crash instead parts them from the disk, the network and the checks,
//! all in one instant, and what is left winds down unseen.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use berth_actors::Actors;
use berth_net::{ServerId, lock};
use berth_raft::{Applied, ModelDisk, Replica};
use berth_sched::ledger::{Command, Entry};

use super::Host;
use super::front::Front;
use super::network::Socket;
use super::process_run::ProcessRun;
use crate::checks::Check;
use crate::faults::TriggerPoint;
use crate::world::World;
use crate::{checks, dice, trace};

/// How long a supervisor such as systemd takes to start a server that has exited.
const RESTART: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Servers(BTreeMap<ServerId, Server>);

#[derive(Default)]
struct Server {
    disk: ModelDisk,
    life: Option<ProcessRun>,
    /// Once it has started.
    front: Option<Arc<Front>>,
    /// Whether its removal has been asked for, and whether it is never to start again.
    is_leaving: bool,
    is_retired: bool,
}

impl Servers {
    pub(super) fn listener(&self, id: ServerId) -> Option<(ProcessRun, Arc<Front>)> {
        self.0.get(&id).and_then(|server| server.life.clone().zip(server.front.clone()))
    }

    pub(crate) fn ids(&self) -> Vec<ServerId> {
        self.0.keys().copied().collect()
    }

    pub(crate) fn disk(&self, id: ServerId) -> Option<&ModelDisk> {
        self.0.get(&id).map(|server| &server.disk)
    }

    /// Whether each runs, has the inventory, and has no damage.
    pub(crate) fn are_whole(&self) -> bool {
        let is_set_up = |front: &Arc<Front>| front.replica.read(|ledger| ledger.graph().is_ok());
        self.0.values().all(|server| server.front.as_ref().is_some_and(is_set_up) && server.disk.is_whole())
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = &Replica> {
        self.0.values().filter_map(|server| Some(&server.front.as_ref()?.replica))
    }

    pub(super) fn expect_to_leave(&mut self, id: ServerId) {
        self.0.entry(id).and_modify(|server| server.is_leaving = true);
    }

    pub(super) fn retire(&mut self, id: ServerId) {
        self.0.entry(id).and_modify(|server| server.is_retired = true);
    }
}

impl World {
    /// The running server that led last, as far as it knows.
    pub(crate) fn leader(&self) -> Option<Replica> {
        let servers = lock(&self.servers);
        let claimants = servers.running().filter(|replica| replica.status().leader == Some(replica.id()));
        claimants.max_by_key(|replica| replica.status().term).cloned()
    }

    pub(crate) fn add_server(self: &Arc<Self>, id: ServerId) {
        lock(&self.servers).0.insert(id, Server::default());
        self.start_server(id);
    }

    /// Unless it runs already, or is retired.
    pub(crate) fn start_server(self: &Arc<Self>, id: ServerId) {
        let mut servers = lock(&self.servers);
        let Some(server) = servers.0.get_mut(&id).filter(|own| own.life.is_none() && !own.is_retired) else {
            return;
        };
        trace::event(format!("server {id} starts"));
        let process_run = server.life.insert(ProcessRun::default()).clone();
        server.disk.set_delay(dice::any_scale(1..=12));
        let socket = Socket::new(self, Host::Server(id), process_run);
        tokio::spawn(Process { id, socket }.run(server.disk.clone()));
    }

    /// Cuts its power, which loses some or all of its unsynced writes. Tells whether it was running.
    pub(crate) fn crash_server(&self, id: ServerId) -> bool {
        let mut servers = lock(&self.servers);
        let Some(server) = servers.0.get_mut(&id).filter(|server| server.life.is_some()) else {
            return false;
        };
        let unsynced = server.disk.unsynced() as u64;
        let lost = if dice::one_in(2) { unsynced } else { dice::number(0..=unsynced) };
        server.life.take().inspect(|process_run| process_run.end());
        (server.front, server.disk) = (None, server.disk.after_power_cut((unsynced - lost) as usize));
        trace::event(format!("server {id} crashes, and loses {lost} of {unsynced} unsynced writes"));
        trace::count("server crashes");
        trace::add("unsynced writes lost", lost);
        true
    }

    /// As on SIGTERM.
    pub(crate) async fn stop_server(&self, id: ServerId) {
        let Some((_, front)) = lock(&self.servers).listener(id) else { return };
        trace::event(format!("server {id} is told to stop"));
        front.replica.shut_down().await;
    }
}

#[derive(Clone)]
struct Process {
    id: ServerId,
    socket: Socket,
}

impl Process {
    async fn run(self, disk: ModelDisk) {
        let id = self.id;
        let Socket { world, life: process_run, .. } = &self.socket;
        let logging = self.clone();
        let snapshotting = self.clone();
        let applying = self.clone();
        disk.watch(move |entry| logging.logs(entry), move || snapshotting.reach(TriggerPoint::Snapshot));
        let next = AtomicU64::new(0);
        let witness = move |applied: Applied<'_>| applying.applies(&applied, &next);
        let config = &world.setup.config;
        let newest = self.socket.newest;
        let replica =
            Replica::simulate(id, &disk, config, self.socket.clone(), dice::any(), newest, witness).await;
        let exit = match &replica {
            Ok(replica) => process_run.run(self.serve(replica.clone())).await,
            Err(error) => {
                process_run.run(async { Some(error.to_string()).filter(|why| !is_disk_full(why)) }).await
            }
        };
        if let Some(complaint) = exit {
            let is_leaving = lock(&world.servers).0[&id].is_leaving;
            if let Some(why) = complaint.filter(|why| !is_leaving || !why.contains("no longer in the group"))
            {
                trace::fail(Check::Running, format!("server {id} exits: {why}"));
            }
            world.crash_server(id);
            let world = world.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RESTART).await;
                world.start_server(id);
            });
        }
        if let Ok(replica) = replica {
            replica.shut_down().await;
        }
    }

    /// Returns when the server would exit, with its complaint unless it was told to.
    async fn serve(&self, replica: Replica) -> Option<String> {
        let Socket { world, life: process_run, .. } = &self.socket;
        let config = world.setup.config.clone();
        let inventory = world.setup.graph.inventory().clone();
        let actors = Actors::start(replica.clone(), config, Some(inventory)).await.expect("the actors start");
        process_run.spawn(actors.clone().relay());
        let front = Arc::new(Front {
            replica: replica.clone(),
            actors,
            servers: world.setup.outside.servers.clone(),
        });
        lock(&world.servers).0.entry(self.id).and_modify(|server| server.front = Some(front));
        tokio::select! {
            why = replica.stopped() => Some(why).filter(|why| why != "it was shut down"),
            true = replica.has_lost_its_log() => Some("it says that it has lost its log".into()),
        }
    }

    fn reach(&self, step: TriggerPoint) {
        if !self.socket.life.is_over() {
            self.socket.world.reach(step, Some(self.id), None);
        }
    }

    /// The entry is written, but neither synced nor committed.
    fn logs(&self, entry: &Entry) {
        match entry.command {
            Command::Submit { .. } => self.reach(TriggerPoint::Submit),
            Command::Grant(_) => self.reach(TriggerPoint::Grant),
            Command::Preempt(_) => self.reach(TriggerPoint::Preemption),
            Command::Upgrade(_) => self.reach(TriggerPoint::Upgrade),
            _ => {}
        }
    }

    fn applies(&self, applied: &Applied<'_>, next: &AtomicU64) {
        if self.socket.life.is_over() {
            return;
        }
        let is_restored =
            applied.part == 0 && next.swap(applied.index + 1, Ordering::Relaxed) != applied.index;
        for (step, node) in checks::on_apply(&self.socket.world, self.id, applied, is_restored) {
            self.socket.world.reach(step, Some(self.id), node);
        }
    }
}

/// A server that starts on a full disk may exit, as the manual says. openraft passes on only the error's text.
fn is_disk_full(why: &str) -> bool {
    why.contains(&std::io::ErrorKind::StorageFull.to_string())
}
