//! A cluster for tests that is put together as an admin would do it, with `berth cluster init` and join
//! tokens.

use std::collections::BTreeMap;
use std::net::UdpSocket;
use std::process::Child;

use crate::harness::*;

pub(crate) struct Site {
    daemons: BTreeMap<String, Child>,
    shell: Shell,
}

impl std::ops::Deref for Site {
    type Target = Shell;

    fn deref(&self) -> &Shell {
        &self.shell
    }
}

/// A free UDP address on loopback. Its port is below those that the kernel hands out, and apart from those of
/// local clusters.
pub(crate) fn free_address() -> String {
    let random = || format!("127.0.0.1:{}", 30_000 + uuid::Uuid::new_v4().as_u128() % 2_700);
    std::iter::repeat_with(random).find(|address| UdpSocket::bind(address).is_ok()).unwrap()
}

impl Site {
    /// Founds a cluster and starts its first server, whose files are in `head1`. Shell commands then run as
    /// the admin.
    pub(crate) fn found(options: &str) -> Self {
        let mut site = Self { daemons: BTreeMap::new(), shell: Shell::new() };
        site.sh(&format!("berth cluster init --dir head1 --address {} {options}", free_address())).ok();
        site.shell.config = Some(site.path("head1/berth.toml"));
        site.start("head1", "server --config head1/server.toml");
        site
    }

    pub(crate) fn start(&mut self, name: &str, arguments: &str) {
        let child = self.command(&format!("exec berth {arguments} 2>> {name}.log")).spawn().unwrap();
        assert!(self.daemons.insert(name.to_owned(), child).is_none());
    }

    pub(crate) fn arguments(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/cmdline", self.daemons[name].id())).unwrap()
    }

    pub(crate) fn kill(&mut self, name: &str) {
        let mut child = self.daemons.remove(name).unwrap();
        child.kill().and(child.wait()).unwrap();
    }

    /// Waits for a daemon to exit by itself, and returns the last line of its log.
    pub(crate) fn last_words(&mut self, name: &str) -> String {
        until(&format!("{name} exits"), || self.daemons.get_mut(name).unwrap().try_wait().unwrap().is_some());
        self.daemons.remove(name);
        self.lines(&format!("{name}.log")).pop().unwrap()
    }

    /// Has a new server join. Returns the arguments that started it, with which a test can also restart it.
    pub(crate) fn join_server(&mut self, name: &str, options: &str) -> String {
        self.sh(&format!("berth cluster token server > {name}.token")).ok();
        let arguments = format!(
            "server --join @{name}.token --config {name}/server.toml --address {} {options}",
            free_address()
        );
        self.start(name, &arguments);
        arguments
    }

    /// Has a new agent join. `kind` is the arguments of `berth cluster token` before the name, such as
    /// `agent` or `login`.
    pub(crate) fn join_agent(&mut self, name: &str, kind: &str, options: &str) -> String {
        self.sh(&format!("berth cluster token {kind} {name} > {name}.token")).ok();
        let arguments = format!(
            "agent --join @{name}.token --config {name}/agent.toml --name {name} --address 127.0.0.1 {options}"
        );
        self.start(name, &arguments);
        until("the agent has joined", || self.path(&format!("{name}/agent.sock")).exists());
        arguments
    }

    #[track_caller]
    pub(crate) fn await_voters(&self, ids: &[u64]) {
        until(&format!("servers {ids:?} vote"), || {
            let status: Value = serde_json::from_str(&self.sh("berth status --json").out).unwrap_or_default();
            let servers = status["servers"].as_array().into_iter().flatten();
            let votes = |server: &Value| server["role"] == "leader" || server["role"] == "follower";
            let found = servers.map(|server| server["id"].as_u64().filter(|_| votes(server)));
            !status["leader"].is_null() && found.eq(ids.iter().copied().map(Some))
        });
    }

    #[track_caller]
    pub(crate) fn await_node(&self, name: &str, state: &str) -> Value {
        let find =
            || self.json("node list").as_array().unwrap().iter().find(|node| node["name"] == name).cloned();
        until(&format!("{name} is {state}"), || find().is_some_and(|node| node["state"] == state));
        find().unwrap()
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for (name, mut child) in std::mem::take(&mut self.daemons) {
            let _ = (child.kill(), child.wait());
            if self.path(&format!("{name}/agent.toml")).exists() {
                self.sh(&format!("berth agent --reap --config {name}/agent.toml"));
            }
            if std::thread::panicking() {
                eprintln!("{name}: {:#?}", self.lines(&format!("{name}.log")));
            }
        }
    }
}
