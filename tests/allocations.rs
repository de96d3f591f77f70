//! Tests of allocations without processes, which an outside orchestrator matches and releases by a key.

use crate::harness::*;

#[test]
fn an_allocation_is_matched_once_released_in_parts_and_outlasts_its_leader() {
    let cluster = Cluster::start(&[]);
    let line = |rest: &str| cluster.sh(&format!("berth allocation {rest}"));
    let whole = "match first -N4 --exclusive --ssd 10G";
    assert!(line(&format!("{whole} --test")).ok().starts_with("fits\n"));
    assert_eq!(cluster.json("jobs -a"), json!([]));
    let first = cluster.json(&format!("allocation {whole}"));
    assert_eq!(
        json!([first["result"], first["job"]["key"], first["job"]["resources"]["ssd"]]),
        json!(["allocated", "first", 40])
    );
    line("match first -N1").failed(1, "already used for a different request");
    let busy = line("match second -N1");
    assert!(busy.code == 1 && busy.out.starts_with("busy\n"), "{busy:?}");
    assert_eq!(cluster.json("allocation match second -N1 --reserve")["result"], "reserved");

    let dead = cluster.kill_leader();
    assert_eq!(cluster.json(&format!("allocation {whole}"))["job"]["id"], first["job"]["id"]);
    line("release first --nodes ''").failed(1, "");
    line("release first --nodes node9").failed(1, "was not granted `node9`");
    assert_eq!(line("release first --nodes 'node[0-2]'").ok(), "released\n");
    assert_eq!(line("release first --nodes node0").ok(), "already released\n");
    until("the second has its turn", || cluster.json("allocation info second")["state"] == "running");
    assert_eq!(cluster.json("allocation info first")["held_nodes"], json!(["node3"]));
    assert_eq!((cluster.pool("ssd")[1], cluster.json("allocation list").as_array().unwrap().len()), (40, 2));

    assert_eq!([line("cancel first").ok(), line("cancel second").ok()], ["released\n"; 2]);
    assert_eq!(line("cancel first").ok(), "already released\n");
    let unknown = line("cancel third");
    assert_eq!((unknown.code, &*unknown.out), (1, "no such allocation\n"));
    cluster.local.spawn(&dead).unwrap();
    cluster.assert_idle();

    for server in cluster.servers() {
        cluster.local.kill(&server).unwrap();
    }
    line("cancel first").failed(1, "could not reach the cluster");
}
