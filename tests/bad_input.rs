//! Tests that bad options, files and configs get a clear error, and never a panic.

use crate::harness::*;

#[test]
fn refusals_say_what_is_wrong_and_change_nothing() {
    let cluster = Cluster::start(&[]);
    cluster.write("typo.yaml", "version: 1\nresources:\n  - type: node\n    cuont: 1\n");
    cluster.write("cut.json", "{\"version\": 1,\n \"resources\": [");
    cluster.write("binary", [0x80, 0, 0xff]);
    let cases = [
        ("submit -c5 true", 1, "needs 5 cores in one node, but the largest, node0, has 4 cores"),
        ("submit -N5 true", 1, "needs 5 nodes, but the whole machine has room for 4"),
        ("submit -N4294967295 -c4294967295 -n4294967295 true", 1, "can never run"),
        (
            "submit -N4 --ssd 60G true",
            1,
            "each with 60 GiB of ssd from its own rack, but the whole machine has room for 2",
        ),
        ("submit -N3 --same-rack true", 1, "needs 3 nodes in one rack"),
        ("submit -N3 -n2 true", 1, "2 tasks cannot cover 3 nodes"),
        ("submit --requires infiniband true", 1, "no node meets the job's constraints"),
        ("submit --requires '(a' true", 2, "`(` is never closed"),
        ("submit --ssd 10 true", 2, "give a number and a unit"),
        ("submit -t soon true", 2, "not a duration"),
        ("submit -N0 true", 2, "give a number from 1"),
        ("submit", 2, "required"),
        ("submit --jobspec typo.yaml", 1, "typo.yaml: line 4, column 5: unknown field `cuont`"),
        ("submit --jobspec cut.json", 1, "cut.json: line 2, column 15"),
        ("submit --jobspec binary", 1, "not UTF-8"),
        ("submit --jobspec /dev/zero", 1, "larger than the limit"),
        ("submit --jobspec absent", 1, "cannot read absent"),
        ("show 9", 1, "there is no job 9"),
        ("wait 9", 1, "there is no job 9"),
        ("logs -f 9", 1, "there is no job 9"),
        ("cancel 9", 1, "there is no job 9"),
        ("cancel nine", 2, "a job id is a number"),
        ("node drain 'node[3-4]'", 1, "there is no node `node4`"),
        ("node drain 'node[3'", 2, "never closed"),
        ("node drain ''", 1, "no node was named"),
    ];
    for (arguments, code, message) in cases {
        cluster.sh(&format!("berth {arguments}")).failed(code, message);
    }
    assert_eq!(cluster.json("jobs -a"), json!([]));
    cluster.assert_idle();
}

#[test]
fn the_wrong_certificate_or_a_second_process_is_refused() {
    let [ours, theirs] = [(); 2].map(|()| Cluster::start_with(1, FOUR_NODES.to_toml(), &[]));
    let dir = ours.local.dir().display();
    let with = |credentials: String| {
        ours.sh(&format!("sed 's|^credentials.*|credentials = \"{credentials}\"|; /^socket/d' $BERTH_CONFIG > odd.toml; berth --config odd.toml submit true"))
    };
    with(format!("{}/tls/berth.pem", theirs.local.dir().display()))
        .failed(1, "use `credentials` that this cluster issued");
    with(format!("{dir}/tls/node0.pem")).failed(1, "the certificate of agent node0 does not permit `submit`");
    with("/dev/null".into()).failed(1, "holds no private key");
    ours.sh(&format!("berth server --config {dir}/server-1.toml"))
        .failed(1, "another berth process is using");
    ours.sh("cp $BERTH_CONFIG far.toml; berth --config far.toml status")
        .failed(1, "this host's agent does not answer at");
    ours.sh("env -u BERTH_CONFIG berth --config absent.toml jobs").failed(1, "absent.toml");
    assert_eq!(ours.json("jobs -a"), json!([]));
}

#[test]
fn a_hostile_name_is_shown_as_text() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.submit("--name \"$(printf 'a\\033[2Jb')\" true");
    assert!(cluster.sh("berth jobs -a").ok().contains(r"a\u{1b}[2Jb"));
}

#[test]
fn start_refuses_bad_files_and_settings() {
    let shell = Shell::new();
    shell.write("twice.toml", "[[nodes]]\nnames = 'a[1-2],a2'\ncores = 1\n");
    shell.write("loose.json", r#"{"graph": {"nodes": [{"id": "0", "metadata": {"type": "cluster"}}], "edges": [{"source": "0", "target": "7"}]}}"#);
    let cases = [
        ("--resources twice.toml", 1, "twice.toml: line 2, column 9: `a2` is listed twice"),
        ("--resources loose.json", 1, "loose.json: line 1, column 79: this edge names vertex `7`"),
        (
            "--set queue.policy=lifo",
            2,
            "expected one of `fcfs`, `easy`, `hybrid`, `conservative`, `adaptive`",
        ),
        ("--set queue.dpeth=1", 2, "unknown key `queue.dpeth`; did you mean `queue.depth`?"),
        ("--set hooks.prolog=absent", 2, "is not an executable file"),
        ("--servers 0", 2, "0 is not in 1..=9"),
    ];
    for (arguments, code, message) in cases {
        shell.sh(&format!("berth start {arguments} -- true")).failed(code, message);
    }
}
