//! Forecasts for `berth why` and dry runs. They run beside the allocator, so that none holds up a pass.

use std::time::{Duration, Instant};

use berth_net::{RpcError, lock};
use berth_sched::allocator::Forecast;

use crate::Context;
use crate::runtime::envelope::GetForecast;

/// How long one may plan the jobs ahead. After that, its start is only a lower bound.
const BUDGET: Duration = Duration::from_millis(250);

impl Context {
    pub(crate) async fn foresee(
        &self,
        GetForecast { ahead, job, begin }: GetForecast,
    ) -> Result<Forecast, RpcError> {
        let mut allocator = lock(&self.forecaster).fork();
        let replica = self.replica.clone();
        let forecast = move || {
            let id = job.attempt.job;
            let pass = replica.read(|ledger| allocator.dry_run(ledger, &ahead, job, berth_net::now()))?;
            let began = Instant::now();
            Ok(pass.forecast(id, begin, || began.elapsed() > BUDGET))
        };
        tokio::task::spawn_blocking(forecast).await.map_err(RpcError::unavailable)?
    }
}
