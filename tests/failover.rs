//! Tests that jobs and their SSD shares survive the death, freezing and restart of servers.

use crate::harness::*;

const HOLD_SSD: &str = r#"echo "start $BERTH_JOB_ID $BERTH_NODE" >> journal; touch "$BERTH_SSD/$BERTH_NODE"; await go
test -e "$BERTH_SSD/$BERTH_NODE" && echo "end $BERTH_JOB_ID $BERTH_NODE" >> journal; exit 7"#;

#[test]
fn a_job_holding_all_the_ssd_outlives_the_leader_and_runs_once() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", HOLD_SSD);
    let holder = cluster.submit("-N4 --ssd 50G ./task");
    let waiter = cluster.submit("--ssd 1G ./task");
    until("all four tasks run", || cluster.lines("journal").len() == 4);

    let dead = cluster.kill_leader();
    let after = cluster.submit("-t 1 true");
    cluster.sh(&format!("berth wait {after}")).ok();
    assert_eq!((cluster.pool("ssd"), cluster.job(waiter)["state"].as_str()), ([0, 200, 0], Some("pending")));
    let status = cluster.json("status");
    let gone =
        status["servers"].as_array().unwrap().iter().find(|server| server["role"] == "unreachable").unwrap();
    assert_eq!((Daemon::Server(gone["id"].as_u64().unwrap()), &gone["shards"]), (dead, &json!([])));

    cluster.write("go", "");
    assert_eq!(cluster.sh(&format!("berth wait {holder} {waiter}")).code, 7);
    assert_eq!(cluster.ending(holder), json!(["finished", "failed", 7]));
    let journal = cluster.lines("journal");
    let each_node = |what: &str| (0..4).map(|node| format!("{what} {holder} node{node}")).collect::<Vec<_>>();
    assert_eq!(sorted(journal[..8].to_vec()), [each_node("end"), each_node("start")].concat());
    // The waiting job starts in whichever rack has its SSD share torn down first.
    let node = cluster.job(waiter)["nodes"][0].as_str().unwrap().to_owned();
    assert_eq!(journal[8..], [format!("start {waiter} {node}"), format!("end {waiter} {node}")]);
    cluster.assert_idle();
}

#[test]
fn a_hung_epilog_holds_its_node_and_the_ssd_through_failover_and_restart() {
    let epilog = "hooks.epilog=echo $BERTH_NODE >> epilogs; [ $BERTH_NODE != node2 ] || await go";
    let cluster = Cluster::start(&[epilog, "raft.snapshot_every=4"]);
    let job = cluster.submit("-N4 --exclusive --ssd 50G true");
    until("three nodes are free", || cluster.job(job)["held_nodes"] == json!(["node2"]));
    let still_completing = || {
        assert_eq!(cluster.ending(job), json!(["completing", "completed", 0]));
        assert_eq!(
            (cluster.pool("core"), cluster.pool("ssd"), cluster.shares().len()),
            ([12, 4, 0], [0, 200, 0], 2)
        );
        cluster.sh("berth run -N3 --exclusive true").ok();
        cluster.sh("berth audit").ok();
    };
    still_completing();
    let dead = cluster.kill_leader();
    still_completing();
    for server in cluster.servers().filter(|server| *server != dead) {
        cluster.local.kill(&server).unwrap();
    }
    assert!(cluster.local.dir().join("server-1/snapshot").exists());
    for server in cluster.servers() {
        cluster.local.spawn(&server).unwrap();
    }
    still_completing();

    cluster.write("go", "");
    cluster.sh(&format!("berth wait {job}")).ok();
    assert_eq!(cluster.lines("epilogs").iter().filter(|node| *node == "node2").count(), 1);
    cluster.assert_idle();
}

#[test]
fn a_job_ends_with_every_server_down_and_its_exit_code_arrives_later() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", HOLD_SSD);
    let job = cluster.submit("-N2 --ssd 1G ./task");
    until("both tasks run", || cluster.lines("journal").len() == 2);
    for server in cluster.servers() {
        cluster.local.kill(&server).unwrap();
    }
    let mut waiting = cluster.command(&format!("berth wait {job}")).spawn().unwrap();
    cluster.write("go", "");
    until("both tasks end", || cluster.lines("journal").len() == 4);

    // One server of three is not a quorum. The write that it refuses here must not take effect later.
    cluster.local.spawn(&Daemon::Server(1)).unwrap();
    cluster.sh("berth submit true").failed(1, "a quorum of 2 must be running");
    let status = cluster.sh("berth status --json");
    assert!(
        status.out.contains("\"leader\": null") && status.err.contains("no quorum: 1 of 3"),
        "{status:?}"
    );
    cluster.local.spawn(&Daemon::Server(2)).unwrap();
    assert_eq!(waiting.wait().unwrap().code(), Some(7));
    assert_eq!(cluster.json("jobs -a").as_array().unwrap().len(), 1);
    cluster.assert_idle();
}

#[test]
fn a_retry_gets_the_same_job_from_a_new_leader() {
    let cluster = Cluster::start(&[]);
    let request = "--request-id 5b0e0d2e-8f0c-4b7e-9d55-0c1f6f1b7a10";
    let job = cluster.submit(&format!("{request} true"));
    cluster.kill_leader();
    assert_eq!(cluster.submit(&format!("{request} true")), job);
    cluster.sh(&format!("berth submit {request} false")).failed(1, "already used for a different request");
}

#[test]
fn run_stays_attached_through_a_failover() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "echo before; await go; echo after; exit 3");
    let mut run = cluster.command("berth run ./task > out").spawn().unwrap();
    until("the first line arrives", || cluster.lines("out") == ["before"]);
    cluster.kill_leader();
    cluster.write("go", "");
    assert_eq!(
        (run.wait().unwrap().code(), cluster.lines("out")),
        (Some(3), vec!["before".into(), "after".into()])
    );
}

/// The machine has near-node storage: SSDs that a chassis grants whole, a storage node, and a node outside
/// any chassis.
#[test]
fn twenty_jobs_on_a_fluxion_graph_leak_nothing_across_a_leader_kill() {
    let cluster = Cluster::start_with(3, include_str!("data/chassis.json").into(), &[]);
    cluster.script("task", r#"test -d "$BERTH_SSD" && echo $BERTH_JOB_ID >> journal"#);
    for round in 0..20 {
        cluster
            .submit(["--jobspec $REPO/tests/data/node-and-ssd.yaml ./task", "--ssd 600G ./task"][round % 2]);
        if round == 9 {
            cluster.kill_leader();
        }
    }
    cluster.sh("berth wait --all").ok();
    assert_eq!(sorted(cluster.lines("journal")), sorted((1..=20).map(|job| job.to_string()).collect()));
    cluster.assert_idle();
}

#[test]
fn the_drill_passes_and_reports_a_takeover() {
    let report = Shell::new().sh("berth drill").ok();
    assert!(report.contains("PASS: takeover took") && !report.contains("BROKEN"), "{report}");
}

#[test]
fn a_server_whose_data_is_gone_says_so_and_stops() {
    let cluster = Cluster::start(&["raft.heartbeat=500ms"]);
    cluster.sh("berth run true; berth audit").ok();
    let id = cluster.json("status")["leader"].as_u64().unwrap() % 3 + 1;
    cluster.local.kill(&Daemon::Server(id)).unwrap();
    let files = cluster.local.dir().join(format!("server-{id}")).display().to_string();
    // Three ways to lose the data: an empty new disk, only a snapshot left, and everything gone including the
    // `.used` file, so that only the leader can tell.
    for loss in
        ["rm -r $at/*; mkdir $at/lost+found", "touch $at/snapshot", "rm -r $at ${at%/*}/*/server-$id.used"]
    {
        let line = format!("at={files} id={id}; {loss} && berth server --config $at.toml");
        cluster.sh(&line).failed(78, "has held the log before");
    }
}
