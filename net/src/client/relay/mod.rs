//! The relay, through which users call the cluster. Users have no certificate, so they call the Unix socket
//! of their host's agent. The agent reads their uid from the socket, adds it to the call, and forwards the
//! call with its own certificate.
//!
//! `user` is the calling end of the socket, and `agent` the answering end. This file has the framing. One
//! connection carries many calls at once, so each message has a number, a length and a body, and a reply
//! repeats its call's number. The body of a call is a [`Target`] followed by the call's frame.

mod agent;
mod user;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

pub use self::agent::{MemberDirectory, Relay};
pub(crate) use self::user::Relayed;
use crate::transport::codec::MAX_FRAME;
use crate::transport::too_large;

/// The address to which the agent is to forward a call, and whether a server or an agent is there.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Target {
    Server(String),
    Agent(String),
}

/// Returns a path for a Unix socket that fits the kernel's limit of 107 bytes. A long path is shortened by
/// opening its directory and going through `/proc/self/fd`, so keep the returned file open while using the
/// path.
pub fn short_socket_path(path: &Path) -> io::Result<(Option<File>, PathBuf)> {
    match (path.parent(), path.file_name()) {
        (Some(dir), Some(name)) if path.as_os_str().len() > 100 => {
            let dir = File::open(dir)?;
            let short = Path::new("/proc/self/fd").join(dir.as_raw_fd().to_string()).join(name);
            Ok((Some(dir), short))
        }
        _ => Ok((None, path.to_owned())),
    }
}

/// Reads the start of a message: its number, and the length of its body in bytes.
async fn read_head(from: &mut OwnedReadHalf) -> io::Result<(u64, u32)> {
    let number = from.read_u64().await?;
    let length = from.read_u32().await?;
    if length as usize > MAX_FRAME {
        return Err(io::Error::other(too_large()));
    }
    Ok((number, length))
}

async fn read_body(from: &mut OwnedReadHalf, length: u32) -> io::Result<Vec<u8>> {
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body).await?;
    Ok(body)
}

async fn write_message(to: &mut OwnedWriteHalf, number: u64, body: &[u8]) -> io::Result<()> {
    let length = body.len() as u32;
    let message = [&number.to_be_bytes()[..], &length.to_be_bytes(), body].concat();
    to.write_all(&message).await
}
