//! Users have no certificate. They call through the local agent's socket, and it vouches for their uid.
//!
//! One connection carries many calls at once, each with a number that its reply repeats.

mod agent;
mod user;

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};

pub use self::agent::{Directory, Relay};
pub(crate) use self::user::Relayed;
use crate::transport::codec::MAX_FRAME;
use crate::transport::too_large;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Target {
    Server(String),
    Agent(String),
}

/// By way of a descriptor, because a socket's path may have only 107 bytes. Keep the file while using it.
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

/// A message's number and length.
async fn read_head(from: &mut OwnedReadHalf) -> io::Result<(u64, u32)> {
    let head = (from.read_u64().await?, from.read_u32().await?);
    if head.1 as usize > MAX_FRAME { Err(io::Error::other(too_large())) } else { Ok(head) }
}

async fn read_body(from: &mut OwnedReadHalf, length: u32) -> io::Result<Vec<u8>> {
    let mut body = vec![0; length as usize];
    from.read_exact(&mut body).await.map(|_| body)
}

async fn write(to: &mut OwnedWriteHalf, number: u64, body: &[u8]) -> io::Result<()> {
    to.write_all(&[&number.to_be_bytes()[..], &(body.len() as u32).to_be_bytes(), body].concat()).await
}
