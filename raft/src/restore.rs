//! Restores a cluster from a backup, or recovers it from one surviving server's data. Either way, a stopped
//! server becomes the only member of a new incarnation.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_net::config::Config;
use berth_net::{Credentials, ServerId};
use berth_sched::ledger::{Ledger, Restore, Restored};
use openraft::storage::RaftLogStorage;
use openraft::vote::RaftLeaderId;
use openraft::{BasicNode, EntryPayload, Membership, RaftLogReader};
use uuid::Uuid;

use crate::disk::{Directory, Disk, about};
use crate::log::Log;
use crate::proposer::Proposal;
use crate::snapshot::{Contents, SnapshotStore};
use crate::{LogId, Members, SnapshotMeta, Vote, snapshot};

/// The ledger that a new incarnation would start from, and the server that would start it. The server's log
/// and snapshot are not changed until [`Self::install`].
pub struct RestorePlan {
    data_dir: DataDir,
    /// The address at which the server will be reached.
    address: String,
    /// The open data directory, if it had a log. One without a log is left unopened, because opening it would
    /// create a log, and a server tells from a missing log that it has lost its data.
    disk: Option<Arc<dyn Disk>>,
    meta: SnapshotMeta,
    ledger: Ledger,
}

/// A server's data directory that has not been opened yet.
struct DataDir {
    id: ServerId,
    cluster: Uuid,
    dir: PathBuf,
}

impl DataDir {
    fn new(id: ServerId, dir: &Path, config: &Config) -> io::Result<Self> {
        Ok(Self { id, cluster: Credentials::load(&config.credentials)?.cluster(), dir: dir.into() })
    }

    fn open(&self) -> io::Result<Arc<dyn Disk>> {
        Ok(Arc::new(Directory::claim(&self.dir, self.id, self.cluster)?))
    }

    fn open_if_it_has_a_log(&self) -> io::Result<Option<Arc<dyn Disk>>> {
        if crate::has_log(&self.dir) { self.open().map(Some) } else { Ok(None) }
    }

    /// The path of the snapshot file, if there is one.
    fn snapshot(&self) -> Option<PathBuf> {
        Some(self.dir.join("snapshot")).filter(|path| path.exists())
    }

    fn refuse(&self, why: &str) -> io::Error {
        io::Error::other(format!("{} {why}", self.dir.display()))
    }
}

impl RestorePlan {
    /// Plans a restore from a backup. The server's data directory must have no snapshot and no log entries.
    pub fn from_backup(id: ServerId, dir: &Path, config: &Config, backup: impl Read) -> io::Result<Self> {
        let (meta, ledger) = snapshot::read(backup)?;
        let data_dir = DataDir::new(id, dir, config)?;
        let disk = data_dir.open_if_it_has_a_log()?;
        if data_dir.snapshot().is_some() || disk.as_ref().map_or(Ok(0), |disk| disk.end())? > 0 {
            return Err(data_dir.refuse("holds a server's data; move it away first"));
        }
        Ok(Self { data_dir, address: address(id, config, &meta)?, disk, meta, ledger })
    }

    /// Plans a recovery from a surviving server's snapshot and its whole log. Every entry is applied, even
    /// one not known to be committed, because any of them may have been acknowledged.
    pub async fn from_survivor(id: ServerId, dir: &Path, config: &Config) -> io::Result<Self> {
        let data_dir = DataDir::new(id, dir, config)?;
        let Some(disk) = data_dir.open_if_it_has_a_log()? else {
            let path = data_dir.snapshot().ok_or_else(|| data_dir.refuse("holds no ledger to recover"))?;
            let (meta, ledger) = File::open(&path).and_then(snapshot::read).map_err(about(path))?;
            return Ok(Self { data_dir, address: address(id, config, &meta)?, disk: None, meta, ledger });
        };
        let (mut meta, mut ledger) = SnapshotStore::new(disk.clone()).load()?;
        let mut log = Log::open(disk.clone(), snapshot::next_index(&meta))?;
        while let entries = log.limited_get_log_entries(snapshot::next_index(&meta), disk.end()?).await?
            && !entries.is_empty()
        {
            for entry in entries {
                meta.last_log_id = Some(entry.log_id);
                match entry.payload {
                    EntryPayload::Normal(Proposal(entries)) => {
                        for command in entries.iter() {
                            let _ = ledger.apply(entry.log_id.index, command);
                        }
                    }
                    EntryPayload::Membership(members) => meta.last_membership = Members::new(None, members),
                    EntryPayload::Blank => {}
                }
            }
        }
        Ok(Self { data_dir, address: address(id, config, &meta)?, disk: Some(disk), meta, ledger })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The term and index of the last entry. Among several survivors, the one with the greatest pair is the
    /// best to recover from.
    pub fn position(&self) -> (u64, u64) {
        self.meta.last_log_id.map_or((0, 0), |last| (last.leader_id.term, last.index))
    }

    /// The ids and addresses of the servers in the old incarnation.
    pub fn members(&self) -> impl Iterator<Item = (ServerId, &str)> {
        self.meta.last_membership.nodes().map(|(&id, node)| (id, &*node.addr))
    }

    /// Writes the new incarnation to the data directory, as a snapshot in a new term with this server as the
    /// only voter. The rename of that snapshot is the one step that takes effect, and openraft later drops
    /// the log that it covers.
    pub async fn install(mut self, choices: Restore) -> io::Result<Restored> {
        let id = self.data_dir.id;
        let (last_term, _) = self.position();
        if !self.ledger.revocations().admits_server(id) {
            return Err(io::Error::other(format!("server {id} had been removed; use another")));
        }
        let last_server = self.members().map(|(id, _)| id).fold(id, u64::max);
        let restored =
            self.ledger.reincarnate(berth_net::now(), last_server, choices).map_err(io::Error::other)?;

        let disk = self.disk.map_or_else(|| self.data_dir.open(), Ok)?;
        let mut log = Log::open(disk.clone(), u64::MAX)?;
        let term = log.read_vote().await?.map_or(0, |vote| vote.leader_id.term).max(last_term) + 1;
        log.save_vote(&Vote::new(term, id)).await?;
        let last_log_id = Some(LogId::new(RaftLeaderId::new(term, id), self.ledger.index()));
        let alone = Membership::new(vec![[id].into()], BTreeMap::from([(id, BasicNode::new(self.address))]));
        let last_membership = Members::new(last_log_id, alone.map_err(io::Error::other)?);
        SnapshotStore::new(disk)
            .save(SnapshotMeta { last_log_id, last_membership }, Contents::of(&self.ledger))?;
        Ok(restored)
    }
}

/// The address of a server: from the config's `servers`, or else its `address`, or else the old membership.
fn address(id: ServerId, config: &Config, meta: &SnapshotMeta) -> io::Result<String> {
    let listed = config.servers.iter().find(|server| server.id == id).map(|server| server.address.clone());
    let known =
        listed.or(config.address.clone()).or_else(|| Some(meta.last_membership.get_node(&id)?.addr.clone()));
    known.ok_or_else(|| io::Error::other(format!("the config gives no `address` for server {id}")))
}
