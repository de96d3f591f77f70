//! Each test spoils a sound history in one way, and expects exactly that complaint.

use berth_net::api::view::{Audit, Number, Pool, Resources};
use berth_sched::formats::graph::Uniform;
use berth_sched::job::{Outcome, State};
use berth_sched::text::units::GIB;

use super::*;

const MACHINE: Uniform = Uniform { racks: 1, nodes: 2, cores: 4, gpus: 2, memory: GIB, ssd: 100 * GIB };

/// Job 1 runs on both nodes. Job 2 runs beside it on `a`, and together they fill its cores and the SSD.
const JOURNAL: &str = "\
start 1.1 a 0 0 /ssd/1.1
start 1.1 b 1 0 /ssd/1.1
start 2.1 a 0 1 /ssd/2.1
alive 1.1 a 0 0 /ssd/1.1
end 2.1 a 0 1 /ssd/2.1
end 1.1 a 0 0 /ssd/1.1
end 1.1 b 1 0 /ssd/1.1
";

fn history(journal: &str) -> History {
    let mut history = History::default();
    for line in journal.lines() {
        history.journal.add(line);
    }
    for (id, nodes, ssd, outcome, exit_code) in
        [(1, &["a", "b"][..], 30, Outcome::Completed, 0), (2, &["a"], 40, Outcome::Failed, 7)]
    {
        let (id, name) = (JobId(id), format!("drill-{id}"));
        let flags = Flags { nodes: Some(nodes.len() as u32), cores: 2, ssd: ssd * GIB, ..Flags::default() };
        let order = Order { flags, exit_code, ..Order::default() };
        let request =
            Request { name: name.clone(), order, answers: vec![id, id], refusal: None, canceled: false };
        let state = State::Finished;
        let outcome = Some(outcome);
        let exit_code = Some(exit_code);
        let nodes = nodes.iter().map(ToString::to_string).collect();
        history.requests.push(request);
        history
            .ledger
            .insert(id, Record { name, state, outcome, exit_code, attempt: 1, nodes, holds_any: false });
    }
    history
}

fn violations(checks: impl IntoIterator<Item = Check>) -> Vec<String> {
    checks.into_iter().flat_map(|check| check.violations).collect()
}

fn judge(journal: &str, spoil: impl FnOnce(&mut History)) -> Vec<String> {
    let mut history = history(journal);
    spoil(&mut history);
    violations(history.checks().into_iter().chain([history.check_capacity(MACHINE)]))
}

fn written(journal: &str) -> Vec<String> {
    judge(journal, |_| {})
}

/// Spoils what was asked for as job 2, or what the ledger says of it.
fn second(spoil: impl FnOnce(&mut Request, &mut Record)) -> Vec<String> {
    judge(JOURNAL, |history| spoil(&mut history.requests[1], history.ledger.get_mut(&JobId(2)).unwrap()))
}

#[test]
fn a_sound_history_passes() {
    assert_eq!(written(JOURNAL), [""; 0]);
}

#[test]
fn an_acknowledged_job_that_is_lost_or_stuck_is_caught() {
    assert_eq!(judge(JOURNAL, |history| _ = history.ledger.pop_last()), ["job 2 is not in the ledger"]);
    assert_eq!(second(|_, job| job.name = "other".into()), ["job 2 was drill-2, and is now other"]);
    assert_eq!(second(|_, job| job.state = State::Completing), ["job 2 is still completing"]);
    assert_eq!(second(|_, job| job.holds_any = true), ["job 2 has finished, but holds resources"]);
    assert_eq!(second(|request, _| request.refusal = Some("no".into())), ["drill-2 was refused: no"]);
}

#[test]
fn a_retry_that_makes_a_second_job_is_caught() {
    assert_eq!(second(|request, _| request.answers.push(JobId(3))), ["drill-2 became job 2, and then job 3"]);
    let unheard =
        |history: &mut History| _ = history.ledger.insert(JobId(3), history.ledger[&JobId(2)].clone());
    assert_eq!(judge(JOURNAL, unheard), ["no client was told of job 3"]);
    assert_eq!(written(&format!("{JOURNAL}start 3.1 a 0 - -")), ["no client was told of job 3"]);
}

#[test]
fn a_task_that_starts_twice_is_caught() {
    assert_eq!(
        written(&format!("{JOURNAL}start 2.1 a 0 1 /ssd/2.1")),
        ["task 0 of attempt 2.1 started 2 times"]
    );
    assert_eq!(
        written(&format!("{JOURNAL}start 1.1 b 0 0 /ssd/1.1")),
        ["task 0 of attempt 1.1 started 2 times"]
    );
}

#[test]
fn a_second_attempt_needs_a_requeue_and_a_lost_node() {
    let journal = format!("{JOURNAL}start 2.2 a 0 1 /ssd/2.2\nend 2.2 a 0 1 /ssd/2.2");
    let again = |requeue, losable: &[&str], attempt| {
        judge(&journal, |history| {
            history.requests[1].order.requeue = requeue;
            history.losable = losable.iter().map(ToString::to_string).collect();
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
    assert_eq!(second(|_, job| job.nodes = vec!["b".into()]), ["job 2 ran on a, and was granted `b`"]);
    assert_eq!(second(|request, _| request.order.hold = true), ["job 2 ran although it was held"]);
    let cut_short = JOURNAL.replace("end 1.1 b", "alive 1.1 b");
    assert_eq!(written(&cut_short), ["job 1 had 2 tasks on a,b, and 1 ended on 2 nodes"]);
    assert_eq!(written(&format!("{JOURNAL}start 2.")), ["a task wrote `start 2.`"]);
}

#[test]
fn a_false_outcome_or_exit_code_is_caught() {
    let complaint =
        |outcome, code| [format!("job 2 was to exit with 7, and is {outcome} with exit code {code}")];
    assert_eq!(second(|_, job| job.exit_code = Some(1)), complaint(Outcome::Failed, 1));
    for outcome in [Outcome::Completed, Outcome::Canceled, Outcome::NodeLost, Outcome::Timeout] {
        assert_eq!(second(|_, job| job.outcome = Some(outcome)), complaint(outcome, 7));
    }
    assert_eq!(
        second(|request, job| (request.canceled, job.outcome) = (true, Some(Outcome::Canceled))),
        [""; 0]
    );
    let lost_with = |node: &str| {
        judge(JOURNAL, |history| {
            history.losable.insert(node.into());
            history.ledger.get_mut(&JobId(2)).unwrap().outcome = Some(Outcome::NodeLost);
        })
    };
    assert_eq!((lost_with("a"), lost_with("b")), (vec![], complaint(Outcome::NodeLost, 7).to_vec()));
}

#[test]
fn anything_held_twice_is_caught() {
    let complaint = |what| [format!("attempt 2.1 on a: {what}")];
    assert_eq!(second(|request, _| request.order.flags.cores = 3), complaint("tasks had 5 cores, of 4"));
    assert_eq!(
        second(|request, _| request.order.flags.exclusive = true),
        complaint("it shared an exclusive node with attempt 1.1")
    );
    assert_eq!(
        second(|request, _| request.order.flags.ssd += GIB),
        complaint("jobs had 101 GiB of the rack's 100 GiB of SSD")
    );
    assert_eq!(written(&JOURNAL.replace("a 0 1", "a 0 0,1")), complaint("it shared GPU 0 with attempt 1.1"));
    assert_eq!(
        written(&JOURNAL.replace("/ssd/2.1", "/ssd/1.1")),
        complaint("it shared /ssd/1.1 with attempt 1.1")
    );
}

#[test]
fn what_is_held_in_turn_is_not_held_twice() {
    let (first, then): (Vec<_>, Vec<_>) = JOURNAL.lines().partition(|line| line.contains("1.1"));
    let whole = Flags { cores: 4, exclusive: true, ssd: 100 * GIB, ..Flags::default() };
    assert_eq!(
        judge(&[first, then].concat().join("\n"), |history| history.requests[1].order.flags = whole),
        [""; 0]
    );
}

#[test]
fn a_share_that_is_missing_or_taken_away_is_caught() {
    let complaint = ["attempt 2.1 on a: it was without its SSD share"];
    assert_eq!(written(&JOURNAL.replace("/ssd/2.1", "-")), complaint);
    assert_eq!(written(&JOURNAL.replace("end 2.1", "no-share 2.1 a 0 1 /ssd/2.1\nend 2.1")), complaint);
}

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
            Leftovers { before: ssd(0.0), after: ssd(0.0), shares: vec![], processes: vec![] };
        spoil(&mut leftovers);
        violations(leftovers.checks())
    };
    assert_eq!(left(|_| {}), [""; 0]);
    assert_eq!(left(|left| left.after = ssd(30.0)), ["ssd: of 100, 30 allocated and 0 unavailable"]);
    assert_eq!(left(|left| left.after.totals.clear()), ["a pool has gone, or a rack's counts differ"]);
    assert_eq!(left(|left| left.shares.push("/ssd/1.1".into())), ["/ssd/1.1"]);
    assert_eq!(left(|left| left.processes.push("process 7 (sh)".into())), ["process 7 (sh)"]);
}

#[test]
fn an_audit_with_a_mismatch_or_a_gap_is_not_clean() {
    let found = Audit { mismatches: vec!["differs".into()], skipped: vec!["a".into()], ..Audit::default() };
    assert_eq!(audit(&found, true).violations, ["differs", "it skipped a"]);
    assert_eq!(audit(&found, false).violations, ["differs"]);
}
