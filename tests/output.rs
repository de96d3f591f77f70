//! Tests that a job starts with its user's limits and settings, and that neither its output nor a listing is
//! cut short.

use crate::harness::*;

#[test]
fn jobs_and_steps_have_their_submitters_limits() {
    let cluster = Cluster::start(&[]);
    for run in ["berth run", "berth run --pipe"] {
        let line = format!("ulimit -Sn 300; ulimit -Ss 4000; {run} sh -c 'ulimit -Sn; ulimit -Ss'");
        assert_eq!(cluster.sh(&line).ok(), "300\n4000\n", "{run}");
    }
}

#[test]
fn opening_dev_stdout_keeps_earlier_output_and_tasks_do_not_tear_lines() {
    let cluster = Cluster::start(&[]);
    cluster.script("reopen", "echo one; echo two > /dev/stdout; echo three");
    assert_eq!(cluster.sh("berth run ./reopen").ok(), "one\ntwo\nthree\n");
    assert_eq!(cluster.sh("berth run -o out ./reopen && cat out").ok(), "one\ntwo\nthree\n");
    cluster.script("halves", "for i in $(seq 300); do printf left; printf 'right\\n'; done");
    assert_eq!(cluster.sh("berth run -N1 -n4 ./halves").ok(), "leftright\n".repeat(1200));
}

#[test]
fn a_job_that_overfills_its_ssd_share_is_stopped_and_its_log_says_why() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", "head -c 20M /dev/urandom > $BERTH_SSD/file; await never");
    let job = cluster.submit("--ssd 8M ./task");
    cluster.sh(&format!("berth wait {job}")).failed(143, "in its SSD share of 8");
    assert_eq!(cluster.job(job)["cause"], "ssd-full");
    assert!(cluster.sh(&format!("berth logs {job}")).ok().contains("job 1 was stopped: it has 2"));
    cluster.script(
        "task",
        "exec 3> $BERTH_SSD/file; rm $BERTH_SSD/file; head -c 20M /dev/urandom >&3; await never",
    );
    cluster.sh("berth run --ssd 8M ./task").failed(143, "in its SSD share of 8");
    cluster.assert_idle();
}

#[test]
fn the_command_line_replaces_a_scripts_memory_however_that_is_given() {
    let cluster = Cluster::simulated(1, &[]);
    let cases = [
        ("#SBATCH --mem-per-cpu=1G", "--mem 6G", 6),
        ("#SBATCH --mem=6G", "--mem-per-task 2G", 2),
        ("#SBATCH -c1 --mem-per-cpu=1G", "-c3", 3),
        ("#BERTH --mem-per-task 1G", "--mem 5G", 5),
    ];
    for (directive, flags, memory) in cases {
        cluster.write("job.sh", format!("#!/bin/sh\n{directive}\ntrue\n"));
        let job = cluster.sh(&format!("berth batch --hold {flags} job.sh")).ok();
        assert_eq!(cluster.json(&format!("show {}", job.trim()))["size"]["memory"], memory, "{directive}");
    }
    cluster.write("job.sh", "#!/bin/sh\r#BERTH --mem 7G\rtrue\r");
    assert_eq!(cluster.sh("berth batch --hold job.sh").ok(), "5\n");
    assert_eq!(cluster.job(5)["size"]["memory"], 7);
    cluster.write("job.sh", "#BERTH --mem 1G\n#BERTH --mem-per-task 1G\ntrue\n");
    cluster.sh("berth batch job.sh").failed(1, "cannot be used with");
}

#[test]
fn listings_of_many_pages_are_whole_and_sacct_reads_only_the_jobs_that_it_names() {
    let cluster = Cluster::simulated(1, &[]);
    assert_eq!(cluster.json("jobs"), json!([]));
    cluster.sh("berth slurm install . && berth wait $(berth submit true)").ok();
    let array = cluster.submit("--hold --array 1-2500 true");
    assert_eq!(cluster.json("jobs").as_array().unwrap().len(), 2500);
    assert_eq!(cluster.sh(&format!("./squeue -h -j {array},{array}_7 | wc -l")).ok().trim(), "2500");
    cluster.sh("berth cancel $(berth submit --hold --array 1-100000000 true)").ok();
    let named = cluster.sh(&format!("./sacct -nP -o JobID,State -j 1,{array}_7,999999999")).ok();
    assert_eq!(named, "1|COMPLETED\n2_7|PENDING\n");
    assert_eq!(cluster.sh("./sacct -nP -o JobID -s CD").ok(), "1\n");
}

#[test]
#[ignore = "it needs root, to mount a small disk"]
fn a_flood_of_output_leaves_room_on_the_agents_disk_and_says_what_is_missing() {
    let shell = Shell::new();
    shell.script(
        "inside",
        "berth wait $(berth submit sh -c 'yes | head -c 300M; echo last words')
berth logs 1 | grep -vx y > notes
berth run echo fine > next",
    );
    shell.sh("mkdir small; unshare --mount sh -c 'mount -t tmpfs -o size=200M none small && berth start --servers 1 --agents 1 --dir small/cluster -- ./inside'").ok();
    let notes = shell.lines("notes").join("\n");
    assert!(notes.contains("bytes are left out here") && notes.ends_with("last words"), "{notes}");
    assert_eq!(shell.lines("next"), ["fine"]);
}

#[test]
fn a_job_has_no_descriptor_of_the_shell_that_started_its_agent() {
    let shell = Shell::new();
    shell.write("secret", "");
    let line = "berth start --servers 1 --agents 1 -- berth run sh -c 'ls -l /proc/$$/fd' 9< secret";
    let open = shell.sh(line).ok();
    assert!(open.contains(" 1 -> ") && !open.contains("secret"), "{open}");
}
