//! The list of servers as a process last learned it. A config names only the servers that there were when it
//! was written.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::config::{Config, ServerAddress};
use crate::replace_file;

/// A list of the cluster's servers. Clones share the list.
#[derive(Clone)]
pub struct KnownServers {
    pub(crate) list: watch::Sender<Vec<ServerAddress>>,
    /// The file that keeps the list for the next process: the config's `known_servers`, if it is set.
    file: Option<PathBuf>,
}

/// The contents of the `known_servers` file, in TOML.
#[derive(Serialize, Deserialize)]
struct File {
    servers: Vec<ServerAddress>,
}

impl KnownServers {
    /// Starts from the servers in the config, and adds those in its `known_servers` file. The config's entry
    /// wins for an id that both have, so that an admin can always point a host at the right servers.
    pub fn of(config: &Config) -> Self {
        let text = config.known_servers.as_ref().and_then(|path| std::fs::read_to_string(path).ok());
        let stored = text.and_then(|text| toml::from_str::<File>(&text).ok()).map(|file| file.servers);
        let known = Self { file: config.known_servers.clone(), ..Self::new(config.servers.clone()) };
        known.add(&stored.unwrap_or_default());
        known
    }

    /// A list that is kept in no file.
    pub(crate) fn new(servers: Vec<ServerAddress>) -> Self {
        Self { list: watch::Sender::new(servers), file: None }
    }

    pub fn get(&self) -> Vec<ServerAddress> {
        self.list.borrow().clone()
    }

    /// Adds the servers whose ids are new, and removes none. This is for a list from a server that may be
    /// behind.
    pub(crate) fn add(&self, servers: &[ServerAddress]) {
        self.list.send_if_modified(|list| {
            let is_new = |server: &&ServerAddress| list.iter().all(|known| known.id != server.id);
            let new = Vec::from_iter(servers.iter().filter(is_new).cloned());
            let has_grown = !new.is_empty();
            list.extend(new);
            has_grown
        });
    }

    /// Replaces the list by one that is known to be current, unless that is empty. The list is also saved for
    /// the next process, if the file can be written.
    pub fn replace(&self, servers: Vec<ServerAddress>) {
        if servers.is_empty() || *self.list.borrow() == servers {
            return;
        }
        self.list.send_replace(servers.clone());
        if let Some(path) = &self.file
            && let Ok(text) = toml::to_string(&File { servers })
            && std::fs::read_to_string(path).ok().as_ref() != Some(&text)
        {
            let _ = replace_file(path, &text, 0o644);
        }
    }
}
