//! Tests of operating the servers (step-down, backup and restore), and of recovering from damaged or lost
//! storage.

mod disks;
mod frames;
mod stored;

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use crate::harness::*;
use crate::site::Site;

const TASK: &str = r#"echo "$1 $BERTH_NODE" >> journal; echo $$ > "pid-$1"; await "go-$1"; exit 7"#;

impl Cluster {
    /// The path of a server's data directory. Its config, log and pid file have the same path with an
    /// extension.
    fn home(&self, id: u64) -> String {
        self.local.dir().join(format!("server-{id}")).display().to_string()
    }

    fn stop_servers(&self) {
        let running = self.servers().filter(|server| self.local.pid(server).is_some());
        running.for_each(|server| self.local.kill(&server).unwrap());
    }

    fn start_server(&self, id: u64) {
        self.local.spawn(&Daemon::Server(id)).unwrap();
    }

    /// Runs a server in the foreground until it exits with an error.
    fn serve(&self, id: u64) -> Ran {
        self.sh(&format!("berth server --config {}.toml", self.home(id)))
    }

    fn starts_of(&self, name: &str) -> usize {
        self.lines("journal").iter().filter(|line| line.split(' ').next() == Some(name)).count()
    }

    /// Starts a job with SSD, whose tasks last until there is a file `go-NAME`.
    fn start_task(&self, name: &str, nodes: usize) -> u64 {
        let job = self.submit(&format!("-N{nodes} --ssd 1G ./task {name}"));
        until(&format!("{name} runs"), || self.starts_of(name) == nodes);
        job
    }

    fn end_task(&self, name: &str, job: u64) {
        self.write(&format!("go-{name}"), "");
        assert_eq!(self.sh(&format!("berth wait {job}")).code, 7);
    }
}

#[test]
fn a_restore_keeps_what_still_runs_clears_away_what_it_never_knew_and_reuses_no_id() {
    let cluster = Cluster::start(&[]);
    cluster.script("task", TASK);
    let lasting = cluster.start_task("lasting", 4);
    let brief = cluster.start_task("brief", 1);
    let next = cluster.submit(&format!("--dependency afterany:{brief} --ssd 1G ./task next"));
    let report = cluster.sh("berth cluster backup ledger.backup").ok();
    assert!(report.starts_with("ledger.backup: 3 active and 0 finished jobs"), "{report}");
    assert_eq!(cluster.path("ledger.backup").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    cluster.end_task("brief", brief);
    until("the next job runs", || cluster.starts_of("next") == 1);
    let unknown = cluster.start_task("unknown", 2);

    let restore = format!("berth cluster restore ledger.backup --config {}.toml", cluster.home(2));
    cluster.sh(&restore).failed(1, "another berth process is using");
    cluster.local.kill(&Daemon::Server(2)).unwrap();
    cluster.sh(&restore).failed(1, "holds a server's data; move it away first");
    fs::remove_dir_all(cluster.home(2)).unwrap();
    cluster.sh(&restore).failed(1, "stop every server first");
    cluster.stop_servers();
    assert_eq!(cluster.sh(&restore).ok(), format!("{next}\n"));
    cluster.start_server(2);

    cluster.await_state(brief, "finished");
    assert_eq!(cluster.ending(brief), json!(["finished", "node-lost", null]));
    until("only the lasting job's shares are left", || cluster.shares().len() == 2);
    assert!(!["unknown", "next"].iter().any(|name| is_alive(&cluster.lines(&format!("pid-{name}"))[0])));
    cluster.sh(&format!("berth show {unknown}")).failed(1, "there is no job");
    assert_eq!([lasting, next].map(|job| cluster.job(job)["state"].clone()), ["running", "held"]);
    let new = cluster.start_task("new", 4);
    assert!(new > unknown);

    cluster.sh(&format!("berth release {next}")).ok();
    for (name, job) in [("lasting", lasting), ("next", next), ("new", new)] {
        cluster.end_task(name, job);
    }
    assert_eq!(["lasting", "brief", "next"].map(|name| cluster.starts_of(name)), [4, 1, 2]);
    assert_eq!(cluster.job(next)["attempt"], 2);
    cluster.assert_idle();
}

#[test]
fn a_survivor_recovers_from_the_loss_of_a_quorum_and_the_others_cannot_come_back() {
    let cluster = Cluster::start(&["raft.snapshot_every=8"]);
    cluster.script("task", TASK);
    let running = cluster.start_task("running", 4);
    let pending = cluster.submit("-N4 --exclusive ./task pending");
    cluster.sh("berth audit").ok();
    cluster.stop_servers();

    let recover = format!("berth cluster recover --config {}.toml", cluster.home(3));
    cluster.sh(&recover).failed(1, "with 2 active and 0 finished jobs");
    cluster.sh(&format!("{recover} --yes --next-job-id 2")).failed(1, "must be between 3 and");
    assert_eq!(cluster.sh(&format!("{recover} --yes --next-job-id 1000 --run-pending")).ok(), "");
    cluster.start_server(3);
    assert_eq!(cluster.submit("--hold true"), 1000);
    for id in 1..=2 {
        cluster.serve(id).failed(1, "has been restored or recovered without");
    }
    cluster.end_task("running", running);
    cluster.end_task("pending", pending);
    assert_eq!(["running", "pending"].map(|name| cluster.starts_of(name)), [4, 4]);
    cluster.assert_idle();
}

#[test]
fn a_backup_that_fails_spares_the_last_one_and_a_damaged_one_is_not_restored() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.sh("berth cluster backup missing/b").failed(1, "cannot write missing/b");
    cluster.sh("berth cluster backup .").failed(1, "is not a regular file");
    cluster.sh("berth cluster backup b && cp b kept").ok();
    cluster.sh("berth cluster restore b").failed(1, "run this on a server's host");
    cluster.stop_servers();
    cluster.sh("berth cluster backup b").failed(1, "no leader answered");
    assert_eq!(cluster.sh("cmp b kept && ls -A").ok(), "b\nkept\n");

    fs::remove_dir_all(cluster.home(1)).unwrap();
    let on_server = |line: &str| cluster.sh(&format!("{line} --config {}.toml", cluster.home(1)));
    on_server("berth cluster recover --yes").failed(1, "holds no ledger to recover");
    on_server("head -c -9 b > short; berth cluster restore short").failed(1, "is damaged or cut short");
    on_server(": > empty; berth cluster restore empty").failed(1, "it is empty");
    on_server("printf '\\77' > newer; berth cluster restore newer").failed(1, "format version 63");
    on_server("berth cluster restore b").ok();
    cluster.start_server(1);
    cluster.sh("berth run -N4 true").ok();
}

#[test]
fn a_server_refuses_a_second_process_and_another_clusters_data_or_peers() {
    let cluster = Cluster::start(&[]);
    let other = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.serve(1).failed(1, "another berth process is using");
    cluster.local.kill(&Daemon::Server(1)).unwrap();
    other.stop_servers();
    let ours = cluster.home(1);
    let theirs = other.home(1);
    cluster.sh(&format!("mv {ours} kept; cp -r {theirs} {ours}")).ok();
    cluster.serve(1).failed(1, "says that the data belongs to server 1 of cluster");

    // Give the other cluster's server a config with this cluster's addresses, so that it poses as this
    // cluster's first server.
    let servers = |home: &str| format!("sed -n '/^..servers/,$p' {home}.toml");
    let keys = "credentials = 'tls/server-1.pem'\ndata_dir = 'new'\npid_file = 'server-1.pid'";
    cluster.sh(&format!("(echo \"{keys}\"; {}) > {theirs}.toml", servers(&ours))).ok();
    let _ = fs::remove_file(other.local.dir().join("tls/server-1.used"));
    other.start_server(1);
    until("it is turned away", || {
        (2..=3)
            .any(|id| cluster.lines(&format!("{}.log", cluster.home(id))).concat().contains("refused a peer"))
    });
    cluster.sh("berth run true").ok();
    assert_eq!(cluster.json("status")["servers"][0]["role"], "unreachable");
}

/// Starts a cluster with three servers and no agent, and submits ten jobs.
fn three_servers() -> Site {
    let mut site = Site::found("--resources $REPO/tests/data/chassis.json");
    for id in [2, 3] {
        site.join_server(&format!("head{id}"), "");
        site.await_voters(&Vec::from_iter(1..=id));
    }
    site.sh("for size in $(seq 10); do berth submit true $(seq ${size}00) || exit; done; berth audit").ok();
    site
}

#[track_caller]
fn assert_whole(site: &Site, voters: &[u64]) {
    site.await_voters(voters);
    assert_eq!(site.json("jobs").as_array().unwrap().len(), 10);
    let compared = format!("clean: compared {} servers", voters.len());
    until("every server has been audited", || site.sh("berth audit").ok().starts_with(&compared));
}

#[test]
fn a_server_with_a_damaged_log_repairs_it_from_its_peers_and_keeps_the_old_one() {
    let mut site = three_servers();
    site.kill("head3");
    let log = fs::File::options().write(true).open(site.path("head3/server/log/db")).unwrap();
    log.write_all_at(&[0; 4096], 4096).unwrap();
    site.start("head3", "server --config head3/server.toml");
    assert_whole(&site, &[1, 2, 3]);
    let findings = site.sh("berth doctor --config head3/server.toml").out;
    assert!(findings.contains("damaged has files that could not be read"), "{findings}");
}

#[test]
fn a_lone_server_with_a_damaged_log_names_the_place() {
    let cluster = Cluster::start_with(1, FOUR_NODES.to_toml(), &[]);
    cluster.sh("for size in $(seq 10); do berth submit --hold true $(seq ${size}00) || exit; done").ok();
    cluster.stop_servers();
    let log = fs::File::options().write(true).open(format!("{}/log/db", cluster.home(1))).unwrap();
    log.write_all_at(&[0; 4096], 4096).unwrap();
    cluster.serve(1).failed(1, "server-1/log/db: it is damaged or cut short at offset ");
}

#[test]
fn a_joined_server_is_restored_and_the_group_grows_again_under_new_ids() {
    let mut site = three_servers();
    site.sh("berth cluster backup b").ok();
    for name in ["head1", "head2", "head3"].iter() {
        site.kill(name);
    }
    site.sh("rm -r head2/server head3 && berth cluster restore b --config head2/server.toml").ok();
    site.start("head2", "server --config head2/server.toml");
    assert_whole(&site, &[2]);
    site.sh("berth server --config head1/server.toml").failed(1, "has been restored or recovered without");
    site.sh("berth cluster remove 1 && berth cluster remove 3").ok();
    site.join_server("head3", "");
    assert_whole(&site, &[2, 4]);
}
