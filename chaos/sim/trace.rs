//! The record of one seed: a digest of everything that happened, named counts, and the first failure.
//!
//! The record is thread-local, since a seed has a thread to itself. `BERTH_SIM_TRACE` prints it as it is
//! made.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::checks::Check;
use crate::executor::now_millis;

/// The result of one seed.
#[derive(Default)]
pub(crate) struct SeedReport {
    /// A hash of every event, commit and message, with its time. An exact replay has the same digest.
    pub(crate) digest: u64,
    /// How often each case occurred. A case that never occurred has no entry.
    pub(crate) counts: BTreeMap<Cow<'static, str>, u64>,
    /// The first check that failed, or `None` if the seed passed.
    pub(crate) failure: Option<String>,
}

#[derive(Default)]
struct Trace {
    report: SeedReport,
    hasher: DefaultHasher,
}

thread_local! {
    /// `None` while no seed runs on this thread.
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

/// How much of the trace is printed. Each level includes the ones before it.
#[derive(PartialEq, PartialOrd)]
enum Detail {
    Nothing,
    Events,
    Messages,
}

/// The level that `BERTH_SIM_TRACE` asks for. Its first use also installs the panic hook and the logger.
static DETAIL: LazyLock<Detail> = LazyLock::new(|| {
    // Tokio and ractor both swallow a task's panic, so the hook must turn it into a failure.
    let default_hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        fail(Check::Running, panic);
        default_hook(panic);
    }));
    let (detail, level) = match std::env::var("BERTH_SIM_TRACE").as_deref() {
        Err(_) => return Detail::Nothing,
        Ok("events") => return Detail::Events,
        Ok("messages") => (Detail::Messages, LevelFilter::INFO),
        Ok("debug") => (Detail::Messages, LevelFilter::DEBUG),
        Ok(_) => panic!("BERTH_SIM_TRACE must be events, messages or debug"),
    };
    let timer: fn(&mut Writer<'_>) -> fmt::Result = |line| write!(line, "{:>6}", now_millis());
    tracing_subscriber::fmt().with_max_level(level).with_timer(timer).with_test_writer().init();
    detail
});

/// Starts a new trace on this thread.
pub(crate) fn begin() {
    LazyLock::force(&DETAIL);
    TRACE.set(Some(Trace::default()));
}

/// Ends this thread's trace, and returns its result.
pub(crate) fn end() -> SeedReport {
    let trace = TRACE.take().expect("a trace has begun");
    SeedReport { digest: trace.hasher.finish(), ..trace.report }
}

/// Changes this thread's trace, if it has one.
fn edit(edit: impl FnOnce(&mut Trace)) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(edit));
}

/// Adds `hashed` and the time to the digest, and prints `text` if the trace is shown in this much detail.
fn record(detail: Detail, hashed: impl Hash, text: fmt::Arguments<'_>) {
    let now = now_millis();
    edit(|trace| (now, hashed).hash(&mut trace.hasher));
    if *DETAIL >= detail {
        println!("{now:>6} {text}");
    }
}

/// Records a fault, or something that a person or a task did.
pub(crate) fn event(text: String) {
    record(Detail::Events, &text, format_args!("{text}"));
}

/// Records that a command was committed at a log index.
pub(crate) fn commit(index: u64, text: fmt::Arguments<'_>) {
    record(Detail::Events, index, format_args!("commit {index}: {text}"));
}

/// Records that a call or a reply has arrived. Every byte of it goes into the digest.
pub(crate) fn message(frame: &[u8], text: fmt::Arguments<'_>) {
    record(Detail::Messages, frame, text);
}

/// Adds one to the count with this name.
pub(crate) fn count(name: impl Into<Cow<'static, str>>) {
    add(name, 1);
}

/// Adds to the count with this name. Adding 0 does not create the count.
pub(crate) fn add(name: impl Into<Cow<'static, str>>, count: u64) {
    if count > 0 {
        edit(|trace| *trace.report.counts.entry(name.into()).or_default() += count);
    }
}

/// Fails the seed, which stops at the end of the virtual millisecond. Only the first failure is kept.
pub(crate) fn fail(check: Check, why: impl fmt::Display) {
    let failure = format!("broke \"{check}\" at {} ms: {why}", now_millis());
    edit(|trace| _ = trace.report.failure.get_or_insert(failure));
}

pub(crate) fn has_failed() -> bool {
    TRACE.with_borrow(|trace| trace.as_ref().is_some_and(|trace| trace.report.failure.is_some()))
}
