//! The servers as a process last heard of them. A config names only those there were when it was written.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::{Config, ServerAddress};
use crate::replace_file;

#[derive(Clone)]
pub struct KnownServers {
    pub(crate) list: watch::Sender<Vec<ServerAddress>>,
    file: Option<PathBuf>,
}

#[derive(Serialize, Deserialize)]
struct File {
    servers: Vec<ServerAddress>,
}

impl KnownServers {
    /// Those in the config count too, so that an admin can always point a host at the right ones.
    pub fn of(config: &Config) -> Self {
        let text = config.known_servers.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        let stored = text.and_then(|text| toml::from_str::<File>(&text).ok()).map(|file| file.servers);
        let known = Self { file: config.known_servers.clone(), ..Self::new(config.servers.clone()) };
        known.add(&stored.unwrap_or_default());
        known
    }

    pub(crate) fn new(servers: Vec<ServerAddress>) -> Self {
        Self { list: watch::Sender::new(servers), file: None }
    }

    pub fn get(&self) -> Vec<ServerAddress> {
        self.list.borrow().clone()
    }

    /// Takes in the word of a server that may be behind.
    pub(crate) fn add(&self, servers: &[ServerAddress]) {
        self.list.send_if_modified(|list| {
            let is_new = |server: &&ServerAddress| list.iter().all(|known| known.id != server.id);
            let new = Vec::from_iter(servers.iter().filter(is_new).cloned());
            list.extend(new.iter().cloned());
            !new.is_empty()
        });
    }

    /// Takes in the word of one that is not, and keeps it for the next process if it may.
    pub fn replace(&self, servers: Vec<ServerAddress>) {
        if servers.is_empty() || *self.list.borrow() == servers {
            return;
        }
        self.list.send_replace(servers.clone());
        if let (Some(path), Ok(text)) = (&self.file, toml::to_string(&File { servers }))
            && std::fs::read_to_string(path).ok().as_ref() != Some(&text)
        {
            let _ = replace_file(path, &text, 0o644);
        }
    }
}
