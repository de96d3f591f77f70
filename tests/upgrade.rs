//! Tests of a cluster at format version 1, and of its upgrade. `berth drill upgrade` tests the same with the
//! real older release.

use std::fs;

use berth_formats::recordings;
use berth_sched::version::Version;

use crate::harness::*;
use crate::http::client::Api;

/// Starts a cluster at format version 1, by restoring the first release's backup on one server with two
/// nodes.
fn at_first_version(settings: &[&str]) -> Cluster {
    let machine = berth_sched::formats::graph::Uniform { racks: 1, nodes: 2, ..FOUR_NODES };
    let cluster = Cluster::start_with(1, machine.to_toml(), settings);
    let daemons = cluster.local.daemons();
    for daemon in daemons.iter() {
        cluster.local.kill(daemon).unwrap();
    }
    let home = cluster.local.dir().join("server-1");
    fs::remove_dir_all(&home).unwrap();
    let backup = recordings(Version::FIRST).join("backup");
    cluster.sh(&format!("berth cluster restore {} --config {}.toml", backup.display(), home.display())).ok();
    for daemon in daemons.iter() {
        cluster.local.spawn(daemon).unwrap();
    }
    cluster.sh("berth slurm install bin && berth reservation remove later && berth run true").ok();
    cluster
}

fn node0() -> Daemon {
    Daemon::Agent("node0".into())
}

#[test]
fn a_new_cluster_has_the_newest_version() {
    let cluster = Cluster::start(&[]);
    let status = cluster.json("status");
    assert_eq!(json!([status["format_version"], status["upgrade_pending"]]), json!([2, false]));
    assert_eq!(cluster.sh("berth cluster upgrade").ok(), "the cluster has format version 2 already\n");
}

#[test]
fn a_comment_waits_for_the_upgrade_but_slurms_is_never_refused() {
    let cluster = at_first_version(&[]);
    let token = cluster.sh("berth token create --admin").ok();
    let api = Api::of(&cluster, 1).holding(token.trim());
    let commented = json!({"command": ["true"], "hold": true, "comment": "by HTTP"});
    for line in ["submit --comment x true", "submit --dry-run --comment x true", "run --comment x true"] {
        cluster.sh(&format!("berth {line}")).failed(1, "`berth cluster upgrade`");
    }
    let refused = api.send("POST /v1/jobs", &commented);
    assert!(refused.status == 422 && refused.body["detail"].to_string().contains("berth cluster upgrade"));
    cluster.write("script", "#!/bin/sh\n#SBATCH --comment=early\n");
    let batch = "berth batch --hold --request-id 5b0e0d2e-8f0c-4b7e-9d55-0c1f6f1b7a10 script";
    for line in ["bin/sbatch -H --comment x --wrap true", "bin/srun --comment x true", batch] {
        cluster.sh(line).failed(0, "--comment is not kept until");
    }
    let early = cluster.sh(batch).ok();
    cluster
        .sh("berth status")
        .failed(0, "from format version 1 to 2 is pending; run `berth cluster upgrade`");
    assert!(cluster.sh("berth doctor").out.contains("to fix: run `berth cluster upgrade`"));
    let metrics = api.send("GET /metrics", "").body.as_str().unwrap().to_owned();
    assert!(metrics.contains("\nberth_format_version 1\n"), "{metrics}");
    assert!(metrics.contains("\nberth_server_newest_format_version 2\n"), "{metrics}");

    assert_eq!(cluster.sh("berth cluster upgrade").ok(), "the cluster has gone from format version 1 to 2\n");
    assert_eq!(cluster.sh(batch).ok(), early);
    let id = &api.send("POST /v1/jobs", &commented).body["id"];
    assert_eq!(api.send(&format!("GET /v1/jobs/{id}"), "").body["comment"], "by HTTP");
    assert!(cluster.sh("berth events").ok().contains("upgraded to format version 2"));
    cluster.sh("berth audit").ok();
}

#[test]
fn an_upgrade_waits_for_every_agent_and_running_jobs_keep_their_supervisor() {
    let cluster = at_first_version(&[]);
    cluster.script("task", r#"echo $PPID > "parent-$1"; await "go-$1"; exit 7"#);
    let start = |name: &str| {
        let job = cluster.submit(&format!("./task {name}"));
        until("its task runs", || !cluster.lines(&format!("parent-{name}")).is_empty());
        (job, cluster.lines(&format!("parent-{name}")).remove(0))
    };
    let (old_job, old_supervisor) = start("old");
    cluster.local.kill(&node0()).unwrap();
    cluster.sh("berth cluster upgrade").failed(1, "stays at format version 1: no agent answers on node0");
    cluster.local.spawn(&node0()).unwrap();
    until("it is upgraded", || cluster.sh("berth cluster upgrade").code == 0);

    let (new_job, new_supervisor) = start("new");
    assert_ne!(old_supervisor, new_supervisor);
    cluster.local.kill(&node0()).unwrap();
    cluster.local.spawn(&node0()).unwrap();
    for (name, job) in [("old", old_job), ("new", new_job)] {
        assert_eq!(cluster.sh(&format!("BERTH_JOB_ID={job} berth run echo step")).ok(), "step\n");
        cluster.write(&format!("go-{name}"), "");
        assert_eq!(cluster.sh(&format!("berth wait {job}")).code, 7);
    }
    until("the old supervisor has exited", || !is_alive(&old_supervisor));
}

#[test]
fn before_the_upgrade_an_agent_that_is_told_to_stop_first_starts_what_it_has_prepared() {
    let cluster = at_first_version(&["hooks.prolog=[ ! -e slow ] || { touch prolog; await go; }"]);
    cluster.write("slow", "");
    cluster.submit("touch ran");
    until("the prolog runs", || cluster.path("prolog").exists());
    cluster.sh(&format!("kill {} && touch go", cluster.local.pid(&node0()).unwrap().as_raw_pid())).ok();
    until("the agent has gone", || cluster.local.pid(&node0()).is_none());
    until("the task has run", || cluster.path("ran").exists());
}
