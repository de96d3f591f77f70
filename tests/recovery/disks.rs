//! Tests of servers on real file systems that fill up or lose power.

use std::fs;

use crate::harness::*;

/// A small file system that is mounted at `disk` and holds the servers' data.
struct Mounted<'a>(&'a Cluster);

impl<'a> Mounted<'a> {
    fn new(cluster: &'a Cluster, mount: &str, servers: &[u64]) -> Self {
        cluster.stop_servers();
        cluster.sh(&format!("mkdir disk && {mount} disk")).ok();
        let mounted = Self(cluster);
        for &id in servers {
            let home = cluster.home(id);
            cluster.sh(&format!("mv {home} disk/{id} && ln -s $PWD/disk/{id} {home} && sync -f disk")).ok();
        }
        for server in cluster.servers() {
            cluster.local.spawn(&server).unwrap();
        }
        mounted
    }
}

impl Drop for Mounted<'_> {
    fn drop(&mut self) {
        self.0.sh("umount --lazy disk");
    }
}

/// A script that submits jobs until told to stop, and notes each acknowledged one. Each job has arguments and
/// a variable of the given size, and checks them against a checksum when it runs.
const SUBMIT: &str = r#"big=$(head -c "$1" /dev/urandom | base64 -w0 | head -c "$1")
sum=$(echo "$big $big $big $big $big" | cksum)
while [ ! -e stop ] && [ -e task ]; do
  BIG=$big berth submit --hold ./task "$sum" "$big" "$big" "$big" "$big" >> acknowledged
done"#;

#[test]
#[ignore = "needs root, to mount an ext4 image"]
fn a_power_cut_to_every_server_loses_no_acknowledged_job_large_or_small() {
    const MOUNT: &str = "mount -o loop,commit=600 image";
    let cuts = std::env::var("BERTH_POWER_CUTS").map_or(3, |cuts| cuts.parse().unwrap());
    let cluster = Cluster::start(&["raft.snapshot_every=16", "raft.heartbeat=400ms"]);
    cluster.script("task", r#"sum=$1; shift; [ "$(echo "$BIG $*" | cksum)" = "$sum" ]"#);
    cluster.script("submit", SUBMIT);
    let format = format!("truncate -s 2G image && mkfs.ext4 -q -E lazy_itable_init=0 image && {MOUNT}");
    let _mounted = Mounted::new(&cluster, &format, &[1, 2, 3]);
    let users =
        [10, 5_000, 100_000].map(|size| cluster.command(&format!("./submit {size}")).spawn().unwrap());
    for cut in 0..cuts {
        let due = cluster.lines("acknowledged").len() + 12 + 5 * (cut % 3);
        until("more jobs are acknowledged", || cluster.lines("acknowledged").len() >= due);
        // Simulate a power cut: kill the servers and copy the disk image, which has only what was synced to
        // the device.
        cluster.sh(&format!("kill -9 $(cat {}/server-?.pid)", cluster.local.dir().display())).ok();
        until("the servers are gone", || {
            cluster.servers().all(|server| cluster.local.pid(&server).is_none())
        });
        cluster.sh("echo lost > disk/unsynced && cp --sparse=always image copy").ok();
        until("the old image is unmounted", || cluster.sh("umount disk").code == 0);
        cluster.sh(&format!("mv copy image && {MOUNT} disk && test ! -s disk/unsynced")).ok();
        for id in 1..=3 {
            cluster.start_server(id);
        }
    }
    cluster.write("stop", "");
    users.into_iter().for_each(|mut user| _ = user.wait().unwrap());

    let acknowledged = cluster.lines("acknowledged");
    assert!(sorted(acknowledged.clone()).windows(2).all(|pair| pair[0] != pair[1]), "an id was given twice");
    let ids = acknowledged.join(" ");
    cluster.sh(&format!("berth release {ids} && berth wait {ids}")).ok();
    cluster.assert_idle();
    println!("{} acknowledged jobs ran after {cuts} power cuts", acknowledged.len());
}

#[test]
#[ignore = "needs root, to mount a tmpfs"]
fn a_server_whose_disk_is_full_acknowledges_nothing_and_goes_on_once_there_is_room() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    let _mounted = Mounted::new(&cluster, "mount -t tmpfs -o size=16m tmpfs", &[1]);
    let large = "--hold true $(seq 20000)";
    let before = cluster.submit(large);
    let fill = "cat /dev/zero > disk/filler";
    let free = || fs::remove_file(cluster.path("disk/filler")).unwrap();
    cluster.sh(fill).failed(1, "No space left");
    // The first few submissions may still succeed, because sled may already have allocated room in its
    // current segment.
    let submit = format!("berth submit {large} >> acknowledged");
    cluster.sh(&format!("for try in $(seq 9); do {submit} || exit; done")).failed(1, "no leader answered");
    assert!(cluster.lines(&format!("{}.log", cluster.home(1))).concat().contains("No space left"));
    free();
    let after = cluster.submit(large);

    // Starting on a full disk must do no harm either. Try twice, since the second start gets further: sled
    // has allocated its segment by then.
    for _ in 0..2 {
        cluster.stop_servers();
        cluster.sh(fill).failed(1, "No space left");
        let refused = cluster.serve(1);
        refused.failed(1, "No space left");
        assert!(!refused.err.contains("rebuild"), "{refused:?}");
        free();
        cluster.start_server(1);
        cluster.sh("berth submit --hold true >> acknowledged").ok();
    }
    let ids = format!("{before} {after} {}", cluster.lines("acknowledged").join(" "));
    cluster.sh(&format!("berth release {ids} && berth wait {ids}")).ok();
    cluster.assert_idle();
}
