//! Back-pressure on users' writes. Grants and agents' reports never wait behind more than this lets in.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use berth_sched::job::Uid;
use tokio::sync::{OwnedMutexGuard, OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::{RpcError, lock};

const MOST_AT_ONCE: usize = 4096;
/// How many bytes of one user's submissions may be under way. Every other write waits for the log entry that has them.
const MOST_BYTES_AT_ONCE: usize = 512 << 10;

/// How far ahead of their rate a user may get.
const BURST: Duration = Duration::from_secs(10);

pub struct Throttle {
    rate: u64,
    under_way: Semaphore,
    /// When each user's writes so far would have been done at the rate.
    busy_until: Mutex<BTreeMap<Uid, Instant>>,
    submissions: Mutex<BTreeMap<Uid, Arc<Semaphore>>>,
    forecasts: Mutex<BTreeMap<Option<Uid>, Arc<tokio::sync::Mutex<()>>>>,
}

impl Throttle {
    pub fn new(rate: u64) -> Self {
        Self {
            rate,
            under_way: Semaphore::new(MOST_AT_ONCE),
            busy_until: Mutex::default(),
            submissions: Mutex::default(),
            forecasts: Mutex::default(),
        }
    }

    /// Waits until a user has no other forecast under way, so that users take turns at them.
    pub async fn enter_forecast(&self, caller: Option<Uid>) -> OwnedMutexGuard<()> {
        let own = lock(&self.forecasts).entry(caller).or_default().clone();
        own.lock_owned().await
    }

    /// Waits until a user's other submissions leave room for one of this size. A large one goes alone.
    pub async fn enter_submission(&self, user: Uid, bytes: usize) -> Option<OwnedSemaphorePermit> {
        let new = || Arc::new(Semaphore::new(MOST_BYTES_AT_ONCE));
        let own = lock(&self.submissions).entry(user).or_insert_with(new).clone();
        own.acquire_many_owned(bytes.min(MOST_BYTES_AT_ONCE) as u32).await.ok()
    }

    /// Keep the permit until the write is answered. An admin has no rate.
    pub fn enter(&self, caller: Option<Uid>, now: Instant) -> Result<SemaphorePermit<'_>, RpcError> {
        let crowded = |_| RpcError::Busy(format!("the leader has {MOST_AT_ONCE} requests under way"));
        let permit = self.under_way.try_acquire().map_err(crowded)?;
        let Some(user) = caller else { return Ok(permit) };
        let mut all = lock(&self.busy_until);
        let until = all.entry(user).or_insert(now);
        if *until >= now + BURST {
            let user = user.0;
            let rate = self.rate;
            return Err(RpcError::Busy(format!(
                "user {user} is over `jobs.user_rate`, {rate} requests a second"
            )));
        }
        *until = now.max(*until) + Duration::from_secs(1).div_f64(self.rate as f64);
        Ok(permit)
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_user_gets_a_burst_and_then_the_rate_and_holds_nobody_else_up() {
        let throttle = Throttle::new(4);
        let start = Instant::now();
        let taken = |user, now| (0..1000).take_while(|_| throttle.enter(user, now).is_ok()).count();
        assert_eq!(taken(Some(Uid(1)), start), 40);
        assert_eq!(taken(Some(Uid(1)), start + Duration::from_secs(2)), 8);
        assert_eq!((taken(Some(Uid(2)), start), taken(None, start)), (40, 1000));
        let refusal = throttle.enter(Some(Uid(1)), start).unwrap_err().to_string();
        assert_eq!(refusal, "user 1 is over `jobs.user_rate`, 4 requests a second; slow down");
    }

    #[tokio::test]
    async fn a_users_large_submissions_go_one_at_a_time() {
        let throttle = Throttle::new(1);
        let _first = throttle.enter_submission(Uid(1), 2 << 20).await;
        assert!(throttle.enter_submission(Uid(1), 100).now_or_never().is_none());
        assert!(throttle.enter_submission(Uid(2), 2 << 20).now_or_never().is_some());
    }

    #[test]
    fn writes_under_way_are_bounded_even_for_an_admin() {
        let throttle = Throttle::new(1);
        let now = Instant::now();
        let mut permits = Vec::from_iter(std::iter::from_fn(|| throttle.enter(None, now).ok()));
        assert_eq!(permits.len(), MOST_AT_ONCE);
        permits.pop();
        assert!(throttle.enter(None, now).is_ok());
    }
}
