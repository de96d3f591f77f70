//! The parent of a node's tasks. It is a process apart from the agent, so that jobs outlive that.
//!
//! The agent starts it with a listening socket as its standard input, and a line to itself as its
//! standard output. It exits once that line has closed and it has nothing left to look after.

mod cgroup;
mod devices;
mod lease;
mod output;
mod owner;
mod pipes;
mod pmi;
mod process;
mod process_tracker;
mod rlimits;
mod spawn;
mod step;
mod tasks;
mod variables;
pub mod wire;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex};

use berth_net::api::steps::StepCall;
use berth_net::lock;
use berth_sched::job::Attempt;
use berth_sched::version::Version;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;

pub use self::cgroup::Hierarchies;
pub(crate) use self::cgroup::Limits;
pub(crate) use self::lease::uptime;
pub(crate) use self::owner::Owner;
pub use self::process::shell_code;
pub(crate) use self::process::{BOOT_ID, ProcessGroup, ProcessGroupId};
pub(crate) use self::process_tracker::ProcessTracker;
pub use self::rlimits::own_inheritance;
use self::tasks::Tasks;
use self::wire::{Control, FirstMessage, Ready, receive, receive_with_version, send};

const BACKLOG: i32 = 4096;

type Runs = Arc<Mutex<BTreeMap<Attempt, Arc<Tasks>>>>;

fn inherited(stream: impl AsFd) -> io::Result<OwnedFd> {
    let own = stream.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&own, true)?;
    Ok(own)
}

pub async fn run() -> io::Result<()> {
    // Jobs' files are opened here, and /dev/tty must not be the agent's terminal.
    rustix::process::setsid()?;
    spawn::close_inherited_on_exec()?;
    let listener = UnixListener::from_std(inherited(io::stdin())?.into())?;
    // Those who connect are told the pid of the last process to listen, and an agent may need to kill this one.
    socket2::SockRef::from(&listener).listen(BACKLOG)?;
    let mut agent = UnixStream::from_std(inherited(io::stdout())?.into())?;
    let runs = Runs::default();
    let mut work = JoinSet::new();
    let mut has_agent = true;
    while has_agent || !work.is_empty() {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = work.spawn(serve(stream, runs.clone())),
                // It is out of descriptors. Exiting would lose every job, and the next to end frees some.
                Err(_) => _ = work.join_next().await,
            },
            Some(_) = work.join_next() => {}
            _ = agent.read_u8(), if has_agent => has_agent = false,
        }
    }
    Ok(())
}

/// A connection that starts an attempt sees it through, whatever becomes of the agent.
async fn serve(mut stream: UnixStream, runs: Runs) -> io::Result<()> {
    let runs = || lock(&runs);
    send(&mut stream, Version::FIRST, &Ready).await?;
    let (version, first_message) = receive_with_version(&mut stream).await?;
    let (attempt, plan) = match first_message {
        FirstMessage::Attach(attempt, plan) => (attempt, plan),
        FirstMessage::Pass { attempt, gang, round, values } => {
            runs()
                .get(&attempt)
                .inspect(|tasks| tasks.passed.send_modify(|passed| _ = passed.insert(gang, (round, values))));
            return Ok(());
        }
        FirstMessage::Renew(renewal) => {
            for tasks in runs().values() {
                tasks.lease.renew(renewal);
            }
            return Ok(());
        }
        FirstMessage::Step(StepCall { attempt, step, request: ask }, caller) => {
            let tasks = runs().get(&attempt).cloned();
            let news = async { tasks?.step(step, ask, caller).await.transpose() }.await;
            return send(&mut stream, version, &news).await;
        }
    };
    let known = runs().get(&attempt).cloned();
    match (known, plan) {
        (Some(tasks), _) => relay(stream, version, &tasks).await,
        (None, Some(plan)) => {
            let tasks = Arc::new(Tasks::new(*plan));
            runs().insert(attempt, tasks.clone());
            let (recorded, ()) = tokio::join!(relay(stream, version, &tasks), tasks.run());
            // The file comes first: an agent that finds no such run here looks there.
            if recorded.is_err() {
                tasks.leave_result(version);
            }
            runs().remove(&attempt);
            Ok(())
        }
        (None, None) => Ok(()),
    }
}

/// Succeeds once the agent has recorded the end.
async fn relay(
    stream: UnixStream,
    version: Version,
    Tasks { control, status, .. }: &Tasks,
) -> io::Result<()> {
    let mut status = status.subscribe();
    let (mut from, mut to) = stream.into_split();
    let obey = async {
        loop {
            let Control { controls, stop, has_recorded, reason } = receive(&mut from).await?;
            if has_recorded {
                return Ok(());
            }
            control.send_modify(|own| {
                own.controls = controls.or(own.controls.take());
                own.stop = own.stop.or(stop);
                own.reason = own.reason.take().or(reason);
            });
        }
    };
    let report = async {
        loop {
            let latest = status.borrow_and_update().limited_to(version);
            send(&mut to, version, &latest).await?;
            if latest.ended.is_some() || status.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    };
    tokio::select! {
        result = obey => result,
        result = report => result,
    }
}
