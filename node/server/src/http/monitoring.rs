//! Health, readiness and Prometheus's metrics. Each server answers from its own ledger, even without a quorum.

use std::fmt::Write;
use std::path::{Path, PathBuf};

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use berth_net::Credentials;
use berth_net::api::overview::Overview;
use berth_raft::Replica;

use super::caller::METRICS;
use super::problem::Problem;
use crate::handlers::{overview, stats};

pub(super) fn probes(replica: Replica) -> Router {
    let ready = async move || {
        let status = replica.status();
        let obstacles = [
            (replica.trouble().is_some(), "this server cannot write; see `berth status`"),
            (!status.votes, "this server has no vote yet"),
            (!replica.is_in_touch().await, "this server is in touch with no leader"),
        ];
        let first = obstacles.into_iter().find(|(applies, _)| *applies);
        first.map_or(Ok("ready\n"), |(_, why)| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)))
    };
    Router::new().route("/healthz", get("alive\n")).route("/readyz", get(ready))
}

pub(super) fn metrics(replica: Replica, credentials: PathBuf) -> Router {
    let answer = async move || {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], measure(&replica, &credentials).await)
    };
    Router::new().route(METRICS, get(answer))
}

#[derive(Default)]
struct Page(String);

impl Page {
    /// Each sample has its labels, as they are written.
    fn family(&mut self, name: &str, help: &str, samples: impl IntoIterator<Item = (String, f64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        let _ = writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}");
        samples.into_iter().for_each(|(labels, value)| _ = writeln!(self.0, "{name}{labels} {value}"));
    }

    fn one(&mut self, name: &str, help: &str, value: impl Into<f64>) {
        self.family(name, help, [(String::new(), value.into())]);
    }

    fn by_state<const N: usize>(&mut self, name: &str, help: &str, counts: [(&str, u64); N]) {
        self.family(
            name,
            help,
            counts.map(|(state, count)| (format!(r#"{{state="{state}"}}"#), count as f64)),
        );
    }
}

async fn measure(replica: &Replica, credentials: &Path) -> String {
    let mut page = Page::default();
    let status = replica.status();
    let cost = stats::cost();
    page.one("berth_server_is_leader", "Whether this server leads, with a quorum behind it.", status.leads);
    page.one(
        "berth_server_has_leader",
        "Whether this server is in touch with a leader.",
        replica.is_in_touch().await,
    );
    page.one(
        "berth_server_in_trouble",
        "Whether this server acknowledges nothing, as after a disk failure.",
        replica.trouble().is_some(),
    );
    page.one("berth_raft_term", "It rises with each election.", status.term as f64);
    page.one(
        "berth_raft_applied_index",
        "The last log entry that this server has applied.",
        replica.last_applied() as f64,
    );
    page.one("berth_format_version", "The cluster's format version.", replica.version().0);
    page.one(
        "berth_server_newest_format_version",
        "The newest format version that this server knows. An upgrade is pending while it is above the cluster's.",
        replica.newest_version().0,
    );
    let release = format!(r#"{{version="{}"}}"#, env!("CARGO_PKG_VERSION"));
    page.family("berth_build_info", "This server's release, as a label.", [(release, 1.0)]);
    page.one("process_resident_memory_bytes", "This server's memory.", cost.memory as f64);
    page.one("process_cpu_seconds_total", "This server's processor time.", cost.cpu.as_secs_f64());
    if let Some(expires) = Credentials::load(credentials).ok().and_then(|own| own.identity().expires) {
        page.one(
            "berth_certificate_expiry_timestamp_seconds",
            "When this server's certificate expires.",
            expires as f64,
        );
    }
    let Ok((Overview { counts, totals, .. }, [submitted, ..])) =
        replica.read(|ledger| overview::of_machine(ledger).map(|own| (own, ledger.counts())))
    else {
        return page.0;
    };
    page.one("berth_jobs_submitted_total", "The job ids that have been given out.", submitted as f64);
    page.by_state(
        "berth_jobs",
        "Jobs that have not finished.",
        [("running", counts.running), ("waiting", counts.waiting)],
    );
    let up = counts.nodes - counts.down - counts.drained;
    page.by_state("berth_nodes", "Nodes.", [("up", up), ("drained", counts.drained), ("down", counts.down)]);
    page.one(
        "berth_quarantined_shares",
        "Shares of SSD that could not be torn down.",
        counts.quarantined as f64,
    );
    let pools = totals.iter().flat_map(|(kind, pool)| {
        let kind = kind.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        [
            ("free", pool.free),
            ("allocated", pool.allocated),
            ("foreign", pool.foreign),
            ("unavailable", pool.unavailable),
            ("overcommit", pool.overcommit),
        ]
        .map(|(state, amount)| (format!(r#"{{type="{kind}",state="{state}"}}"#), amount.0))
    });
    page.family("berth_resources", "Resources, with memory and storage in GiB.", pools);
    page.0
}
