//! Tests of `berth start`: running a command in a local cluster, stopping the cluster, and resuming it.

use crate::harness::*;

fn assert_stopped(shell: &Shell) {
    let pids = shell.sh("cat state/*.pid").ok();
    assert!(pids.lines().count() > 0 && !pids.lines().any(is_alive), "{pids}");
}

#[test]
fn start_waits_for_jobs_lists_the_rest_and_resumes() {
    let shell = Shell::new();
    let script =
        "berth node drain node1; berth submit -N2 touch second; berth submit sh -c 'sleep 0.3; touch first'";
    shell.script("session", script);
    let first = shell.sh("berth start --agents 2 --dir state -- ./session");
    assert!(first.code == 0 && first.err.contains("job 1 is left pending"), "{first:?}");
    assert!(shell.path("first").exists() && !shell.path("second").exists());
    assert_stopped(&shell);
    shell.sh("berth start --dir state -- berth node undrain node1").ok();
    assert!(shell.path("second").exists());
}

#[test]
fn a_failing_command_cancels_the_jobs_and_gives_its_status() {
    let shell = Shell::new();
    shell.script("session", "berth submit sh -c 'echo $$ > task; exec sleep 1000'; await task; exit 9");
    assert_eq!(shell.sh("berth start --servers 1 --dir state -- ./session").code, 9);
    assert!(!is_alive(&shell.lines("task")[0]));
    assert!(shell.sh("berth start --dir state -- berth jobs -a").ok().contains("canceled"));
}

#[test]
fn start_also_stops_daemons_that_were_restarted_by_hand() {
    let shell = Shell::new();
    let script = r#"old=$(cat "$BERTH_DIR/server-1.pid"); kill -9 $old
berth server --config "$BERTH_DIR/server-1.toml" 2> /dev/null &
until [ "$(cat "$BERTH_DIR/server-1.pid")" = $! ]; do sleep 0.02; done
berth run true"#;
    shell.script("session", script);
    shell.sh("berth start --servers 1 --agents 1 --dir state -- ./session").ok();
    until("the server is gone", || !is_alive(&shell.lines("state/server-1.pid")[0]));
    assert_stopped(&shell);
}

#[test]
fn the_example_inventory_starts_and_servers_start_alone() {
    let shell = Shell::new();
    let gpu_job = "berth run -g4 --requires a100 printenv BERTH_NODE";
    assert_eq!(
        shell.sh(&format!("berth start --resources $REPO/deploy/inventory.toml -- {gpu_job}")).ok(),
        "gpu0\n"
    );
    assert_eq!(shell.sh("berth start --agents 0 -- berth node list --json").ok(), "[]\n");
}

#[test]
fn start_overwrites_nothing_in_its_directory() {
    let shell = Shell::new();
    shell.write("resources", "mine");
    shell.sh("berth start --dir . -- true").failed(1, "resources is in the way");
    assert_eq!(shell.lines("resources"), ["mine"]);
}
