//! Tests of `berth query`, which matches jobspecs against a graph without a cluster.

use crate::harness::*;

fn query(shell: &Shell, commands: &str) -> Ran {
    shell.write("commands", commands);
    let ran = shell.sh("cp $REPO/tests/data/* .; berth query -d -L chassis.json -f jgf -P lonode < commands");
    Ran {
        out: ran
            .out
            .lines()
            .filter(|line| !line.contains("==="))
            .map(|line| format!("{}\n", line.trim()))
            .collect(),
        ..ran
    }
}

#[test]
fn ssd_stays_with_a_job_until_its_final_cancel() {
    let shell = Shell::new();
    shell.write("rank.json", r#"{"execution": {"R_lite": [{"rank": "1", "children": {"core": "0-1"}}]}}"#);
    let commands = "set-status /lab0/chassis1 down\nget-status /lab0/chassis1\nmatch allocate node-and-ssd.yaml\n\
                    partial-cancel 1 rv1exec rank.json\nmatch allocate node-and-ssd.yaml\nmatch allocate_orelse_reserve node-and-ssd.yaml\n\
                    cancel 1\ncancel 3\nmatch allocate node-and-ssd.yaml\n";
    let tree = "------------core0[1:x]\n------------core1[1:x]\n".to_owned()
        + "---------n1[1:x]\n---------ssd0[500:x]\n---------ssd1[500:x]\n------chassis0[1:s]\n---lab0[1:s]\n";
    let found = |job, state, at| {
        format!("{tree}INFO: JOBID={job}\nINFO: RESOURCES={state}\nINFO: SCHEDULED AT={at}\n")
    };
    let missed = "INFO: No matching resources found\nINFO: JOBID=2\n".to_owned();
    let answers =
        [found(1, "ALLOCATED", "Now"), missed, found(3, "RESERVED", "600"), found(4, "ALLOCATED", "Now")];
    assert_eq!(query(&shell, commands).ok(), format!("/lab0/chassis1 is down\n{}", answers.concat()));
}

#[test]
fn a_bad_command_is_reported_and_uses_no_job_id() {
    let shell = Shell::new();
    shell.sh("sed s/ssd/tape/ $REPO/tests/data/node-and-ssd.yaml > tape.yaml").ok();
    let ran = query(
        &shell,
        "match allocate tape.yaml\ncancel 1\nfrobnicate\r\nmatch allocate node-and-ssd.yaml\r\n",
    );
    assert_eq!(ran.err.lines().filter(|line| line.starts_with("ERROR")).count(), 3, "{ran:?}");
    let out = ran.ok();
    assert!(
        out.starts_with("INFO: No matching resources found\nINFO: JOBID=1\n")
            && out.contains("JOBID=1\nINFO: RESOURCES"),
        "{out}"
    );
}

#[test]
fn a_changed_jobspec_is_read_again() {
    let shell = Shell::new();
    let ask = |count| {
        format!(
            "sed 's/count: 1$/count: {count}/' $REPO/tests/data/node-and-ssd.yaml > job.yaml; echo match satisfiability job.yaml"
        )
    };
    let caller = format!("{}; until grep -q Sat out; do sleep 0.01; done; {}", ask(1), ask(9));
    shell.sh(&format!(": > out; {{ {caller}; }} | berth query -L $REPO/tests/data/chassis.json > out")).ok();
    let verdicts: Vec<_> = shell.lines("out").into_iter().filter(|line| line.contains("request")).collect();
    assert_eq!(verdicts, ["INFO: Satisfiable request", "INFO: Unsatisfiable request"]);
}

#[test]
fn a_graph_is_edited_searched_and_rebooked_from_its_own_output() {
    let shell = Shell::new();
    let run = |format: &str, commands: &str| {
        shell.write("commands", commands);
        shell.sh(&format!("cp $REPO/tests/data/* .; berth query -L chassis.json -P low -F {format} < commands | grep -v INFO")).ok()
    };
    shell.write("job.json", run("jgf_shorthand", "match allocate node-and-ssd.yaml"));
    let commands = "update allocate jgf job.json 7 0 60\nset-property /lab0/chassis0/n1/core1 hot=yes\nremove /lab0/chassis0/n1/core0 true\n\
                    find jobid-alloc=7 and property=hot\nattach chassis.json\nremove 2-5 false\nfind status=up\n";
    let listed: Vec<Value> =
        run("rlite", commands).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let cores = |rank: &str, ids: &str| json!([{ "rank": rank, "children": { "core": ids } }]);
    assert_eq!(listed, [cores("1", "0-1"), cores("1", "1"), cores("0-1", "0-1")]);
}

#[test]
fn a_script_may_end_its_lines_with_returns_and_quote_its_paths() {
    let shell = Shell::new();
    shell.sh("cp $REPO/tests/data/node-and-ssd.yaml 'my job.yaml'").ok();
    let plain = query(&shell, "match allocate node-and-ssd.yaml\ncancel 1\n").ok();
    assert!(plain.contains("RESOURCES=ALLOCATED"), "{plain}");
    assert_eq!(query(&shell, "match allocate \"my job.yaml\"\rcancel 1\r").ok(), plain);
}
