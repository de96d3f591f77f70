//! `berth doctor`. It changes nothing, and is safe beside a running daemon.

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

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    result: Verdict,
    detail: String,
    fix: Option<String>,
}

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

/// With no config named, it checks all that this host has.
pub(crate) async fn run(named: Option<&Path>, format: Format) -> Result<ExitCode> {
    let usual = [CLIENT_CONFIG, "server.toml", "agent.toml"].map(|name| Path::new(SYSTEM_DIR).join(name));
    let paths: Vec<PathBuf> = named
        .map_or_else(|| usual.into_iter().filter(|path| path.exists()).collect(), |path| vec![path.into()]);
    let mut report = Report::default();
    let mut usable = Vec::new();
    if paths.is_empty() {
        let fix = "run `berth cluster init`, or join a cluster with --join, or name a config with --config";
        report.fail("config", format_args!("there is none in {SYSTEM_DIR}"), fix);
    }
    for path in paths {
        match Config::load(&path) {
            Ok(config) if named.is_none() && host::is_anothers(&config) => {
                let detail = format!("{} is for a daemon of another user's", path.display());
                report.warn("config", detail, "to check it too, run this as that user");
            }
            Ok(config) => {
                report.ok("config", path.display());
                usable.extend(host::examine(&config, &mut report).map(|route| (route, config)));
            }
            Err(error) => report.fail("config", error, "correct that; docs/reference.md lists every key"),
        }
    }
    if let Some((_, config)) = usable.into_iter().min_by_key(|(route, _)| *route) {
        cluster::examine(&config, &mut report).await;
    }
    if format.json {
        print::json(&report.0)?;
    }
    for Finding { check, result, detail, fix } in report.0.iter().filter(|_| !format.json) {
        print::line(format_args!("{:9}{check:13}{}", word(result), plain(detail)))?;
        for fix in fix.iter() {
            print::line(format_args!("{:22}to fix: {}", "", plain(fix)))?;
        }
    }
    Ok(success_if(report.0.iter().all(|finding| finding.result != Verdict::Failed)))
}
