//! Renews a daemon's certificate when it starts, every day, and sooner if the certificate is short-lived.

use std::time::Duration;

use anyhow::Result;
use berth_net::{Badge, Certificate, Credentials, Endpoint, PublicKey};
use tokio::time::sleep;

use crate::daemon::Daemon;

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(86_400);

/// The first renewal also revives a server that was down past its certificate's end.
pub(crate) fn keep_fresh<I, F>(
    daemon: &Daemon,
    endpoint: Endpoint,
    issue: I,
) -> impl Future<Output = ()> + use<I, F>
where
    I: Fn(Badge, PublicKey) -> F,
    F: Future<Output = Result<Certificate>>,
{
    let (mut credentials, path) = (daemon.credentials.clone(), daemon.config.credentials.clone());
    async move {
        while credentials.badge().expires.is_some() {
            let renewed = async {
                let certificate = issue(credentials.badge().clone(), credentials.key().public()?).await?;
                let fresh: Credentials = credentials.with(credentials.key().clone(), certificate)?;
                endpoint.renew(&fresh)?;
                if let Err(error) = fresh.save(&path) {
                    tracing::warn!(%error, "the renewed certificate will not outlast this process");
                }
                anyhow::Ok(fresh)
            };
            match renewed.await {
                Ok(fresh) => credentials = fresh,
                Err(error) => tracing::warn!("cannot renew the certificate: {error:#}"),
            }
            let left = credentials.badge().time_left().unwrap_or_default();
            sleep((left / 3).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
        }
    }
}
