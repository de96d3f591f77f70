//! Tests with real files that have been cut short, overwritten or deleted.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use super::cluster::TestCluster;
use super::growth::Site;
use super::*;

/// The contents of each file in a data directory, by its relative path.
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn files(dir: &Path) -> Files {
    let paths = [dir, &dir.join("log")].map(|dir| dir.read_dir().unwrap().map(|entry| entry.unwrap().path()));
    let files = paths.into_iter().flatten().filter(|path| path.is_file());
    files.map(|path| (path.strip_prefix(dir).unwrap().into(), fs::read(path).unwrap())).collect()
}

/// Makes a data directory with these files, but with other contents for sled's main file, `log/db`.
fn with_db(files: &Files, db: &[u8]) -> TempDir {
    let dir = TempDir::new().unwrap();
    fs::create_dir_all(dir.path().join("log/blobs")).unwrap();
    for (name, bytes) in files.iter() {
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    fs::write(dir.path().join("log/db"), db).unwrap();
    dir
}

/// The contents of sled's main file.
fn db(files: &Files) -> &[u8] {
    &files[Path::new("log/db")]
}

/// All of a log's entries, encoded so that they can be compared.
async fn entries(mut log: Log) -> Vec<Vec<u8>> {
    let entries = log.try_get_log_entries(..).await.unwrap();
    entries.iter().map(|entry| stored::encode_entry(entry).unwrap()).collect()
}

/// Writes a log of these commands. Returns all the files as they were before the last entry was written, and
/// sled's main file as it was afterwards.
async fn last_write(commands: &[Command]) -> (Files, Vec<u8>) {
    let dir = TempDir::new().unwrap();
    let mut log = reopen(dir.path());
    let mut before = Files::new();
    for (index, command) in (0..).zip(commands) {
        before = files(dir.path());
        log.blocking_append([entry(index, command.clone())]).await.unwrap();
    }
    (before, db(&files(dir.path())).into())
}

/// Returns versions of a file in which a crash has torn the write from `before` to `after`, at about `count`
/// places. In each, the rest of the write is either missing or zero.
fn tears(before: &[u8], after: &[u8], count: usize) -> Vec<Vec<u8>> {
    let written = |bytes: &[u8]| bytes.iter().rposition(|&byte| byte != 0).unwrap();
    let from = written(before) + 1;
    let to = written(after);
    let cuts = (from..to).step_by((to - from) / count).chain([to]);
    cuts.flat_map(|cut| [after[..cut].into(), [&after[..cut], &vec![0; after.len() - cut]].concat()])
        .collect()
}

#[tokio::test]
async fn a_torn_tail_is_dropped_and_the_log_goes_on() {
    let (before, after) = last_write(&[install(), submit(10), submit(20_000)]).await;
    for torn in tears(db(&before), &after, 8) {
        let dir = with_db(&before, &torn);
        let mut log = reopen(dir.path());
        assert_eq!(entries(log.clone()).await.len(), 2);
        log.blocking_append([entry(2, submit(5))]).await.unwrap();
        drop(log);
        assert_eq!(entries(reopen(dir.path())).await[2], stored::encode_entry(&entry(2, submit(5))).unwrap());
    }
}

#[tokio::test]
async fn a_start_cut_short_within_sleds_own_snapshot_does_not_stop_the_next() {
    let (before, _) = last_write(&[install(), submit(10), submit(10)]).await;
    let dir = with_db(&before, db(&before));
    let expected = entries(reopen(dir.path())).await;
    let written = files(dir.path()).into_iter().find(|(name, _)| name.to_str().unwrap().contains("snap."));
    let (name, bytes) = written.unwrap();
    for cut in [0, bytes.len() / 2, bytes.len() - 4, bytes.len()] {
        let dir = with_db(&before, db(&before));
        fs::write(dir.path().join(name.with_added_extension("generating")), &bytes[..cut]).unwrap();
        assert!(entries(reopen(dir.path())).await == expected, "cut at {cut}");
    }
}

#[tokio::test]
async fn a_first_start_cut_short_within_sleds_settings_does_not_stop_the_next() {
    let (whole, _) = last_write(&[install()]).await;
    let settings = &whole[Path::new("log/conf")];
    for cut in [0, settings.len() / 2, settings.len() - 4] {
        let dir = TempDir::new().unwrap();
        fs::create_dir(dir.path().join("log")).unwrap();
        fs::write(dir.path().join("log/conf"), &settings[..cut]).unwrap();
        reopen(dir.path()).blocking_append([entry(0, install())]).await.unwrap();
        assert_eq!(entries(reopen(dir.path())).await.len(), 1, "cut at {cut}");
    }
}

#[tokio::test]
async fn a_crash_within_a_grant_leaves_its_job_running_with_all_its_resources_or_pending_with_none() {
    let mut site = Site::new();
    site.submit(1);
    site.grant();
    let (before, after) = last_write(&site.log).await;
    let mut seen = std::collections::BTreeSet::new();
    for torn in tears(db(&before), &after, 8).into_iter().chain([after]) {
        let dir = with_db(&before, &torn);
        let mut ledger = Ledger::default();
        for entry in reopen(dir.path()).try_get_log_entries(..).await.unwrap() {
            let EntryPayload::Normal(Proposal(proposal)) = entry.payload else { unreachable!() };
            ledger.apply(entry.log_id.index + 1, &proposal[0]).0.unwrap();
        }
        let allocated = ledger.usage().unwrap().values().any(|usage| usage.allocated > 0);
        seen.insert((ledger.active_jobs(None).next().unwrap().state.to_string(), allocated, ledger.audit()));
    }
    assert_eq!(seen, [("pending".into(), false, vec![]), ("running".into(), true, vec![])].into());
}

#[tokio::test]
async fn a_zeroed_block_is_refused_by_file_and_offset_unless_nothing_in_it_is_needed() {
    const BLOCK: usize = 4096;
    let dir = TempDir::new().unwrap();
    // Write the log in two sessions, because sled reads the last session's pages differently from older ones.
    for range in [0..200, 200..500] {
        let mut log = reopen(dir.path());
        for index in range {
            log.blocking_append([entry(index, submit(1000))]).await.unwrap();
        }
    }
    let whole = files(dir.path());
    let mut refusals = 0;
    let expected = entries(reopen(dir.path())).await;
    let segments = (0..db(&whole).len()).step_by(512 << 10);
    for start in (0..db(&whole).len() - BLOCK).step_by(db(&whole).len() / BLOCK / 30 * BLOCK).chain(segments)
    {
        let mut damaged = db(&whole).to_vec();
        for byte in damaged[start..].iter_mut().take(BLOCK) {
            *byte = 0;
        }
        let dir = with_db(&whole, &damaged);
        match try_reopen(dir.path()) {
            Ok(log) => assert!(entries(log).await == expected, "damage at {start} went unnoticed"),
            Err(error) => {
                let text = error.to_string();
                let rest = text.split_once("log/db: it is damaged or cut short at offset ").expect(&text).1;
                let offset: usize = rest.split(':').next().unwrap().parse().unwrap();
                // The reported offset is the start of the page that the zeroed block cuts into.
                assert!((start.saturating_sub(64 << 10)..start + BLOCK).contains(&offset), "{start}: {text}");
                assert!(try_reopen(dir.path()).is_err(), "a second start must not get further");
                refusals += 1;
            }
        }
    }
    assert!(refusals > 10, "{refusals}");
}

/// A cluster whose only server has taken a snapshot, purged its log, and stopped.
async fn compacted() -> TestCluster {
    let cluster = TestCluster::new(1);
    cluster.start(1).await;
    cluster.commit(0, install()).await;
    while cluster.replica(1).metrics(|metrics| metrics.purged.is_none()) {
        cluster.commit(uuid::Uuid::new_v4().as_u128(), submit(1)).await;
    }
    cluster.stop(1).await;
    cluster
}

#[tokio::test(flavor = "multi_thread")]
async fn looking_at_a_server_without_its_log_does_not_give_it_one() {
    let cluster = compacted().await;
    let dir = cluster.dir(1);
    let config = cluster.config_of(1);
    fs::remove_dir_all(dir.join("log")).unwrap();
    fs::remove_file(dir.join("synced")).unwrap();
    let backup = fs::File::open(dir.join("snapshot")).unwrap();
    let refusal = RestorePlan::from_backup(1, &dir, &config, backup).err().unwrap().to_string();
    assert!(refusal.contains("holds a server's data"), "{refusal}");
    let plan = RestorePlan::from_survivor(1, &dir, &config).await.unwrap();
    let jobs = plan.ledger().active_jobs(None).count();
    assert!(jobs > 0 && !has_log(&dir));

    plan.install(Default::default()).await.unwrap();
    super::cluster::until(|| is_free(&dir)).await;
    cluster.start(1).await;
    assert_eq!(cluster.agreed_jobs().await, jobs);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_snapshot_or_log_is_refused_by_name() {
    let cluster = compacted().await;
    let whole = files(&cluster.dir(1));
    for name in ["snapshot", "log/db"] {
        let dir = with_db(&whole, db(&whole));
        fs::remove_file(dir.path().join(name)).unwrap();
        let refusal = cluster.try_start(1, dir.path()).await.err().unwrap().to_string();
        assert!(
            refusal.contains(&format!("{name}: ")) && refusal.contains("this is the only copy"),
            "{refusal}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_whose_first_byte_is_damaged_is_not_taken_for_a_later_releases() {
    let cluster = compacted().await;
    let path = cluster.dir(1).join("snapshot");
    let mut bytes = fs::read(&path).unwrap();
    bytes[0] ^= 0x55;
    fs::write(&path, bytes).unwrap();
    let refusal = cluster.try_start(1, &cluster.dir(1)).await.err().unwrap().to_string();
    assert!(refusal.contains("the format version at offset 0 is damaged"), "{refusal}");
}
