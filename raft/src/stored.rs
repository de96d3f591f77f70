//! Raft's records as they are stored: berth's own types, so that openraft's may change.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use berth_net::ServerId;
use berth_net::codec::{CodecError, Format};
use berth_sched::ledger;
use berth_sched::version::Version;
use openraft::vote::RaftLeaderId;
use openraft::{BasicNode, EntryPayload, Membership};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::proposer::Proposal;
use crate::{LogEntry, LogId, Types, Vote};

type LeaderId = openraft::type_config::alias::LeaderIdOf<Types>;

const RECORD: Format = Format::new("log record");

/// Appends a checksum.
fn seal(mut bytes: Vec<u8>) -> Vec<u8> {
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// Checks and removes the checksum.
fn unseal(format: Format, bytes: &[u8]) -> Result<&[u8], CodecError> {
    let whole =
        bytes.split_last_chunk().filter(|(body, sum)| crc32fast::hash(body) == u32::from_le_bytes(**sum));
    whole.map(|(body, _)| body).ok_or_else(|| format.malformed("its checksum is wrong"))
}

/// A record has the lowest version that holds it, so that an older release can read all but what needs a newer one.
pub(crate) fn encode(value: &impl Serialize) -> Result<Vec<u8>, CodecError> {
    RECORD.encode_lowest(value).map(seal)
}

pub(crate) fn measure(value: &impl Serialize) -> Result<(Version, usize), CodecError> {
    RECORD.measure(value)
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, CodecError> {
    RECORD.decode(unseal(RECORD, bytes)?)
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    term: u64,
    leader: ServerId,
    pub(crate) index: u64,
}

impl From<LogId> for Position {
    fn from(id: LogId) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogId {
    fn from(position: Position) -> Self {
        Self::new(LeaderId::new(position.term, position.leader), position.index)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredVote {
    term: u64,
    leader: ServerId,
    committed: bool,
}

impl From<&Vote> for StoredVote {
    fn from(vote: &Vote) -> Self {
        Self { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<StoredVote> for Vote {
    fn from(ballot: StoredVote) -> Self {
        Self { leader_id: LeaderId::new(ballot.term, ballot.leader), committed: ballot.committed }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredMembership {
    /// Two sets during a change of membership.
    voters: Vec<BTreeSet<ServerId>>,
    addresses: BTreeMap<ServerId, String>,
}

impl From<&Membership<ServerId, BasicNode>> for StoredMembership {
    fn from(members: &Membership<ServerId, BasicNode>) -> Self {
        let addresses = members.nodes().map(|(&id, node)| (id, node.addr.clone())).collect();
        Self { voters: members.get_joint_config().clone(), addresses }
    }
}

impl TryFrom<StoredMembership> for Membership<ServerId, BasicNode> {
    type Error = CodecError;

    fn try_from(group: StoredMembership) -> Result<Self, CodecError> {
        if group.voters.is_empty() {
            return Ok(Self::default());
        }
        let nodes: BTreeMap<_, _> =
            group.addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect();
        Self::new(group.voters, nodes).map_err(|error| RECORD.malformed(error))
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Payload<'a> {
    Blank,
    One(Cow<'a, ledger::Entry>),
    Members(StoredMembership),
    Several(Cow<'a, Proposal>),
}

pub(crate) fn encode_entry(entry: &LogEntry) -> Result<Vec<u8>, CodecError> {
    let payload = match &entry.payload {
        EntryPayload::Blank => Payload::Blank,
        EntryPayload::Normal(Proposal(entries)) if entries.len() == 1 => {
            Payload::One(Cow::Borrowed(&entries[0]))
        }
        EntryPayload::Normal(proposal) => Payload::Several(Cow::Borrowed(proposal)),
        EntryPayload::Membership(members) => Payload::Members(members.into()),
    };
    encode(&(Position::from(entry.log_id), payload))
}

pub(crate) fn decode_entry(bytes: &[u8]) -> Result<LogEntry, CodecError> {
    let (position, payload): (Position, Payload<'_>) = decode(bytes)?;
    let payload = match payload {
        Payload::Blank => EntryPayload::Blank,
        Payload::One(entry) => EntryPayload::Normal(Proposal(vec![entry.into_owned()])),
        Payload::Several(proposal) => EntryPayload::Normal(proposal.into_owned()),
        Payload::Members(group) => EntryPayload::Membership(group.try_into()?),
    };
    Ok(LogEntry { log_id: position.into(), payload })
}
