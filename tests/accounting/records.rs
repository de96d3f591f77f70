//! Accounting records outlast the ledger's memory of a job, a leader, a server's data, and the cluster itself.

use std::fs;

use crate::harness::*;

fn sacct(cluster: &Cluster, options: &str) -> String {
    cluster.sh(&format!("PATH=$PWD/bin:$PATH sacct -nP {options}")).ok()
}

#[test]
fn each_job_has_one_record_through_a_failover_a_lost_database_and_a_restore() {
    let cluster = Cluster::start(&["jobs.keep=1"]);
    cluster.sh("berth slurm install bin && berth account create lab --budget core-hours=100").ok();
    cluster.sh("berth run --account lab -t1 -c2 --name first true").ok();
    let dead = cluster.kill_leader();
    cluster.sh("berth wait $(berth submit --account lab -t1 --name array --array 0-1 true)").ok();
    cluster.sh("berth cancel $(berth submit --hold --name held --array 5-7 true)").ok();
    cluster.sh("berth run --name last false").failed(1, "");
    until("the ledger has forgotten the jobs", || cluster.json("jobs -a").as_array().unwrap().len() == 1);
    let expected = "1|first|lab|COMPLETED\n2_0|array|lab|COMPLETED\n2_1|array|lab|COMPLETED\n5_[5-7]|held||CANCELLED\n9|last||FAILED\n";
    let by_me = format!(" by {}", cluster.sh("id -u").ok().trim());
    let check = || {
        assert_eq!(
            sacct(&cluster, "-X -S 2020-01-01 -o JobID,JobName,Account,State").replace(&by_me, ""),
            expected
        );
        assert_eq!(cluster.json("show 2_1")["outcome"], "completed");
        let rows = cluster.json("usage --by account --since 2020-01-01");
        assert_eq!(
            json!([rows[0]["account"], rows[0]["runs"], rows[1]["account"], rows[1]["runs"]]),
            json!([null, 1, "lab", 3])
        );
        let spent = cluster.json("account list")[0]["spent"]["core-hours"].as_f64().unwrap();
        assert!(spent > 0.0 && spent <= rows[1]["core_hours"].as_f64().unwrap() + 1e-9, "{spent} {rows}");
        assert_eq!(cluster.json("cluster log")[0]["action"], "account create lab --budget=core-hours=100");
    };
    check();

    // The dead server comes back with a ruined database, fetches the records, and answers for them.
    let Daemon::Server(id) = dead else { unreachable!() };
    let home = |id: u64| cluster.local.dir().join(format!("server-{id}"));
    fs::write(home(id).join("records.sqlite"), "not a database, but long enough for a header".repeat(9))
        .unwrap();
    let _ = fs::remove_file(home(id).join("records.sqlite-wal"));
    cluster.local.spawn(&dead).unwrap();
    until("it leads", || cluster.sh(&format!("berth cluster step-down --to {id}")).code == 0);
    check();

    cluster.sh("berth cluster backup backup").ok();
    cluster.servers().for_each(|server| cluster.local.kill(&server).unwrap());
    fs::remove_dir_all(home(1)).unwrap();
    let restore =
        |file: &str| cluster.sh(&format!("berth cluster restore {file} --config {}.toml", home(1).display()));
    cluster.sh("head -c -2 backup > short").ok();
    restore("short").failed(1, "is damaged or cut short");
    restore("backup").ok();
    cluster.local.spawn(&Daemon::Server(1)).unwrap();
    check();
}

#[test]
fn slurms_commands_report_attempts_accounts_and_use() {
    let cluster = Cluster::start(&[]);
    let slurm = |line: &str| cluster.sh(&format!("PATH=$PWD/bin:$PATH; {line}")).ok();
    slurm("berth slurm install bin && berth qos create normal --default --urgency 16 --max-time 1h");
    slurm(
        "berth account create lab --weight 3 && berth account create lab.ml --users $(id -u) && berth account create other",
    );
    cluster.script("task", "touch up.$BERTH_ATTEMPT; await go");
    slurm("sbatch -c2 --wrap ./task");
    until("it runs", || cluster.path("up.1").exists());
    slurm("scontrol requeue 1");
    until("it runs again", || cluster.path("up.2").exists());
    slurm("touch go; berth wait 1; sbatch -N4 --exclusive --wrap 'sleep 600'; sbatch -A ML --wrap true");
    cluster.await_state(2, "running");

    assert_eq!(
        sacct(&cluster, "-XD -j 1 -o Account,QOS,Restarts,Timelimit"),
        "lab.ml|normal|0|01:00:00\nlab.ml|normal|1|01:00:00\n"
    );
    let for_xdmod = "jobid,jobidraw,cluster,partition,qos,account,group,gid,user,uid,submit,eligible,start,end,elapsed,exitcode,state,nnodes,ncpus,reqcpus,reqmem,reqtres,alloctres,timelimit,nodelist,jobname";
    let row = sacct(
        &cluster,
        &format!(
            "--allusers --allocations --duplicates --clusters any --state COMPLETED --format {for_xdmod}"
        ),
    );
    assert_eq!(row.trim().split('|').filter(|value| !value.is_empty()).count(), 26, "{row}");
    assert!(row.contains("|billing=2,cpu=2,"), "{row}");
    let me = slurm("id -un").trim().to_owned();
    assert_eq!(
        slurm(&format!("sacctmgr -nP show assoc where user={me} account=ml format=account,user,qos")),
        format!("ml|{me}|normal\n")
    );
    assert_eq!(slurm("sacctmgr -nP list qos format=name,prio,maxwall"), "normal|16|01:00:00\n");
    assert_eq!(
        slurm("sshare -nP -u 12345 -A lab,ml -o Account,User,NormShares | grep -v 12345"),
        "lab||0.750000\n ml||0.750000\n"
    );
    assert_eq!(slurm("sprio -h | awk '{ print $1, $4 }'"), "3 lab.ml\n");
    let report = slurm(
        "sreport -nP cluster AccountUtilizationByUser start=now-1hour end=now+1hour format=Account,Login",
    );
    assert_eq!(report, format!("lab|\nml|\nml|{me}\n"));
    cluster.sh("berth account remove lab.ml").failed(1, "job 2 still has account `lab.ml`");
    cluster.sh("berth update 2 --account other").failed(1, "only a job that has not started");
}

#[test]
fn sprio_gives_the_order_of_the_policy_adaptive() {
    let cluster = Cluster::start(&["queue.policy=adaptive"]);
    let slurm = |line: &str| cluster.sh(&format!("PATH=$PWD/bin:$PATH; {line}")).ok();
    slurm("berth slurm install bin && sbatch -N4 --exclusive --wrap 'sleep 600'");
    cluster.await_state(1, "running");
    slurm("sbatch -t60 --wrap true; sbatch -t1 --wrap true");

    assert_eq!(cluster.json("show 3")["adaptive_delay"].as_f64(), Some(600.0));
    // The priority is counted from the right, because the account is blank.
    let highest_first = "sprio -h | awk '{ print $(NF - 3), $1 }' | sort -nr | cut -d' ' -f2";
    assert_eq!(slurm(highest_first), "3\n2\n");
    slurm("berth queue config policy=easy");
    assert_eq!(cluster.json("show 3")["adaptive_delay"], json!(null));
}
