//! Tests that simulated agents work and that `berth bench` runs. No test checks how fast anything is.

use crate::harness::*;

#[test]
fn simulated_agents_run_jobs_to_every_ending_and_pass_the_audit() {
    let shell = Shell::new();
    shell.script(
        "jobs",
        "set -e
        berth run -N200 --ssd 1M true
        berth run false || echo $?
        berth run -t 0.1s sleep 600 || echo $?
        berth submit -N3 --ssd 1G sleep 600; berth cancel 4; berth wait --all || true
        berth audit",
    );
    let ran = shell.sh("berth start --servers 1 --simulated --agents 200 --racks 10 -- ./jobs");
    assert!(ran.err.contains("the time limit of 0.1s has passed"), "{ran:?}");
    assert_eq!(ran.ok(), "1\n143\n4\nclean: compared 1 servers, 10 shards and 200 agents\n");
}

#[test]
fn every_measure_reports_its_figures() {
    let shell = Shell::new();
    let all = shell.json("bench --simulated --jobs 20 --pending 20 --running 2 --duration 0.1s --rounds 1");
    let has = |key: &str| {
        Vec::from_iter(
            all.as_array()
                .unwrap()
                .iter()
                .filter(|figures| !figures[key].is_null())
                .map(|figures| &figures["measure"]),
        )
    };
    assert_eq!(has("against_xargs"), ["array", "cycle"]);
    assert_eq!(has("latency_ms"), ["idle", "cycle", "failover"]);
    assert!(
        all[4]["elections"].as_u64() >= Some(1) && all[4]["memory_mib"]["peak"].as_u64() > Some(0),
        "{all}"
    );

    let strained =
        shell.json("bench pinned planning --simulated --servers 1 --agents 40 --pending 9 --duration 0.1s");
    assert_eq!([&strained[0]["jobs"], &strained[1]["jobs"]], [40, 9]);
    assert_eq!(shell.json("bench replace --simulated --servers 1 --running 3 --rounds 2")[0]["jobs"], 2);

    let busy =
        shell.json("bench busy --simulated --servers 1 --agents 32 --racks 2 --pending 500 --duration 1s");
    let policies = Vec::from_iter(busy.as_array().unwrap().iter().map(|figures| &figures["policy"]));
    assert_eq!(policies, ["fcfs", "easy", "hybrid", "conservative", "adaptive"]);
    assert!(busy[1]["utilisation"].as_f64() > Some(0.0), "{busy}");

    shell.sh("berth bench busy --simulated --rounds 3").failed(1, "none of these measures uses --rounds");
    shell.sh("berth bench busy --simulated --duration 1ms").failed(1, "at least a second");
    shell.sh("berth bench xargs --agents 9").failed(1, "`xargs` uses no cluster");
    shell.sh("berth bench xargs orders --running 5").failed(1, "more than the 4 nodes");
    shell.sh("berth bench idle --set nodes.simulated_per_connection=4").failed(1, "is for --simulated");

    shell.sh("berth --config other.toml bench idle").failed(1, "use --set in place of --config");

    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    assert_eq!(cluster.json("bench array --live --jobs 7")[0]["jobs"], 7);
    assert_eq!(cluster.json("jobs -a").as_array().unwrap().len(), 7);
    cluster.sh("berth bench failover --live").failed(1, "needs a local cluster");
}

#[test]
fn agents_of_a_large_cluster_have_standbys_and_get_orders_after_the_leaders_death() {
    let shell = Shell::new();
    let orders = shell.json("bench orders --simulated --agents 512 --racks 32 --running 100 --rounds 1");
    assert!(orders[0]["jobs"] == 100 && orders[0]["takeover_ms"].is_object(), "{orders}");
}
