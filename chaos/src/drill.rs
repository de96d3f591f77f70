//! The leader-kill drill. It trusts what the jobs themselves wrote, not the scheduler's word.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_net::Client;
use berth_net::api::{Audit, ListResources, Resources, ShowJob, Submission, Submit};
use berth_net::view::Job;
use berth_sched::graph::Uniform;
use berth_sched::job::{Environment, JobId, Outcome, State, Uid};
use berth_sched::request::Flags;
use berth_sched::text::hostlist;
use berth_sched::text::units::GIB;

use crate::{Blueprint, Daemon, LocalCluster};

const MACHINE: Uniform = Uniform { racks: 2, nodes: 4, cores: 4, gpus: 0, memory: 8 * GIB, ssd: 100 * GIB };
const TIMEOUT: Duration = Duration::from_secs(60);
/// Unusual, so that it cannot arrive by accident.
const EXIT_CODE: i32 = 42;

/// Each task notes its start and end, and keeps a file on the SSD until it is told to go.
const TASK: &str = r#"
echo "start $BERTH_JOB_ID $BERTH_NODE" >> journal
echo "$BERTH_NODE" > "$BERTH_SSD/$BERTH_NODE" || exit 1
while [ ! -e go ]; do sleep 0.02; done
[ "$(cat "$BERTH_SSD/$BERTH_NODE")" = "$BERTH_NODE" ] || exit 1
echo "end $BERTH_JOB_ID $BERTH_NODE" >> journal
exit "$1"
"#;

/// Kills the leader under a job that holds all the SSD, and tells whether every promise held.
pub async fn leader_kill(program: &Path, out: &mut dyn Write) -> Result<bool> {
    let began = Instant::now();
    let blueprint = Blueprint { servers: 3, resources: MACHINE.to_toml().into_bytes(), settings: Vec::new() };
    let cluster = LocalCluster::start(program, None, &blueprint)?;
    let work = cluster.dir().join("drill");
    fs::create_dir(&work)?;
    let mut drill = Drill { client: cluster.client()?, cluster: &cluster, work, out, began, held: true };
    let finished = tokio::time::timeout(TIMEOUT, drill.run()).await;
    finished.with_context(|| format!("the drill made no progress for {} seconds", TIMEOUT.as_secs()))??;
    Ok(drill.held)
}

struct Drill<'a> {
    cluster: &'a LocalCluster,
    client: Client,
    work: PathBuf,
    out: &'a mut dyn Write,
    began: Instant,
    held: bool,
}

impl Drill<'_> {
    async fn run(&mut self) -> Result<()> {
        self.cluster.ready().await?;
        let idle = self.client.call(&ListResources).await?;
        self.note(format!("3 servers and {} nodes in {} racks are up", MACHINE.nodes, MACHINE.racks))?;

        let all_ssd = Flags { nodes: Some(MACHINE.nodes), ssd: MACHINE.ssd / 2, ..Flags::default() };
        let request = self.submission(&all_ssd, &["sh", "-c", TASK, "sh", &EXIT_CODE.to_string()])?;
        let holder = self.client.call(&request).await?;
        let waiter = self.client.call(&self.submission(&all_ssd, &["sh", "-c", TASK, "sh", "0"])?).await?;
        while self.journal().len() < MACHINE.nodes as usize {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        let nodes = hostlist::compress(&self.job(holder, State::Running).await?.nodes);
        self.note(format!("job {holder} runs on {nodes} and holds all the SSD; job {waiter} waits for it"))?;

        let (probe, takeover) = self.kill_leader().await?;
        let during =
            (self.job(holder, State::Running).await?.state, self.job(waiter, State::Pending).await?.state);
        let ssd_free = self.client.call(&ListResources).await?.totals.get("ssd").map(|pool| pool.free.0);
        let retried = self.client.call(&request).await?;
        fs::write(self.work.join("go"), "")?;
        let (first, second) =
            (self.job(holder, State::Finished).await?, self.job(waiter, State::Finished).await?);
        self.note(format!("jobs {holder} and {waiter} have finished"))?;

        let audit = self.client.call(&Audit).await?;
        self.note(format!(
            "audited {} servers, {} shards and {} agents",
            audit.servers, audit.shards, audit.agents
        ))?;
        writeln!(self.out)?;
        let journal = self.journal();
        let lines = |what: &str, job: JobId| -> Vec<usize> {
            (0..journal.len()).filter(|&line| journal[line].starts_with(&format!("{what} {job} "))).collect()
        };
        let once = |job: &Job| {
            let started = |node: &String| {
                journal.iter().filter(|line| **line == format!("start {} {node}", job.id)).count()
            };
            job.attempt == 1
                && lines("start", job.id).len() == job.nodes.len()
                && job.nodes.iter().all(|node| started(node) == 1)
        };
        let ended = |job: &Job, outcome, code| (job.outcome, job.exit_code) == (Some(outcome), Some(code));
        self.check(
            "the job kept its nodes and SSD through the takeover",
            during == (State::Running, State::Pending) && ssd_free == Some(0.0),
        )?;
        self.check("every task started exactly once", once(&first) && once(&second))?;
        self.check(
            "SSD files survived, and every exit code arrived",
            ended(&first, Outcome::Failed, EXIT_CODE)
                && ended(&second, Outcome::Completed, 0)
                && ended(&probe, Outcome::Completed, 0),
        )?;
        self.check(
            "the waiting job started only after the first had ended",
            lines("end", holder).last() < lines("start", waiter).first(),
        )?;
        self.check("a retried submission got its first answer from the new leader", retried == holder)?;
        self.check("every count is back at its start", self.client.call(&ListResources).await? == idle)?;
        self.check(
            "the audit is clean",
            audit.mismatches.is_empty() && audit.agents == MACHINE.nodes as usize,
        )?;
        audit.mismatches.iter().try_for_each(|mismatch| writeln!(self.out, "        {mismatch}"))?;
        let verdict = if self.held { "PASS" } else { "FAIL" };
        Ok(writeln!(self.out, "\n{verdict}: takeover took {} ms", takeover.as_millis())?)
    }

    /// Returns a job submitted right after the kill, and how long the cluster took to accept it.
    async fn kill_leader(&mut self) -> Result<(Job, Duration)> {
        let old = self.client.status().await?.leader.context("the cluster has no leader")?;
        // Short enough to be backfilled around the waiting job.
        let mut probe = self.submission(&Flags::default(), &["true"])?;
        probe.job.limit = Some(TIMEOUT);
        let killed = Instant::now();
        self.cluster.kill(&Daemon::Server(old))?;
        self.note(format!("killed the leader, server {old}, with SIGKILL"))?;
        let probe = self.client.call(&probe).await?;
        let takeover = killed.elapsed();
        self.note(format!("a new leader accepted job {probe}, {} ms after the kill", takeover.as_millis()))?;
        let probe = self.job(probe, State::Finished).await?;
        self.note(format!("job {} has run, {} ms after the kill", probe.id, killed.elapsed().as_millis()))?;
        ensure!(self.cluster.pid(&Daemon::Server(old)).is_none(), "server {old} survived SIGKILL");
        Ok((probe, takeover))
    }

    fn submission(&self, flags: &Flags, command: &[&str]) -> Result<Submit> {
        let job = Submission {
            name: "drill".into(),
            resources: Resources::Flags(flags.clone()),
            tasks: vec![flags.task(command.iter().map(ToString::to_string).collect())],
            cwd: self.work.to_str().context("the temporary directory's name is not UTF-8")?.to_owned(),
            ..Submission::default()
        };
        let mut environment = Environment::default();
        environment.push(
            b"PATH",
            std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into()).as_encoded_bytes(),
        );
        Ok(Submit {
            id: uuid::Uuid::new_v4(),
            user: Uid(rustix::process::getuid().as_raw()),
            job,
            environment,
        })
    }

    /// The job, once it is in this state or a later one.
    async fn job(&self, id: JobId, state: State) -> Result<Job> {
        loop {
            let job = self.client.call(&ShowJob { id: id.into(), awaiting: Some(state) }).await?.job;
            if job.state >= state {
                return Ok(job);
            }
        }
    }

    fn journal(&self) -> Vec<String> {
        fs::read_to_string(self.work.join("journal")).unwrap_or_default().lines().map(str::to_owned).collect()
    }

    fn note(&mut self, text: String) -> Result<()> {
        Ok(writeln!(self.out, "{:7.3} s  {text}", self.began.elapsed().as_secs_f64())?)
    }

    fn check(&mut self, promise: &str, held: bool) -> Result<()> {
        self.held &= held;
        Ok(writeln!(self.out, "{:>6}  {promise}", if held { "ok" } else { "BROKEN" })?)
    }
}
