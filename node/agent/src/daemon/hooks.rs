//! The site's programs. They may run privileged, so nothing of the submitter's reaches them.

use std::fs::File;
use std::io;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use berth_sched::job::Attempt;
use berth_sched::text::units::format_duration;

use super::AgentContext;
use crate::supervisor::{ProcessGroup, ProcessGroupId};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How much of a failed hook's output goes into the reason.
const TAIL_BYTES: u64 = 400;

/// The `BERTH_*` variables.
pub(super) type Variables = Vec<(String, String)>;

pub(super) fn variables(
    node: &AgentContext,
    attempt: Attempt,
    more: impl IntoIterator<Item = (&'static str, String)>,
) -> Variables {
    let own = [
        ("JOB_ID", attempt.job.to_string()),
        ("ATTEMPT", attempt.number.to_string()),
        ("NODE", node.name.clone()),
    ];
    own.into_iter().chain(more).map(|(name, value)| (format!("BERTH_{name}"), value)).collect()
}

pub(super) struct Hook {
    name: &'static str,
    group: ProcessGroup,
    output: File,
    timeout: Duration,
    kill_timeout: Duration,
}

impl Hook {
    pub(super) fn start(
        node: &AgentContext,
        name: &'static str,
        program: &Path,
        variables: &Variables,
    ) -> Result<Self, String> {
        let start = || -> io::Result<_> {
            let output = node.kept.scratch()?;
            let mut command = Command::new(program);
            command
                .env_clear()
                .env("PATH", PATH)
                .envs(variables.iter().cloned())
                .current_dir("/")
                .process_group(0);
            command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output.try_clone()?);
            Ok(Self {
                name,
                group: ProcessGroup::spawn(&mut command)?,
                output,
                timeout: node.config.hooks.timeout,
                kill_timeout: node.config.jobs.kill_timeout,
            })
        };
        start().map_err(|error| format!("cannot run the {name} hook {}: {error}", program.display()))
    }

    pub(super) fn mark(&self) -> Option<ProcessGroupId> {
        self.group.mark()
    }

    /// Waits for it, unless `stop` comes first. A hook that does not succeed is killed with its children.
    pub(super) async fn finish(mut self, stop: impl Future<Output = ()>) -> Result<(), String> {
        let what = tokio::select! {
            code = self.group.wait() => match code {
                0 => {
                    self.group.let_go();
                    return Ok(());
                }
                code => format!("exited with {code}"),
            },
            () = tokio::time::sleep(self.timeout) => format!("did not end within {}", format_duration(self.timeout)),
            () = stop => "was stopped".into(),
        };
        // One that is stuck in the kernel has failed all the same.
        let _ = tokio::time::timeout(self.kill_timeout, self.group.finish()).await;
        let said = tail(self.output).unwrap_or_default();
        Err(format!("the {} hook {what}{}{said}", self.name, if said.is_empty() { "" } else { ": " }))
    }
}

fn tail(mut output: File) -> io::Result<String> {
    let mut bytes = Vec::new();
    output.seek(SeekFrom::Start(output.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
    output.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim().lines().collect::<Vec<_>>().join("; "))
}
