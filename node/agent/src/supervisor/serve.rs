//! The supervisor's main loop. It accepts connections from the agent, starts an attempt's tasks on request,
//! and relays controls and status for as long as they run.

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

use super::spawn;
use super::tasks::Tasks;
use super::wire::{Control, FirstMessage, Ready, receive, receive_with_version, send};

const BACKLOG: i32 = 4096;

/// The attempts that this supervisor is running.
type Attempts = Arc<Mutex<BTreeMap<Attempt, Arc<Tasks>>>>;

/// Duplicates a standard stream, and makes it non-blocking so that tokio can use it as a socket.
fn nonblocking_copy(stream: impl AsFd) -> io::Result<OwnedFd> {
    let copy = stream.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&copy, true)?;
    Ok(copy)
}

/// Runs this process as a supervisor, until its agent has gone and its last connection has been served.
pub async fn run() -> io::Result<()> {
    // Leave the agent's session. This process opens jobs' files, and `/dev/tty` must not lead to the agent's
    // terminal.
    rustix::process::setsid()?;
    spawn::close_inherited_on_exec()?;
    let listener = UnixListener::from_std(nonblocking_copy(io::stdin())?.into())?;
    // A client's peer credentials name the last process that called `listen`. Calling it again lets an agent
    // learn this process's pid, to kill it if it hangs.
    socket2::SockRef::from(&listener).listen(BACKLOG)?;
    let mut agent = UnixStream::from_std(nonblocking_copy(io::stdout())?.into())?;
    let attempts = Attempts::default();
    let mut connections = JoinSet::new();
    let mut has_agent = true;
    while has_agent || !connections.is_empty() {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = connections.spawn(serve_connection(stream, attempts.clone())),
                // The process is out of descriptors. Exiting would lose every job, so wait for a connection
                // to end and free some.
                Err(_) => _ = connections.join_next().await,
            },
            Some(_) = connections.join_next() => {}
            _ = agent.read_u8(), if has_agent => has_agent = false,
        }
    }
    Ok(())
}

/// Serves one connection. If it starts an attempt, this returns only when the attempt's tasks have ended,
/// even if the agent disconnects before then.
async fn serve_connection(mut stream: UnixStream, attempts: Attempts) -> io::Result<()> {
    let find = |attempt| lock(&attempts).get(&attempt).cloned();
    send(&mut stream, Version::FIRST, &Ready).await?;
    let (version, first_message) = receive_with_version(&mut stream).await?;
    match first_message {
        FirstMessage::Attach(attempt, launch_spec) => {
            if let Some(tasks) = find(attempt) {
                return relay(stream, version, &tasks).await;
            }
            let Some(launch_spec) = launch_spec else { return Ok(()) };
            let tasks = Arc::new(Tasks::new(*launch_spec));
            lock(&attempts).insert(attempt, tasks.clone());
            let (recorded, ()) = tokio::join!(relay(stream, version, &tasks), tasks.run());
            // Write the result file before forgetting the attempt: an agent that does not find the attempt
            // here looks for that file next.
            if recorded.is_err() {
                tasks.write_result_file(version);
            }
            lock(&attempts).remove(&attempt);
        }
        FirstMessage::BarrierPassed { attempt, gang, round, values } => {
            if let Some(tasks) = find(attempt) {
                tasks.passed_barriers.send_modify(|passed| _ = passed.insert(gang, (round, values)));
            }
        }
        FirstMessage::Renew(renewal) => {
            for tasks in lock(&attempts).values() {
                tasks.lease.renew(renewal);
            }
        }
        FirstMessage::Step(StepCall { attempt, step, request }, caller) => {
            let reply = match find(attempt) {
                Some(tasks) => tasks.answer_step_call(step, request, caller).await.transpose(),
                None => None,
            };
            send(&mut stream, version, &reply).await?;
        }
    }
    Ok(())
}

/// Applies each [`Control`] from the agent to an attempt, and sends the agent each change of its status.
///
/// Returns `Ok` once the agent has recorded the attempt's end, and an error if the connection breaks first.
async fn relay(
    stream: UnixStream,
    version: Version,
    Tasks { control, status, .. }: &Tasks,
) -> io::Result<()> {
    let mut status = status.subscribe();
    let (mut from_agent, mut to_agent) = stream.into_split();
    let receive_controls = async {
        loop {
            let Control { controls, stop, has_recorded, reason } = receive(&mut from_agent).await?;
            if has_recorded {
                return Ok(());
            }
            // Newer settings replace older ones, but the first order to stop, and its reason, stay.
            control.send_modify(|current| {
                current.controls = controls.or(current.controls.take());
                current.stop = current.stop.or(stop);
                current.reason = current.reason.take().or(reason);
            });
        }
    };
    let send_status = async {
        loop {
            let latest = status.borrow_and_update().limited_to(version);
            send(&mut to_agent, version, &latest).await?;
            if latest.ended.is_some() || status.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    };
    tokio::select! {
        result = receive_controls => result,
        result = send_status => result,
    }
}
