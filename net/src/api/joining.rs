//! Tokens, and the calls by which members join, renew their certificates and are removed.

use std::fmt;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use berth_sched::graph::Hardware;
use berth_sched::ledger::Revocations;
use berth_sched::version::{NewIn, ShownSince};
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Role::{Admin, Agent, Invited, Login, Server};
use crate::config::ServerAddress;
use crate::transport::codec::Format;
use crate::{Authority, Certificate, Credentials, Invitation, PublicKey, ServerId, Uids, call};

const TOKEN: Format = Format::new("token");
const DAMAGED: &str = "the token is cut short or damaged; copy all that `berth cluster token` prints";
const PREFIX: &str = "berth-";

/// A short-lived certificate, so that even joining is mutual TLS. It pins the authority.
#[derive(Clone)]
pub struct JoinToken {
    pub credentials: Credentials,
    pub servers: Vec<ServerAddress>,
}

impl JoinToken {
    /// One or more, as a file has them. Each may be broken over several lines.
    pub fn parse_all(text: &str) -> Result<Vec<Self>, String> {
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let bodies = text.strip_prefix(PREFIX).ok_or(DAMAGED)?.split(PREFIX);
        bodies.map(|body| format!("{PREFIX}{body}").parse()).collect()
    }
}

impl fmt::Display for JoinToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Credentials { key, certificate, authorities, .. } = &self.credentials;
        let servers = Vec::from_iter(self.servers.iter().map(|server| (server.id, &server.address)));
        let bytes =
            TOKEN.encode_lowest(&(key, certificate, &authorities[0], servers)).map_err(|_| fmt::Error)?;
        write!(f, "{PREFIX}{}", URL_SAFE_NO_PAD.encode(bytes))
    }
}

impl std::str::FromStr for JoinToken {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // A terminal or a mail program may have folded it.
        let text: String = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let bytes = text.strip_prefix(PREFIX).and_then(|text| URL_SAFE_NO_PAD.decode(text).ok());
        let bytes = bytes.ok_or(DAMAGED)?;
        let (format, body) = TOKEN.open(&bytes).map_err(|error| error.to_string())?;
        let (key, certificate, authority, servers): (_, _, _, Vec<_>) =
            format.last(body).map_err(|_| DAMAGED)?;
        Ok(Self {
            credentials: Credentials::new(certificate, key, vec![authority]).map_err(|_| DAMAGED)?,
            servers: servers.into_iter().map(|(id, address)| ServerAddress { id, address }).collect(),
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
pub struct JoinReply {
    pub certificate: Certificate,
    /// For a server, which issues certificates when it leads.
    pub authority: Option<Authority>,
    /// Those to trust, newest first.
    #[serde(with = "ShownSince::<2>")]
    pub authorities: Vec<Certificate>,
}

call!(Join, "join" -> JoinReply, by Invited(_));

/// Asks any server for a certificate like the caller's, but newer.
#[derive(Debug, Serialize, Deserialize)]
pub struct Renew(pub PublicKey);

#[derive(Debug, Serialize, Deserialize)]
pub struct Issued {
    pub certificate: Certificate,
    /// Those to trust, newest first.
    #[serde(with = "ShownSince::<2>")]
    pub authorities: Vec<Certificate>,
}

call!(Renew, "renew" -> Issued, by Admin | Agent(_) | Login(_));

/// Asks for an admin's certificate with a name, by which it can be revoked.
#[derive(Debug, Serialize, Deserialize)]
pub struct IssueAdmin {
    #[serde(with = "NewIn::<2>")]
    pub name: String,
    pub key: PublicKey,
}

call!(IssueAdmin, "issue-admin" -> Issued, by Admin);

/// Gives the authority a new key, unless it has one already whose predecessor is not retired.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReplaceAuthority(#[serde(with = "NewIn::<2>")] pub ());

call!(ReplaceAuthority, "replace-authority" -> (), by Admin);

/// Stops trusting the authority's old keys.
#[derive(Debug, Serialize, Deserialize)]
pub struct RetireAuthorities {
    /// Whether to go ahead although some servers or nodes are not known to have new certificates.
    #[serde(with = "NewIn::<2>")]
    pub force: bool,
    /// Whether only to check, so that the caller can renew its own certificate first.
    pub is_trial: bool,
}

call!(RetireAuthorities, "retire-authorities" -> (), by Admin);

/// One server asks another for the key of an authority. Keys stay out of the log, and so out of backups.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShareAuthority(#[serde(with = "NewIn::<2>")] pub Certificate);

call!(ShareAuthority, "share-authority" -> Option<Authority>, by Server(_));

/// Asks a server or an agent which authority has signed the certificate that it shows.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowIssuer(#[serde(with = "NewIn::<2>")] pub ());

call!(ShowIssuer, "issuer" -> Certificate, by Server(_));

/// A starting agent says what its machine has.
#[derive(Debug, Serialize, Deserialize)]
pub struct ReportHardware {
    pub node: String,
    pub hardware: Hardware,
}

call!(ReportHardware, "declare" -> (), by Agent(node) if call => *node == call.node);

/// Adds a server that has its certificate to the group: first as a learner, and once it has caught up as a voter.
#[derive(Debug, Serialize, Deserialize)]
pub struct AddServer(pub ServerAddress);

impl crate::Call for AddServer {
    const METHOD: &'static str = "seat";
    type Reply = ();

    fn permits(&self, caller: &crate::Role) -> bool {
        [Admin, Server(self.0.id)].contains(caller)
    }
}

/// Removes a member, and locks it out.
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoveMember {
    pub id: Uuid,
    pub member: MemberRef,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum MemberRef {
    Server(ServerId),
    Agent(String),
    /// Every certificate that has been issued under this name so far.
    Admin(#[serde(with = "NewIn::<2>")] String),
}

call!(RemoveMember, "expel" -> (), by Admin);

/// Asks any server who is in the cluster, as far as it knows.
#[derive(Debug, Serialize, Deserialize)]
pub struct ShowRoster;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    pub servers: Vec<ServerAddress>,
    pub revocations: Revocations,
}

call!(ShowRoster, "roster" -> Roster, by Admin | Agent(_) | Login(_));
