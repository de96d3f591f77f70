//! The parent of a node's tasks. It is a process apart from the agent, so that jobs outlive that.
//!
//! The agent starts it with a listening socket as its standard input, and a line to itself as its
//! standard output. It exits once that line has closed and it has nothing left to look after.

mod cgroup;
mod pen;
mod process;
mod tasks;
pub(crate) mod wire;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, PoisonError};

use berth_sched::job::Attempt;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

pub(crate) use self::cgroup::{Hierarchies, Limits};
pub(crate) use self::pen::Pen;
pub(crate) use self::process::{Group, Mark};
use self::wire::{Control, Opening, Ready, Status, receive, send};

type Runs = Arc<Mutex<BTreeMap<Attempt, (watch::Sender<Control>, watch::Receiver<Status>)>>>;

fn inherited(stream: impl AsFd) -> io::Result<OwnedFd> {
    let own = stream.as_fd().try_clone_to_owned()?;
    rustix::io::ioctl_fionbio(&own, true)?;
    Ok(own)
}

pub(crate) async fn run() -> io::Result<()> {
    let listener = UnixListener::from_std(inherited(io::stdin())?.into())?;
    let mut agent = UnixStream::from_std(inherited(io::stdout())?.into())?;
    let (runs, mut work, mut has_agent) = (Runs::default(), JoinSet::new(), true);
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
    let runs = || runs.lock().unwrap_or_else(PoisonError::into_inner);
    send(&mut stream, &Ready).await?;
    let Opening { attempt, plan } = receive(&mut stream).await?;
    let known = runs().get(&attempt).cloned();
    match (known, plan) {
        (Some((control, status)), _) => relay(stream, control, status).await,
        (None, Some(plan)) => {
            let (control, status) = (watch::Sender::default(), watch::Sender::default());
            runs().insert(attempt, (control.clone(), status.subscribe()));
            let running = async {
                tasks::run(plan, control.subscribe(), &status).await;
                runs().remove(&attempt);
            };
            tokio::join!(relay(stream, control.clone(), status.subscribe()), running).0
        }
        (None, None) => Ok(()),
    }
}

async fn relay(
    stream: UnixStream,
    control: watch::Sender<Control>,
    mut status: watch::Receiver<Status>,
) -> io::Result<()> {
    let (mut from, mut to) = stream.into_split();
    let obey = async {
        loop {
            let Control { steering, stop } = receive(&mut from).await?;
            control.send_modify(|own| {
                (own.steering, own.stop) = (steering.or(own.steering.take()), own.stop.or(stop))
            });
        }
    };
    let report = async {
        loop {
            let latest = status.borrow_and_update().clone();
            send(&mut to, &latest).await?;
            if latest.ended.is_some() || status.changed().await.is_err() {
                return Ok(());
            }
        }
    };
    tokio::select! {
        result = obey => result,
        result = report => result,
    }
}
