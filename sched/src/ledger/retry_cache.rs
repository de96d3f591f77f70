//! The answers to recent requests, so that a retry gets the first one.

use std::collections::{BTreeMap, HashMap, VecDeque};

use uuid::Uuid;

use super::{Refusal, Reply, RequestKey, Response};
use crate::job::Uid;
use crate::time::Timestamp;

/// Counted for each user, so that nobody can make another's requests be forgotten early.
pub(super) const MOST_PER_USER: usize = 100_000;

#[derive(Debug, Default)]
pub(super) struct RetryCache(BTreeMap<Uid, Answered>);

#[derive(Debug, Default)]
struct Answered {
    /// Oldest first.
    order: VecDeque<Answer>,
    /// Each one's position, counting those that have been forgotten.
    positions: HashMap<Uuid, usize>,
    forgotten: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Answer {
    pub(super) key: RequestKey,
    pub(super) at: Timestamp,
    pub(super) reply: Reply,
}

impl Answered {
    fn forget_while(&mut self, is_due: impl Fn(usize, &Answer) -> bool) {
        while self.order.front().is_some_and(|oldest| is_due(self.order.len(), oldest)) {
            self.order.pop_front().and_then(|oldest| self.positions.remove(&oldest.key.id));
            self.forgotten += 1;
        }
    }
}

impl RetryCache {
    pub(super) fn recall(&self, key: RequestKey) -> Option<Response> {
        let own = self.0.get(&key.user)?;
        let first = own.order.get(own.positions.get(&key.id)? - own.forgotten)?;
        Some(if first.key == key { Ok(first.reply.clone()) } else { Err(Refusal::RequestReused(key.id)) })
    }

    pub(super) fn remember(&mut self, answer: Answer) {
        let own = self.0.entry(answer.key.user).or_default();
        own.forget_while(|count, _| count >= MOST_PER_USER);
        own.positions.insert(answer.key.id, own.forgotten + own.order.len());
        own.order.push_back(answer);
    }

    pub(super) fn has_any_before(&self, time: Timestamp) -> bool {
        self.0.values().filter_map(|own| own.order.front()).any(|oldest| oldest.at < time)
    }

    pub(super) fn forget_before(&mut self, time: Timestamp) {
        self.0.retain(|_, own| {
            own.forget_while(|_, oldest| oldest.at < time);
            !own.order.is_empty()
        });
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Answer> {
        self.0.values().flat_map(|own| &own.order)
    }
}
