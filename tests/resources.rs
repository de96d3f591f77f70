//! Tests of adding resources to a running cluster, and of removing them, and of Flux's R documents.

use crate::harness::*;

#[test]
fn resources_come_and_go_under_a_running_job() {
    let shell = Shell::new();
    shell.write("more.toml", "resources.licence = 2\n[[rack]]\nname = 'rack9'\nssd = '1G'\n[[rack.nodes]]\nnames = 'late'\ncores = 2\n");
    shell.script("idle", "await go");
    let session = r#"set -e
berth submit --exclusive ./idle > /dev/null
berth resources add more.toml
berth run --ssd 1G printenv BERTH_NODE
berth run --shape '[slot/core;licence=2]' printenv BERTH_NODE
! berth node remove node0 2> refusal
berth resources --tree
berth resources remove /cluster0/rack9
berth resources --format dot | grep -c -- '->'
touch go; berth wait 1; berth audit"#;
    shell.script("session", session);
    let expected = "late\nlate\ncluster0\n├─ 2 licences, 2 free\n├─ rack0\n│  ├─ 100 GiB of ssd, 100 GiB free\n│  └─ node0 (in use)\n\
                    │     ├─ 4 cores, 0 free\n│     └─ 16 GiB of memory, 0 B free\n└─ rack9\n   ├─ 1 GiB of ssd, 1 GiB free\n   \
                    └─ late (node)\n      └─ 2 cores, 2 free\n6\nclean: compared 3 servers, 1 shards and 1 agents\n";
    assert_eq!(shell.sh("berth start --agents 1 --racks 1 --dir state -- ./session").ok(), expected);
    assert!(shell.lines("refusal")[0].contains("job 1 holds it"));
    assert_eq!(shell.sh("berth start --dir state -- berth run printenv BERTH_NODE").ok(), "node0\n");
}

#[test]
fn a_cluster_starts_from_an_r_document_and_shows_a_grant_as_one() {
    let machine = json!({ "version": 1, "execution": { "R_lite": [{ "rank": "0-2", "children": { "core": "0-3" } }], "nodelist": ["n[4-6]"] } });
    let cluster = Cluster::start_with(1, machine.to_string(), &["match.policy=hinode"]);
    cluster.sh("berth run -N2 -c2 true").ok();
    let shown: Value = serde_json::from_str(&cluster.sh("berth show 1 --format rv1").ok()).unwrap();
    assert_eq!(shown["execution"]["R_lite"], json!([{ "rank": "1-2", "children": { "core": "2-3" } }]));
    assert_eq!(shown["execution"]["nodelist"], json!(["n[5-6]"]));
}
