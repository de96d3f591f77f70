//! Tests that the data directory and the backup which each release wrote still open, and show what that
//! release showed.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_formats::{recording_folder, recordings, released_versions};
use berth_net::api::allocations::{ListAllocations, Match, Mode};
use berth_net::api::bridge::BridgeSync;
use berth_net::api::jobs::{ListJobs, ShowJob, Submission, Submit};
use berth_net::api::queues::{ListQueues, ListReservations, ListUsage, ShowSettings};
use berth_net::api::resources::{ListForeign, ListNodes, ListResources};
use berth_net::api::tokens::ListApiTokens;
use berth_net::config::Config;
use berth_net::{Call, RpcError};
use berth_sched::job::{Environment, JobId, Uid};
use berth_sched::ledger::{BridgeUpdate, Listing, PodChange};
use berth_sched::pods::{ForeignPod, Gang, Host, Pod, PodInfo};
use berth_sched::request::Flags;
use uuid::Uuid;

use crate::harness::*;

/// The recording was made with the clock this far ahead, so that its finished jobs and request ids have not
/// expired when a test opens it.
const CENTURY_IN_MILLISECONDS: u64 = 100 * 365 * 86_400_000;

/// The commands that make the recorded history. They run with an empty environment, because jobs would store
/// this host's.
const HISTORY: &str = r#"
set -eu
program=$(command -v berth)
berth() { (cd / && env -i PATH=/usr/bin:/bin BERTH_CONFIG="$BERTH_CONFIG" WORD=kept "$program" "$@"); }
berth queue create short --max-time 1h
berth wait "$(berth submit -N2 --ssd 1G true)"
berth wait "$(berth submit sh -c 'exit 3')" || true
held=$(berth submit --hold --queue short -t 5 --name held sh -c 'echo $WORD')
berth submit --dependency "afterok:$held" --array 0-2 true
running=$(berth submit -N2 --ssd 1G --name running sleep 600)
until berth show "$running" --json | grep -q '"state": "running"'; do sleep 0.1; done
berth reservation create later --nodes node0 --start 2300-01-01T00:00 --duration 1h
berth foreign add daemon --node node1 --cores 1
berth token create --name stored
"#;

fn start() -> Cluster {
    let machine = berth_sched::formats::graph::Uniform { racks: 1, nodes: 2, ..FOUR_NODES };
    Cluster::start_with(1, machine.to_toml(), &["nodes.grace=1h", "raft.snapshot_every=48"])
}

/// Calls the cluster's only server directly. An ordinary client would learn the server's recorded address,
/// and follow that instead.
fn try_call<C: Call>(cluster: &Cluster, call: &C) -> Result<C::Reply, RpcError> {
    let config = Config::load(&cluster.local.config_path()).unwrap();
    block_on(async {
        cluster
            .local
            .client()
            .unwrap()
            .dialer()
            .server(&config.servers[0].address)
            .call(call, WAIT_TIMEOUT)
            .await
    })
}

fn call<C: Call>(cluster: &Cluster, call: &C) -> C::Reply {
    let mut reply = Err(RpcError::NotLeader);
    until(&format!("`{}` is answered", C::METHOD), || {
        reply = try_call(cluster, call);
        !matches!(reply, Err(RpcError::NotLeader | RpcError::Unavailable(_)))
    });
    reply.unwrap()
}

fn submission() -> Submission {
    let tasks = vec![Flags::default().task(vec!["true".into()])];
    Submission { name: "retried".into(), tasks, cwd: "/".into(), ..Submission::default() }
}

/// Submits a job with a fixed request id, so that calling this again is a retry.
fn submit(cluster: &Cluster) -> JobId {
    let job = Submission { hold: true, ..submission() };
    call(
        cluster,
        &Submit {
            id: Uuid::from_u128(1),
            user: Uid(1000),
            job,
            environment: Environment::default(),
            inherited: Default::default(),
        },
    )
}

/// Matches an allocation with a fixed key, so that calling this again is a retry.
fn allocate(cluster: &Cluster) -> JobId {
    let request = Match { user: Uid(1000), key: "kept".into(), mode: Mode::Allocate, job: submission() };
    call(cluster, &request).job.unwrap().id
}

/// Sends changes as the Kubernetes bridge would, and returns everything that the ledger tells a new bridge.
fn sync_bridge(cluster: &Cluster, changes: Vec<PodChange>) -> Value {
    let update =
        BridgeUpdate { bridge: Uuid::from_u128(2), number: 1, user: Uid(1000), rack_ssd: 0, changes };
    let reply = call(cluster, &BridgeSync { update, since: None, explain: Vec::new() }).unwrap();
    assert_eq!(reply.refused, []);
    // The recordings have the names that these fields had in the first release. The names are in no format.
    let shown = json!({"stamps": reply.job_updates.all, "jobs": reply.job_updates.jobs}).to_string();
    let shown =
        shown.replace(r#""fingerprints":"#, r#""stamps":"#).replace(r#""foreign_pods":"#, r#""residents":"#);
    serde_json::from_str(&shown).unwrap()
}

fn start_pods(cluster: &Cluster) {
    let capacity = [("cpu".into(), 4000), ("pods".into(), 9)].into();
    let host = Host { capacity, fingerprint: 11, ..Host::default() };
    let info = Arc::new(PodInfo {
        namespace: "x".into(),
        requests: [("cpu".into(), 1000)].into(),
        ..PodInfo::default()
    });
    let foreign_pod = ForeignPod {
        node: "kube0".into(),
        is_static: true,
        info: info.clone(),
        fingerprint: 12,
        volumes: Vec::new(),
    };
    let pod =
        Pod { uid: "u1".into(), name: "trainer".into(), info, fingerprints: [13, 14], ..Pod::default() };
    let changes = vec![
        PodChange::Host("kube0".into(), Some(host)),
        PodChange::ForeignPod("u2".into(), Some(foreign_pod)),
        PodChange::Submit { gang: Gang { pods: vec![pod], ..Gang::default() }, queue: None },
    ];
    sync_bridge(cluster, changes);
    until("the pod runs", || sync_bridge(cluster, Vec::new())["jobs"][0]["state"] == "running");
}

/// Everything that the server shows of its ledger, and its answers to the retries of `submit` and `allocate`.
fn describe(cluster: &Cluster) -> Value {
    let retries = json!({"job": submit(cluster), "allocation": allocate(cluster)});
    let listing = Listing { finished_too: true, ..Listing::default() };
    let mut jobs = Vec::new();
    for job in call(cluster, &ListJobs(listing)).jobs {
        jobs.push(call(cluster, &ShowJob { id: job.id.into(), awaiting: None }));
    }
    json!({
        "retries": retries,
        "jobs": jobs,
        "pods": sync_bridge(cluster, Vec::new()),
        "allocations": call(cluster, &ListAllocations { after: None }),
        "queues": call(cluster, &ListQueues),
        "settings": call(cluster, &ShowSettings),
        "reservations": call(cluster, &ListReservations),
        "usage": call(cluster, &ListUsage),
        "tokens": call(cluster, &ListApiTokens),
        "foreign": call(cluster, &ListForeign { after: None }),
        "nodes": call(cluster, &ListNodes),
        "resources": call(cluster, &ListResources),
    })
}

/// Starts a one-server cluster on the data that the shell command `prepare` puts in `$home`, and describes
/// its ledger.
fn open(prepare: &str) -> Value {
    let cluster = start();
    for daemon in cluster.local.daemons().iter() {
        cluster.local.kill(daemon).unwrap();
    }
    let home = cluster.home(1);
    fs::remove_dir_all(&home).unwrap();
    cluster.sh(&format!("home={home}; {prepare}")).ok();
    cluster.start_server(1);
    describe(&cluster)
}

fn open_directory(recording: &Path) -> Value {
    open(&format!("cp -r {}/data $home", recording.display()))
}

fn restore_backup(recording: &Path) -> Value {
    open(&format!("berth cluster restore {}/backup --run-pending --config $home.toml", recording.display()))
}

/// Asserts that what is shown has every recorded value. A later release may show more keys, but may not
/// change a value.
#[track_caller]
fn assert_has(shown: &Value, recorded: &Value, path: &str) {
    match (shown, recorded) {
        (Value::Object(_), Value::Object(recorded)) => {
            for (key, value) in recorded {
                assert_has(&shown[key], value, &format!("{path}.{key}"));
            }
        }
        // The settings are a list of keys and values.
        (Value::Array(shown), Value::Array(recorded)) if path == ".settings" => {
            for setting in recorded {
                assert!(shown.contains(setting), "{setting} is not among {shown:?}");
            }
        }
        (Value::Array(shown), Value::Array(recorded)) if shown.len() == recorded.len() => {
            for (index, value) in recorded.iter().enumerate() {
                assert_has(&shown[index], value, &format!("{path}[{index}]"));
            }
        }
        // Parsing JSON may change the last digit of a fraction, so compare within a tolerance.
        (Value::Number(shown), Value::Number(recorded)) if recorded.is_f64() => {
            let ratio = shown.as_f64().unwrap() / recorded.as_f64().unwrap();
            assert!((ratio - 1.0).abs() < 1e-14, "{path}: {shown} is not {recorded}");
        }
        _ => assert_eq!(shown, recorded, "{path}"),
    }
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn a_data_directory_of_each_release_opens_whole() {
    for recording in released_versions().map(recordings) {
        assert_has(&open_directory(&recording), &read_json(recording.join("data.json")), "");
    }
}

#[test]
fn a_backup_of_each_release_is_restored_whole() {
    for recording in released_versions().map(recordings) {
        assert_has(&restore_backup(&recording), &read_json(recording.join("backup.json")), "");
        // A restore revokes every API token, so read the backup file itself to check that it has them.
        let ledger = berth_raft::read_backup(fs::File::open(recording.join("backup")).unwrap()).unwrap();
        let tokens = ledger.tokens().live(ledger.now());
        assert_eq!(Vec::from_iter(tokens.map(|(_, token)| &token.name)), ["stored"]);
    }
}

#[test]
fn the_newest_version_is_recorded_and_opens() {
    let scratch = TempDir::new().unwrap();
    let recording = recording_folder().unwrap_or_else(|| scratch.path().into());
    let cluster = start();
    let server = Daemon::Server(1);
    cluster.write("skew", CENTURY_IN_MILLISECONDS.to_string());
    cluster.local.kill(&server).unwrap();
    cluster.local.spawn_with(&server, &[("BERTH_CLOCK_SKEW_FILE", &cluster.path("skew"))]).unwrap();
    cluster.sh(HISTORY).ok();
    let allocation = allocate(&cluster);
    start_pods(&cluster);
    let home = cluster.home(1);
    // Wait for a snapshot of the history so far. What follows is then only in the log, so the recording
    // covers both.
    until("there is a snapshot", || cluster.sh(&format!("berth audit; test -e {home}/snapshot")).code == 0);
    let retries = json!({"job": submit(&cluster), "allocation": allocation});
    cluster.sh("berth node drain node1 --reason stored").ok();
    let to = recording.display();
    cluster.sh(&format!("berth cluster backup {to}/backup")).ok();
    cluster.stop_servers();
    // The recording has no certificates, so remove the `owner` file, which ties the directory to this
    // cluster.
    cluster.sh(&format!("rm -rf {to}/data && cp -r {home} {to}/data && rm {to}/data/owner")).ok();
    for (name, shown) in
        [("data.json", open_directory(&recording)), ("backup.json", restore_backup(&recording))]
    {
        assert_eq!(shown["retries"], retries);
        fs::write(recording.join(name), shown.to_string() + "\n").unwrap();
    }
}
