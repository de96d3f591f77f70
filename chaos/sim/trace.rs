//! What a run leaves behind: a digest of all that happened, counts, and its first failure.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::LazyLock;

use tokio::sync::oneshot;
use tokio::time::Instant;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::fmt::format::Writer;

use crate::checks::Check;

#[derive(Default)]
pub(crate) struct Story {
    pub(crate) digest: u64,
    pub(crate) tally: BTreeMap<Cow<'static, str>, u64>,
    pub(crate) failure: Option<String>,
}

struct Trace {
    story: Story,
    hasher: DefaultHasher,
    began: Instant,
    alarm: Option<oneshot::Sender<()>>,
}

thread_local! {
    static TRACE: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

#[derive(PartialEq, PartialOrd)]
enum Detail {
    Nothing,
    Events,
    Messages,
}

/// Reading it also prepares the process.
static DETAIL: LazyLock<Detail> = LazyLock::new(|| {
    // tokio and ractor both swallow a task's panic.
    let usual = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        fail(Check::Running, panic);
        usual(panic);
    }));
    let (detail, level) = match std::env::var("BERTH_SIM_TRACE").as_deref() {
        Err(_) => return Detail::Nothing,
        Ok("events") => return Detail::Events,
        Ok("messages") => (Detail::Messages, LevelFilter::INFO),
        Ok("debug") => (Detail::Messages, LevelFilter::DEBUG),
        Ok(_) => panic!("BERTH_SIM_TRACE must be events, messages or debug"),
    };
    let timer: fn(&mut Writer<'_>) -> fmt::Result = |line| write!(line, "{:>6}", millis());
    tracing_subscriber::fmt().with_max_level(level).with_timer(timer).with_test_writer().init();
    detail
});

/// Starts this thread's trace. The result resolves at the first failure.
pub(crate) fn begin() -> oneshot::Receiver<()> {
    LazyLock::force(&DETAIL);
    let (alarm, failed) = oneshot::channel();
    let (story, hasher) = Default::default();
    TRACE.set(Some(Trace { story, hasher, began: Instant::now(), alarm: Some(alarm) }));
    failed
}

pub(crate) fn end() -> Story {
    let trace = TRACE.take().expect("a trace has begun");
    Story { digest: trace.hasher.finish(), ..trace.story }
}

fn edit(edit: impl FnOnce(&mut Trace)) {
    TRACE.with_borrow_mut(|trace| trace.as_mut().map(edit));
}

/// The virtual time since the run began.
pub(crate) fn millis() -> u64 {
    TRACE.with_borrow(|trace| trace.as_ref().map_or(0, |trace| trace.began.elapsed().as_millis() as u64))
}

/// `what` goes into the digest. `text` is made only if it is to be shown.
fn record(detail: Detail, what: impl Hash, text: fmt::Arguments<'_>) {
    let now = millis();
    edit(|trace| (now, what).hash(&mut trace.hasher));
    if *DETAIL >= detail {
        println!("{now:>6} {text}");
    }
}

pub(crate) fn event(text: String) {
    record(Detail::Events, &text, format_args!("{text}"));
}

pub(crate) fn commit(index: u64, text: fmt::Arguments<'_>) {
    record(Detail::Events, index, format_args!("commit {index}: {text}"));
}

pub(crate) fn message(frame: &[u8], text: fmt::Arguments<'_>) {
    record(Detail::Messages, frame, text);
}

pub(crate) fn count(what: impl Into<Cow<'static, str>>) {
    add(what, 1);
}

pub(crate) fn add(what: impl Into<Cow<'static, str>>, count: u64) {
    if count > 0 {
        edit(|trace| *trace.story.tally.entry(what.into()).or_default() += count);
    }
}

pub(crate) fn fail(check: Check, why: impl fmt::Display) {
    let failure = format!("broke \"{check}\" at {} ms: {why}", millis());
    edit(|trace| {
        if let Some(alarm) = trace.alarm.take() {
            (_, trace.story.failure) = (alarm.send(()), Some(failure));
        }
    });
}
