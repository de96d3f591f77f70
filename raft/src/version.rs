//! The cluster's format version, and what it keeps out.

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

    /// Refuses what needs a later version than the cluster has. Only a leader that has caught up can be sure of that.
    pub async fn require(&self, needed: Version) -> Result<(), RpcError> {
        if needed > self.version() {
            self.catch_up().await?;
        }
        if needed > self.version() {
            // A new cluster upgrades itself just before it installs its inventory, so the caller should retry.
            self.read(|ledger| ledger.graph().map(drop))?;
            return Err(RpcError::NeedsUpgrade(needed));
        }
        Ok(())
    }

    /// Refuses a server, or a node that would join, whose release does not know the cluster's version.
    pub fn check_caller(&self, incoming: &Incoming) -> Result<(), RpcError> {
        let checked = || self.check_release("server", incoming.version());
        match incoming.identity().role {
            Role::Invited(Invitation::Server) => checked(),
            Role::Invited(Invitation::Agent(_)) => self.check_release("agent", incoming.version()),
            Role::Server(_) if incoming.method() == AddServer::METHOD => checked(),
            // It may be calling for an agent, which would exit at a refusal and should try another server instead.
            Role::Server(_) => checked().map_err(RpcError::unavailable),
            _ => Ok(()),
        }
    }

    /// Refuses a daemon whose release knows no version after `newest`, if the cluster has a later one.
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
