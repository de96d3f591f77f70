//! This server's copy of the certificate authority, and how the authority's key is replaced while the cluster
//! runs.
//!
//! The ledger lists the certificates of the trusted authorities, but never a key. The servers fetch a new key
//! from one another, and every member then renews its own certificate. Once all have done so, the admin
//! retires the old key.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::joining::{GetAuthority, ReplaceAuthority, RetireAuthorities, ShowIssuer};
use berth_net::renewal::authorities_of;
use berth_net::{Authority, Certificate, Peer, RpcError};
use berth_sched::ledger::{Command, Ledger, MemberChange, Node};
use berth_sched::text::hostlist;
use berth_sched::version::Version;
use futures_util::StreamExt;
use tokio::sync::watch;
use tokio::time::sleep;

use super::Server;
use super::common::refused;

/// How often a server compares its authority with the authorities that the ledger lists.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const MAX_CALLS_AT_ONCE: usize = 256;

/// The authority with which this server signs certificates, and the file that stores it.
pub struct Issuer {
    path: PathBuf,
    authority: watch::Sender<Authority>,
    /// Locked while a new key is being made or adopted.
    replacing: tokio::sync::Mutex<()>,
}

impl Issuer {
    pub(crate) fn load(path: PathBuf) -> io::Result<Self> {
        let authority = watch::Sender::new(Authority::load(&path)?);
        Ok(Self { path, authority, replacing: tokio::sync::Mutex::default() })
    }

    /// Returns a receiver that sees each replacement of the authority.
    pub(crate) fn subscribe(&self) -> watch::Receiver<Authority> {
        self.authority.subscribe()
    }

    /// The file in which the leader keeps a new key until the ledger lists its certificate.
    fn next_path(&self) -> PathBuf {
        self.path.with_added_extension("next")
    }

    /// Returns the authority that has this certificate, if this server has its key, as the current or the
    /// next one.
    fn find(&self, certificate: &Certificate) -> Option<Authority> {
        let current = self.authority.borrow().clone();
        if current.certificate() == certificate {
            return Some(current);
        }
        Authority::load(&self.next_path()).ok().filter(|next| next.certificate() == certificate)
    }

    /// Stores an authority as the current one, and signs with it from now on.
    fn adopt(&self, authority: Authority) -> io::Result<()> {
        authority.save(&self.path)?;
        self.authority.send_replace(authority);
        let _ = std::fs::remove_file(self.next_path());
        Ok(())
    }
}

impl Server {
    fn issuer(&self) -> Result<&Issuer, RpcError> {
        let id = self.replica.id();
        let missing =
            || refused(format!("server {id} issues no certificates: its config has no `authority`"));
        self.issuer.as_ref().ok_or_else(missing)
    }

    /// The current authority, or a refusal if this server issues no certificates.
    pub(super) fn authority(&self) -> Result<Authority, RpcError> {
        Ok(self.issuer()?.authority.borrow().clone())
    }

    /// Gives another server the key of the authority with the wanted certificate, or `None` if this server
    /// lacks it.
    pub(super) fn share_authority(&self, GetAuthority(wanted): &GetAuthority) -> Option<Authority> {
        self.issuer.as_ref()?.find(wanted)
    }

    /// Keeps this server's authority equal to the newest one that the ledger lists. It never returns, unless
    /// the server issues no certificates.
    pub(crate) async fn follow_authorities(self: Arc<Self>) {
        let Some(issuer) = &self.issuer else { return };
        loop {
            sleep(POLL_INTERVAL).await;
            let _replacing = issuer.replacing.lock().await;
            let Some(authority) = self.listed_authority(issuer).await else { continue };
            if let Err(error) = issuer.adopt(authority) {
                tracing::warn!(%error, "cannot store the authority's new key");
            }
        }
    }

    /// Returns the authority that this server should adopt. That is either a new one, with its key fetched
    /// from a peer if need be, or the current one without the older authorities that have been retired.
    /// `None` means that there is nothing to change, or that no server could supply the key.
    async fn listed_authority(&self, issuer: &Issuer) -> Option<Authority> {
        let listed = self.replica.read_revocations(authorities_of);
        let (newest, older) = listed.split_first()?;
        let current = issuer.authority.borrow().clone();
        let trusted = current.trusted();
        // A ledger that is behind, or was restored from a backup, must not bring an old authority back.
        if newest == current.certificate() {
            if listed.len() < trusted.len() {
                return Some(current.with_older(older.to_vec()));
            }
            return None;
        }
        if trusted.contains(newest) {
            return None;
        }
        let mut found = issuer.find(newest);
        for id in self.replica.members() {
            if found.is_none() {
                let peer = self.replica.peer(id).ok()?;
                found = peer.call(&GetAuthority(newest.clone()), CALL_TIMEOUT).await.ok().flatten();
            }
        }
        Some(found?.with_older(older.to_vec()))
    }

    /// Makes a new key, and lists its certificate in the ledger ahead of the older ones, which stay trusted.
    pub(super) async fn replace_authority(&self, _: ReplaceAuthority) -> Result<(), RpcError> {
        self.replica.require(Version(2)).await?;
        let issuer = self.issuer()?;
        let _replacing = issuer.replacing.lock().await;
        let (epoch, listed) = self
            .read(|ledger| Ok((ledger.revocations().epoch(), authorities_of(ledger.revocations()))))
            .await?;
        let current = self.authority()?;
        // A replacement is under way already, perhaps from an earlier try of this call.
        if listed.len() > 1 && listed.first().is_some_and(|newest| issuer.find(newest).is_some()) {
            return Ok(());
        }
        let next = current.successor().map_err(refused)?;
        next.save(&issuer.next_path()).map_err(refused)?;
        // The only server that had the last new key may have been lost. Some members may have certificates
        // from that key, so it stays trusted too.
        let older = if listed.contains(current.certificate()) { listed } else { current.trusted() };
        self.trust(epoch, [vec![next.certificate().clone()], older].concat()).await
    }

    /// Stops trusting every certificate authority but the newest. With `is_dry_run`, it makes the checks and
    /// changes nothing.
    pub(super) async fn retire_authorities(&self, call: RetireAuthorities) -> Result<(), RpcError> {
        let (epoch, listed) = self
            .read(|ledger| Ok((ledger.revocations().epoch(), authorities_of(ledger.revocations()))))
            .await?;
        let [newest, _, ..] = &listed[..] else { return Ok(()) };
        if !call.force {
            self.check_renewed(newest).await?;
        }
        if self.authority()?.certificate() != newest {
            return Err(RpcError::Busy("the leader does not have the new key yet".into()));
        }
        if call.is_dry_run {
            return Ok(());
        }
        self.trust(epoch, vec![newest.clone()]).await
    }

    /// Commits a new list of trusted authorities, newest first. The ledger refuses it if its members have
    /// changed since `epoch` was read.
    async fn trust(&self, epoch: u64, authorities: Vec<Certificate>) -> Result<(), RpcError> {
        let certificates = authorities.into_iter().map(|certificate| certificate.0).collect();
        self.replica
            .propose(None, Command::Members(MemberChange::Trust((epoch, certificates))))
            .await
            .map(drop)
    }

    /// Refuses while any server or node may still have a certificate from an older authority.
    async fn check_renewed(&self, newest: &Certificate) -> Result<(), RpcError> {
        let servers = self.replica.members().into_iter().map(|id| (id, self.replica.peer(id).ok()));
        let servers = unrenewed(servers.collect(), newest).await;
        let agents = |ledger: &Ledger| {
            let graph = ledger.graph()?;
            let has_joined = |node: &Node| node.is_up() || node.lost_at.is_some();
            let nodes = ledger.nodes().iter().filter(|(_, node)| has_joined(node));
            let peer = |node: &Node| node.address.as_ref().map(|address| self.dialer.agent(address));
            Ok(Vec::from_iter(nodes.map(|(&id, node)| (graph[id].name(), peer(node)))))
        };
        let nodes = unrenewed(self.read(agents).await?, newest).await;
        let mut names = Vec::from_iter(servers.iter().map(|id| format!("server {id}")));
        if !nodes.is_empty() {
            names.push(hostlist::compress(&nodes));
        }
        if names.is_empty() {
            return Ok(());
        }
        Err(refused(format!(
            "{} may not have a new certificate yet, and would be locked out; wait, or give --force",
            names.join(", ")
        )))
    }
}

/// Returns the members that cannot be asked, or whose certificate is from another authority than `newest`.
async fn unrenewed<T: Send>(members: Vec<(T, Option<Peer>)>, newest: &Certificate) -> Vec<T> {
    let ask = |(member, peer): (T, Option<Peer>)| async move {
        let Some(peer) = peer else { return Some(member) };
        let issuer = peer.call(&ShowIssuer(()), CALL_TIMEOUT).await;
        if issuer.as_ref() == Ok(newest) { None } else { Some(member) }
    };
    let calls = Vec::from_iter(members.into_iter().map(ask));
    let answers: Vec<_> = futures_util::stream::iter(calls).buffered(MAX_CALLS_AT_ONCE).collect().await;
    answers.into_iter().flatten().collect()
}
