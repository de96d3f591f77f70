//! Renews a daemon's certificate when it starts, every day, and sooner if it is short-lived or the authority changes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use berth_sched::ledger::Revocations;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::joining::Issued;
use crate::{CertIdentity, Certificate, Credentials, Endpoint, PublicKey, RpcError};

const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(86_400);

/// Between renewals that have not brought the cluster's authorities, as from a server that is behind.
const LONGEST_RETRY: Duration = Duration::from_secs(60);

/// Empty until the first authority has been replaced.
pub fn authorities_of(members: &Revocations) -> Vec<Certificate> {
    members.authorities().iter().cloned().map(Certificate).collect()
}

/// `authorities` tells from `news` which ones the cluster trusts.
///
/// The first renewal also revives a server that was down past its certificate's end.
pub async fn keep_fresh<I, F, T>(
    mut credentials: Credentials,
    path: PathBuf,
    endpoint: Endpoint,
    issue: I,
    mut news: watch::Receiver<T>,
    authorities: fn(&T) -> Vec<Certificate>,
) where
    I: Fn(CertIdentity, PublicKey) -> F,
    F: Future<Output = Result<Issued, RpcError>>,
{
    let mut retry = SHORTEST_PAUSE;
    let mut is_due = credentials.identity().expires.is_some();
    loop {
        if is_due {
            match renew(&credentials, &endpoint, &path, &issue).await {
                Ok(fresh) => credentials = fresh,
                Err(error) => tracing::warn!("cannot renew the certificate: {error:#}"),
            }
        }
        is_due = true;
        let is_outdated = |news: &T| {
            let trusted = authorities(news);
            !trusted.is_empty() && trusted != credentials.authorities()
        };
        if is_outdated(&news.borrow()) {
            sleep(retry).await;
            retry = LONGEST_RETRY.min(2 * retry);
            continue;
        }
        retry = SHORTEST_PAUSE;
        let left = credentials.identity().time_left();
        let pause = left.map_or(Duration::MAX, |left| (left / 3).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
        let changed = async {
            if news.wait_for(is_outdated).await.is_err() {
                std::future::pending().await
            }
        };
        let _ = timeout(pause, changed).await;
    }
}

async fn renew<F: Future<Output = Result<Issued, RpcError>>>(
    old: &Credentials,
    endpoint: &Endpoint,
    path: &Path,
    issue: &impl Fn(CertIdentity, PublicKey) -> F,
) -> Result<Credentials> {
    let issued = issue(old.identity().clone(), old.key().public()?).await?;
    let fresh = old.with(old.key().clone(), issued.certificate, issued.authorities)?;
    if let Err(error) = fresh.save(path) {
        tracing::warn!(%error, "the renewed certificate will not outlast this process");
    }
    endpoint.renew(&fresh)?;
    Ok(fresh)
}
