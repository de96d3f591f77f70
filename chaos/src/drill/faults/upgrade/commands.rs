//! Runs the `berth` commands that users and admins would type during an upgrade, from either release.

use std::path::Path;
use std::process::{Output, Stdio};

use anyhow::{Context, Result, ensure};
use berth_sched::job::{JobId, State};
use tokio::process::{Child, Command};

use super::Release;
use crate::checker::DrillJob;
use crate::drill::canary::CanaryJob;
use crate::drill::cluster::DrillCluster;
use crate::drill::{until_true, within};

/// The script of a long step. Each task adds a line to the file `steps` when it begins, and prints a line and
/// ends once the file `go-step` exists.
const STEP: &str = r#"echo "began $BERTH_NODE" >> steps; until [ -e go-step ]; do sleep 0.1; done; echo "ended $BERTH_NODE""#;
const SLURM_SCRIPT: &str = "#!/bin/sh\n#SBATCH --comment=tagged\ntrue\n";

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim().to_owned()
}

impl DrillCluster<'_> {
    pub(super) fn program(&self, release: Release) -> Result<&Path> {
        match release {
            Release::Old => self.older_program.as_deref().context("this drill needs --from"),
            Release::New => Ok(self.local.program()),
        }
    }

    /// A `berth` command of the given release, set up to run as the cluster's admin.
    pub(super) fn command(&self, release: Release, words: &[&str]) -> Result<Command> {
        let mut command = Command::new(self.program(release)?);
        command.args(words).current_dir(&self.work).kill_on_drop(true);
        command.env("BERTH_CONFIG", self.local.config_path()).env_remove("BERTH_JOB_ID");
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command)
    }

    async fn output(&self, release: Release, words: &[&str]) -> Result<Output> {
        within(&format!("`berth {}` ends", words.join(" ")), self.command(release, words)?.output()).await
    }

    /// Runs a command that must succeed, and returns its standard output.
    pub(super) async fn expect_success(&self, release: Release, words: &[&str]) -> Result<String> {
        let output = self.output(release, words).await?;
        ensure!(output.status.success(), "`berth {}` failed: {}", words.join(" "), text(&output.stderr));
        Ok(text(&output.stdout))
    }

    /// Runs a command of the new release that must fail, with `cause` in its error message.
    pub(super) async fn expect_refusal(&self, words: &[&str], cause: &str) -> Result<()> {
        let output = self.output(Release::New, words).await?;
        let message = text(&output.stderr);
        let line = words.join(" ");
        ensure!(!output.status.success(), "`berth {line}` was not refused");
        ensure!(message.contains(cause), "`berth {line}` did not name {cause}: {message}");
        self.timeline.seen(format!("`berth {line}` is refused, and names {cause}"));
        Ok(())
    }

    /// Submits a held job with the `berth` subcommand `verb`, and cancels it. Returns the comment that the
    /// cluster stored for the job.
    pub(super) async fn kept_comment(
        &self,
        release: Release,
        action: &str,
        rest: &[&str],
    ) -> Result<Option<String>> {
        let request = self.submitter.new_request(DrillJob { hold: true, ..DrillJob::default() }, 0);
        let words = [&[action, "--hold", "--name", &request.call.job.name], rest].concat();
        let printed = self.expect_success(release, &words).await?;
        let id: JobId = printed.parse().map_err(anyhow::Error::msg)?;
        self.submitter.note_answer(&request, id);
        within("a job is canceled", self.submitter.cancel(&request, id)).await?;
        Ok(within("a job is shown", self.submitter.await_job(id, State::Finished)).await?.comment)
    }

    /// Submits and cancels a batch script with `#SBATCH --comment`. Returns the comment that the cluster
    /// stored for the job.
    pub(super) async fn kept_slurm_comment(&self, release: Release) -> Result<Option<String>> {
        std::fs::write(self.work.join("slurm-script"), SLURM_SCRIPT)?;
        self.kept_comment(release, "batch", &["slurm-script"]).await
    }

    /// Starts a `berth run` that runs `script` as a step on both of the canary's nodes.
    fn step(&self, release: Release, canary: &CanaryJob, script: &str) -> Result<Child> {
        let mut command = self.command(release, &["run", "-N2", "sh", "-c", script])?;
        Ok(command.env("BERTH_JOB_ID", canary.id.to_string()).spawn()?)
    }

    /// The number of tasks of the long step that have begun.
    fn step_beginnings(&self) -> usize {
        std::fs::read_to_string(self.work.join("steps")).unwrap_or_default().lines().count()
    }

    /// Begins the long step in the canary job, with the old release's `berth run`.
    pub(super) async fn begin_step(&self, canary: &CanaryJob) -> Result<Child> {
        let step = self.step(Release::Old, canary, STEP)?;
        until_true("a step begins", async || Ok(self.step_beginnings() >= canary.nodes.len())).await?;
        self.timeline.note(format!("a step runs in job {}", canary.id));
        Ok(step)
    }

    /// Ends the long step, whose client is `first`, and runs another step in the same job with the new
    /// release. Both must succeed on both nodes.
    pub(super) async fn end_step(&self, canary: &CanaryJob, first: Child) -> Result<()> {
        std::fs::write(self.work.join("go-step"), "")?;
        let second = self.step(Release::New, canary, r#"echo "ended $BERTH_NODE""#)?;
        let mut expected = canary.nodes.each_ref().map(|node| format!("ended {}", node.name));
        expected.sort();
        for step in [first, second] {
            let output = within("a step ends", step.wait_with_output()).await?;
            let printed = text(&output.stdout);
            let mut lines = Vec::from_iter(printed.lines());
            lines.sort_unstable();
            ensure!(output.status.success(), "a step failed: {}", text(&output.stderr));
            ensure!(lines == expected, "a step printed `{printed}`");
        }
        ensure!(self.step_beginnings() == expected.len(), "a step's tasks began twice");
        self.timeline.seen("the step has ended well, and so has a new one in the same job");
        Ok(())
    }
}
