//! `berth drill`: chooses drills, runs them and prints their reports. The drills themselves are in
//! `chaos/src/drill`.

use std::fs::File;
use std::io;
use std::io::{IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use berth_chaos::drill;
use berth_chaos::drill::{DRILLS, Listener, LiveDrill, Options, Report};
use berth_net::Client;
use berth_net::config::{Config, Setting};
use clap::Args;
use clap::builder::PossibleValuesParser;
use serde_json::json;

use crate::cli::common::client::config_path;
use crate::cli::common::{exit_code, print, success_if};
use crate::daemon::{StopSignals, block_on};

/// Break a local cluster under running jobs, and check that nothing was lost, leaked or run twice
#[derive(Args)]
pub(crate) struct Drill {
    /// The drills to run; leader-kill by default
    #[arg(value_name = "NAME", value_parser = PossibleValuesParser::new(DRILLS.iter().map(|drill| drill.name)))]
    names: Vec<String>,
    /// Run every drill; without --from, all but `upgrade`
    #[arg(long, conflicts_with = "names")]
    all: bool,
    /// For `upgrade`: the binary of the release to start on
    #[arg(long, value_name = "PATH")]
    from: Option<PathBuf>,
    /// List the drills
    #[arg(long, conflicts_with_all = ["names", "all", "from", "live", "report"])]
    list: bool,
    /// Chooses the workload and the hosts that fail; random by default
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Repeat the fault this many times on one cluster
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// Drop packets in a UDP relay, even as root
    #[arg(long)]
    relay: bool,
    /// Override a key of the local cluster's config, as in raft.heartbeat=100ms
    #[arg(long = "set", value_name = "KEY=VALUE")]
    settings: Vec<Setting>,
    /// Make the leader of the configured cluster step down, under canary jobs
    #[arg(long, conflicts_with_all = ["names", "all", "from", "seed", "rounds", "relay", "settings"])]
    live: bool,
    /// With --live: do not ask first
    #[arg(long, requires = "live")]
    yes: bool,
    /// With --live: the queue for the drill's canary jobs
    #[arg(long, requires = "live")]
    queue: Option<String>,
    /// Print JSON, and the timeline on standard error
    #[arg(long)]
    json: bool,
    /// Also write an HTML report
    #[arg(long, value_name = "FILE.html")]
    report: Option<PathBuf>,
}

impl Drill {
    pub(crate) fn run(self, config: Option<&Path>) -> Result<ExitCode> {
        if self.list {
            return self.list().map(|()| ExitCode::SUCCESS);
        }
        let cannot_write = |path: &Path| format!("cannot write {}", path.display());
        if let Some(path) = &self.report {
            // Check now that the report can be written, not after minutes of drills. Appending leaves an old
            // report as it is until there is a new one.
            File::options().create(true).append(true).open(path).with_context(|| cannot_write(path))?;
        }
        let reports = match block_on(async {
            if self.live { self.run_live(config_path(config)?).await } else { self.run_local().await }
        })? {
            Ok(reports) => reports,
            Err(stopped) => return Ok(stopped),
        };
        if let Some(path) = &self.report {
            std::fs::write(path, drill::page(&reports)).with_context(|| cannot_write(path))?;
        }
        let passed = reports.iter().all(|report| report.passed);
        // Ignore an error in printing. `main` treats a closed pipe as success, which must not hide a failed
        // drill.
        let _ = self.print_summary(&reports, passed);
        Ok(success_if(passed))
    }

    fn list(&self) -> Result<()> {
        if self.json {
            let all = DRILLS.iter().map(|drill| json!({ "name": drill.name, "summary": drill.summary }));
            return Ok(print::json(&all.collect::<Vec<_>>())?);
        }
        Ok(print::table(
            ["NAME", "FAULT"],
            DRILLS.iter().map(|drill| [drill.name, drill.summary].map(String::from)),
        )?)
    }

    /// Where the drill's timeline is printed as it happens. With `--json` that is standard error, which
    /// leaves standard output to the JSON.
    fn listener(&self) -> Listener {
        if self.json { |line| _ = writeln!(io::stderr(), "{line}") } else { |line| _ = print::line(line) }
    }

    fn chosen(&self) -> Result<Vec<&'static drill::Drill>> {
        let drills: Vec<_> = if self.all {
            DRILLS.iter().filter(|drill| self.from.is_some() || !drill.needs_older_release()).collect()
        } else if self.names.is_empty() {
            vec![&DRILLS[0]]
        } else {
            self.names.iter().flat_map(|name| DRILLS.iter().find(|drill| drill.name == name)).collect()
        };
        let upgrades = drills.iter().any(|drill| drill.needs_older_release());
        ensure!(
            !upgrades || self.from.is_some(),
            "`upgrade` needs --from, with the binary of an earlier release"
        );
        ensure!(upgrades || self.from.is_none(), "--from is for the drill `upgrade`");
        ensure!(!upgrades || self.rounds == 1, "a cluster is upgraded once, so `upgrade` takes no --rounds");
        Ok(drills)
    }

    /// Runs the chosen drills on local clusters. The inner `Err` is the exit code after a signal has stopped
    /// them.
    async fn run_local(&self) -> Result<Result<Vec<Report>, ExitCode>> {
        let drills = self.chosen()?;
        let find =
            |path: &PathBuf| path.canonicalize().with_context(|| format!("cannot find {}", path.display()));
        let older_program = self.from.as_ref().map(find).transpose()?;
        let seed = self.seed.unwrap_or_else(|| uuid::Uuid::new_v4().as_fields().0.into());
        let program = std::env::current_exe()?;
        let settings = self.settings.clone();
        let listener = self.listener();
        let options = Options {
            program,
            older_program,
            seed,
            rounds: self.rounds,
            relay: self.relay,
            settings,
            listener,
        };
        let mut signals = StopSignals::listen()?;
        let mut reports = Vec::new();
        for drill in drills {
            let gap = if reports.is_empty() { "" } else { "\n" };
            listener(&format_args!("{gap}{}, seed {seed}: {}\n", drill.name, drill.summary));
            let report = tokio::select! {
                report = drill.run(options.clone()) => report.with_context(|| format!("cannot set up {}", drill.name))?,
                signal = signals.next() => return Ok(Err(exit_code(128 + signal.as_raw()))),
            };
            listener(&format_args!("\n{report}"));
            reports.push(report);
        }
        Ok(Ok(reports))
    }

    async fn run_live(&self, config: &Path) -> Result<Result<Vec<Report>, ExitCode>> {
        let live = LiveDrill::plan(Client::new(&Config::load(config)?)?, self.queue.clone()).await?;
        if !self.yes {
            confirm(&live, config)?;
        }
        let mut signals = StopSignals::listen()?;
        let mut stopped = None;
        let listener = self.listener();
        let report = live.run(listener, async { stopped = Some(signals.next().await) }).await;
        if let Some(signal) = stopped {
            return Ok(Err(exit_code(128 + signal.as_raw())));
        }
        let report = report?;
        listener(&format_args!("\n{report}"));
        Ok(Ok(vec![report]))
    }

    fn print_summary(&self, reports: &[Report], passed: bool) -> io::Result<()> {
        let row = |report: &Report| {
            let longest = report.without_service.as_ref().map(|spread| format!("{} ms", spread.max));
            [
                report.name.into(),
                report.verdict().into(),
                print::or_blank(longest),
                format!("{:.1} s", report.seconds),
            ]
        };
        match reports {
            _ if self.json => print::json(&json!({ "passed": passed, "drills": reports })),
            [_] => Ok(()),
            _ => print::line("")
                .and(print::table(["DRILL", "VERDICT", "WITHOUT SERVICE", "TOOK"], reports.iter().map(row))),
        }
    }
}

fn confirm(LiveDrill { leader, .. }: &LiveDrill, config: &Path) -> Result<()> {
    let plan = format!(
        "this runs two canary jobs on the cluster of {}, and makes its leader, server {leader}, step down",
        config.display()
    );
    ensure!(io::stdin().is_terminal(), "{plan}; with no terminal to ask on, confirm with --yes");
    write!(io::stderr(), "berth: {plan}. Go on? [y/N] ")?;
    let answer = io::stdin().lines().next().transpose()?.unwrap_or_default();
    ensure!(["y", "yes"].contains(&&*answer.trim().to_lowercase()), "nothing was done");
    Ok(())
}
