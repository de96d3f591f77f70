//! Raft's entries, vote and membership as they are stored. These are berth's own types, so that a change in
//! openraft's types does not change the data on disk.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use berth_net::ServerId;
use berth_net::codec::CodecError;
use berth_sched::ledger;
use openraft::vote::RaftLeaderId;
use openraft::{BasicNode, EntryPayload, Membership};
use serde::{Deserialize, Serialize};

use crate::disk::encoding::{RECORD, decode, encode};
use crate::proposer::Proposal;
use crate::{LogEntry, LogId, Types, Vote};

type LeaderId = openraft::type_config::alias::LeaderIdOf<Types>;

/// The id of a log entry: its index, and the term and leader in which it was written.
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

/// A server's vote: its current term, and the server that it has voted for or follows.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredVote {
    term: u64,
    leader: ServerId,
    /// Whether a quorum is known to have granted this vote, so that `leader` really leads.
    committed: bool,
}

impl From<&Vote> for StoredVote {
    fn from(vote: &Vote) -> Self {
        Self { term: vote.leader_id.term, leader: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<StoredVote> for Vote {
    fn from(vote: StoredVote) -> Self {
        Self { leader_id: LeaderId::new(vote.term, vote.leader), committed: vote.committed }
    }
}

/// The servers of a cluster.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct StoredMembership {
    /// The ids of the voters. There are two sets during joint consensus.
    voters: Vec<BTreeSet<ServerId>>,
    /// The address of every server. Those that are not voters are learners.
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

    fn try_from(membership: StoredMembership) -> Result<Self, CodecError> {
        if membership.voters.is_empty() {
            return Ok(Self::default());
        }
        let nodes: BTreeMap<_, _> =
            membership.addresses.into_iter().map(|(id, addr)| (id, BasicNode { addr })).collect();
        Self::new(membership.voters, nodes).map_err(|error| RECORD.malformed(error))
    }
}

/// The contents of a log entry.
#[derive(Debug, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "a payload lives only while one entry is encoded or decoded")]
pub(crate) enum Payload<'a> {
    /// The empty entry that a new leader appends.
    Blank,
    /// A single command.
    One(Cow<'a, ledger::Entry>),
    /// A change of membership.
    Members(StoredMembership),
    /// A batch of commands, which stores each spec and environment only once.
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
        Payload::One(entry) => EntryPayload::Normal(Proposal::new(vec![entry.into_owned()])),
        Payload::Several(proposal) => EntryPayload::Normal(proposal.into_owned()),
        Payload::Members(membership) => EntryPayload::Membership(membership.try_into()?),
    };
    Ok(LogEntry { log_id: position.into(), payload })
}
