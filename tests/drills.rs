//! Tests of `berth drill`, run as an admin would. Only a few drills run here; `.ci/run` runs all of them.

use rustix::process::{Pid, Signal, kill_process};

use crate::harness::*;

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// The promises that a drill's JSON report shows as broken, each with its violations.
fn broken(drill: &Value) -> Vec<(&str, &Value)> {
    let checks = drill["checks"].as_array().unwrap().iter().filter(|check| check["violations"] != json!([]));
    checks.map(|check| (check["promise"].as_str().unwrap(), &check["violations"])).collect()
}

fn events<'a>(drill: &'a Value, kind: &str) -> Vec<&'a str> {
    let events = drill["timeline"].as_array().unwrap().iter().filter(|event| event["kind"] == kind);
    events.map(|event| event["text"].as_str().unwrap()).collect()
}

#[test]
fn every_drill_is_in_the_manual_and_the_runbook() {
    let list = parse(&Shell::new().sh("berth drill --list --json").ok());
    assert_eq!(list[0]["name"], "leader-kill");
    for drill in list.as_array().unwrap() {
        let name = format!("`{}`", drill["name"].as_str().unwrap());
        let pages = [include_str!("../docs/drills.md"), include_str!("../docs/runbook.md")];
        assert!(pages.iter().all(|page| page.contains(&name)), "{name}");
    }
}

#[test]
fn a_mistake_is_refused_before_any_drill_starts() {
    let shell = Shell::new();
    shell.sh("berth drill leader-kil").failed(2, "a similar value exists: 'leader-kill'");
    shell.sh("berth drill --rounds 0").failed(2, "0 is not in 1..=");
    shell.sh("berth drill --live rack-loss").failed(2, "cannot be used with");
    shell.sh("berth drill upgrade").failed(1, "`upgrade` needs --from");
    shell.sh("berth drill upgrade --from nowhere").failed(1, "cannot find nowhere");
    shell.sh("berth drill upgrade --from /bin/sh --rounds 2").failed(1, "takes no --rounds");
    shell.sh("berth drill leader-kill --from /bin/sh").failed(1, "--from is for the drill `upgrade`");
    shell.sh("berth drill --yes").failed(2, "--live");
    shell.sh("berth drill --report missing/report.html").failed(1, "cannot write missing/report.html");
}

#[test]
fn a_fault_is_repeated_through_the_relay_and_reported() {
    let shell = Shell::new();
    let line = "berth drill partition-leader --relay --seed 5 --rounds 2 --json --report report.html";
    let report = parse(&shell.sh(&format!("mkdir tmp; TMPDIR=tmp {line} && rmdir tmp")).ok());
    let drill = &report["drills"][0];
    assert_eq!((&report["passed"], &drill["seed"], broken(drill)), (&json!(true), &json!(5), vec![]));
    assert!(events(drill, "note")[0].ends_with("behind a UDP relay"), "{drill}");
    assert_eq!((events(drill, "fault").len(), drill["outages"].as_array().unwrap().len()), (2, 2));
    let page = shell.lines("report.html").concat();
    assert!(page.contains("1 of 1 passed") && page.contains(events(drill, "fault")[0]), "{page}");
}

#[test]
fn a_leak_fails_a_drill_and_its_files_are_kept() {
    let shell = Shell::new();
    shell.script("leak", r#"mkdir -p "$(dirname "$BERTH_SSD")/stray""#);
    let ran = shell.sh("TMPDIR=$PWD berth drill agent-kill --set hooks.ssd_teardown=leak --json");
    ran.failed(1, "FAIL: 1 of");
    let drill = &parse(&ran.out)["drills"][0];
    let (promise, violations) = broken(drill)[0];
    assert_eq!(promise, "no SSD share is left");
    assert!(violations[0].as_str().unwrap().ends_with("/stray"), "{violations}");
    assert!(
        shell.lines(&format!("{}/work/journal", drill["kept"].as_str().unwrap()))[0].starts_with("start ")
    );
}

#[test]
fn an_interrupted_drill_leaves_nothing_behind() {
    let shell = Shell::new();
    let line = "mkdir tmp; TMPDIR=$PWD/tmp exec berth drill leader-pause --rounds 1000 > out";
    let mut drill = shell.command(line).spawn().unwrap();
    until("a server is frozen", || shell.lines("out").iter().any(|line| line.contains("SIGSTOP")));
    let daemons = shell.sh("cat tmp/*/cluster/*.pid").ok();
    kill_process(Pid::from_child(&drill), Signal::TERM).unwrap();
    assert_eq!((drill.wait().unwrap().code(), daemons.lines().count()), (Some(143), 9));
    until("its daemons are gone", || !daemons.lines().any(is_alive));
    shell.sh("rmdir tmp").ok();
}

#[test]
fn a_live_drill_asks_first_and_touches_only_its_own_jobs() {
    let cluster = Cluster::start(&["raft.heartbeat=200ms"]);
    cluster.script("task", "await go");
    let running = cluster.submit("./task");
    let held = cluster.submit("--hold true");
    cluster.await_state(running, "running");
    cluster.sh("berth drill --live").failed(1, "confirm with --yes");
    assert_eq!(cluster.json("jobs -a").as_array().unwrap().len(), 2);

    let before = cluster.json("status")["term"].as_u64();
    let report = cluster.json("drill --live --yes");
    assert_eq!((&report["passed"], broken(&report["drills"][0])), (&json!(true), vec![]));
    assert!(cluster.json("status")["term"].as_u64() > before);
    assert_eq!(cluster.ending(held + 2), json!(["finished", "failed", 42]));
    let active = cluster.json("jobs");
    let active: Vec<_> =
        active.as_array().unwrap().iter().map(|job| json!([job["id"], job["state"]])).collect();
    assert_eq!(active, [json!([running, "running"]), json!([held, "held"])]);
}

#[test]
fn a_live_drill_spares_a_cluster_that_is_full_or_short_of_a_server() {
    let cluster = Cluster::start(&["raft.heartbeat=200ms"]);
    cluster.script("task", "await go");
    let job = cluster.submit("-N4 --exclusive ./task");
    cluster.await_state(job, "running");
    cluster.sh("berth drill --live --yes").failed(1, "a canary cannot start, so nothing was drilled");
    let follower = cluster.json("status")["leader"].as_u64().unwrap() % 3 + 1;
    cluster.local.kill(&Daemon::Server(follower)).unwrap();
    cluster.sh("berth drill --live --yes").failed(1, &format!("server {follower} is unreachable"));
    assert_eq!(cluster.json("jobs -a").as_array().unwrap().len(), 1);
}
