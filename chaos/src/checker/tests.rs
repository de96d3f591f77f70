//! Tests of the checker. Each test spoils a correct history in one way, and expects exactly that violation.

use berth_net::api::view::{Audit, Number, Pool, Resources};
use berth_sched::formats::graph::Uniform;
use berth_sched::job::{Outcome, State};
use berth_sched::text::units::GIB;

use super::*;

const MACHINE: Uniform = Uniform { racks: 1, nodes: 2, cores: 4, gpus: 2, memory: GIB, ssd: 100 * GIB };

/// A correct journal. Job 1 runs on nodes `a` and `b`, and job 2 runs on `a` at the same time. Together they
/// use all of that node's cores and all of the rack's SSD.
const JOURNAL: &str = "\
start 1.1 a 0 0 /ssd/1.1
start 1.1 b 1 0 /ssd/1.1
start 2.1 a 0 1 /ssd/2.1
alive 1.1 a 0 0 /ssd/1.1
end 2.1 a 0 1 /ssd/2.1
end 1.1 a 0 0 /ssd/1.1
end 1.1 b 1 0 /ssd/1.1
";

/// The requests and the ledger that go with [`JOURNAL`], combined with the given journal.
fn history(journal: &str) -> History {
    let mut history = History::default();
    for line in journal.lines() {
        history.journal.add(line);
    }
    for (id, nodes, ssd, outcome, exit_code) in
        [(1, &["a", "b"][..], 30, Outcome::Completed, 0), (2, &["a"], 40, Outcome::Failed, 7)]
    {
        let id = JobId(id);
        let name = format!("drill-{id}");
        let flags = Flags { nodes: Some(nodes.len() as u32), cores: 2, ssd: ssd * GIB, ..Flags::default() };
        let drill_job = DrillJob { flags, exit_code, ..DrillJob::default() };
        let request = RequestHistory {
            name: name.clone(),
            drill_job,
            answers: vec![id, id],
            refusal: None,
            canceled: false,
        };
        let state = State::Finished;
        let outcome = Some(outcome);
        let exit_code = Some(exit_code);
        let nodes = nodes.iter().map(ToString::to_string).collect();
        history.requests.push(request);
        history.ledger.insert(
            id,
            LedgerJob { name, state, outcome, exit_code, attempt: 1, nodes, has_resources: false },
        );
    }
    history
}

fn violations(checks: impl IntoIterator<Item = Check>) -> Vec<String> {
    checks.into_iter().flat_map(|check| check.violations).collect()
}

/// The violations in a history with this journal, after `spoil` has changed that history.
fn violations_after(journal: &str, spoil: impl FnOnce(&mut History)) -> Vec<String> {
    let mut history = history(journal);
    spoil(&mut history);
    violations(history.checks().into_iter().chain([history.check_capacity(MACHINE)]))
}

/// The violations if the tasks had written this journal.
fn with_journal(journal: &str) -> Vec<String> {
    violations_after(journal, |_| {})
}

/// The violations after `spoil` has changed job 2's request, or what the ledger says about job 2.
fn with_job_2(spoil: impl FnOnce(&mut RequestHistory, &mut LedgerJob)) -> Vec<String> {
    violations_after(JOURNAL, |history| {
        spoil(&mut history.requests[1], history.ledger.get_mut(&JobId(2)).unwrap())
    })
}

#[test]
fn a_sound_history_passes() {
    assert_eq!(with_journal(JOURNAL), [""; 0]);
}

#[test]
fn an_acknowledged_job_that_is_lost_or_stuck_is_caught() {
    assert_eq!(
        violations_after(JOURNAL, |history| _ = history.ledger.pop_last()),
        ["job 2 is not in the ledger"]
    );
    assert_eq!(with_job_2(|_, job| job.name = "other".into()), ["job 2 was drill-2, and is now other"]);
    assert_eq!(with_job_2(|_, job| job.state = State::Completing), ["job 2 is still completing"]);
    assert_eq!(with_job_2(|_, job| job.has_resources = true), ["job 2 has finished, but holds resources"]);
    assert_eq!(with_job_2(|request, _| request.refusal = Some("no".into())), ["drill-2 was refused: no"]);
}

#[test]
fn a_retry_that_makes_a_second_job_is_caught() {
    assert_eq!(
        with_job_2(|request, _| request.answers.push(JobId(3))),
        ["drill-2 became job 2, and then job 3"]
    );
    let add_unknown_job =
        |history: &mut History| _ = history.ledger.insert(JobId(3), history.ledger[&JobId(2)].clone());
    assert_eq!(violations_after(JOURNAL, add_unknown_job), ["no client was told of job 3"]);
    assert_eq!(with_journal(&format!("{JOURNAL}start 3.1 a 0 - -")), ["no client was told of job 3"]);
}

#[test]
fn a_task_that_starts_twice_is_caught() {
    assert_eq!(
        with_journal(&format!("{JOURNAL}start 2.1 a 0 1 /ssd/2.1")),
        ["task 0 of attempt 2.1 started 2 times"]
    );
    assert_eq!(
        with_journal(&format!("{JOURNAL}start 1.1 b 0 0 /ssd/1.1")),
        ["task 0 of attempt 1.1 started 2 times"]
    );
}

#[test]
fn a_second_attempt_needs_a_requeue_and_a_lost_node() {
    let journal = format!("{JOURNAL}start 2.2 a 0 1 /ssd/2.2\nend 2.2 a 0 1 /ssd/2.2");
    let again = |requeue, losable_nodes: &[&str], attempt| {
        violations_after(&journal, |history| {
            history.requests[1].drill_job.requeue = requeue;
            history.losable_nodes = losable_nodes.iter().map(ToString::to_string).collect();
            history.ledger.get_mut(&JobId(2)).unwrap().attempt = attempt;
        })
    };
    assert_eq!(again(true, &["a"], 2), [""; 0]);
    assert_eq!(again(false, &["a"], 2), ["job 2 had 2 attempts, with no cause for a second"]);
    assert_eq!(again(true, &[], 2), ["job 2 had 2 attempts, with no cause for a second"]);
    assert_eq!(again(true, &["a"], 1), ["attempt 2.2 ran, and the ledger does not have it"]);
}

#[test]
fn a_job_that_ran_elsewhere_or_in_part_is_caught() {
    assert_eq!(with_job_2(|_, job| job.nodes = vec!["b".into()]), ["job 2 ran on a, and was granted `b`"]);
    assert_eq!(with_job_2(|request, _| request.drill_job.hold = true), ["job 2 ran although it was held"]);
    let cut_short = JOURNAL.replace("end 1.1 b", "alive 1.1 b");
    assert_eq!(with_journal(&cut_short), ["job 1 had 2 tasks on a,b, and 1 ended on 2 nodes"]);
    assert_eq!(with_journal(&format!("{JOURNAL}start 2.")), ["a task wrote `start 2.`"]);
}

#[test]
fn a_false_outcome_or_exit_code_is_caught() {
    let complaint =
        |outcome, code| [format!("job 2 was to exit with 7, and is {outcome} with exit code {code}")];
    assert_eq!(with_job_2(|_, job| job.exit_code = Some(1)), complaint(Outcome::Failed, 1));
    for outcome in [Outcome::Completed, Outcome::Canceled, Outcome::NodeLost, Outcome::Timeout] {
        assert_eq!(with_job_2(|_, job| job.outcome = Some(outcome)), complaint(outcome, 7));
    }
    let cancel = |request: &mut RequestHistory, job: &mut LedgerJob| {
        request.canceled = true;
        job.outcome = Some(Outcome::Canceled);
    };
    assert_eq!(with_job_2(cancel), [""; 0]);
    let lost_with = |node: &str| {
        violations_after(JOURNAL, |history| {
            history.losable_nodes.insert(node.into());
            history.ledger.get_mut(&JobId(2)).unwrap().outcome = Some(Outcome::NodeLost);
        })
    };
    assert_eq!(lost_with("a"), [""; 0]);
    assert_eq!(lost_with("b"), complaint(Outcome::NodeLost, 7));
}

#[test]
fn a_resource_that_is_given_out_twice_is_caught() {
    let complaint = |what| [format!("attempt 2.1 on a: {what}")];
    assert_eq!(
        with_job_2(|request, _| request.drill_job.flags.cores = 3),
        complaint("tasks had 5 cores, of 4")
    );
    assert_eq!(
        with_job_2(|request, _| request.drill_job.flags.exclusive = true),
        complaint("it shared an exclusive node with attempt 1.1")
    );
    assert_eq!(
        with_job_2(|request, _| request.drill_job.flags.ssd += GIB),
        complaint("jobs had 101 GiB of the rack's 100 GiB of SSD")
    );
    assert_eq!(
        with_journal(&JOURNAL.replace("a 0 1", "a 0 0,1")),
        complaint("it shared GPU 0 with attempt 1.1")
    );
    assert_eq!(
        with_journal(&JOURNAL.replace("/ssd/2.1", "/ssd/1.1")),
        complaint("it shared /ssd/1.1 with attempt 1.1")
    );
}

#[test]
fn a_resource_that_jobs_use_in_turn_is_not_given_out_twice() {
    let (first, then): (Vec<_>, Vec<_>) = JOURNAL.lines().partition(|line| line.contains("1.1"));
    let whole = Flags { cores: 4, exclusive: true, ssd: 100 * GIB, ..Flags::default() };
    assert_eq!(
        violations_after(&[first, then].concat().join("\n"), |history| history.requests[1].drill_job.flags =
            whole),
        [""; 0]
    );
}

#[test]
fn an_ssd_share_that_is_missing_or_taken_away_is_caught() {
    let complaint = ["attempt 2.1 on a: it was without its SSD share"];
    assert_eq!(with_journal(&JOURNAL.replace("/ssd/2.1", "-")), complaint);
    assert_eq!(with_journal(&JOURNAL.replace("end 2.1", "no-share 2.1 a 0 1 /ssd/2.1\nend 2.1")), complaint);
}

/// Resource counts with an SSD pool of 100, of which this much is allocated.
fn ssd(allocated: f64) -> Resources {
    let [total, free, allocated, none] = [100.0, 100.0 - allocated, allocated, 0.0].map(Number);
    let pool =
        Pool { total, free, allocated, foreign: none, unavailable: none, unit: None, overcommit: none };
    Resources { totals: [("ssd".into(), pool)].into(), racks: Vec::new() }
}

#[test]
fn a_leak_is_caught() {
    let left = |spoil: fn(&mut Leftovers)| {
        let mut leftovers =
            Leftovers { before: ssd(0.0), after: ssd(0.0), ssd_dirs: vec![], processes: vec![] };
        spoil(&mut leftovers);
        violations(leftovers.checks())
    };
    assert_eq!(left(|_| {}), [""; 0]);
    assert_eq!(left(|left| left.after = ssd(30.0)), ["ssd: of 100, 30 allocated and 0 unavailable"]);
    assert_eq!(left(|left| left.after.totals.clear()), ["a pool has gone, or a rack's counts differ"]);
    assert_eq!(left(|left| left.ssd_dirs.push("/ssd/1.1".into())), ["/ssd/1.1"]);
    assert_eq!(left(|left| left.processes.push("process 7 (sh)".into())), ["process 7 (sh)"]);
}

#[test]
fn an_audit_with_a_mismatch_or_a_gap_is_not_clean() {
    let found = Audit { mismatches: vec!["differs".into()], skipped: vec!["a".into()], ..Audit::default() };
    assert_eq!(audit(&found, true).violations, ["differs", "it skipped a"]);
    assert_eq!(audit(&found, false).violations, ["differs"]);
}
