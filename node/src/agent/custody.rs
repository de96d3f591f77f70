//! The agent's side of its supervisor: starting one, handing it tasks, and taking them over again.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::net;
use std::path::{Path, PathBuf};

use berth_net::api::{Fence, StepCall, StepNews};
use berth_net::{Fault, short_socket_path};
use berth_sched::job::{Attempt, Uid};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;
use tokio::process::Command;
use tokio::sync::{Mutex, watch};

use crate::supervisor::wire::{Control, Opening, Ready, Status, receive, send};

pub(super) struct Supervisor {
    _dir: Option<File>,
    socket: PathBuf,
    /// A supervisor that this agent started stays for as long as this is open.
    line: Mutex<Option<net::UnixStream>>,
}

impl Supervisor {
    pub(super) fn of(dir: &Path) -> io::Result<Self> {
        let (_dir, socket) = short_socket_path(&dir.join("supervisor.sock"))?;
        Ok(Self { _dir, socket, line: Mutex::default() })
    }

    /// A supervisor that has answered stays for as long as the connection does.
    pub(super) async fn connect(&self) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(&self.socket).await?;
        receive(&mut stream).await.map(|Ready| stream)
    }

    pub(super) async fn step(&self, call: StepCall, asker: Option<Uid>) -> Result<StepNews, Fault> {
        let asked = async {
            let mut stream = self.connect().await?;
            send(&mut stream, &Opening::Step(call, asker)).await?;
            receive::<Option<Result<StepNews, Fault>>>(&mut stream).await
        };
        asked.await.ok().flatten().ok_or_else(|| Fault::unavailable("the job is not running on this node"))?
    }

    /// If the supervisor has gone, so have the tasks that waited.
    pub(super) async fn pass(
        &self,
        attempt: Attempt,
        &Fence { gang, round, .. }: &Fence,
        values: Vec<(String, String)>,
    ) {
        if let Ok(mut stream) = self.connect().await {
            let _ = send(&mut stream, &Opening::Pass { attempt, gang, round, values }).await;
        }
    }

    pub(super) async fn connect_or_start(&self) -> io::Result<UnixStream> {
        let mut line = self.line.lock().await;
        match self.connect().await {
            Err(error) if is_absence(&error) => {}
            connected => return connected,
        }
        let _ = fs::remove_file(&self.socket);
        let (listener, (ours, theirs)) = (net::UnixListener::bind(&self.socket)?, net::UnixStream::pair()?);
        // This path still names the running program after an upgrade has replaced its file.
        Command::new("/proc/self/exe")
            .arg0("berth")
            .arg("supervisor")
            .current_dir("/")
            .stdin(OwnedFd::from(listener))
            .stdout(OwnedFd::from(theirs))
            .spawn()?;
        *line = Some(ours);
        self.connect().await
    }
}

fn is_absence(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | UnexpectedEof)
}

/// If this is dropped unsigned, the supervisor leaves the result in a file for the next agent.
pub(super) struct Receipt(OwnedWriteHalf);

impl Receipt {
    pub(super) async fn sign(mut self) {
        let _ = send(&mut self.0, &Control { has_recorded: true, ..Control::default() }).await;
    }
}

/// Passes controls one way and each status the other, until the tasks have ended or the supervisor has.
pub(super) async fn attend(
    stream: UnixStream,
    opening: Opening,
    mut control: watch::Receiver<Control>,
    mut hear: impl FnMut(&Status),
) -> io::Result<(Status, Receipt)> {
    let (mut from, mut to) = stream.into_split();
    send(&mut to, &opening).await?;
    let steer = async {
        loop {
            let latest = control.borrow_and_update().clone();
            // The last status may still be there to read.
            if send(&mut to, &latest).await.is_err() || control.changed().await.is_err() {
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
    Ok((last?, Receipt(to)))
}
