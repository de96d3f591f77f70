//! Tokens, and the calls by which members join, renew their certificates and are removed.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use berth_sched::graph::Hardware;
use berth_sched::ledger::Members;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, Agent, Invited, Login, Server};
use crate::codec::Format;
use crate::config::Member;
use crate::{Authority, Certificate, Credentials, Invitation, PublicKey, ServerId, Uids, call};

const TOKEN: Format = Format::new("token");
const PREFIX: &str = "berth-";

/// A short-lived certificate, so that even joining is mutual TLS. It pins the authority.
#[derive(Clone)]
pub struct Token {
    pub credentials: Credentials,
    pub servers: Vec<Member>,
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Credentials { key, certificate, authority, .. } = &self.credentials;
        let servers = Vec::from_iter(self.servers.iter().map(|server| (server.id, &server.address)));
        let bytes = TOKEN.encode_lowest(&(key, certificate, authority, servers)).map_err(|_| fmt::Error)?;
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl std::str::FromStr for Token {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let damaged = || "the token is cut short or damaged; copy all that `berth cluster token` prints";
        // A terminal or a mail program may have folded it.
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let bytes = text.strip_prefix(PREFIX).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        let bytes = bytes.ok_or_else(damaged)?;
        let (format, body) = TOKEN.open(&bytes).map_err(|error| error.to_string())?;
        let (key, certificate, authority, servers): (_, _, _, Vec<_>) =
            format.last(body).map_err(|_| damaged())?;
        Ok(Self {
            credentials: Credentials::new(certificate, key, authority).map_err(|_| damaged())?,
            servers: servers.into_iter().map(|(id, address)| Member { id, address }).collect(),
        })
    }
}

/// The reply is a token.
#[derive(Debug, Serialize, Deserialize)]
pub struct Invite {
    pub invitation: Invitation,
    pub uids: Uids,
    pub lifetime: Duration,
}

call!(Invite, "invite" -> String, by Admin);

#[derive(Debug, Serialize, Deserialize)]
pub struct Join {
    pub id: Uuid,
    pub key: PublicKey,
    pub joiner: Joiner,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Joiner {
    Server {
        address: String,
    },
    /// The rack and the hardware are for a node that the inventory lacks.
    Agent {
        name: String,
        rack: Option<String>,
        hardware: Hardware,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Welcome {
    pub certificate: Certificate,
    /// For a server, which issues certificates when it leads.
    pub authority: Option<Authority>,
}

call!(Join, "join" -> Welcome, by Invited(_));

/// Asks any server for a certificate like the caller's, but newer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Renew(pub PublicKey);

call!(Renew, "renew" -> Certificate, by Agent(_) | Login(_));

/// A starting agent says what its machine has.
#[derive(Debug, Serialize, Deserialize)]
pub struct Declare {
    pub node: String,
    pub hardware: Hardware,
}

call!(Declare, "declare" -> (), by Agent(node) if call => *node == call.node);

/// Adds a server that has its certificate to the group: first as a learner, and once it has caught up as a voter.
#[derive(Debug, Serialize, Deserialize)]
pub struct Seat(pub Member);

impl crate::Call for Seat {
    const METHOD: &'static str = "seat";
    type Reply = ();

    fn permits(&self, caller: &crate::Role) -> bool {
        [Admin, Server(self.0.id)].contains(caller)
    }
}

/// Removes a member, and locks it out.
#[derive(Debug, Serialize, Deserialize)]
pub struct Expel {
    pub id: Uuid,
    pub member: Leaver,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Leaver {
    Server(ServerId),
    Agent(String),
}

call!(Expel, "expel" -> (), by Admin);

/// Asks any server who is in the cluster, as far as it knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowRoster;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub servers: Vec<Member>,
    pub members: Members,
}

call!(ShowRoster, "roster" -> Roster, by Admin | Agent(_) | Login(_));
