//! Tests of what an admin watches a cluster with: health probes, metrics, logs, `berth doctor`, `berth top`
//! and the dashboard.

use std::os::unix::net::UnixDatagram;

use crate::harness::*;
use crate::http::client::Api;

fn metric(page: &Value, name: &str) -> f64 {
    let value = page.as_str().unwrap().lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
    value.unwrap_or_else(|| panic!("no {name} in {page}")).parse().unwrap()
}

#[test]
fn probes_and_metrics_follow_the_cluster_and_answer_without_a_quorum() {
    let cluster = Cluster::start(&[]);
    let open = Api::of(&cluster, 1);
    let token = cluster.sh("berth token create").ok();
    let api = open.holding(token.trim());
    cluster.sh("berth submit -N2 --ssd 10G sleep 600; berth submit --hold true; berth node drain node3").ok();
    until("the metrics have caught up", || {
        let page = api.get("/metrics");
        let names = [
            r#"berth_jobs{state="running"}"#,
            r#"berth_jobs{state="waiting"}"#,
            r#"berth_nodes{state="drained"}"#,
        ];
        names.map(|name| metric(&page, name)) == [1.0; 3]
    });
    let page = api.get("/metrics");
    assert_eq!(metric(&page, r#"berth_resources{type="ssd",state="allocated"}"#), 20.0);
    assert_eq!(metric(&page, "berth_jobs_submitted_total"), 2.0);
    let declared = page.as_str().unwrap().lines().filter_map(|line| line.strip_prefix("# TYPE "));
    let mut declared = Vec::from_iter(declared);
    declared.sort_unstable();
    let expected = [
        "berth_build_info gauge",
        "berth_commit_seconds histogram",
        "berth_format_version gauge",
        "berth_jobs gauge",
        "berth_jobs_submitted_total counter",
        "berth_nodes gauge",
        "berth_pass_seconds histogram",
        "berth_placements_total counter",
        "berth_quarantined_shares gauge",
        "berth_raft_applied_index gauge",
        "berth_raft_term gauge",
        "berth_resources gauge",
        "berth_server_has_leader gauge",
        "berth_server_in_trouble gauge",
        "berth_server_is_leader gauge",
        "berth_server_newest_format_version gauge",
        "berth_standbys gauge",
        "berth_start_seconds histogram",
        "berth_submission_seconds histogram",
        "berth_takeover_seconds histogram",
        "process_cpu_seconds_total counter",
        "process_resident_memory_bytes gauge",
    ];
    assert_eq!(declared, expected);
    // Every metric that the alerting rules or the Grafana dashboard name must exist. The certificate's is
    // skipped, because this cluster's certificates do not expire.
    let files =
        [include_str!("../deploy/prometheus/alerts.yaml"), include_str!("../deploy/grafana/dashboard.json")];
    let words =
        files.iter().flat_map(|file| file.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    for name in words.filter(|word| word.starts_with("berth_") && !word.contains("certificate")) {
        assert!(page.as_str().unwrap().contains(&format!("\n{name}")), "no metric is called {name}");
    }
    // The leader has measured its own work.
    let leader = Api::of(&cluster, cluster.json("status")["leader"].as_u64().unwrap()).holding(token.trim());
    let measured = leader.get("/metrics");
    assert_eq!(metric(&measured, r#"berth_submission_seconds_bucket{le="+Inf"}"#), 2.0);
    until("the start is counted", || {
        let measured = leader.get("/metrics");
        ["berth_start_seconds_count", r#"berth_placements_total{by="shard"}"#]
            .map(|name| metric(&measured, name))
            == [1.0; 2]
    });
    open.ask("GET /metrics").expect(401);
    until("it is ready", || open.ask("GET /readyz").status == 200);

    for server in cluster.servers().skip(1) {
        cluster.local.kill(&server).unwrap();
    }
    until("it is not ready", || open.ask("GET /readyz").status == 503);
    let warned = format!("grep 'in touch with no leader' {}/server-1.log", cluster.local.dir().display());
    until("it has said so", || cluster.sh(&warned).code == 0);
    assert_eq!(open.get("/healthz"), "alive\n");
    let page = api.get("/metrics");
    assert_eq!(
        ["berth_server_is_leader", "berth_server_has_leader"].map(|name| metric(&page, name)),
        [0.0; 2]
    );
}

/// Runs `berth doctor`, and returns its exit status and its findings. Asserts that each finding which is not
/// `ok` says how to fix it.
fn findings(cluster: &Cluster, line: &str) -> (i32, Vec<String>) {
    let ran = cluster.sh(&format!("{line} --json"));
    let all: Vec<Value> = serde_json::from_str(&ran.out).unwrap();
    assert!(all.iter().all(|finding| finding["fix"].is_string() == (finding["result"] != "ok")), "{all:?}");
    let text =
        |finding: &Value| ["result", "check", "detail"].map(|key| finding[key].as_str().unwrap()).join(" ");
    (ran.code, all.iter().map(text).collect())
}

#[test]
fn doctor_passes_a_sound_host_and_names_each_fault() {
    let cluster = Cluster::start(&[]);
    let dir = cluster.local.dir().display();
    let expect = |line: &str, code, wanted: &[&str]| {
        let (status, all) = findings(&cluster, line);
        let has = |words: &&str| all.iter().any(|finding| finding.starts_with(words));
        assert!(status == code && wanted.iter().all(has), "{line}: {status} {all:#?}");
    };
    let agent = format!("berth doctor --config {dir}/node0.toml");
    expect(
        "berth doctor",
        0,
        &["ok config", "ok certificate", "ok server 3", "ok clock", "ok quorum", "ok nodes all 4"],
    );
    expect(&agent, 0, &["ok certificate agent node0", "ok ssd", "ok server 1"]);
    expect(&format!("BERTH__SSD_DIR=absent {agent}"), 1, &["failed ssd"]);
    expect(&format!("BERTH__JOBS__CGROUPS=false {agent}"), 0, &["warning cgroups they are turned off"]);
    expect(&format!("BERTH__DATA_DIR=/dev/null/data {agent}"), 1, &["failed sync"]);
    expect(&format!("BERTH__CREDENTIALS=/dev/null {agent}"), 1, &["failed certificate"]);
    let server = format!("berth doctor --config {dir}/server-1.toml");
    expect(&server, 0, &["ok certificate server 1", "ok sync", "ok quorum"]);
    expect(&format!("BERTH__HTTP__LISTEN=0.0.0.0:8443 {server}"), 1, &["failed http"]);
    expect(&format!("BERTH__LISTEN=nonsense {server}"), 1, &["failed config cannot listen"]);
    cluster.write("typo.toml", "[nodes]\ngrase = '1m'\n");
    expect(
        "berth doctor --config typo.toml",
        1,
        &["failed config typo.toml: line 2, column 1: unknown field `grase`; did you mean `grace`?"],
    );
    for server in cluster.servers().skip(1) {
        cluster.local.kill(&server).unwrap();
    }
    until("it has lost its quorum", || cluster.json("status")["leader"].is_null());
    expect("berth doctor", 1, &["ok server 1", "failed server 2", "failed quorum"]);
}

#[test]
fn top_shows_the_servers_the_use_and_names_as_text() {
    let cluster = Cluster::start(&[]);
    cluster.submit("-N4 -c4 --name \"$(printf 'a\\033[2Jb')\" sleep 600");
    cluster.await_state(1, "running");
    cluster.submit("--array 1-7 true");
    until("the second has a reason", || cluster.json("top")["waiting"][0]["reason"].is_string());
    let picture = cluster.sh("berth top").ok();
    for words in
        [" leader", "1 running, 7 waiting", "16 of 16", r"a\u{1b}[2Jb", "node[0-3]", "waiting for resources"]
    {
        assert!(picture.contains(words), "{words}: {picture}");
    }
    let watch =
        "(until grep -q 'node.0-3' screen; do sleep 0.02; done; printf q) | script -qefc 'berth top' screen";
    assert!(cluster.sh(watch).ok().contains("\x1b[?1049l"));
}

#[test]
fn a_daemon_announces_itself_takes_flags_over_variables_over_its_file_and_logs_ids_as_json() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &["http.listen=off"]);
    let server = Daemon::Server(1);
    let systemd = UnixDatagram::bind(cluster.path("notify")).unwrap();
    systemd.set_read_timeout(Some(WAIT_TIMEOUT)).unwrap();
    let restart = |variables: &str, flags: &str| {
        cluster.local.kill(&server).unwrap();
        let config = cluster.local.dir().join("server-1.toml");
        cluster
            .sh(&format!(
                "NOTIFY_SOCKET=$PWD/notify {variables} berth server --config {} {flags} 2> log &",
                config.display()
            ))
            .ok();
        let mut said = [0; 8];
        assert_eq!((systemd.recv(&mut said).unwrap(), &said), (8, b"READY=1\n"));
        cluster.sh("berth run true").ok();
        cluster.json("status")["servers"][0]["url"]
            .as_str()
            .map(|url| url.rsplit_once(':').unwrap().0.to_owned())
    };
    assert_eq!(restart("", ""), None);
    let variable = "BERTH__HTTP__LISTEN=127.0.0.2:0";
    assert_eq!(restart(variable, "").unwrap(), "http://127.0.0.2");
    let logging = format!("{variable} BERTH_LOG=debug BERTH_LOG_FORMAT=json");
    assert_eq!(restart(&logging, "--set http.listen=127.0.0.3:0").unwrap(), "http://127.0.0.3");
    let lines = Vec::from_iter(
        cluster.lines("log").iter().filter_map(|line| serde_json::from_str::<Value>(line).ok()),
    );
    assert!(lines.iter().any(|line| line["job"] == 3 && line["request"].is_string()), "{lines:#?}");
    cluster
        .sh("BERTH__NODES__GRASE=1m berth jobs")
        .failed(1, "BERTH__NODES__GRASE: unknown field `grase`; did you mean `grace`?");
}

#[test]
fn a_sound_cluster_logs_nothing_of_its_jobs() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    let logs = || cluster.sh(&format!("cat {}/*.log", cluster.local.dir().display())).ok();
    cluster.sh("berth run -N4 true").ok();
    let before = logs();
    cluster.sh("berth run -N4 --ssd 1G true; berth run false; berth cancel $(berth submit sleep 600); berth wait --all; true").ok();
    assert_eq!(logs(), before);
}

#[test]
#[ignore = "it needs Chromium, its driver, and the Python packages of tests/clients/requirements.txt"]
fn the_dashboard_goes_through_a_submit_a_failover_and_a_cancel_in_a_browser() {
    let cluster = Cluster::start(&[]);
    cluster.sh("python3 $REPO/tests/clients/with_browser.py").ok();
    cluster.assert_idle();
}
