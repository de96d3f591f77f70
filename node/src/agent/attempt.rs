//! Carries out one attempt's effects, in order: prepare, run the tasks, clean up.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_net::api::Stream;
use berth_sched::agent::{Effect, Failure, Input, Launch};
use berth_sched::job::{Attempt, Outcome, Output};
use berth_sched::text::units::format_duration;
use futures_util::future::join_all;
use tokio::process::Command;
use tokio::sync::{mpsc, watch};
use uuid::Uuid;

use super::Node;
use super::hooks::{self, Hook};
use super::process::Group;
use super::spool::{Record, TAG};
use super::ssd::Share;

/// A job that submits a job must not pass these on.
const NOT_INHERITED: [&[u8]; 4] = [b"BERTH_SSD", b"BERTH_SSD_BYTES", b"BERTH_ARRAY_ID", b"BERTH_ARRAY_INDEX"];

/// Dropping it makes the node forget the attempt.
pub(super) struct Worker {
    effects: mpsc::UnboundedSender<Effect>,
    stop: watch::Sender<Option<Grace>>,
    limit: watch::Sender<Option<Duration>>,
}

impl Worker {
    pub(super) fn spawn(node: Arc<Node>, attempt: Attempt, record: Record) -> Self {
        let ((effects, queue), stop, limit) =
            (mpsc::unbounded_channel(), watch::Sender::new(None), watch::Sender::new(None));
        let running = Running {
            node,
            attempt,
            record,
            stop: Stop(stop.subscribe()),
            limit: limit.subscribe(),
            prepared: None,
        };
        tokio::spawn(running.work(queue));
        Self { effects, stop, limit }
    }

    pub(super) fn push(&self, effect: Effect) {
        if let Effect::Prepare(_, launch) = &effect {
            self.limit.send_replace(launch.spec.limit);
        }
        match effect {
            Effect::Stop(_, grace) => _ = self.stop.send_replace(Some(Grace(grace))),
            Effect::Limit(_, limit) => _ = self.limit.send_replace(limit),
            effect => _ = self.effects.send(effect),
        }
    }
}

/// From SIGTERM to SIGKILL, if not the usual time.
#[derive(Clone, Copy)]
struct Grace(Option<Duration>);

#[derive(Clone)]
struct Stop(watch::Receiver<Option<Grace>>);

impl Stop {
    fn is_set(&self) -> bool {
        self.0.borrow().is_some()
    }

    fn grace(&self) -> Option<Duration> {
        self.0.borrow().and_then(|Grace(grace)| grace)
    }

    async fn wait(mut self) {
        let _ = self.0.wait_for(Option::is_some).await;
    }
}

struct Running {
    node: Arc<Node>,
    attempt: Attempt,
    record: Record,
    stop: Stop,
    limit: watch::Receiver<Option<Duration>>,
    prepared: Option<Prepared>,
}

struct Prepared {
    launch: Launch,
    stdout: File,
    stderr: File,
}

impl Running {
    async fn work(mut self, mut effects: mpsc::UnboundedReceiver<Effect>) {
        let attempt = self.attempt;
        while let Some(effect) = effects.recv().await {
            let input = match effect {
                Effect::Prepare(_, launch) => {
                    let result = self.prepare(launch).await;
                    Input::Prepared(
                        attempt,
                        result.map_err(|failure| if self.stop.is_set() { Failure::Stopped } else { failure }),
                    )
                }
                Effect::Start(_) => Input::Ended(attempt, self.run_tasks().await),
                Effect::Clean(_, progress) => {
                    self.record.progress = progress;
                    self.save();
                    let epilog = self.node.config.hooks.epilog.clone();
                    Input::Cleaned(attempt, self.hook("epilog", epilog, std::future::pending()).await)
                }
                Effect::Record(_, progress) => {
                    self.record.progress = progress;
                    self.save();
                    continue;
                }
                Effect::Stop(..) | Effect::Limit(..) | Effect::Forget(_) | Effect::TearDown(_) => continue,
            };
            self.node.tell(input);
        }
        if let Err(error) = self.node.spool.forget(attempt) {
            tracing::warn!(job = %attempt.job, %error, "cannot remove a job's record");
        }
    }

    /// Only the first save must succeed; later ones just help an agent that restarts.
    fn save(&self) {
        if let Err(error) = self.node.spool.save(self.attempt, &self.record) {
            tracing::warn!(job = %self.attempt.job, %error, "cannot update a job's record");
        }
    }

    async fn hook(
        &mut self,
        name: &'static str,
        program: Option<PathBuf>,
        stop: impl Future<Output = ()>,
    ) -> Result<(), String> {
        let Some(program) = program else { return Ok(()) };
        let hook = Hook::start(&self.node, name, &program, &self.record.variables)?;
        self.record.groups.extend(hook.mark());
        self.save();
        let result = hook.finish(stop).await;
        self.record.groups.clear();
        result
    }

    async fn prepare(&mut self, launch: Launch) -> Result<(), Failure> {
        let (node, attempt) = (self.node.clone(), self.attempt);
        let share = launch.ssd.map(|ssd| Share::of(&node, attempt).map(|share| (ssd, share))).transpose();
        let own = [("NODELIST", launch.nodelist.clone()), ("UID", launch.user.0.to_string())];
        let storage = share.iter().flatten().flat_map(|(ssd, share)| share.variables(ssd.bytes));
        let array = launch
            .element
            .iter()
            .flat_map(|own| [("ARRAY_ID", own.array.to_string()), ("ARRAY_INDEX", own.index.to_string())]);
        self.record.variables = hooks::variables(&node, attempt, own.into_iter().chain(storage).chain(array));
        self.record.tag = Some(Uuid::new_v4());
        let recorded = async { node.spool.save(attempt, &self.record).and(node.spool.sync().await) };
        recorded.await.map_err(|error| Failure::Node(format!("cannot record the job: {error}")))?;

        if let Some((_, share)) = share.map_err(Failure::Node)?.filter(|(ssd, _)| ssd.keeper) {
            share.check_not_gone().map_err(Failure::Job)?;
            self.hook("ssd_setup", node.config.hooks.ssd_setup.clone(), self.stop.clone().wait())
                .await
                .map_err(Failure::Job)?;
            share.create().map_err(Failure::Job)?;
        }
        self.hook("prolog", node.config.hooks.prolog.clone(), self.stop.clone().wait())
            .await
            .map_err(Failure::Node)?;

        // The user's paths may be on a file system that hangs.
        let opened = tokio::select! {
            opened = tokio::task::spawn_blocking(move || open_output(&node, attempt, launch)) => opened,
            () = self.stop.clone().wait() => return Err(Failure::Stopped),
        };
        self.prepared = Some(opened.map_err(|error| Failure::Node(error.to_string()))??);
        Ok(())
    }

    /// Returns the highest exit code, once every process is gone.
    async fn run_tasks(&mut self) -> Option<i32> {
        let prepared = self.prepared.take()?;
        let (mut groups, mut unstarted) = (Vec::new(), None);
        let tasks = prepared
            .launch
            .ranks
            .iter()
            .flat_map(|ranks| (0..ranks.count).map(|n| (ranks.task, ranks.first + n)));
        for (task, rank) in tasks.collect::<Vec<_>>() {
            if self.stop.is_set() {
                break;
            }
            let command = prepared.launch.spec.tasks.get(task as usize).map_or(&[][..], |task| &task.command);
            match self.spawn(&prepared, command, rank) {
                Ok(group) => groups.push(group),
                Err(error) => {
                    let (code, why) = launch_failure(command.first().map_or("", String::as_str), &error);
                    self.node.tell(Input::Abort(self.attempt, Outcome::Failed, why));
                    unstarted = Some(code);
                    break;
                }
            }
            // A node may have thousands of tasks, and the heartbeat shares this thread.
            tokio::task::yield_now().await;
        }
        self.record.groups = groups.iter().filter_map(Group::mark).collect();
        self.save();

        let (stop, kill_wait) = (&self.stop, self.node.config.jobs.kill_wait);
        let ended = join_all(groups.into_iter().map(|mut group| async move {
            tokio::select! {
                _ = group.wait() => {}
                () = stop.clone().wait() => group.terminate(stop.grace().unwrap_or(kill_wait)).await,
            }
            group.finish().await
        }));
        let enforce_limit = async {
            if let Some(limit) = passing_of(self.limit.clone()).await {
                let why = format!("the time limit of {} has passed", format_duration(limit));
                self.node.tell(Input::Abort(self.attempt, Outcome::Timeout, why));
            }
            std::future::pending().await
        };
        let codes = tokio::select! {
            codes = ended => codes,
            never = enforce_limit => never,
        };
        self.record.groups.clear();
        self.record.kill().await;
        unstarted.or(codes.into_iter().max())
    }

    fn spawn(
        &self,
        Prepared { launch, stdout, stderr }: &Prepared,
        words: &[String],
        rank: u32,
    ) -> io::Result<Group> {
        let (program, arguments) = words.split_first().ok_or(ErrorKind::NotFound)?;
        let inherited = launch.environment.iter().filter(|(name, _)| !NOT_INHERITED.contains(name));
        Group::spawn(
            Command::new(program)
                .args(arguments)
                .current_dir(&launch.spec.cwd)
                .env_clear()
                .envs(inherited.map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value))))
                .envs(self.record.variables.iter().cloned())
                .envs(self.record.tag.map(|tag| (TAG, tag.to_string())))
                .env("BERTH_TASK_RANK", rank.to_string())
                .stdin(Stdio::null())
                .stdout(stdout.try_clone()?)
                .stderr(stderr.try_clone()?),
        )
    }
}

/// Waits for a time limit to pass, counted from now, however it changes meanwhile.
async fn passing_of(mut limits: watch::Receiver<Option<Duration>>) -> Option<Duration> {
    let started = Instant::now();
    loop {
        let limit = *limits.borrow_and_update();
        tokio::select! {
            () = tokio::time::sleep(limit.unwrap_or_default().saturating_sub(started.elapsed())), if limit.is_some() => return limit,
            changed = limits.changed() => changed.ok()?,
        }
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

fn open_output(node: &Node, attempt: Attempt, launch: Launch) -> Result<Prepared, Failure> {
    let (spec, cwd) = (&launch.spec, Path::new(&launch.spec.cwd));
    if !cwd.is_dir() {
        return Err(Failure::Job(format!("no such directory: {}", spec.cwd)));
    }
    let open = |path: &Path| {
        File::options()
            .create(true)
            .append(true)
            .open(path)
            .map_err(|error| format!("cannot open {}: {error}", path.display()))
    };
    let kept = |stream| open(&node.spool.output_path(attempt, stream)).map_err(Failure::Node);
    let stdout = match spec.output.file(attempt.job, launch.element) {
        Some(file) => open(&cwd.join(file)).map_err(Failure::Job)?,
        None => kept(Stream::Out)?,
    };
    // No task starts before every node is past this point. A device cannot be truncated, and need not be.
    // The elements of an array that share a file must not empty it for one another.
    if attempt.number == 1 && (launch.element.is_none() || spec.output.is_per_element()) {
        let _ = stdout.set_len(0);
    }
    let stderr = match spec.output {
        Output::Split => kept(Stream::Err)?,
        _ => stdout.try_clone().map_err(|error| Failure::Node(error.to_string()))?,
    };
    Ok(Prepared { launch, stdout, stderr })
}
