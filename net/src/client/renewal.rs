//! Renews a daemon's certificate: when the daemon starts, then daily, and sooner if the certificate is
//! short-lived or the cluster's authority changes.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use berth_sched::ledger::Revocations;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::api::joining::Issued;
use crate::{CertIdentity, Certificate, Credentials, Endpoint, PublicKey, RpcError};

/// The bounds of the pause between renewals, which is otherwise a third of the certificate's remaining life.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(86_400);

/// The longest pause after a renewal that has not brought the cluster's current authorities, as happens when
/// the issuing server is behind.
const MAX_RETRY_PAUSE: Duration = Duration::from_secs(60);

/// The certificates of the authorities that the ledger trusts, newest first. The list is empty until the
/// first authority has been replaced.
pub fn authorities_of(revocations: &Revocations) -> Vec<Certificate> {
    revocations.authorities().iter().cloned().map(Certificate).collect()
}

/// Runs for ever, renewing `credentials`, saving them at `path` and installing them in `endpoint`.
///
/// `issue` obtains a new certificate. `cluster` has what the daemon knows of the cluster, and `authorities`
/// reads the trusted authorities from that; a change among them causes a renewal.
///
/// A certificate that has an expiry is renewed at once, which also revives a server that was down past that
/// expiry.
pub async fn keep_fresh<I, F, T>(
    mut credentials: Credentials,
    path: PathBuf,
    endpoint: Endpoint,
    issue: I,
    mut cluster: watch::Receiver<T>,
    authorities: fn(&T) -> Vec<Certificate>,
) where
    I: Fn(CertIdentity, PublicKey) -> F,
    F: Future<Output = Result<Issued, RpcError>>,
{
    let mut retry_pause = MIN_PAUSE;
    let mut is_due = credentials.identity().expires.is_some();
    loop {
        if is_due {
            match renew(&credentials, &endpoint, &path, &issue).await {
                Ok(fresh) => credentials = fresh,
                Err(error) => tracing::warn!("cannot renew the certificate: {error:#}"),
            }
        }
        is_due = true;
        let is_outdated = |cluster: &T| {
            let trusted = authorities(cluster);
            !trusted.is_empty() && trusted != credentials.authorities()
        };
        if is_outdated(&cluster.borrow()) {
            sleep(retry_pause).await;
            retry_pause = MAX_RETRY_PAUSE.min(2 * retry_pause);
            continue;
        }
        retry_pause = MIN_PAUSE;
        let pause = match credentials.identity().time_left() {
            Some(left) => (left / 3).clamp(MIN_PAUSE, MAX_PAUSE),
            None => Duration::MAX,
        };
        let changed = async {
            if cluster.wait_for(is_outdated).await.is_err() {
                std::future::pending().await
            }
        };
        let _ = timeout(pause, changed).await;
    }
}

/// Gets a new certificate for the same key and starts to use it. A failure to save it is only logged.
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
