//! Tests of the site's hooks: the prolog, the epilog, and the setup and teardown of SSD shares.

use crate::harness::*;

#[test]
fn hooks_run_in_order_without_the_submitters_environment() {
    let hook = |name: &str| {
        format!("hooks.{name}=echo {name} $BERTH_JOB_ID $BERTH_SSD_BYTES ${{SECRET-unset}} >> journal")
    };
    let hooks = ["ssd_setup", "prolog", "epilog", "ssd_teardown"].map(hook);
    let cluster = Cluster::start(&hooks.each_ref().map(String::as_str));
    cluster.sh("SECRET=x berth run --ssd 1M sh -c 'test -d $BERTH_SSD && echo task >> journal'").ok();
    let said = |name| format!("{name} 1 1048576 unset");
    assert_eq!(
        cluster.lines("journal"),
        [said("ssd_setup"), said("prolog"), "task".into(), said("epilog"), said("ssd_teardown")]
    );
    cluster.assert_idle();
}

#[test]
fn a_failed_prolog_starts_no_task_anywhere_and_drains_its_node() {
    let cluster =
        Cluster::start(&["hooks.prolog=[ $BERTH_NODE != node1 ] || { echo no GPU found; exit 3; }"]);
    cluster
        .sh("berth run -N4 --ssd 1G touch ran")
        .failed(1, "node1: the prolog hook exited with 3: no GPU found");
    assert!(!cluster.path("ran").exists());
    assert_eq!(cluster.node(1)["state"], "drained");
    cluster.sh("berth node undrain node1").ok();
    cluster.assert_idle();
}

#[test]
fn a_cancel_cuts_a_hung_prolog_short() {
    let cluster = Cluster::start(&["hooks.prolog=echo $$ > prolog; await never"]);
    let job = cluster.submit("--ssd 1G true");
    until("the prolog runs", || !cluster.lines("prolog").is_empty());
    cluster.sh(&format!("berth cancel {job}; berth wait {job}")).failed(1, "canceled");
    assert!(!is_alive(&cluster.lines("prolog")[0]));
    cluster.assert_idle();
}

#[test]
fn cleanup_that_hangs_or_fails_keeps_the_outcome_and_sets_the_resources_aside() {
    let cluster = Cluster::start(&[
        "hooks.epilog=await never",
        "hooks.ssd_teardown=test -e mended",
        "hooks.timeout=2s",
    ]);
    cluster.sh("berth run --ssd 30G true").ok();
    assert_eq!(cluster.node(0)["reason"], "job 1: the epilog hook did not end within 2s");
    assert_eq!((cluster.pool("core"), cluster.pool("ssd")), ([12, 0, 4], [170, 0, 30]));
    assert_eq!(
        cluster.json("quarantine list")[0]["reason"],
        "teardown failed on node0: the ssd_teardown hook exited with 1"
    );
    cluster.sh("berth audit").ok();

    cluster.write("mended", "");
    cluster.sh("berth quarantine free 1; berth node undrain node0").ok();
    until("the directory is gone", || cluster.shares().is_empty());
    cluster.assert_idle();
}

#[test]
fn teardown_follows_no_symlink_and_removes_read_only_directories() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.sh("mkdir precious; touch precious/file").ok();
    cluster.sh("berth run --ssd 1G sh -c 'mkdir -p $BERTH_SSD/a/b; ln -s $PWD/precious $BERTH_SSD; chmod 500 $BERTH_SSD/a'").ok();
    cluster.sh("berth run --ssd 1G sh -c 'rmdir $BERTH_SSD; ln -s $PWD/precious $BERTH_SSD'").ok();
    assert!(cluster.path("precious/file").exists());
    cluster.assert_idle();
}

#[test]
fn a_restarted_agent_stops_its_old_teardown_before_the_share_is_freed() {
    let cluster = Cluster::start(&["hooks.ssd_teardown=[ -e first ] || { echo $$ > first; await never; }"]);
    let job = cluster.submit("--ssd 1G true");
    let agent = Daemon::Agent("node0".into());
    until("the hook runs", || !cluster.lines("first").is_empty());
    cluster.sh("berth audit").ok();
    cluster.local.kill(&agent).unwrap();
    cluster.local.spawn(&agent).unwrap();
    cluster.sh(&format!("berth wait {job}")).ok();
    assert!(!is_alive(&cluster.lines("first")[0]));
}
