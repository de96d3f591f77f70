//! The faults, with one function for each drill in `catalog.rs`.
//!
//! `servers.rs` kills and freezes servers, and `nodes.rs` does so to agents, nodes and racks. `partitions.rs`
//! drops packets, `host.rs` breaks clocks and disks, `mix.rs` overlaps random faults, and `upgrade/` replaces
//! every daemon with a new release.
//!
//! This file has the basic operations that they are built from. An operation that kills or freezes a process
//! returns only once the kernel shows that it has worked.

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

/// The environment variable that names a file with the number of milliseconds to add to a daemon's wall
/// clock.
const SKEW_FILE_VARIABLE: &str = "BERTH_CLOCK_SKEW_FILE";

impl DrillCluster<'_> {
    fn skew_file(&self, daemon: &Daemon) -> PathBuf {
        daemon.file(self.local.dir(), "skew")
    }

    /// Starts a daemon, from the older release if it is one of `older_daemons`.
    pub(super) fn start(&self, daemon: &Daemon) -> Result<()> {
        let program = match &self.older_program {
            Some(program) if self.older_daemons.borrow().contains(daemon) => program,
            _ => self.local.program(),
        };
        self.local.spawn_from(program, daemon, &[(SKEW_FILE_VARIABLE, &self.skew_file(daemon))])
    }

    fn restart(&self, daemon: &Daemon) -> Result<()> {
        self.start(daemon)?;
        self.timeline.repair(format!("started {daemon} again"));
        Ok(())
    }

    fn signal(&self, daemon: &Daemon, signal: Signal) -> Result<()> {
        Ok(kill_process(self.local.running(daemon)?, signal)?)
    }

    /// Sends a signal to all these daemons, and only then waits for each to exit.
    async fn stop(&self, daemons: &[Daemon], signal: Signal) -> Result<()> {
        let pids = daemons.iter().map(|daemon| self.local.running(daemon)).collect::<Result<Vec<_>>>()?;
        for daemon in daemons {
            self.signal(daemon, signal)?;
        }
        for (daemon, pid) in daemons.iter().zip(pids) {
            // A job is lost if its agent is killed at the very moment of handing the tasks to the supervisor.
            if let (Daemon::Agent(node), Signal::KILL) = (daemon, signal) {
                self.losable_nodes.borrow_mut().insert(node.clone());
            }
            // Wait for the process itself. A daemon unlocks its pid file before it closes its port, which its
            // successor needs.
            until_true(&format!("{daemon} has exited"), async || Ok(test_kill_process(pid).is_err())).await?;
        }
        Ok(())
    }

    /// Kills a daemon. `role` describes it in the timeline, as in "the leader".
    async fn kill(&self, daemon: &Daemon, role: &str) -> Result<()> {
        self.timeline.fault(format!("SIGKILL to {daemon}, {role}"));
        self.stop(std::slice::from_ref(daemon), Signal::KILL).await
    }

    /// Stops a daemon with SIGSTOP. `role` describes it in the timeline.
    async fn freeze(&self, daemon: &Daemon, role: &str) -> Result<()> {
        self.timeline.fault(format!("SIGSTOP to {daemon}, {role}"));
        self.signal(daemon, Signal::STOP)?;
        let is_frozen = async || Ok(processes::is_stopped(self.local.running(daemon)?));
        until_true(&format!("{daemon} is frozen"), is_frozen).await
    }

    fn thaw(&self, daemon: &Daemon) -> Result<()> {
        self.timeline.repair(format!("SIGCONT to {daemon}"));
        self.signal(daemon, Signal::CONT)
    }

    /// The processes of the drill's jobs on one node.
    fn tasks_on(&self, node: &str) -> impl Iterator<Item = Pid> {
        processes::working_in(&self.work)
            .filter(|&pid| processes::has_variable(pid, "BERTH_NODE", node.as_ref()))
    }

    /// The processes that have an agent's environment: the agent itself, and its supervisors. They are
    /// recognized by the path of the agent's skew file, which is unique.
    fn agent_and_supervisors(&self, agent: &Daemon) -> Vec<Pid> {
        processes::with_variable(SKEW_FILE_VARIABLE, self.skew_file(agent).as_os_str()).collect()
    }

    /// Kills a node's agent, its supervisor and its tasks.
    async fn power_off(&self, node: &str) -> Result<()> {
        self.timeline.fault(format!("SIGKILL to every process of {node}"));
        let agent = Daemon::Agent(node.to_owned());
        self.stop(std::slice::from_ref(&agent), Signal::KILL).await?;
        until_true(&format!("{node} has no processes"), async || {
            let mut has_killed = false;
            for pid in self.agent_and_supervisors(&agent).into_iter().chain(self.tasks_on(node)) {
                has_killed |= kill_process(pid, Signal::KILL).is_ok();
            }
            Ok(!has_killed)
        })
        .await
    }

    /// Sets how many seconds a daemon's wall clock is ahead.
    fn set_clock(&self, daemon: &Daemon, seconds: i64) -> Result<()> {
        let draft = self.work.join("skew");
        fs::write(&draft, (seconds * 1000).to_string())?;
        Ok(fs::rename(draft, self.skew_file(daemon))?)
    }

    /// Simulates a full disk, or ends that. Without room, the daemon's limit on file size is 0, so its every
    /// write to a file fails. Unlike mounting a small file system, this needs no privileges.
    fn set_disk(&self, daemon: &Daemon, has_room: bool) -> Result<()> {
        let usual = getrlimit(Resource::Fsize);
        let limit = if has_room { usual } else { Rlimit { current: Some(0), ..usual } };
        prlimit(Some(self.local.running(daemon)?), Resource::Fsize, limit)?;
        Ok(())
    }
}
