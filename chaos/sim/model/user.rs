//! A user with admin rights, on the real client: submits, controls, reads, gives up and tries again.

use std::sync::Arc;
use std::time::Duration;

use berth_net::codec::Format;
use berth_net::{Call, Client, RpcError, codec, lock};
use berth_sched::allocator::Admission;
use berth_sched::job::{Conditions, Dependencies, DependencyKind, Environment, JobId, Spec, Uid};
use berth_sched::ledger::{
    ApiToken, Command, JobAction, MemberChange, NodeChange, Reply, RequestKey, Selection, TokenChange,
};
use berth_sched::request::Flags;
use berth_sched::text::units::GIB;
use tokio::time::{sleep, timeout};
use uuid::Uuid;

use super::Host;
use super::front::{AuditShards, Read, Write};
use super::network::Socket;
use super::process_run::ProcessRun;
use crate::checks::Check;
use crate::dice::{among, any_scale, millis, number, one_in, pick};
use crate::world::{World, true_time};
use crate::{dice, trace};

const PAYLOAD: Format = Format::new("request");

pub(super) fn client(world: &Arc<World>) -> Client {
    Client::over(Socket::new(world, Host::Client, ProcessRun::default()), &world.setup.outside)
}

/// A job to submit.
#[derive(Clone, Default)]
pub(crate) struct NewJob {
    pub(crate) flags: Flags,
    pub(crate) spec: Spec,
    /// How long its first attempt works, if not for a random time.
    pub(crate) millis: Option<u64>,
}

#[derive(Clone)]
pub(crate) struct User {
    world: Arc<World>,
    uid: Uid,
    client: Client,
}

impl User {
    pub(crate) fn new(world: &Arc<World>, uid: Uid) -> Self {
        Self { world: world.clone(), uid, client: client(world) }
    }

    /// Until the faults stop.
    pub(crate) async fn work(self) {
        let mut jobs = Vec::new();
        let mut submissions = Vec::<Write>::new();
        while !self.world.is_calm() {
            sleep(any_scale(16..=500)).await;
            let recent = among(jobs.iter().rev().take(3).copied());
            match (number(0..=19), recent, among(&submissions)) {
                (0..=2, Some(job), _) => _ = self.ask(self.control(job)).await,
                (3, ..) => _ = self.ask(self.maintenance()).await,
                (4..=5, _, Some(old)) => _ = self.write(old).await,
                (6, _, Some(Write(key, _))) => _ = self.write(&self.request(key.id, Command::Tick)).await,
                (7..=9, ..) => self.read().await,
                (10, ..) => self.audit_shards().await,
                _ => {
                    let Some(command) = self.submission(recent) else { continue };
                    let write = self.request(dice::uuid(), command);
                    if let Some(Reply::Submitted(job)) = self.write(&write).await {
                        jobs.push(job);
                        submissions.push(write);
                    }
                }
            }
        }
    }

    fn request(&self, id: Uuid, command: Command) -> Write {
        let digest = codec::digest(&PAYLOAD.encode_lowest(&command).unwrap());
        Write(RequestKey { user: self.uid, id, digest }, command)
    }

    /// Now and then as one who interrupts a command and types it again.
    async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, RpcError> {
        if one_in(5)
            && let Ok(reply) = timeout(any_scale(1..=30), self.client.call_patiently(call)).await
        {
            return reply;
        }
        self.client.call_patiently(call).await
    }

    async fn write(&self, write: &Write) -> Option<Reply> {
        let known = lock(&self.world.checker).history.committed();
        let answer = self.call(write).await;
        trace::event(format!("user {} is told {answer:?}", self.uid.0));
        lock(&self.world.checker).history.answered(write.0, known, &answer);
        answer.ok().map(|(_, reply)| reply)
    }

    pub(crate) async fn ask(&self, command: Command) -> Option<Reply> {
        self.write(&self.request(dice::uuid(), command)).await
    }

    async fn read(&self) {
        let known = lock(&self.world.checker).history.committed();
        match self.call(&Read).await {
            Ok(index) if index >= known => trace::count("reads"),
            stale => trace::fail(Check::Deposed, format!("a read after entry {known} got {stale:?}")),
        }
    }

    pub(crate) async fn audit_shards(&self) {
        match self.call(&AuditShards).await {
            Ok(differences) if differences.is_empty() => trace::count("audits of the shards"),
            found => trace::fail(Check::Sharding, format!("the shards differ from the ledger: {found:?}")),
        }
    }

    fn control(&self, job: JobId) -> Command {
        let verb = pick([
            JobAction::Cancel,
            JobAction::Cancel,
            JobAction::Requeue,
            JobAction::Hold,
            JobAction::Release,
        ]);
        let jobs = Selection::These(vec![job.into()]);
        if one_in(3) {
            return Command::AdminControl { user: Uid(0), jobs, verb };
        }
        Command::Control { user: self.uid, jobs, verb }
    }

    fn maintenance(&self) -> Command {
        let mut nodes = Vec::from_iter(self.world.nodes.iter().map(|node| node.name.clone()));
        let quarantined = among(lock(&self.world.checker).book.quarantined());
        let name = among(nodes.clone()).expect("there are nodes");
        match (number(0..=6), quarantined) {
            (0..=1, Some(job)) => Command::FreeQuarantined { user: self.uid, job },
            (0, _) => {
                Command::Drain { nodes: among(nodes.drain(..)).into_iter().collect(), reason: "work".into() }
            }
            (4, _) if self.world.setup.harms_nodes => pick([
                Command::Nodes(NodeChange::Dead(vec![name.clone()])),
                Command::Nodes(NodeChange::Shortfall(name, one_in(2).then(|| "a GPU is missing".into()))),
            ]),
            (5, _) => self.change_of_trust(),
            _ => Command::Undrain(nodes),
        }
    }

    /// These matter to no job here, but every replica must agree on them.
    fn change_of_trust(&self) -> Command {
        let expires = true_time().after(Some(millis(0..=5000)));
        let token = ApiToken {
            name: String::new(),
            user: self.uid,
            is_admin: true,
            created: true_time(),
            expires,
            maker: one_in(2).then(|| "ada".into()),
        };
        pick([
            Command::Members(MemberChange::Record("a node joined".into())),
            Command::Members(MemberChange::UseToken((number(0..=1).to_string(), dice::uuid()))),
            Command::Members(MemberChange::NameAdmin("ada".into())),
            Command::Members(MemberChange::RevokeAdmin("ada".into())),
            Command::Members(MemberChange::Trust((number(0..=1), vec![vec![1], vec![2]]))),
            Command::Tokens(TokenChange::Create(dice::uuid().into_bytes(), token)),
            Command::Tokens(TokenChange::Renew { id: 1, caller: None, expires }),
        ])
    }

    fn submission(&self, earlier: Option<JobId>) -> Option<Command> {
        let flags = Flags {
            nodes: Some(pick([1, 1, 2, 2, 3])),
            cores: pick([1, 1, 2]),
            gpus: one_in(4).into(),
            memory: pick([0, 0, 1, 3]) * GIB,
            ssd: pick([0, 10, 30, 50]) * GIB,
            exclusive: one_in(5),
            ..Flags::default()
        };
        let spec = Spec {
            limit: pick([None, Some(500), Some(3000), Some(60_000)]).map(Duration::from_millis),
            urgency: pick([8, 16, 16, 24]),
            requeue: one_in(2),
            // It is refused before the upgrade.
            comment: one_in(6).then(|| "new".into()),
            ..Spec::default()
        };
        let after = |job: JobId| {
            (pick([DependencyKind::Start, DependencyKind::Success, DependencyKind::End]), job.into())
        };
        let conditions = Conditions {
            hold: one_in(20),
            dependencies: Dependencies(earlier.filter(|_| one_in(8)).map(after).into_iter().collect()),
            begin: one_in(12).then(|| true_time().after(Some(millis(0..=1000)))),
            array: one_in(12).then(|| pick(["0-1", "1-3%2"]).into()),
        };
        self.submit(NewJob { flags, spec, millis: None }, conditions)
    }

    pub(crate) async fn submit_whole_machine(&self) {
        let machine = self.world.setup.machine;
        let ssd = machine.ssd * u64::from(machine.racks) / u64::from(machine.nodes);
        let flags = Flags { nodes: Some(machine.nodes), ssd, exclusive: true, ..Flags::default() };
        self.submit_job(NewJob { flags, ..NewJob::default() }).await;
    }

    pub(crate) async fn submit_job(&self, job: NewJob) -> JobId {
        let command = self.submit(job, Conditions::default()).expect("it fits");
        let Some(Reply::Submitted(job)) = self.ask(command).await else { panic!("a job was refused") };
        job
    }

    /// `None` if the job could never run.
    fn submit(&self, NewJob { flags, spec, millis }: NewJob, conditions: Conditions) -> Option<Command> {
        let graph = &self.world.setup.graph;
        let request = Arc::new(flags.request(graph).ok()?);
        let command = ["work".to_owned()].into_iter().chain(millis.map(|millis| millis.to_string()));
        let tasks = vec![flags.task(command.collect())];
        let queues = lock(&self.world.queues).clone();
        let spec = Admission::new(graph.clone()).admit(Spec { request, tasks, ..spec }, &queues).ok()?;
        let mut environment = Environment::default();
        environment.push(b"TASTE", pick([b"sweet", b"salty"]));
        Some(Command::Submit {
            user: self.uid,
            spec: spec.into(),
            conditions,
            environment: environment.into(),
        })
    }
}
