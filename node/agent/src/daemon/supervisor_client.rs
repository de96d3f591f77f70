//! The agent's side of its supervisors: starting one, handing it tasks, and taking them over again.
//!
//! Each release has its own supervisor, so that an older one gets no more attempts, and exits after its last.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, io};

use berth_net::api::steps::{Barrier, StepCall, StepReply};
use berth_net::codec::CodecError;
use berth_net::{RpcError, lock, short_socket_path};
use berth_sched::agent::lease::Renewal;
use berth_sched::job::{Attempt, Uid};
use berth_sched::version::Version;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::watch;

use crate::supervisor::Hierarchies;
use crate::supervisor::wire::{Control, FORMAT, FirstMessage, Ready, Status, receive, send};

/// A supervisor on a busy node may be slow, so it has at least this long to answer.
const LEAST_PATIENCE: Duration = Duration::from_secs(10);
const PATIENCE_STEPS: u32 = 10;

/// Says which supervisor has an attempt, and in which format version to speak to it.
///
/// The default serves a cluster at version 1. Every release shares it, so that an agent which is rolled back finds
/// all its jobs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct SupervisorId {
    version: Version,
    release: String,
}

impl SupervisorId {
    fn of_this_release(version: Version) -> Self {
        if version == Version::FIRST {
            return Self::default();
        }
        Self { version, release: env!("CARGO_PKG_VERSION").into() }
    }

    pub(super) fn version(&self) -> Version {
        self.version
    }

    fn socket(&self) -> String {
        if self.version == Version::FIRST {
            return "supervisor.sock".into();
        }
        format!("supervisor-{}-{}.sock", self.version, self.release)
    }

    fn from_socket(name: &str) -> Option<Self> {
        if name == Self::default().socket() {
            return Some(Self::default());
        }
        let (version, release) = name.strip_prefix("supervisor-")?.strip_suffix(".sock")?.split_once('-')?;
        Some(Self { version: Version(version.parse().ok()?), release: release.into() })
    }
}

pub(super) struct SupervisorClient {
    dir: PathBuf,
    current: Mutex<Current>,
    /// Held while one is being started.
    starting: tokio::sync::Mutex<()>,
    /// Where each attempt's tasks are.
    hosts: Mutex<BTreeMap<Attempt, SupervisorId>>,
}

/// The supervisor that gets new attempts.
#[derive(Default)]
struct Current {
    id: SupervisorId,
    /// If this agent started it, it stays for as long as this is open.
    line: Option<net::UnixStream>,
}

/// A supervisor that has answered stays for as long as the connection does.
pub(super) struct Connection {
    stream: UnixStream,
    version: Version,
}

impl SupervisorClient {
    pub(super) fn of(dir: &Path) -> Self {
        Self {
            dir: dir.into(),
            current: Mutex::default(),
            starting: Default::default(),
            hosts: Mutex::default(),
        }
    }

    /// Follows the cluster's format version.
    pub(super) fn set_version(&self, version: Version) {
        let mut current = lock(&self.current);
        if current.id.version != version {
            *current = Current { id: SupervisorId::of_this_release(version), line: None };
        }
    }

    pub(super) fn current(&self) -> SupervisorId {
        lock(&self.current).id.clone()
    }

    /// Each that has a socket here, whether or not it still runs.
    pub(super) fn all(&self) -> Vec<SupervisorId> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| SupervisorId::from_socket(entry.file_name().to_str()?)).collect()
    }

    pub(super) fn set_host(&self, attempt: Attempt, id: SupervisorId) {
        lock(&self.hosts).insert(attempt, id);
    }

    pub(super) fn forget(&self, attempt: Attempt) {
        lock(&self.hosts).remove(&attempt);
    }

    fn socket(&self, id: &SupervisorId) -> io::Result<(Option<File>, PathBuf)> {
        short_socket_path(&self.dir.join(id.socket()))
    }

    pub(super) async fn connect(&self, id: &SupervisorId) -> io::Result<Connection> {
        let (_dir, socket) = self.socket(id)?;
        let mut stream = UnixStream::connect(socket).await?;
        let Ready = receive(&mut stream).await?;
        Ok(Connection { stream, version: id.version.min(Version::NEWEST) })
    }

    async fn connect_to_host(&self, attempt: Attempt) -> Option<Connection> {
        let id = lock(&self.hosts).get(&attempt).cloned()?;
        self.connect(&id).await.ok()
    }

    pub(super) async fn step(&self, call: StepCall, caller: Option<Uid>) -> Result<StepReply, RpcError> {
        let absent = || RpcError::unavailable("the job is not running on this node");
        let Connection { mut stream, version } =
            self.connect_to_host(call.attempt).await.ok_or_else(absent)?;
        let first_message = FirstMessage::Step(call, caller);
        if let Err(CodecError::NeedsVersion { .. }) = FORMAT.at(version).size(&first_message) {
            let why =
                "the job started before the cluster's upgrade, so its steps cannot use what is new since";
            return Err(RpcError::Refused(why.into()));
        }
        send(&mut stream, version, &first_message).await.map_err(|_| absent())?;
        let reply = receive::<Option<Result<StepReply, RpcError>>>(&mut stream).await;
        reply.ok().flatten().ok_or_else(absent)?
    }

    /// If the supervisor has gone, so have the tasks that waited.
    pub(super) async fn pass(
        &self,
        attempt: Attempt,
        &Barrier { gang, round, .. }: &Barrier,
        values: Vec<(String, String)>,
    ) {
        if let Some(Connection { mut stream, version }) = self.connect_to_host(attempt).await {
            let _ = send(&mut stream, version, &FirstMessage::Pass { attempt, gang, round, values }).await;
        }
    }

    pub(super) async fn renew(&self, id: &SupervisorId, renewal: Renewal) {
        if id.version >= Version(2)
            && let Ok(Connection { mut stream, version }) = self.connect(id).await
        {
            let _ = send(&mut stream, version, &FirstMessage::Renew(renewal)).await;
        }
    }

    /// Kills a supervisor that is there, but does not answer in time.
    pub(super) async fn kill_if_frozen(&self, id: &SupervisorId, timeout: Duration) {
        let Ok((_dir, socket)) = self.socket(id) else { return };
        let Ok(mut stream) = UnixStream::connect(socket).await else { return };
        let pid = stream.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
        // It waits in steps, so that a pause of the whole host counts as one step.
        for _ in 0..PATIENCE_STEPS {
            if tokio::time::timeout(timeout.max(LEAST_PATIENCE) / PATIENCE_STEPS, stream.read_u8())
                .await
                .is_ok()
            {
                return;
            }
        }
        // One of the first release gives the pid of the agent that started it.
        let is_supervisor = |pid: &Pid| {
            fs::read(format!("/proc/{}/cmdline", pid.as_raw_pid()))
                .is_ok_and(|words| words == b"berth\0supervisor\0")
        };
        tracing::error!("the supervisor does not answer, so it is killed and its jobs are lost");
        if let Some(pid) = pid.filter(is_supervisor) {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    pub(super) async fn connect_or_start(
        &self,
        id: &SupervisorId,
        cgroups: &Hierarchies,
    ) -> io::Result<Connection> {
        let _turn = self.starting.lock().await;
        match self.connect(id).await {
            Err(error) if is_absence(&error) => {}
            connected => return connected,
        }
        let (_dir, socket) = self.socket(id)?;
        let _ = fs::remove_file(&socket);
        let listener = net::UnixListener::bind(&socket)?;
        let (ours, theirs) = net::UnixStream::pair()?;
        // This path still names the running program after an upgrade has replaced its file.
        let supervisor = Command::new("/proc/self/exe")
            .arg0("berth")
            .arg("supervisor")
            .current_dir("/")
            .stdin(OwnedFd::from(listener))
            .stdout(OwnedFd::from(theirs))
            .spawn()?;
        supervisor.id().map_or(Ok(()), |pid| cgroups.adopt_supervisor(pid))?;
        let connection = self.connect(id).await;
        let mut current = lock(&self.current);
        if current.id == *id {
            current.line = Some(ours);
        }
        connection
    }
}

fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

/// If this is dropped unsigned, the supervisor leaves the result in a file for the next agent.
pub(super) struct ResultAck(OwnedWriteHalf, Version);

impl ResultAck {
    pub(super) async fn sign(mut self) {
        let _ = send(&mut self.0, self.1, &Control { has_recorded: true, ..Control::default() }).await;
    }
}

/// Passes controls one way and each status the other, until the tasks have ended or the supervisor has.
pub(super) async fn attach(
    Connection { stream, version }: Connection,
    first_message: FirstMessage,
    mut control: watch::Receiver<Control>,
    mut hear: impl FnMut(&Status),
) -> io::Result<(Status, ResultAck)> {
    let (mut from, mut to) = stream.into_split();
    send(&mut to, version, &first_message).await?;
    let steer = async {
        loop {
            let latest = control.borrow_and_update().clone();
            // The last status may still be there to read.
            if send(&mut to, version, &latest).await.is_err() || control.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    };
    let listen = async {
        loop {
            match receive::<Status>(&mut from).await? {
                last if last.ended.is_some() => return Ok(last),
                status => hear(&status),
            }
        }
    };
    let last: io::Result<Status> = tokio::select! {
        never = steer => never,
        last = listen => last,
    };
    Ok((last?, ResultAck(to, version)))
}
