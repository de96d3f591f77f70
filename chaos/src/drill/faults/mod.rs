//! The faults, and the levers that they pull. A lever returns once the kernel shows that it has worked.

pub(super) mod host;
pub(super) mod mix;
pub(super) mod nodes;
pub(super) mod partitions;
pub(super) mod servers;
pub(super) mod upgrade;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit, test_kill_process};

use super::cluster::DrillCluster;
use super::until_true;
use crate::{Daemon, processes};

const SKEW_FILE: &str = "BERTH_CLOCK_SKEW_FILE";

impl DrillCluster<'_> {
    fn skew_file(&self, daemon: &Daemon) -> PathBuf {
        daemon.file(self.cluster.dir(), "skew")
    }

    pub(super) fn start(&self, daemon: &Daemon) -> Result<()> {
        let older = self.older_program.as_deref().filter(|_| self.older.borrow().contains(daemon));
        let program = older.unwrap_or(self.cluster.program());
        self.cluster.spawn_from(program, daemon, &[(SKEW_FILE, &self.skew_file(daemon))])
    }

    fn restart(&self, daemon: &Daemon) -> Result<()> {
        self.start(daemon)?;
        self.timeline.repair(format!("started {daemon} again"));
        Ok(())
    }

    fn signal(&self, daemon: &Daemon, signal: Signal) -> Result<()> {
        Ok(kill_process(self.cluster.running(daemon)?, signal)?)
    }

    /// They all get the signal before any is waited for.
    async fn stop(&self, daemons: &[Daemon], signal: Signal) -> Result<()> {
        let pids = daemons.iter().map(|daemon| self.cluster.running(daemon)).collect::<Result<Vec<_>>>()?;
        for daemon in daemons.iter() {
            self.signal(daemon, signal)?;
        }
        for (daemon, pid) in daemons.iter().zip(pids) {
            // A job does not survive an agent that is killed at the very moment of handing its tasks over.
            if let (Daemon::Agent(node), Signal::KILL) = (daemon, signal) {
                self.losable.borrow_mut().insert(node.clone());
            }
            // It lets go of its pid file before its port, which its successor needs.
            until_true(&format!("{daemon} has exited"), async || Ok(test_kill_process(pid).is_err())).await?;
        }
        Ok(())
    }

    async fn kill(&self, daemon: &Daemon, role: &str) -> Result<()> {
        self.timeline.fault(format!("SIGKILL to {daemon}, {role}"));
        self.stop(std::slice::from_ref(daemon), Signal::KILL).await
    }

    async fn freeze(&self, daemon: &Daemon, role: &str) -> Result<()> {
        self.timeline.fault(format!("SIGSTOP to {daemon}, {role}"));
        self.signal(daemon, Signal::STOP)?;
        let is_frozen = async || Ok(processes::is_stopped(self.cluster.running(daemon)?));
        until_true(&format!("{daemon} is frozen"), is_frozen).await
    }

    fn thaw(&self, daemon: &Daemon) -> Result<()> {
        self.timeline.repair(format!("SIGCONT to {daemon}"));
        self.signal(daemon, Signal::CONT)
    }

    fn tasks_on(&self, node: &str) -> impl Iterator<Item = Pid> {
        processes::working_in(&self.work)
            .filter(|&pid| processes::has_variable(pid, "BERTH_NODE", node.as_bytes()))
    }

    /// Kills a node's agent, its supervisor and its tasks.
    async fn power_off(&self, node: &str) -> Result<()> {
        self.timeline.fault(format!("SIGKILL to every process of {node}"));
        let agent = Daemon::Agent(node.to_owned());
        self.stop(std::slice::from_ref(&agent), Signal::KILL).await?;
        // A supervisor has its agent's environment, in which this file's name is unique.
        let mark = self.skew_file(&agent);
        until_true(&format!("{node} has no processes"), async || {
            let left = processes::with_variable(SKEW_FILE, &mark).chain(self.tasks_on(node));
            Ok(left.filter(|&pid| kill_process(pid, Signal::KILL).is_ok()).count() == 0)
        })
        .await
    }

    /// Sets how many seconds a daemon's wall clock is ahead.
    fn set_clock(&self, daemon: &Daemon, seconds: i64) -> Result<()> {
        let draft = self.work.join("skew");
        fs::write(&draft, (seconds * 1000).to_string())?;
        Ok(fs::rename(draft, self.skew_file(daemon))?)
    }

    /// Without room, every write of the daemon to any file fails. Unlike a mount, this needs no privilege.
    fn set_disk(&self, daemon: &Daemon, has_room: bool) -> Result<()> {
        let usual = getrlimit(Resource::Fsize);
        let limit = if has_room { usual } else { Rlimit { current: Some(0), ..usual } };
        prlimit(Some(self.cluster.running(daemon)?), Resource::Fsize, limit)?;
        Ok(())
    }
}
