//! The Prometheus metrics at `/metrics`. Each server answers from its own ledger, even without a quorum.
//!
//! # Adding a metric
//!
//! 1. Register it in [`register_server`] if it is about this server, or in [`register_cluster`] if it comes
//!    from the ledger. The library adds `_total` to a counter's name, and a full stop to each help text.
//! 2. Add its name and type to the sorted list in `tests/watching.rs`, and a row to `docs/monitoring.md`.
//! 3. If an admin should be alerted by it, add a rule to `deploy/prometheus/alerts.yaml`. The dashboard is in
//!    `deploy/grafana/`.

use std::fmt;
use std::path::{Path, PathBuf};

use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use berth_net::Credentials;
use berth_net::api::measurements::{BUCKETS_PER_DOUBLING, Histogram, Measurements};
use berth_net::api::overview::Overview;
use berth_raft::Replica;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use super::caller::METRICS;
use crate::handlers::{overview, stats};

/// A gauge that has one value for each set of labels. The library's `Family` would print them in a different
/// order each time.
#[derive(Debug, Default)]
struct LabelledGauge(Vec<(Vec<(&'static str, String)>, f64)>);

impl EncodeMetric for LabelledGauge {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        for (labels, value) in &self.0 {
            let mut sample = encoder.encode_family(labels)?;
            // A whole number is printed without `.0`.
            if value.fract() == 0.0 {
                sample.encode_gauge(&(*value as i64))?;
            } else {
                sample.encode_gauge(value)?;
            }
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Gauge
    }
}

/// The counter of started jobs, by who searched for their resources.
#[derive(Debug)]
struct Placements([(&'static str, u64); 2]);

impl EncodeMetric for Placements {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        for (by, count) in self.0 {
            encoder.encode_family(&[("by", by)])?.encode_counter::<NoLabelSet, _, u64>(&count, None)?;
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Counter
    }
}

/// A histogram of times, with one bucket for each doubling.
#[derive(Debug)]
struct Seconds(Histogram);

impl EncodeMetric for Seconds {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let mut buckets = Vec::new();
        let mut merged = 0;
        for (position, (bound, count)) in self.0.buckets().enumerate() {
            merged += count;
            if position % BUCKETS_PER_DOUBLING == 0 || bound.is_infinite() {
                buckets.push((bound, std::mem::take(&mut merged)));
            }
        }
        encoder.encode_histogram::<NoLabelSet>(self.0.sum.as_secs_f64(), self.0.count(), &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

/// `credentials` is the file with this server's certificate, whose expiry is a metric.
pub(super) fn routes(replica: Replica, credentials: PathBuf) -> Router {
    let answer = async move || {
        let mut registry = Registry::default();
        register_server(&mut registry, &replica, &credentials).await;
        register_measurements(&mut registry, replica.measurements().clone());
        register_cluster(&mut registry, &replica);
        let mut page = String::new();
        match prometheus_text::encode(&mut page, &registry) {
            Ok(()) => Ok(([(CONTENT_TYPE, prometheus_text::CONTENT_TYPE)], page)),
            Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
        }
    };
    Router::new().route(METRICS, get(answer))
}

/// The metrics of this server's process, and of its part in Raft.
async fn register_server(registry: &mut Registry, replica: &Replica, credentials: &Path) {
    let status = replica.status();
    let has_leader = replica.is_in_touch().await;
    let process = stats::process_stats();
    let mut gauge = |name, help, value: u64| registry.register(name, help, ConstGauge::new(value));
    gauge(
        "berth_server_is_leader",
        "Whether this server leads, with a quorum behind it",
        status.leads.into(),
    );
    gauge("berth_server_has_leader", "Whether this server is in touch with a leader", has_leader.into());
    gauge(
        "berth_server_in_trouble",
        "Whether this server acknowledges nothing, as after a disk failure",
        replica.trouble().is_some().into(),
    );
    gauge("berth_raft_term", "The Raft term, which rises with each election", status.term);
    gauge(
        "berth_raft_applied_index",
        "The last log entry that this server has applied",
        replica.last_applied(),
    );
    gauge("berth_format_version", "The cluster's format version", replica.version().0.into());
    gauge(
        "berth_server_newest_format_version",
        "The newest format version that this server knows. An upgrade is pending while it is above the cluster's",
        replica.newest_version().0.into(),
    );
    gauge("process_resident_memory_bytes", "This server's memory", process.memory);
    if let Ok(credentials) = Credentials::load(credentials)
        && let Some(expires) = credentials.identity().expires
    {
        gauge(
            "berth_certificate_expiry_timestamp_seconds",
            "When this server's certificate expires",
            expires,
        );
    }
    registry.register(
        "process_cpu_seconds",
        "This server's processor time",
        ConstCounter::new(process.cpu.as_secs_f64()),
    );

    let mut release = LabelledGauge::default();
    release.0.push((vec![("version", env!("CARGO_PKG_VERSION").into())], 1.0));
    registry.register("berth_build_info", "This server's release, as a label", release);
}

/// What this server has measured of its own work.
fn register_measurements(registry: &mut Registry, measurements: Measurements) {
    let Measurements {
        submission,
        commit,
        pass,
        start,
        next_start: _,
        takeover,
        placed_by_shards,
        placed_by_leader,
        standbys,
    } = measurements;
    let histograms = [
        ("berth_submission_seconds", "From the arrival of a submission until it is committed", submission),
        ("berth_commit_seconds", "From proposing a log entry until it is applied", commit),
        ("berth_pass_seconds", "The time of a scheduling pass", pass),
        (
            "berth_start_seconds",
            "From a release or a submission until the grant that it allows is committed",
            start,
        ),
        ("berth_takeover_seconds", "From the last message of a leader until this server leads", takeover),
    ];
    for (name, help, histogram) in histograms {
        registry.register(name, help, Seconds(histogram));
    }
    let placements = Placements([("shard", placed_by_shards), ("leader", placed_by_leader)]);
    registry.register("berth_placements", "Started jobs, by who searched for their resources", placements);
    registry.register(
        "berth_standbys",
        "The agents for which this server stands by",
        ConstGauge::new(standbys),
    );
}

/// The metrics of jobs, nodes and resources. A cluster that has no inventory yet has none.
fn register_cluster(registry: &mut Registry, replica: &Replica) {
    let (overview, [submitted, ..]) =
        replica.read(|ledger| (overview::without_jobs(ledger), ledger.counts()));
    let Ok(Overview { counts, totals, .. }) = overview else { return };
    registry.register(
        "berth_jobs_submitted",
        "The job ids that have been given out",
        ConstCounter::new(submitted),
    );
    let jobs = by_state(&[("running", counts.running), ("waiting", counts.waiting)]);
    registry.register("berth_jobs", "Jobs that have not finished", jobs);
    let up = counts.nodes - counts.down - counts.drained;
    let nodes = by_state(&[("up", up), ("drained", counts.drained), ("down", counts.down)]);
    registry.register("berth_nodes", "Nodes", nodes);
    registry.register(
        "berth_quarantined_shares",
        "SSD shares that could not be torn down",
        ConstGauge::new(counts.quarantined),
    );

    let mut resources = LabelledGauge::default();
    for (kind, pool) in totals {
        let amounts = [
            ("free", pool.free),
            ("allocated", pool.allocated),
            ("foreign", pool.foreign),
            ("unavailable", pool.unavailable),
            ("overcommit", pool.overcommit),
        ];
        for (state, amount) in amounts {
            resources.0.push((vec![("type", kind.clone()), ("state", state.into())], amount.0));
        }
    }
    registry.register("berth_resources", "Resources, with memory and storage in GiB", resources);
}

/// A gauge with a label `state`, and a count for each state.
fn by_state(counts: &[(&str, u64)]) -> LabelledGauge {
    let mut gauge = LabelledGauge::default();
    for &(state, count) in counts {
        gauge.0.push((vec![("state", state.into())], count as f64));
    }
    gauge
}
