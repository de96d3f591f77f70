//! Tests of volumes and staging.

use crate::harness::*;

#[test]
fn a_volume_outlives_its_jobs_and_a_leader_and_is_not_removed_under_one() {
    let cluster = Cluster::start(&[]);
    cluster.sh("berth volume create data --rack rack1 --size 10G").ok();
    cluster.sh("berth run --volume data sh -c 'echo $BERTH_NODE > $BERTH_VOLUMES/data/first'").ok();
    cluster.kill_leader();
    assert_eq!(
        cluster.sh("berth run -N2 --volume data sh -c 'cat $BERTH_VOLUMES/data/first'").ok(),
        "node2\nnode2\n"
    );
    assert_eq!(cluster.pool("ssd"), [190, 10, 0]);
    cluster.sh("berth audit").ok();

    let held = cluster.submit("--hold --volume data true");
    cluster.sh("berth volume remove data").failed(1, &format!("in use by job {held}"));
    cluster.sh(&format!("berth cancel {held} && berth volume remove data")).ok();
    until("its space is free", || cluster.pool("ssd") == [200, 0, 0]);
    cluster.assert_idle();
}

#[test]
fn a_job_that_overfills_a_volume_fails_and_the_next_can_clear_it() {
    let cluster = Cluster::start(&[]);
    cluster.sh("berth volume create small --rack rack0 --size 1M").ok();
    cluster.script("fill", "head -c 5000000 /dev/zero > $BERTH_VOLUMES/small/large; await never");
    cluster.sh("berth run --volume small ./fill").failed(143, "volume `small` has 5 MiB in it");
    cluster.sh("berth run --volume small sh -c 'sleep 3; rm $BERTH_VOLUMES/small/large'").ok();
    cluster.script("fill", "head -c 5000000 /dev/zero > $BERTH_VOLUMES/small/large");
    cluster.sh("berth run --volume small ./fill").failed(1, "volume `small` has 5 MiB in it");
}

#[test]
fn data_is_staged_in_and_out_again_even_if_the_job_fails() {
    let cluster = Cluster::start(&[]);
    cluster.sh("mkdir -p 'in put/deep' && cd 'in put' && echo a > deep/.file && ln -s /etc/passwd link").ok();
    let task = "sh -c 'stat -c %a $BERTH_SSD; echo b >> $BERTH_SSD/deep/.file; exit 3'";
    let ran = cluster.sh(&format!("berth run --ssd 1G --stage-in 'in put' --stage-out new/out {task}"));
    assert_eq!((ran.code, &*ran.out), (3, "700\n"));
    cluster.await_state(1, "finished");
    assert_eq!(cluster.lines("new/out/deep/.file"), ["a", "b"]);
    assert!(cluster.path("new/out/link").is_symlink());

    cluster.sh("berth run --ssd 1G --stage-in missing --stage-out never true").failed(1, "cannot stage in");
    cluster.await_state(2, "finished");
    assert!(!cluster.path("never").exists());
    cluster.assert_idle();
}

#[test]
fn the_shares_of_several_racks_are_merged_and_no_file_is_lost() {
    let cluster = Cluster::start(&[]);
    let task = r#"cd "$BERTH_SSD"; echo $BERTH_NODE | tee $BERTH_NODE > both
                  touch -d "2020-01-0$((2 - BERTH_NODE_INDEX))" both
                  if [ $BERTH_NODE = $1 ]; then echo new > model; fi"#;
    cluster.script("task", task);
    for writer in ["node0", "node2"] {
        cluster.sh("rm -rf data; mkdir data; echo old > data/model; echo same > data/input").ok();
        cluster
            .sh(&format!(
                "berth run -N2 -w node0,node2 --ssd 1G --stage-in data --stage-out data ./task {writer}"
            ))
            .ok();
        assert_eq!(
            cluster.sh("cd data; cat model node0 node2 both both.~1~ input*").ok(),
            "new\nnode0\nnode2\nnode0\nnode2\nsame\n"
        );
    }
    cluster.assert_idle();
}

#[test]
fn each_element_of_an_array_can_stage_its_own_directories() {
    let cluster = Cluster::start(&[]);
    cluster.sh("mkdir -p 5%j/in0 5%j/in1; echo a > 5%j/in0/file; echo b > 5%j/in1/file").ok();
    cluster
        .sh("cd 5%j; berth wait $(berth submit --array 0-1 --ssd 1G --stage-in in%a --stage-out out/%a true)")
        .ok();
    assert_eq!(cluster.sh("cat 5%j/out/0/file 5%j/out/1/file").ok(), "a\nb\n");
}

#[test]
fn a_job_that_loses_its_rack_goes_on_elsewhere_and_its_data_is_kept() {
    for mode in ["replace", "requeue"] {
        let cluster = Cluster::start(&["nodes.grace=4s"]);
        cluster.script(
            "task",
            "echo $BERTH_ATTEMPT | tee $BERTH_SSD/data >> starts; [ $BERTH_ATTEMPT = 2 ] || await never",
        );
        let job = cluster.submit(&format!("--on-node-loss {mode} --ssd 1G --stage-out out ./task"));
        until("the job runs", || cluster.lines("starts") == ["1"]);
        let rack = ["node0", "node1"].map(|node| Daemon::Agent(node.into()));
        for agent in &rack {
            cluster.local.kill(agent).unwrap();
        }
        cluster.sh(&format!("berth wait {job}")).ok();
        for agent in &rack {
            cluster.local.spawn(agent).unwrap();
        }
        cluster.sh("berth volume copy kept-1.1 old && berth audit").ok();
        assert_eq!(cluster.sh("cat old/data out/data").ok(), "1\n2\n");
    }
}

#[test]
fn a_job_that_waits_for_a_node_of_its_rack_moves_when_the_racks_last_node_is_lost() {
    let cluster = Cluster::start(&["nodes.grace=4s"]);
    cluster.script("task", "echo $BERTH_ATTEMPT >> starts; [ $BERTH_ATTEMPT = 2 ] || await never");
    cluster.sh("berth node drain node1 --reason test").ok();
    let job = cluster.submit("--on-node-loss replace --ssd 1G ./task");
    until("the job runs", || cluster.lines("starts") == ["1"]);
    cluster.local.kill(&Daemon::Agent("node0".into())).unwrap();
    until("the job waits for a node", || {
        cluster.sh(&format!("berth why {job}")).ok().contains("to be replaced")
    });
    cluster.local.kill(&Daemon::Agent("node1".into())).unwrap();
    cluster.sh(&format!("berth wait {job}")).ok();
    assert_eq!(cluster.lines("starts"), ["1", "2"]);
}

#[test]
fn a_share_that_cannot_be_staged_out_is_kept_until_its_user_has_copied_it() {
    let cluster = Cluster::start(&[]);
    cluster.write("file", "");
    cluster
        .sh("berth run --ssd 1G --stage-out file/out sh -c 'echo result > $BERTH_SSD/data'")
        .failed(1, "berth volume copy kept-1.1");
    let job = cluster.job(1);
    assert_eq!((&job["outcome"], &job["cause"]), (&json!("failed"), &json!("stage-out-failed")));
    cluster.sh("berth audit && berth volume copy kept-1.1 out && berth volume remove kept-1.1").ok();
    assert_eq!(cluster.lines("out/data"), ["result"]);
    until("its space is free", || cluster.pool("ssd") == [200, 0, 0]);
    cluster.assert_idle();
}
