//! Fair share: the jobs of a user who has recently used more of the cluster wait as if they had been
//! submitted later.

use std::collections::{BTreeMap, BTreeSet};

use crate::job::Uid;
use crate::ledger::Ledger;
use crate::policy::{ancestors, parent};
use crate::time::Timestamp;

/// The fair-share delay, in milliseconds, of each contender. A contender is a queue and a user with jobs
/// waiting in it. The map is empty if fair share is off or there is only one contender.
///
/// The delay is `queue.fair_share * (1 - 2^(-used / due))`. `used` is the contender's fraction of all the
/// contenders' recent use, and `due` is the fraction that the queues' weights give it.
pub(super) fn delays<'a>(
    ledger: &Ledger,
    contenders: &BTreeSet<(&'a str, Uid)>,
    now: Timestamp,
) -> BTreeMap<(&'a str, Uid), u64> {
    let max_delay = ledger.settings().fair_share.as_millis() as f64;
    if contenders.len() < 2 || max_delay == 0.0 {
        return BTreeMap::new();
    }
    let weight =
        |name: &str| f64::from(ledger.queues().get(name).ok().and_then(|config| config.weight).unwrap_or(1));
    // The sum of the weights directly inside each queue, or at the top level for `None`. Only busy queues
    // count, and each user who waits in the queue itself has weight 1.
    let mut total_weights = BTreeMap::<Option<&str>, f64>::new();
    let busy: BTreeSet<&str> = contenders.iter().flat_map(|(queue, _)| ancestors(queue)).collect();
    for name in &busy {
        *total_weights.entry(parent(name)).or_default() += weight(name);
    }
    for (queue, _) in contenders {
        *total_weights.entry(Some(queue)).or_default() += 1.0;
    }

    let recent: Vec<f64> =
        contenders.iter().map(|&(queue, user)| ledger.recent_use(queue, user, now)).collect();
    let total = recent.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let mut delays = BTreeMap::new();
    for (&(queue, user), used) in contenders.iter().zip(recent) {
        let of_queue: f64 =
            ancestors(queue).map(|name| weight(name) / total_weights[&parent(name)]).product();
        let due = of_queue / total_weights[&Some(queue)];
        let fraction = 1.0 - (-used / total / due).exp2();
        delays.insert((queue, user), (max_delay * fraction) as u64);
    }
    delays
}
