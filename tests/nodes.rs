//! Tests of nodes that are lost, paused or drained, and of what becomes of their jobs and SSD shares.

use crate::harness::*;

const TASK: &str = "echo $$ >> pids.$BERTH_NODE; [ $BERTH_ATTEMPT = 2 ] || await never";

fn agent(name: &str) -> Daemon {
    Daemon::Agent(name.into())
}

#[test]
fn a_lost_nodes_share_is_quarantined_until_the_node_returns_clean() {
    let cluster = Cluster::start(&["nodes.grace=4s"]);
    cluster.script("task", TASK);
    let job = cluster.submit("-N4 --ssd 50G ./task");
    until("the task runs", || !cluster.lines("pids.node1").is_empty());
    // Kill the leader together with one agent. The new leader must lose that agent's node, and no healthy
    // one.
    cluster.kill_leader();
    cluster.local.kill(&agent("node1")).unwrap();
    cluster.sh(&format!("berth wait {job}")).failed(143, "node-lost: node1 stopped answering");
    assert_eq!(
        (cluster.pool("core"), cluster.pool("ssd"), cluster.shares().len()),
        ([12, 0, 4], [100, 0, 100], 1)
    );
    let share = json!([{ "job": 1, "attempt": 1, "rack": "rack0", "ssd": 100, "reason": "node1 was lost and may still be writing to it" }]);
    assert_eq!((cluster.json("quarantine list"), cluster.node(1)["state"].as_str()), (share, Some("down")));
    cluster.sh("berth audit").ok();

    let orphan = &cluster.lines("pids.node1")[0];
    assert!(is_alive(orphan));
    cluster.local.spawn(&agent("node1")).unwrap();
    until("the share is free", || cluster.pool("ssd") == [200, 0, 0]);
    assert!(!is_alive(orphan));
    cluster.assert_idle();
}

#[test]
fn a_paused_nodes_job_is_requeued_and_its_old_run_is_stopped_on_return() {
    let cluster = Cluster::start(&["nodes.grace=4s"]);
    cluster.script("task", TASK);
    let job = cluster.submit("--requeue ./task");
    until("the task runs", || !cluster.lines("pids.node0").is_empty());
    let pid = cluster.local.pid(&agent("node0")).unwrap().as_raw_pid();
    cluster.sh(&format!("kill -STOP {pid}; berth wait {job}")).ok();
    let done = cluster.job(job);
    assert_eq!((&done["attempt"], &done["nodes"]), (&json!(2), &json!(["node1"])));
    cluster.sh(&format!("kill -CONT {pid}")).ok();
    until("the node is back", || cluster.node(0)["state"] == "up");
    assert!(!is_alive(&cluster.lines("pids.node0")[0]));
    cluster.assert_idle();
}

#[test]
fn drained_nodes_take_no_work_until_undrained() {
    let cluster = Cluster::start(&[]);
    cluster.sh("berth node drain 'node[0-1]' node3 --reason 'new fans'").ok();
    cluster.kill_leader();
    assert_eq!((cluster.node(3)["reason"].as_str(), cluster.pool("core")), (Some("new fans"), [4, 0, 12]));
    let wide = cluster.submit("-N2 true");
    assert_eq!(cluster.sh("berth run printenv BERTH_NODE").ok(), "node2\n");
    until("the reason shows", || {
        cluster.job(wide)["reason"] == "needs resources that are down, drained, quarantined or in foreign use"
    });
    cluster.sh(&format!("berth node undrain 'node[0-3]'; berth wait {wide}")).ok();
    cluster.assert_idle();
}

#[test]
fn the_audit_fails_on_a_deliberately_broken_cluster() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", TASK);
    cluster.submit("-N2 --ssd 1G ./task");
    until("the task runs", || !cluster.lines("pids.node0").is_empty());
    let storage = cluster.local.dir().join("ssd");
    std::fs::rename(storage.join("rack0/1.1"), storage.join("rack1/9.1")).unwrap();
    let audit = cluster.sh("berth audit");
    let expected = "the SSD directory of job 1 is missing on node0\nrack1 has an SSD directory `9.1` that no job holds\n\
                    2 mismatches: compared 3 servers, 2 shards and 4 agents\n";
    assert_eq!((audit.code, &*audit.out), (1, expected));
}
