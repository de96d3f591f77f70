//! What earlier releases wrote. `tests/data/stored/write` makes such a folder.

use std::fs;

use berth_net::api::Probe;
use berth_net::config::Config;

use crate::harness::*;

/// Starts a cluster's only server on what `prepare` puts in its directory, and checks what the script left there.
fn open(prepare: impl FnOnce(&Cluster, &str)) {
    let machine = berth_sched::graph::Uniform { racks: 1, nodes: 2, ..FOUR_NODES };
    let cluster = Cluster::start_with(1, machine.to_toml(), &[]);
    cluster.local.daemons().iter().for_each(|daemon| cluster.local.kill(daemon).unwrap());
    let home = cluster.home(1);
    fs::remove_dir_all(&home).unwrap();
    prepare(&cluster, &home);
    cluster.start_server(1);

    let describe = |job: &Value| json!([job["id"], job["name"], job["state"], job["exit_code"]]);
    let jobs = Vec::from_iter(cluster.json("jobs -a").as_array().unwrap().iter().map(describe));
    let expected = json!([
        [1, "true", "finished", 0],
        [2, "sh", "finished", 3],
        [3, "held", "held", null],
        [5, "true", "waiting", null],
        [6, "true", "waiting", null],
        [7, "true", "waiting", null],
        [8, "running", "running", null],
        [9, "logged", "held", null],
    ]);
    assert_eq!((json!(jobs), cluster.pool("ssd")[1]), (expected, 2));
    let listings = cluster.sh("for list in queue reservation foreign node; do berth $list list; done").ok();
    assert!(["short", "later", "pod", "stored"].iter().all(|word| listings.contains(word)), "{listings}");
    assert_eq!(cluster.json("audit")["mismatches"], json!([]));
}

fn formats() -> Vec<String> {
    let entries = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/data/stored")).unwrap();
    let paths = entries.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let formats = Vec::from_iter(paths.map(|path| path.display().to_string()));
    assert!(!formats.is_empty());
    formats
}

/// Whether the server leads. A client would follow it to the port that it once had.
fn leads(cluster: &Cluster) -> bool {
    let config = Config::load(&cluster.local.config_path()).unwrap();
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let server = cluster.local.client().unwrap().dialer().server(&config.servers[0].address);
        let standing = server.call(&Probe { await_term_after: Some(0) }, 2 * Probe::HOLD).await;
        standing.is_ok_and(|standing| standing.leads && standing.applied > 0)
    })
}

#[test]
fn a_data_directory_of_each_format_opens() {
    for format in formats() {
        open(|cluster, home| {
            cluster.sh(&format!("cp -r {format}/data {home}")).ok();
            cluster.start_server(1);
            until("it leads", || leads(cluster));
            cluster.stop_servers();
            // This gives it its new port.
            cluster.sh(&format!("berth cluster recover --yes --run-pending --config {home}.toml")).ok();
        });
    }
}

#[test]
fn a_backup_of_each_format_is_restored() {
    for format in formats() {
        let restore = format!("berth cluster restore {format}/backup --run-pending");
        open(|cluster, home| _ = cluster.sh(&format!("{restore} --config {home}.toml")).ok());
    }
}
