//! One attempt's tasks, from their start until the last of their processes is gone.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use berth_sched::agent::Steering;
use berth_sched::job::{Outcome, Warning};
use berth_sched::text::units::{format_duration, format_size};
use futures_util::future::join_all;
use tokio::process::Command;
use tokio::sync::watch;

use super::wire::{Control, FORMAT, Plan, Status};
use super::{Group, Mark};

/// A job that submits a job must not pass these on.
const NOT_INHERITED: [&[u8]; 4] = [b"BERTH_SSD", b"BERTH_SSD_BYTES", b"BERTH_ARRAY_ID", b"BERTH_ARRAY_INDEX"];

struct Tasks<'a> {
    plan: Plan,
    control: watch::Receiver<Control>,
    status: &'a watch::Sender<Status>,
}

pub(super) async fn run(plan: Plan, control: watch::Receiver<Control>, status: &watch::Sender<Status>) {
    let tasks = Tasks { plan, control, status };
    let (groups, unstarted) = tasks.start().await;
    let marks: Vec<Mark> = groups.iter().filter_map(Group::mark).collect();
    status.send_modify(|status| status.groups.clone_from(&marks));
    let codes = tokio::select! {
        codes = join_all(groups.into_iter().map(|group| tasks.see_out(group))) => codes,
        never = tasks.steer(&marks) => never,
    };
    let pen = &tasks.plan.pen;
    pen.empty().await;
    tasks.check_memory();
    let ended = Some((unstarted.or(codes.into_iter().max()), pen.cgroup.used()));
    pen.cgroup.remove().await;

    // The file comes first: an agent that finds no such run here looks there.
    let last = Status { groups: Vec::new(), ended, ..status.borrow().clone() };
    let _ = FORMAT.encode(&last).map(|bytes| std::fs::write(&tasks.plan.result, bytes));
    status.send_replace(last);
}

impl Tasks<'_> {
    fn abort(&self, outcome: Outcome, why: String) {
        self.status.send_modify(|status| _ = status.abort.get_or_insert((outcome, why)));
    }

    /// With the exit code of a task that could not be started.
    async fn start(&self) -> (Vec<Group>, Option<i32>) {
        let (launch, mut groups) = (&self.plan.launch, Vec::new());
        let ranks =
            launch.ranks.iter().flat_map(|ranks| (0..ranks.count).map(|n| (ranks.task, ranks.first + n)));
        for (task, rank) in ranks.collect::<Vec<_>>() {
            if self.control.borrow().stop.is_some() {
                break;
            }
            let command = launch.spec.tasks.get(task as usize).map_or(&[][..], |task| &task.command);
            match self.spawn(command, rank) {
                Ok(group) => groups.push(group),
                Err(error) => {
                    let (code, why) = launch_failure(command.first().map_or("", String::as_str), &error);
                    self.abort(Outcome::Failed, why);
                    return (groups, Some(code));
                }
            }
            // A node may have thousands of tasks, and other jobs share this thread.
            tokio::task::yield_now().await;
        }
        (groups, None)
    }

    fn spawn(&self, words: &[String], rank: u32) -> io::Result<Group> {
        let Plan { launch, variables, output, pen, .. } = &self.plan;
        let (program, arguments) = words.split_first().ok_or(ErrorKind::NotFound)?;
        let [stdout, stderr] = output.each_ref().map(|path| {
            let opened = File::options().create(true).append(true).open(path);
            opened.map_err(|error| io::Error::other(format!("{}: {error}", path.display())))
        });
        let inherited = launch.environment.iter().filter(|(name, _)| !NOT_INHERITED.contains(name));
        let mut command = Command::new(program);
        command
            .args(arguments)
            .current_dir(&launch.spec.cwd)
            .env_clear()
            .envs(inherited.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))))
            .envs(variables.iter().cloned())
            .env("BERTH_TASK_RANK", rank.to_string())
            .stdin(Stdio::null())
            .stdout(stdout?)
            .stderr(stderr?);
        pen.admit(&mut command)?;
        Group::spawn(&mut command)
    }

    /// Returns a task's exit code, once its group is gone.
    async fn see_out(&self, mut group: Group) -> i32 {
        let (mut control, mut status) = (self.control.clone(), self.status.subscribe());
        let told = async { control.wait_for(|control| control.stop.is_some()).await.ok()?.stop? };
        let aborted = async { status.wait_for(|status| status.abort.is_some()).await.is_ok() };
        let grace = tokio::select! {
            _ = group.wait() => None,
            grace = told => Some(grace.unwrap_or(self.plan.kill_wait)),
            _ = aborted => Some(self.plan.kill_wait),
        };
        if let Some(grace) = grace {
            group.terminate(grace).await;
        }
        self.check_memory();
        group.finish().await
    }

    fn check_memory(&self) {
        if self.plan.pen.cgroup.has_run_out_of_memory() {
            let why = match self.plan.launch.slice.memory {
                0 => "out of memory: the node had none left".to_owned(),
                limit => format!("out of memory: it passed its {}", format_size(limit)),
            };
            self.abort(Outcome::Failed, why);
        }
    }

    /// Passes on signals, and enforces the time limit, counted from now, however that changes. It never returns.
    async fn steer<T>(&self, groups: &[Mark]) -> T {
        let (spec, started, mut control) = (&self.plan.launch.spec, Instant::now(), self.control.clone());
        let (mut warning, mut sent) = (spec.warning, 0);
        let signal = |signal| groups.iter().for_each(|group| group.signal(signal));
        loop {
            let steering = control.borrow_and_update().steering.clone();
            let Steering { limit, signals } =
                steering.unwrap_or(Steering { limit: spec.limit, signals: Vec::new() });
            signals.iter().skip(sent).copied().for_each(signal);
            sent = sent.max(signals.len());
            let due = limit
                .map(|limit| limit.saturating_sub(warning.map_or(Duration::ZERO, |warning| warning.before)));
            tokio::select! {
                () = tokio::time::sleep(due.unwrap_or_default().saturating_sub(started.elapsed())), if due.is_some() => {}
                Ok(()) = control.changed() => continue,
                else => break,
            }
            let Some(Warning { signal: own, .. }) = warning.take() else {
                let limit = format_duration(limit.unwrap_or_default());
                self.abort(Outcome::Timeout, format!("the time limit of {limit} has passed"));
                break;
            };
            signal(own);
        }
        std::future::pending().await
    }
}

/// The exit code that a shell would give, and the reason.
fn launch_failure(program: &str, error: &io::Error) -> (i32, String) {
    let program: String = program.chars().take(200).collect();
    match error.kind() {
        ErrorKind::NotFound => (127, format!("command not found: {program}")),
        _ => (126, format!("cannot run {program}: {error}")),
    }
}
