//! Tests that jobs outlive their agent, and that no process outlives its job.

use std::time::SystemTime;

use berth_sched::formats::graph::Uniform;

use crate::harness::*;

fn agent() -> Daemon {
    Daemon::Agent("node0".into())
}

fn await_lines(cluster: &Cluster, file: &str, count: usize) -> Vec<String> {
    until(&format!("{file} has {count} lines"), || cluster.lines(file).len() == count);
    cluster.lines(file)
}

#[test]
fn a_restarted_agent_adopts_its_jobs_with_their_output_signals_and_limits() {
    let cluster = Cluster::start(&[]);
    cluster.script(
        "task",
        "trap 'echo got >> signals' USR1\necho before; echo $$ >> pids; await go; echo after; exit 7",
    );
    let [job, endless] = ["./task", "sh -c 'echo $$ >> pids; exec sleep 600'"]
        .map(|task| cluster.submit(&format!("--ssd 1G {task}")));
    let pids = await_lines(&cluster, "pids", 2);
    for (round, signal) in [(1, "KILL"), (2, "TERM")] {
        cluster.sh(&format!("berth kill -s USR1 {job}")).ok();
        await_lines(&cluster, "signals", round);
        cluster.sh(&format!("kill -{signal} {}", cluster.local.pid(&agent()).unwrap().as_raw_pid())).ok();
        until("the agent has gone", || cluster.local.pid(&agent()).is_none());
        // Append two stray bytes to the agent's record of the job, as if the agent had died in the middle of
        // a write.
        cluster
            .sh(&format!("printf '\\1\\7' >> {}/node0/attempts/{job}.1", cluster.local.dir().display()))
            .ok();
        cluster.local.spawn(&agent()).unwrap();
    }
    assert!(pids.iter().all(|pid| is_alive(pid)));
    cluster.sh(&format!("berth update {endless} -t 0.1s && berth wait {endless}")).failed(143, "timeout");
    cluster.write("go", "");
    assert_eq!(cluster.sh(&format!("berth wait {job}")).code, 7);
    let output = cluster.sh(&format!("berth logs {job}")).ok();
    assert!(output.starts_with("before\n") && output.ends_with("after\n"), "{output}");
    assert_eq!((cluster.lines("pids"), cluster.lines("signals").len()), (pids, 2));
    cluster.sh(&format!("berth kill {job}")).failed(1, "job 1 is finished; it has no processes to signal");
    cluster.assert_idle();
}

#[test]
fn a_job_that_ends_with_its_agent_and_every_server_dead_delivers_its_exit_code() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "echo $$ $PPID >> pids; await go; exit 42");
    let job = cluster.submit("./task");
    let pids = await_lines(&cluster, "pids", 1).remove(0);
    let all: Vec<Daemon> = cluster.servers().chain([agent()]).collect();
    for daemon in all.iter() {
        cluster.local.kill(daemon).unwrap();
    }
    cluster.write("go", "");
    until("the task and its supervisor have gone", || !pids.split(' ').any(is_alive));
    for daemon in all.iter() {
        cluster.local.spawn(daemon).unwrap();
    }
    cluster.await_state(job, "finished");
    assert_eq!(cluster.ending(job), json!(["finished", "failed", 42]));
}

#[test]
fn a_record_that_cannot_be_decoded_is_kept_as_it_is_and_its_job_goes_on() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "echo $$ >> pids; await go; exit 7");
    let job = cluster.submit("./task");
    await_lines(&cluster, "pids", 1);
    cluster.local.kill(&agent()).unwrap();
    let dir = cluster.local.dir().join("node0");
    let from_a_later_release = b"\x63 what a later release wrote";
    std::fs::write(dir.join("attempts/1.1"), from_a_later_release).unwrap();
    cluster.local.spawn(&agent()).unwrap();
    assert_eq!(cluster.sh(&format!("BERTH_JOB_ID={job} berth run echo step")).ok(), "step\n");
    cluster.write("go", "");
    assert_eq!(cluster.sh(&format!("berth wait {job}")).code, 7);
    until("it is set aside", || dir.join("unreadable/1.1.record").exists());
    assert_eq!(std::fs::read(dir.join("unreadable/1.1.record")).unwrap(), from_a_later_release);
    assert!(cluster.lines(&format!("{}.log", dir.display())).concat().contains("has format version 99"));
    let findings = cluster.sh(&format!("berth doctor --config {}.toml", dir.display())).out;
    assert!(findings.contains("unreadable has files that could not be read"), "{findings}");
    assert_eq!(cluster.lines("pids").len(), 1);
    cluster.assert_idle();
}

#[test]
fn an_epilog_never_runs_without_the_variables_of_its_job() {
    let cluster = Cluster::start(&["hooks.epilog=echo \"[$BERTH_UID]\" >> journal"]);
    cluster.script("task", "echo $$ >> pids; await go");
    let job = cluster.submit("./task");
    await_lines(&cluster, "pids", 1);
    cluster.local.kill(&agent()).unwrap();
    std::fs::write(cluster.local.dir().join("node0/attempts/1.1"), "").unwrap();
    cluster.local.spawn(&agent()).unwrap();
    cluster.write("go", "");
    cluster.sh(&format!("berth wait {job}")).ok();
    until("its node is drained", || {
        cluster.sh("berth node list").ok().contains("the epilog hook cannot run")
    });
    assert!(!cluster.path("journal").exists());
}

#[test]
fn a_result_that_cannot_be_decoded_is_kept_and_is_no_lost_node() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "echo $PPID >> parents; await go");
    let job = cluster.submit("--requeue ./task");
    let supervisor = await_lines(&cluster, "parents", 1).remove(0);
    cluster.local.kill(&agent()).unwrap();
    cluster.write("go", "");
    until("the supervisor has gone", || !is_alive(&supervisor));
    let dir = cluster.local.dir().join("node0");
    std::fs::write(dir.join("results/1.1"), b"\x01\xff").unwrap();
    cluster.local.spawn(&agent()).unwrap();
    cluster.sh(&format!("berth wait {job}")).failed(1, "failed: node0: its agent cannot tell how it ended");
    assert_eq!(cluster.job(job)["cause"], "record-unreadable");
    until("it is set aside", || dir.join("unreadable/1.1.result").exists());
    assert_eq!(cluster.lines("parents").len(), 1);
}

#[test]
fn a_job_whose_agent_dies_in_the_prolog_runs_once_unless_its_node_has_rebooted() {
    for has_rebooted in [false, true] {
        let prolog = "hooks.prolog=echo prolog >> journal; await go";
        let cluster = Cluster::start(&[prolog, "hooks.epilog=echo epilog >> journal"]);
        let job = cluster.submit("sh -c 'echo task >> journal'");
        await_lines(&cluster, "journal", 1);
        cluster.local.kill(&agent()).unwrap();
        if has_rebooted {
            std::fs::write(cluster.local.dir().join("node0/boot"), "an earlier boot").unwrap();
        }
        cluster.local.spawn(&agent()).unwrap();
        await_lines(&cluster, "journal", if has_rebooted { 2 } else { 3 });
        cluster.write("go", "");
        cluster.await_state(job, "finished");
        let (outcome, journal) = if has_rebooted {
            ("node-lost", "prolog epilog")
        } else {
            ("completed", "prolog epilog prolog task epilog")
        };
        assert_eq!(
            (&cluster.job(job)["outcome"], cluster.lines("journal").join(" ")),
            (&json!(outcome), journal.into())
        );
    }
}

/// To an agent that starts afterwards, a killed supervisor looks the same as a reboot of the node.
#[test]
fn a_job_whose_supervisor_is_killed_is_lost_and_never_started_again() {
    for agent_too in [false, true] {
        let cluster = Cluster::start(&[]);
        cluster.script("task", "echo $PPID > parent; echo $$ >> pids; await never");
        let job = cluster.submit("--ssd 1G ./task");
        let pids = await_lines(&cluster, "pids", 1);
        agent_too.then(|| cluster.local.kill(&agent()).unwrap());
        cluster.sh("kill -9 $(cat parent)").ok();
        agent_too.then(|| cluster.local.spawn(&agent()).unwrap());
        cluster
            .sh(&format!("berth wait {job}"))
            .failed(1, "node-lost: node0: it rebooted, or its supervisor was killed");
        assert!(cluster.lines("pids") == pids && !is_alive(&pids[0]));
        assert_eq!(cluster.sh("berth run printenv BERTH_NODE").ok(), "node0\n");
        cluster.assert_idle();
    }
}

#[test]
fn a_node_that_cannot_launch_is_drained_and_the_job_runs_elsewhere() {
    let cluster = Cluster::start(&[]);
    let spool = cluster.local.dir().join("node0/attempts");
    std::fs::remove_dir(&spool).and(std::fs::write(&spool, "")).unwrap();
    assert_eq!(cluster.sh("berth run printenv BERTH_NODE").ok(), "node1\n");
    let node = cluster.node(0);
    assert!(
        node["state"] == "drained" && node["reason"].as_str().unwrap().contains("cannot record the job"),
        "{node}"
    );
}

#[test]
fn a_warning_comes_before_the_limit_then_term_then_kill() {
    let cluster = Cluster::start(&["jobs.kill_wait=1s"]);
    cluster.script(
        "task",
        "trap 'echo warned >> got' USR2; trap 'echo asked >> got' TERM; echo up >> got; await never",
    );
    let job = cluster.submit("-t 2h --signal USR2@1h ./task");
    await_lines(&cluster, "got", 1);
    cluster.sh(&format!("berth update {job} -t 30m")).ok();
    await_lines(&cluster, "got", 2);
    cluster.sh(&format!("berth update {job} -t 0.1s && berth wait {job}")).failed(137, "timeout");
    assert_eq!(cluster.lines("got"), ["up", "warned", "asked"]);
    cluster.sh("berth submit --signal USR2@90 true").failed(2, "as in USR2@90s");
}

#[test]
fn a_job_sees_only_its_own_gpus_and_without_cgroups_the_agent_says_so_once() {
    let cluster = Cluster::start_with(
        1,
        Uniform { nodes: 1, racks: 1, gpus: 3, ..FOUR_NODES }.to_toml(),
        &["jobs.cgroups=false"],
    );
    cluster.script("task", "await never");
    cluster.submit("-g1 ./task");
    let show = "sh -c 'echo $CUDA_VISIBLE_DEVICES/${ROCR_VISIBLE_DEVICES-unset}'";
    assert_eq!(
        ["-g2", ""].map(|gpus| cluster.sh(&format!("berth run {gpus} {show}")).ok()),
        ["1,2/unset\n", "/unset\n"]
    );
    cluster.sh("berth run sh -c 'setsid sleep 600 & echo $! > detached'").ok();
    assert!(!is_alive(&cluster.lines("detached")[0]));
    let log = std::fs::read_to_string(cluster.local.dir().join("node0.log")).unwrap();
    assert_eq!(log.matches("no cgroups").count(), 1);
}

#[test]
#[ignore = "it needs root, and cgroups with the memory, pids and cpuset controllers"]
fn a_job_is_held_to_its_memory_processes_and_cores_and_leaves_nothing_behind() {
    let machine = Uniform { nodes: 1, racks: 1, cores: 1, ..FOUR_NODES };
    let cluster = Cluster::start_with(1, machine.to_toml(), &["jobs.max_processes=20"]);
    let hog = |mib| format!("berth run --mem 64M dd if=/dev/zero of=/dev/null bs={mib}M count=1");
    cluster.sh(&hog(256)).failed(137, "job 1 failed: node0: out of memory: it passed its 64 MiB");
    assert_eq!(cluster.job(1)["cause"], "out-of-memory");
    let began = SystemTime::now();
    cluster.sh(&hog(32)).ok();
    let [peak, cpu] = ["peak_memory", "cpu_time"].map(|key| cluster.job(2)[key].as_f64().unwrap());
    assert!(
        (32.0..64.0).contains(&(peak * 1024.0))
            && cpu > 0.0
            && cpu < 2.0 * began.elapsed().unwrap().as_secs_f64()
    );

    cluster.script("hide", "cat /proc/self/cgroup > where; env -i setsid sh -c 'echo $$ > hidden; exec sleep 600' & await hidden");
    cluster.sh("berth run ./hide").ok();
    let tag = cluster
        .lines("where")
        .into_iter()
        .find_map(|line| Some(line.split_once("/berth-")?.1.to_owned()))
        .unwrap();
    assert_eq!(cluster.sh(&format!("find /sys/fs/cgroup -name 'berth-{tag}' 2> /dev/null")).out, "");
    assert!(cluster.lines("hidden").iter().all(|pid| !is_alive(pid)));

    assert_ne!(cluster.sh("berth run sh -c 'for n in $(seq 30); do sleep 600 & done'").code, 0);
    let siblings = cluster.sh("cat /sys/devices/system/cpu/cpu$(taskset -pc $$ | sed 's/.* //; s/[,-].*//')/topology/thread_siblings_list").ok();
    assert_eq!(
        cluster.sh("berth run sed -n 's/^Cpus_allowed_list:\\s*//p' /proc/self/status").ok(),
        siblings
    );
}

/// Two harmless devices stand in for GPUs. The test runs twice, and the second cluster can see only cgroup
/// version 2.
#[test]
#[ignore = "it needs root, and cgroups"]
fn a_job_can_open_only_its_own_gpus_under_either_version_of_cgroups() {
    let shell = Shell::new();
    shell.script("try", "echo $CUDA_VISIBLE_DEVICES: $(for gpu in zero full; do head -c1 /dev/$gpu > /dev/null && echo $gpu; done)");
    shell.script("jobs", "berth run ./try; berth run -g2 ./try; berth submit -g1 sleep 600; berth run -g1 ./try; berth cancel --all");
    let start =
        "berth start --servers 1 --agents 1 --gpus 2 --set nodes.gpu_devices=/dev/zero,/dev/full -- ./jobs";
    for hide in ["", "umount -a -t cgroup;"] {
        assert_eq!(
            shell.sh(&format!("unshare -m sh -c '{hide} {start}'")).ok(),
            ":\n0,1: zero full\n3\n0: full\n",
            "{hide}"
        );
    }
}

#[test]
#[ignore = "it needs root, and version 1 of the freezer, whose processes outlast SIGKILL"]
fn a_node_whose_processes_will_not_die_is_drained_and_its_job_ends() {
    struct Freezer(std::path::PathBuf);
    impl Drop for Freezer {
        fn drop(&mut self) {
            let _ = std::fs::write(self.0.join("freezer.state"), "THAWED");
            until("the freezer is empty", || std::fs::remove_dir(&self.0).is_ok());
        }
    }
    let cluster = Cluster::start(&["jobs.kill_wait=0.1s", "jobs.kill_timeout=5s"]);
    cluster.script("task", "echo $$ > pid.$BERTH_NODE; exec sleep 600");
    let job = cluster.submit("-N4 --ssd 1G ./task");
    let pid = await_lines(&cluster, "pid.node2", 1).remove(0);
    let freezer = Freezer(format!("/sys/fs/cgroup/freezer/berth-test-{pid}").into());
    let dir = freezer.0.display();
    cluster.sh(&format!("mkdir {dir} && cd {dir} && echo {pid} > tasks && echo FROZEN > freezer.state")).ok();
    until("it is frozen", || cluster.sh(&format!("cat {dir}/freezer.state")).ok() == "FROZEN\n");
    cluster.sh(&format!("berth cancel {job}")).ok();
    cluster.await_state(job, "finished");
    let node = cluster.node(2);
    let events = cluster.job(job)["events"].to_string();
    assert!(node["reason"].as_str().unwrap().contains("still there 5s after SIGKILL"), "{node} {events}");
    assert_eq!((cluster.pool("core"), cluster.pool("ssd")), ([12, 0, 4], [200, 0, 0]));
    let cgroups = cluster.sh(&format!("grep -o 'berth-[0-9].*' /proc/{pid}/cgroup | sort -u")).ok();
    drop(freezer);
    cluster.sh(&format!("find /sys/fs/cgroup -depth -name '{}' -exec rmdir {{}} +", cgroups.trim()));
}

#[test]
#[ignore = "it needs root, and cgroups"]
fn a_process_in_a_cgroup_beneath_its_jobs_dies_with_the_job() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.script(
        "nest",
        r#"own=$(grep -o 'berth-[^/]*$' /proc/self/cgroup | head -1)
env -i setsid sleep 600 & echo $! > hidden
for dir in $(find /sys/fs/cgroup -name $own 2> /dev/null | grep -v cpuset); do
  mkdir $dir/inner; echo $! > $dir/inner/cgroup.procs; echo $dir >> dirs
done"#,
    );
    cluster.sh("berth run ./nest").ok();
    assert!(!is_alive(&cluster.lines("hidden")[0]));
    let dirs = cluster.lines("dirs");
    assert!(!dirs.is_empty() && dirs.iter().all(|dir| !std::path::Path::new(dir).exists()), "{dirs:?}");
}
