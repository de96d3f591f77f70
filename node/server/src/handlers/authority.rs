//! This server's copy of the certificate authority, and how its key is replaced while the cluster runs.
//!
//! The ledger lists the trusted authorities' certificates. Servers get a new one's key from one another, and every
//! member then renews its own certificate. Once all have, the admin retires the old key.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_net::api::joining::{ReplaceAuthority, RetireAuthorities, ShareAuthority, ShowIssuer};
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

const PERIOD: Duration = Duration::from_millis(500);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const CALLS_AT_ONCE: usize = 256;

pub struct Issuer {
    path: PathBuf,
    authority: watch::Sender<Authority>,
    /// Held while a new key is being made.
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

    /// Where the leader keeps a new key until the ledger lists it.
    fn next_path(&self) -> PathBuf {
        self.path.with_added_extension("next")
    }

    fn find(&self, certificate: &Certificate) -> Option<Authority> {
        let own = self.authority.borrow().clone();
        let next = Authority::load(&self.next_path()).ok();
        [own].into_iter().chain(next).find(|known| known.certificate() == certificate)
    }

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

    pub(super) fn authority(&self) -> Result<Authority, RpcError> {
        Ok(self.issuer()?.authority.borrow().clone())
    }

    pub(super) fn share_authority(&self, ShareAuthority(wanted): &ShareAuthority) -> Option<Authority> {
        self.issuer.as_ref()?.find(wanted)
    }

    /// Keeps this server's authority as the ledger lists it, for ever.
    pub(crate) async fn follow_authorities(self: Arc<Self>) {
        let Some(issuer) = &self.issuer else { return };
        loop {
            sleep(PERIOD).await;
            let _turn = issuer.replacing.lock().await;
            let Some(authority) = self.listed_authority(issuer).await else { continue };
            if let Err(error) = issuer.adopt(authority) {
                tracing::warn!(%error, "cannot store the authority's new key");
            }
        }
    }

    /// The authority that the ledger lists, if it is not this server's already and its key is to be had.
    async fn listed_authority(&self, issuer: &Issuer) -> Option<Authority> {
        let listed = self.replica.read_revocations(authorities_of);
        let (newest, older) = listed.split_first()?;
        let own = issuer.authority.borrow().clone();
        let trusted = own.trusted();
        // A ledger that is behind, or restored, must not bring an old key back.
        if newest == own.certificate() {
            return (listed.len() < trusted.len()).then(|| own.with_older(older.to_vec()));
        }
        if trusted.contains(newest) {
            return None;
        }
        let mut found = issuer.find(newest);
        for id in self.replica.members() {
            if found.is_none() {
                let peer = self.replica.peer(id).ok()?;
                found = peer.call(&ShareAuthority(newest.clone()), CALL_TIMEOUT).await.ok().flatten();
            }
        }
        Some(found?.with_older(older.to_vec()))
    }

    pub(super) async fn replace_authority(&self, _: ReplaceAuthority) -> Result<(), RpcError> {
        self.replica.require(Version(2)).await?;
        let issuer = self.issuer()?;
        let _turn = issuer.replacing.lock().await;
        let (epoch, listed) = self
            .read(|ledger| Ok((ledger.revocations().epoch(), authorities_of(ledger.revocations()))))
            .await?;
        let own = self.authority()?;
        // A retry finds the work done.
        if listed.len() > 1 && listed.first().is_some_and(|newest| issuer.find(newest).is_some()) {
            return Ok(());
        }
        let next = own.successor().map_err(refused)?;
        next.save(&issuer.next_path()).map_err(refused)?;
        // If the only server with the last new key was lost, some members may have certificates from that one.
        let older = if listed.contains(own.certificate()) { listed } else { own.trusted() };
        self.trust(epoch, [vec![next.certificate().clone()], older].concat()).await
    }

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
        if call.is_trial {
            return Ok(());
        }
        self.trust(epoch, vec![newest.clone()]).await
    }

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
        names.extend((!nodes.is_empty()).then(|| hostlist::compress(&nodes)));
        if names.is_empty() {
            return Ok(());
        }
        Err(refused(format!(
            "{} may not have a new certificate yet, and would be locked out; wait, or give --force",
            names.join(", ")
        )))
    }
}

/// The members that cannot be asked, or that show a certificate from another authority.
async fn unrenewed<T: Send>(members: Vec<(T, Option<Peer>)>, newest: &Certificate) -> Vec<T> {
    let ask = |(member, peer): (T, Option<Peer>)| async move {
        let Some(peer) = peer else { return Some(member) };
        let issuer = peer.call(&ShowIssuer(()), CALL_TIMEOUT).await;
        (issuer.as_ref() != Ok(newest)).then_some(member)
    };
    let calls = Vec::from_iter(members.into_iter().map(ask));
    let answers: Vec<_> = futures_util::stream::iter(calls).buffered(CALLS_AT_ONCE).collect().await;
    answers.into_iter().flatten().collect()
}
