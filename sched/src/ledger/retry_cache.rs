//! The replies to recent requests, so that a retried request gets its first reply and is not applied twice.

use std::collections::{BTreeMap, HashMap, VecDeque};

use uuid::Uuid;

use super::{Refusal, Reply, RequestKey, Response};
use crate::job::Uid;
use crate::time::Timestamp;

/// The most replies that are kept for one user. The limit is for each user, so that one user's flood of
/// requests cannot push out another's.
pub(super) const MAX_PER_USER: usize = 100_000;

/// The cached replies of each user.
#[derive(Debug, Default)]
pub(super) struct RetryCache(BTreeMap<Uid, UserAnswers>);

/// One user's cached replies.
#[derive(Debug, Default)]
struct UserAnswers {
    /// The replies, oldest first.
    order: VecDeque<Answer>,
    /// Each request id's position in `order`, plus `forgotten`. Dropping the oldest reply changes no other
    /// entry.
    positions: HashMap<Uuid, usize>,
    /// How many replies have been dropped from the front of `order`.
    forgotten: usize,
}

/// A request, the ledger's time when it was applied, and its reply.
#[derive(Clone, Debug)]
pub(super) struct Answer {
    pub(super) key: RequestKey,
    pub(super) at: Timestamp,
    pub(super) reply: Reply,
}

impl UserAnswers {
    /// Drops the oldest reply for as long as `is_due` is true. It is given the number of replies and the
    /// oldest one.
    fn forget_while(&mut self, is_due: impl Fn(usize, &Answer) -> bool) {
        while self.order.front().is_some_and(|oldest| is_due(self.order.len(), oldest)) {
            if let Some(oldest) = self.order.pop_front() {
                self.positions.remove(&oldest.key.id);
            }
            self.forgotten += 1;
        }
    }
}

impl RetryCache {
    /// The first reply to this request, or a refusal if its id was used for another request. `None` if the id
    /// is unknown.
    pub(super) fn recall(&self, key: RequestKey) -> Option<Response> {
        let answers = self.0.get(&key.user)?;
        let first = answers.order.get(answers.positions.get(&key.id)? - answers.forgotten)?;
        Some(if first.key == key { Ok(first.reply.clone()) } else { Err(Refusal::RequestReused(key.id)) })
    }

    pub(super) fn remember(&mut self, answer: Answer) {
        let answers = self.0.entry(answer.key.user).or_default();
        answers.forget_while(|count, _| count >= MAX_PER_USER);
        answers.positions.insert(answer.key.id, answers.forgotten + answers.order.len());
        answers.order.push_back(answer);
    }

    pub(super) fn has_any_before(&self, time: Timestamp) -> bool {
        self.0.values().filter_map(|answers| answers.order.front()).any(|oldest| oldest.at < time)
    }

    pub(super) fn forget_before(&mut self, time: Timestamp) {
        self.0.retain(|_, answers| {
            answers.forget_while(|_, oldest| oldest.at < time);
            !answers.order.is_empty()
        });
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Answer> {
        self.0.values().flat_map(|answers| &answers.order)
    }
}
