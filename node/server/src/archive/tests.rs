//! Tests of the archive against a plain list of the same attempts.

use berth_net::api::accounting::{SumUse, UseKey};
use berth_net::api::view::Job;
use berth_sched::job::{JobId, Uid};
use berth_sched::ledger::Listing;

use super::*;

const HOUR: u64 = 3600;

/// Job `id` is submitted at that hour, starts an hour later, and runs for up to three days.
fn job(id: u64) -> Job {
    let at = |hours: u64| Number((hours * HOUR) as f64);
    Job {
        id: JobId(id),
        attempt: 1,
        user: (id % 3) as u32,
        account: Some(["lab", "lab.ml"][id as usize % 2].into()),
        submitted: at(id),
        started: Some(at(id + 1)),
        ended: Some(at(id + 1 + id * 7 % 72)),
        size: [("core".into(), Number((1 + id % 4) as f64))].into(),
        ..Job::default()
    }
}

fn records(ids: std::ops::RangeInclusive<u64>) -> impl Iterator<Item = (u64, Record)> {
    ids.map(|id| (id, Record::Attempt(Box::new(Attempt { job: job(id), events: Vec::new(), is_last: true }))))
}

/// An archive of 300 jobs, of which some were stored twice.
fn archive() -> Archive {
    let mut archive = Archive::in_memory().unwrap();
    archive.store(records(1..=200).map(Ok), 200).unwrap();
    archive.store(records(150..=300).map(Ok), 300).unwrap();
    archive
}

#[test]
fn a_record_keeps_text_that_looks_like_json_and_leaves_out_what_is_blank() {
    let tricky = r#"a","user":0,"x":{"nodes":[]}\"#;
    let job =
        Job { name: tricky.into(), comment: Some(tricky.into()), run_fraction: Some(Number(0.5)), ..job(1) };
    for job in [job, Job::default()] {
        let json =
            serde_json::to_string(&Attempt { job: job.clone(), events: Vec::new(), is_last: true }).unwrap();
        assert!(!json.contains("held_nodes"), "{json}");
        assert_eq!(serde_json::from_str::<Attempt>(&json).unwrap().job, job);
    }
}

fn hour(hours: u64) -> Timestamp {
    Timestamp(hours * HOUR * 1000)
}

#[test]
fn use_is_exact_for_any_span() {
    let archive = archive();
    for (since, until) in [(0, 1000), (5, 7), (24, 48), (30, 200), (47, 49), (100, 100), (290, 1000)] {
        for user in [None, Some(Uid(1))] {
            let query = SumUse {
                by: vec![UseKey::Account],
                since: Some(hour(since)),
                until: Some(hour(until)),
                user,
                account: Some("lab.ml".into()),
                queue: None,
            };
            let mut expected = (0, 0);
            for id in (1..=300).filter(|id| id % 2 == 1 && user.is_none_or(|_| id % 3 == 1)) {
                expected.0 += u64::from((since..until).contains(&(id + 1)));
                expected.1 +=
                    (id + 1 + id * 7 % 72).min(until).saturating_sub((id + 1).max(since)) * (1 + id % 4);
            }
            let rows = archive.sum_use(&query, &[], Number(0.0)).unwrap();
            assert_eq!(
                rows.first().map_or((0, 0), |row| (row.runs, row.core_hours.0 as u64)),
                expected,
                "{query:?}"
            );
        }
    }
}

#[test]
fn pages_list_each_matching_job_once_and_whole() {
    let archive = archive();
    let mut listing =
        Listing { users: vec![Uid(2)], since: Some(hour(100)), until: Some(hour(250)), ..Listing::default() };
    let mut listed = Vec::new();
    while listing.after != Some(JobId(u64::MAX)) {
        let (jobs, through) = archive.list(&listing, 7).unwrap();
        listed.extend(jobs);
        listing.after = Some(through);
    }
    let expected =
        (1..=250).map(job).filter(|job| job.user == 2 && job.ended.unwrap().0 >= (100 * HOUR) as f64);
    assert_eq!(listed, Vec::from_iter(expected));
}

#[test]
fn a_copy_has_the_same_records_and_expiry_drops_only_old_ones() {
    let mut archive = archive();
    archive.expire(hour(50)).unwrap();
    let mut copy = Archive::in_memory().unwrap();
    copy.store_page(&archive.page(0).unwrap()).unwrap();
    assert_eq!(copy.through().unwrap(), 300);
    for id in 1..=300 {
        let expected = Some(job(id)).filter(|job| job.ended.unwrap().0 >= (48 * HOUR) as f64);
        assert_eq!(copy.job(JobId(id).into()).unwrap().map(|attempt| attempt.job), expected);
    }
}
