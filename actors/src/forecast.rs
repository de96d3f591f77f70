//! Forecasts for `berth why` and dry runs. Each runs on a thread of its own with a copy of the allocator, so
//! that it holds up no scheduling pass.

use std::time::Duration;

use berth_net::{RpcError, lock};
use berth_sched::allocator::Forecast;
use tokio::time::Instant;

use crate::Context;
use crate::runtime::envelope::GetForecast;

/// How long a forecast may spend on planning the jobs ahead. If it runs out of time, the start that it gives
/// is only a lower bound.
const BUDGET: Duration = Duration::from_millis(250);

impl Context {
    pub(crate) async fn run_forecast(
        &self,
        GetForecast { ahead, job, begin }: GetForecast,
    ) -> Result<Forecast, RpcError> {
        let mut allocator = lock(&self.forecaster).fork();
        let replica = self.replica.clone();
        let forecast = move || {
            let id = job.attempt.job;
            let pass = replica.read(|ledger| allocator.dry_run(ledger, &ahead, job, berth_net::now()))?;
            let start_timer = || {
                let began = Instant::now();
                move || began.elapsed() > BUDGET
            };
            Ok(pass.forecast(id, begin, start_timer))
        };
        tokio::spawn(async { berth_raft::blocking(forecast) }).await.map_err(RpcError::unavailable)?
    }
}
