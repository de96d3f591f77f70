//! The cluster's format version, and the checks that refuse commands that are too new for it and daemons that
//! are too old.

use berth_net::api::joining::AddServer;
use berth_net::{Call, Incoming, Invitation, Role, RpcError, lock};
use berth_sched::version::Version;

use crate::Replica;

impl Replica {
    /// The cluster's format version, as far as this server has applied the log.
    pub fn version(&self) -> Version {
        *lock(&self.shared.version)
    }

    /// The newest format version that this server knows.
    pub fn newest_version(&self) -> Version {
        self.newest_version
    }

    /// Fails if the cluster's format version is below `needed`. Before it refuses, the leader catches up,
    /// because it may not have applied an upgrade yet.
    pub async fn require(&self, needed: Version) -> Result<(), RpcError> {
        if needed > self.version() {
            self.catch_up().await?;
        }
        if needed > self.version() {
            // A new cluster upgrades itself just before it installs its inventory. Until then this fails with
            // an error that is worth a retry.
            self.read(|ledger| ledger.graph().map(drop))?;
            return Err(RpcError::NeedsUpgrade(needed));
        }
        Ok(())
    }

    /// Refuses a call from a server, or from a joining server or compute node, whose release does not know
    /// the cluster's format version.
    pub fn check_caller(&self, incoming: &Incoming) -> Result<(), RpcError> {
        let checked = || self.check_release("server", incoming.version());
        match incoming.identity().role {
            Role::Invited(Invitation::Server) => checked(),
            Role::Invited(Invitation::Agent(_)) => self.check_release("agent", incoming.version()),
            Role::Server(_) if incoming.method() == AddServer::METHOD => checked(),
            // The old server may be forwarding for an agent. That agent would exit at a final refusal, so it
            // gets an error that makes it try another server.
            Role::Server(_) => checked().map_err(RpcError::unavailable),
            _ => Ok(()),
        }
    }

    /// Refuses a daemon whose release knows no format version after `newest`, if the cluster has a later one.
    /// `daemon` names its kind for the message.
    pub fn check_release(&self, daemon: &str, newest: Version) -> Result<(), RpcError> {
        let version = self.version();
        if newest >= version {
            return Ok(());
        }
        Err(RpcError::Refused(format!(
            "the cluster has been upgraded to format version {version}, which this {daemon}'s release does not know; \
             install a newer release"
        )))
    }
}
