//! What passes between an agent and its supervisor: one connection for each attempt.
//!
//! After the opening, each message is a whole state, so a new agent needs no history.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use berth_net::api::steps::{Barrier, StepCall};
use berth_net::codec::Format;
use berth_sched::agent::lease::{Lease, Renewal};
use berth_sched::agent::{Launch, RuntimeControls};
use berth_sched::job::{Abort, Attempt, ResourceUse, Uid};
use berth_sched::version::{NewIn, ShownSince, Since, Version};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use uuid::Uuid;

use super::{Limits, Owner, ProcessGroupId, ProcessTracker};

/// A supervisor outlives an upgrade of its agent, so all that is said of an attempt has the version that it began in.
pub(crate) const FORMAT: Format = Format::new("supervisor's message");
const MAX_MESSAGE: u32 = 64 << 20;

/// The supervisor's first message. Until it has come, the supervisor may be about to exit. It has the first version.
#[derive(Serialize, Deserialize)]
pub struct Ready;

/// The agent's first message. Its version is that of all the rest.
#[derive(Serialize, Deserialize)]
pub enum FirstMessage {
    /// Without a plan, it takes the attempt over.
    Attach(Attempt, Option<Box<LaunchSpec>>),
    /// A call from a user or an admin. The one reply is its result, or none if the attempt is not running here.
    Step(StepCall, Option<Uid>),
    /// Every node has reached this barrier, and these are their values. There is no reply.
    Pass { attempt: Attempt, gang: Uuid, round: u32, values: Vec<(String, String)> },
    /// For every lease that it holds. There is no reply.
    Renew(#[serde(with = "NewIn::<2>")] Renewal),
}

#[derive(Serialize, Deserialize)]
pub struct LaunchSpec {
    pub(crate) attempt: Attempt,
    pub(crate) launch: Launch,
    pub(crate) owner: Owner,
    pub(crate) variables: Vec<(String, String)>,
    /// Standard output and standard error.
    pub(crate) output: [Destination; 2],
    pub(crate) tracker: ProcessTracker,
    pub(crate) kill_wait: Duration,
    pub(crate) kill_timeout: Duration,
    /// Where to leave the last [`Status`], for an agent that is not there to hear it.
    pub(crate) result: PathBuf,
    /// Those of its cgroup, in case that has to be made again.
    #[serde(with = "Since::<2>")]
    pub(crate) limits: Option<Limits>,
    #[serde(with = "Since::<2>")]
    pub(crate) lease: Option<Lease>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Destination {
    Nowhere,
    /// In the agent's own directory.
    Kept(PathBuf),
    /// By the user, with whose rights it must be opened.
    Named(PathBuf),
}

/// From the agent.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Control {
    /// `None` leaves it as it is.
    pub(crate) controls: Option<RuntimeControls>,
    /// With the time from SIGTERM to SIGKILL, if not the usual.
    pub(crate) stop: Option<Option<Duration>>,
    /// The last [`Status`] is in the attempt's record, so it needs no file of its own.
    pub(crate) has_recorded: bool,
    /// Why it is to stop, for its log.
    #[serde(with = "ShownSince::<2>")]
    pub(crate) reason: Option<String>,
}

/// From the supervisor.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub(crate) groups: Vec<ProcessGroupId>,
    /// The barriers at which its tasks wait for other nodes.
    pub(crate) fences: Vec<Barrier>,
    pub(crate) abort: Option<Abort>,
    /// Once every process is gone: the highest exit code, and what they used.
    pub(crate) ended: Option<(Option<i32>, Option<ResourceUse>)>,
    /// Whether it has given up on processes that outlast SIGKILL.
    pub(crate) is_stuck: bool,
}

impl Status {
    /// Without what a version cannot hold.
    pub(super) fn limited_to(&self, version: Version) -> Self {
        let mut status = self.clone();
        if let Some(abort) = &mut status.abort {
            abort.limit_to(version);
        }
        status
    }
}

pub(crate) async fn send(
    to: &mut (impl AsyncWrite + Unpin),
    version: Version,
    message: &impl Serialize,
) -> io::Result<()> {
    let body = FORMAT.at(version).encode(message)?;
    to.write_all(&[&(body.len() as u32).to_be_bytes()[..], &body].concat()).await
}

pub(crate) async fn receive<T: DeserializeOwned>(from: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    receive_with_version(from).await.map(|(_, message)| message)
}

pub(super) async fn receive_with_version<T: DeserializeOwned>(
    from: &mut (impl AsyncRead + Unpin),
) -> io::Result<(Version, T)> {
    let mut body = vec![0; from.read_u32().await?.min(MAX_MESSAGE) as usize];
    from.read_exact(&mut body).await?;
    let (format, message) = FORMAT.open(&body)?;
    Ok((format.version(), format.last(message)?))
}
