//! An attempt's tasks, as its agent sees them through a supervisor.

use std::collections::BTreeMap;
use std::io;
use std::io::ErrorKind;

use berth_sched::agent::Input;
use berth_sched::job::{Abort, Cause, Outcome};
use tokio::task::JoinSet;

use super::Running;
use crate::daemon::spool::report_unreadable;
use crate::daemon::supervisor_client::Connection;
use crate::daemon::{barriers, supervisor_client};
use crate::supervisor::wire::{FirstMessage, LaunchSpec, Status};

impl Running {
    /// Starts the tasks, or takes over those that an earlier agent started. Returns once every process is gone.
    pub(super) async fn run_tasks(&mut self) -> Input {
        let heard = match self.prepared.take() {
            Some((connection, mut plan)) => {
                plan.lease = self.node.holder.take(self.attempt);
                self.record.is_supervised = true;
                // Otherwise the next agent would start the tasks a second time.
                if !self.save() {
                    return self.give_up(Abort::failed(Cause::LaunchFailed, "cannot record the job")).await;
                }
                self.attach(connection, Some(Box::new(plan))).await
            }
            None => self.take_over().await,
        };
        let last = match heard {
            Err(error) if !is_undecodable(&error) => self.left_result(),
            heard => heard.map(Some),
        };
        let last = match last {
            Ok(Some(last)) => last,
            Ok(None) => return self.give_up(self.loss(self.unreadable())).await,
            Err(error) => return self.give_up(self.loss(Some(&error.to_string()))).await,
        };
        self.record.groups.clear();
        self.record.tracker = None;
        self.record.is_stuck = last.is_stuck;
        if let Some(abort) = last.abort {
            self.node.send(Input::Abort(self.attempt, abort));
        }
        let (code, used) = last.ended.unwrap_or_default();
        Input::Ended(self.attempt, code, used)
    }

    /// A record that is not whole may not name its supervisor, so then each is asked.
    async fn take_over(&mut self) -> io::Result<Status> {
        let mut candidates = self.node.supervisors.all();
        if self.record.is_supervised {
            candidates = vec![self.record.supervisor.clone()];
        }
        for id in candidates {
            let Ok(connection) = self.node.supervisors.connect(&id).await else { continue };
            self.record.supervisor = id;
            match self.attach(connection, None).await {
                Err(error) if !is_undecodable(&error) => {}
                heard => return heard,
            }
        }
        Err(ErrorKind::NotFound.into())
    }

    /// Returns the last status. It fails if the supervisor does not have the attempt, or goes.
    async fn attach(&mut self, connection: Connection, plan: Option<Box<LaunchSpec>>) -> io::Result<Status> {
        let node = self.node.clone();
        let attempt = self.attempt;
        let control = self.control.clone();
        node.supervisors.set_host(attempt, self.record.supervisor.clone());
        if let Some(nodelist) = self.variable("BERTH_NODELIST") {
            node.barriers.open(attempt, &node.name, nodelist);
        }
        // Dropping a set cancels its relay.
        let mut relays = BTreeMap::<_, JoinSet<()>>::new();
        let hear = |status: &Status| {
            if let Some(abort) = &status.abort {
                node.send(Input::Abort(attempt, abort.clone()));
            }
            relays.retain(|&key, _| status.fences.iter().any(|barrier| (barrier.gang, barrier.round) == key));
            for barrier in &status.fences {
                let relay = || barriers::relay(node.clone(), attempt, barrier.clone(), self.control.clone());
                relays.entry((barrier.gang, barrier.round)).or_insert_with(|| JoinSet::from_iter([relay()]));
            }
            if self.record.groups.len() != status.groups.len() {
                self.record.groups.clone_from(&status.groups);
                self.save();
            }
        };
        let (last, receipt) =
            supervisor_client::attach(connection, FirstMessage::Attach(attempt, plan), control, hear).await?;
        self.receipt = Some(receipt);
        Ok(last)
    }

    fn left_result(&self) -> io::Result<Option<Status>> {
        let spool = &self.node.spool;
        let report =
            |error: &io::Error| report_unreadable(&spool.result_path(self.attempt), &error.to_string());
        spool.result(self.attempt).inspect_err(report)
    }

    /// Why its tasks' end is not known. A power cut may leave anything in a file, and has ended the tasks.
    fn loss(&self, unreadable: Option<&str>) -> Abort {
        let has_rebooted = self.found.as_ref().is_some_and(|found| found.is_from_earlier_boot);
        match unreadable {
            Some(why) if !has_rebooted => {
                Abort::failed(Cause::RecordUnreadable, format!("its agent cannot tell how it ended: {why}"))
            }
            _ => Abort::new(Outcome::NodeLost, "it rebooted, or its supervisor was killed"),
        }
    }

    async fn give_up(&mut self, abort: Abort) -> Input {
        self.record.kill(self.node.config.jobs.kill_timeout).await;
        self.node.send(Input::Abort(self.attempt, abort));
        Input::Ended(self.attempt, None, None)
    }
}

fn is_undecodable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::Unsupported)
}
