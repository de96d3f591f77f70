//! Tests that no job runs twice when nodes are cut off or cloned, and that nothing which has died keeps
//! resources for ever.

use std::process::Stdio;

use crate::harness::*;

/// A task that appends its attempt's number to the file `ticks` twenty times a second.
const TICKER: &str = "while [ ! -e stop ] && [ -e task ]; do echo $BERTH_ATTEMPT >> ticks; sleep 0.05; done";

fn await_more_ticks(cluster: &Cluster, count: usize) {
    let enough = cluster.lines("ticks").len() + count;
    until("the job goes on", || cluster.lines("ticks").len() >= enough);
}

#[test]
fn a_cut_off_attempt_is_frozen_before_its_successor_starts() {
    let cluster = Cluster::start(&["nodes.grace=4s"]);
    cluster.script("task", TICKER);
    let job = cluster.submit("--requeue ./task");
    await_more_ticks(&cluster, 1);
    let agent = Daemon::Agent("node0".into());
    cluster.local.kill(&agent).unwrap();
    until("the successor runs", || cluster.lines("ticks").contains(&"2".into()));
    await_more_ticks(&cluster, 10);
    cluster.local.spawn(&agent).unwrap();
    until("the node is back", || cluster.node(0)["state"] == "up");
    cluster.sh(&format!("touch stop; berth wait {job}")).ok();
    assert!(cluster.lines("ticks").is_sorted(), "{:?}", cluster.lines("ticks"));
    cluster.assert_idle();
}

#[test]
fn witnesses_keep_a_job_running_while_all_servers_are_down() {
    let cluster = Cluster::start(&["nodes.grace=6s"]);
    cluster.script("task", TICKER);
    let job = cluster.submit("--requeue ./task");
    await_more_ticks(&cluster, 40);
    for server in cluster.servers() {
        cluster.local.kill(&server).unwrap();
    }
    // 160 ticks take longer than the lease, so the job can only go on if the witnesses renew it.
    await_more_ticks(&cluster, 160);
    for server in cluster.servers() {
        cluster.local.spawn(&server).unwrap();
    }
    cluster.sh(&format!("touch stop; berth wait {job}")).ok();
    assert_eq!(cluster.job(job)["attempt"], 1);
}

#[test]
fn a_clone_of_a_live_agent_is_refused_and_an_admin_can_declare_a_silent_node_dead() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "echo $BERTH_ATTEMPT >> runs; [ $BERTH_ATTEMPT = 2 ] || await never");
    let job = cluster.submit("--requeue ./task");
    until("it runs", || cluster.lines("runs").len() == 1);
    let elsewhere = "--set data_dir=$PWD/clone --set pid_file=$PWD/clone.pid --set socket=$PWD/clone.sock";
    let config = cluster.local.dir().join("node0.toml");
    let clone = cluster
        .sh(&format!("berth agent --config {} {elsewhere} --set listen=127.0.0.1:0", config.display()));
    assert!(clone.err.contains("node0 has an agent already"), "{clone:?}");
    assert!(cluster.sh("berth events").ok().contains("refused a second agent for node0"));

    cluster.sh("berth node dead node0").failed(1, "node0");
    cluster.local.kill(&Daemon::Agent("node0".into())).unwrap();
    until("it is suspect", || cluster.node(0)["state"] == "suspect");
    cluster.sh(&format!("berth node dead node0 && berth wait {job}")).ok();
    assert_eq!(cluster.lines("runs"), ["1", "2"]);
}

#[test]
fn a_job_ends_with_its_client_and_not_before() {
    let cluster = Cluster::start(&["nodes.grace=6s"]);
    cluster.script("shell", "await go");
    let start = |job, line| {
        let mut command = cluster.command(&format!("exec {line} 2> /dev/null"));
        let client = command.stdin(Stdio::piped()).spawn().unwrap();
        until("it has its job", || cluster.sh(&format!("berth show {job}")).out.contains("running"));
        client
    };
    let mut living = start(1, "timeout -s KILL 300 berth alloc ./shell");
    for (job, line) in [(2, "berth alloc ./shell"), (3, "berth run cat")] {
        let mut killed = start(job, line);
        let _open_input = killed.stdin.take();
        killed.kill().and(killed.wait()).unwrap();
    }
    cluster.sh("berth wait 2").failed(1, "its client stopped answering");
    cluster.sh("berth wait 3").failed(143, "its client stopped answering");
    assert_eq!(cluster.job(1)["state"], "running");
    cluster.write("go", "");
    assert!(living.wait().unwrap().success());
    cluster.assert_idle();
}

#[test]
fn a_cancel_ends_a_job_whose_supervisor_is_frozen() {
    let cluster = Cluster::start(&["jobs.kill_timeout=2s"]);
    cluster.script("task", "echo $$ > pid; echo $PPID > supervisor; await never");
    let job = cluster.submit("./task");
    until("it runs", || cluster.lines("supervisor").len() == 1);
    cluster.sh(&format!("kill -STOP $(cat supervisor); berth cancel {job}")).ok();
    cluster.await_state(job, "finished");
    assert!(!is_alive(&cluster.lines("pid")[0]));
    cluster.assert_idle();
}
