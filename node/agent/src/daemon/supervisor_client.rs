//! The agent's side of the connection to its supervisors: starting a supervisor, handing it tasks, and taking
//! those over after a restart.
//!
//! A node can have several supervisors during an upgrade. Each release starts its own, so an older supervisor
//! gets no more attempts, and exits when its last attempt ends.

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
use procfs::process::Process;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::watch;

use crate::supervisor::Hierarchies;
use crate::supervisor::wire::{Control, FORMAT, FirstMessage, Ready, Status, receive, send};

/// The least time that a supervisor is given to answer before it is killed. On a busy node it may be slow.
const MIN_ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The number of shorter waits that the time to answer is divided into.
const ANSWER_WAITS: u32 = 10;

/// Identifies a supervisor, and says which format version to use with it.
///
/// The default value is the supervisor for a cluster at format version 1. All releases use that same
/// supervisor, so that an agent which is rolled back still finds all its jobs.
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

    /// The file name of the supervisor's socket in the agent's directory.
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

/// Finds, starts and calls this node's supervisors.
pub(super) struct SupervisorClient {
    /// The agent's directory, which contains the supervisors' sockets.
    dir: PathBuf,
    current: Mutex<Current>,
    /// Locked while connecting to or starting a supervisor, so that two attempts do not both start one.
    starting: tokio::sync::Mutex<()>,
    /// The supervisor that has each attempt's tasks.
    supervisor_of: Mutex<BTreeMap<Attempt, SupervisorId>>,
}

/// The supervisor that gets new attempts.
#[derive(Default)]
struct Current {
    id: SupervisorId,
    /// The connection that keeps the supervisor from exiting when it has no attempts. `None` unless this
    /// agent started it.
    keep_alive: Option<net::UnixStream>,
}

/// A connection to a supervisor that has sent its greeting. The supervisor does not exit while the connection
/// is open.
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
            supervisor_of: Mutex::default(),
        }
    }

    /// Sets the cluster's format version, which decides which supervisor gets new attempts.
    pub(super) fn set_version(&self, version: Version) {
        let mut current = lock(&self.current);
        if current.id.version != version {
            *current = Current { id: SupervisorId::of_this_release(version), keep_alive: None };
        }
    }

    pub(super) fn current(&self) -> SupervisorId {
        lock(&self.current).id.clone()
    }

    /// Every supervisor that has a socket in the agent's directory, whether or not it is still running.
    pub(super) fn all(&self) -> Vec<SupervisorId> {
        let entries = fs::read_dir(&self.dir).into_iter().flatten().flatten();
        entries.filter_map(|entry| SupervisorId::from_socket(entry.file_name().to_str()?)).collect()
    }

    /// Remembers which supervisor has an attempt, for calls about its steps and barriers.
    pub(super) fn set_supervisor_of(&self, attempt: Attempt, id: SupervisorId) {
        lock(&self.supervisor_of).insert(attempt, id);
    }

    pub(super) fn forget(&self, attempt: Attempt) {
        lock(&self.supervisor_of).remove(&attempt);
    }

    /// A path to the supervisor's socket that is short enough for a socket address. It is valid only while
    /// the returned directory, if any, stays open.
    fn socket(&self, id: &SupervisorId) -> io::Result<(Option<File>, PathBuf)> {
        short_socket_path(&self.dir.join(id.socket()))
    }

    pub(super) async fn connect(&self, id: &SupervisorId) -> io::Result<Connection> {
        let (_dir, socket) = self.socket(id)?;
        let mut stream = UnixStream::connect(socket).await?;
        let Ready = receive(&mut stream).await?;
        Ok(Connection { stream, version: id.version.min(Version::NEWEST) })
    }

    async fn connect_for(&self, attempt: Attempt) -> Option<Connection> {
        let id = lock(&self.supervisor_of).get(&attempt).cloned()?;
        self.connect(&id).await.ok()
    }

    /// Forwards a client's call about a step to the supervisor that has the attempt.
    pub(super) async fn step(&self, call: StepCall, caller: Option<Uid>) -> Result<StepReply, RpcError> {
        let absent = || RpcError::unavailable("the job is not running on this node");
        let Connection { mut stream, version } = self.connect_for(call.attempt).await.ok_or_else(absent)?;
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

    /// Tells the supervisor that all nodes have reached an MPI barrier. Errors are ignored: if the supervisor
    /// has gone, the attempt is lost anyway.
    pub(super) async fn barrier_passed(
        &self,
        attempt: Attempt,
        &Barrier { gang, round, .. }: &Barrier,
        values: Vec<(String, String)>,
    ) {
        if let Some(Connection { mut stream, version }) = self.connect_for(attempt).await {
            let _ = send(&mut stream, version, &FirstMessage::BarrierPassed { attempt, gang, round, values })
                .await;
        }
    }

    /// Forwards a lease renewal. A supervisor of format version 1 has no leases, and is sent nothing.
    pub(super) async fn renew(&self, id: &SupervisorId, renewal: Renewal) {
        if id.version >= Version(2)
            && let Ok(Connection { mut stream, version }) = self.connect(id).await
        {
            let _ = send(&mut stream, version, &FirstMessage::Renew(renewal)).await;
        }
    }

    /// Kills a supervisor that is listening, but sends no greeting within `timeout` or
    /// [`MIN_ANSWER_TIMEOUT`], whichever is longer.
    pub(super) async fn kill_if_frozen(&self, id: &SupervisorId, timeout: Duration) {
        let Ok((_dir, socket)) = self.socket(id) else { return };
        let Ok(mut stream) = UnixStream::connect(socket).await else { return };
        let pid = stream.peer_cred().ok().and_then(|peer| Pid::from_raw(peer.pid()?));
        // Wait several times, so that a pause of the whole host uses up only one of the waits.
        let wait = timeout.max(MIN_ANSWER_TIMEOUT) / ANSWER_WAITS;
        for _ in 0..ANSWER_WAITS {
            if tokio::time::timeout(wait, stream.read_u8()).await.is_ok() {
                return;
            }
        }
        tracing::error!("the supervisor does not answer, so it is killed and its jobs are lost");
        // The socket of a supervisor of the first release gives the pid of the agent that started it, so
        // check what the process is.
        if let Some(pid) = pid
            && let Ok(words) = Process::new(pid.as_raw_pid()).and_then(|process| process.cmdline())
            && words == ["berth", "supervisor"]
        {
            let _ = kill_process(pid, Signal::KILL);
        }
    }

    /// Connects to a supervisor, after starting it if it is not running.
    pub(super) async fn connect_or_start(
        &self,
        id: &SupervisorId,
        cgroups: &Hierarchies,
    ) -> io::Result<Connection> {
        let _guard = self.starting.lock().await;
        match self.connect(id).await {
            Err(error) if is_absence(&error) => {}
            connected => return connected,
        }
        let (_dir, socket) = self.socket(id)?;
        let _ = fs::remove_file(&socket);
        let listener = net::UnixListener::bind(&socket)?;
        let (agent_end, supervisor_end) = net::UnixStream::pair()?;
        // `/proc/self/exe` is still this release's program after an upgrade has replaced the file on disk.
        let supervisor = Command::new("/proc/self/exe")
            .arg0("berth")
            .arg("supervisor")
            .current_dir("/")
            .stdin(OwnedFd::from(listener))
            .stdout(OwnedFd::from(supervisor_end))
            .spawn()?;
        if let Some(pid) = supervisor.id() {
            cgroups.adopt_supervisor(pid)?;
        }
        let connection = self.connect(id).await;
        let mut current = lock(&self.current);
        if current.id == *id {
            current.keep_alive = Some(agent_end);
        }
        connection
    }
}

/// Whether a failure to connect means that the supervisor is not running, or was just exiting.
fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

/// The means to tell a supervisor that an attempt's result is saved. If this is dropped without being sent,
/// the supervisor writes the result to a file for the next agent.
pub(super) struct ResultAck(OwnedWriteHalf, Version);

impl ResultAck {
    pub(super) async fn send(mut self) {
        let _ = send(&mut self.0, self.1, &Control { has_recorded: true, ..Control::default() }).await;
    }
}

/// Sends `first_message` and then each change of `control` to a supervisor, and calls `on_status` with each
/// status but the last.
///
/// Returns the last status once the tasks have ended, or an error if the connection breaks first.
pub(super) async fn attach(
    Connection { stream, version }: Connection,
    first_message: FirstMessage,
    mut control: watch::Receiver<Control>,
    mut on_status: impl FnMut(&Status),
) -> io::Result<(Status, ResultAck)> {
    let (mut from, mut to) = stream.into_split();
    send(&mut to, version, &first_message).await?;
    let send_controls = async {
        loop {
            let latest = control.borrow_and_update().clone();
            // A failed send does not end the exchange, because the last status may still be waiting to be
            // read.
            if send(&mut to, version, &latest).await.is_err() || control.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    };
    let receive_status = async {
        loop {
            match receive::<Status>(&mut from).await? {
                last if last.ended.is_some() => return Ok(last),
                status => on_status(&status),
            }
        }
    };
    let last: io::Result<Status> = tokio::select! {
        never = send_controls => never,
        last = receive_status => last,
    };
    Ok((last?, ResultAck(to, version)))
}
