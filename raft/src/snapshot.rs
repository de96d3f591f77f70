//! The snapshot file: a version, a header, the ledger's records, and a checksum.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use berth_net::codec::{CodecError, Format};
use berth_sched::ledger::{Ledger, Record};
use serde::{Deserialize, Serialize};

use crate::disk::write_durably;
use crate::stored::{self, Group, Position};
use crate::{LogId, Members, Snapshot, SnapshotMeta};

const SNAPSHOT: Format = Format { name: "snapshot", version: 1 };

#[derive(Serialize, Deserialize)]
struct Header {
    last: Option<Position>,
    members_since: Option<Position>,
    members: Group,
}

pub(crate) fn encode(
    meta: &SnapshotMeta,
    records: impl IntoIterator<Item = Record>,
) -> Result<Vec<u8>, CodecError> {
    let header = Header {
        last: meta.last_log_id.map(Position::from),
        members_since: meta.last_membership.log_id().map(Position::from),
        members: meta.last_membership.membership().into(),
    };
    let mut bytes = SNAPSHOT.encode(&header)?;
    records.into_iter().try_for_each(|record| SNAPSHOT.append(&mut bytes, &record))?;
    Ok(stored::seal(bytes))
}

/// The header, and the records still encoded.
pub(crate) fn open(bytes: &[u8]) -> Result<(SnapshotMeta, &[u8]), CodecError> {
    // The version comes first: a later one may place its checksum elsewhere.
    SNAPSHOT.open(bytes)?;
    let mut rest = SNAPSHOT.open(stored::unseal(SNAPSHOT, bytes)?)?;
    let header: Header = SNAPSHOT.next(&mut rest)?;
    let last_membership = Members::new(header.members_since.map(LogId::from), header.members.try_into()?);
    Ok((SnapshotMeta { last_log_id: header.last.map(LogId::from), last_membership }, rest))
}

pub(crate) fn decode(bytes: &[u8]) -> Result<(SnapshotMeta, Ledger), CodecError> {
    let (meta, mut rest) = open(bytes)?;
    let records = std::iter::from_fn(|| (!rest.is_empty()).then(|| SNAPSHOT.next::<Record>(&mut rest)));
    let ledger =
        Ledger::restore(records.collect::<Result<Vec<_>, _>>()?).map_err(|why| SNAPSHOT.malformed(why))?;
    Ok((meta, ledger))
}

/// Where the latest snapshot is kept.
#[derive(Clone)]
pub(crate) struct SnapshotFile {
    path: PathBuf,
    /// What the file covers. A slow build must not overwrite a later snapshot from the leader.
    covers: Arc<Mutex<Option<LogId>>>,
}

impl SnapshotFile {
    pub(crate) fn new(dir: &Path) -> Self {
        Self { path: dir.join("snapshot"), covers: Arc::default() }
    }

    pub(crate) fn read(&self) -> io::Result<Option<Snapshot>> {
        match std::fs::read(&self.path) {
            Ok(snapshot) => Ok(Some(Snapshot { meta: open(&snapshot)?.0, snapshot })),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    pub(crate) fn write(&self, snapshot: &Snapshot) -> io::Result<()> {
        let mut covers = self.covers.lock().unwrap_or_else(PoisonError::into_inner);
        if *covers <= snapshot.meta.last_log_id {
            write_durably(&self.path, &snapshot.snapshot)?;
            *covers = snapshot.meta.last_log_id;
        }
        Ok(())
    }
}
