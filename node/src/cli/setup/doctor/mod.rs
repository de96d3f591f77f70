//! `berth doctor`: finds what is wrong with a host or its cluster, and says how to fix it. It changes
//! nothing, and is safe to run beside a daemon.
//!
//! `host.rs` checks this host, and `cluster.rs` checks the servers. This file collects and prints the
//! findings.

mod cluster;
mod host;

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use berth_net::config::Config;
use serde::Serialize;

use super::daemon_files::{CLIENT_CONFIG, SYSTEM_DIR};
use crate::cli::common::print::{plain, word};
use crate::cli::common::{Format, print, success_if};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

/// The result of one check. `--json` prints these fields.
#[derive(Serialize)]
struct Finding {
    /// What was checked, such as `certificate`.
    check: &'static str,
    result: Verdict,
    detail: String,
    /// What to do about a warning or a failure.
    fix: Option<String>,
}

/// The findings so far, in the order in which they were made.
#[derive(Default)]
struct Report(Vec<Finding>);

impl Report {
    fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.0.push(Finding { check, result: Verdict::Ok, detail: detail.to_string(), fix: None });
    }

    fn warn(&mut self, check: &'static str, detail: impl Display, fix: impl Display) {
        self.0.push(Finding {
            check,
            result: Verdict::Warning,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }

    fn fail(&mut self, check: &'static str, detail: impl Display, fix: impl Display) {
        self.0.push(Finding {
            check,
            result: Verdict::Failed,
            detail: detail.to_string(),
            fix: Some(fix.to_string()),
        });
    }
}

/// Checks the named config, or else each config in `/etc/berth`, and then the cluster through one of them.
/// The exit status is failure if any check failed; a warning does not count.
pub(crate) async fn run(named: Option<&Path>, format: Format) -> Result<ExitCode> {
    let usual = [CLIENT_CONFIG, "server.toml", "agent.toml"].map(|name| Path::new(SYSTEM_DIR).join(name));
    let paths: Vec<PathBuf> = match named {
        Some(path) => vec![path.into()],
        None => usual.into_iter().filter(|path| path.exists()).collect(),
    };
    let mut report = Report::default();
    let mut usable = Vec::new();
    if paths.is_empty() {
        let fix = "run `berth cluster init`, or join a cluster with --join, or name a config with --config";
        report.fail("config", format_args!("there is none in {SYSTEM_DIR}"), fix);
    }
    for path in paths {
        match Config::load(&path) {
            Ok(config) if named.is_none() && host::is_another_users(&config) => {
                let detail = format!("{} is for a daemon of another user's", path.display());
                report.warn("config", detail, "to check it too, run this as that user");
            }
            Ok(config) => {
                report.ok("config", path.display());
                if let Some(route) = host::examine(&config, &mut report) {
                    usable.push((route, config));
                }
            }
            Err(error) => report.fail("config", error, "correct that; docs/reference.md lists every key"),
        }
    }
    if let Some((_, config)) = usable.into_iter().min_by_key(|(route, _)| *route) {
        cluster::examine(&config, &mut report).await;
    }
    if format.json {
        print::json(&report.0)?;
    } else {
        for Finding { check, result, detail, fix } in &report.0 {
            print::line(format_args!("{:9}{check:13}{}", word(result), plain(detail)))?;
            if let Some(fix) = fix {
                print::line(format_args!("{:22}to fix: {}", "", plain(fix)))?;
            }
        }
    }
    Ok(success_if(report.0.iter().all(|finding| finding.result != Verdict::Failed)))
}
