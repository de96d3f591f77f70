//! The timeline of one vertex: its bookings, in order of start.
//!
//! The vertices of a job's nodes mostly have identical bookings, so timelines are copied on write and may
//! point to the same list. An [`Editor`] keeps them so when it makes the same change to each.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::time::{Interval, Timestamp};

/// One booking on a vertex: its interval and its units.
pub(super) type Span = (Interval, u64);

/// How many of its latest edits an [`Editor`] looks through for one to reuse: enough for the vertices of a
/// node or two.
const RECENT_EDITS: usize = 8;

/// The bookings on one vertex. An empty timeline is `None`, and uses no heap memory.
#[derive(Clone, Debug, Default)]
pub(super) struct Timeline(Option<Arc<List>>);

/// The bookings that one or more timelines point to.
#[derive(Clone, Debug, Default)]
struct List {
    /// The bookings in order of start, so allocations come before reservations.
    spans: SmallVec<[Span; 1]>,
    /// Whether two spans have ever overlapped. If not, the spans are in order of end too, which allows a
    /// binary search.
    overlapped: bool,
}

impl Timeline {
    pub(super) fn spans(&self) -> &[Span] {
        self.0.as_ref().map_or(&[], |list| &list.spans)
    }

    /// The spans that overlap a period. If `from` is `None`, the period starts now, and every allocation
    /// counts even if it is past its planned end.
    pub(super) fn during(&self, from: Option<Timestamp>, until: Timestamp) -> impl Iterator<Item = &Span> {
        let is_over = move |(interval, _): &Span| Some(interval.end) <= from;
        let spans = match self.0.as_deref() {
            Some(List { spans, overlapped: false }) => &spans[spans.partition_point(is_over)..],
            _ => self.spans(),
        };
        spans
            .iter()
            .take_while(move |(interval, _)| interval.start < Some(until))
            .filter(move |span| !is_over(span))
    }

    /// The most units that are booked at once in a period. That is so at its start, or at the start of some
    /// booking within it.
    pub(super) fn peak(&self, from: Option<Timestamp>, until: Timestamp) -> u64 {
        let mut current = SmallVec::<[Span; 16]>::new();
        let mut peak = 0;
        for span in self.during(from, until) {
            let time = span.0.start.max(from);
            current.push(*span);
            current.retain(|(interval, _)| Some(interval.end) > time);
            peak = peak.max(current.iter().map(|(_, units)| units).sum());
        }
        peak
    }

    /// Whether both timelines point to the same list, or are both empty.
    fn is_same_list(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    /// Whether the timeline has a list that nothing else points to.
    fn is_unshared(&self) -> bool {
        self.0.as_ref().is_some_and(|list| Arc::strong_count(list) == 1)
    }

    /// Adds a booking. It always returns true, since an [`Editor`] asks whether the timeline changed.
    pub(super) fn insert(&mut self, span: Span) -> bool {
        let List { spans, overlapped } = Arc::make_mut(self.0.get_or_insert_default());
        let position =
            spans.iter().rposition(|(other, _)| other.start <= span.0.start).map_or(0, |last| last + 1);
        let overlaps = |earlier: &Span, later: &Span| Some(earlier.0.end) > later.0.start;
        *overlapped |= spans[..position].last().is_some_and(|before| overlaps(before, &span))
            || spans.get(position).is_some_and(|after| overlaps(&span, after));
        spans.insert(position, span);
        true
    }

    /// Removes one booking that equals `span`. Returns whether there was one.
    pub(super) fn remove(&mut self, span: Span) -> bool {
        let Some(position) = self.spans().iter().position(|other| *other == span) else { return false };
        match &mut self.0 {
            Some(list) if list.spans.len() > 1 => _ = Arc::make_mut(list).spans.remove(position),
            last => *last = None,
        }
        true
    }
}

/// Makes one kind of edit to many timelines. Timelines that pointed to the same list, and get the same units,
/// point to one new list afterwards.
pub(super) struct Editor<F> {
    /// The edit, which takes a timeline and units, and returns whether it changed the timeline.
    edit: F,
    done: SmallVec<[Edit; RECENT_EDITS]>,
}

/// An edit that has been made, and whose result another timeline can reuse.
struct Edit {
    units: u64,
    before: Timeline,
    after: Timeline,
}

impl<F: Fn(&mut Timeline, u64) -> bool> Editor<F> {
    pub(super) fn new(edit: F) -> Self {
        Self { edit, done: SmallVec::new() }
    }

    /// Edits one timeline. Returns whether it changed.
    pub(super) fn apply(&mut self, timeline: &mut Timeline, units: u64) -> bool {
        if timeline.is_unshared() {
            return (self.edit)(timeline, units);
        }
        let mut recent = self.done.iter().rev().take(RECENT_EDITS);
        if let Some(same) = recent.find(|done| done.units == units && done.before.is_same_list(timeline)) {
            *timeline = same.after.clone();
            return true;
        }
        let before = timeline.clone();
        let changed = (self.edit)(timeline, units);
        if changed {
            self.done.push(Edit { units, before, after: timeline.clone() });
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_interval() -> impl Strategy<Value = Interval> {
        (prop::option::of(0..6u64), 1..3u64).prop_map(|(start, length)| Interval {
            start: start.map(Timestamp),
            end: Timestamp(start.unwrap_or(0) + length),
        })
    }

    #[test]
    fn timelines_that_are_edited_alike_share_a_list() {
        let mut timelines = vec![Timeline::default(); 3];
        for end in [1, 2] {
            let interval = Interval::allocated_until(Timestamp(end));
            let mut editor = Editor::new(|timeline: &mut Timeline, units| timeline.insert((interval, units)));
            for (timeline, units) in timelines.iter_mut().zip([1, 2, 1]) {
                editor.apply(timeline, units);
            }
        }
        assert!(timelines[0].is_same_list(&timelines[2]) && !timelines[0].is_same_list(&timelines[1]));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn shared_timelines_agree_with_plain_lists(
            edits in prop::collection::vec((any::<bool>(), any_interval(), prop::collection::vec((0..4usize, 1..3u64), 0..12)), 0..20),
            period in any_interval(),
        ) {
            let mut timelines = vec![Timeline::default(); 4];
            let mut plain = vec![Vec::<Span>::new(); 4];
            for (inserts, interval, bookings) in edits {
                let edit = if inserts { Timeline::insert } else { Timeline::remove };
                let mut editor = Editor::new(|timeline: &mut Timeline, units| edit(timeline, (interval, units)));
                for (vertex, units) in bookings {
                    let known = plain[vertex].iter().position(|span| *span == (interval, units));
                    match known {
                        _ if inserts => plain[vertex].push((interval, units)),
                        Some(position) => _ = plain[vertex].remove(position),
                        None => {}
                    }
                    prop_assert_eq!(editor.apply(&mut timelines[vertex], units), inserts || known.is_some());
                }
            }
            for (timeline, mut plain) in timelines.iter().zip(plain) {
                plain.sort_by_key(|(interval, _)| interval.start);
                prop_assert_eq!(timeline.spans(), &plain);
                plain.retain(|(interval, _)| Some(interval.end) > period.start && interval.start < Some(period.end));
                prop_assert!(timeline.during(period.start, period.end).eq(&plain));
                let booked_at = |time| {
                    let current = plain.iter().filter(|(interval, _)| interval.start <= time && Some(interval.end) > time);
                    current.map(|(_, units)| units).sum::<u64>()
                };
                let times = std::iter::once(None).chain((0..period.end.0).map(|time| Some(Timestamp(time))));
                let peak = times.filter(|&time| time >= period.start).map(booked_at).max();
                prop_assert_eq!(Some(timeline.peak(period.start, period.end)), peak);
            }
        }
    }
}
