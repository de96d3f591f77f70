//! Fair shares: those who have used more than their part wait as if they had submitted later.

use std::collections::{BTreeMap, BTreeSet};

use crate::job::Uid;
use crate::ledger::Ledger;
use crate::policy::{ancestors, parent};
use crate::time::Timestamp;

/// By how many milliseconds each of the users who are waiting in some queue is put back.
///
/// That is `1 - 2^(-used / due)` of the setting, where both are fractions among these contenders.
pub(super) fn delays<'a>(
    ledger: &Ledger,
    contenders: &BTreeSet<(&'a str, Uid)>,
    now: Timestamp,
) -> BTreeMap<(&'a str, Uid), u64> {
    let most = ledger.settings().fair_share.as_millis() as f64;
    if contenders.len() < 2 || most == 0.0 {
        return BTreeMap::new();
    }
    let weight =
        |name: &str| f64::from(ledger.queues().get(name).ok().and_then(|rules| rules.weight).unwrap_or(1));
    // A queue's share is dealt among its queues by weight, and its own users count 1 each.
    let mut dealt = BTreeMap::<Option<&str>, f64>::new();
    let busy: BTreeSet<&str> = contenders.iter().flat_map(|(queue, _)| ancestors(queue)).collect();
    for name in busy.iter() {
        *dealt.entry(parent(name)).or_default() += weight(name);
    }
    for (queue, _) in contenders.iter() {
        *dealt.entry(Some(queue)).or_default() += 1.0;
    }

    let recent: Vec<f64> =
        contenders.iter().map(|&(queue, user)| ledger.recent_use(queue, user, now)).collect();
    let total = recent.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let delay = |(&(queue, user), used): (&(&'a str, Uid), f64)| {
        let of_queue: f64 = ancestors(queue).map(|name| weight(name) / dealt[&parent(name)]).product();
        let due = of_queue / dealt[&Some(queue)];
        ((queue, user), (most * (1.0 - (-used / total / due).exp2())) as u64)
    };
    contenders.iter().zip(recent).map(delay).collect()
}
