//! Tests of trace replay, and of reading and writing traces in the Standard Workload Format.

use proptest::prelude::*;

use super::*;
use crate::formats::swf;
use crate::formats::swf::{FinishedJob, Trace};
use crate::job::Uid;
use crate::testing::*;

/// A trace for four processors. Jobs 1 to 4 can be replayed, and the other four rows must be skipped.
const TRACE: &str = "; MaxProcs: 4\n\
    3 0 -1 50 1 -1 -1 -1 90 -1 1 7\n\
    1 0 -1 999 3 -1 -1 3 60 -1 1 7\n\
    2 0 -1 30 2 -1 -1 4 30 -1 1 7 ; asks for more than it was given\n\
    4 5 -1 45 1 -1 -1 1 45\n\
    5 5 -1 0 1 -1 -1 1 45\n\
    6 5 -1 10 5 -1 -1 1 45\n\
    7 -1 -1 10 1 -1 -1 1 45\n\
    8 5 -1 -1 1 -1 -1 1 -1\n";

/// Replays a trace, and returns each job's number and its start in seconds.
fn starts(text: &[u8], policy: QueuePolicy, exact: bool) -> Vec<(i64, u64)> {
    let trace = Trace::parse(text).unwrap();
    let bench = ReplayCluster::flat(trace.processors.unwrap()).unwrap();
    let (rows, skipped) = trace.jobs(bench.cores, exact);
    assert_eq!(skipped, 4);
    replay(&rows, &bench, policy, &[], None, drop)
        .unwrap()
        .jobs
        .iter()
        .map(|run| (run.row.job, run.start / 1000))
        .collect()
}

#[test]
fn a_trace_is_replayed_under_fcfs_and_easy_with_requested_or_exact_time_limits() {
    assert_eq!(starts(TRACE.as_bytes(), QueuePolicy::Fcfs, false), [(1, 0), (2, 60), (3, 90), (4, 90)]);
    assert_eq!(starts(TRACE.as_bytes(), QueuePolicy::Easy, false), [(1, 0), (2, 60), (3, 90), (4, 5)]);
    assert_eq!(starts(TRACE.as_bytes(), QueuePolicy::Easy, true), [(1, 0), (2, 60), (3, 0), (4, 90)]);
}

#[test]
fn a_row_without_a_time_limit_gets_its_run_time_as_the_limit() {
    let trace =
        Trace::parse(b"1 0 -1 100 4 -1 -1 -1 -1\n2 0 -1 50 4 -1 -1 -1 0\n3 0 -1 5 4 -1 -1 -1 9").unwrap();
    let (rows, skipped) = trace.jobs(4, false);
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row.limit)), [100_000, 50_000, 9000]);
    assert_eq!((skipped, trace.without_limit()), (0, 2));
}

#[test]
fn a_trace_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", TRACE.replace('\n', "\r\n"));
    let wide = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let others = [
        TRACE.replace('\n', "\r"),
        TRACE.replace(' ', "\t ").replace('\n', "\n\n"),
        format!("\u{feff}{TRACE}"),
    ];
    for saved in
        others.map(String::into_bytes).into_iter().chain([wide, TRACE.replace(" 45", " 45.0").into()])
    {
        assert_eq!(
            starts(&saved, QueuePolicy::Easy, false),
            starts(TRACE.as_bytes(), QueuePolicy::Easy, false)
        );
    }
}

#[test]
fn a_malformed_row_is_reported_by_line() {
    for (row, mistake) in [
        ("9 5 -1 1O 1 -1 -1 1 45", "line 10, column 8: field 4, \"1O\", is not a number below 1e12"),
        ("9 NaN -1 1 1 -1 -1 1 45", "line 10, column 3: field 2, \"NaN\", is not a number below 1e12"),
        ("9 5 -1", "line 10, column 7: a row needs at least 9 of its 18 fields, and this has 3"),
        (&"1 ".repeat(19), "line 10, column 37: a row has 18 fields, and this has more"),
    ] {
        assert_eq!(Trace::parse(format!("{TRACE}{row}").as_bytes()).unwrap_err().to_string(), mistake);
    }
}

#[test]
fn an_exported_history_can_be_replayed() {
    let row = |job, submit, run| TraceJob { job, user: Uid(7), submit, runtime: run, limit: run, size: 2 };
    let history = [row(4, 5000, 20), row(9, 8000, 1500)].map(|row| FinishedJob {
        row,
        wait: 0,
        status: 1,
        queue: "default",
    });
    let trace = Trace::parse(swf::write(&history, 16).as_bytes()).unwrap();
    assert_eq!(
        (trace.processors, trace.jobs(16, false)),
        (Some(16), (vec![row(4, 0, 1000), row(9, 3000, 2000)], 0))
    );
}

/// Up to 59 jobs of 1 to 8 cores, in order of submission.
fn any_rows() -> impl Strategy<Value = Vec<TraceJob>> {
    prop::collection::vec((0..200u64, 1..=8u32, 1..60u64, 1..60u64), 1..60).prop_map(|mut jobs| {
        jobs.sort_by_key(|job| job.0);
        let row = |(job, (submit, size, run, limit)): (i64, (u64, u32, u64, u64))| {
            let [submit, run, limit] = [submit, run.min(limit), limit].map(|seconds| 1000 * seconds);
            TraceJob { job, user: Uid(1), submit, runtime: run, limit, size }
        };
        (1..).zip(jobs).map(row).collect()
    })
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn no_bytes_make_the_reader_panic(text in "([0-9]{1,14}|-1|1e9|[ \t]{1,2}|[\r\n;é.x]|MaxProcs:){0,200}") {
        if let Ok(trace) = Trace::parse(text.as_bytes()) {
            prop_assert!(trace.jobs(100, false).0.iter().all(|row| row.runtime <= row.limit && (1..=100).contains(&row.size)));
        }
    }

    /// A replay runs passes only when something happens. So this also checks that the allocator asks for a
    /// pass when a backfill reservation falls due between other events.
    #[test]
    fn a_replay_keeps_backfill_reservations_and_never_overfills_the_cluster(rows in any_rows(), policy in any_queue_policy()) {
        let runs = replay(&rows, &ReplayCluster::flat(8).unwrap(), policy, &pairs("reservation_depth=3"), None, drop).unwrap().jobs; for run in &runs {
            let busy = runs.iter().filter(|other| (other.start..other.end()).contains(&run.start));
            prop_assert!(busy.map(|other| other.row.size).sum::<u32>() <= 8);
            prop_assert!(run.promised.is_none_or(|promised| run.start <= promised), "{run:?}");
            prop_assert!(policy != QueuePolicy::Conservative || run.wait() == 0 || run.promised.is_some());
        }
    }

    #[test]
    fn cores_anywhere_on_racks_schedule_like_one_core_nodes(rows in any_rows(), policy in prop::sample::select(vec![QueuePolicy::Fcfs, QueuePolicy::Easy])) {
        let [flat, racked] = [ReplayCluster::flat(8).unwrap(), ReplayCluster::of(Graph::new(uniform(2, 2)).unwrap())]
            .map(|bench| replay(&rows, &bench, policy, &[], None, drop).unwrap().jobs); prop_assert_eq!(flat, racked);
    }
}
