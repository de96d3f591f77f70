//! What is booked on one vertex. Vertices with the same bookings, as a job's nodes mostly are, share one list.

use std::sync::Arc;

use smallvec::SmallVec;

use crate::time::{Interval, Timestamp};

/// A share, and when it is booked.
pub(super) type Span = (Interval, u64);

/// How many recent edits to look through: enough for the vertices of a node or two.
const RECALLED: usize = 8;

/// Where nothing is planned, it has no allocation.
#[derive(Clone, Debug, Default)]
pub(super) struct Timeline(Option<Arc<List>>);

#[derive(Clone, Debug, Default)]
struct List {
    /// In order of start.
    spans: SmallVec<[Span; 1]>,
    /// Whether two spans have ever overlapped. If not, they are in order of end too.
    overlapped: bool,
}

impl Timeline {
    pub(super) fn spans(&self) -> &[Span] {
        self.0.as_ref().map_or(&[], |list| &list.spans)
    }

    /// The spans that overlap a period. With no start, it also meets what is held past its end.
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

    fn is(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }

    fn is_unshared(&self) -> bool {
        self.0.as_ref().is_some_and(|list| Arc::strong_count(list) == 1)
    }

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

    pub(super) fn remove(&mut self, span: Span) -> bool {
        let Some(position) = self.spans().iter().position(|other| *other == span) else { return false };
        match &mut self.0 {
            Some(list) if list.spans.len() > 1 => _ = Arc::make_mut(list).spans.remove(position),
            last => *last = None,
        }
        true
    }
}

/// Makes one kind of edit to many timelines, so that those that shared a list before still do after.
pub(super) struct Editor<F> {
    /// Takes a share, and tells whether it changed the timeline.
    edit: F,
    done: SmallVec<[Edit; RECALLED]>,
}

struct Edit {
    units: u64,
    before: Timeline,
    after: Timeline,
}

impl<F: Fn(&mut Timeline, u64) -> bool> Editor<F> {
    pub(super) fn new(edit: F) -> Self {
        Self { edit, done: SmallVec::new() }
    }

    /// Tells whether the timeline changed.
    pub(super) fn apply(&mut self, timeline: &mut Timeline, share: u64) -> bool {
        if timeline.is_unshared() {
            return (self.edit)(timeline, share);
        }
        let mut recent = self.done.iter().rev().take(RECALLED);
        if let Some(same) = recent.find(|done| done.units == share && done.before.is(timeline)) {
            *timeline = same.after.clone();
            return true;
        }
        let before = timeline.clone();
        let changed = (self.edit)(timeline, share);
        if changed {
            self.done.push(Edit { units: share, before, after: timeline.clone() });
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn any_term() -> impl Strategy<Value = Interval> {
        (prop::option::of(0..6u64), 1..3u64).prop_map(|(start, length)| Interval {
            start: start.map(Timestamp),
            end: Timestamp(start.unwrap_or(0) + length),
        })
    }

    #[test]
    fn timelines_that_are_edited_alike_share_a_list() {
        let mut timelines = vec![Timeline::default(); 3];
        for end in [1, 2] {
            let interval = Interval::held_until(Timestamp(end));
            let mut editor = Editor::new(|timeline: &mut Timeline, share| timeline.insert((interval, share)));
            timelines
                .iter_mut()
                .zip([1, 2, 1])
                .for_each(|(timeline, share)| _ = editor.apply(timeline, share));
        }
        assert!(timelines[0].is(&timelines[2]) && !timelines[0].is(&timelines[1]));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn sharing_and_skipping_change_nothing(
            edits in prop::collection::vec((any::<bool>(), any_term(), prop::collection::vec((0..4usize, 1..3u64), 0..12)), 0..20),
            period in any_term(),
        ) {
            let (mut timelines, mut plain) = (vec![Timeline::default(); 4], vec![Vec::<Span>::new(); 4]);
            for (inserts, term, holds) in edits {
                let edit = if inserts { Timeline::insert } else { Timeline::remove };
                let mut editor = Editor::new(|timeline: &mut Timeline, share| edit(timeline, (term, share)));
                for (vertex, share) in holds {
                    let known = plain[vertex].iter().position(|span| *span == (term, share));
                    match known {
                        _ if inserts => plain[vertex].push((term, share)),
                        Some(position) => _ = plain[vertex].remove(position),
                        None => {}
                    }
                    prop_assert_eq!(editor.apply(&mut timelines[vertex], share), inserts || known.is_some());
                }
            }
            for (timeline, mut plain) in timelines.iter().zip(plain) {
                plain.sort_by_key(|(term, _)| term.start);
                prop_assert_eq!(timeline.spans(), &plain);
                plain.retain(|(term, _)| Some(term.end) > period.start && term.start < Some(period.end));
                prop_assert!(timeline.during(period.start, period.end).eq(&plain));
            }
        }
    }
}
