//! Tests of a job's life through the command line: submitting, output, exit status, signals and time limits.

use crate::harness::*;

#[test]
fn tasks_get_their_ranks_directory_environment_and_storage() {
    let cluster = Cluster::start(&[]);
    let report = r#"echo $BERTH_TASK_RANK $BERTH_NODE $BERTH_NODELIST $BERTH_JOB_ID.$BERTH_ATTEMPT $WORD $(cat here) ${BERTH_SSD#*/ssd/}"#;
    cluster.write("here", "found");
    let out = cluster.sh(&format!("WORD=inherited berth run -N3 -n4 --ssd 1G sh -c '{report}'")).ok();
    let expected = [(0, 0), (0, 0), (1, 0), (2, 1)].into_iter().enumerate();
    let expected = expected.map(|(rank, (node, rack))| {
        format!("{rank} node{node} node[0-2] 1.1 inherited found rack{rack}/1.1")
    });
    assert_eq!(sorted(out.lines().map(str::to_owned).collect()), expected.collect::<Vec<_>>());
    cluster.assert_idle();
}

#[test]
fn output_reaches_run_logs_and_files_on_a_single_server() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.script("task", "echo out; echo err >&2; printf unfinished; exit 3");
    let ran = cluster.sh("berth run ./task");
    assert_eq!((ran.code, &*ran.out, &*ran.err), (3, "out\nunfinished", "err\n"));
    let merged = "out\nerr\nunfinished";
    assert_eq!(cluster.sh("berth logs -f $(berth submit ./task)").ok(), merged);
    cluster.write("job-3.txt", "from an earlier run");
    assert_eq!(
        cluster.sh("id=$(berth submit --output job-%j.txt ./task); berth wait $id; berth logs $id").ok(),
        merged
    );
    assert_eq!(cluster.lines("job-3.txt").join("\n"), merged);
    assert_eq!(cluster.sh("berth run -N2 seq 100000 | sort -n | uniq -c | grep -c '^ *2 '").ok(), "100000\n");

    // When the reader of `berth run` closes the pipe, as `head` does, the job is canceled and the command
    // reports no error.
    let closed = cluster.sh(
        "{ berth run sh -c 'while echo y; do sleep 0.01; done'; echo $? >&2; } | head -n1; berth wait --all",
    );
    assert!(closed.out == "y\n" && closed.err.starts_with("0\n"), "{closed:?}");
    assert_eq!(cluster.job(5)["outcome"], "canceled");
}

#[test]
fn every_ending_has_its_outcome_code_and_reason() {
    let cluster = Cluster::start(&["jobs.kill_wait=200ms"]);
    cluster.script("deaf", "trap '' TERM; sleep 1000 & echo $! > child; await never");
    let cases = [
        ("-N2 sh -c 'exit $((BERTH_TASK_RANK * 5))'", json!(["finished", "failed", 5]), None),
        ("sh -c 'kill -USR1 $$'", json!(["finished", "failed", 138]), None),
        (
            "-t 0.2s sleep 1000",
            json!(["finished", "timeout", 143]),
            Some("node0: the time limit of 0.2s has passed"),
        ),
        (
            "no-such-program",
            json!(["finished", "failed", 127]),
            Some("node0: command not found: no-such-program"),
        ),
    ];
    for (arguments, ending, reason) in cases {
        let job = cluster.submit(arguments);
        assert_eq!(ending[2], cluster.sh(&format!("berth wait {job}")).code);
        assert_eq!((cluster.ending(job), cluster.job(job)["reason"].as_str()), (ending, reason));
    }
    cluster.sh("berth run --output missing/file true").failed(1, "cannot open");

    let running = cluster.submit("--exclusive ./deaf");
    let queued = cluster.submit("-N4 true");
    until("the task has a child", || !cluster.lines("child").is_empty());
    until("the reason shows", || cluster.job(queued)["reason"] == "waiting for resources");
    cluster.sh("berth cancel --all").ok();
    assert_eq!(cluster.sh(&format!("berth wait {running}")).code, 137);
    assert_eq!(
        [cluster.ending(running), cluster.ending(queued)],
        [json!(["finished", "canceled", 137]), json!(["finished", "canceled", null])]
    );
    assert!(!is_alive(&cluster.lines("child")[0]));
    cluster.assert_idle();
}

#[test]
fn interrupting_run_cancels_the_job() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    let mut run = cluster
        .command("exec berth run sh -c 'echo up; exec sleep 1000' > out 2> /dev/null")
        .spawn()
        .unwrap();
    until("the job runs", || cluster.lines("out") == ["up"]);
    cluster.sh(&format!("kill -INT {}", run.id())).ok();
    assert_eq!(
        (run.wait().unwrap().code(), cluster.ending(1)),
        (Some(143), json!(["finished", "canceled", 143]))
    );
}

#[test]
fn flags_take_what_they_say() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.script("idle", "await never");
    let cases = [
        (
            "-c2 -g1 --mem 512M --ssd 1.5G",
            json!(["node0"]),
            json!({ "core": 2, "gpu": 1, "memory": 0.5, "ssd": 1.5 }),
        ),
        ("-N2 --same-rack -c3", json!(["node2", "node3"]), json!({ "core": 6, "memory": 12 })),
        ("--exclusive", json!(["node1"]), json!({ "core": 4, "gpu": 1, "memory": 8 })),
        ("--requires host:node3", json!(["node3"]), json!({ "core": 1, "memory": 2 })),
        ("-n3", json!(["node0", "node2"]), json!({ "core": 3, "memory": 6 })),
    ];
    for (flags, nodes, resources) in cases {
        let id = cluster.submit(&format!("{flags} ./idle"));
        cluster.await_state(id, "running");
        let job = cluster.job(id);
        assert_eq!((&job["nodes"], &job["resources"]), (&nodes, &resources), "{flags}");
    }
    let mut shown = cluster.job(1);
    shown.as_object_mut().unwrap().remove("events").unwrap();
    assert_eq!(cluster.json("jobs")[0], shown);
    assert_eq!(cluster.json("resources")["racks"][0]["totals"]["ssd"]["free"], 98.5);
}

#[test]
fn a_process_that_leaves_its_group_still_ends_with_its_job() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.script(
        "task",
        "setsid sh -c 'echo $$ > stray.new; mv stray.new stray; exec sleep 1000' & await stray",
    );
    cluster.sh("berth run ./task").ok();
    assert!(!is_alive(&cluster.lines("stray")[0]));
}

#[test]
fn following_a_file_skips_an_earlier_runs_output() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &["hooks.prolog=sleep 0.3"]);
    cluster.sh("echo much older output > out; touch -d yesterday out").ok();
    assert_eq!(cluster.sh("berth logs -f $(berth submit -o out echo new)").ok(), "new\n");
}

#[test]
fn listings_are_filtered_by_state_name_queue_and_user() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.sh("berth run --name a true && berth submit --hold --name a true && berth submit --hold --array 1-2 true").ok();
    let ids = |filter: &str| {
        let listed = cluster.json(&format!("jobs {filter}"));
        Vec::from_iter(listed.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()))
    };
    assert_eq!((ids("--name a"), ids("-a --name a")), (vec![2], vec![1, 2]));
    assert_eq!((ids("--state finished"), ids("--state Held,running")), (vec![1], vec![2, 4, 5]));
    assert_eq!((ids("--queue default -u $(id -u)").len(), ids("--queue other").len()), (3, 0));
    assert!(ids("-a --user 54321").is_empty());
    cluster.sh("berth jobs --state asleep").failed(2, "pending");
}

#[test]
fn a_command_is_found_as_a_shell_would_find_it() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster
        .sh("mkdir shut open; touch shut/bare shut/only; echo 'echo $0 $1' > open/bare; chmod +x open/bare")
        .ok();
    let run = |command: &str| cluster.sh(&format!("PATH=shut:open:$PATH berth run {command}"));
    assert_eq!(run("bare word").ok(), "open/bare word\n");
    run("only").failed(126, "cannot run only: Permission denied");
    run("./bare").failed(127, "command not found: ./bare");
    assert_eq!(run("sh -c 'kill -PIPE $$'").code, 128 + 13);
}

#[test]
fn a_task_ignores_no_signal_that_its_agent_does() {
    let inner = "berth run grep SigIgn /proc/self/status";
    let ran =
        Shell::new().sh(&format!("trap '' HUP QUIT USR1; berth start --servers 1 --agents 1 -- {inner}"));
    let ignored = u64::from_str_radix(ran.ok().trim_start_matches("SigIgn:").trim(), 16).unwrap();
    // The C library reserves signals 32 and 33, so they are left out of the comparison.
    assert_eq!(ignored & !(0b11 << 31), 0);
}

#[test]
fn a_file_is_named_from_the_jobs_directory_whatever_that_is_called() {
    let cluster = Cluster::start(&[]);
    std::fs::create_dir(cluster.path("5%ab%t")).unwrap();
    cluster.sh("berth wait $(berth submit -D 5%ab%t -o out.%j echo job)").ok();
    assert_eq!(cluster.lines("5%ab%t/out.1"), ["job"]);
    assert_eq!(cluster.sh("berth logs 1").ok(), "job\n");
    cluster.sh("berth run -D 5%ab%t --pipe -o out.%j echo step").ok();
    assert_eq!(cluster.lines("5%ab%t/out.2"), ["step"]);

    std::fs::create_dir(cluster.path("work")).unwrap();
    let jobspec = json!({
        "version": 1,
        "resources": [{"type": "slot", "count": 1, "label": "task", "with": [{"type": "core", "count": 1}]}],
        "tasks": [{"command": ["echo", "there"], "slot": "task", "count": {"per_slot": 1}}],
        "attributes": {"system": {"duration": 60, "cwd": cluster.path("work")}},
    });
    cluster.write("job.json", jobspec.to_string());
    cluster.sh("berth wait $(berth submit --jobspec job.json -o out)").ok();
    assert_eq!(cluster.lines("work/out"), ["there"]);
}

#[test]
fn an_exported_value_is_whole_or_refused() {
    let cluster = Cluster::start(&[]);
    cluster.sh("berth run --export ALL,SHARDS=0,1 true").failed(2, "`1` is no variable here");
    let whole = cluster.sh("SHARDS=0,1 berth run --export A=1,SHARDS,B=2 printenv A SHARDS B");
    assert_eq!(whole.ok(), "1\n0,1\n2\n");
}

#[test]
fn a_script_keeps_its_bytes_and_loses_only_the_line_ends_of_windows() {
    let cluster = Cluster::start(&[]);
    cluster.write("windows", b"#!/bin/sh\r\n# r\xe9sum\xe9\r\necho done > result\r\n");
    cluster.write("archive", b"#!/bin/sh\ntail -n1 $0 > payload; exit\n\xff\r\n");
    cluster.sh("berth wait $(berth batch windows) $(berth batch archive)").ok();
    assert_eq!(std::fs::read(cluster.path("result")).unwrap(), b"done\n");
    assert_eq!(std::fs::read(cluster.path("payload")).unwrap(), b"\xff\r\n");

    let unmarked = "#!/bin/sh\n#BERTH -N2\ntrue\n".encode_utf16().flat_map(u16::to_le_bytes);
    cluster.write("unmarked", Vec::from_iter(unmarked));
    cluster.sh("berth batch unmarked").failed(1, "no UTF-16 byte order mark");
    let utf32 = "\u{feff}#!/bin/sh\ntrue\n".chars().flat_map(|letter| u32::from(letter).to_le_bytes());
    cluster.write("utf32", Vec::from_iter(utf32));
    cluster.sh("berth batch utf32").failed(1, "is not UTF-8 text");
}

#[test]
fn json_has_no_character_that_a_terminal_acts_on() {
    let cluster = Cluster::simulated(1, &[]);
    let name = "a\u{9b}2J\u{7f}\u{202e}\u{e9}";
    let job = cluster.submit(&format!("--hold --name '{name}' true"));
    assert!(cluster.sh("berth jobs --json").ok().contains("a\\u009b2J\\u007f\\u202e\u{e9}"));
    assert_eq!(cluster.job(job)["name"], name);
}
